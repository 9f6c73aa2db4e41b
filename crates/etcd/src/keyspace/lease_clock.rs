//! The clock that leases run on. It is log time without the outages, during which no holder could
//! have refreshed its lease.
//!
//! While there are leases, an idle cluster is asked for a batch at intervals. A longer gap between
//! two batches shows that there was no quorum, and what exceeds the interval is not counted.

use std::time::Duration;

use hedgerow_machine::LogTime;
use serde::{Deserialize, Serialize};

/// The interval is this fraction of what the first lease has left, which is the most that it loses
/// to an outage. So a cluster with only long leases stays almost idle.
const INTERVALS_PER_REMAINDER: u32 = 8;
const INTERVAL_MIN: Duration = Duration::from_millis(250);

/// A batch that is no later than this was only slow, or had to wait for a change of leader.
const GRACE: Duration = Duration::from_millis(250);

/// How far lease time is behind log time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct LeaseClock {
    /// The log time that has not been counted.
    outages: Duration,
}

/// The wait for the batch after the latest.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    /// The log time of the latest.
    pub(super) since: LogTime,
    /// When the first lease ends, by the lease clock.
    pub(super) first_end: LogTime,
}

impl LeaseClock {
    /// Its reading at the log time of a batch that it has [reached](Self::reach).
    pub(super) fn read(self, now: LogTime) -> LogTime {
        now.before(self.outages)
    }

    fn interval(self, wait: Wait) -> Duration {
        INTERVAL_MIN.max(wait.first_end.since(self.read(wait.since)) / INTERVALS_PER_REMAINDER)
    }

    /// The log time at which the next batch should come.
    pub(super) fn next_batch(self, wait: Wait) -> LogTime {
        wait.since.after(self.interval(wait)).min(wait.first_end.after(self.outages))
    }

    /// The clock once it has stood still for that long.
    pub(super) fn stopped_for(self, outage: Duration) -> Self {
        Self { outages: self.outages + outage }
    }

    /// The clock once the next batch has come at `now`.
    pub(super) fn reach(self, wait: Wait, now: LogTime) -> Self {
        self.stopped_for(now.since(wait.since).saturating_sub(self.interval(wait) + GRACE))
    }
}
