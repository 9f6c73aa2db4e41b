use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{MemberIndex, QuorumConfig};

/// Counts a member's boots. It is synced before the member says anything.
pub type Incarnation = u32;

/// Numbers the batches of a lane, from 1.
pub type Height = u64;

/// One boot of one member, and the lane of batches that it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneId {
    /// The origin.
    pub member: MemberIndex,
    /// Its boot.
    pub incarnation: Incarnation,
}

/// How far a cut reaches into one member's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CutEntry {
    /// The lane.
    pub lane: LaneId,
    /// Its last batch within the cut.
    pub height: Height,
    /// Whether the proposer knew that a quorum had synced those batches. If not, the entry is
    /// *eager*, and an engine hears of it only once its member holds them.
    pub certified: bool,
}

impl CutEntry {
    /// A later lane closes the member's earlier ones, so it reaches further than any height.
    fn reach(&self) -> (Incarnation, Height) {
        (self.lane.incarnation, self.height)
    }
}

/// What engines order: at most one entry per member, sorted by member. The empty cut is a no-op.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cut(SmallVec<[CutEntry; 3]>);

impl Cut {
    /// The entries, sorted by member.
    pub fn entries(&self) -> &[CutEntry] {
        &self.0
    }

    /// Whether this is the no-op.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The entry of `member`.
    pub fn entry(&self, member: MemberIndex) -> Option<&CutEntry> {
        self.0.iter().find(|entry| entry.lane.member == member)
    }

    /// How far the cut reaches in `lane`, which is 0 if it names another lane of that member.
    pub fn height_of(&self, lane: LaneId) -> Height {
        self.entry(lane.member).filter(|entry| entry.lane == lane).map_or(0, |entry| entry.height)
    }

    /// Whether `entry` does nothing once this cut has been applied.
    pub fn reaches(&self, entry: &CutEntry) -> bool {
        self.entry(entry.lane.member).is_some_and(|own| own.reach() >= entry.reach())
    }

    /// Whether `other` does nothing once this cut has been applied.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|entry| self.reaches(entry))
    }

    /// Extends the cut to `entry`, unless it reaches that far already.
    pub fn raise(&mut self, entry: CutEntry) {
        match self.0.binary_search_by_key(&entry.lane.member, |own| own.lane.member) {
            Ok(at) if self.0[at].reach() >= entry.reach() => {}
            Ok(at) => self.0[at] = entry,
            Err(at) => self.0.insert(at, entry),
        }
    }

    /// Whether a cut that was decoded makes sense in this cluster.
    pub fn is_well_formed(&self, quorums: QuorumConfig) -> bool {
        self.0.iter().all(|entry| quorums.knows(entry.lane.member) && entry.height > 0)
            && self.0.is_sorted_by(|a, b| a.lane.member < b.lane.member)
    }
}

impl FromIterator<CutEntry> for Cut {
    fn from_iter<I: IntoIterator<Item = CutEntry>>(entries: I) -> Self {
        let mut cut = Self::default();
        entries.into_iter().for_each(|entry| cut.raise(entry));
        cut
    }
}
