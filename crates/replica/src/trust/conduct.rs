//! What a member holds against its peers, and what they hold against it.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use hedgerow_consensus::{Evidence, Instant, Position};
use serde::{Deserialize, Serialize};

use super::Lineup;
use crate::PeerId;

/// A forgery costs a check, and nothing else bounds how many a peer sends. So it gets one for each of these.
const MUTE: Duration = Duration::from_secs(1);

/// What one peer may ask for in a second. It is above what catching up takes.
const RATION_BYTES: usize = 256 << 20;
const ANSWER_BYTES_MIN: usize = 16 << 10;

/// Proof that a member has lied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exhibit {
    /// The member.
    pub culprit: PeerId,
    /// What it signed.
    pub evidence: Evidence,
}

/// Why a peer says that this member must stop.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Charge {
    Lost,
    Removed,
    Forked(Position),
}

#[derive(Debug, Default)]
struct Account {
    muted_until: Instant,
    period_end: Instant,
    served_bytes: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Conduct {
    accounts: BTreeMap<PeerId, Account>,
    /// Each kind of charge, with each peer that has made it.
    charges: Vec<(Discriminant<Charge>, PeerId)>,
    /// The first against each culprit.
    exhibits: Vec<Exhibit>,
    /// Messages that were forged, malformed, of another epoch or from a peer that was muted.
    pub(crate) dropped: u64,
}

impl Conduct {
    pub(crate) fn mute(&mut self, peer: PeerId, now: Instant) {
        self.accounts.entry(peer).or_default().muted_until = now + MUTE;
    }

    pub(crate) fn is_muted(&self, peer: PeerId, now: Instant) -> bool {
        self.accounts.get(&peer).is_some_and(|account| now < account.muted_until)
    }

    /// Whether the peer may have another answer now.
    pub(crate) fn may_serve(&mut self, peer: PeerId, now: Instant) -> bool {
        let account = self.accounts.entry(peer).or_default();
        if now >= account.period_end {
            (account.period_end, account.served_bytes) = (now + Duration::from_secs(1), 0);
        }
        account.served_bytes = account.served_bytes.saturating_add(ANSWER_BYTES_MIN);
        account.served_bytes <= RATION_BYTES
    }

    pub(crate) fn on_served(&mut self, peer: PeerId, bytes: usize) {
        let account = self.accounts.entry(peer).or_default();
        account.served_bytes = account.served_bytes.saturating_add(bytes);
    }

    /// Returns whether more voters have made the charge than may lie.
    pub(crate) fn is_upheld(&mut self, charge: Charge, by: PeerId, lineup: &Lineup) -> bool {
        let charge = discriminant(&charge);
        if !self.charges.contains(&(charge, by)) {
            self.charges.push((charge, by));
        }
        let accusers = lineup.voters.iter().filter(|it| self.charges.contains(&(charge, it.id)));
        accusers.count() > lineup.liars()
    }

    /// Returns whether it is kept.
    pub(crate) fn keep(&mut self, exhibit: &Exhibit) -> bool {
        let is_first = self.exhibits.iter().all(|kept| kept.culprit != exhibit.culprit);
        self.exhibits.extend(is_first.then(|| exhibit.clone()));
        is_first
    }

    pub(crate) fn exhibits(&self) -> &[Exhibit] {
        &self.exhibits
    }
}
