//! Noticing that a peer's copy of a damaged block will never be of use.
//!
//! A copy mends a block only if it is from the right position in the log. A peer that has paused, or is behind all that
//! the logs still hold, comes to no later position without a snapshot, and a damaged member can send none. Nothing shows
//! whether that peer's copy is still right. So the members that have come further give the keys up without it.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Instant, LogPosition};

use crate::protocol::{ApplyPoint, MemberId};

/// For this long such a peer must have applied nothing. It is far more than a repair takes.
const PATIENCE: Duration = Duration::from_secs(15);

/// How far a member has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    pub(super) applied: LogPosition,
    /// If it has paused, and knows where.
    pub(super) stuck_at: Option<ApplyPoint>,
}

impl Standing {
    /// Whether it has come no further than the member at `other`, and needs a snapshot to go on. That one's log
    /// starts after `floor`.
    pub(super) fn is_left_behind_by(self, other: Self, floor: LogPosition) -> bool {
        match (self.stuck_at, other.stuck_at) {
            (Some(point), Some(others)) => point <= others,
            (Some(_), None) => self.applied <= other.applied,
            (None, _) => self.applied < floor.min(other.applied),
        }
    }
}

/// The peers that this member has left behind while nobody can mend it, and since when each has stood still.
#[derive(Default)]
pub(super) struct Impasse(BTreeMap<MemberId, (Standing, Instant)>);

impl Impasse {
    pub(super) fn observe(&mut self, left_behind: BTreeMap<MemberId, Standing>, now: Instant) {
        self.0.retain(|peer, (earlier, _)| left_behind.get(peer) == Some(earlier));
        for (peer, standing) in left_behind {
            self.0.entry(peer).or_insert((standing, now));
        }
    }

    /// Whether that peer's copies no longer count. One that `shares_damage` gets twice the time, since a motion of its
    /// own may narrow the loss.
    pub(super) fn excuses(&self, peer: MemberId, shares_damage: bool, now: Instant) -> bool {
        let patience = if shares_damage { 2 * PATIENCE } else { PATIENCE };
        self.0.get(&peer).is_some_and(|&(_, since)| now - since >= patience)
    }
}
