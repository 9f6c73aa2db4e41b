use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A reading of the cluster's steady clock, which never runs backwards and is the same on every
/// member for the same command. The clock starts at the members' wall clocks, and does not follow
/// them when they step. So use it for durations, and [`Context::date`](crate::Context::date) for the date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogTime(u64);

impl LogTime {
    /// The time that many microseconds after the Unix epoch.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Microseconds since the Unix epoch.
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if that is later.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// The time `span` later.
    pub fn after(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    /// The time `span` earlier.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }

    /// The time that many microseconds later, or earlier if they are negative.
    #[doc(hidden)]
    pub fn shifted(self, micros: i64) -> Self {
        Self(self.0.saturating_add_signed(micros))
    }

    /// The microseconds by which this is later than `other`, or less than zero if it is earlier.
    #[doc(hidden)]
    pub fn lead_over(self, other: Self) -> i64 {
        self.0.wrapping_sub(other.0) as i64
    }
}
