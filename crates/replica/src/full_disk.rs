//! Writes that found the disk full, and are tried again until it is not.
//!
//! Meanwhile the member is as one whose disk is stuck: it vouches for nothing new, and the others
//! go on without it.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant};

use crate::Output;

const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// A write that has not failed again after this long has succeeded, or is merely slow.
const MEMORY: Duration = Duration::from_secs(1);

/// A copy of a store starts over each time, and fills the disk again if it does not fit.
const MEMORY_OF_A_COPY: Duration = Duration::from_secs(10);

pub(crate) struct FullDisk<M> {
    jobs: Vec<Output<M>>,
    full_until: Option<Instant>,
    retry_at: Instant,
}

impl<M> FullDisk<M> {
    pub(crate) fn new() -> Self {
        Self { jobs: Vec::new(), full_until: None, retry_at: Instant::default() }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.full_until.is_some()
    }

    /// Takes the job to repeat, or none if it was part of a copy.
    pub(crate) fn on_failure(&mut self, job: Option<Output<M>>, now: Instant) {
        let until = now + if job.is_some() { MEMORY } else { MEMORY_OF_A_COPY };
        if self.full_until.is_none() {
            tracing::error!("the disk is full; this member steps aside until there is room");
        }
        self.full_until = self.full_until.max(Some(until));
        if self.jobs.is_empty() {
            self.retry_at = now + RETRY_PAUSE;
        }
        self.jobs.extend(job);
    }

    pub(crate) fn poll(&mut self, alarm: &mut Alarm, outputs: &mut Vec<Output<M>>) {
        if !self.jobs.is_empty() {
            if alarm.is_due(self.retry_at) {
                outputs.append(&mut self.jobs);
            }
        } else if self.full_until.take_if(|at| alarm.is_due(*at)).is_some() {
            tracing::info!("the disk takes writes again");
        }
    }
}
