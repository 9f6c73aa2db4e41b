//! Noticing that polls are getting a payment nowhere.

use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::{Parameters, Verdict};

/// Peers that have not voted for a payment after this many polls and this long lack it.
const STRANDED: (u32, Duration) = (16, Duration::from_secs(3));

/// Each waits twice as long as the one before.
const REISSUES_MAX: u32 = 5;

/// A contest that nobody wins for this many polls and this long is left frozen.
const FROZEN: (u32, Duration) = (64, Duration::from_secs(10));

/// So is a payment that keeps winning too weakly, for this many times the deciding streak. This node
/// may know of no rival: those who prefer one may have shelved it.
const STREAKS_MAX: u32 = 25;

/// How long one payment has gone without progress.
pub(crate) struct Stall {
    pub(crate) arrived: Instant,
    /// Polls count only if enough voters answered, so that a partition makes nobody give up.
    polls: u32,
    /// Since it or a rival last won one.
    stalemates: u32,
    since: Instant,
    reissues: u32,
}

impl Stall {
    pub(crate) fn new(now: Instant) -> Self {
        Self { arrived: now, polls: 0, stalemates: 0, since: now, reissues: 0 }
    }

    pub(crate) fn count_poll(
        &mut self,
        (verdict, has_quorum): (Verdict, bool),
        is_contested: bool,
        now: Instant,
    ) {
        // Where all who answer are for it, only absent voters end its streaks, and they may return.
        let is_opposed = is_contested || verdict != Verdict::Convincing;
        self.polls = self.polls.saturating_add((has_quorum && is_opposed).into());
        self.stalemates = self.stalemates.saturating_add(has_quorum.into());
        if verdict != Verdict::Failed {
            self.end(now);
        }
    }

    /// Whether its origin has yet to give up.
    pub(crate) fn may_reissue(&self) -> bool {
        self.reissues < REISSUES_MAX
    }

    /// Counts a reissue, if one is due.
    pub(crate) fn take_reissue(&mut self, now: Instant) -> bool {
        let is_due = self.has_lasted((STRANDED.0, STRANDED.1 * (1 << self.reissues)), now);
        if is_due {
            self.reissues += 1;
            self.end(now);
        }
        is_due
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

    pub(crate) fn is_frozen(&self, now: Instant) -> bool {
        self.has_lasted(FROZEN, now)
    }

    pub(crate) fn is_endless(&self, parameters: &Parameters, now: Instant) -> bool {
        self.polls / STREAKS_MAX >= parameters.beta_rogue && now - self.arrived >= FROZEN.1
    }
}
