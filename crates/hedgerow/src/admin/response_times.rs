//! How long to wait for members, which depends on how far away they turn out to be.

use std::sync::Mutex;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

/// A member that is near counts as unreachable after this long.
const PATIENCE_MIN: Duration = Duration::from_secs(2);

/// Until one member has answered, nothing tells a slow link from a silent member.
const PATIENCE_AT_FIRST: Duration = Duration::from_secs(20);

/// A question takes four round trips, with its connection. This many times as long is still in time.
const MARGIN: u32 = 3;
const ROUND_TRIPS_PER_QUESTION: u32 = 4;

/// The longest that a question is known to take.
#[derive(Default)]
pub(super) struct ResponseTimes(Mutex<Option<Duration>>);

impl ResponseTimes {
    pub(super) fn on_answer(&self, time: Duration) {
        let mut slowest = self.0.lock().expect("no holder of the pace panics");
        // A member that lies must not be able to hold the administrator for ever.
        *slowest = Some(time.min(PATIENCE_AT_FIRST)).max(*slowest);
    }

    /// A member has measured this round trip to another, which may be as far from here.
    pub(super) fn on_round_trip(&self, round_trip: Duration) {
        self.on_answer(round_trip.saturating_mul(ROUND_TRIPS_PER_QUESTION));
    }

    pub(super) fn patience(&self) -> Duration {
        let slowest = *self.0.lock().expect("no holder of the pace panics");
        slowest.map_or(PATIENCE_AT_FIRST, |time| PATIENCE_MIN.max(MARGIN * time))
    }

    /// The next of the `calls` that `began` together, unless none is left or the rest are too late.
    pub(super) async fn next<T: 'static>(
        &self,
        calls: &mut JoinSet<T>,
        began: Instant,
    ) -> Option<T> {
        let finished = timeout_at(began + self.patience(), calls.join_next()).await.ok()??;
        Some(finished.expect("asking does not panic"))
    }
}
