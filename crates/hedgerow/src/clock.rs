//! Real time, as a replica takes it.

use std::pin::Pin;
use std::time::{Duration, SystemTime};

use hedgerow_consensus::Instant;
use hedgerow_replica::{LogTime, Time};

#[derive(Clone, Copy)]
pub(crate) struct Clock(tokio::time::Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(tokio::time::Instant::now())
    }

    pub(crate) fn read(self) -> Time {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let wall = LogTime::from_micros(wall.as_micros() as u64);
        Time { now: Instant::default() + self.0.elapsed(), wall }
    }

    /// Moving a timer costs more than the odd poll that finds nothing to do.
    pub(crate) fn ring_by(self, timer: Pin<&mut tokio::time::Sleep>, instant: Instant) {
        let wake = self.0 + Duration::from_micros(instant.0);
        if timer.is_elapsed() || wake < timer.deadline() {
            timer.reset(wake);
        }
    }
}
