use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A reading of one member's monotonic clock, in microseconds from an arbitrary origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instant(pub u64);

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_micros()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Instant {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// Collects the earliest time at which anything wants to be polled again.
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    now: Instant,
    earliest: Option<Instant>,
}

impl Alarm {
    /// An alarm that is not set.
    pub fn new(now: Instant) -> Self {
        Self { now, earliest: None }
    }

    /// The time of this poll.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Whether `deadline` has come. If not, the alarm will ring by then.
    #[must_use]
    pub fn is_due(&mut self, deadline: Instant) -> bool {
        self.ring_by(deadline);
        deadline <= self.now
    }

    /// Rings by `deadline`, unless that has come.
    pub fn ring_by(&mut self, deadline: Instant) {
        if deadline > self.now {
            self.earliest = Some(self.earliest.map_or(deadline, |set| set.min(deadline)));
        }
    }

    /// Returns the time `span` from now, and rings by then.
    pub fn after(&mut self, span: Duration) -> Instant {
        let deadline = self.now + span;
        self.ring_by(deadline);
        deadline
    }

    /// When to poll again.
    pub fn earliest(&self) -> Option<Instant> {
        self.earliest
    }
}
