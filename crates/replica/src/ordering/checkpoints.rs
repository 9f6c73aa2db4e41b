//! When to take a checkpoint, and trimming the log behind it.
//!
//! The log is the store's write-ahead log. A checkpoint goes through these steps:
//!
//! 1. All that the store will not cover (the identity, undelivered batches and decisions, the engine's
//!    records) is logged again, in a frame of its own.
//! 2. Execution freezes the machine's state, behind the batches that have been delivered.
//! 3. Once that frame is synced, execution saves the state with the frame's number.
//! 4. The log before that frame is trimmed.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, LogPosition, QuorumConfig, WriteId};
use hedgerow_machine::RequestError;
use hedgerow_store::Checkpoint;

use super::log::ReplicatedLog;
use super::seams::FaultModel;
use super::services::Services;
use crate::interface::{Reply, RequestId, SavedCheckpoint};
use crate::protocol::LogPoint;
use crate::storage::{LogTask, Rewrite, Task};
use crate::work::{CheckPlan, CheckpointPlan, Work};

/// A machine's snapshot is saved whole. Logging this many times its size between two checkpoints
/// keeps that a fixed share of the cost.
const LOG_BYTES_PER_METADATA_BYTE: u64 = 2;

/// A snapshot that is no larger than this is cheap to save at any time.
const SMALL_METADATA_BYTES: u64 = 1 << 20;

/// On a full disk, checkpoints come this many times as often. The log then reuses its space, and deletions free some.
const FREQUENCY_ON_RESERVE: u32 = 8;

/// No checkpoint is taken for a repair sooner after the last.
const REPAIR_PAUSE: Duration = Duration::from_millis(250);

/// What a checkpoint does for the log.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Trimming,
    /// It only makes room in memory. The log goes on from where it did, since too much of it is live.
    Relieving,
}

/// The checkpoint that should begin now.
struct Due {
    kind: Kind,
    is_timed: bool,
}

/// How far the checkpoint under way has come.
#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Idle,
    /// The state is frozen, and may be saved once this write is synced.
    AwaitingSync(WriteId),
    /// Execution is saving or installing a checkpoint.
    Working,
}

/// This member's last checkpoint, and the workflow that takes the next.
pub(super) struct Checkpoints {
    /// Members that log alike would save at the same moments, and all be slow at once. So each
    /// takes its first checkpoint after a different share of the usual amount.
    next_share: f64,
    latest: Checkpoint,
    point: LogPoint,
    /// That of the state that is frozen.
    next_point: LogPoint,
    /// Whether that one drops history. One that is saved only because its changes have waited long, or for a repair,
    /// does not, until as much has been logged as would have called for a checkpoint anyway.
    next_drops_history: bool,
    /// The journal's size at the last one that dropped history.
    history_dropped_at_bytes: u64,
    /// The positions of the last two that dropped history.
    newer_position: LogPosition,
    older_position: LogPosition,
    /// Since when there have been changes that no checkpoint has taken.
    unsaved_since: Option<Instant>,
    activity: Activity,
    /// The journal's size at the last checkpoint that trimmed it.
    last_at_bytes: u64,
    is_requested: bool,
    /// Whether a repair waits for one. It counts as timed, since a peer that lies may ask for it again and again.
    is_wanted_for_repair: bool,
    frozen_at: Instant,
    /// Who waits for the next checkpoint to be saved.
    waiting: Vec<RequestId>,
    /// Who waits for the one under way.
    served: Vec<RequestId>,
}

fn share_of(quorums: QuorumConfig) -> f64 {
    ((quorums.me().index() + 1) as f64 / quorums.size() as f64).min(1.0)
}

impl Checkpoints {
    pub(super) fn new(latest: Checkpoint, point: LogPoint, quorums: QuorumConfig) -> Self {
        Self {
            next_share: share_of(quorums),
            latest,
            point,
            next_point: point,
            next_drops_history: true,
            history_dropped_at_bytes: 0,
            newer_position: point.position,
            older_position: 0,
            unsaved_since: None,
            activity: Activity::Idle,
            last_at_bytes: 0,
            is_requested: false,
            is_wanted_for_repair: false,
            frozen_at: Instant::default(),
            waiting: Vec::new(),
            served: Vec::new(),
        }
    }

    pub(super) fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    pub(super) fn point(&self) -> LogPoint {
        self.point
    }

    /// The point of the latest checkpoint, or of the one under way.
    pub(super) fn furthest_point(&self) -> LogPoint {
        if self.is_idle() { self.point } else { self.point.max(self.next_point) }
    }

    /// History up to here is dropped even if a peer lacks it. A peer that has downloaded the latest
    /// checkpoint so has the time between two to fetch what follows.
    pub(super) fn older_position(&self) -> LogPosition {
        self.older_position
    }

    pub(super) fn is_idle(&self) -> bool {
        self.activity == Activity::Idle
    }

    /// Asks for a checkpoint ahead of its time.
    pub(super) fn request(&mut self) {
        self.is_requested |= self.is_idle();
    }

    /// Asks for one soon, on behalf of a repair here or at a peer.
    pub(super) fn request_for_repair(&mut self) {
        self.is_wanted_for_repair = true;
    }

    /// Asks for one that holds all that has been delivered by now.
    pub(super) fn request_for(&mut self, id: RequestId) {
        self.waiting.push(id);
    }

    /// Fails those who wait, since no further checkpoint will be taken.
    pub(super) fn fail_requests(&mut self, services: &mut Services) {
        for id in self.waiting.drain(..).chain(self.served.drain(..)) {
            services.outbox.reply(id, Err(RequestError::NotExecuted));
        }
    }

    /// Shifts this member's next checkpoint against its peers', when they may have fallen into step.
    pub(super) fn stagger(&mut self, quorums: QuorumConfig) {
        self.next_share = share_of(quorums);
    }

    /// Takes the next step that is due. `log_other_records` logs the live records that are not the
    /// replicated log's own.
    pub(super) fn poll(
        &mut self,
        log: &ReplicatedLog,
        model: &dyn FaultModel,
        alarm: &mut Alarm,
        services: &mut Services,
        log_other_records: impl FnOnce(&mut Services),
    ) {
        let has_changes = log.execution.unsaved_bytes() > 0;
        self.unsaved_since = has_changes.then(|| self.unsaved_since.unwrap_or(alarm.now()));
        match self.due(log, services) {
            Some(due @ Due { kind: Kind::Trimming, .. }) => {
                // Recovery starts at the live records, so nothing may come before them in their frame.
                if !services.journal.is_open_empty() {
                    services.journal.flush_by(alarm.now());
                    services.flush(alarm);
                }
                if services.journal.is_open_empty() {
                    log_other_records(services);
                    log.log_live_records(services);
                    self.freeze(due, None, log, model, services);
                }
            }
            Some(due @ Due { kind: Kind::Relieving, .. }) => {
                self.freeze(due, None, log, model, services);
            }
            None => {}
        }
        if let Activity::AwaitingSync(write) = self.activity
            && services.journal.is_synced(write)
        {
            self.activity = Activity::Working;
            services.outbox.execute(Work::Save);
        }
    }

    fn due(&self, log: &ReplicatedLog, services: &Services) -> Option<Due> {
        if !self.is_idle() || services.is_paused() {
            return None;
        }
        let Services { journal, limits, .. } = services;
        let frequency = if services.is_on_reserve { FREQUENCY_ON_RESERVE } else { 1 };
        let logged = journal.total_bytes() - self.last_at_bytes;
        let reaches = |bytes: u64, limit: u64| {
            (bytes * u64::from(frequency)) as f64 >= limit as f64 * self.next_share
        };
        let metadata_cost = self.latest.note_bytes() * LOG_BYTES_PER_METADATA_BYTE;
        let is_log_long = reaches(logged, limits.checkpoint_bytes) && logged >= metadata_cost;
        let is_needed = self.is_requested
            || !self.waiting.is_empty()
            || reaches(log.execution.unsaved_bytes() as u64, limits.unsaved_bytes as u64);
        let is_old = |since| (services.now() - since) * frequency >= limits.checkpoint_interval;
        let is_late = self.unsaved_since.is_some_and(is_old)
            && logged.max(SMALL_METADATA_BYTES) >= metadata_cost;
        let is_late = is_late
            || (self.is_wanted_for_repair && services.now() - self.frozen_at >= REPAIR_PAUSE);
        let is_timed = !(is_log_long || is_needed);
        if is_timed && !is_late {
            None
        } else if logged >= log.lanes().undelivered_bytes() as u64 {
            // Logging the backlog again at most doubles what is written.
            Some(Due { kind: Kind::Trimming, is_timed })
        } else {
            (is_needed || is_late).then_some(Due { kind: Kind::Relieving, is_timed })
        }
    }

    /// Begins a checkpoint of what has been delivered, for a consistency check to digest.
    pub(super) fn begin_for_check(
        &mut self,
        check: CheckPlan,
        log: &ReplicatedLog,
        model: &dyn FaultModel,
        services: &mut Services,
    ) {
        self.freeze(
            Due { kind: Kind::Relieving, is_timed: false },
            Some(check),
            log,
            model,
            services,
        );
        self.stagger(log.quorums());
    }

    /// For a checkpoint that trims, the open frame holds the live records and nothing before them.
    fn freeze(
        &mut self,
        Due { kind, is_timed }: Due,
        check: Option<CheckPlan>,
        log: &ReplicatedLog,
        model: &dyn FaultModel,
        Services { journal, outbox, time, limits, .. }: &mut Services,
    ) {
        let mut replay_from = self.latest.replay_from();
        if kind == Kind::Trimming {
            replay_from = journal.open_id().0;
            self.last_at_bytes = journal.total_bytes();
        }
        let awaited = log.proof_write().max(WriteId(replay_from));
        if awaited == journal.open_id() {
            journal.flush_by(time.now);
        }
        let manifest = log.manifest(model).into();
        outbox.execute(Work::Freeze(CheckpointPlan { manifest, replay_from, check }));
        self.activity = Activity::AwaitingSync(awaited);
        self.next_point = log.delivery.point();
        let history_bytes = journal.total_bytes() - self.history_dropped_at_bytes;
        self.next_drops_history = !is_timed || history_bytes >= limits.checkpoint_bytes;
        if self.next_drops_history {
            self.history_dropped_at_bytes = journal.total_bytes();
        }
        self.unsaved_since = None;
        self.is_requested = false;
        self.is_wanted_for_repair = false;
        self.frozen_at = time.now;
        self.next_share = 1.0;
        self.served.append(&mut self.waiting);
    }

    pub(super) fn on_saved(&mut self, checkpoint: Checkpoint, services: &mut Services) {
        services.outbox.start_job(Task::Log(LogTask::Trim { keep_from: checkpoint.replay_from() }));
        let position = self.next_point.position;
        for id in self.served.drain(..) {
            let saved =
                SavedCheckpoint { checkpoint: checkpoint.clone(), position, attestation: None };
            services.outbox.reply(id, Ok(Reply::Checkpoint(saved.into())));
        }
        if self.next_drops_history {
            self.older_position = std::mem::replace(&mut self.newer_position, position);
        }
        self.point = self.next_point;
        self.on_rewritten(checkpoint, services);
    }

    pub(super) fn on_not_saved(&mut self) {
        self.activity = Activity::Idle;
    }

    /// Has the latest checkpoint written anew. It must be idle.
    pub(super) fn rewrite(&mut self, how: Rewrite, services: &mut Services) {
        self.activity = Activity::Working;
        services.outbox.execute(Work::Rewrite(how));
    }

    /// Takes a checkpoint with the same contents as the latest.
    pub(super) fn on_rewritten(&mut self, latest: Checkpoint, services: &mut Services) {
        self.activity = Activity::Idle;
        let older = std::mem::replace(&mut self.latest, latest);
        services.outbox.start_job(Task::Release(Box::new(older)));
    }

    /// No checkpoint may begin while a snapshot is being installed.
    pub(super) fn begin_install(&mut self) {
        self.activity = Activity::Working;
    }

    pub(super) fn on_installed(
        &mut self,
        installed: Checkpoint,
        point: LogPoint,
        services: &mut Services,
    ) {
        self.older_position = std::mem::replace(&mut self.newer_position, point.position);
        self.point = point;
        self.on_rewritten(installed, services);
    }
}
