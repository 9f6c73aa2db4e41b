//! Linearizable reads, without clocks or disk writes.
//!
//! Every decision has touched a quorum. So a read asks a quorum how far each has been touched,
//! waits until the greatest answer is applied, and then reads locally. A round serves all the
//! reads that came before it was sent, and no later one.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    Alarm, Engine, Height, Incarnation, Instant, Mark, MemberId, MemberSet, Pace, Position, Seat,
};

use crate::apply::Applier;
use crate::lanes::Lanes;
use crate::origin::Origin;
use crate::peers::Weather;
use crate::post::Post;
use crate::wire::{Message, Nonce};
use crate::{RequestError, RequestId, StateMachine};

const RESEND_MIN: Duration = Duration::from_millis(40);

#[derive(Debug)]
struct Read {
    id: RequestId,
    query: Bytes,
    arrived: Instant,
}

#[derive(Debug)]
struct Round {
    number: u64,
    reads: VecDeque<Read>,
    answered: MemberSet,
    mark: Mark,
    /// The first position that the engine has given for it. A later one could outrun applying.
    position: Option<Position>,
    /// The batch of this member's that brings log time up to the round's reads.
    tick: Option<Height>,
}

impl Round {
    fn resolve(&mut self, engine: &mut impl Engine) -> Option<Position> {
        self.position = self.position.or_else(|| engine.resolve(self.mark));
        self.position
    }
}

/// Reads are answered in the order of their arrival, which keeps each connection's order.
#[derive(Debug)]
pub(crate) struct Reads {
    seat: Seat,
    latest: Nonce,
    waiting: VecDeque<Read>,
    rounds: VecDeque<Round>,
    sent_at: Instant,
    pace: Pace,
}

impl Reads {
    pub(crate) fn new(seat: Seat, incarnation: Incarnation) -> Self {
        Self {
            seat,
            latest: Nonce { incarnation, round: 0 },
            waiting: VecDeque::new(),
            rounds: VecDeque::new(),
            sent_at: Instant::default(),
            pace: Pace::new(1),
        }
    }

    pub(crate) fn enqueue(&mut self, id: RequestId, query: Bytes, now: Instant) {
        self.waiting.push_back(Read { id, query, arrived: now });
    }

    /// A barrier says nothing of the next epoch's decisions, so its reads need another.
    pub(crate) fn start_over(&mut self, seat: Seat) {
        let mut reads = VecDeque::from_iter(self.rounds.drain(..).flat_map(|round| round.reads));
        reads.append(&mut self.waiting);
        (self.seat, self.waiting) = (seat, reads);
    }

    /// An answer was given after its round was sent, so it counts for earlier rounds too.
    pub(crate) fn on_touched(&mut self, from: MemberId, nonce: Nonce, mark: Mark) {
        if nonce.incarnation != self.latest.incarnation {
            return;
        }
        for round in self.rounds.iter_mut().take_while(|round| round.number <= nonce.round) {
            if round.answered.len() < self.seat.quorum() && round.answered.insert(from) {
                round.mark = round.mark.max(mark);
            }
        }
    }

    /// Starts a round for the reads that wait, or repeats the latest.
    pub(crate) fn probe(
        &mut self,
        engine: &impl Engine,
        weather: &Weather,
        alarm: &mut Alarm,
        post: &mut Post,
    ) {
        let short = |round: &&Round| round.answered.len() < self.seat.quorum();
        let unanswered = self.rounds.iter().rev().take_while(short).count();
        let interval = RESEND_MIN + 2 * weather.round_time;
        if !self.waiting.is_empty() && self.pace.admit(unanswered, weather.round_time, alarm) {
            self.latest.round += 1;
            self.rounds.push_back(Round {
                number: self.latest.round,
                reads: std::mem::take(&mut self.waiting),
                answered: self.seat.me().into(),
                mark: engine.touched(),
                position: None,
                tick: None,
            });
        } else if unanswered == 0 || !alarm.is_due(self.sent_at + interval) {
            return;
        }
        self.sent_at = alarm.now();
        alarm.after(interval);
        post.send(self.seat.others(), Message::Probe(self.latest));
    }

    /// Answers the reads whose barrier has cleared.
    pub(crate) fn serve(
        &mut self,
        engine: &mut impl Engine,
        applier: &Applier<impl StateMachine>,
        (origin, lanes): (&mut Origin, &Lanes),
        weather: &Weather,
        post: &mut Post,
    ) {
        let Some(machine) = &applier.machine else { return };
        while let Some(round) = self.rounds.front_mut()
            && round.answered.len() >= self.seat.quorum()
            && round.resolve(engine).is_some_and(|position| position <= applier.position())
            && round.tick.is_none_or(|tick| tick <= lanes.applied_height(origin.lane()))
        {
            // After its tick a round reads at log time, or a stream of deadlines could starve it.
            let now = match round.tick {
                Some(_) => applier.log_time(),
                None => applier.log_time().max(weather.clock),
            };
            let something_due =
                now > applier.log_time() && machine.next_deadline().is_some_and(|due| due <= now);
            let is_ready =
                |read: &mut Read| !something_due || !machine.is_overdue(&read.query, now);
            while let Some(read) = round.reads.pop_front_if(is_ready) {
                post.reply(read.id, Ok(machine.query(&read.query, now)));
                if post.is_laden() {
                    return;
                }
            }
            if !round.reads.is_empty() {
                round.tick = Some(origin.tick());
                return;
            }
            self.rounds.pop_front();
        }
    }

    /// Fails the reads that waited too long. None is ever served without its barrier.
    pub(crate) fn give_up(&mut self, weather: &Weather, alarm: &mut Alarm, post: &mut Post) {
        loop {
            self.rounds.pop_front_if(|round| round.reads.is_empty());
            let reads = self.rounds.front_mut().map_or(&mut self.waiting, |round| &mut round.reads);
            let is_late = |read: &mut Read| alarm.is_due(read.arrived + weather.patience);
            let Some(read) = reads.pop_front_if(is_late) else { return };
            post.reply(read.id, Err(RequestError::NotExecuted));
        }
    }
}
