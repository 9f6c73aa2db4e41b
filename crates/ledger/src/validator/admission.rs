//! From a vertex's payments to candidates. Nothing enters a contest before it is funded and verified.

use std::collections::VecDeque;
use std::sync::Arc;

use bitcoin::{TxOut, Txid};
use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use hedgerow_consensus::snow::Voter;

use super::interface::Sponsor;
use super::{Check, Output, Validator};
use crate::conflicts::Funding;
use crate::dag::Slot;
use crate::entry::{Entry, Source, State};
use crate::fetcher::Need;
use crate::records::{Fate, Live, Record};
use crate::wire::Want;
use crate::{Fault, Payment, Vertex, VertexId};

const LOST_MAX: usize = 1 << 16;

/// The latest payments that came too late to be verified. They are not stored, since anybody can
/// make them for nothing.
#[derive(Default)]
pub(super) struct Lost {
    ids: HashSet<Txid>,
    oldest_first: VecDeque<Txid>,
}

impl Lost {
    pub(super) fn contains(&self, id: Txid) -> bool {
        self.ids.contains(&id)
    }

    fn insert(&mut self, id: Txid) {
        if self.ids.insert(id) {
            self.oldest_first.push_back(id);
        }
        if self.ids.len() > LOST_MAX {
            self.oldest_first.pop_front().map(|oldest| self.ids.remove(&oldest));
        }
    }
}

/// The copies of each payment that are being verified. A forged one must not keep another waiting.
#[derive(Default)]
pub(super) struct Verifying(HashMap<Txid, Vec<Arc<Payment>>>);

impl Verifying {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn contains(&self, id: &Txid) -> bool {
        self.0.contains_key(id)
    }

    fn has_copy(&self, payment: &Payment) -> bool {
        self.0
            .get(&payment.id())
            .is_some_and(|copies| copies.iter().any(|it| it.bytes() == payment.bytes()))
    }

    fn remove(&mut self, payment: &Arc<Payment>) {
        let copies = self.0.get_mut(&payment.id()).expect("it was being verified");
        copies.remove(
            copies.iter().position(|it| Arc::ptr_eq(it, payment)).expect("so was this copy"),
        );
        if copies.is_empty() {
            self.0.remove(&payment.id());
        }
    }
}

impl Validator {
    /// After a restart. The claims on disk give each payment its old preference, in any order.
    pub(super) fn take_up(&mut self, live: Vec<(u32, Live)>) -> Result<(), Fault> {
        for (number, Live { vertex: id, is_own }) in live {
            let vertex = self.books.get::<Bytes>(&id).and_then(Vertex::decode);
            let Some((payments, vertex)) = vertex.and_then(|it| Some((it.payments()?, it))) else {
                return self.books.check().and(Err(Fault::Unreadable(Bytes::TAG.into())));
            };
            let source = if is_own { Source::Own } else { Source::Disk };
            let mut entry = Entry::new(vertex, payments, source, self.now);
            (entry.is_wanted, entry.live_number) = (true, Some(number));
            self.dag.insert(id, entry);
            self.consider_all(id);
        }
        self.spread_news();
        self.books.check()
    }

    /// Every payment of the vertex that has been left out.
    pub(super) fn consider_all(&mut self, id: VertexId) {
        let slots =
            self.dag.get(id).into_iter().flat_map(|entry| entry.states().iter().enumerate());
        let left_out = slots.filter(|(_, state)| **state == State::LeftOut);
        Vec::from_iter(left_out.map(|(at, _)| (id, at)))
            .into_iter()
            .for_each(|it| self.consider(it));
    }

    pub(super) fn consider(&mut self, slot: Slot) {
        let state = self.next_state(slot);
        self.dag.set_state(slot, state);
    }

    fn next_state(&mut self, (vertex, at): Slot) -> State {
        let entry = self.dag.get(vertex).expect("a vertex stays while its slots are considered");
        let (payment, id, source) = (entry.payments[at].clone(), entry.ids[at], entry.source);
        let (is_verified, is_confirmed) =
            (entry.verified >> at & 1 == 1, self.conflicts.confirmed.contains(&id));
        let is_wanted = entry.is_wanted || is_confirmed;
        if self.conflicts.get(id).is_some() {
            self.move_if_stranded(payment, vertex);
            return State::Held;
        }
        match self.books.get(&id) {
            Some(Fate::Accepted(_)) => return State::Accepted,
            Some(Fate::Rejected) => return State::Dead,
            // A newcomer does not poll, so nothing else would ever leave its memory.
            None if !is_confirmed && !self.is_ready() => return State::LeftOut,
            None if !is_verified && self.verifying.has_copy(&payment) => return State::Waiting(id),
            None => {}
        }
        let (spent, ancestors) = match self.conflicts.funding(&payment, &self.books) {
            Funding::Ready { spent, ancestors } => (spent, ancestors),
            Funding::TooDeep(ancestor) | Funding::Contested(ancestor) => {
                return State::Waiting(ancestor);
            }
            Funding::Unknown(funder) if !self.lost.contains(funder) => {
                if let Source::Peer(peer) = source {
                    self.ask_for_funding(peer, funder);
                }
                return State::Waiting(funder);
            }
            Funding::Unknown(_) | Funding::Never => return self.lose(&payment),
        };
        let Ok(fee) = payment.fee(&spent, self.genesis.fee_rate_min()) else { return State::Dead };
        if !self.conflicts.has_room_for(&payment) {
            if !is_wanted {
                return State::LeftOut;
            } else if is_verified {
                self.conflicts.make_room_for(&payment, &mut self.books);
                return self.next_state((vertex, at));
            }
        }
        if !is_verified {
            self.verify(payment, spent, Sponsor::Slot((vertex, at)));
            return State::Verifying;
        }
        self.keep(vertex);
        self.conflicts.admit((payment, fee, ancestors), Some(vertex), &mut self.books, self.now);
        self.tempo.progress_at = self.now;
        self.news.push(id);
        State::Held
    }

    pub(super) fn ask_for_funding(&mut self, peer: Voter, funder: Txid) {
        if !self.verifying.contains(&funder) && self.conflicts.get(funder).is_none() {
            self.ask(peer, Want::Payment(funder), Need::Needed);
        }
    }

    pub(super) fn lose(&mut self, payment: &Payment) -> State {
        // It may have held claims before it was shelved, or before a restart.
        self.conflicts.release(payment, &mut self.books);
        self.lost.insert(payment.id());
        self.news.push(payment.id());
        self.once_synced(Output::Decided(payment.id(), false));
        State::Dead
    }

    /// Follows a reissue. Another witness for the same id has not been verified, and is no home.
    fn move_if_stranded(&mut self, payment: Arc<Payment>, vertex: VertexId) {
        let candidate = self.conflicts.get_mut(payment.id()).expect("it is a candidate");
        if candidate.stall.is_stranded(self.now) && candidate.payment.bytes() == payment.bytes() {
            (candidate.home, candidate.payment) = (Some(vertex), payment);
            candidate.stall.end(self.now);
            self.dag.doubt_all();
            self.keep(vertex);
        }
    }

    pub(super) fn verify(&mut self, payment: Arc<Payment>, spent: Vec<TxOut>, sponsor: Sponsor) {
        self.verifying.0.entry(payment.id()).or_default().push(payment.clone());
        self.checks.push(Check { payment, spent, sponsor, outcome: None });
    }

    /// A failure counts against these bytes and never against the id, which a stranger's
    /// corrupted witness shares with the real payment.
    pub(super) fn on_verified(&mut self, Check { payment, sponsor, outcome, .. }: Check) {
        let outcome = outcome.expect("a check is run before it is handed back");
        self.counts.verified += 1;
        self.verifying.remove(&payment);
        self.news.push(payment.id());
        match sponsor {
            Sponsor::Client(request) => self.on_submission_verified(request, payment, outcome),
            Sponsor::Slot(slot) if outcome.is_err() => self.dag.set_state(slot, State::Dead),
            Sponsor::Slot(slot @ (vertex, at)) => {
                let entry = self.dag.get_mut(vertex).expect("a vertex stays while it is verified");
                entry.verified |= 1 << at;
                self.consider(slot);
            }
        }
    }
}
