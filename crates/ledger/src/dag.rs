//! The vertices in memory: what this node answers for each, and when each may leave.
//!
//! A payment's fate never depends on its neighbours or on its vertex's ancestors. The edges only
//! let one answer speak for many vertices.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bitcoin::Txid;
use hedgerow_consensus::snow::Voter;
use hedgerow_consensus::{Alarm, Instant};

use crate::books::Books;
use crate::conflicts::{Candidate, Conflicts};
use crate::entry::{Entry, Source, State};
use crate::records::{Fate, Live, Retired};
use crate::vertex::{PARENTS_MAX, Slots, VERTEX_BYTES_MAX, VertexId};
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
    /// What one peer may have sent that holds no candidate.
    const BARREN: Self = Self(512, 8 * VERTEX_BYTES_MAX);

    pub(crate) fn is_below(self, limit: Self) -> bool {
        self.0 < limit.0 && self.1 < limit.1
    }
}

/// One payment's place.
pub(crate) type Slot = (VertexId, usize);

/// The vertices whose payments are not all decided.
#[derive(Default)]
pub(crate) struct Dag {
    entries: BTreeMap<VertexId, Box<Entry>>,
    bytes: usize,
    waiting: BTreeSet<(Txid, Slot)>,
    free_numbers: BTreeSet<u32>,
    /// Answers are worked out lazily, once for any number of changes.
    is_stale: bool,
    /// Whether a vote that was given may have been taken back, anywhere.
    has_doubts: bool,
    /// When the next that has no candidates has lingered enough.
    next_expiry: Option<Instant>,
}

impl Dag {
    /// Also returns the vertices that were in memory, to be inserted under their numbers.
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
        self.entries.get(&id).map(|entry| &**entry)
    }

    pub(crate) fn get_mut(&mut self, id: VertexId) -> Option<&mut Entry> {
        self.entries.get_mut(&id).map(|entry| &mut **entry)
    }

    /// Ancestors first. What they say is as of the last refresh.
    pub(crate) fn entries(&self) -> impl DoubleEndedIterator<Item = (VertexId, &Entry)> {
        self.entries.iter().map(|(&id, entry)| (id, &**entry))
    }

    pub(crate) fn polled(&self) -> impl Iterator<Item = (VertexId, &Entry)> {
        self.entries().filter(|(_, entry)| entry.homes() != 0)
    }

    /// After a change that can only add votes.
    pub(crate) fn touch(&mut self) {
        self.is_stale = true;
    }

    /// After any other change to candidates.
    pub(crate) fn doubt_all(&mut self) {
        (self.is_stale, self.has_doubts) = (true, true);
    }

    pub(crate) fn insert(&mut self, id: VertexId, entry: Entry) {
        self.bytes += entry.bytes.len();
        self.entries.insert(id, entry.into());
        self.touch();
    }

    pub(crate) fn set_state(&mut self, slot @ (id, at): Slot, state: State) {
        let entry = self.get_mut(id).expect("the vertex is held");
        if let State::Waiting(awaited) = entry.set_state(at, state) {
            self.waiting.remove(&(awaited, slot));
        }
        if let State::Waiting(awaited) = state {
            self.waiting.insert((awaited, slot));
        }
        self.touch();
    }

    pub(crate) fn waiting_for(&self, awaited: Txid) -> impl Iterator<Item = Slot> {
        let later = self.waiting.range((awaited, (VertexId::LOWEST, 0))..);
        later.take_while(move |it| it.0 == awaited).map(|it| it.1)
    }

    /// Returns whether it was not stored yet.
    pub(crate) fn store(&mut self, id: VertexId, books: &mut Books) -> bool {
        let Some(entry) = self.entries.get_mut(&id).filter(|it| it.live_number.is_none()) else {
            return false;
        };
        let number = self.free_numbers.pop_first().unwrap_or(books.summary.live_numbers);
        books.summary.live_numbers = books.summary.live_numbers.max(number + 1);
        entry.live_number = Some(number);
        books.put(&number, &Live { vertex: id, is_own: entry.source == Source::Own });
        books.put(&id, &entry.bytes);
        true
    }

    /// Retires idle vertices, the sender's own first. Returns whether one more now fits.
    pub(crate) fn make_room(
        &mut self,
        sender: Voter,
        limit: Load,
        (conflicts, books): (&Conflicts, &mut Books),
        now: Instant,
    ) -> bool {
        let is_senders = |entry: &Entry| entry.source == Source::Peer(sender);
        while !self.load().is_below(Load::BARREN) {
            self.refresh(conflicts, books, now);
            let barren = self.entries().filter(|(_, it)| it.homes() == 0 && is_senders(it));
            let senders =
                barren.fold(Load(0, 0), |all, (_, it)| Load(all.0 + 1, all.1 + it.bytes.len()));
            let is_over_quota = !senders.is_below(Load::BARREN);
            if !is_over_quota && self.load().is_below(limit) {
                break;
            }
            let idle =
                self.entries().filter(|(_, it)| it.is_idle() && (is_senders(it) || !is_over_quota));
            let Some((oldest, _)) = idle.min_by_key(|(_, it)| (!is_senders(it), it.arrived)) else {
                return false;
            };
            self.retire(oldest, books);
        }
        true
    }

    fn retire(&mut self, id: VertexId, books: &mut Books) {
        let entry = self.entries.remove(&id).expect("the vertex is held");
        for (at, state) in entry.states().iter().enumerate() {
            if let &State::Waiting(awaited) = state {
                self.waiting.remove(&(awaited, (id, at)));
            }
        }
        self.bytes -= entry.bytes.len();
        self.free_numbers.extend(entry.live_number);
        entry.retire(id, books);
    }

    /// Works out every answer, and retires the vertices that need no more attention.
    pub(crate) fn refresh(&mut self, conflicts: &Conflicts, books: &mut Books, now: Instant) {
        if !std::mem::take(&mut self.is_stale) && self.next_expiry.is_none_or(|it| now < it) {
            return;
        }
        let (has_doubts, mut alarm) = (std::mem::take(&mut self.has_doubts), Alarm::new(now));
        // What each vertex so far hands down to its children.
        let (mut legacies, mut done) = (Vec::<(VertexId, (u64, bool))>::new(), Vec::new());
        for (&id, entry) in &mut self.entries {
            let mut inherited = (0, true);
            for (parent, retired) in entry.parents.iter().zip(&mut entry.retired_floors) {
                let (floor, is_settled) = match legacies.binary_search_by_key(parent, |it| it.0) {
                    Ok(place) => {
                        *retired = None;
                        legacies[place].1
                    }
                    Err(_) => {
                        (*retired.get_or_insert_with(|| retired_legacy(*parent, books)), true)
                    }
                };
                inherited = (inherited.0.max(floor), inherited.1 && is_settled);
            }
            entry.refresh(id, inherited, has_doubts, (conflicts, books));
            legacies.push((
                id,
                if entry.is_whole() {
                    (entry.floor(), entry.is_settled())
                } else {
                    (id.height + 1, true)
                },
            ));
            let is_done = entry.is_settled() && entry.live_number.is_some();
            if entry.is_idle() && (is_done || alarm.is_due(entry.arrived + LINGER)) {
                done.push(id);
            }
        }
        done.into_iter().for_each(|id| self.retire(id, books));
        self.next_expiry = alarm.earliest();
    }

    pub(crate) fn next_expiry(&self) -> Option<Instant> {
        self.next_expiry
    }

    /// Also a vertex that this node prefers to part of it. `None` if it is unknown.
    pub(crate) fn answer(
        &self,
        id: VertexId,
        conflicts: &Conflicts,
        books: &Books,
    ) -> Option<(Answer, Option<VertexId>)> {
        if let Some(entry) = self.get(id) {
            return Some(entry.answer());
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
            !taken.contains(id)
                && entry.is_whole()
                && entry.candidates(entry.homes(), conflicts).all(is_safe)
        };
        self.polled()
            .filter(is_fit)
            .map(|(id, _)| id)
            .filter(|id| id.height < u64::MAX / 2)
            .take(PARENTS_MAX)
            .collect()
    }
}

/// The floor below a parent that is not in memory.
fn retired_legacy(parent: VertexId, books: &Books) -> u64 {
    let whole = books.get::<Retired>(&parent).filter(|it| it.is_all_accepted);
    whole.map_or(parent.height + 1, |it| it.answer.floor)
}
