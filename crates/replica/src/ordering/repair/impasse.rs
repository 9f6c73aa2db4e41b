//! Noticing that a peer's copy of a damaged block will never be of use.
//!
//! A copy mends a block only if it is from the right position in the log. A peer that has paused, or is behind all that
//! the logs still hold, comes to no later position without a snapshot, and a damaged member can send none. Nothing shows
//! whether that peer's copy is still right. So the members that have come further give the keys up without it.
//!
//! If no quorum can vote without such a peer, it is offered a manifest, which lets it follow the log again while its
//! store stays where it is.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Instant, LogPosition};

use crate::protocol::{Headway, MemberId};

/// For this long such a peer must have applied nothing. It is far more than a repair takes.
const PATIENCE: Duration = Duration::from_secs(15);

/// How far a member has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Standing {
    pub(super) applied: LogPosition,
    pub(super) headway: Headway,
}

impl Standing {
    /// Whether it has come no further than the member at `other`, and needs a snapshot to go on. That one's log
    /// starts after `floor`.
    pub(super) fn is_left_behind_by(self, other: Self, floor: LogPosition) -> bool {
        match (self.headway, other.headway) {
            (Headway::AfterGap | Headway::Diverged, _) => true,
            (Headway::StuckAt(point), Headway::StuckAt(others)) => point <= others,
            (Headway::StuckAt(_), _) => self.applied <= other.applied,
            (Headway::Applying, _) => self.applied < floor.min(other.applied),
        }
    }
}

/// A peer that is left behind, and since when it has stood still.
struct Standstill {
    standing: Standing,
    since: Instant,
}

/// The peers that this member has left behind while nobody can mend it.
#[derive(Default)]
pub(super) struct Impasse {
    left_behind: BTreeMap<MemberId, Standstill>,
    /// Those of them whose time is up.
    overdue: Vec<MemberId>,
    /// Since when a loss has waited for none but the same overdue peers.
    loss_possible_since: Option<Instant>,
}

impl Impasse {
    /// Returns the peers that are overdue, and whose copies no longer count.
    pub(super) fn observe(
        &mut self,
        left_behind: BTreeMap<MemberId, Standing>,
        now: Instant,
    ) -> Vec<MemberId> {
        self.left_behind.retain(|peer, earlier| left_behind.get(peer) == Some(&earlier.standing));
        for (peer, standing) in left_behind {
            self.left_behind.entry(peer).or_insert(Standstill { standing, since: now });
        }
        // One that says itself that it needs a snapshot will not come further by waiting.
        let overdue = self
            .left_behind
            .iter()
            .filter(|(_, it)| it.standing.headway.needs_snapshot() || now - it.since >= PATIENCE);
        let overdue = Vec::from_iter(overdue.map(|(&peer, _)| peer));
        if self.overdue != overdue {
            self.overdue.clone_from(&overdue);
            self.loss_possible_since = None;
        }
        overdue
    }

    pub(super) fn overdue(&self) -> &[MemberId] {
        &self.overdue
    }

    /// Whether overdue peers with the same damage are still waited for, since their motions may narrow the loss. Their
    /// time runs only while one `is_possible`, since they can make none before.
    pub(super) fn awaits_motions(&mut self, is_possible: bool, now: Instant) -> bool {
        self.loss_possible_since = is_possible.then(|| self.loss_possible_since.unwrap_or(now));
        self.loss_possible_since.is_none_or(|since| now - since < PATIENCE)
    }
}
