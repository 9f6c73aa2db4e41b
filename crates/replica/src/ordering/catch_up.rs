//! Fetching the decisions and batches that this member lacks, and serving those that peers do.

use hedgerow_consensus::{Alarm, LogPosition, MemberIndex, MemberSet};

use super::in_flight::{InFlightAnswers, Part};
use super::log::{Archive, ProvenDecision, ReplicatedLog, Share, UNDELIVERED_DECISIONS_MAX};
use super::peers::ClusterHealth;
use super::services::Services;
use crate::protocol::{EpochNumber, Fetch, MemberId, Message};

/// Peers that have asked for something that was trimmed, and must be offered a snapshot instead.
#[must_use]
#[derive(Default)]
pub(super) struct NeedSnapshot(pub(super) MemberSet);

/// Answers peers' fetches, without sending a large answer twice at once.
#[derive(Default)]
pub(super) struct CatchUp {
    in_flight: InFlightAnswers,
}

impl CatchUp {
    /// Asks peers for what is missing here.
    pub(super) fn fetch(
        log: &mut ReplicatedLog,
        health: &ClusterHealth,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let (delivered, decided) = (log.delivered(), log.decided());
        let ahead = services.peers.ahead_of(decided, health.reachable);
        let retry = &mut log.epoch.decision_retry;
        if ahead.is_empty() || decided - delivered > UNDELIVERED_DECISIONS_MAX / 2 {
            retry.rest();
        } else if let Some(peer) = retry.poll(decided, ahead, health, alarm) {
            services.outbox.send(peer, &Message::Fetch(Fetch::Decisions { first: decided + 1 }));
        }
        if !services.journal.is_full() {
            let archive = &mut log.epoch.archive;
            archive.certifier.fetch(&mut archive.lanes, delivered, health, alarm, services);
        }
    }

    pub(super) fn on_new_link(&mut self, peer: MemberId) {
        self.in_flight.on_new_link(peer);
    }

    /// Answers in the asker's own `epoch`, since the same positions and lanes mean other things in
    /// the next.
    pub(super) fn serve(
        &mut self,
        log: &ReplicatedLog,
        to: MemberIndex,
        epoch: EpochNumber,
        fetch: Fetch,
        services: &mut Services,
    ) -> NeedSnapshot {
        let (peer, now) = (services.peers.id(to), services.now());
        let part = Part::of_fetch(epoch, fetch);
        if log.epoch.number == 0
            || !services.penalties.may_serve(peer, now)
            || part.is_some_and(|part| self.in_flight.has(peer, part, now))
        {
            return NeedSnapshot::default();
        }
        let archive = log.archive(epoch);
        if let Some(answer) = archive.and_then(|archive| answer_from(archive, fetch)) {
            let bytes = send_answer(to.into(), epoch, &answer, services);
            if let Some(part) = part {
                self.in_flight.on_sent(peer, part, bytes, now);
            }
        } else if archive.is_none_or(|archive| is_trimmed(archive, fetch)) {
            return refer_to_snapshot(log, to.into(), epoch, services);
        }
        NeedSnapshot::default()
    }

    /// Tells peers of the decisions that the engine has found them to lack.
    pub(super) fn share(
        log: &ReplicatedLog,
        share: Share,
        services: &mut Services,
    ) -> NeedSnapshot {
        let Services { peers, penalties, time, .. } = services;
        let may_serve = |&peer: &MemberIndex| penalties.may_serve(peers.id(peer), time.now);
        let to: MemberSet = share.to.iter().filter(may_serve).collect();
        if to.is_empty() {
            return NeedSnapshot::default();
        }
        let (first, archive) = (*share.positions.start(), &log.epoch.archive);
        let decisions =
            archive.history.page(share.positions, |it| archive.certifier.may_end_page(it));
        if decisions.is_empty() {
            return refer_to_snapshot(log, to, log.epoch.number, services);
        }
        send_answer(
            to,
            log.epoch.number,
            &Message::Decisions { first, decisions, fetched: false },
            services,
        );
        NeedSnapshot::default()
    }
}

fn answer_from(
    Archive { history, lanes, certifier, .. }: &Archive,
    fetch: Fetch,
) -> Option<Message> {
    let Fetch::Decisions { first } = fetch else {
        return certifier.serve(lanes, fetch).map(Message::Lane);
    };
    let decisions = history.page(first..=LogPosition::MAX, |it| certifier.may_end_page(it));
    (!decisions.is_empty()).then_some(Message::Decisions { first, decisions, fetched: true })
}

/// Whether a fetch that has no answer never will have one.
fn is_trimmed(archive: &Archive, fetch: Fetch) -> bool {
    match fetch {
        Fetch::Batches { delivered, .. } | Fetch::ChainPage { delivered, .. } => {
            delivered < archive.floor()
        }
        // Either the decision is gone, or the proof that its page would have to end with.
        Fetch::Decisions { first } => first <= archive.history.decided(),
    }
}

/// Returns the answer's size.
fn send_answer(
    to: MemberSet,
    epoch: EpochNumber,
    answer: &Message,
    services: &mut Services,
) -> usize {
    let bytes = services.outbox.send_in(epoch, to, answer);
    for peer in to.iter() {
        services.penalties.on_served(services.peers.id(peer), bytes);
    }
    bytes
}

/// The peers may have all the blocks and lack only a proof, so the last one goes to them first.
fn refer_to_snapshot(
    log: &ReplicatedLog,
    to: MemberSet,
    epoch: EpochNumber,
    services: &mut Services,
) -> NeedSnapshot {
    if let Some(ProvenDecision { position, decision }) = log.last_proven.of(epoch).cloned() {
        let proof =
            Message::Decisions { first: position, decisions: vec![decision], fetched: false };
        services.outbox.send_in(epoch, to, &proof);
    }
    NeedSnapshot(to)
}
