//! One vertex in memory, and where each of its payments stands.

use std::sync::Arc;

use bitcoin::Txid;
use bytes::Bytes;
use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;

use crate::Payment;
use crate::books::Books;
use crate::conflicts::{Candidate, Conflicts};
use crate::records::{Fate, Live, Retired};
use crate::vertex::{PARENTS_MAX, Slots, Vertex, VertexId, each_slot};
use crate::wire::Answer;

/// Where one payment of a vertex stands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum State {
    Verifying,
    /// For news of this payment.
    Waiting(Txid),
    /// Its coins have too many spenders, or it was shelved.
    LeftOut,
    /// A payment with its id is a candidate.
    Held,
    Accepted,
    /// Invalid, or rejected.
    Dead,
}

/// Where a vertex came from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// This node's clients.
    Own,
    Peer(Voter),
    /// A peer, before this node restarted.
    Disk,
}

/// A vertex in memory.
pub(crate) struct Entry {
    pub(crate) bytes: Bytes,
    pub(crate) parents: Vec<VertexId>,
    /// The floor below each parent that is not in memory, once that has been looked up.
    pub(crate) retired_floors: [Option<u64>; PARENTS_MAX],
    pub(crate) payments: Vec<Arc<Payment>>,
    pub(crate) ids: Arc<[Txid]>,
    states: Vec<State>,
    pub(crate) verified: Slots,
    pub(crate) source: Source,
    pub(crate) arrived: Instant,
    /// Whether this node has asked for it as a rival, as funding, or to catch up.
    pub(crate) is_wanted: bool,
    /// Whether all that is polled through it had an established streak at the last poll.
    pub(crate) is_established: bool,
    /// Whether a poll has failed it while a descendant stood for it.
    pub(crate) is_exposed: bool,
    /// Its number on disk. Only a vertex that has brought a new candidate is stored.
    pub(crate) live_number: Option<u32>,
    /// The payments that are known to have been accepted through it.
    cited: Slots,
    view: View,
    /// Whether the view can change only by a call that says so.
    is_current: bool,
    floor: u64,
    /// Whether its answer can never change.
    is_settled: bool,
}

/// What its slots add up to.
#[derive(Clone, Copy, Default)]
struct View {
    votes: Slots,
    /// The candidates that are polled through this vertex, and those of them that have had a rival.
    homes: Slots,
    contested: Slots,
    rival: Option<VertexId>,
    is_verifying: bool,
    is_final: bool,
}

impl Entry {
    pub(crate) fn new(
        vertex: Vertex,
        payments: Vec<Arc<Payment>>,
        source: Source,
        now: Instant,
    ) -> Self {
        Self {
            bytes: vertex.bytes,
            parents: vertex.parents,
            retired_floors: [None; PARENTS_MAX],
            ids: payments.iter().map(|payment| payment.id()).collect(),
            states: vec![State::LeftOut; payments.len()],
            payments,
            verified: 0,
            source,
            arrived: now,
            is_wanted: false,
            is_established: false,
            is_exposed: false,
            live_number: None,
            cited: 0,
            view: View::default(),
            is_current: false,
            floor: 0,
            is_settled: false,
        }
    }

    pub(crate) fn states(&self) -> &[State] {
        &self.states
    }

    /// Returns the old one.
    pub(crate) fn set_state(&mut self, at: usize, state: State) -> State {
        self.is_current = false;
        self.is_established &= state != State::Held;
        std::mem::replace(&mut self.states[at], state)
    }

    /// For a candidate whose home this is.
    pub(crate) fn on_accepted(&mut self, id: Txid) {
        let at = self.ids.iter().position(|&it| it == id).expect("a home holds its candidate");
        self.cited |= 1 << at;
        if self.states[at] == State::Held {
            self.set_state(at, State::Accepted);
        }
    }

    /// This, and the next few, are as of the last refresh.
    pub(crate) fn answer(&self) -> (Answer, Option<VertexId>) {
        (Answer { votes: self.view.votes, floor: self.floor }, self.view.rival)
    }

    /// Whether this node votes for all of it.
    pub(crate) fn is_whole(&self) -> bool {
        self.view.votes.count_ones() as usize == self.states.len()
    }

    pub(crate) fn floor(&self) -> u64 {
        self.floor
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub(crate) fn homes(&self) -> Slots {
        self.view.homes
    }

    pub(crate) fn contested(&self) -> Slots {
        self.view.contested
    }

    /// Whether nothing would miss it but those that ask about it.
    pub(crate) fn is_idle(&self) -> bool {
        self.view.homes == 0 && !self.view.is_verifying
    }

    pub(crate) fn candidates<'a>(
        &'a self,
        slots: Slots,
        conflicts: &'a Conflicts,
    ) -> impl Iterator<Item = (usize, &'a Candidate)> {
        each_slot(slots).filter_map(|at| Some((at, conflicts.get(self.ids[at])?)))
    }

    /// `inherited` is the floor below its parents, and whether that can only fall.
    pub(crate) fn refresh(
        &mut self,
        id: VertexId,
        inherited: (u64, bool),
        has_doubts: bool,
        (conflicts, books): (&Conflicts, &Books),
    ) {
        if has_doubts || !self.is_current {
            (self.view, self.is_current) = (View { is_final: true, ..View::default() }, true);
            (0..self.states.len()).for_each(|at| self.look_at(at, id, conflicts, books));
        }
        (self.floor, self.is_settled) = (inherited.0, inherited.1 && self.view.is_final);
    }

    fn look_at(&mut self, at: usize, id: VertexId, conflicts: &Conflicts, books: &Books) {
        let (state, view, bit) = (&mut self.states[at], &mut self.view, 1 << at);
        let is_linked = matches!(state, State::Held | State::LeftOut);
        match is_linked.then(|| conflicts.get(self.ids[at])).flatten() {
            Some(candidate) => {
                *state = State::Held;
                if candidate.home == Some(id) {
                    view.homes |= bit;
                    view.contested |= if candidate.is_contested { bit } else { 0 };
                }
                if conflicts.votes_for(candidate, books) {
                    view.votes |= bit;
                } else if candidate.is_contested && view.rival.is_none() {
                    view.rival = conflicts.preferred_instead(&candidate.payment);
                }
            }
            None if *state == State::Held => {
                *state = match books.get(&self.ids[at]) {
                    Some(Fate::Accepted(_)) => State::Accepted,
                    Some(Fate::Rejected) => State::Dead,
                    None => State::LeftOut,
                };
            }
            None => {}
        }
        match state {
            // This need not wait for the disk: once one node has decided, the network has.
            State::Accepted => view.votes |= bit,
            State::Dead => {}
            State::Verifying => view.is_verifying = true,
            State::Held => self.is_current &= view.homes & view.votes & bit != 0,
            State::LeftOut => self.is_current = false,
            State::Waiting(_) => {}
        }
        view.is_final &= matches!(state, State::Accepted | State::Dead);
    }

    /// Leaves on disk what it takes to answer for it, and to serve its accepted payments.
    pub(crate) fn retire(self, id: VertexId, books: &mut Books) {
        let Some(number) = self.live_number else { return };
        let slots = || (0u8..).zip(self.states.iter().zip(&*self.ids));
        let votes = slots()
            .filter(|(_, it)| *it.0 == State::Accepted)
            .fold(0, |all, (at, _)| all | 1 << at);
        let open = slots().filter(|(_, it)| !matches!(it.0, State::Accepted | State::Dead));
        let retired = Retired {
            answer: Answer { votes, floor: if self.is_settled { self.floor } else { id.height } },
            is_all_accepted: each_slot(votes).count() == self.states.len(),
            open: open.map(|(at, (_, &payment))| (at, payment)).collect(),
        };
        books.put(&id, &retired);
        books.delete::<Live>(&number);

        let is_cited = |&at: &usize| {
            self.cited >> at & 1 == 1 || books.get(&self.ids[at]) == Some(Fate::Accepted(Some(id)))
        };
        let cited = Vec::from_iter(
            (0..self.ids.len()).filter(is_cited).map(|at| self.payments[at].clone()),
        );
        // Only what has paid a fee may take up the disk for good.
        if 2 * cited.iter().map(|it| it.bytes().len()).sum::<usize>() < self.bytes.len() {
            books.delete::<Bytes>(&id);
            if let Some(lean) = Vertex::new(0, Vec::new(), &cited) {
                books.put(&lean.id, &lean.bytes);
                cited.iter().for_each(|it| books.put(&it.id(), &Fate::Accepted(Some(lean.id))));
            }
        }
    }
}
