//! Whom this member talks to.

use super::log::ReplicatedLog;
use super::seams::Authority;
use super::services::Services;
use crate::error::Fault;
use crate::interface::{Contacts, Output};
use crate::protocol::{Contact, KeyGenerations, MemberId, Membership};

/// Keeps the peers' indexes and the host's connections in step with the membership.
pub(super) struct ContactTracker {
    /// The latest membership that this member knows of and has not delivered. Its members may be the
    /// only ones left that can help.
    later: Option<Membership>,
    /// Whether the contacts include a voter that has just been removed.
    has_leaver: bool,
    /// What the host was last told.
    key_generations: KeyGenerations,
}

impl ContactTracker {
    /// Starts from the founders, or from some `later` membership that this member was given.
    pub(super) fn new(later: Membership) -> Self {
        Self { later: Some(later), has_leaver: false, key_generations: KeyGenerations::new() }
    }

    /// The membership that this member has delivered, or else the best that it knows.
    pub(super) fn known<'a>(&'a self, log: &'a ReplicatedLog) -> &'a Membership {
        self.later.as_ref().filter(|_| log.membership().is_blank()).unwrap_or(log.membership())
    }

    /// Takes any later membership that may be believed. `claimed` is the one in a peer's heartbeat.
    pub(super) fn hear(
        &mut self,
        claimed: Option<&Membership>,
        log: &ReplicatedLog,
        authority: &mut dyn Authority,
        services: &mut Services,
    ) {
        let known = self.later.as_ref().map_or(0, |later| later.epoch).max(log.epoch.number);
        if let Some(later) = authority.later_membership(known, claimed) {
            self.later = Some(later);
            self.update(log, authority, services);
        }
    }

    /// Follows what has been delivered within an epoch.
    pub(super) fn refresh(
        &mut self,
        log: &ReplicatedLog,
        authority: &mut dyn Authority,
        services: &mut Services,
    ) {
        // Any decision of an epoch shows that a quorum of its voters has the state that it began with.
        let parts_with_leaver = self.has_leaver && log.delivered() > log.membership().since;
        let has_revoked = self.key_generations != log.control_state().key_generations;
        if has_revoked {
            // Decisions are logged lazily, and a restart without a quorum must not bring a key back.
            services.journal.flush_by(services.time.now);
        }
        if parts_with_leaver || has_revoked {
            self.update(log, authority, services);
        }
    }

    /// Numbers the peers anew, and tells the host of them.
    pub(super) fn update(
        &mut self,
        log: &ReplicatedLog,
        authority: &mut dyn Authority,
        services: &mut Services,
    ) {
        let (membership, me) = (log.membership(), services.me);
        self.later.take_if(|later| later.epoch <= membership.epoch);
        authority.on_delivered(membership);
        let leaver = membership.leaver.as_ref().filter(|_| log.delivered() == membership.since);
        let mut peers = Vec::from_iter(membership.members().chain(leaver).cloned());
        let is_new = |contact: &&Contact| peers.iter().all(|known| known.id != contact.id);
        let later_members = self.later.iter().flat_map(Membership::members);
        peers.extend(Vec::from_iter(later_members.filter(is_new).cloned()));
        peers.retain(|peer| peer.id != me);
        let is_refused = |id: &MemberId| leaver.is_none_or(|leaver| leaver.id != *id);
        let refused = Vec::from_iter(membership.removed.iter().copied().filter(is_refused));

        let mut ids = Vec::from_iter(peers.iter().map(|peer| peer.id));
        ids.insert(log.quorums().me().index(), me);
        services.outbox.renumber(services.peers.ids(), log.quorums(), ids.len());
        services.peers.renumber(log.quorums(), membership, ids, services.time.now);
        services.marks.forget(&refused);
        self.has_leaver = leaver.is_some();
        self.key_generations.clone_from(&log.control_state().key_generations);
        let is_removed = refused.contains(&me);
        let key_generations = self.key_generations.clone();
        services.outbox.tell_host(Output::Contacts(Contacts { peers, refused, key_generations }));
        if is_removed {
            services.outbox.stop(Fault::Removed);
        }
    }
}
