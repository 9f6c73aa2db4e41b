//! Whether a member is keeping up with its peers.

use std::time::Duration;

use hedgerow_consensus::{Instant, LogPosition};

/// A member has caught up if it applies what its peers have decided within this long, and the round trips
/// that it takes to fetch decisions and then their batches.
const LAG_MAX: Duration = Duration::from_secs(1);
const LAG_ROUND_TRIPS: u32 = 4;

/// It is close behind if that takes this long and this many rounds. Under a load that never lets
/// it come so close, having stayed caught up for a while must do.
const CLOSE_LAG: Duration = Duration::from_millis(30);
const CLOSE_ROUNDS: u32 = 8;
const CLOSE_AT_LAST: Duration = Duration::from_secs(10);

/// A position that peers had decided, and when this member learned that.
#[derive(Clone, Copy, Debug)]
struct Target {
    position: LogPosition,
    since: Instant,
}

/// Measures how long this member takes to apply what its peers have decided.
#[derive(Debug, Default)]
pub(crate) struct Readiness {
    /// What the peers had decided at some moment, until this member has applied that.
    target: Option<Target>,
    caught_up_since: Option<Instant>,
    lag: Duration,
}

impl Readiness {
    pub(crate) fn observe(
        &mut self,
        now: Instant,
        applied: LogPosition,
        decided_elsewhere: LogPosition,
        round_trip: Duration,
    ) {
        let Target { position, since } =
            *self.target.get_or_insert(Target { position: decided_elsewhere, since: now });
        let reached = applied >= position;
        let in_time = now - since <= LAG_MAX + LAG_ROUND_TRIPS * round_trip;
        let is_level = applied >= decided_elsewhere;
        let is_caught_up = is_level || (in_time && (reached || self.is_caught_up()));
        self.caught_up_since = is_caught_up.then(|| self.caught_up_since.unwrap_or(now));
        self.lag = if reached { now - since } else { self.lag.max(now - since) };
        self.target.take_if(|_| reached);
    }

    pub(crate) fn is_caught_up(&self) -> bool {
        self.caught_up_since.is_some()
    }

    pub(crate) fn is_close(&self, now: Instant, round_time: Duration) -> bool {
        let is_close = self.lag <= CLOSE_LAG + CLOSE_ROUNDS * round_time;
        self.caught_up_since.is_some_and(|since| is_close || now - since >= CLOSE_AT_LAST)
    }
}
