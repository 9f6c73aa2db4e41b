//! Both ends of the exchange by which a voter that is behind all logs follows the log again, without a snapshot.
//!
//! It is for an impasse: the members that have come further are damaged and can send no snapshot, and they make no
//! quorum without this voter. It keeps its store, votes, and applies nothing until it has a snapshot.

use hedgerow_consensus::{MemberIndex, MemberSet};

use super::Orderer;
use crate::ordering::peers::ClusterHealth;
use crate::protocol::{ManifestOffer, Message, Record};

impl Orderer {
    /// It is called once in each heartbeat interval.
    pub(super) fn offer_manifest(&mut self, health: &ClusterHealth) {
        let Self { log, services, .. } = self;
        let (quorums, floor) = (log.quorums(), log.epoch.archive.floor());
        let is_behind = |&peer: &MemberIndex| services.peers.progress_of(peer).recoverable < floor;
        let voters = || quorums.others().iter().filter(|&peer| health.reachable.contains(peer));
        let can_vote = 1 + voters().filter(|peer| !is_behind(peer)).count();
        let is_overdue = |&peer: &_| self.repair.overdue_peers().contains(&services.peers.id(peer));
        let to = MemberSet::from_iter(voters().filter(is_behind).filter(is_overdue));
        let is_needed = !to.is_empty() && can_vote < quorums.quorum();
        if is_needed && quorums.is_voter() && log.delivery_point().is_between_cuts {
            let offer = ManifestOffer { manifest: log.manifest(&*self.model), floor };
            services.outbox.send(to, &Message::ManifestOffer(offer.into()));
        }
    }

    pub(super) fn on_manifest_offer(&mut self, ManifestOffer { manifest, floor }: ManifestOffer) {
        let Self { log, services, checkpoints, model, .. } = self;
        let is_needed = log.delivered() < floor.min(manifest.position);
        let is_busy = !checkpoints.is_idle() || self.transfers.is_busy(log);
        if !model.believes_one_peer()
            || !is_needed
            || is_busy
            || self.skips.halt().is_some()
            || manifest.position < self.identity.record().admission.since
        {
            return;
        }
        tracing::warn!(
            position = manifest.position,
            "no peer can send a snapshot; this member follows the log from a later position, so that it can vote"
        );
        self.repair.on_gap(checkpoints, services);
        services.log(&Record::Gap(manifest.clone().into()));
        if log.skip_without_state(&manifest, &mut **model, &mut services.outbox) {
            self.enter_epoch(None);
        }
    }
}
