//! Both ends of the exchange by which a voter that is behind all logs follows the log again, without a snapshot.
//!
//! It is for an impasse: the members that have come further are damaged and can send no snapshot, and without this voter
//! they make no quorum to give the damaged keys up. It keeps its store and votes, but applies nothing until it has a snapshot.
//!
//! Meanwhile the state has fewer copies than a quorum. So this is done only where waiting cannot help, and the loss can
//! follow at once. A voter that is merely away may come back with the log, or with a good copy.

use hedgerow_consensus::{MemberIndex, MemberSet};

use super::Orderer;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::repair::{Losses, holders_of_copies};
use crate::protocol::{ManifestOffer, Message, Record};

impl Orderer {
    /// It is called once in each heartbeat interval.
    pub(super) fn offer_manifest(&mut self, health: &ClusterHealth) {
        let to = self.voters_to_skip_ahead(health);
        let Self { log, services, .. } = self;
        if to.is_empty() || !log.delivery_point().is_between_cuts {
            return;
        }
        if log.recoverable() < log.delivered() {
            // Those voters could not help to decide these positions again.
            return services.journal.flush_by(services.time.now);
        }
        let offer = ManifestOffer { manifest: log.manifest(&*self.model), floor: log.floor() };
        services.outbox.send(to, &Message::ManifestOffer(offer.into()));
    }

    /// As few as a quorum needs, and those that have come least far.
    fn voters_to_skip_ahead(&self, health: &ClusterHealth) -> MemberSet {
        let Self { log, services, repair, reconfiguration, checkpoints, .. } = self;
        let (quorums, peers) = (log.quorums(), &services.peers);
        if repair.overdue_peers().is_empty() || !quorums.is_voter() || !Losses::are_allowed(log) {
            return MemberSet::default();
        }
        let away = quorums.others().without(health.reachable);
        // Those that have lost their data must be readmitted first, and then have no say in the loss.
        let mut present = holders_of_copies(log, checkpoints, health, services);
        present.retain(|&holder| away.iter().all(|it| peers.id(it) != holder));
        let is_rejoining = |it| reconfiguration.asks_to_rejoin(peers.id(it), services.now());
        if !away.iter().all(is_rejoining) || !repair.is_all_beyond_repair(&present, checkpoints) {
            return MemberSet::default();
        }
        let progress = |peer: MemberIndex| peers.progress_of(peer).recoverable;
        let (mut behind, current): (Vec<_>, Vec<_>) =
            quorums.others().without(away).iter().partition(|&it| progress(it) < log.floor());
        behind.retain(|&peer| repair.overdue_peers().contains(&peers.id(peer)));
        behind.sort_by_key(|&peer| progress(peer));
        let lacking = quorums.quorum().saturating_sub(1 + current.len());
        MemberSet::from_iter(behind.get(..lacking).unwrap_or_default().iter().copied())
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
        services.log(&Record::StateGap(manifest.clone().into()));
        if log.skip_without_state(&manifest, &mut **model, &mut services.outbox) {
            self.enter_epoch(None);
        }
    }
}
