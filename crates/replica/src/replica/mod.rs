//! A replica: ordering and execution, and the passing of messages between them.

mod check;
mod open;

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant};
use hedgerow_store::Checkpoint;

pub use self::check::{Checked, check};
pub use self::open::Opened;
use crate::error::Fault;
use crate::execution::Executor;
use crate::interface::{Input, Output, RequestId, Time};
use crate::ordering::{ClockState, Orderer, Status};
use crate::protocol::{EpochChangeProof, GroupId, MemberId, SyncMark};
use crate::storage::{BuiltReply, Completion, Done};
use crate::work::{Halt, Work};

/// One member of one group. A [`Driver`](crate::Driver) runs it.
///
/// Both its halves run on the driver's thread, since a wake-up costs more than a small command.
/// Execution runs in turns whose length the host chooses, and ordering goes on between them.
pub struct Replica {
    group: GroupId,
    orderer: Orderer,
    executor: Executor,
}

/// Ends execution's turns and spares it work, as the [`Host`](crate::Host) says.
pub(crate) trait Pacer {
    fn pause_execution(&mut self, executed_bytes: usize) -> Option<Instant>;
    fn interrupts_execution(&mut self) -> bool;
    fn is_awaited(&self, request: RequestId) -> bool;
}

/// Execution's share of one poll.
struct ExecutionTurn<'a> {
    pacer: &'a mut dyn Pacer,
    executed_bytes: usize,
    /// When to poll again for the work that is left.
    resume_at: Option<Instant>,
}

impl Replica {
    pub(crate) fn group(&self) -> GroupId {
        self.group
    }

    pub(crate) fn handle(&mut self, time: Time, input: Input) {
        self.orderer.set_time(time);
        match input {
            Input::Request(id, operation) => self.orderer.on_request(id, operation),
            Input::Found => self.orderer.permit_founding(),
            Input::Message(from, bytes) => self.orderer.on_message(from, bytes),
            Input::Client(message) => self.orderer.on_client_message(message),
            Input::LinkUp(peer) => self.orderer.on_link_up(peer),
            Input::LinkDown(peer) => self.orderer.on_link_down(peer),
            Input::Dismissed(by) => self.orderer.on_dismissed(by),
            Input::Shutdown => self.orderer.shut_down(),
            Input::Completion(Completion(done)) => {
                match done {
                    Ok(Done::Nothing) => {}
                    Ok(Done::Log(done)) => self.orderer.on_log_done(done),
                    Ok(Done::Transfer(done)) => self.orderer.on_transfer_done(done),
                    Ok(Done::Upkeep(done)) => self.orderer.on_upkeep_done(done),
                    Ok(Done::Checkpoint(done)) => self.executor.on_checkpoint_done(done),
                    Ok(Done::Digest(progress)) => self.executor.on_digest_progress(progress),
                    Ok(Done::Reply(BuiltReply::ForCaller { id, reply })) => {
                        self.executor.on_reply_built(id, reply)
                    }
                    Ok(Done::Reply(BuiltReply::ForClient { key, message })) => {
                        self.orderer.on_receipt_built(key, message)
                    }
                    Err(fault) => self.orderer.stop(fault),
                }
                self.pass_reports();
            }
        }
    }

    /// Does all that can be done now. Returns when to poll again if no input comes first, which may be
    /// at once. The more inputs come between two polls, the larger the batches grow.
    pub(crate) fn poll(&mut self, time: Time, pacer: &mut dyn Pacer) -> Instant {
        let turn = &mut ExecutionTurn { pacer, executed_bytes: 0, resume_at: None };
        let alarm = &mut Alarm::new(time.now);
        self.orderer.set_time(time);
        self.orderer.begin_turn();
        self.execute(turn, time.now);
        while self.orderer.deliver_next() {
            self.execute(turn, time.now);
        }
        let health = self.orderer.poll(alarm);
        self.execute(turn, time.now);
        self.executor.end_turn();
        self.pass_reports();
        if self.orderer.end_turn(&health, alarm) {
            return time.now;
        }
        let timer = alarm.earliest().expect("the next heartbeat is always scheduled");
        turn.resume_at.map_or(timer, |resume_at| resume_at.min(timer))
    }

    /// Does the work that ordering has queued, for as long as the turn lasts.
    fn execute(&mut self, turn: &mut ExecutionTurn<'_>, now: Instant) {
        while turn.resume_at.is_none() && (self.executor.is_amid_batch() || self.orderer.has_work())
        {
            turn.resume_at = match self.executor.is_turn_full() {
                true => Some(now),
                false => turn.pacer.pause_execution(turn.executed_bytes),
            };
            if turn.resume_at.is_some() {
                return;
            }
            if self.executor.is_amid_batch() {
                // Its weight was counted as it began, but this turn has now done something too.
                turn.executed_bytes += 1;
                self.executor.resume(&mut || turn.pacer.interrupts_execution());
            } else if let Some(mut work) = self.orderer.take_work() {
                match &mut work {
                    Work::Apply(batch) => turn.executed_bytes += batch.bytes,
                    Work::Read(cleared) => {
                        self.executor.drop_unawaited(cleared, |id| turn.pacer.is_awaited(id))
                    }
                    _ => {}
                }
                self.executor.begin(work, &mut || turn.pacer.interrupts_execution());
            }
            self.pass_reports();
            turn.resume_at = self.executor.is_amid_batch().then_some(now);
        }
    }

    fn pass_reports(&mut self) {
        self.executor.reports().for_each(|report| self.orderer.on_report(report));
    }

    /// What the last poll has led to. Ordering's come first, so that a stop precedes any reply.
    pub(crate) fn outputs(&mut self) -> impl Iterator<Item = Output> {
        // A removed member first answers the rest of a batch that has begun.
        let is_amid_batch = self.executor.is_amid_batch();
        let is_due =
            move |it: &Output| !(is_amid_batch && matches!(it, Output::Stop(Fault::Removed)));
        self.orderer.outputs().filter(is_due).chain(self.executor.outputs())
    }

    pub(crate) fn round_time(&self) -> Option<Duration> {
        self.orderer.round_time()
    }

    pub(crate) fn has_lead_to_hand_over(&self) -> bool {
        self.orderer.has_lead_to_hand_over()
    }

    /// This member's view, as of its last input or poll.
    pub fn status(&self) -> Status {
        self.orderer.status(self.executor.data_size())
    }

    /// The same as [`Status::ready`], at less cost.
    pub fn is_ready(&self) -> bool {
        self.orderer.is_ready()
    }

    /// The same as [`Status::halt`], at less cost.
    pub fn halt(&self) -> Option<&Halt> {
        self.orderer.halt()
    }

    /// The checkpoint that a restart would find.
    pub fn latest_checkpoint(&self) -> &Checkpoint {
        self.orderer.latest_checkpoint()
    }

    /// How well this member knows the steady clock.
    pub fn clock_state(&self) -> ClockState {
        self.orderer.clock_state()
    }

    /// How far this member's log is synced.
    pub fn sync_mark(&self) -> SyncMark {
        self.orderer.sync_mark()
    }

    /// How far this member's log says that a peer's was synced, unless that is still being written.
    pub fn logged_mark_of(&self, peer: MemberId) -> Option<SyncMark> {
        self.orderer.logged_mark_of(peer)
    }

    /// The proofs that lead on from `epoch`, or the first of them.
    pub fn proofs_after(&self, epoch: u32) -> Vec<EpochChangeProof> {
        self.orderer.proofs_after(epoch)
    }
}
