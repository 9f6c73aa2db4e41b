//! What handles send to the task behind them.

use hedgerow_consensus::{Position, Signature};
use hedgerow_replica::{Attestation, Change, Handover};
use hedgerow_store::Checkpoint;
use tokio::sync::oneshot;

use crate::admission::Ticket;
use crate::{RequestError, Status};

/// The most inputs of one kind between two polls, so that none starves the others.
pub(crate) const INPUTS_PER_TURN_MAX: usize = 1024;

/// What [`Client::submit`](crate::Client::submit) takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// For [`StateMachine::apply`](crate::StateMachine::apply), on every member.
    Command(Vec<u8>),
    /// For [`StateMachine::query`](crate::StateMachine::query).
    Query(Vec<u8>),
}

pub(crate) type Saved = (Checkpoint, Position, Option<Attestation>);

pub(crate) type Respond = oneshot::Sender<Result<Vec<u8>, RequestError>>;

/// What a [`Node`](crate::Node) or the administrator asks of the driver.
pub(crate) enum Call {
    Task(Task, Respond, Option<Ticket>),
    /// With whether to wait for an attestation.
    Save(oneshot::Sender<Saved>, bool),
    Handovers(oneshot::Sender<Vec<Handover>>, u32),
    Status(oneshot::Sender<Status>),
    Stop,
}

pub(crate) enum Task {
    Request(Request),
    Change(Change, Option<(u32, Signature)>),
    Barrier,
}
