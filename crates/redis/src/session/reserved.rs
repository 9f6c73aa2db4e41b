//! A session's side of a reservation: it has a worker run the item, sends the changes, and sees them installed.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_machine::{Cancellation, Request, RequestError};

use crate::keyspace::ReservationId;
use crate::resp::{Protocol, Reply};
use crate::slow_commands::{Abort, Role, SlowCommand, SlowCommands};
use crate::steps::{Cause, Computed, Standing, Step, Stop};

/// Other clients' commands wait behind the steps that are in flight, so there are few.
const STEPS_IN_FLIGHT_MAX: usize = 4;

/// How a reservation has ended for its session.
#[derive(Debug)]
pub(super) enum End {
    /// With the item's reply, or the reason why it has none.
    Answered(Result<Vec<u8>, RequestError>),
    /// The item has changed nothing, and must start again.
    Stopped(Cause),
    /// The same, since the reservation has lapsed although there is a quorum. It can behind a slow reply.
    Lapsed,
}

impl End {
    fn of(abort: Abort) -> Self {
        let Some(error) = abort.error() else { return Self::Lapsed };
        let mut reply = Reply::new(Protocol::default(), true);
        reply.error(error.text());
        Self::Answered(Ok(reply.into_bytes()))
    }
}

/// What is to be sent next.
#[derive(Debug)]
enum Stage {
    /// The program that has only the item.
    Run(Vec<u8>),
    Running,
    /// The last piece commits, so it goes once all the others are stored.
    Pieces {
        unsent: VecDeque<Bytes>,
        next_number: u32,
    },
    Committing,
    Installing,
    /// It waits only for the replies to steps that no longer matter.
    Over(End),
}

impl Stage {
    /// The item has not been committed, and never will be.
    fn failed(error: RequestError) -> Self {
        Self::Over(End::Answered(Err(error)))
    }
}

/// One item that has a reservation.
#[derive(Debug)]
pub(super) struct Reserved {
    id: ReservationId,
    pub(super) may_write: bool,
    listing: SlowCommand,
    stage: Stage,
    in_flight: usize,
    /// The client gets it once all is installed.
    reply: Vec<u8>,
    /// The size of the worker's result, once it has come.
    pub(super) result_bytes: usize,
}

impl Reserved {
    pub(super) fn new(
        id: ReservationId,
        may_write: bool,
        program: Vec<u8>,
        all: &Arc<SlowCommands>,
    ) -> Self {
        let listing = all.begin(Role::Session(id), Cancellation::default());
        Self {
            id,
            may_write,
            listing,
            stage: Stage::Run(program),
            in_flight: 0,
            reply: Vec::new(),
            result_bytes: 0,
        }
    }

    pub(super) fn next_request(&mut self) -> Option<Request> {
        let (id, has_room) = (self.id, self.in_flight < STEPS_IN_FLIGHT_MAX);
        let request = match &mut self.stage {
            Stage::Run(program) => {
                let query = Step::Run { id, program }.encode();
                self.stage = Stage::Running;
                Request::Query(query)
            }
            Stage::Pieces { unsent, next_number }
                if has_room && (unsent.len() > 1 || self.in_flight == 0) =>
            {
                let (piece, number) = (unsent.pop_front()?, *next_number);
                let is_last = unsent.is_empty();
                *next_number += 1;
                if is_last {
                    self.stage = Stage::Committing;
                }
                Request::Command(Step::Piece { id, number, is_last, piece: &piece }.encode())
            }
            Stage::Installing if has_room => Request::Command(Step::Install(id).encode()),
            _ => return None,
        };
        self.in_flight += 1;
        Some(request)
    }

    /// Takes the reply to its oldest step. Returns the end once it has come and no step is in flight.
    pub(super) fn on_reply(&mut self, result: Result<Vec<u8>, RequestError>) -> Option<End> {
        self.in_flight -= 1;
        let stage = std::mem::replace(&mut self.stage, Stage::Running);
        let standing = result.as_deref().map(Standing::decode).map_err(|&error| error);
        self.stage = match (stage, standing) {
            (over @ Stage::Over(_), _) => over,
            (Stage::Committing | Stage::Installing, Ok(Some(Standing::Installing))) => {
                self.listing.settle();
                Stage::Installing
            }
            (Stage::Committing | Stage::Installing, Ok(Some(Standing::Installed))) => {
                self.listing.settle();
                Stage::Over(End::Answered(Ok(std::mem::take(&mut self.reply))))
            }
            (Stage::Installing, _) | (Stage::Committing, Err(RequestError::OutcomeUnknown)) => {
                Stage::Over(End::Answered(Err(RequestError::OutcomeUnknown)))
            }
            (pieces @ Stage::Pieces { .. }, Ok(Some(Standing::Running))) => pieces,
            (Stage::Running, Ok(None)) => self.take_result(result.unwrap_or_default()),
            (_, Ok(Some(Standing::Aborted(abort)))) => {
                self.listing.settle();
                Stage::Over(End::of(abort))
            }
            (_, Err(RequestError::TooLarge)) => Stage::failed(RequestError::TooLarge),
            _ => Stage::failed(RequestError::NotExecuted),
        };
        match std::mem::replace(&mut self.stage, Stage::Running) {
            Stage::Over(end) if self.in_flight == 0 => return Some(end),
            stage => self.stage = stage,
        }
        None
    }

    fn take_result(&mut self, mut result: Vec<u8>) -> Stage {
        let malformed = Stage::failed(RequestError::NotExecuted);
        if !Computed::is_in(&result) {
            return Stop::take_from(&mut result)
                .map_or(malformed, |it| Stage::Over(End::Stopped(it.cause)));
        }
        let result = Bytes::from(result);
        let Some(Computed { reply, pieces }) = Computed::decode(&result) else { return malformed };
        self.reply = reply.to_vec();
        self.result_bytes = result.len() + reply.len();
        Stage::Pieces {
            unsent: pieces.iter().map(|piece| result.slice_ref(piece)).collect(),
            next_number: 0,
        }
    }
}
