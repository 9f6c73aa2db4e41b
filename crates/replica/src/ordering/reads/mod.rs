//! Linearizable reads, without clocks or disk writes.
//!
//! Every decision has involved a quorum. So a read asks a quorum for their read indexes, and waits
//! until the greatest has been delivered. Execution then answers it behind those batches. A round of
//! asking serves all the reads that came before it was sent, and no later one.
//!
//! A *local* read asks nobody. It must still never see less than an earlier one did, and a restart can lose decisions
//! that were applied, since they are logged lazily. So it is linearizable until some round has been delivered in this
//! boot. The same holds after a peer's snapshot, which a repair may have taken from an earlier position.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    Alarm, Height, Incarnation, Instant, LogPosition, MemberIndex, MemberSet, Pace, QuorumConfig,
    ReadIndex,
};
use hedgerow_machine::{LogTime, RequestError};

use super::peers::ClusterHealth;
use super::services::Outbox;
use crate::interface::RequestId;
use crate::protocol::{Message, Nonce};
use crate::work::{ClearedReads, Read, UnansweredReads, Work};

const RESEND_MIN: Duration = Duration::from_millis(40);

/// One request for the members' read indexes, and the reads that it serves.
#[derive(Debug)]
struct Round {
    number: u64,
    reads: VecDeque<Read>,
    answered: MemberSet,
    read_index: ReadIndex,
    /// The first position that the engine has given for it. A later one could outrun delivery.
    position: Option<LogPosition>,
}

/// How far the log has gone to execution.
#[derive(Clone, Copy)]
pub(super) struct ReadPoint {
    pub(super) position: LogPosition,
    /// How much of this member's own lane has.
    pub(super) own_height: Height,
    pub(super) log_time: LogTime,
}

/// The two kinds of reads, which take turns at execution.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Consistency {
    Linearizable,
    Local,
}

/// This member's queries, from their arrival until execution has answered them. Linearizable ones are
/// answered in the order of their arrival, which keeps each connection's order.
#[derive(Debug)]
pub(super) struct Reads {
    quorums: QuorumConfig,
    latest: Nonce,
    sent_at: Instant,
    pace: Pace,
    /// The reads that are in no round yet.
    waiting: VecDeque<Read>,
    rounds: VecDeque<Round>,
    /// The reads whose read index has been delivered.
    cleared: VecDeque<Read>,
    /// Cleared reads whose answers depend on the time, and so wait for `tick`.
    overdue: VecDeque<Read>,
    /// The batch of this member's that brings log time up to those.
    tick: Option<Height>,
    local: VecDeque<Read>,
    /// Whether the state holds all that any earlier answer of this member has shown.
    is_current: bool,
    /// The kind of the reads that execution was last given.
    last_released: Consistency,
    /// Whether execution has some reads. It is given no more until it has reported on those.
    is_executing: bool,
}

impl Reads {
    pub(super) fn new(quorums: QuorumConfig, incarnation: Incarnation) -> Self {
        Self {
            quorums,
            latest: Nonce { incarnation, round: 0 },
            sent_at: Instant::default(),
            pace: Pace::new(1),
            waiting: VecDeque::new(),
            rounds: VecDeque::new(),
            cleared: VecDeque::new(),
            overdue: VecDeque::new(),
            tick: None,
            local: VecDeque::new(),
            is_current: false,
            last_released: Consistency::Linearizable,
            is_executing: false,
        }
    }

    pub(super) fn enqueue(&mut self, id: RequestId, query: Bytes, now: Instant) {
        self.waiting.push_back(Read { id, query, arrived: now });
    }

    pub(super) fn enqueue_local(&mut self, id: RequestId, query: Bytes, now: Instant) {
        let queue = if self.is_current { &mut self.local } else { &mut self.waiting };
        queue.push_back(Read { id, query, arrived: now });
    }

    /// The state has been replaced by a peer's.
    pub(super) fn on_installed(&mut self) {
        self.is_current = false;
        self.waiting.append(&mut self.local);
        self.start_over(self.quorums);
    }

    /// A read index says nothing of the next epoch's decisions, so its reads need another.
    pub(super) fn start_over(&mut self, quorums: QuorumConfig) {
        let mut reads = take(&mut self.overdue);
        reads.append(&mut self.cleared);
        reads.extend(self.rounds.drain(..).flat_map(|round| round.reads));
        reads.append(&mut self.waiting);
        self.waiting = reads;
        self.tick = None;
        self.quorums = quorums;
    }

    /// An answer was given after its round was sent, so it counts for earlier rounds too.
    pub(super) fn on_read_index(&mut self, from: MemberIndex, nonce: Nonce, read_index: ReadIndex) {
        if nonce.incarnation != self.latest.incarnation {
            return;
        }
        for round in self.rounds.iter_mut().take_while(|round| round.number <= nonce.round) {
            if round.answered.len() < self.quorums.quorum() && round.answered.insert(from) {
                round.read_index = round.read_index.max(read_index);
            }
        }
    }

    /// Starts a round for the reads that wait, or repeats the latest.
    pub(super) fn ask(
        &mut self,
        own_read_index: impl FnOnce() -> ReadIndex,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        outbox: &mut Outbox,
    ) {
        let is_short = |round: &&Round| round.answered.len() < self.quorums.quorum();
        let unanswered = self.rounds.iter().rev().take_while(is_short).count();
        let interval = RESEND_MIN + 2 * health.round_time;
        if !self.waiting.is_empty() && self.pace.admit(unanswered, health.round_time, alarm) {
            self.latest.round += 1;
            self.rounds.push_back(Round {
                number: self.latest.round,
                reads: take(&mut self.waiting),
                answered: self.quorums.me().into(),
                read_index: own_read_index(),
                position: None,
            });
        } else if unanswered == 0 || !alarm.is_due(self.sent_at + interval) {
            return;
        }
        self.sent_at = alarm.now();
        alarm.after(interval);
        outbox.send(self.quorums.others(), &Message::ReadIndexRequest(self.latest));
    }

    /// Gives execution the reads whose read index has been delivered. The engine can `resolve` a read
    /// index to a position.
    pub(super) fn release(
        &mut self,
        mut resolve: impl FnMut(ReadIndex) -> Option<LogPosition>,
        delivered: ReadPoint,
        clock: LogTime,
        outbox: &mut Outbox,
    ) {
        let mut is_cleared = |round: &mut Round| {
            if round.answered.len() >= self.quorums.quorum() && round.position.is_none() {
                round.position = resolve(round.read_index);
            }
            round.position.is_some_and(|position| position <= delivered.position)
        };
        while let Some(mut round) = self.rounds.pop_front_if(&mut is_cleared) {
            self.cleared.append(&mut round.reads);
            self.is_current = true;
        }
        if self.is_executing {
            return;
        }
        let (log_time, now) = (delivered.log_time, delivered.log_time.max(clock));
        let linearizable = match self.tick {
            Some(tick) if tick > delivered.own_height => None,
            // After their tick, reads go by log time, or a stream of deadlines could starve them.
            Some(_) => Some((&mut self.overdue, log_time)),
            None => Some((&mut self.cleared, now)),
        };
        let is_their_turn = self.local.is_empty() || self.last_released == Consistency::Local;
        let (consistency, reads) = match linearizable.filter(|(reads, _)| !reads.is_empty()) {
            Some((reads, now)) if is_their_turn => {
                (Consistency::Linearizable, ClearedReads { reads: take(reads), log_time, now })
            }
            _ if self.local.is_empty() => return,
            // They never wait for a tick, which takes a quorum.
            _ => (
                Consistency::Local,
                ClearedReads { reads: take(&mut self.local), log_time: now, now },
            ),
        };
        (self.is_executing, self.last_released) = (true, consistency);
        outbox.execute(Work::Read(reads));
    }

    /// Takes back the reads that execution has not answered. Returns whether any cleared read
    /// still waits, for which this member needs another turn.
    pub(super) fn on_executed(
        &mut self,
        rest: UnansweredReads,
        tick: impl FnOnce() -> Height,
    ) -> bool {
        self.is_executing = false;
        let UnansweredReads { mut reads, needs_tick } = rest;
        if self.last_released == Consistency::Local {
            // Others may have come meanwhile, and so may a peer's state.
            let queue = if self.is_current { &mut self.local } else { &mut self.waiting };
            reads.append(queue);
            *queue = reads;
            return !(self.local.is_empty() && self.cleared.is_empty() && self.overdue.is_empty());
        }
        if needs_tick {
            self.tick = Some(tick());
        } else if reads.is_empty() {
            self.tick = None;
        }
        let queue = if self.tick.is_some() { &mut self.overdue } else { &mut self.cleared };
        reads.append(queue);
        *queue = reads;
        !(queue.is_empty() && self.local.is_empty())
    }

    /// Fails the reads that waited too long. None is ever answered without its read index.
    pub(super) fn give_up(
        &mut self,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        outbox: &mut Outbox,
    ) {
        let mut fail_late = |reads: &mut VecDeque<Read>| {
            let mut is_late = |read: &mut Read| alarm.is_due(read.arrived + health.patience);
            while let Some(read) = reads.pop_front_if(&mut is_late) {
                outbox.reply(read.id, Err(RequestError::NotExecuted));
            }
        };
        fail_late(&mut self.local);
        let rounds = self.rounds.iter_mut().map(|round| &mut round.reads);
        let oldest_first = [&mut self.overdue, &mut self.cleared].into_iter().chain(rounds);
        for reads in oldest_first.chain([&mut self.waiting]) {
            fail_late(reads);
            if !reads.is_empty() {
                break;
            }
        }
        while self.rounds.pop_front_if(|round| round.reads.is_empty()).is_some() {}
        if self.overdue.is_empty() && !self.is_executing {
            self.tick = None;
        }
    }
}

#[cfg(test)]
mod tests;
