//! The index of a database's deadlines.
//!
//! A descent of the B+tree costs several times what the rest of a `SET` does. But keys that are written together
//! mostly expire together. So changes wait in a list, and are sorted into the tree a thousand at a time.

use std::sync::Arc;

use hedgerow_machine::{OrderedMap, Table};
use serde::{Deserialize, Serialize};

use super::summary::owned;
use super::{Millis, unless_damaged};

/// This many changes are merged into the tree at once. The number decides the tree's layout, and so belongs to the
/// cluster version.
const PENDING_MAX: usize = 1024;

/// A savepoint copies at most this many, and shares the others.
const CHUNK_CHANGES: usize = 16;

/// A key's deadline. It names the key by its hash, so that its size does not depend on the key's. Should two keys
/// ever share both, one may stay unswept; it expires all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Deadline {
    pub(super) at: Millis,
    pub(super) hash: u64,
}

impl Deadline {
    /// A number that sorts alike, since no deadline is before the Unix epoch.
    fn packed(self) -> u128 {
        (self.at as u128) << 64 | u128::from(self.hash)
    }

    fn encode(self) -> [u8; 16] {
        self.packed().to_be_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let packed = u128::from_be_bytes(bytes.try_into().ok()?);
        Some(Self { at: (packed >> 64) as Millis, hash: packed as u64 })
    }
}

/// A deadline that has been added or removed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Change {
    deadline: Deadline,
    is_added: bool,
}

impl Change {
    fn count(&self) -> isize {
        if self.is_added { 1 } else { -1 }
    }
}

/// The changes that are not in the tree yet, oldest first.
#[derive(Clone, Debug, Default)]
pub(super) struct Pending {
    chunks: Option<Arc<Vec<Arc<[Change]>>>>,
    latest: Vec<Change>,
    /// How many more of them add than remove.
    balance: isize,
}

impl Pending {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Change> {
        self.chunks
            .iter()
            .flat_map(|chunks| chunks.iter())
            .flat_map(|chunk| chunk.iter())
            .chain(&self.latest)
    }

    fn len(&self) -> usize {
        self.chunks.as_ref().map_or(0, |it| it.len()) * CHUNK_CHANGES + self.latest.len()
    }

    fn push(&mut self, change: Change) {
        self.balance += change.count();
        self.latest.push(change);
        if self.latest.len() == CHUNK_CHANGES {
            Arc::make_mut(self.chunks.get_or_insert_default())
                .push(self.latest.drain(..).collect());
        }
    }
}

impl FromIterator<Change> for Pending {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        let mut pending = Self::default();
        changes.into_iter().for_each(|change| pending.push(change));
        pending
    }
}

/// When the keys of one database expire, or the first fields of its hashes. Its pages are in the table of parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Deadlines {
    #[serde(deserialize_with = "owned")]
    tree: OrderedMap<'static>,
    /// None is earlier. This one may have been removed, while that is pending.
    earliest: Option<Millis>,
    /// The summaries of version 1 have none, so a snapshot keeps them apart.
    #[serde(skip)]
    pub(super) pending: Pending,
}

impl Deadlines {
    pub(super) fn new(id: u64) -> Self {
        Self { tree: OrderedMap::new(id), earliest: None, pending: Pending::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.tree.len().saturating_add_signed(self.pending.balance)
    }

    /// When to settle and sweep, unless there is neither a deadline nor a page to free.
    pub(super) fn earliest(&self) -> Option<Millis> {
        self.earliest.filter(|_| self.len() > 0 || !self.tree.is_empty())
    }

    /// The same among the keys whose hashes are `wanted`. It is never before [`earliest`](Self::earliest), by which a
    /// sweep goes, or members would append empty batches without end.
    pub(super) fn earliest_of(
        &self,
        parts: &Table,
        wanted: impl Fn(u64) -> bool,
    ) -> Option<Millis> {
        self.earliest()?;
        let settled = self.settled(parts).find(|it| wanted(it.hash));
        let pending = self.pending.iter().map(|it| it.deadline).filter(|it| wanted(it.hash));
        pending.chain(settled).map(|it| it.at).min()
    }

    pub(super) fn count_before(&self, parts: &Table, at: Millis) -> usize {
        let pending = self.pending.iter().filter(|it| it.deadline.at < at).map(Change::count).sum();
        let settled = unless_damaged(self.tree.rank(parts, &Deadline { at, hash: 0 }.encode()));
        settled.saturating_add_signed(pending)
    }

    /// In order, as of the last [`settle`](Self::settle).
    pub(super) fn settled<'a>(&'a self, parts: &'a Table) -> impl Iterator<Item = Deadline> {
        self.settled_from(parts, 0)
    }

    /// The same, but for the first `skipped`.
    pub(super) fn settled_from<'a>(
        &'a self,
        parts: &'a Table,
        skipped: usize,
    ) -> impl Iterator<Item = Deadline> {
        let entries = self.tree.range(parts, skipped..usize::MAX);
        entries.map_while(|found| Deadline::decode(unless_damaged(found).0))
    }

    /// Moves the deadline of the key with this `hash`.
    pub(super) fn replace(
        &mut self,
        parts: &mut Table,
        hash: u64,
        old: Option<Millis>,
        new: Option<Millis>,
    ) {
        old.into_iter().for_each(|at| self.remove(parts, Deadline { at, hash }));
        new.into_iter().for_each(|at| self.add(parts, Deadline { at, hash }));
    }

    fn add(&mut self, parts: &mut Table, deadline: Deadline) {
        self.earliest = Some(self.earliest.map_or(deadline.at, |it| it.min(deadline.at)));
        self.push(parts, Change { deadline, is_added: true });
    }

    fn remove(&mut self, parts: &mut Table, deadline: Deadline) {
        self.push(parts, Change { deadline, is_added: false });
    }

    fn push(&mut self, parts: &mut Table, change: Change) {
        self.pending.push(change);
        if self.pending.len() >= PENDING_MAX {
            self.settle(parts);
        }
    }

    /// Makes the pending changes in the tree.
    pub(super) fn settle(&mut self, parts: &mut Table) {
        if self.pending.len() == 0 {
            return;
        }
        let mut changes = Vec::with_capacity(self.pending.len());
        changes.extend(std::mem::take(&mut self.pending).iter().copied());
        // The sort is stable, so the last word on a deadline is the one that stays.
        changes.sort_by_key(|it| it.deadline.packed());
        let last_words = changes.chunk_by(|a, b| a.deadline == b.deadline).filter_map(<[_]>::last);
        let encoded = Vec::from_iter(last_words.map(|it| (it.deadline.encode(), it.is_added)));
        let entries = encoded.iter().map(|(key, is_added)| (&key[..], is_added.then_some(&[][..])));
        unless_damaged(self.tree.apply(parts, &Vec::from_iter(entries)));
        let first = self.settled(parts).next();
        self.earliest = first.map(|it| it.at);
    }
}
