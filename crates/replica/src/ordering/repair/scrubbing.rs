//! Reading the whole store again and again, so that damage is found while peers still have good copies.
//!
//! It takes no part in consensus, and holds a checkpoint for one slice only. So it goes on under any load.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_store::Checkpoint;

use crate::ordering::services::Services;
use crate::storage::{LogTask, ScrubCursor, Task, UpkeepTask};

/// The rest after each slice, which is as large as a chunk.
const SLICE_PAUSE: Duration = Duration::from_millis(125);

/// The first pass begins after this share of the rest between two.
const FIRST_PAUSE_DIVISOR: u32 = 10;

/// The pass that is under way.
pub(super) struct Scrubbing {
    cursor: ScrubCursor,
    /// `None` while the reader has a slice.
    slice_at: Option<Instant>,
    passes: u64,
    /// The first frame of the log that a start needed, as of the last slice.
    replay_from: u64,
}

impl Scrubbing {
    pub(super) fn new(services: &Services) -> Self {
        let first_at = services.now() + services.limits.scrub_interval / FIRST_PAUSE_DIVISOR;
        Self { cursor: ScrubCursor::default(), slice_at: Some(first_at), passes: 0, replay_from: 0 }
    }

    /// How many times this boot has read the whole store.
    pub(super) fn passes(&self) -> u64 {
        self.passes
    }

    /// Begins the next pass now, unless one is under way.
    pub(super) fn hurry(&mut self, now: Instant) {
        self.slice_at = self.slice_at.map(|at| at.min(now + SLICE_PAUSE));
    }

    pub(super) fn poll(&mut self, latest: &Checkpoint, services: &mut Services) {
        if self.slice_at.take_if(|at| *at <= services.now()).is_some() {
            // The log of a busy member is soon trimmed, and reading it would hold up its writes.
            let earlier = std::mem::replace(&mut self.replay_from, latest.replay_from());
            if self.cursor.is_at_start() && self.replay_from == earlier {
                services.outbox.start_job(Task::Log(LogTask::Scrub { from: earlier }));
            }
            let (from, bytes) = (std::mem::take(&mut self.cursor), services.limits.chunk_bytes);
            services.outbox.start_job(Task::Upkeep(UpkeepTask::Scrub {
                checkpoint: latest.clone(),
                from,
                bytes,
            }));
        }
    }

    pub(super) fn on_scrubbed(&mut self, rest: Option<ScrubCursor>, services: &Services) {
        let pause = if rest.is_some() { SLICE_PAUSE } else { services.limits.scrub_interval };
        self.slice_at = Some(services.now() + pause);
        self.passes += u64::from(rest.is_none());
        self.cursor = rest.unwrap_or_default();
    }
}
