//! Who a member is, and how far its log has come.

use std::collections::{BTreeMap, VecDeque};

use hedgerow_consensus::{Incarnation, LogPosition, WriteId};
use serde::{Deserialize, Serialize};

use super::codec::encode;
use super::ids::{AdmissionNumber, DiskId, MemberId};
use super::membership::Membership;

/// A mark from before this many restarts cannot be checked, and is believed.
const BOOTS_MAX: usize = 1024;

/// How far a member has come in founding its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    /// It has yet to hear from some founder.
    Meeting,
    /// Every founder's disk id is on this member's disk.
    Acquainted,
    /// Every founder's disk id is on every founder's disk. A learner starts here.
    Founded,
    /// It must never take part again with this disk. This is stored, or a few restarts would carry it past all that
    /// its peers remember.
    Fenced(FenceReason),
}

/// Why a disk must never be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FenceReason {
    /// A peer showed that it is not, or no longer, the one that the cluster knows.
    Lost,
    /// Its state differed from a quorum's at that position.
    Diverged(LogPosition),
    /// A peer has other decisions, at that position or before it.
    Forked(LogPosition),
}

/// What a member that has lost its data starts anew from, once its peers have taken it back as a learner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub(crate) number: AdmissionNumber,
    pub(crate) disk: DiskId,
    /// A state from before this position may give the member a vote, whose promises it has forgotten.
    pub(crate) since: LogPosition,
}

impl Admission {
    /// Peers take the higher incarnation for the later one, so each admission's start above those before.
    pub(crate) fn first_incarnation(&self) -> Incarnation {
        Incarnation::from(self.number) << 16
    }
}

/// Whose a data directory is, and whether it may be used. It is logged whole whenever it changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeIdentity {
    pub(crate) cluster: u128,
    pub(crate) member: MemberId,
    /// For a member that has never lost its data, all but the disk is zero.
    pub(crate) admission: Admission,
    pub(crate) incarnation: Incarnation,
    pub(crate) stage: Stage,
    /// The founders, with their disks as far as those are known. It is blank for a learner.
    pub(crate) founders: Membership,
    pub(crate) boots: Boots,
}

impl NodeIdentity {
    /// The identity of a member that starts anew, before its first boot.
    pub(crate) fn readmitted(cluster: u128, member: MemberId, admission: Admission) -> Self {
        Self {
            cluster,
            member,
            admission,
            incarnation: admission.first_incarnation(),
            stage: Stage::Founded,
            founders: Membership::default(),
            boots: Boots::default(),
        }
    }

    pub(crate) fn is_founded(&self) -> bool {
        self.stage == Stage::Founded
    }

    pub(crate) fn fence_reason(&self) -> Option<FenceReason> {
        if let Stage::Fenced(reason) = self.stage { Some(reason) } else { None }
    }

    /// Whether `membership` knows this member by another disk.
    pub(crate) fn is_disowned_by(&self, membership: &Membership) -> bool {
        membership.disk_of(self.member).is_some_and(|disk| disk != self.admission.disk)
    }

    /// The mark of this boot, once it has `synced` that write.
    pub(crate) fn mark(&self, synced: WriteId) -> SyncMark {
        let boot = self.boots.0.back().expect("this boot has begun").id;
        SyncMark { admission: self.admission.number, boot, frame: synced.0 }
    }
}

/// A random number that a member draws at each start. Incarnations would not do, since a disk that is
/// rolled back repeats them.
pub(crate) type BootId = u32;

/// A point in a member's history: that boot had synced its log up to that frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SyncMark {
    /// Which of the member's logs it is in. Each admission begins a new one.
    pub admission: AdmissionNumber,
    pub(crate) boot: BootId,
    /// The frame's number, which goes on rising from boot to boot.
    pub frame: u64,
}

impl SyncMark {
    /// The mark as it stands at the start of every message to a peer, after the group.
    pub fn to_bytes(self) -> Vec<u8> {
        encode(&self)
    }
}

/// One start of a member, and the first frame that it wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Boot {
    id: BootId,
    first_frame: u64,
}

/// Which boot wrote which frames of this member's log, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Boots(VecDeque<Boot>);

impl Boots {
    pub(crate) fn begin(&mut self, id: BootId, first_frame: u64) {
        if self.0.len() == BOOTS_MAX {
            self.0.pop_front();
        }
        self.0.push_back(Boot { id, first_frame });
    }

    /// Whether `mark` is in the history of a log that has `synced` that write.
    pub(crate) fn contains(&self, mark: SyncMark, synced: WriteId) -> bool {
        let writer = self.0.iter().rfind(|boot| boot.first_frame <= mark.frame);
        mark.frame <= synced.0 && writer.map_or(self.0.len() == BOOTS_MAX, |it| it.id == mark.boot)
    }
}

/// A mark of each peer's log.
pub(crate) type MarksByPeer = BTreeMap<MemberId, SyncMark>;

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(boot: BootId, frame: u64) -> SyncMark {
        SyncMark { admission: 0, boot, frame }
    }

    #[test]
    fn a_mark_is_in_the_history_only_if_that_very_boot_synced_that_frame() {
        let mut boots = Boots::default();
        boots.begin(7, 1);
        boots.begin(8, 50);
        let contains = |mark| boots.contains(mark, WriteId(60));
        assert!([mark(7, 1), mark(7, 49), mark(8, 50), mark(8, 60)].into_iter().all(contains));
        assert!(![mark(7, 50), mark(8, 61), mark(9, 55), mark(9, 0)].into_iter().any(contains));
    }
}
