//! Who this member is, and whether it may vote.
//!
//! A member that lost its disk has forgotten its promises. So each disk draws an identity, and the
//! roster names every voter's. A cluster starts only once every founder has synced every founder's
//! identity; a newcomer's is part of the command that gives it its vote. Founders that have all
//! lost their disks look just like new ones, so they also wait for permission.

use std::collections::BTreeSet;

use hedgerow_consensus::{Incarnation, Position};
use serde::{Deserialize, Serialize};

use crate::rollback::{BootId, Boots};
use crate::roster::{DiskId, Roster};
use crate::{Config, Fault, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Meeting,
    /// Every founder's identity is on this member's disk.
    Acquainted,
    /// Every founder's identity is on every founder's disk. A newcomer starts here.
    Founded,
    /// It stays so, or a few restarts would carry it past all that its peers remember.
    Barred(Bar),
}

/// Why a disk must never be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Bar {
    /// A peer showed that it is not, or no longer, the one that the cluster knows.
    Lost,
    Diverged(Position),
    Forked(Position),
}

impl From<Bar> for Fault {
    fn from(bar: Bar) -> Self {
        match bar {
            Bar::Lost => Self::LostData,
            Bar::Diverged(position) => Self::Diverged(position),
            Bar::Forked(position) => Self::Forked(position),
        }
    }
}

/// Logged whole whenever it changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Charter {
    cluster: u128,
    member: PeerId,
    disk: DiskId,
    incarnation: Incarnation,
    stage: Stage,
    /// With their disks as far as those are known. Blank for a newcomer.
    founders: Roster,
    boots: Boots,
    #[serde(skip)]
    may_found: bool,
    #[serde(skip)]
    acquainted_peers: BTreeSet<PeerId>,
    #[serde(skip)]
    founded_peers: BTreeSet<PeerId>,
}

/// The part of a heartbeat that says who sends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(crate) disk: DiskId,
    pub(crate) stage: Stage,
    /// Left out for a peer that is known to have it.
    pub(crate) roster: Option<Roster>,
}

/// What a peer's credentials meant.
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
    pub(crate) fn new(
        cluster: u128,
        member: PeerId,
        disk: DiskId,
        incarnation: Incarnation,
        stage: Stage,
        founders: Roster,
    ) -> Self {
        Self {
            cluster,
            member,
            disk,
            incarnation,
            stage,
            founders,
            boots: Boots::default(),
            may_found: false,
            acquainted_peers: BTreeSet::new(),
            founded_peers: BTreeSet::new(),
        }
    }

    /// The charter of this boot, given the last one in the log, whose next frame is `first_frame`.
    /// A cluster that was restored from a backup is founded at the backup's `position`.
    pub(crate) fn for_boot(
        logged: Option<Self>,
        config: &Config,
        position: Position,
        first_frame: u64,
    ) -> Self {
        let mut charter = logged.unwrap_or_else(|| {
            let (stage, founders) = match &config.founders[..] {
                [] => (Stage::Founded, Roster::default()),
                founders => {
                    let clients = config.trust.iter().flat_map(|it| it.lineup.clients.clone());
                    let founders = Roster::of_founders(founders, config.engine, position);
                    (Stage::Meeting, Roster { clients: clients.collect(), ..founders })
                }
            };
            Self::new(config.cluster, config.me, config.entropy as DiskId, 0, stage, founders)
        });
        charter.learn(charter.member, charter.disk);
        charter.incarnation += 1;
        charter.boots.begin((config.entropy >> 96) as BootId, first_frame);
        charter
    }

    /// A checkpoint can hold state of a founded cluster before the log has caught up with that.
    pub(crate) fn catch_up_with(&mut self, applied: &Roster) {
        if !applied.is_blank() && self.bar().is_none() {
            self.stage = Stage::Founded;
        }
    }

    pub(crate) fn check_owner(&self, config: &Config) -> Result<(), Fault> {
        let owned = (self.cluster, self.member) == (config.cluster, config.me);
        owned.then_some(()).ok_or(Fault::ForeignData)
    }

    pub(crate) fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    pub(crate) fn boots(&self) -> &Boots {
        &self.boots
    }

    pub(crate) fn founders(&self) -> &Roster {
        &self.founders
    }

    pub(crate) fn credentials(&self, roster: Option<Roster>) -> Credentials {
        Credentials { disk: self.disk, stage: self.stage, roster }
    }

    pub(crate) fn is_founded(&self) -> bool {
        self.stage == Stage::Founded
    }

    pub(crate) fn bar(&self) -> Option<Bar> {
        if let Stage::Barred(bar) = self.stage { Some(bar) } else { None }
    }

    pub(crate) fn set_bar(&mut self, bar: Bar) {
        self.stage = Stage::Barred(bar);
    }

    /// Whether `roster` gives this member's vote to another disk.
    pub(crate) fn is_disowned_by(&self, roster: &Roster) -> bool {
        roster.disk_of(self.member).is_some_and(|disk| disk != self.disk)
    }

    /// Returns whether that is a founder whose disk was unknown.
    fn learn(&mut self, id: PeerId, disk: DiskId) -> bool {
        let mut unknown = self.founders.voters.iter_mut().filter(|it| it.disk.is_none());
        unknown.find(|it| it.contact.id == id).map(|it| it.disk = Some(disk)).is_some()
    }

    /// `ours` is the roster that this member has applied.
    pub(crate) fn meet(&mut self, peer: PeerId, theirs: &Credentials, ours: &Roster) -> Meeting {
        let known = ours.disk_of(peer).or(self.founders.disk_of(peer));
        if known.is_some_and(|disk| disk != theirs.disk) {
            return Meeting::Stranger;
        }
        let Some(roster) = &theirs.roster else { return Meeting::Known };
        if self.is_disowned_by(roster) {
            return Meeting::Disowned;
        }
        if self.is_founded() {
            return Meeting::Known;
        }
        if theirs.stage == Stage::Founded {
            if roster.disk_of(self.member).is_some() {
                self.acquainted_peers.insert(peer);
                self.founded_peers.insert(peer);
            }
            if self.founded_peers.len() > self.founders.liars() {
                self.acquainted_peers = self.founders.members().map(|it| it.id).collect();
            }
            return Meeting::Known;
        }
        // A founder that has lost its copy of a backup would start from another state.
        if roster.since != self.founders.since {
            let is_ours_lost = self.founders.since < roster.since;
            return if is_ours_lost { Meeting::Disowned } else { Meeting::Stranger };
        }
        let learned = self.learn(peer, theirs.disk);
        let is_signed = self.founders.is_signed();
        if learned {
            // A founder that began under an earlier release keeps that release's version.
            self.founders.version = self.founders.version.min(roster.version);
        }
        if learned && is_signed {
            self.founders.take_address(peer, roster);
        }
        let disks =
            |of: &Roster| Vec::from_iter(of.voters.iter().map(|it| (it.contact.id, it.disk)));
        let agrees =
            disks(roster) == disks(&self.founders) && (!is_signed || *roster == self.founders);
        if theirs.stage == Stage::Acquainted && agrees {
            self.acquainted_peers.insert(peer);
        }
        if learned { Meeting::Learned } else { Meeting::Known }
    }

    /// Whether nothing but permission keeps this member from founding the cluster.
    pub(crate) fn awaits_founding(&self) -> bool {
        let is_acquainted = |id| id == self.member || self.acquainted_peers.contains(&id);
        self.stage == Stage::Acquainted && self.founders.members().all(|it| is_acquainted(it.id))
    }

    pub(crate) fn permit_founding(&mut self) {
        self.may_found = true;
    }

    /// Moves to the next stage if it can, and returns whether it did. Call it only while the
    /// charter is synced.
    pub(crate) fn advance(&mut self) -> bool {
        let knows_all = || self.founders.voters.iter().all(|it| it.disk.is_some());
        // A cluster that a peer has founded with this very disk is no second one.
        let may_found = || self.may_found || self.founded_peers.len() > self.founders.liars();
        self.stage = match self.stage {
            Stage::Meeting if knows_all() => Stage::Acquainted,
            Stage::Acquainted if self.awaits_founding() && may_found() => Stage::Founded,
            _ => return false,
        };
        true
    }
}
