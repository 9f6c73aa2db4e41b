//! The vertices in memory: what this node answers for each, and when each may leave.
//!
//! A payment's fate never depends on its neighbours or on its vertex's ancestors. The edges only
//! let one answer speak for many vertices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bitcoin::Txid;
use bytes::Bytes;
use hedgerow_consensus::snow::Voter;
use hedgerow_consensus::{Alarm, Instant};

use crate::Payment;
use crate::books::Books;
use crate::conflicts::{Candidate, Conflicts};
use crate::records::{Fate, Live, Retired};
use crate::vertex::{PARENTS_MAX, Slots, VERTEX_BYTES_MAX, Vertex, VertexId};
use crate::wire::{Answer, NAMES_MAX};

/// How long a vertex waits for what its payments lack.
const LINGER: Duration = Duration::from_secs(10);

/// Vertices, and their bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load(pub(crate) usize, pub(crate) usize);

impl Load {
    /// This node's clients may fill this much, its peers twice that, and what it has asked for
    /// four times.
    pub(crate) const CLIENTS: Self = Self(NAMES_MAX / 4, 16 << 20);
    pub(crate) const PEERS: Self = Self(2 * Self::CLIENTS.0, 2 * Self::CLIENTS.1);
    pub(crate) const WANTED: Self = Self(4 * Self::CLIENTS.0, 4 * Self::CLIENTS.1);
    /// What one peer may have sent that has not proved to hold a valid, new payment.
    const UNPROVEN: Self = Self(512, 8 * VERTEX_BYTES_MAX);

    pub(crate) fn is_below(self, limit: Self) -> bool {
        self.0 < limit.0 && self.1 < limit.1
    }
}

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

pub(crate) struct Slot {
    pub(crate) payment: Arc<Payment>,
    state: State,
    pub(crate) is_verified: bool,
}

impl Slot {
    pub(crate) fn state(&self) -> State {
        self.state
    }

    fn is_final(&self) -> bool {
        matches!(self.state, State::Accepted | State::Dead)
    }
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
    pub(crate) slots: Vec<Slot>,
    pub(crate) source: Source,
    /// Whether this node has asked for it as a rival, as funding, or to catch up.
    pub(crate) is_wanted: bool,
    /// Whether a poll has failed it while a descendant stood for it.
    pub(crate) is_exposed: bool,
    arrived: Instant,
    /// Its number on disk. Only a vertex that has brought a new candidate is stored.
    live_number: Option<u32>,
    /// Whether an accepted payment's record points to it.
    is_cited: bool,
    summary: Standing,
}

/// What [`Dag::refresh`] works out.
#[derive(Clone, Copy, Default)]
struct Standing {
    votes: Slots,
    floor: u64,
    /// The candidates that are polled through this vertex.
    homes: Slots,
    rival: Option<VertexId>,
    /// Whether its answer can never change.
    is_settled: bool,
}

impl Entry {
    pub(crate) fn new(
        vertex: Vertex,
        payments: Vec<Arc<Payment>>,
        source: Source,
        now: Instant,
    ) -> Self {
        let slot = |payment| Slot { payment, state: State::LeftOut, is_verified: false };
        Self {
            bytes: vertex.bytes,
            parents: vertex.parents,
            slots: payments.into_iter().map(slot).collect(),
            source,
            is_wanted: false,
            is_exposed: false,
            arrived: now,
            live_number: None,
            is_cited: false,
            summary: Standing::default(),
        }
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.live_number.is_some()
    }

    /// Whether this node votes for all of it.
    pub(crate) fn is_whole(&self) -> bool {
        self.summary.votes.count_ones() as usize == self.slots.len()
    }

    pub(crate) fn floor(&self) -> u64 {
        self.summary.floor
    }

    pub(crate) fn homes<'a>(
        &'a self,
        conflicts: &'a Conflicts,
    ) -> impl Iterator<Item = (u8, &'a Candidate)> {
        let homes = (0..).zip(&self.slots).filter(|(at, _)| self.summary.homes >> at & 1 == 1);
        homes.filter_map(|(at, slot)| Some((at, conflicts.get(slot.payment.id())?)))
    }

    fn is_verifying(&self) -> bool {
        self.slots.iter().any(|slot| slot.state == State::Verifying)
    }

    fn refresh_slots(&mut self, id: VertexId, conflicts: &Conflicts, books: &Books) -> Standing {
        let mut standing = Standing::default();
        for (at, slot) in self.slots.iter_mut().enumerate() {
            let is_linked = matches!(slot.state, State::Held | State::LeftOut);
            match is_linked.then(|| conflicts.get(slot.payment.id())).flatten() {
                Some(candidate) => {
                    slot.state = State::Held;
                    standing.homes |= Slots::from(candidate.home == Some(id)) << at;
                    if conflicts.votes_for(candidate, books) {
                        standing.votes |= 1 << at;
                    } else if candidate.is_contested && standing.rival.is_none() {
                        standing.rival = conflicts.preferred_instead(&slot.payment);
                    }
                }
                None if slot.state == State::Held => {
                    let fate = books.get(&slot.payment.id());
                    self.is_cited |= fate == Some(Fate::Accepted(Some(id)));
                    slot.state = match fate {
                        Some(Fate::Accepted(_)) => State::Accepted,
                        Some(Fate::Rejected) => State::Dead,
                        None => State::LeftOut,
                    };
                }
                None => {}
            }
            standing.votes |= Slots::from(slot.state == State::Accepted) << at;
        }
        standing
    }
}

#[derive(Default)]
pub(crate) struct Dag {
    entries: BTreeMap<VertexId, Entry>,
    bytes: usize,
    waiting: BTreeSet<(Txid, VertexId, u8)>,
    free_numbers: BTreeSet<u32>,
    /// Answers are worked out lazily, once for any number of changes.
    is_stale: bool,
    /// When the next that has no candidates has lingered enough.
    next_expiry: Option<Instant>,
}

impl Dag {
    /// Also returns the vertices that were in memory, to be inserted and stored under their numbers.
    pub(crate) fn recover(books: &Books) -> (Self, Vec<(u32, Live)>) {
        let (mut dag, mut found) = (Self::default(), Vec::new());
        for number in 0..books.summary.live_numbers {
            match books.get(&number) {
                Some(live) => found.push((number, live)),
                None => _ = dag.free_numbers.insert(number),
            }
        }
        (dag, found)
    }

    pub(crate) fn load(&self) -> Load {
        Load(self.entries.len(), self.bytes)
    }

    pub(crate) fn get(&self, id: VertexId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub(crate) fn get_mut(&mut self, id: VertexId) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    /// Ancestors first. What they say is as of the last refresh.
    pub(crate) fn entries(&self) -> impl DoubleEndedIterator<Item = (VertexId, &Entry)> {
        self.entries.iter().map(|(&id, entry)| (id, entry))
    }

    pub(crate) fn polled(&self) -> impl Iterator<Item = (VertexId, &Entry)> {
        self.entries().filter(|(_, entry)| entry.summary.homes != 0)
    }

    /// Call it after any change to a candidate's vote, home or fate.
    pub(crate) fn invalidate(&mut self) {
        self.is_stale = true;
    }

    pub(crate) fn insert(&mut self, id: VertexId, entry: Entry, live_number: Option<u32>) {
        self.bytes += entry.bytes.len();
        self.entries.insert(id, Entry { live_number, ..entry });
        self.invalidate();
    }

    pub(crate) fn set_state(&mut self, (id, at): (VertexId, u8), state: State) {
        let slot =
            &mut self.entries.get_mut(&id).expect("the vertex is held").slots[usize::from(at)];
        if let State::Waiting(awaited) = std::mem::replace(&mut slot.state, state) {
            self.waiting.remove(&(awaited, id, at));
        }
        if let State::Waiting(awaited) = state {
            self.waiting.insert((awaited, id, at));
        }
        self.invalidate();
    }

    pub(crate) fn waiting_for(&self, awaited: Txid) -> impl Iterator<Item = (VertexId, u8)> {
        let later = self.waiting.range((awaited, VertexId::LOWEST, 0)..);
        later.take_while(move |it| it.0 == awaited).map(|&(_, id, at)| (id, at))
    }

    /// Returns whether it was not stored yet.
    pub(crate) fn store(&mut self, id: VertexId, books: &mut Books) -> bool {
        let Some(entry) = self.entries.get_mut(&id).filter(|it| !it.is_stored()) else {
            return false;
        };
        let number = self.free_numbers.pop_first().unwrap_or(books.summary.live_numbers);
        books.summary.live_numbers = books.summary.live_numbers.max(number + 1);
        books.put(
            entry.live_number.insert(number),
            &Live { vertex: id, is_own: entry.source == Source::Own },
        );
        books.put(&id, &entry.bytes);
        true
    }

    /// Drops unproven vertices, the sender's own first. Returns whether one more now fits.
    pub(crate) fn make_room(&mut self, sender: Voter, limit: Load) -> bool {
        let is_senders = |entry: &Entry| entry.source == Source::Peer(sender);
        while !self.load().is_below(Load::UNPROVEN) {
            let unproven = || self.entries.iter().filter(|(_, entry)| !entry.is_stored());
            let add =
                |Load(count, bytes), (_, it): (_, &Entry)| Load(count + 1, bytes + it.bytes.len());
            let senders = unproven().filter(|it| is_senders(it.1)).fold(Load::default(), add);
            let is_over_quota = !senders.is_below(Load::UNPROVEN);
            if !is_over_quota && self.load().is_below(limit) {
                break;
            }
            let idle = unproven()
                .filter(|(_, it)| (is_senders(it) || !is_over_quota) && !it.is_verifying());
            let Some((&oldest, _)) = idle.min_by_key(|(_, it)| (!is_senders(it), it.arrived))
            else {
                return false;
            };
            self.forget(oldest);
        }
        true
    }

    fn forget(&mut self, id: VertexId) -> Entry {
        let entry = self.entries.remove(&id).expect("the vertex is held");
        for (at, slot) in (0..).zip(&entry.slots) {
            if let State::Waiting(awaited) = slot.state {
                self.waiting.remove(&(awaited, id, at));
            }
        }
        self.bytes -= entry.bytes.len();
        entry
    }

    /// Works out every answer, and retires the vertices that need no more attention.
    pub(crate) fn refresh(&mut self, conflicts: &Conflicts, books: &mut Books, now: Instant) {
        if !std::mem::take(&mut self.is_stale) && self.next_expiry.is_none_or(|expiry| now < expiry)
        {
            return;
        }
        let mut alarm = Alarm::new(now);
        for id in Vec::from_iter(self.entries.keys().copied()) {
            let (floor, are_parents_settled) = self.inherit(&self.entries[&id].parents, books);
            let entry = self.entries.get_mut(&id).expect("only earlier vertices have left");
            let standing = entry.refresh_slots(id, conflicts, books);
            let is_settled = are_parents_settled && entry.slots.iter().all(Slot::is_final);
            entry.summary = Standing { floor, is_settled, ..standing };
            let is_idle = standing.homes == 0 && !entry.is_verifying();
            if is_idle && (is_settled && entry.is_stored() || alarm.is_due(entry.arrived + LINGER))
            {
                self.retire(id, books);
            }
        }
        self.next_expiry = alarm.earliest();
    }

    pub(crate) fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry
    }

    /// The floor below these parents, and whether it can only fall.
    fn inherit(&self, parents: &[VertexId], books: &Books) -> (u64, bool) {
        let through = |parent: &VertexId| {
            let whole = match self.entries.get(parent) {
                Some(entry) => {
                    entry.is_whole().then_some((entry.floor(), entry.summary.is_settled))
                }
                None => books
                    .get::<Retired>(parent)
                    .filter(|it| it.is_all_accepted)
                    .map(|it| (it.answer.floor, true)),
            };
            whole.unwrap_or((parent.height + 1, true))
        };
        parents.iter().map(through).fold((0, true), |all, one| (all.0.max(one.0), all.1 && one.1))
    }

    fn retire(&mut self, id: VertexId, books: &mut Books) {
        let entry = self.forget(id);
        let Some(number) = entry.live_number else { return };
        let (slots, mut votes) = ((0..).zip(&entry.slots), 0);
        slots
            .clone()
            .for_each(|(at, slot)| votes |= Slots::from(slot.state == State::Accepted) << at);
        let floor = if entry.summary.is_settled { entry.floor() } else { id.height };
        let retired = Retired {
            answer: Answer { votes, floor },
            is_all_accepted: votes.count_ones() as usize == entry.slots.len(),
            open: slots
                .filter(|(_, it)| !it.is_final())
                .map(|(at, it)| (at, it.payment.id()))
                .collect(),
        };
        books.put(&id, &retired);
        books.delete::<Live>(&number);
        self.free_numbers.insert(number);
        // Payments that were accepted before a restart have not been seen to cite it.
        let cites = |slot: &Slot| books.get(&slot.payment.id()) == Some(Fate::Accepted(Some(id)));
        if !entry.is_cited && !entry.slots.iter().any(cites) {
            books.delete::<Bytes>(&id);
        }
    }

    /// Also a vertex that this node prefers to part of it. `None` if it is unknown.
    pub(crate) fn answer(
        &self,
        id: VertexId,
        conflicts: &Conflicts,
        books: &Books,
    ) -> Option<(Answer, Option<VertexId>)> {
        if let Some(&Entry { summary: Standing { votes, floor, rival, .. }, .. }) = self.get(id) {
            return Some((Answer { votes, floor }, rival));
        }
        let Retired { mut answer, open, .. } = books.get(&id)?;
        for (at, payment) in open {
            let is_accepted = || matches!(books.get(&payment), Some(Fate::Accepted(_)));
            let has_vote = conflicts
                .get(payment)
                .map_or_else(is_accepted, |it| conflicts.votes_for(it, books));
            answer.votes |= Slots::from(has_vote) << at;
        }
        Some((answer, None))
    }

    /// The oldest childless vertices whose payments have all won a poll, or lead their contests.
    pub(crate) fn choose_parents(&self, conflicts: &Conflicts) -> Vec<VertexId> {
        let taken = BTreeSet::from_iter(self.polled().flat_map(|(_, entry)| &entry.parents));
        let is_safe = |(_, it): (_, &Candidate)| {
            it.is_established() || !it.is_contested && it.conviction.confidence > 0
        };
        let is_fit = |(id, entry): &(VertexId, &Entry)| {
            !taken.contains(id) && entry.is_whole() && entry.homes(conflicts).all(is_safe)
        };
        let fit = self.polled().filter(is_fit).filter(|(id, _)| id.height < u64::MAX / 2);
        fit.map(|(id, _)| id).take(PARENTS_MAX).collect()
    }
}
