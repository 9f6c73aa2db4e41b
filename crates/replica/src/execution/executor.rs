//! The owner of the state machine.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hedgerow_machine::{Environment, RequestError, StateMachine, Version};
use hedgerow_store::Checkpoint;

use super::checkpoints::MachineCheckpoints;
use super::replies::Replies;
use super::runner::{self, BatchInProgress, Interrupt, Progress};
use crate::config::Config;
use crate::interface::{Output, RequestId};
use crate::protocol::Skip;
use crate::storage::{CheckpointDone, CheckpointTask, DigestProgress, Job, Task};
use crate::work::{ClearedReads, MachineState, Report, UnansweredReads, Work};

const MACHINE_IS_AWAY: &str = "no work comes while a snapshot is being installed";

/// Does ordering's [`Work`] on the state machine, in order.
///
/// A machine goes on after a read that met damage. So what it does leaves in two steps: its reports
/// after each piece of work, and its events and replies at the end of a turn. Neither leaves once the
/// store is known to be damaged.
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
    /// Whether it has stopped amid a batch for good. The machine may then be in any state, and is never called.
    has_halted: bool,
    has_failed: bool,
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
            has_halted: false,
            has_failed: false,
        }
    }

    pub(crate) fn machine_state(&mut self) -> MachineState {
        runner::state_of(self.machine.as_deref_mut().expect(MACHINE_IS_AWAY))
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
        let Some(mut batch) = self.batch.take().filter(|_| !self.has_failed) else { return };
        let (machine, latest) =
            (self.machine.as_deref_mut().expect(MACHINE_IS_AWAY), self.checkpoints.latest());
        let apply =
            || batch.apply(machine, latest, &mut self.replies, &mut self.reports, interrupt);
        match catch_unwind(AssertUnwindSafe(apply)) {
            Ok(Progress::Finished) => self.reports.push(Report::Applied(runner::state_of(machine))),
            Ok(Progress::Interrupted) => self.batch = Some(batch),
            Ok(Progress::Held) => self.halt(batch, "it has promised not to apply it".into()),
            Err(panic) => self.halt(batch, message_of(&*panic)),
        }
        self.fail_if_damaged();
    }

    fn halt(&mut self, batch: BatchInProgress, reason: String) {
        self.has_halted = true;
        self.reports.push(Report::Halted(batch.halt(reason, &mut self.replies)));
    }

    /// Fails the requests in work that was on its way when it halted.
    fn refuse(&mut self, work: Work) {
        match work {
            Work::Apply(batch) => {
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
        if self.has_failed {
            return;
        }
        if self.has_halted {
            return self.refuse(work);
        }
        let machine = self.machine.as_deref_mut();
        match work {
            Work::Apply(batch) => {
                self.batch = Some(BatchInProgress::new(batch, self.environment, &self.skips));
                return self.resume(interrupt);
            }
            Work::Read(reads) => {
                let (machine, latest) =
                    (machine.expect(MACHINE_IS_AWAY), self.checkpoints.latest());
                let rest = runner::answer(machine, reads, latest, &mut self.replies, interrupt);
                self.reports.push(Report::Read(rest));
            }
            Work::SetEnvironment(environment) => {
                self.environment = environment;
                if let Some(machine) = machine {
                    machine.set_environment(environment);
                    self.reports.push(Report::EnvironmentSet(runner::state_of(machine)));
                }
            }
            Work::Freeze(plan) => {
                self.checkpoints.freeze(plan, machine.expect(MACHINE_IS_AWAY));
                self.reports.push(Report::Frozen);
            }
            Work::Save => self.checkpoints.save(),
            Work::Skip(skip) => {
                self.skips.retain(|earlier| earlier.entry != skip.entry);
                self.skips.push(skip);
            }
            Work::Install => {
                let mut machine = self.machine.take().expect(MACHINE_IS_AWAY);
                machine.release_events();
                let task = CheckpointTask::Install { machine, supported: self.supported };
                self.checkpoints.tasks.push(Task::Checkpoint(task));
            }
        }
        self.fail_if_damaged();
    }

    pub(crate) fn on_checkpoint_done(&mut self, done: CheckpointDone) {
        // Damage is remembered only by the file that a snapshot is about to replace.
        self.fail_if_damaged();
        let report = match done {
            CheckpointDone::Saved { checkpoint, position, .. } if self.has_halted => {
                Report::Saved { checkpoint, position }
            }
            CheckpointDone::Saved { checkpoint, position, changes } => {
                let machine = self.machine.as_deref_mut().expect(MACHINE_IS_AWAY);
                self.checkpoints.on_saved(&checkpoint, position, changes, machine);
                Report::Saved { checkpoint, position }
            }
            CheckpointDone::NoRoomToSave(frozen) => {
                self.checkpoints.on_no_room(frozen);
                Report::NoRoomToSave
            }
            CheckpointDone::Installed { machine, checkpoint, manifest } => {
                self.machine = Some(machine);
                self.checkpoints.on_installed(&checkpoint);
                Report::Installed { checkpoint, manifest, state: self.machine_state() }
            }
            CheckpointDone::NoRoomToInstall(mut machine) => {
                machine.set_environment(self.environment);
                self.machine = Some(machine);
                Report::NoRoomToInstall
            }
        };
        self.reports.push(report);
    }

    pub(crate) fn on_digest_progress(&mut self, progress: DigestProgress) {
        match progress {
            DigestProgress::Unfinished(digester) => {
                self.checkpoints.tasks.push(Task::Digest(digester))
            }
            DigestProgress::Finished(checkpoint, digest) => {
                self.reports.push(Report::Digested { checkpoint, digest });
            }
        }
    }

    pub(crate) fn on_reply_built(&mut self, id: RequestId, reply: Option<Vec<u8>>) {
        match reply {
            Some(reply) => self.replies.push(id, reply),
            None => self.replies.fail(Some(id), RequestError::OutcomeUnknown),
        }
    }

    fn fail_if_damaged(&mut self) {
        if !self.has_failed
            && let Some(damage) = self.checkpoints.latest().damage()
        {
            self.has_failed = true;
            self.reports = vec![Report::Failed(damage.into())];
        }
    }

    /// Lets the machine's events out. Its replies then follow among the [outputs](Self::outputs).
    pub(crate) fn end_turn(&mut self) {
        self.fail_if_damaged();
        if self.has_failed {
            self.replies = Replies::default();
        } else if let Some(machine) = self.machine.as_mut().filter(|_| !self.has_halted) {
            machine.release_events();
            self.checkpoints.tasks.extend(machine.take_garbage().map(Task::Release));
        }
    }

    /// Ends a turn of recovery. Nobody waits for its replies, and its events stay until the member has started.
    pub(crate) fn end_replayed_turn(&mut self) {
        let machine = self.machine.as_mut().filter(|_| !self.has_halted);
        drop(machine.and_then(|machine| machine.take_garbage()));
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
