//! Who this member is, and whether it may vote.
//!
//! A member that lost its disk has forgotten its promises. So each disk draws an identity, and a
//! cluster starts only once every founder has synced every founder's identity. From then on any
//! member can tell that a peer's disk is not the one that it founded the cluster with.

use hedgerow_consensus::{Incarnation, LaneId, MemberId, MemberSet, Seat};
use serde::{Deserialize, Serialize};

use crate::{Config, Fault};

type DiskId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Stage {
    Meeting,
    /// Every identity is on this member's disk.
    Acquainted,
    /// Every identity is on every member's disk.
    Founded,
    /// A peer showed that this disk is not, or no longer, the one that it knew. It stays so, or
    /// a few restarts would carry a rolled-back member past all that its peers remember.
    Lost,
}

/// The founders' disk identities, as far as one member knows them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Roster {
    disks: Vec<Option<DiskId>>,
    stage: Stage,
}

impl Roster {
    pub(crate) fn size(&self) -> usize {
        self.disks.len()
    }

    fn disagrees_on(&self, other: &Self, member: MemberId) -> bool {
        let (ours, theirs) = (self.disks[member.index()], other.disks[member.index()]);
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

/// Logged whole whenever it changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Charter {
    cluster: u128,
    member: MemberId,
    incarnation: Incarnation,
    roster: Roster,
    #[serde(skip)]
    acquainted_peers: MemberSet,
}

/// What a peer's roster meant.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    Known,
    /// The charter changed, and must be logged.
    Learned,
    /// The peer's disk is not the one that the cluster knows.
    Stranger,
    /// This member's is not.
    Disowned,
}

impl Charter {
    /// The charter of this boot, given the last one in the log.
    pub(crate) fn for_boot(logged: Option<Self>, config: &Config) -> Self {
        let Config { cluster, seat, entropy, .. } = *config;
        let mut charter = logged.unwrap_or_else(|| {
            let disks = seat.all().iter().map(|at| (at == seat.me()).then_some(entropy as DiskId));
            let roster = Roster { disks: disks.collect(), stage: Stage::Meeting };
            let acquainted_peers = MemberSet::default();
            Self { cluster, member: seat.me(), incarnation: 0, roster, acquainted_peers }
        });
        charter.incarnation += 1;
        charter
    }

    pub(crate) fn check_owner(&self, config: &Config) -> Result<(), Fault> {
        let expected = (config.cluster, config.seat.me(), config.seat.size());
        let owned = (self.cluster, self.member, self.roster.size()) == expected;
        owned.then_some(()).ok_or(Fault::ForeignData)
    }

    /// The lane of this boot.
    pub(crate) fn lane(&self) -> LaneId {
        LaneId { member: self.member, incarnation: self.incarnation }
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.roster
    }

    pub(crate) fn is_founded(&self) -> bool {
        self.roster.stage == Stage::Founded
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.roster.stage == Stage::Lost
    }

    pub(crate) fn mark_lost(&mut self) {
        self.roster.stage = Stage::Lost;
    }

    pub(crate) fn meet(&mut self, peer: MemberId, theirs: &Roster) -> Meeting {
        if self.roster.disagrees_on(theirs, peer) {
            return Meeting::Stranger;
        }
        if self.is_founded() {
            return Meeting::Known;
        }
        if self.roster.disagrees_on(theirs, self.member) {
            return Meeting::Disowned;
        }
        let known = &mut self.roster.disks[peer.index()];
        let learned = known.is_none();
        *known = known.or(theirs.disks[peer.index()]);
        if theirs.disks == self.roster.disks {
            match theirs.stage {
                Stage::Meeting | Stage::Lost => {}
                Stage::Acquainted => _ = self.acquainted_peers.insert(peer),
                Stage::Founded => self.acquainted_peers = Seat::new(0, theirs.size()).all(),
            }
        }
        if learned { Meeting::Learned } else { Meeting::Known }
    }

    /// Moves to the next stage if it can, and returns whether it did. Call it only while the
    /// charter is synced.
    pub(crate) fn advance(&mut self, seat: Seat) -> bool {
        self.roster.stage = match self.roster.stage {
            Stage::Meeting if self.roster.disks.iter().all(Option::is_some) => Stage::Acquainted,
            Stage::Acquainted if seat.others().without(self.acquainted_peers).is_empty() => {
                Stage::Founded
            }
            _ => return false,
        };
        true
    }
}
