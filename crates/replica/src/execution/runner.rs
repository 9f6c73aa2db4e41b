//! Running batches and queries on the state machine.

use std::panic::{AssertUnwindSafe, catch_unwind};

use hedgerow_machine::{Context, Environment, RequestError, StateMachine};
use hedgerow_store::DamageWatch;

use super::bundle::BundleInProgress;
use super::loss;
use super::replies::Replies;
use crate::interface::RequestId;
use crate::protocol::{ApplyPoint, BatchId, Loss, Skip};
use crate::work::{
    ClearedReads, CommittedBatch, Entry, Halt, MachineState, Read, Report, UnansweredReads,
};

/// Says, after each command or query, whether the turn has taken so long that the rest must wait for the next.
pub(crate) type Interrupt<'a> = &'a mut dyn FnMut() -> bool;

/// The machine is shown this many requests at a time, before they run.
const PREFETCHED_REQUESTS: usize = 32;

/// A larger request is left out, since it has enough keys of its own to fetch together.
const PREFETCHED_BYTES_MAX: usize = 512;

/// A block that fails its checksum here, or makes the machine panic, is left for the request that needs it. That one
/// can be named and skipped.
fn prefetch<'a>(machine: &dyn StateMachine, next: impl Iterator<Item = &'a [u8]> + Clone) {
    if next.clone().nth(1).is_some() {
        let small = next.take(PREFETCHED_REQUESTS).filter(|it| it.len() <= PREFETCHED_BYTES_MAX);
        let fetch = AssertUnwindSafe(|| machine.prefetch(&Vec::from_iter(small)));
        DamageWatch::ignoring(|| drop(catch_unwind(fetch)));
    }
}

/// How far a call has taken a batch.
pub(super) enum Progress {
    Finished,
    Interrupted,
    /// It has come to a command that this member has promised not to apply.
    Held,
}

/// A batch that has begun.
pub(super) struct BatchInProgress {
    id: BatchId,
    context: Context,
    /// The place of the latest entry that has been taken up. `None` until time has advanced.
    index: Option<u32>,
    /// Who waits for that entry, until it has run.
    caller: Option<RequestId>,
    /// That entry, if it is a bundle that has yet to end.
    bundle: Option<BundleInProgress>,
    entries: std::vec::IntoIter<Entry>,
    skips: Vec<Skip>,
    losses: Vec<Loss>,
    /// How many steps have run without meeting damage.
    sound_steps: u32,
}

impl BatchInProgress {
    pub(super) fn new(
        batch: CommittedBatch,
        environment: Environment,
        skips: &[Skip],
        losses: &mut Vec<Loss>,
    ) -> Self {
        Self {
            id: batch.id,
            context: Context::new(batch.time, batch.seed).within(environment),
            index: None,
            caller: None,
            bundle: None,
            entries: batch.entries.into_iter(),
            skips: skips.iter().copied().filter(|skip| skip.entry.batch == batch.id).collect(),
            losses: losses.extract_if(.., |loss| loss.takes_effect.batch == batch.id).collect(),
            sound_steps: 0,
        }
    }

    /// How far it has come without meeting damage.
    pub(super) fn point(&self) -> ApplyPoint {
        ApplyPoint { batch: self.id, steps: self.sound_steps }
    }

    /// Notes that so many `steps` have run, and gives up the keys that are lost from there on.
    #[inline]
    fn reach(&mut self, steps: u32, machine: &mut dyn StateMachine, watch: DamageWatch) {
        if watch.has_met_damage() {
            return;
        }
        self.sound_steps = steps;
        let mut due = self.losses.iter().filter(|it| it.takes_effect.steps == steps).peekable();
        if due.peek().is_some() {
            loss::give_up(machine, &Vec::from_iter(due.flat_map(|loss| &loss.parts)));
        }
    }

    /// The latest entry that has been taken up has run.
    fn end_entry(&mut self, machine: &mut dyn StateMachine, watch: DamageWatch) {
        let entries = self.index.map_or(0, |index| index + 1);
        self.reach(1 + entries, machine, watch);
    }

    fn prefetch_if_due(&self, machine: &dyn StateMachine) {
        let next = self.index.map_or(0, |last| last as usize + 1);
        if self.bundle.is_none() && next.is_multiple_of(PREFETCHED_REQUESTS) {
            let commands = self.entries.as_slice().iter().map_while(|entry| match entry {
                Entry::Command { command, .. } => Some(&command[..]),
                Entry::Bundle(_) => None,
            });
            prefetch(machine, commands);
        }
    }

    /// Runs entries, and adds a report for each bundle.
    pub(super) fn apply(
        &mut self,
        machine: &mut dyn StateMachine,
        replies: &mut Replies,
        reports: &mut Vec<Report>,
        watch: DamageWatch,
        interrupt: Interrupt<'_>,
    ) -> Progress {
        if self.index.is_none() {
            self.reach(0, machine, watch);
            machine.advance(self.context.now());
            self.reach(1, machine, watch);
        }
        loop {
            self.prefetch_if_due(machine);
            let context = &mut self.context;
            // A bundle's outcome counts against no limit until ordering has it.
            let mut is_heavy = false;
            if let Some(bundle) = &mut self.bundle {
                if !bundle.run_next(machine, context) {
                    let outcome = self.bundle.take().expect("it has just run").finish();
                    is_heavy = !outcome.slow.is_empty() || outcome.is_large();
                    replies.count(outcome.replies.len());
                    reports.push(Report::BundleDone(outcome.into()));
                    self.end_entry(machine, watch);
                }
            } else if let Some(entry) = self.entries.next() {
                let index = *self.index.insert(self.index.map_or(0, |last| last + 1));
                self.caller = entry.caller();
                match (entry, self.skips.iter().find(|skip| skip.entry.index == index)) {
                    (_, Some(Skip { is_void: false, .. })) => return Progress::Held,
                    (_, Some(_)) => replies.fail(self.caller, RequestError::NotExecuted),
                    (Entry::Command { command, caller }, None) => {
                        context.set_wants_reply(caller.is_some());
                        let response = machine.begin_command(&command, context);
                        if let Some(id) = caller {
                            replies.respond(id, response);
                        }
                    }
                    (Entry::Bundle(bundle), None) => {
                        self.bundle = Some(BundleInProgress::new(*bundle));
                        continue;
                    }
                }
                self.caller = None;
                self.end_entry(machine, watch);
            }
            if self.bundle.is_none() && self.entries.len() == 0 {
                return Progress::Finished;
            }
            if is_heavy || interrupt() {
                return Progress::Interrupted;
            }
        }
    }

    /// Gives the batch up where it stands. What is left of it may yet run, after a restart or on other members.
    pub(super) fn give_up(self, replies: &mut Replies) {
        let callers = self.entries.map(|entry| entry.caller()).chain([self.caller]);
        callers.for_each(|caller| replies.fail(caller, RequestError::OutcomeUnknown));
    }

    pub(super) fn halt(&self, reason: String) -> Halt {
        Halt { batch: self.id, index: self.index, reason }
    }
}

/// Answers reads in order, up to the first whose answer would change if log time caught up. One that meets damage
/// fails alone, since it changes nothing.
pub(super) fn answer(
    machine: &dyn StateMachine,
    ClearedReads { mut reads, log_time, now }: ClearedReads,
    replies: &mut Replies,
    interrupt: Interrupt<'_>,
) -> UnansweredReads {
    let mut watch = DamageWatch::begin();
    let is_anything_due = now > log_time && machine.next_deadline().is_some_and(|due| due <= now);
    let is_ready = |read: &mut Read| !is_anything_due || !machine.is_overdue(&read.query, now);
    for answered in 0_usize.. {
        if answered.is_multiple_of(PREFETCHED_REQUESTS) {
            prefetch(machine, reads.iter().map(|read| &read.query[..]));
        }
        let Some(read) = reads.pop_front_if(is_ready) else { break };
        let response = machine.begin_query(&read.query, now);
        match std::mem::replace(&mut watch, DamageWatch::begin()).has_met_damage() {
            true => replies.fail(Some(read.id), RequestError::NotExecuted),
            false => replies.respond(read.id, response),
        }
        if replies.is_full() || (!reads.is_empty() && interrupt()) {
            return UnansweredReads { reads, needs_tick: false };
        }
    }
    UnansweredReads { needs_tick: !reads.is_empty(), reads }
}

pub(super) fn state_of(machine: &mut dyn StateMachine) -> MachineState {
    MachineState {
        unsaved_bytes: machine.tables().iter().map(|(_, table)| table.unsaved_bytes()).sum(),
        next_deadline: machine.next_deadline(),
        survives_loss: machine.survives_loss(),
    }
}
