//! Proposing changes to the configuration: the administrator's, readmissions, promotions and upgrades.
//!
//! A change is vetted here first, so that it leaves enough voters that are well. It counts only in the
//! epoch that it was vetted in, so two at once cannot both pass.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_machine::Version;

use super::log::ReplicatedLog;
use super::log::control::membership_after;
use super::peers::ClusterHealth;
use super::seams::Authority;
use super::services::Services;
use crate::protocol::{
    Change, ConfigChange, Control, DiskId, MemberId, Membership, Refusal, StoreHealth, Warrant,
};

/// How long a motion may take before it is proposed again.
const PROPOSAL_PAUSE: Duration = Duration::from_secs(1);

/// A member that waits to rejoin asks again with each heartbeat that it gets.
const REJOIN_REQUEST_LIFETIME: Duration = Duration::from_secs(3);

/// Makes the control commands that end an epoch. Each epoch has its own.
#[derive(Default)]
pub(super) struct Reconfiguration {
    /// When this member may next make one.
    propose_at: Instant,
    asked_to_rejoin_at: BTreeMap<MemberId, Instant>,
}

impl Reconfiguration {
    /// The command for a change that the administrator asks for.
    pub(super) fn request(
        change: Change,
        warrant: Option<Warrant>,
        log: &ReplicatedLog,
        authority: &dyn Authority,
        services: &Services,
    ) -> Result<Control, Refusal> {
        let epoch = log.epoch.number;
        let signed_for = warrant.as_ref().map_or(epoch, |warrant| warrant.epoch);
        let signature = warrant.map(|warrant| warrant.signature);
        let is_authorised = authority.is_authorised(&change, signed_for, signature.as_ref());
        if is_authorised && signed_for != epoch {
            return Err(Refusal::Overtaken);
        }
        // The administrator asks before it signs, since a member that lies could use its signature
        // later. So it is told of any other refusal first.
        let change = ConfigChange::Requested { change, signature };
        vet(&change, log, authority, services)?;
        if is_authorised {
            Ok(Control::Reconfigure { epoch, change })
        } else {
            Err(Refusal::Unsigned)
        }
    }

    /// This member's motion to give a learner that has caught up its vote, if that is due.
    pub(super) fn promote(
        &mut self,
        learner: MemberId,
        disk: DiskId,
        log: &ReplicatedLog,
        authority: &dyn Authority,
        services: &Services,
    ) -> Option<Control> {
        let is_due = log.quorums().is_voter()
            && log.membership().is_learner(learner)
            && !log.control_state().has_moved_to_promote(log.quorums().me(), learner, disk)
            && self.take_turn(services.now());
        let change = ConfigChange::Promote { learner, disk };
        (is_due && vet(&change, log, authority, services).is_ok())
            .then_some(Control::Reconfigure { epoch: log.epoch.number, change })
    }

    /// This voter's motion to take back a member that has lost its data, if that is due.
    pub(super) fn readmit(
        &mut self,
        member: MemberId,
        disk: DiskId,
        log: &ReplicatedLog,
        authority: &dyn Authority,
        services: &Services,
    ) -> Option<Control> {
        self.asked_to_rejoin_at.insert(member, services.now());
        let change = ConfigChange::Readmit { member, disk };
        let is_due = log.quorums().is_voter()
            && !log.membership().is_migrating()
            && log.membership().disk_of(member) != Some(disk)
            && vet(&change, log, authority, services).is_ok();
        (is_due && self.take_turn(services.now()))
            .then_some(Control::Reconfigure { epoch: log.epoch.number, change })
    }

    /// Whether that member has lately said that it has lost its data.
    pub(super) fn asks_to_rejoin(&self, member: MemberId, now: Instant) -> bool {
        self.asked_to_rejoin_at.get(&member).is_some_and(|&at| now - at < REJOIN_REQUEST_LIFETIME)
    }

    /// This voter's motion to raise the cluster version, if that is due.
    pub(super) fn upgrade(
        &mut self,
        log: &ReplicatedLog,
        health: &ClusterHealth,
        authority: &dyn Authority,
        services: &Services,
    ) -> Option<Control> {
        let change = ConfigChange::Upgrade(next_version(log, services)?);
        // Nobody is served under version 1, so leaving it cannot stall anyone.
        let is_safe =
            log.membership().is_migrating() || vet(&change, log, authority, services).is_ok();
        (health.has_quorum && is_safe && self.take_turn(services.now()))
            .then_some(Control::Reconfigure { epoch: log.epoch.number, change })
    }

    fn take_turn(&mut self, now: Instant) -> bool {
        let is_due = now >= self.propose_at;
        if is_due {
            self.propose_at = now + PROPOSAL_PAUSE;
        }
        is_due
    }
}

/// The version that the cluster can rise to now, if it can rise.
fn next_version(log: &ReplicatedLog, services: &Services) -> Option<Version> {
    let membership = log.membership();
    if membership.is_migrating() {
        // Members of version 1's release cannot talk to this one, so any quorum will do.
        return Some(Version::V2);
    }
    let mut version = log.config().supported;
    if membership.is_version_held || version <= membership.version {
        return None;
    }
    for member in membership.members().filter(|member| member.id != services.me) {
        // What it said before this epoch does not count: it may have gone back while the version was held.
        let is_current =
            |&peer: &_| services.peers.has_reached(peer, membership.epoch, services.now());
        let peer = services.peers.find(member.id).filter(is_current)?;
        version = version.min(services.peers.supported(peer)?);
    }
    (version > membership.version).then_some(version)
}

fn vet(
    change: &ConfigChange,
    log: &ReplicatedLog,
    authority: &dyn Authority,
    services: &Services,
) -> Result<(), Refusal> {
    let stats_of = |id: MemberId| match services.peers.find(id) {
        _ if id == services.me => Some(services.own_stats(log.decided())),
        peer => peer
            .filter(|&peer| services.peers.is_reachable(peer, services.now()))
            .map(|peer| services.peers.stats_of(peer).clone()),
    };
    let current = log.membership();
    let has_donor =
        current.members().filter_map(|it| stats_of(it.id)).any(|it| it.can_donate_snapshot());
    // A paused member that nobody can send a snapshot goes on delivering, and its repair may wait for this very change.
    let counts_paused = matches!(change, ConfigChange::Readmit { .. }) && !has_donor;
    let is_well = |id| {
        stats_of(id)
            .is_some_and(|it| it.is_well() || (counts_paused && it.store == StoreHealth::Paused))
    };
    let Some(next) = membership_after(current, change, authority)? else { return Ok(()) };
    if let ConfigChange::Requested { change: Change::Replace(old, _), .. } = *change
        && let Some(waiting) = current.learners.first()
        && !current.is_learner(old)
        && is_well(old)
    {
        return Err(Refusal::LearnerWaits(waiting.name.clone()));
    }
    // Nothing shows that a member can be reached at its new address. A lone voter needs nobody to reach it.
    let has_moved = |id| match change {
        ConfigChange::Requested { change: Change::Move(moved, _), .. } => {
            *moved == id && next.voters.len() > 1
        }
        _ => false,
    };
    check_quorum(&next, |id| is_well(id) && !has_moved(id))
}

/// A voter counts in the next epoch only once it has delivered all of this one.
fn check_quorum(next: &Membership, is_well: impl Fn(MemberId) -> bool) -> Result<(), Refusal> {
    let unwell = next.voters.iter().map(|voter| &voter.contact).filter(|it| !is_well(it.id));
    let unwell = Vec::from_iter(unwell.map(|contact| contact.name.clone()));
    let (voters, needed) = (next.voters.len(), next.quorums().quorum());
    let is_enough = voters - unwell.len() >= needed;
    is_enough.then_some(()).ok_or(Refusal::NoQuorum { voters, needed, unwell })
}
