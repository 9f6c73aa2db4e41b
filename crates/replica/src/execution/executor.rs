//! The owner of the state machine.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hedgerow_machine::{DataSize, Environment, RequestError, StateMachine, Version};
use hedgerow_store::{Checkpoint, DamageWatch};

use super::checkpoints::MachineCheckpoints;
use super::replies::Replies;
use super::runner::{self, BatchInProgress, Interrupt, Progress};
use crate::config::Config;
use crate::interface::{Output, RequestId};
use crate::protocol::{ApplyPoint, Loss, Skip};
use crate::storage::{CheckpointDone, CheckpointTask, DigestProgress, Job, Task};
use crate::work::{CheckpointPlan, ClearedReads, MachineState, Report, UnansweredReads, Work};

const MACHINE_IS_AWAY: &str = "no work comes while a snapshot is being installed";

/// Whether the machine may be called.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Sound,
    /// Its state is wrong, and it waits to be restored from a snapshot.
    Paused {
        /// Whether ordering has been told how far it has come.
        has_told_point: bool,
    },
    /// It has stopped amid a batch for good, and may be in any state.
    Halted,
}

/// Does ordering's [`Work`] on the state machine, in order.
///
/// A machine goes on after a read that met damage. So what it does leaves in two steps: its reports
/// after each piece of work, and its events and replies at the end of a turn. Those of a piece that has met damage
/// never leave.
pub(crate) struct Executor {
    /// `None` while a worker installs a snapshot into it.
    machine: Option<Box<dyn StateMachine>>,
    supported: Version,
    environment: Environment,
    checkpoints: MachineCheckpoints,
    /// One that was interrupted. No other work may come before its end.
    batch: Option<BatchInProgress>,
    replies: Replies,
    reports: Vec<Report>,
    skips: Vec<Skip>,
    /// Those whose batches have not begun.
    losses: Vec<Loss>,
    condition: Condition,
}

impl Executor {
    /// Takes a machine that has been restored from `latest`.
    pub(crate) fn new(machine: Box<dyn StateMachine>, latest: Checkpoint, config: &Config) -> Self {
        Self {
            machine: Some(machine),
            supported: config.supported,
            environment: Environment::default(),
            checkpoints: MachineCheckpoints::new(latest, config.limits.chunk_bytes),
            batch: None,
            replies: Replies::default(),
            reports: Vec::new(),
            skips: Vec::new(),
            losses: Vec::new(),
            condition: Condition::Sound,
        }
    }

    pub(crate) fn machine_state(&mut self) -> MachineState {
        runner::state_of(self.machine.as_deref_mut().expect(MACHINE_IS_AWAY))
    }

    /// `None` also while the machine cannot be asked.
    pub(crate) fn data_size(&self) -> Option<DataSize> {
        self.machine.as_ref().filter(|_| self.condition == Condition::Sound)?.data_size()
    }

    /// Whether more work should wait until the host has passed this turn's replies on.
    pub(crate) fn is_turn_full(&self) -> bool {
        self.replies.is_full()
    }

    pub(crate) fn is_amid_batch(&self) -> bool {
        self.batch.is_some()
    }

    /// Goes on with the batch that has begun.
    pub(crate) fn resume(&mut self, interrupt: Interrupt<'_>) {
        let Some(mut batch) = self.batch.take() else { return };
        let machine = self.machine.as_deref_mut().expect(MACHINE_IS_AWAY);
        let (watch, first_reply, first_report) =
            (DamageWatch::begin(), self.replies.mark(), self.reports.len());
        let apply = || batch.apply(machine, &mut self.replies, &mut self.reports, watch, interrupt);
        let progress = catch_unwind(AssertUnwindSafe(apply));
        if let Ok(Progress::Finished) = progress {
            self.reports.push(Report::Applied(runner::state_of(machine)));
        }
        // Damage explains a panic too.
        if watch.has_met_damage() {
            self.replies.retract(first_reply, RequestError::OutcomeUnknown);
            self.reports.truncate(first_report);
            self.batch = Some(batch);
            return self.pause();
        }
        match progress {
            Ok(Progress::Finished) => {}
            Ok(Progress::Interrupted) => self.batch = Some(batch),
            Ok(Progress::Held) => self.halt(batch, "it has promised not to apply it".into()),
            Err(panic) => self.halt(batch, message_of(&*panic)),
        }
    }

    fn halt(&mut self, batch: BatchInProgress, reason: String) {
        self.condition = Condition::Halted;
        self.reports.push(Report::Halted(batch.halt(reason)));
        batch.give_up(&mut self.replies);
    }

    fn pause(&mut self) {
        if self.condition == Condition::Sound {
            self.condition = Condition::Paused { has_told_point: false };
            self.reports.push(Report::Paused);
        }
        if let Some(batch) = self.batch.take() {
            self.tell_stuck(batch.point());
            batch.give_up(&mut self.replies);
        }
    }

    fn tell_stuck(&mut self, point: ApplyPoint) {
        if let Condition::Paused { has_told_point: has_told @ false } = &mut self.condition {
            *has_told = true;
            self.reports.push(Report::Stuck(point));
        }
    }

    /// The machine, if it is here and may be called.
    fn sound_machine(&mut self) -> Option<&mut (dyn StateMachine + 'static)> {
        self.machine.as_deref_mut().filter(|_| self.condition == Condition::Sound)
    }

    /// Fails the requests in work that was on its way when it halted or paused.
    fn refuse(&mut self, work: Work) {
        match work {
            Work::Apply(batch) => {
                self.tell_stuck(ApplyPoint::before(batch.id));
                let callers = batch.entries.iter().map(|entry| entry.caller());
                callers.for_each(|it| self.replies.fail(it, RequestError::OutcomeUnknown));
            }
            Work::Read(mut cleared) => {
                self.drop_unawaited(&mut cleared, |_| false);
                let none = UnansweredReads { reads: cleared.reads, needs_tick: false };
                self.reports.push(Report::Read(none));
            }
            _ => {}
        }
    }

    /// Refuses the reads whose callers have gone. A client that is cut off can leave thousands of large ones.
    pub(crate) fn drop_unawaited(
        &mut self,
        cleared: &mut ClearedReads,
        is_awaited: impl Fn(RequestId) -> bool,
    ) {
        cleared.reads.retain(|read| {
            let is_awaited = is_awaited(read.id);
            if !is_awaited {
                self.replies.fail(Some(read.id), RequestError::NotExecuted);
            }
            is_awaited
        });
    }

    /// Does all of a piece of work, for which no client waits.
    pub(crate) fn handle(&mut self, work: Work) {
        self.begin(work, &mut || false);
        while self.is_amid_batch() {
            // Only small replies are worth keeping for a client that asks again.
            self.reports
                .pop_if(|it| matches!(it, Report::BundleDone(outcome) if outcome.is_large()));
            if let Some(Report::BundleDone(outcome)) = self.reports.last_mut() {
                outcome.slow.clear();
            }
            self.resume(&mut || false);
        }
    }

    /// Does a piece of work, or a batch's first part if it is interrupted.
    pub(crate) fn begin(&mut self, work: Work, interrupt: Interrupt<'_>) {
        match work {
            Work::Skip(skip) => {
                self.skips.retain(|earlier| earlier.entry != skip.entry);
                self.skips.push(skip);
            }
            Work::Lose(loss) => self.losses.push(loss),
            _ if self.condition == Condition::Halted => self.refuse(work),
            Work::Pause => self.pause(),
            Work::Save if self.checkpoints.save() => {}
            Work::Save => self.reports.push(Report::NotSaved),
            Work::Rewrite(how) => {
                self.checkpoints.tasks.push(Task::Checkpoint(CheckpointTask::Rewrite(how)))
            }
            Work::Install => {
                self.sound_machine().into_iter().for_each(|machine| machine.release_events());
                let machine = self.machine.take().expect(MACHINE_IS_AWAY);
                let task = CheckpointTask::Install { machine, supported: self.supported };
                self.checkpoints.tasks.push(Task::Checkpoint(task));
            }
            _ if self.condition != Condition::Sound => self.refuse(work),
            Work::Apply(batch) => {
                self.batch = Some(BatchInProgress::new(
                    batch,
                    self.environment,
                    &self.skips,
                    &mut self.losses,
                ));
                self.resume(interrupt);
            }
            Work::Read(reads) => {
                let machine = self.machine.as_deref().expect(MACHINE_IS_AWAY);
                let rest = runner::answer(machine, reads, &mut self.replies, interrupt);
                self.reports.push(Report::Read(rest));
            }
            Work::SetEnvironment(environment) => self.set_environment(environment),
            Work::Freeze(plan) => self.freeze(plan),
        }
    }

    fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
        let Some(machine) = self.machine.as_deref_mut() else { return };
        let watch = DamageWatch::begin();
        machine.set_environment(environment);
        self.reports.push(Report::EnvironmentSet(runner::state_of(machine)));
        if watch.has_met_damage() {
            self.pause();
        }
    }

    fn freeze(&mut self, plan: CheckpointPlan) {
        let watch = DamageWatch::begin();
        self.checkpoints.freeze(plan, self.machine.as_deref_mut().expect(MACHINE_IS_AWAY));
        self.reports.push(Report::Frozen);
        if watch.has_met_damage() {
            self.checkpoints.unfreeze();
            self.pause();
        }
    }

    pub(crate) fn on_checkpoint_done(&mut self, done: CheckpointDone) {
        let report = match done {
            CheckpointDone::Saved { checkpoint, position, changes } => {
                self.rebase(&checkpoint);
                self.checkpoints.on_saved(&checkpoint, position, changes);
                Report::Saved(checkpoint)
            }
            CheckpointDone::Rewritten(checkpoint, outcome) => {
                self.rebase(&checkpoint);
                Report::Rewritten(checkpoint, outcome)
            }
            CheckpointDone::NoRoomToSave(frozen) => {
                self.checkpoints.on_no_room(frozen);
                Report::NoRoomToSave
            }
            CheckpointDone::NotSaved => {
                self.pause();
                Report::NotSaved
            }
            CheckpointDone::Installed { machine, checkpoint, manifest } => {
                self.machine = Some(machine);
                self.condition = Condition::Sound;
                self.checkpoints.advance(&checkpoint);
                Report::Installed { checkpoint, manifest, state: self.machine_state() }
            }
        };
        self.reports.push(report);
    }

    fn rebase(&mut self, latest: &Checkpoint) {
        self.sound_machine().into_iter().for_each(|machine| latest.rebase(machine.tables()));
        self.checkpoints.advance(latest);
    }

    pub(crate) fn on_digest_progress(&mut self, progress: DigestProgress) {
        match progress {
            DigestProgress::Unfinished(digester) => {
                self.checkpoints.tasks.push(Task::Digest(digester))
            }
            DigestProgress::Finished(checkpoint, digest) => {
                self.reports.push(Report::Digested { checkpoint, digest });
            }
            DigestProgress::Damaged => self.reports.push(Report::NotDigested),
        }
    }

    pub(crate) fn on_reply_built(&mut self, id: RequestId, reply: Option<Vec<u8>>) {
        match reply {
            Some(reply) => self.replies.push(id, reply),
            None => self.replies.fail(Some(id), RequestError::OutcomeUnknown),
        }
    }

    /// Lets the machine's events out. Its replies then follow among the [outputs](Self::outputs).
    pub(crate) fn end_turn(&mut self) {
        if let Some(machine) = self.sound_machine() {
            machine.release_events();
            let garbage = machine.take_garbage();
            self.checkpoints.tasks.extend(garbage.map(Task::Release));
        }
    }

    /// Ends a turn of recovery. Nobody waits for its replies, and its events stay until the member has started.
    pub(crate) fn end_replayed_turn(&mut self) {
        drop(self.sound_machine().and_then(|machine| machine.take_garbage()));
        self.replies = Replies::default();
    }

    pub(crate) fn reports(&mut self) -> impl Iterator<Item = Report> {
        self.reports.drain(..)
    }

    /// The jobs and replies of the turn that has ended.
    pub(crate) fn outputs(&mut self) -> impl Iterator<Item = Output> {
        let jobs = self.checkpoints.tasks.drain(..).map(|task| Output::Job(Job(task)));
        jobs.chain(self.replies.drain())
    }
}

fn message_of(panic: &dyn Any) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it has panicked").into()
}
