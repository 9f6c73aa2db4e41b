//! What a member holds against its peers, and how much it serves each.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::Instant;

use crate::protocol::{Equivocation, MemberId};

/// Even a small answer costs this much of a peer's ration.
const ANSWER_BYTES_MIN: usize = 16 << 10;

/// How far a member guards against peers that would make it work without end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerLimits {
    /// How long a peer is ignored after a message that no honest member sends.
    pub(crate) mute: Duration,
    /// What one peer may be served in a second.
    pub(crate) ration_bytes: usize,
}

impl PeerLimits {
    /// The limits for peers that do not lie.
    pub(crate) const NONE: Self = Self { mute: Duration::ZERO, ration_bytes: usize::MAX };
}

/// One peer's record.
#[derive(Debug, Default)]
struct Account {
    muted_until: Instant,
    period_end: Instant,
    served_bytes: usize,
}

/// Applies the [`PeerLimits`], and keeps proof of peers' lies.
#[derive(Debug)]
pub(crate) struct Penalties {
    limits: PeerLimits,
    accounts: BTreeMap<MemberId, Account>,
    /// The first against each culprit.
    equivocations: Vec<Equivocation>,
    dropped: u64,
}

impl Penalties {
    pub(crate) fn new(limits: PeerLimits) -> Self {
        Self { limits, accounts: BTreeMap::new(), equivocations: Vec::new(), dropped: 0 }
    }

    pub(crate) fn count_dropped(&mut self) {
        self.dropped += 1;
    }

    /// How many messages were forged, malformed, of another epoch or from a peer that was muted.
    pub(crate) fn dropped(&self) -> u64 {
        self.dropped
    }

    pub(crate) fn mute(&mut self, peer: MemberId, now: Instant) {
        self.accounts.entry(peer).or_default().muted_until = now + self.limits.mute;
    }

    pub(crate) fn is_muted(&self, peer: MemberId, now: Instant) -> bool {
        self.accounts.get(&peer).is_some_and(|account| now < account.muted_until)
    }

    /// Whether the peer may have another answer now.
    pub(crate) fn may_serve(&mut self, peer: MemberId, now: Instant) -> bool {
        let account = self.accounts.entry(peer).or_default();
        if now >= account.period_end {
            account.period_end = now + Duration::from_secs(1);
            account.served_bytes = 0;
        }
        account.served_bytes = account.served_bytes.saturating_add(ANSWER_BYTES_MIN);
        account.served_bytes <= self.limits.ration_bytes
    }

    pub(crate) fn on_served(&mut self, peer: MemberId, bytes: usize) {
        let account = self.accounts.entry(peer).or_default();
        account.served_bytes = account.served_bytes.saturating_add(bytes);
    }

    /// Returns whether the proof is kept.
    pub(crate) fn keep(&mut self, equivocation: &Equivocation) -> bool {
        let is_first = self.equivocations.iter().all(|kept| kept.culprit != equivocation.culprit);
        self.equivocations.extend(is_first.then(|| equivocation.clone()));
        is_first
    }

    pub(crate) fn equivocations(&self) -> &[Equivocation] {
        &self.equivocations
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_gets_a_bounded_share_of_answers_in_each_second() {
        let mut penalties =
            Penalties::new(PeerLimits { ration_bytes: 10 << 20, ..PeerLimits::NONE });
        let (greedy, now) = (MemberId(0), Instant::default());
        let mut answers = 0;
        while penalties.may_serve(greedy, now) {
            penalties.on_served(greedy, 1 << 20);
            answers += 1;
        }
        assert_eq!(answers, 10);
        assert!(penalties.may_serve(MemberId(1), now));
        assert!(penalties.may_serve(greedy, now + Duration::from_secs(1)));
    }
}
