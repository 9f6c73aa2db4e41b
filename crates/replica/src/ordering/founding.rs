//! Founding a cluster.
//!
//! A member that lost its disk has forgotten its promises. So each disk draws an id, and the
//! membership names every voter's. A cluster starts only once every founder has synced every founder's
//! id; a learner's is part of the command that gives it its vote. Founders that have all lost their
//! disks look just like new ones, so they also wait for permission.

use std::collections::BTreeSet;

use super::seams::Authority;
use crate::protocol::{Admission, Credentials, DiskId, MemberId, Membership, NodeIdentity, Stage};

/// What a peer's credentials meant.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Meeting {
    Known,
    /// This member's identity changed, and must be logged.
    Learned,
    /// The peer's disk is not the one that the cluster knows.
    Stranger,
    /// This member's disk is not the one that the cluster knows.
    Disowned,
}

/// What this boot has heard of the other founders.
#[derive(Debug, Default)]
pub(super) struct Founding {
    is_permitted: bool,
    acquainted_peers: BTreeSet<MemberId>,
    founded_peers: BTreeSet<MemberId>,
}

/// Notes a founder's disk. Returns whether `id` is a founder whose disk was unknown.
pub(super) fn learn_disk(founders: &mut Membership, id: MemberId, disk: DiskId) -> bool {
    let mut unknown = founders.voters.iter_mut().filter(|voter| voter.disk.is_none());
    let Some(founder) = unknown.find(|voter| voter.contact.id == id) else { return false };
    founder.disk = Some(disk);
    true
}

impl Founding {
    pub(super) fn permit(&mut self) {
        self.is_permitted = true;
    }

    /// Takes the credentials of `peer`. `delivered` is the membership that this member has delivered.
    pub(super) fn meet(
        &mut self,
        identity: &mut NodeIdentity,
        peer: MemberId,
        credentials: &Credentials,
        delivered: &Membership,
        authority: &dyn Authority,
    ) -> Meeting {
        let known = if delivered.is_blank() { &identity.founders } else { delivered }.disk_of(peer);
        let Admission { number, disk, .. } = credentials.admission;
        // A peer may have been taken back in an epoch that this member has yet to reach, and the other way round.
        if known.is_some_and(|known| known != disk) && number <= delivered.admissions {
            return Meeting::Stranger;
        }
        let Some(theirs) = &credentials.membership else { return Meeting::Known };
        if identity.is_disowned_by(theirs) && identity.admission.number <= theirs.admissions {
            return Meeting::Disowned;
        }
        if identity.is_founded() {
            return Meeting::Known;
        }
        if credentials.stage == Stage::Founded {
            self.on_founded_peer(identity, peer, theirs);
            return Meeting::Known;
        }
        let ours = &mut identity.founders;
        // A founder that has lost its copy of a backup would start from another state.
        if theirs.since != ours.since {
            return if ours.since < theirs.since { Meeting::Disowned } else { Meeting::Stranger };
        }
        let has_learned = learn_disk(ours, peer, disk);
        if has_learned {
            // The cluster starts at a version that every founder's release supports.
            ours.version = ours.version.min(theirs.version);
            authority.reconcile_founders(ours, peer, theirs);
        }
        let disks =
            |of: &Membership| Vec::from_iter(of.voters.iter().map(|it| (it.contact.id, it.disk)));
        if credentials.stage == Stage::Acquainted
            && disks(theirs) == disks(ours)
            && authority.founders_agree(ours, theirs)
        {
            self.acquainted_peers.insert(peer);
        }
        if has_learned { Meeting::Learned } else { Meeting::Known }
    }

    fn on_founded_peer(&mut self, identity: &NodeIdentity, peer: MemberId, theirs: &Membership) {
        if theirs.disk_of(identity.member).is_some() {
            self.acquainted_peers.insert(peer);
            self.founded_peers.insert(peer);
        }
        if self.is_founded_elsewhere(identity) {
            self.acquainted_peers = identity.founders.members().map(|founder| founder.id).collect();
        }
    }

    /// Whether a peer that does not lie has founded the cluster with this very disk.
    fn is_founded_elsewhere(&self, identity: &NodeIdentity) -> bool {
        self.founded_peers.len() > identity.founders.quorums().max_byzantine()
    }

    /// Whether nothing but permission keeps this member from founding the cluster.
    pub(super) fn awaits_permission(&self, identity: &NodeIdentity) -> bool {
        let is_acquainted = |id| id == identity.member || self.acquainted_peers.contains(&id);
        identity.stage == Stage::Acquainted
            && identity.founders.members().all(|it| is_acquainted(it.id))
    }

    /// The next stage, if this member may go on to it once its present one is synced.
    pub(super) fn next_stage(&self, identity: &NodeIdentity) -> Option<Stage> {
        match identity.stage {
            Stage::Meeting => {
                let knows_all = identity.founders.voters.iter().all(|voter| voter.disk.is_some());
                knows_all.then_some(Stage::Acquainted)
            }
            Stage::Acquainted => {
                let may_found = self.is_permitted || self.is_founded_elsewhere(identity);
                (may_found && self.awaits_permission(identity)).then_some(Stage::Founded)
            }
            Stage::Founded | Stage::Fenced(_) => None,
        }
    }
}
