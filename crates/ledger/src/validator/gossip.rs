//! Passing vertices on, and fetching those that are missing.

use std::collections::BTreeSet;

use bytes::Bytes;
use hedgerow_consensus::snow::Voter;

use super::Validator;
use crate::dag::Load;
use crate::entry::{Entry, Source, State};
use crate::fetcher::Need;
use crate::records::{Fate, Retired};
use crate::wire::Want;
use crate::{Message, Vertex, VertexId};

/// A new vertex goes to this many peers from each node, which reaches about 98% of them. Polls
/// tell the rest.
pub(super) const FANOUT: usize = 4;

/// The most that one fetch is answered with.
const SERVED_BYTES_MAX: usize = 4 << 20;

/// While this many changes wait for a slow disk, no payments are taken.
pub(super) const BACKLOG_MAX: usize = 1 << 18;

impl Validator {
    pub(super) fn ask(&mut self, peer: Voter, want: Want, need: Need) {
        if peer != self.me {
            self.fetcher.ask(peer, (want, need), self.now, self.tempo.patience());
        }
    }

    /// Fetches what this node lacks of a vertex that `peer` holds.
    pub(super) fn look_into(&mut self, peer: Voter, id: VertexId) {
        let Some(entry) = self.dag.get(id) else {
            if self.is_ready() && self.books.get::<Retired>(&id).is_none() {
                self.ask(peer, Want::Vertex(id), Need::HeardOf);
            }
            return;
        };
        let awaited = entry.states().iter().find_map(|&state| match state {
            State::Waiting(funder) => Some(funder),
            _ => None,
        });
        awaited.into_iter().for_each(|funder| self.ask_for_funding(peer, funder));
    }

    /// A voter prefers something in this vertex, so it gets in even where there are too many rivals.
    pub(super) fn look_into_rival(&mut self, voter: Voter, id: VertexId) {
        match self.dag.get_mut(id) {
            Some(entry) => {
                entry.is_wanted = true;
                self.consider_all(id);
            }
            None => self.ask(voter, Want::Vertex(id), Need::Needed),
        }
    }

    pub(super) fn on_fetch(&mut self, from: Voter, wants: &[Want]) {
        let (mut served, mut bytes) = (BTreeSet::new(), 0);
        for want in wants {
            let id = match *want {
                Want::Vertex(id) => Some(id),
                Want::Payment(id) => match (self.conflicts.get(id), self.books.get(&id)) {
                    (Some(candidate), _) => candidate.home,
                    (_, Some(Fate::Accepted(home))) => home,
                    _ => None,
                },
            };
            let Some(id) = id.filter(|&id| bytes < SERVED_BYTES_MAX && served.insert(id)) else {
                continue;
            };
            if let Some(found) =
                self.dag.get(id).map(|it| it.bytes.clone()).or_else(|| self.books.get(&id))
            {
                bytes += found.len();
                self.send(from, &Message::Vertex(found));
            }
        }
        self.rations.charge(from, bytes >> 8, self.now);
    }

    pub(super) fn on_vertex(&mut self, from: Voter, bytes: Bytes) {
        if self.take_vertex(from, bytes).is_none() {
            self.counts.dropped_messages += 1;
        }
    }

    fn take_vertex(&mut self, from: Voter, bytes: Bytes) -> Option<()> {
        let vertex = Vertex::decode(bytes)?;
        let id = vertex.id;
        if let Some(entry) = self.dag.get(id) {
            let mut slots = entry.states().iter().zip(&*entry.ids);
            if slots.any(|(&state, &id)| state == State::LeftOut && self.is_needed(id)) {
                self.look_into_rival(from, id);
            }
            return Some(());
        }
        let retired = self.books.get::<Retired>(&id);
        if retired.as_ref().is_some_and(|it| it.open.is_empty()) {
            return Some(());
        }
        let payments = vertex.payments()?;
        let is_wanted = self.fetcher.is_needed(Want::Vertex(id))
            || payments.iter().any(|it| self.is_needed(it.id()));
        // Taking back whatever was shelved would have nodes wake each other for ever.
        if !is_wanted && (retired.is_some() || !self.is_ready()) {
            return Some(());
        }
        let limit = if is_wanted { Load::WANTED } else { Load::PEERS };
        (self.books.backlog() < BACKLOG_MAX
            && self.dag.make_room(from, limit, (&self.conflicts, &mut self.books), self.now))
        .then_some(())?;
        let mut entry = Entry::new(vertex, payments, Source::Peer(from), self.now);
        entry.is_wanted = is_wanted;
        self.dag.insert(id, entry);
        self.consider_all(id);
        Some(())
    }

    fn is_needed(&self, payment: bitcoin::Txid) -> bool {
        self.fetcher.is_needed(Want::Payment(payment))
            || self.conflicts.confirmed.contains(&payment)
    }

    /// Stores a vertex that has brought a valid payment. Only then is it passed on, so that junk
    /// goes no further than its first hop.
    pub(super) fn keep(&mut self, id: VertexId) {
        let is_new = self.dag.store(id, &mut self.books);
        let Some(entry) = self.dag.get(id).filter(|entry| is_new && !entry.is_wanted) else {
            return;
        };
        let (message, source, parents) =
            (Message::Vertex(entry.bytes.clone()), entry.source, entry.parents.clone());
        let peers = self.any_peers(FANOUT + 1).into_iter().filter(|&it| source != Source::Peer(it));
        self.send_to_all(peers.take(FANOUT), &message);
        if let Source::Peer(sender) = source {
            parents.into_iter().for_each(|parent| self.look_into(sender, parent));
        }
    }
}
