//! When the host's task waits without sleeping, and when it lets more requests gather before a poll.

use std::time::Duration;

use hedgerow_consensus::Instant;

/// The host stays awake for a sync only if so many in a row have taken less than this, and then for no longer. On busy
/// cores staying awake makes a sync seem slow, since only a thread that sleeps gets ahead of others when it is woken.
const QUICK_SYNC: Duration = Duration::from_micros(300);
const QUICK_SYNCS_MIN: u32 = 8;

/// The number of quick syncs required doubles each time that staying awake fails at once, up to this many times.
const DOUBLINGS_MAX: u32 = 8;

/// A frame of this size holds a few small commands at most. With more, the cores have other work and stay awake anyway.
const LONE_FRAME_BYTES_MAX: usize = 256;

/// Requests are gathered only while this many are unanswered, so that a lone client never waits for others.
const GATHERING_FROM_REQUESTS: usize = 4;
const GATHERING_MAX: Duration = Duration::from_micros(100);

/// A write of the log that is under way.
struct PendingSync {
    began: Instant,
    bytes: usize,
}

/// What the host knows of the work that it waits for.
#[derive(Default)]
pub(super) struct Pacing {
    sync: Option<PendingSync>,
    quick_syncs_in_a_row: u32,
    doublings: u32,
    unanswered: usize,
}

impl Pacing {
    pub(super) fn on_request(&mut self) {
        self.unanswered += 1;
    }

    /// A request has been answered, or left to a worker.
    pub(super) fn on_request_done(&mut self) {
        self.unanswered -= 1;
    }

    pub(super) fn on_sync_begun(&mut self, bytes: usize, now: Instant) {
        self.sync = Some(PendingSync { began: now, bytes });
    }

    /// Some job has ended. Nearly always it is the sync, and a wrong guess costs at most one short wait.
    pub(super) fn on_completion(&mut self, now: Instant) {
        let Some(sync) = self.sync.take() else { return };
        if now - sync.began < QUICK_SYNC {
            self.quick_syncs_in_a_row = self.quick_syncs_in_a_row.saturating_add(1);
            return;
        }
        match std::mem::take(&mut self.quick_syncs_in_a_row).checked_sub(self.quick_syncs_needed())
        {
            None => {}
            Some(..QUICK_SYNCS_MIN) => self.doublings = DOUBLINGS_MAX.min(self.doublings + 1),
            Some(_) => self.doublings = 0,
        }
    }

    fn quick_syncs_needed(&self) -> u32 {
        QUICK_SYNCS_MIN << self.doublings
    }

    /// Until when to look for input instead of sleeping. A lone write wakes several threads in turn, and waking an idle
    /// core takes about as long as a quick disk's sync.
    pub(super) fn stay_awake_until(&self) -> Option<Instant> {
        let sync = self.sync.as_ref().filter(|it| it.bytes <= LONE_FRAME_BYTES_MAX)?;
        (self.quick_syncs_in_a_row >= self.quick_syncs_needed()
            && self.unanswered < GATHERING_FROM_REQUESTS)
            .then(|| sync.began + QUICK_SYNC)
    }

    /// Until when to put the next poll off, for as long as connections go on bringing requests. They then share a
    /// batch or a round of reads, which costs as much as several requests.
    pub(super) fn gather_until(&self, now: Instant) -> Option<Instant> {
        (self.unanswered >= GATHERING_FROM_REQUESTS).then(|| now + GATHERING_MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_stays_awake_only_during_a_small_sync_on_a_quick_disk() {
        let mut pacing = Pacing::default();
        assert_eq!(pacing.stay_awake_until(), None);
        let mut sync = |bytes, began, ended| {
            pacing.on_sync_begun(bytes, Instant(began));
            let until = pacing.stay_awake_until();
            pacing.on_completion(Instant(ended));
            assert_eq!(pacing.stay_awake_until(), None);
            until
        };
        for needed in [QUICK_SYNCS_MIN, 2 * QUICK_SYNCS_MIN] {
            assert!((0..needed).all(|_| sync(100, 0, 100).is_none()));
            assert_eq!(sync(5000, 200, 300), None);
            assert_eq!(sync(100, 1000, 3000), Some(Instant(1300)));
        }
    }
}
