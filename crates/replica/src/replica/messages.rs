//! Handling peers' messages.

use std::ops::RangeInclusive;

use bytes::Bytes;
use hedgerow_consensus::{Decision, Engine, Height, LaneId, MemberId, MemberSet, Position};

use super::{Replica, UNAPPLIED_DECISIONS_MAX};
use crate::batch::Batch;
use crate::epoch::Archive;
use crate::history::History;
use crate::roster::EpochNumber;
use crate::trust::Charge;
use crate::underway::Part;
use crate::wire::{self, Body, Envelope, Fetch, Message};
use crate::{PeerId, StateMachine};

impl<E: Engine, M: StateMachine> Replica<E, M> {
    pub(super) fn on_bytes(&mut self, sender: PeerId, bytes: Bytes) {
        if self.conduct.is_muted(sender, self.time.now) {
            return self.conduct.dropped += 1;
        }
        let Envelope { mark, epoch, body } =
            match wire::decode::<E>(&bytes, self.epoch.number, self.epoch.seat) {
                Ok(_) if sender == self.config.me => return,
                Ok(Envelope { body, .. }) if self.is_isolated() => {
                    if !matches!(body, Body::Replica(Message::Forked(_))) {
                        self.fork_notice.iter_mut().for_each(|it| it.prolong(self.time.now));
                    }
                    return;
                }
                Ok(envelope) => envelope,
                Err(error) => {
                    tracing::warn!(from = sender.0, %error, "dropped a message");
                    return self.reject(sender, None);
                }
            };
        match &body {
            Body::Replica(Message::Heartbeat(it)) => {
                return self.on_heartbeat(sender, mark, epoch, it);
            }
            &Body::Replica(Message::Forked(position)) => {
                return self.hear_charge(Charge::Forked(position), sender);
            }
            _ => {}
        }
        // A peer's heartbeat is what would show that this member has lost its data.
        let Some(from) = self.peers.find(sender).filter(|&from| self.peers.has_heard(from)) else {
            return;
        };
        if self.epoch.seat.knows(from) && !self.marks.observe(sender, mark) {
            return;
        }
        match body {
            Body::Replica(Message::Fetch(fetch)) if epoch <= self.epoch.number => {
                self.serve(from, epoch, fetch)
            }
            Body::Replica(Message::Transfer(message)) => self.on_transfer(sender, message),
            _ if epoch == self.epoch.number + 1 => self.early_mail.keep(sender, bytes),
            _ if epoch != self.epoch.number => self.conduct.dropped += 1,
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
        let sender = self.peers.id(from);
        match message {
            Message::Heartbeat(_)
            | Message::Forked(_)
            | Message::Fetch(_)
            | Message::Transfer(_) => {
                unreachable!("those are handled in any epoch")
            }
            Message::Vouch(_) | Message::Links(_) if self.guard.is_none() => {
                self.reject(sender, None)
            }
            Message::Stored { .. }
            | Message::Certified { .. }
            | Message::Probe(_)
            | Message::Touched(..)
                if self.guard.is_some() =>
            {
                self.reject(sender, None)
            }
            Message::Batches { lane, .. } if self.guard.is_some() && lane.member != from => {
                self.reject(sender, None)
            }
            Message::Vouch(vouch) => self.on_vouch(from, vouch),
            Message::Links(_) if self.journal.is_full() => {}
            Message::Links(links) => {
                self.epoch.lanes.on_links((from, links), self.time.now, &mut self.journal)
            }
            Message::Batches { lane, first, batches, fetched } => {
                self.on_batches(from, lane, first, batches, fetched);
                if fetched {
                    self.epoch.lanes.on_fetched(lane);
                }
            }
            Message::Stored { lane, height } => self.epoch.lanes.on_stored(from, lane, height),
            Message::Certified { lane, height } => self.epoch.lanes.on_certified(lane, height),
            Message::Decisions { first, decisions, fetched } => {
                self.on_decisions(sender, first, decisions);
                if fetched {
                    self.epoch.decision_chase.on_answer_from(from);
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
        let (peer, part, now) = (self.peers.id(to), Part::of_fetch(epoch, fetch), self.time.now);
        if self.epoch.number == 0
            || !self.may_serve(peer)
            || part.is_some_and(|part| self.underway.has(peer, part, now))
        {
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
        let answer = archive.and_then(|Archive { history, lanes, .. }| match fetch {
            Fetch::Batches { lane, first, .. } => {
                let batches = Some(lanes.page(lane, first)).filter(|it| !it.is_empty())?;
                Some(Message::Batches { lane, first, batches, fetched: true })
            }
            Fetch::Links { lane, first, through, .. } => {
                lanes.links(lane, first, through).map(Message::Links)
            }
            Fetch::Decisions { first } => {
                let decisions = self.page_of(history, first..=Position::MAX)?;
                Some(Message::Decisions { first, decisions, fetched: true })
            }
        });
        let is_trimmed = archive.is_none_or(|Archive { history, floor, .. }| match fetch {
            Fetch::Batches { applied, .. } | Fetch::Links { applied, .. } => applied < floor,
            // Or the proof that a page must end with is.
            Fetch::Decisions { first } => first <= history.decided(),
        });
        match answer {
            Some(answer) => {
                let bytes = self.answer(to.into(), epoch, answer);
                part.into_iter().for_each(|part| self.underway.on_sent(peer, part, bytes, now));
            }
            None if is_trimmed => self.offer_instead(to.into(), epoch),
            None => {}
        }
    }

    /// Returns the answer's size.
    fn answer(&mut self, to: MemberSet, epoch: EpochNumber, message: Message) -> usize {
        self.post.send_in(epoch, to, message);
        let bytes = self.post.messages.last().map_or(0, |letter| letter.bytes.len());
        to.iter().for_each(|peer| self.conduct.on_served(self.peers.id(peer), bytes));
        bytes
    }

    fn page_of(
        &self,
        history: &History,
        positions: RangeInclusive<Position>,
    ) -> Option<Vec<Decision>> {
        let page = match self.guard {
            Some(_) => history.proven_page(*positions.start()),
            None => history.page(positions),
        };
        Some(page).filter(|page| !page.is_empty())
    }

    fn offer_instead(&mut self, to: MemberSet, epoch: EpochNumber) {
        if let Some((first, decision)) = self.anchors.of(epoch).cloned() {
            let anchor = Message::Decisions { first, decisions: vec![decision], fetched: false };
            self.post.send_in(epoch, to, anchor);
        }
        self.offer_snapshot(to);
    }

    fn on_batches(
        &mut self,
        from: MemberId,
        lane: LaneId,
        first: Height,
        batches: Vec<Batch>,
        fetched: bool,
    ) {
        if lane == self.origin.lane() {
            return;
        }
        let lanes = &mut self.epoch.lanes;
        lanes.on_seen(from, lane, first + batches.len() as Height - 1);
        lanes.on_arrival(lane, first, &batches, self.time.now);
        // Its sender is slow to repeat a page, and no more is fetched while the journal is full.
        let was_asked_for = fetched && self.guard.is_none();
        for (height, batch) in (first..).zip(batches) {
            if self.journal.is_full() && !was_asked_for {
                break;
            }
            lanes.accept(lane, height, batch, self.time.now, &mut self.journal);
        }
    }

    fn on_decisions(&mut self, sender: PeerId, first: Position, mut decisions: Vec<Decision>) {
        let mut last = self.applier.position() + UNAPPLIED_DECISIONS_MAX;
        if self.guard.is_some() {
            let mut positions = (first..).take(decisions.len());
            if first > last || positions.all(|position| self.epoch.history.knows(position)) {
                return;
            }
            if self.epoch.number == 0 || !self.epoch.engine.vet(first, &mut decisions) {
                return self.reject(sender, None);
            }
            // Without its end, a page could not be passed on.
            last = Position::MAX;
        }
        for (position, decision) in (first..=last).zip(decisions) {
            if self.finds_rival(position, &decision) {
                return;
            }
            self.epoch.engine.learn(position, &decision);
            self.keep_decision(position, decision);
        }
    }

    pub(super) fn share_decisions(&mut self, positions: RangeInclusive<Position>, to: MemberSet) {
        let to: MemberSet = to.iter().filter(|&peer| self.may_serve(self.peers.id(peer))).collect();
        let (first, epoch) = (*positions.start(), self.epoch.number);
        match Some(positions)
            .filter(|_| !to.is_empty())
            .map(|it| self.page_of(&self.epoch.history, it))
        {
            Some(Some(decisions)) => {
                self.answer(to, epoch, Message::Decisions { first, decisions, fetched: false });
            }
            Some(None) => self.offer_instead(to, epoch),
            None => {}
        }
    }
}
