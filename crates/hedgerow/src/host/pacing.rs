//! When the host's task waits without sleeping, and when it lets more requests gather before a poll.

use std::ops::RangeInclusive;
use std::time::Duration;

use hedgerow_consensus::Instant;

/// The host stays awake for this long at most after a sync has begun.
const QUICK_SYNC: Duration = Duration::from_micros(300);

/// On busy cores staying awake delays a sync, since only a thread that sleeps gets ahead of others when it is woken. So
/// the host stays awake only while that seems to pay. It keeps a balance, which is credited with about what staying awake
/// saves for each quick sync, also one that it has slept through. It is charged the delay of each that it was awake for.
const SAVED_MICROS: i64 = 20;

/// The lower bound lets the balance recover from a stalled disk within 250 quick syncs.
const BALANCE_MICROS: RangeInclusive<i64> = -5_000..=2_000;

/// A frame of this size holds a few small commands at most. With more, the cores have other work and stay awake anyway.
const LONE_FRAME_BYTES_MAX: usize = 256;

/// Requests are gathered only while this many are unanswered, so that a lone client never waits for others.
const GATHERING_FROM_REQUESTS: usize = 4;
const GATHERING_MAX: Duration = Duration::from_micros(100);

/// A write of the log that is under way.
struct PendingSync {
    began: Instant,
    stays_awake: bool,
}

/// What the host knows of the work that it waits for.
#[derive(Default)]
pub(super) struct Pacing {
    sync: Option<PendingSync>,
    balance_micros: i64,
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
        let is_lone = bytes <= LONE_FRAME_BYTES_MAX && self.unanswered < GATHERING_FROM_REQUESTS;
        let stays_awake = is_lone && self.balance_micros > 0;
        self.sync = Some(PendingSync { began: now, stays_awake });
    }

    /// Some job has ended. Nearly always it is the sync, and a wrong guess costs at most one short wait.
    pub(super) fn on_completion(&mut self, now: Instant) {
        let Some(sync) = self.sync.take() else { return };
        let balance = match (now - sync.began).checked_sub(QUICK_SYNC) {
            None => self.balance_micros + SAVED_MICROS,
            Some(delay) if sync.stays_awake => self.balance_micros - delay.as_micros() as i64,
            Some(_) => self.balance_micros,
        };
        self.balance_micros = balance.clamp(*BALANCE_MICROS.start(), *BALANCE_MICROS.end());
    }

    /// Until when to look for input instead of sleeping. A lone write wakes several threads in turn, and waking an idle
    /// core takes about as long as a quick disk's sync.
    pub(super) fn stay_awake_until(&self) -> Option<Instant> {
        self.sync.as_ref().filter(|sync| sync.stays_awake).map(|sync| sync.began + QUICK_SYNC)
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
        assert_eq!(sync(100, 0, 5000), None);
        assert_eq!(sync(100, 0, 100), None);
        assert_eq!(sync(5000, 200, 300), None);
        // What one slow sync has cost takes many quick ones to make up for.
        assert_eq!(sync(100, 1000, 3300), Some(Instant(1300)));
        let asleep = (0..1000).take_while(|_| sync(100, 0, 100).is_none()).count();
        assert_eq!(asleep as i64, 2000 / SAVED_MICROS - 1);
        // A sync that is a little slow now and then, as when a segment is written ahead, keeps the balance positive.
        let ends = [100; 31].into_iter().chain([600]).cycle();
        assert!(ends.take(1000).all(|ended| sync(100, 0, ended).is_some()));
    }
}
