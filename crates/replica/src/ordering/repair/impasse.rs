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

/// The peers that this member has left behind while nobody can mend it.
#[derive(Default)]
pub(super) struct Impasse {
    /// Since when each has stood still.
    left_behind: BTreeMap<MemberId, (Standing, Instant)>,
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
        self.left_behind.retain(|peer, (earlier, _)| left_behind.get(peer) == Some(earlier));
        for (peer, standing) in left_behind {
            self.left_behind.entry(peer).or_insert((standing, now));
        }
        let overdue = self.left_behind.iter().filter(|(_, (_, since))| now - *since >= PATIENCE);
        let overdue = Vec::from_iter(overdue.map(|(&peer, _)| peer));
        if self.overdue != overdue {
            self.overdue.clone_from(&overdue);
            self.loss_possible_since = None;
        }
        overdue
    }

    /// Whether overdue peers with the same damage are still waited for, since their motions may narrow the loss. Their
    /// time runs only while one `is_possible`, since they can make none before.
    pub(super) fn awaits_motions(&mut self, is_possible: bool, now: Instant) -> bool {
        self.loss_possible_since = is_possible.then(|| self.loss_possible_since.unwrap_or(now));
        self.loss_possible_since.is_none_or(|since| now - since < PATIENCE)
    }
}
