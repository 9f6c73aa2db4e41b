//! Handling peers' messages.

use hedgerow_consensus::{Decision, Engine, Height, LaneId, MemberId, MemberSet, Position};

use super::{Replica, UNAPPLIED_DECISIONS_MAX};
use crate::StateMachine;
use crate::batch::Batch;
use crate::charter::Meeting;
use crate::ranking::Survey;
use crate::wire::{self, Envelope, Heartbeat, Message, Progress, Stamp};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn on_bytes(&mut self, from: MemberId, bytes: &[u8]) {
        match wire::decode::<E>(bytes, self.config.seat) {
            Err(error) => tracing::warn!("dropped a message from member {}: {error}", from.0),
            Ok(_) if self.charter.is_lost() => {}
            Ok(Envelope::Replica(Message::Heartbeat(heartbeat))) => {
                self.on_heartbeat(from, &heartbeat)
            }
            // A peer's heartbeat is what would show that this member has lost its data.
            Ok(_) if !self.charter.is_founded() || !self.peers.has_heard(from) => {}
            Ok(Envelope::Replica(message)) => self.on_message(from, message),
            Ok(Envelope::Engine(_)) if self.is_far_behind() => {}
            Ok(Envelope::Engine(message)) => {
                if let Some(message) = self.gate.admit(from, message, &mut self.lanes) {
                    self.with_engine(|engine, out| engine.handle(from, message, out));
                }
            }
        }
    }

    fn on_message(&mut self, from: MemberId, message: Message) {
        if matches!(message, Message::Batches { fetched: false, .. } | Message::Probe(_)) {
            self.courier.note_waiting(from, self.time.now);
        }
        match message {
            Message::Heartbeat(_) => unreachable!("heartbeats are handled before founding too"),
            Message::Batches { lane, first, batches, fetched } => {
                self.on_batches(from, lane, first, batches);
                if fetched {
                    self.lanes.on_fetched(lane);
                }
            }
            Message::Stored { lane, height } => self.lanes.on_stored(from, lane, height),
            Message::Certified { lane, height } => self.lanes.on_certified(lane, height),
            Message::FetchBatches { lane, first, applied } => {
                let batches = self.lanes.page(lane, first);
                if !batches.is_empty() {
                    self.post.send(from, Message::Batches { lane, first, batches, fetched: true });
                } else if applied < self.floor() {
                    self.offer_snapshot(from.into());
                }
            }
            Message::FetchDecisions { first } if first <= self.history.floor() => {
                self.offer_snapshot(from.into());
            }
            Message::FetchDecisions { first } => {
                let decisions = self.history.page(first);
                self.post.send(from, Message::Decisions { first, decisions, fetched: true });
            }
            Message::Decisions { first, decisions, fetched } => {
                self.on_decisions(first, decisions);
                if fetched {
                    self.decision_chase.on_answer();
                }
            }
            Message::Probe(nonce) => {
                self.post.send(from, Message::Touched(nonce, self.engine.touched()));
            }
            Message::Touched(nonce, mark) => self.reads.on_touched(from, nonce, mark),
            Message::Offer(offer) => self.on_offer(from, offer),
            Message::FetchChunk { transfer, index } => self.on_fetch_chunk(from, transfer, index),
            Message::Chunk { transfer, index, bytes } => self.on_chunk(transfer, index, bytes),
            Message::Gone(transfer) => self.abandon_download(transfer),
        }
    }

    fn on_batches(&mut self, from: MemberId, lane: LaneId, first: Height, batches: Vec<Batch>) {
        if lane == self.origin.lane() {
            return;
        }
        self.lanes.on_seen(from, lane, first + batches.len() as Height - 1);
        self.lanes.on_arrival(lane, first, &batches, self.time.now);
        for (height, batch) in (first..).zip(batches) {
            if self.journal.is_full() {
                break;
            }
            self.lanes.accept(lane, height, batch, self.time.now, &mut self.journal);
        }
    }

    fn on_decisions(&mut self, first: Position, decisions: Vec<Decision>) {
        let wanted = first..=self.applier.position() + UNAPPLIED_DECISIONS_MAX;
        for (position, decision) in wanted.zip(decisions) {
            self.engine.learn(position, &decision);
            self.keep_decision(position, decision);
        }
    }

    pub(super) fn share_decision(&mut self, position: Position, to: MemberSet) {
        match self.history.get(position) {
            Some(decision) => {
                let decisions = vec![decision.clone()];
                self.post
                    .send(to, Message::Decisions { first: position, decisions, fetched: false });
            }
            None => self.offer_snapshot(to),
        }
    }

    pub(super) fn survey(&self) -> Survey {
        let now = self.time.now;
        self.peers.survey(now, self.journal.sync_time(now), self.history.decided())
    }

    pub(super) fn send_heartbeats(&mut self, to: MemberSet) {
        let (decided, recoverable) = (self.history.decided(), self.recoverable.synced());
        let survey = self.survey();
        for peer in to.iter() {
            let heartbeat = Heartbeat {
                roster: self.charter.roster().clone(),
                pulse: self.peers.pulse_for(peer, self.time),
                survey: survey.clone(),
                progress: Progress { decided, recoverable },
                lanes: self.lanes.reports(),
            };
            self.post.send(peer, Message::Heartbeat(heartbeat.into()));
        }
    }

    fn on_heartbeat(&mut self, from: MemberId, heartbeat: &Heartbeat) {
        let Heartbeat { roster, pulse, lanes, .. } = heartbeat;
        let meeting = self.charter.meet(from, roster);
        if meeting == Meeting::Stranger {
            return;
        }
        if meeting == Meeting::Disowned || self.shows_our_future(heartbeat) {
            self.charter.mark_lost();
            return self.log_charter();
        }
        if meeting == Meeting::Learned {
            self.log_charter();
        }
        // It may have just learned that the cluster is founded, with a batch right behind.
        self.advance_charter();
        if self.peers.observe(from, self.time, heartbeat) {
            self.lanes.on_reports(from, lanes);
            if pulse.wants_echo {
                self.send_heartbeats(from.into());
            }
        }
    }

    /// Whether a peer has heard things from this member that it has not said yet, as happens when
    /// an old copy of its data directory is put back.
    fn shows_our_future(&self, heartbeat: &Heartbeat) -> bool {
        let own = self.origin.lane();
        let now = Stamp { incarnation: own.incarnation, sent: self.time.now };
        let mut ours = heartbeat.lanes.iter().filter(|report| report.lane.member == own.member);
        heartbeat.pulse.echo.is_some_and(|(stamp, _)| stamp > now)
            || ours.any(|report| (report.lane, report.held) > (own, self.origin.sealed()))
    }
}
