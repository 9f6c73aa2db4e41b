//! The stored forms of cluster version 1, and how they become today's.
//!
//! Members of version 1 checkpointed at different positions, so each replays a different part of
//! the log. They all get the same state because every membership that is read here says version 1, and
//! so does each that follows from it, up to the epoch that [`ConfigChange::Upgrade`] begins.
//!
//! [`ConfigChange::Upgrade`]: super::ConfigChange::Upgrade

use std::collections::BTreeMap;

use hedgerow_consensus::{
    Cut, EngineKind, Incarnation, LogPosition, MemberIndex, MemberSet, Signature, Tip,
};
use hedgerow_machine::{LogTime, Version};
use serde::{Deserialize, Serialize};

use super::control::{ControlState, UnsignedMembership};
use super::identity::{Admission, Boots, NodeIdentity, Stage};
use super::ids::{ClientKey, Contact, DiskId, EpochNumber, MemberId};
use super::manifest::Manifest;
use super::membership::{Membership, Voter};
use super::sessions::Sessions;
use super::validators::EpochChangeProof;

/// A [`Membership`] as version 1 stored it.
#[derive(Debug, Serialize, Deserialize)]
struct MembershipV1 {
    epoch: EpochNumber,
    since: LogPosition,
    engine: EngineKind,
    voters: Vec<Voter>,
    learners: Vec<Contact>,
    leaver: Option<Contact>,
    removed: Vec<MemberId>,
    vacancies: u8,
    clients: Vec<ClientKey>,
}

impl From<MembershipV1> for Membership {
    fn from(old: MembershipV1) -> Self {
        Self {
            epoch: old.epoch,
            since: old.since,
            engine: old.engine,
            voters: old.voters,
            learners: old.learners,
            leaver: old.leaver,
            removed: old.removed,
            vacancies: old.vacancies,
            clients: old.clients,
            version: Version::V1,
            is_version_held: false,
            ..Self::default()
        }
    }
}

/// A [`NodeIdentity`] as version 1 stored it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NodeIdentityV1 {
    cluster: u128,
    member: MemberId,
    disk: DiskId,
    incarnation: Incarnation,
    stage: Stage,
    founders: MembershipV1,
}

impl From<NodeIdentityV1> for NodeIdentity {
    fn from(
        NodeIdentityV1 { cluster, member, disk, incarnation, stage, founders }: NodeIdentityV1,
    ) -> Self {
        Self {
            cluster,
            member,
            admission: Admission { disk, ..Admission::default() },
            incarnation,
            stage,
            founders: founders.into(),
            boots: Boots::default(),
        }
    }
}

/// A [`ControlState`] as version 1 stored it.
#[derive(Deserialize)]
struct ControlStateV1 {
    membership: MembershipV1,
    unsigned: Option<(MembershipV1, BTreeMap<MemberIndex, Signature>)>,
    next_membership: Option<MembershipV1>,
    is_check_due: bool,
    checked_at: LogPosition,
    check_motions: MemberSet,
    promotion_motions: BTreeMap<(MemberId, MemberIndex), DiskId>,
    epoch_change_proofs: Vec<EpochChangeProof>,
    discredited: MemberSet,
}

impl From<ControlStateV1> for ControlState {
    fn from(old: ControlStateV1) -> Self {
        Self {
            membership: old.membership.into(),
            unsigned: old.unsigned.map(|(membership, signatures)| UnsignedMembership {
                next: membership.into(),
                signatures,
            }),
            next_membership: old.next_membership.map(Membership::from),
            is_check_due: old.is_check_due,
            checked_at: old.checked_at,
            check_motions: old.check_motions,
            promotion_motions: old.promotion_motions,
            epoch_change_proofs: old.epoch_change_proofs,
            discredited: old.discredited,
            ..Self::default()
        }
    }
}

/// A [`Manifest`] as version 1 stored it.
#[derive(Deserialize)]
pub(crate) struct ManifestV1 {
    position: LogPosition,
    delivered: Cut,
    is_amid_cut: bool,
    log_time: LogTime,
    payload: Vec<u8>,
    control_state: ControlStateV1,
    tips: Vec<Tip>,
    sessions: Sessions,
}

impl From<ManifestV1> for Manifest {
    fn from(old: ManifestV1) -> Self {
        Self {
            position: old.position,
            delivered: old.delivered,
            is_amid_cut: old.is_amid_cut,
            log_time: old.log_time,
            payload: old.payload,
            control_state: old.control_state.into(),
            tips: old.tips,
            sessions: old.sessions,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stored fixtures have no change under way.
    #[test]
    fn a_change_that_was_under_way_in_version_1_goes_on_under_its_rules() {
        let membership = |epoch| [epoch, 0, 0, 0, 0, 0, 0, 0, 0];
        let stored =
            [&membership(5)[..], &[0, 1], &membership(6), &[1, 4, 2, 1, 7, 8, 9, 0, 1]].concat();
        let mut control_state =
            ControlState::from(postcard::from_bytes::<ControlStateV1>(&stored).unwrap());
        assert_eq!((control_state.membership.epoch, control_state.checked_at), (5, 4));
        assert_eq!(control_state.check_motions, MemberIndex(1).into());
        assert_eq!(control_state.discredited, MemberIndex(0).into());
        assert!(control_state.has_moved_to_promote(MemberIndex(8), MemberId(7), 9));
        assert!(control_state.end_cut(10));
        assert_eq!(
            (control_state.membership.epoch, control_state.membership.version),
            (6, Version::V1)
        );
    }
}
