use std::time::Duration;

use crate::Instant;

const MEMORY: Duration = Duration::from_secs(20);
const COUNT_MAX: u32 = 7;

/// Counts failures, so that each waits twice as long as the one before. Some time after the last,
/// it forgets one for each [`MEMORY`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    count: u32,
    fresh_until: Instant,
}

impl Backoff {
    pub(crate) fn count_at(self, now: Instant) -> u32 {
        self.count.saturating_sub((now - self.fresh_until).div_duration_f32(MEMORY) as u32)
    }

    pub(crate) fn is_fresh(self, now: Instant) -> bool {
        now < self.fresh_until
    }

    /// The first event stays fresh for `span`, and each after it for twice as long.
    pub(crate) fn add(&mut self, now: Instant, span: Duration) {
        let before = self.count_at(now);
        *self = Self { count: COUNT_MAX.min(before + 1), fresh_until: now + span * (1 << before) };
    }
}
