//! Handling peers' messages.

use std::ops::RangeInclusive;

use bytes::Bytes;
use hedgerow_consensus::{Decision, Engine, Height, LaneId, MemberId, MemberSet, Position};

use super::{Replica, UNAPPLIED_DECISIONS_MAX};
use crate::batch::Batch;
use crate::epoch::Archive;
use crate::roster::EpochNumber;
use crate::wire::{self, Body, Envelope, Fetch, Message};
use crate::{PeerId, StateMachine};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn on_bytes(&mut self, sender: PeerId, bytes: Bytes) {
        let Envelope { epoch, body } =
            match wire::decode::<E>(&bytes, self.epoch.number, self.epoch.seat) {
                Ok(_) if self.charter.bar().is_some() || sender == self.config.me => return,
                Ok(envelope) => envelope,
                Err(error) => return tracing::warn!(from = sender.0, %error, "dropped a message"),
            };
        if let Body::Replica(Message::Heartbeat(heartbeat)) = &body {
            return self.on_heartbeat(sender, epoch, heartbeat);
        }
        // A peer's heartbeat is what would show that this member has lost its data.
        let Some(from) = self.peers.find(sender).filter(|&from| self.peers.has_heard(from)) else {
            return;
        };
        match body {
            Body::Replica(Message::Fetch(fetch)) if epoch <= self.epoch.number => {
                self.serve(from, epoch, fetch)
            }
            Body::Replica(Message::Transfer(message)) => self.on_transfer(sender, message),
            _ if epoch == self.epoch.number + 1 => self.early_mail.keep(sender, bytes),
            _ if epoch != self.epoch.number => {}
            Body::Replica(message) => self.on_message(from, message),
            Body::Engine(message) if self.both_vote(from) && !self.is_far_behind() => {
                if let Some(message) = self.epoch.gate.admit(from, message, &mut self.epoch.lanes) {
                    self.with_engine(|engine, out| engine.handle(from, message, out));
                }
            }
            Body::Engine(_) => {}
        }
    }

    fn both_vote(&self, peer: MemberId) -> bool {
        self.epoch.seat.is_voter() && self.epoch.seat.knows(peer)
    }

    /// A message of this epoch.
    fn on_message(&mut self, from: MemberId, message: Message) {
        if matches!(message, Message::Batches { fetched: false, .. } | Message::Probe(_)) {
            self.courier.note_waiting(from, self.time.now);
        }
        match message {
            Message::Heartbeat(_) | Message::Fetch(_) | Message::Transfer(_) => {
                unreachable!("those are handled in any epoch")
            }
            Message::Batches { lane, first, batches, fetched } => {
                self.on_batches(from, lane, first, batches);
                if fetched {
                    self.epoch.lanes.on_fetched(lane);
                }
            }
            Message::Stored { lane, height } => self.epoch.lanes.on_stored(from, lane, height),
            Message::Certified { lane, height } => self.epoch.lanes.on_certified(lane, height),
            Message::Decisions { first, decisions, fetched } => {
                self.on_decisions(first, decisions);
                if fetched {
                    self.epoch.decision_chase.on_answer();
                }
            }
            Message::Probe(_) | Message::Touched(..) if !self.both_vote(from) => {}
            Message::Probe(nonce) => {
                self.post.send(from, Message::Touched(nonce, self.epoch.engine.touched()));
            }
            Message::Touched(nonce, mark) => self.reads.on_touched(from, nonce, mark),
        }
    }

    /// Answers in the asker's own epoch, since the same positions and lanes mean other things in
    /// the next.
    fn serve(&mut self, to: MemberId, epoch: EpochNumber, fetch: Fetch) {
        if self.epoch.number == 0 {
            return;
        }
        let archive = match epoch == self.epoch.number {
            true => Some(Archive {
                history: &self.epoch.history,
                lanes: &self.epoch.lanes,
                floor: self.floor(),
            }),
            false => self.past.archive(epoch),
        };
        let answer = match (archive, fetch) {
            (Some(Archive { lanes, floor, .. }), Fetch::Batches { lane, first, applied }) => {
                let batches = lanes.page(lane, first);
                if batches.is_empty() && applied >= floor {
                    return;
                }
                (!batches.is_empty()).then_some(Message::Batches {
                    lane,
                    first,
                    batches,
                    fetched: true,
                })
            }
            (Some(Archive { history, .. }), Fetch::Decisions { first })
                if first > history.floor() =>
            {
                Some(Message::Decisions { first, decisions: history.page(first..), fetched: true })
            }
            _ => None,
        };
        match answer {
            Some(answer) => self.post.send_in(epoch, to, answer),
            None => self.offer_snapshot(to.into()),
        }
    }

    fn on_batches(&mut self, from: MemberId, lane: LaneId, first: Height, batches: Vec<Batch>) {
        if lane == self.origin.lane() {
            return;
        }
        let lanes = &mut self.epoch.lanes;
        lanes.on_seen(from, lane, first + batches.len() as Height - 1);
        lanes.on_arrival(lane, first, &batches, self.time.now);
        for (height, batch) in (first..).zip(batches) {
            if self.journal.is_full() {
                break;
            }
            lanes.accept(lane, height, batch, self.time.now, &mut self.journal);
        }
    }

    fn on_decisions(&mut self, first: Position, decisions: Vec<Decision>) {
        let wanted = first..=self.applier.position() + UNAPPLIED_DECISIONS_MAX;
        for (position, decision) in wanted.zip(decisions) {
            self.epoch.engine.learn(position, &decision);
            self.keep_decision(position, decision);
        }
    }

    pub(super) fn share_decisions(&mut self, positions: RangeInclusive<Position>, to: MemberSet) {
        let (first, decisions) = (*positions.start(), self.epoch.history.page(positions));
        match decisions.is_empty() {
            true => self.offer_snapshot(to),
            false => self.post.send(to, Message::Decisions { first, decisions, fetched: false }),
        }
    }
}
