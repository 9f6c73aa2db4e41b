//! The changes since a checkpoint: a hash table that one writer appends to, and that any number
//! of readers see as of any moment, without a lock.
//!
//! A change is never altered. Its number is its version, and a reader ignores those from its
//! *horizon* on. A key's cell in the table names its newest change, which names the one before.

use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::batch::{Batch, Change};

/// Changes are allocated this many at a time, so that an idle store takes little memory.
const CHUNK_CHANGES: usize = 1024;

/// What a change costs beyond its key and value: its entry, two cells, and the allocator's share.
const OVERHEAD_BYTES: usize = 80;

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) hash: u64,
    /// The key, then the value.
    bytes: Box<[u8]>,
    key_len: u32,
    deletes: bool,
    older: Option<u32>,
}

impl Entry {
    pub(crate) fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len as usize]
    }

    pub(crate) fn value(&self) -> Option<&[u8]> {
        (!self.deletes).then(|| &self.bytes[self.key_len as usize..])
    }
}

type Chunk = Box<[OnceLock<Entry>]>;

#[derive(Debug)]
pub(crate) struct Overlay {
    /// Zero, or the low half of a hash above a change's number plus one. A key's search starts at
    /// the top bits of its hash, so the table is roughly in the trie's order.
    cells: Box<[AtomicU64]>,
    chunks: Box<[OnceLock<Chunk>]>,
    /// The end of the last whole batch.
    horizon: AtomicUsize,
    bytes_left: AtomicUsize,
    changes_max: usize,
    capacity_bytes: usize,
}

fn weight(batch: &Batch) -> usize {
    batch.bytes.len() + batch.count * OVERHEAD_BYTES
}

impl Overlay {
    /// An overlay of `bytes`, or as much more as `first` needs.
    pub(crate) fn new(bytes: usize, first: &Batch) -> Self {
        let changes_max = first.count.max(bytes / OVERHEAD_BYTES);
        Self {
            cells: (0..(changes_max * 5 / 4 + 2).next_power_of_two())
                .map(|_| AtomicU64::new(0))
                .collect(),
            chunks: (0..changes_max.div_ceil(CHUNK_CHANGES)).map(|_| OnceLock::new()).collect(),
            horizon: AtomicUsize::new(0),
            bytes_left: AtomicUsize::new(bytes.max(weight(first))),
            changes_max,
            capacity_bytes: bytes.max(weight(first)),
        }
    }

    pub(crate) fn horizon(&self) -> usize {
        self.horizon.load(Acquire)
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    pub(crate) fn fits(&self, batch: &Batch) -> bool {
        weight(batch) <= self.bytes_left.load(Relaxed)
            && self.horizon() + batch.count <= self.changes_max
    }

    /// Only one thread at a time may call this, with a batch that fits.
    pub(crate) fn insert(&self, batch: &Batch, hash_of: impl Fn(&[u8]) -> u64) {
        let first = self.horizon();
        for (number, change) in (first..).zip(batch.changes()) {
            self.insert_change(number, hash_of(change.0), change);
        }
        self.bytes_left.store(self.bytes_left.load(Relaxed) - weight(batch), Relaxed);
        self.horizon.store(first + batch.count, Release);
    }

    fn insert_change(&self, number: usize, hash: u64, (key, value): Change<'_>) {
        let (cell, older) = self.find(hash, key);
        let bytes = [key, value.unwrap_or_default()].concat().into();
        let entry =
            Entry { hash, bytes, key_len: key.len() as u32, deletes: value.is_none(), older };
        let chunk = self.chunks[number / CHUNK_CHANGES]
            .get_or_init(|| (0..CHUNK_CHANGES).map(|_| OnceLock::new()).collect());
        chunk[number % CHUNK_CHANGES].set(entry).expect("there is one writer");
        cell.store(hash << 32 | (number as u64 + 1), Release);
    }

    fn entry(&self, number: u32) -> &Entry {
        let chunk = self.chunks[number as usize / CHUNK_CHANGES].get();
        let entry = chunk.and_then(|chunk| chunk[number as usize % CHUNK_CHANGES].get());
        entry.expect("a change is in place before its number is")
    }

    /// The bits of a hash that do not choose its first cell.
    fn spare_bits(&self) -> u32 {
        u64::BITS - self.cells.len().ilog2()
    }

    fn cells_from(&self, hash: u64) -> impl Iterator<Item = &AtomicU64> {
        let (before, from) = self.cells.split_at((hash >> self.spare_bits()) as usize);
        from.iter().chain(before)
    }

    /// The key's cell, and its newest change if it has one.
    fn find(&self, hash: u64, key: &[u8]) -> (&AtomicU64, Option<u32>) {
        let found = self.cells_from(hash).find_map(|cell| {
            let packed = cell.load(Acquire);
            let number = (packed as u32).checked_sub(1);
            let is_ours =
                |number| packed >> 32 == u64::from(hash as u32) && self.entry(number).key() == key;
            number.is_none_or(is_ours).then_some((cell, number))
        });
        found.expect("the table is never full")
    }

    fn as_of(&self, mut number: u32, horizon: usize) -> Option<&Entry> {
        while number as usize >= horizon {
            number = self.entry(number).older?;
        }
        Some(self.entry(number))
    }

    /// The key's last change before `horizon`.
    pub(crate) fn get(&self, hash: u64, key: &[u8], horizon: usize) -> Option<&Entry> {
        if horizon == 0 { None } else { self.as_of(self.find(hash, key).1?, horizon) }
    }

    /// The end of a range from `hash` on that holds only a few dozen keys.
    pub(crate) fn stride_end(&self, hash: u64) -> u64 {
        hash | u64::MAX >> u64::BITS.saturating_sub(self.spare_bits() + 6)
    }

    /// The last change before `horizon` of each key within `hashes`, in no certain order.
    pub(crate) fn range(
        &self,
        hashes: RangeInclusive<u64>,
        horizon: usize,
    ) -> impl Iterator<Item = &Entry> {
        let homes = (hashes.end() >> self.spare_bits()) - (hashes.start() >> self.spare_bits());
        let numbers =
            self.cells_from(*hashes.start()).map(|cell| (cell.load(Acquire) as u32).checked_sub(1));
        (0..)
            .zip(numbers)
            .take_while(move |&(passed, number)| {
                horizon > 0 && (passed < homes || number.is_some())
            })
            .filter_map(move |(_, number)| self.as_of(number?, horizon))
            .filter(move |entry| hashes.contains(&entry.hash))
    }

    /// Each key's last change, sorted by hash and then by key.
    pub(crate) fn sorted(&self) -> Vec<(u64, &Entry)> {
        let all = self.range(0..=u64::MAX, self.horizon());
        let mut entries: Vec<_> = all.map(|entry| (entry.hash, entry)).collect();
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| a.1.key().cmp(b.1.key())));
        entries
    }
}
