//! When a member may call for a consistency check.

use std::time::Duration;

use hedgerow_consensus::{Instant, MemberIndex};

/// The wait after a restart, and at first after a check that too few took part in.
const PAUSE: Duration = Duration::from_secs(3);
const PAUSE_MAX: Duration = Duration::from_secs(600);

/// Spaces checks out, with a pause that doubles until one is confirmed.
pub(super) struct Schedule {
    interval: Duration,
    pause: Duration,
    /// When this member calls for a check of its own accord.
    due_at: Instant,
    /// It calls for none on another's behalf before then.
    extra_turn_at: Instant,
    began_at: Instant,
    /// None begins unasked before then, so that they take a third of the time at most.
    rested_at: Instant,
}

impl Schedule {
    pub(super) fn new(interval: Duration, is_restart: bool, now: Instant) -> Self {
        let pause = PAUSE.min(interval);
        Self {
            interval,
            pause,
            due_at: now + if is_restart { pause } else { interval },
            extra_turn_at: now,
            began_at: now,
            rested_at: now,
        }
    }

    /// Whether to call for a check now.
    pub(super) fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = now >= self.due_at;
        if is_due {
            self.due_at = now + self.next_pause();
        }
        is_due
    }

    /// Whether to call for a check now that a peer needs one.
    pub(super) fn take_extra_turn(&mut self, now: Instant) -> bool {
        let is_due = self.has_rested(now) && now >= self.extra_turn_at;
        if is_due {
            self.extra_turn_at = now + self.next_pause();
        }
        is_due
    }

    fn next_pause(&mut self) -> Duration {
        let doubled = PAUSE_MAX.min(2 * self.pause);
        std::mem::replace(&mut self.pause, doubled)
    }

    pub(super) fn has_rested(&self, now: Instant) -> bool {
        now >= self.rested_at
    }

    /// A check has come, whoever called for it. Another too soon would wipe out its results.
    pub(super) fn hold_back(&mut self, now: Instant) {
        self.due_at = self.due_at.max(now + self.pause);
        self.extra_turn_at = now + self.pause;
    }

    /// Calls for the next check as soon as after a restart.
    pub(super) fn hasten(&mut self, now: Instant) {
        self.pause = PAUSE.min(self.interval);
        self.due_at = self.due_at.min(now + self.pause);
    }

    pub(super) fn on_begun(&mut self, now: Instant) {
        self.began_at = now;
    }

    pub(super) fn on_finished(&mut self, now: Instant) {
        self.rested_at = now + PAUSE.min(self.interval) / 3 + 2 * (now - self.began_at);
    }

    /// One member's call serves all, so they take their turns one after the other.
    pub(super) fn on_confirmed(&mut self, me: MemberIndex, now: Instant) {
        self.due_at = now + self.interval + self.interval / 16 * me.0.into();
        self.pause = PAUSE.min(self.interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members that each kept their own time would wipe out each other's results for ever.
    #[test]
    fn a_check_that_a_peer_called_for_puts_off_this_members_turn() {
        let at = |pauses: u32| Instant::default() + PAUSE * pauses;
        let mut schedule = Schedule::new(PAUSE_MAX, true, at(0));
        schedule.hold_back(at(1));
        assert_eq!([1, 2].map(|pauses| schedule.take_turn(at(pauses))), [false, true]);
    }
}
