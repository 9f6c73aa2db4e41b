//! When to give the store's unused space back to the disk. Each step takes the place of a checkpoint.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_machine::RequestError;
use hedgerow_store::{ShrinkProgress, Slack};

use super::checkpoints::Checkpoints;
use super::services::Services;
use crate::interface::{Reply, RequestId};
use crate::storage::Rewrite;

/// The rest after each step leaves the disk to the log and the checkpoints. It doubles while readers hold the space.
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(10);

/// While checkpoints follow each other this closely, the file keeps room for several.
const BUSY: Duration = Duration::from_secs(2);
const CHECKPOINTS_WHEN_BUSY: u64 = 8;

/// On a full disk, or if an operator asks, it is worth moving data to gain this share.
const PERCENT_WHEN_PRESSED: u64 = 15;

/// A step moves this share of what a checkpoint's log holds.
const STEPS_PER_CHECKPOINT: u64 = 4;

/// The pace of the steps.
#[derive(Default)]
pub(super) struct Shrinking {
    /// What the last step has come to, unless a checkpoint has followed the last of all.
    progress: Option<ShrinkProgress>,
    step_at: Instant,
    pause: Duration,
    busy_until: Instant,
    /// Who waits for the file to be small, and will be served by the next step and those after it.
    waiting: Vec<RequestId>,
    /// Who has waited since before the last step began.
    served: Vec<RequestId>,
}

impl Shrinking {
    pub(super) fn request_for(&mut self, id: RequestId) {
        self.waiting.push(id);
        self.step_at = Instant::default();
    }

    pub(super) fn fail_requests(&mut self, services: &mut Services) {
        for id in self.waiting.drain(..).chain(self.served.drain(..)) {
            services.outbox.reply(id, Err(RequestError::NotExecuted));
        }
    }

    pub(super) fn poll(&mut self, checkpoints: &mut Checkpoints, services: &mut Services) {
        let (now, usual_bytes) = (services.now(), services.limits.checkpoint_bytes);
        let is_requested = !(self.waiting.is_empty() && self.served.is_empty());
        if !checkpoints.is_idle()
            || now < self.step_at
            || (self.progress == Some(ShrinkProgress::Finished) && !is_requested)
        {
            return;
        }
        self.served.append(&mut self.waiting);
        let step_bytes = usual_bytes / STEPS_PER_CHECKPOINT;
        let slack = if services.is_on_reserve || is_requested {
            Slack { percent: PERCENT_WHEN_PRESSED, bytes: step_bytes }
        } else {
            let checkpoints = if now < self.busy_until { CHECKPOINTS_WHEN_BUSY } else { 1 };
            Slack { percent: Slack::USUAL_PERCENT, bytes: checkpoints * usual_bytes }
        };
        if is_requested || self.progress.is_some() || checkpoints.latest().exceeds(slack) {
            checkpoints.rewrite(Rewrite::Shrink { slack, step_bytes }, services);
        } else {
            self.step_at = now + PAUSE_MIN;
        }
    }

    pub(super) fn on_step(
        &mut self,
        progress: ShrinkProgress,
        checkpoints: &Checkpoints,
        services: &mut Services,
    ) {
        let now = services.now();
        if progress == ShrinkProgress::Finished {
            for id in self.served.drain(..) {
                services.outbox.reply(id, Ok(Reply::Done(checkpoints.point().position)));
            }
        }
        let longer =
            if progress == ShrinkProgress::Waiting { 2 * self.pause } else { Duration::ZERO };
        self.pause = longer.clamp(PAUSE_MIN, PAUSE_MAX);
        self.step_at = now + self.pause;
        // A pass that has ended under load has left room for that, so it may be worth another later.
        self.progress =
            Some(progress).filter(|&it| it != ShrinkProgress::Finished || now >= self.busy_until);
    }

    /// A checkpoint has been saved or installed.
    pub(super) fn on_changed(&mut self, now: Instant) {
        self.progress.take_if(|progress| *progress == ShrinkProgress::Finished);
        self.busy_until = now + BUSY;
    }
}
