use std::time::Duration;

use crate::Instant;

const MEMORY: Duration = Duration::from_secs(20);
const COUNT_MAX: u32 = 7;

/// Counts events, and from some time after the last forgets one for each [`MEMORY`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grudge {
    count: u32,
    fresh_until: Instant,
}

impl Grudge {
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
