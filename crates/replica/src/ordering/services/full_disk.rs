//! Writes that found the disk full, and are tried again until it is not.
//!
//! Meanwhile the member is as one whose disk is stuck: it vouches for nothing new, and the others
//! go on without it.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant};

use super::outbox::Outbox;
use crate::storage::{LogTask, Task};
use crate::work::Work;

const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// A write that has not failed again after this long has succeeded, or is merely slow.
const MEMORY: Duration = Duration::from_secs(1);

/// A download starts over each time, and fills the disk again if the snapshot does not fit.
const MEMORY_OF_A_DOWNLOAD: Duration = Duration::from_secs(10);

/// A write to try again.
pub(crate) enum Retry {
    Append(LogTask),
    SaveCheckpoint,
}

/// Whether the disk counts as full, and the writes that wait for room.
#[derive(Default)]
pub(crate) struct FullDisk {
    retries: Vec<Retry>,
    full_until: Option<Instant>,
    retry_at: Instant,
}

impl FullDisk {
    pub(crate) fn is_full(&self) -> bool {
        self.full_until.is_some()
    }

    /// Takes the write to repeat, or none if it was part of a download.
    pub(crate) fn on_failure(&mut self, retry: Option<Retry>, now: Instant) {
        let until = now + if retry.is_some() { MEMORY } else { MEMORY_OF_A_DOWNLOAD };
        if self.full_until.is_none() {
            tracing::error!("the disk is full; this member steps aside until there is room");
        }
        self.full_until = self.full_until.max(Some(until));
        if self.retries.is_empty() {
            self.retry_at = now + RETRY_PAUSE;
        }
        self.retries.extend(retry);
    }

    pub(crate) fn poll(&mut self, alarm: &mut Alarm, outbox: &mut Outbox) {
        if self.retries.is_empty() {
            if self.full_until.take_if(|until| alarm.is_due(*until)).is_some() {
                tracing::info!("the disk takes writes again");
            }
        } else if alarm.is_due(self.retry_at) {
            for retry in self.retries.drain(..) {
                match retry {
                    Retry::Append(task) => outbox.start_job(Task::Log(task)),
                    Retry::SaveCheckpoint => outbox.execute(Work::Save),
                }
            }
        }
    }
}
