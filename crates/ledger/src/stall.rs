//! Noticing that polls are getting a payment nowhere.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Parameters;

/// Peers that have not voted for a payment after this many polls and this long lack it.
const STRANDED: (u32, Duration) = (16, Duration::from_secs(3));

/// A contest that nobody wins for this many polls and this long is left frozen.
const FROZEN: (u32, Duration) = (64, Duration::from_secs(10));

/// So is one that liars have kept in balance for this many times the deciding streak.
const STREAKS_MAX: u32 = 25;

pub(crate) struct Stall {
    pub(crate) arrived: Instant,
    /// Polls count only if enough voters answered, so that a partition makes nobody give up.
    polls: u32,
    /// Since it or a rival last won one.
    stalemates: u32,
    since: Instant,
}

impl Stall {
    pub(crate) fn new(now: Instant) -> Self {
        Self { arrived: now, polls: 0, stalemates: 0, since: now }
    }

    pub(crate) fn count_poll(&mut self) {
        (self.polls, self.stalemates) =
            (self.polls.saturating_add(1), self.stalemates.saturating_add(1));
    }

    pub(crate) fn end(&mut self, now: Instant) {
        (self.stalemates, self.since) = (0, now);
    }

    fn has_lasted(&self, (polls, time): (u32, Duration), now: Instant) -> bool {
        self.stalemates >= polls && now - self.since >= time
    }

    pub(crate) fn is_stranded(&self, now: Instant) -> bool {
        self.has_lasted(STRANDED, now)
    }

    pub(crate) fn is_frozen(
        &self,
        is_contested: bool,
        parameters: &Parameters,
        now: Instant,
    ) -> bool {
        let is_endless =
            self.polls / STREAKS_MAX >= parameters.beta_rogue && now - self.arrived >= FROZEN.1;
        self.has_lasted(FROZEN, now) || (is_contested && is_endless)
    }
}
