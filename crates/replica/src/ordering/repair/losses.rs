//! Giving up keys of which no member has a good copy.
//!
//! 1. A voter that hears from all the others that they have damage where it has, says so in the log.
//! 2. Once every voter has, the keys that all have named are lost. Each member removes them at the same point in the
//!    log, and the state machine makes the rest of its state agree.
//! 3. That point is the last motion's batch, if some voter still applies. Those that have paused then take its snapshot.
//! 4. Otherwise it is as far as any of them has come, which lies behind. So each saves the loss in a file, starts again,
//!    and applies it as it replays its log.
//!
//! At an [impasse](super::impasse), some voters are excused from the first two steps.
//!
//! To learn of all that, a paused member goes on delivering meanwhile, and runs only the control commands.

use std::time::Duration;

use hedgerow_consensus::{Instant, LogPosition};
use hedgerow_disk::DiskError;
use hedgerow_machine::{LogTime, Version};

use crate::ordering::checkpoints::Checkpoints;
use crate::ordering::log::ReplicatedLog;
use crate::ordering::services::{Outbox, Services};
use crate::protocol::{ApplyPoint, Control, LogPoint, Loss, LossMotion, MemberId, TablePart};
use crate::storage::{LogTask, LossFile, Task};
use crate::work::Work;

/// How often a voter repeats its motion.
const MOTION_PAUSE: Duration = Duration::from_millis(500);

/// Damage that no peer can mend.
struct Finding {
    excused: Vec<MemberId>,
    parts: Vec<TablePart>,
    earlier_losses: u64,
    /// What had been delivered when it was found.
    found_at: LogPoint,
}

/// What a member does about a retroactive loss that it has not applied. Either way it applies nothing more.
pub(super) enum Remedy {
    /// It starts again, once the loss is saved.
    Replay,
    /// Its checkpoint is beyond the loss, so its state is not the one that the others will have.
    ReplaceState,
}

/// This member's part in agreeing on losses, and in applying those that lie behind.
pub(crate) struct Losses {
    file: LossFile,
    /// The retroactive ones that this boot has started with.
    saved: Vec<Loss>,
    /// How many of the log's losses this boot has seen to.
    handled: u64,
    is_restarting: bool,
    finding: Option<Finding>,
    /// The first step that has not run, while this member is paused.
    stuck_at: Option<ApplyPoint>,
    move_at: Instant,
}

impl Losses {
    /// Reads the file and tells execution of the losses, which must come before any batch.
    pub(crate) fn recover(file: LossFile, outbox: &mut Outbox) -> Result<Self, DiskError> {
        let saved = file.read()?.unwrap_or_default();
        saved.iter().for_each(|loss| outbox.execute(Work::Lose(loss.clone())));
        Ok(Self {
            file,
            saved,
            handled: 0,
            is_restarting: false,
            finding: None,
            stuck_at: None,
            move_at: Instant::default(),
        })
    }

    /// Whether a replay that has `delivered` so much has yet to apply one. No checkpoint may succeed before that.
    pub(crate) fn lie_ahead(&self, delivered: LogPosition) -> bool {
        self.saved.iter().any(|loss| delivered < loss.takes_effect.batch.position)
    }

    pub(crate) fn on_stuck(&mut self, point: ApplyPoint) {
        self.stuck_at = Some(point);
        self.finding = None;
        self.move_at = Instant::default();
    }

    pub(super) fn stuck_at(&self) -> Option<ApplyPoint> {
        self.stuck_at
    }

    pub(super) fn on_installed(&mut self) {
        self.stuck_at = None;
        self.finding = None;
    }

    /// The parts that this boot's replay has given up, although its first checkpoint still holds them.
    pub(super) fn saved_parts(&self) -> Vec<TablePart> {
        self.saved.iter().flat_map(|loss| loss.parts.clone()).collect()
    }

    /// A new checkpoint may have healed what was found.
    pub(super) fn on_checkpoint(&mut self, is_still_damaged: impl Fn(&TablePart) -> bool) {
        self.finding.take_if(|finding| !finding.parts.iter().all(is_still_damaged));
    }

    /// Whether the voters may be about to agree on a loss, of which this member need not know if it `lacks_donor`.
    pub(super) fn are_in_question(&self, lacks_donor: bool) -> bool {
        (self.finding.is_some() || lacks_donor) && !self.is_restarting
    }

    pub(crate) fn are_allowed(log: &ReplicatedLog) -> bool {
        log.execution.survives_loss()
            && log.membership().version >= Version::V2
            && !log.config().is_salvaging
    }

    /// Whether this member has paused beyond a loss of that part. To lose it again would only start all members again.
    pub(super) fn has_given_up(&self, part: &TablePart) -> bool {
        self.saved.iter().any(|loss| Some(loss.takes_effect) <= self.stuck_at && loss.covers(part))
    }

    /// Takes the parts of which no member has a good copy, as far as this one knows.
    pub(super) fn observe(
        &mut self,
        mut parts: Vec<TablePart>,
        excused: Vec<MemberId>,
        log: &ReplicatedLog,
    ) {
        parts.retain(|part| !self.has_given_up(part));
        let earlier_losses = log.control_state().losses.count;
        if parts.is_empty() || !Self::are_allowed(log) {
            self.finding = None;
        } else if !self.finding.as_ref().is_some_and(|it| {
            it.parts == parts && it.excused == excused && it.earlier_losses == earlier_losses
        }) {
            self.finding =
                Some(Finding { excused, parts, earlier_losses, found_at: log.delivery.point() });
        }
    }

    /// The control command that this voter should submit now, when the cluster's time is `clock`.
    pub(super) fn motion(
        &mut self,
        checkpoints: &mut Checkpoints,
        clock: LogTime,
        services: &Services,
    ) -> Option<Control> {
        let finding = self.finding.as_ref().filter(|_| !self.is_restarting)?;
        if !services.is_paused() && !finding.found_at.is_covered_by(checkpoints.point()) {
            // A newer value may be in memory, and a checkpoint then puts it in the place of the damaged one.
            checkpoints.request_for_repair();
            return None;
        }
        let motion = LossMotion {
            earlier_losses: finding.earlier_losses,
            made_at: clock,
            excused: finding.excused.clone(),
            damaged: finding.parts.clone(),
            stuck_at: self.stuck_at,
        };
        self.take_turn(services.now()).then_some(Control::DeclareLost(motion))
    }

    /// Returns whether a motion is due, and if so puts the next one off.
    pub(super) fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = now >= self.move_at;
        if is_due {
            self.move_at = now + MOTION_PAUSE;
        }
        is_due
    }

    /// Sees to the retroactive losses that have been delivered. It must come before the next checkpoint begins.
    pub(super) fn follow(
        &mut self,
        log: &ReplicatedLog,
        checkpoints: &Checkpoints,
        outbox: &mut Outbox,
    ) -> Option<Remedy> {
        let agreement = &log.control_state().losses;
        let unhandled = agreement.count - std::mem::replace(&mut self.handled, agreement.count);
        let is_needed = |loss: &Loss| checkpoints.point().position < loss.agreed_in.position;
        let news = &agreement.recent[agreement.recent.len().saturating_sub(unhandled as usize)..];
        let unsaved = news
            .iter()
            .filter(|&loss| loss.is_retroactive() && is_needed(loss) && !self.saved.contains(loss));
        let unsaved = Vec::from_iter(unsaved.cloned());
        let takes_effect = unsaved.iter().map(|loss| loss.takes_effect).min()?;
        let last_cut_before = LogPoint {
            position: takes_effect.batch.position.saturating_sub(1),
            is_amid_cut: false,
        };
        let may_replay = self.stuck_at.is_some_and(|it| it <= takes_effect)
            || checkpoints.furthest_point().is_covered_by(last_cut_before);
        if !may_replay {
            return Some(Remedy::ReplaceState);
        }
        self.is_restarting = true;
        self.saved.retain(is_needed);
        self.saved.extend(unsaved);
        outbox.start_job(Task::Log(LogTask::SaveLosses(self.file.clone(), self.saved.clone())));
        Some(Remedy::Replay)
    }
}
