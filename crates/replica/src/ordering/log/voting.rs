//! Running the epoch's engine: its messages, its records and its decisions.

use hedgerow_consensus::{
    Alarm, AnyEngine, AnyMessage, Decision, Effect, Effects, EffectsOf, LogPosition, MemberIndex,
    View,
};

use super::epoch::BoxedEngine;
use super::held::Held;
use super::{ReplicatedLog, Share, UNDELIVERED_DECISIONS_MAX};
use crate::error::Forged;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::seams::Proposable;
use crate::ordering::services::Services;
use crate::protocol::{Message, Record};

impl ReplicatedLog {
    /// Whether this member and `peer` both have a vote.
    pub(crate) fn votes_with(&self, peer: MemberIndex) -> bool {
        self.epoch.quorums.is_voter() && self.epoch.quorums.knows(peer)
    }

    pub(crate) fn on_engine_message(
        &mut self,
        from: MemberIndex,
        message: AnyMessage,
        services: &mut Services,
    ) {
        // Parking opens the lanes that a message names, and another engine's may name any.
        if message.kind() != self.membership().engine {
            return services.reject_peer(from, None);
        }
        let is_far_behind = self.decided() - self.delivered() > UNDELIVERED_DECISIONS_MAX;
        if self.votes_with(from)
            && !is_far_behind
            && let Some(message) =
                self.epoch.parked.admit(from, message, &mut self.epoch.archive.lanes)
        {
            self.with_engine(services, |engine, out| engine.handle(from, message, out));
        }
    }

    /// Gives the engine the messages whose batches have come.
    pub(crate) fn release_parked(&mut self, services: &mut Services) {
        for (from, message) in self.epoch.parked.release(&self.epoch.archive.lanes) {
            self.with_engine(services, |engine, out| engine.handle(from, message, out));
        }
        self.release_held(services);
    }

    /// Sends the votes and the acknowledgements that waited for the last sync.
    pub(crate) fn on_synced(&mut self, services: &mut Services) {
        self.release_held(services);
        let archive = &mut self.epoch.archive;
        archive.certifier.on_synced(&mut archive.lanes, services);
    }

    /// Lets the engine propose, and act on its timers.
    pub(crate) fn poll_engine(
        &mut self,
        health: &ClusterHealth,
        is_clock_guessed: bool,
        alarm: &mut Alarm,
        services: &mut Services,
    ) {
        let decided = self.decided();
        let archive = &mut self.epoch.archive;
        let Proposable { cut, certificates } =
            archive.certifier.proposable(&mut archive.lanes, health, alarm.now());
        let view = View {
            pending: &cut,
            ordered: archive.lanes.ordered(),
            round_time: health.round_time,
            absent: health.absent,
            unfit: services.peers.unfit().collect(),
            candidates: services.peers.candidates(),
            certified: &certificates,
            clock: health.clock.as_micros(),
            is_clock_guessed,
        };
        let mut out = Effects::new(services.journal.open_id());
        self.epoch.engine.poll(view, alarm, &mut out);
        self.carry_out(out, services);
        if self.release_held(services) || self.decided() > decided {
            services.outbox.request_turn();
        }
    }

    /// Takes a peer's page of decisions, from `first` on.
    pub(crate) fn learn(
        &mut self,
        first: LogPosition,
        mut decisions: Vec<Decision>,
        services: &mut Services,
    ) -> Result<(), Forged> {
        let history = &self.epoch.archive.history;
        let is_news = |(position, decision): (LogPosition, &Decision)| {
            !history.knows(position) || self.is_rival(position, decision)
        };
        // Checking a page can cost much, so one that could change nothing is not checked.
        if first > self.delivered() + UNDELIVERED_DECISIONS_MAX
            || !(first..).zip(&decisions).any(is_news)
        {
            return Ok(());
        }
        if self.epoch.number == 0 || !self.epoch.engine.vet(first, &mut decisions) {
            return Err(Forged);
        }
        for (position, decision) in (first..).zip(decisions) {
            if self.is_rival(position, &decision) {
                self.fork.get_or_insert(position);
                break;
            }
            self.epoch.engine.learn(position, &decision);
            self.keep_decision(position, decision, services);
        }
        Ok(())
    }

    /// A position at which two different decisions have been seen since the last call.
    pub(crate) fn take_fork(&mut self) -> Option<LogPosition> {
        self.fork.take()
    }

    /// Decisions that the engine wants peers to be told of.
    pub(crate) fn take_share(&mut self) -> Option<Share> {
        self.shares.pop()
    }

    fn is_rival(&self, position: LogPosition, decision: &Decision) -> bool {
        self.epoch.archive.history.get(position).is_some_and(|known| known != decision)
    }

    fn with_engine(
        &mut self,
        services: &mut Services,
        call: impl FnOnce(&mut BoxedEngine, &mut EffectsOf<AnyEngine>),
    ) {
        let mut out = Effects::new(services.journal.open_id());
        call(&mut self.epoch.engine, &mut out);
        self.carry_out(out, services);
    }

    fn carry_out(&mut self, out: EffectsOf<AnyEngine>, services: &mut Services) {
        for effect in out.into_effects() {
            match effect {
                Effect::Persist(record) => _ = services.log(&Record::Engine(record)),
                Effect::Send { to, after, message } => {
                    self.epoch.held.hold(Held { after, to, message })
                }
                Effect::Decide(position, decision) if self.is_rival(position, &decision) => {
                    self.fork.get_or_insert(position);
                }
                Effect::Decide(position, decision) => {
                    self.keep_decision(position, decision, services)
                }
                Effect::Share(positions, to) => self.shares.push(Share { positions, to }),
                Effect::Reject(member, evidence) => services.reject_peer(member, evidence),
            }
        }
    }

    /// Sends the engine's messages whose writes are synced. Its own vote reaches it no sooner.
    /// Returns whether the engine got any.
    fn release_held(&mut self, services: &mut Services) -> bool {
        let me = self.epoch.quorums.me();
        let mut has_heard_itself = false;
        while let Some(Held { to, message, .. }) = self.epoch.held.release(&services.journal) {
            let message = Message::Engine(message);
            services.outbox.send(to.without(me), &message);
            if let Message::Engine(message) = message
                && to.contains(me)
            {
                self.with_engine(services, |engine, out| engine.handle(me, message, out));
                has_heard_itself = true;
            }
        }
        has_heard_itself
    }

    fn keep_decision(
        &mut self,
        position: LogPosition,
        decision: Decision,
        services: &mut Services,
    ) {
        if self.epoch.archive.keep(position, &decision) {
            self.last_proven.offer(self.epoch.number, position, &decision);
            let has_proof = !decision.proof.is_empty();
            let write = services.log(&Record::Decision(position, decision));
            if has_proof {
                self.proof_write = write;
            }
        }
    }
}
