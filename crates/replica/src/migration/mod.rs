//! The stored forms of cluster version 1, and how they become today's.
//!
//! Members of version 1 checkpointed at different positions, so each replays a different part of
//! the log. They all get the same state because every roster that is read here says version 1, and
//! so does each that follows from it, up to the epoch that [`Amendment::Upgrade`] begins.
//!
//! [`Amendment::Upgrade`]: crate::roster::Amendment::Upgrade

use std::collections::BTreeMap;

use hedgerow_consensus::{
    Cut, EngineKind, Incarnation, MemberId, MemberSet, Position, Signature, Tip,
};
use serde::{Deserialize, Serialize};

use crate::agenda::Agenda;
use crate::charter::{Charter, Stage};
use crate::roster::{DiskId, EpochNumber, Roster, Voter};
use crate::snapshot::Manifest;
use crate::trust::Sessions;
use crate::{ClientKey, Contact, Handover, LogTime, PeerId, Version};

#[derive(Debug, Serialize, Deserialize)]
struct RosterV1 {
    epoch: EpochNumber,
    since: Position,
    engine: EngineKind,
    voters: Vec<Voter>,
    newcomers: Vec<Contact>,
    leaver: Option<Contact>,
    removed: Vec<PeerId>,
    vacancies: u8,
    clients: Vec<ClientKey>,
}

impl From<RosterV1> for Roster {
    fn from(old: RosterV1) -> Self {
        Self {
            epoch: old.epoch,
            since: old.since,
            engine: old.engine,
            voters: old.voters,
            newcomers: old.newcomers,
            leaver: old.leaver,
            removed: old.removed,
            vacancies: old.vacancies,
            clients: old.clients,
            version: Version::V1,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CharterV1 {
    cluster: u128,
    member: PeerId,
    disk: DiskId,
    incarnation: Incarnation,
    stage: Stage,
    founders: RosterV1,
}

impl From<CharterV1> for Charter {
    fn from(CharterV1 { cluster, member, disk, incarnation, stage, founders }: CharterV1) -> Self {
        Self::new(cluster, member, disk, incarnation, stage, founders.into())
    }
}

#[derive(Deserialize)]
struct AgendaV1 {
    roster: RosterV1,
    unsigned: Option<(RosterV1, BTreeMap<MemberId, Signature>)>,
    next_roster: Option<RosterV1>,
    audits: bool,
    audited_at: Position,
    audit_movers: MemberSet,
    promotions: BTreeMap<(PeerId, MemberId), DiskId>,
    handovers: Vec<Handover>,
    discredited: MemberSet,
}

impl From<AgendaV1> for Agenda {
    fn from(old: AgendaV1) -> Self {
        Self {
            roster: old.roster.into(),
            unsigned: old.unsigned.map(|(roster, signatures)| (roster.into(), signatures)),
            next_roster: old.next_roster.map(Roster::from),
            audits: old.audits,
            audited_at: old.audited_at,
            audit_movers: old.audit_movers,
            promotions: old.promotions,
            handovers: old.handovers,
            discredited: old.discredited,
            ..Self::default()
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct ManifestV1 {
    position: Position,
    applied: Cut,
    is_amid_cut: bool,
    log_time: LogTime,
    note: Vec<u8>,
    agenda: AgendaV1,
    tips: Vec<Tip>,
    sessions: Sessions,
}

impl From<ManifestV1> for Manifest {
    fn from(old: ManifestV1) -> Self {
        Self {
            position: old.position,
            applied: old.applied,
            is_amid_cut: old.is_amid_cut,
            log_time: old.log_time,
            note: old.note,
            agenda: old.agenda.into(),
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
        let roster = |epoch| [epoch, 0, 0, 0, 0, 0, 0, 0, 0];
        let stored = [&roster(5)[..], &[0, 1], &roster(6), &[1, 4, 2, 1, 7, 8, 9, 0, 1]].concat();
        let mut agenda = Agenda::from(postcard::from_bytes::<AgendaV1>(&stored).unwrap());
        assert_eq!((agenda.roster.epoch, agenda.audited_at), (5, 4));
        assert_eq!(agenda.audit_movers, MemberId(1).into());
        assert_eq!(agenda.discredited, MemberId(0).into());
        assert!(agenda.has_moved(MemberId(8), PeerId(7), 9));
        assert!(agenda.end_cut(10));
        assert_eq!((agenda.roster.epoch, agenda.roster.version), (6, Version::V1));
    }
}
