//! How much of this node's time one peer may ask for.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;

/// For one lookup. It is several times what that takes, and still far more than honest peers need.
const PRICE: Duration = Duration::from_micros(4);
const CREDIT: Duration = Duration::from_secs(1);

/// When each peer will have paid off what it has asked for.
#[derive(Default)]
pub(crate) struct Rations(BTreeMap<Voter, Instant>);

impl Rations {
    /// Returns whether the peer could afford that many lookups.
    pub(crate) fn charge(&mut self, peer: Voter, lookups: usize, now: Instant) -> bool {
        if lookups == 0 {
            return true;
        }
        let paid_off = self.0.entry(peer).or_default();
        let can_afford = *paid_off < now + CREDIT;
        if can_afford {
            *paid_off = now.max(*paid_off) + PRICE * lookups as u32;
        }
        can_afford
    }
}
