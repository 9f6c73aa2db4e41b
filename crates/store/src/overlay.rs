//! The changes since a checkpoint: a hash table that one writer adds to, and that any number of
//! readers see as of any moment, without a lock.
//!
//! A change's number is its version, and a reader ignores those from its *horizon* on. A key's
//! cell names its newest change, which names the one before. A writer that has no readers keeps
//! no versions.

use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use smallvec::SmallVec;

use crate::batch::{Batch, Change};
use crate::entries::Entries;
use crate::prefetch::prefetch;

/// The top bits of a hash choose its shard, so the shards are in the trie's order. Each grows by
/// itself, so that growing never pauses for long, and keys may come in any order.
const SHARD_BITS: u32 = 10;
const CELLS_MIN: usize = 4;

/// What a change costs beyond its key and value, about.
const OVERHEAD_BYTES: usize = 64;

/// Room for an edited value to go on growing.
const SPARE_BYTES: usize = 128;

const INLINE_BYTES: usize = 32;
const DELETES: u32 = 1 << 31;

/// One change to one key.
pub(crate) struct Entry {
    pub(crate) hash: u64,
    /// The key, then the value.
    bytes: SmallVec<[u8; INLINE_BYTES]>,
    /// With [`DELETES`] if there is no value.
    key_len: u32,
    /// The number of the key's change before this one, plus one.
    older: u32,
}

impl Entry {
    fn new(hash: u64, (key, value): Change<'_>, older: Option<u32>) -> Self {
        let (tail, mut inline) = (value.unwrap_or_default(), [0; INLINE_BYTES]);
        let bytes = match inline.get_mut(..key.len() + tail.len()) {
            Some(both) => {
                both[..key.len()].copy_from_slice(key);
                both[key.len()..].copy_from_slice(tail);
                SmallVec::from_buf_and_len(inline, key.len() + tail.len())
            }
            None => SmallVec::from_vec([key, tail].concat()),
        };
        let key_len = key.len() as u32 | if value.is_some() { 0 } else { DELETES };
        Self { hash, bytes, key_len, older: older.map_or(0, |number| number + 1) }
    }

    /// Keeps its memory, if that is about the right size.
    fn replace(&mut self, (key, value): Change<'_>) {
        let spare = |value: &[u8]| self.bytes.capacity().checked_sub(key.len() + value.len());
        match value.filter(|value| spare(value).is_some_and(|spare| spare <= SPARE_BYTES)) {
            Some(value) => {
                self.bytes.truncate(key.len());
                self.bytes.extend_from_slice(value);
                self.key_len &= !DELETES;
            }
            None => *self = Self::new(self.hash, (key, value), self.older.checked_sub(1)),
        }
    }

    pub(crate) fn key(&self) -> &[u8] {
        &self.bytes[..(self.key_len & !DELETES) as usize]
    }

    #[inline(always)]
    fn has_key(&self, key: &[u8]) -> bool {
        is_same(self.key(), key)
    }

    pub(crate) fn value(&self) -> Option<&[u8]> {
        self.bytes.get(self.key_len as usize..)
    }

    #[inline]
    pub(crate) fn prefetch_bytes(&self) {
        if self.bytes.spilled() {
            prefetch(&self.bytes[..]);
        }
    }

    fn weight(&self) -> usize {
        self.bytes.len() + OVERHEAD_BYTES
    }
}

/// `a == b`. Most keys are so short that calling `memcmp` would cost more than comparing them.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    match a.len() {
        length if length != b.len() => false,
        1..4 => [0, a.len() / 2, a.len() - 1].iter().all(|&at| a[at] == b[at]),
        4..8 => a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk(),
        8..=16 => a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk(),
        _ => a == b,
    }
}

/// The top half of a hash above a change's number plus one, or zero.
#[derive(Clone, Copy)]
struct Cell(u64);

impl Cell {
    fn new(hash: u64, number: u32) -> Self {
        Self(hash >> 32 << 32 | u64::from(number + 1))
    }

    fn number(self) -> Option<u32> {
        (self.0 as u32).checked_sub(1)
    }

    fn may_be_within(self, hashes: &RangeInclusive<u64>) -> bool {
        (hashes.start() >> 32..=hashes.end() >> 32).contains(&(self.0 >> 32))
    }
}

/// The index of one range of hashes.
struct Shard {
    cells: Box<[AtomicU64]>,
    keys: AtomicUsize,
    /// What took its place when it was half full. Readers may still be in this one.
    larger: OnceLock<Box<Shard>>,
}

impl Shard {
    fn new(cells: usize) -> Self {
        let cells = (0..cells).map(|_| AtomicU64::new(0)).collect();
        Self { cells, keys: AtomicUsize::new(0), larger: OnceLock::new() }
    }

    fn newest(&self) -> &Self {
        let mut shard = self;
        while let Some(larger) = shard.larger.get() {
            shard = larger;
        }
        shard
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        (hash >> 32) as usize & (self.cells.len() - 1)
    }

    /// The first cell from the home of `hash` on that is empty or `is_wanted`, and its index.
    #[inline(always)]
    fn probe(&self, hash: u64, mut is_wanted: impl FnMut(u32) -> bool) -> (usize, Option<u32>) {
        let mut index = self.home(hash);
        loop {
            let cell = Cell(self.cells[index].load(Acquire));
            let Some(number) = cell.number() else { return (index, None) };
            if cell.0 >> 32 == hash >> 32 && is_wanted(number) {
                return (index, Some(number));
            }
            index = (index + 1) & (self.cells.len() - 1);
        }
    }

    fn taken(&self) -> impl Iterator<Item = Cell> + Clone {
        self.cells.iter().map(|place| Cell(place.load(Acquire))).filter(|cell| cell.0 != 0)
    }

    fn set(&self, index: usize, cell: Cell, is_new_key: bool) {
        self.cells[index].store(cell.0, Release);
        if is_new_key {
            self.count_key();
        }
    }

    fn count_key(&self) {
        let keys = self.keys.load(Relaxed) + 1;
        self.keys.store(keys, Relaxed);
        if 2 * keys > self.cells.len() {
            let larger = Self { keys: keys.into(), ..Self::new(2 * self.cells.len()) };
            for cell in self.taken() {
                let (empty, _) = larger.probe(cell.0, |_| false);
                larger.cells[empty].store(cell.0, Relaxed);
            }
            self.larger.get_or_init(|| larger.into());
        }
    }
}

/// One table's changes that are not in its trie.
pub(crate) struct Overlay {
    /// Made at the first change, so that an unused table costs little.
    shards: OnceLock<Box<[OnceLock<Shard>]>>,
    first_cells: usize,
    entries: Entries<Entry>,
    /// The end of the last whole batch.
    horizon: AtomicUsize,
    bytes: AtomicUsize,
}

fn shard_of(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARD_BITS)) as usize
}

impl Overlay {
    /// An overlay that need not grow before it has `keys`.
    pub(crate) fn new(keys: usize) -> Self {
        Self {
            shards: OnceLock::new(),
            first_cells: ((keys >> SHARD_BITS) * 9 / 4).next_power_of_two().max(CELLS_MIN),
            entries: Entries::default(),
            horizon: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
        }
    }

    /// Also the number of changes.
    pub(crate) fn horizon(&self) -> usize {
        self.horizon.load(Acquire)
    }

    /// About the memory that the changes take.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Only one thread at a time may call this.
    pub(crate) fn append(&self, batch: &Batch, hash_of: impl Fn(&[u8]) -> u64) {
        batch.changes().for_each(|change| self.push_version(hash_of(change.0), change));
        self.horizon.store(self.entries.len(), Release);
    }

    /// As [`append`](Self::append), for one change.
    pub(crate) fn append_change(&self, hash: u64, change: Change<'_>) {
        self.push_version(hash, change);
        self.horizon.store(self.entries.len(), Release);
    }

    fn push_version(&self, hash: u64, change: Change<'_>) {
        let shard = self.shard_to_write(hash);
        let (index, older) = self.find(shard, hash, change.0);
        let entry = Entry::new(hash, change, older);
        self.bytes.store(self.bytes() + entry.weight(), Relaxed);
        shard.set(index, Cell::new(hash, self.entries.push(entry)), older.is_none());
    }

    /// Makes a change in place of the key's last one, unless that is among the first `kept`.
    pub(crate) fn overwrite(&mut self, hash: u64, change: Change<'_>, kept: usize) {
        let shard = self.shard_to_write(hash);
        match self.find(shard, hash, change.0) {
            (_, Some(number)) if number as usize >= kept => {
                let old = self.entries.get_mut(number);
                *self.bytes.get_mut() -= old.weight();
                old.replace(change);
                *self.bytes.get_mut() += old.weight();
            }
            (index, older) => {
                let entry = Entry::new(hash, change, older);
                *self.bytes.get_mut() += entry.weight();
                let cell = Cell::new(hash, self.entries.push_alone(entry));
                self.shard_to_write(hash).set(index, cell, older.is_none());
                *self.horizon.get_mut() += 1;
                if let Some(shards) = self.shards.get_mut()
                    && let Some(shard) = shards[shard_of(hash)].get_mut()
                    && let Some(larger) = shard.larger.take()
                {
                    *shard = *larger;
                }
            }
        }
    }

    /// Edits the value of the key's last change, if it has one after the first `kept`, and returns the value's
    /// new length.
    pub(crate) fn splice(
        &mut self,
        hash: u64,
        key: &[u8],
        span: Range<usize>,
        new: &[u8],
        kept: usize,
    ) -> Option<usize> {
        let number = self.last_number(hash, key).filter(|&number| number as usize >= kept)?;
        let entry = self.entries.get_mut(number);
        entry.value()?.get(span.clone())?;
        let (start, end) = (key.len() + span.start, key.len() + span.end);
        let (old_len, new_end) = (entry.bytes.len(), start + new.len());
        let new_len = old_len + new.len() - span.len();
        if new_len != old_len {
            // Doubling would take memory that nothing counts.
            if new_len > entry.bytes.capacity() {
                entry.bytes.reserve_exact(new_len - old_len + SPARE_BYTES);
            }
            entry.bytes.extend_from_slice(&new[span.len().min(new.len())..]);
            entry.bytes.copy_within(end..old_len, new_end);
            entry.bytes.truncate(new_len);
            *self.bytes.get_mut() = *self.bytes.get_mut() + new_len - old_len;
        }
        entry.bytes[start..new_end].copy_from_slice(new);
        Some(entry.bytes.len() - key.len())
    }

    fn shards(&self) -> &[OnceLock<Shard>] {
        self.shards.get().map_or(&[], |shards| shards)
    }

    #[inline]
    fn shard(&self, hash: u64) -> Option<&Shard> {
        self.shards().get(shard_of(hash))?.get().map(Shard::newest)
    }

    #[inline]
    fn shard_to_write(&self, hash: u64) -> &Shard {
        let shards =
            self.shards.get_or_init(|| (0..1 << SHARD_BITS).map(|_| OnceLock::new()).collect());
        shards[shard_of(hash)].get_or_init(|| Shard::new(self.first_cells)).newest()
    }

    pub(crate) fn entry(&self, number: u32) -> &Entry {
        self.entries.get(number)
    }

    /// The number of the key's last change.
    #[inline]
    pub(crate) fn last_number(&self, hash: u64, key: &[u8]) -> Option<u32> {
        self.find(self.shard(hash)?, hash, key).1
    }

    /// The index of the key's cell, and its newest change if it has one.
    #[inline(always)]
    fn find(&self, shard: &Shard, hash: u64, key: &[u8]) -> (usize, Option<u32>) {
        shard.probe(hash, |number| self.entry(number).has_key(key))
    }

    #[inline]
    fn as_of(&self, mut number: u32, horizon: usize) -> Option<&Entry> {
        while number as usize >= horizon {
            number = self.entry(number).older.checked_sub(1)?;
        }
        Some(self.entry(number))
    }

    /// The key's last change.
    #[inline]
    pub(crate) fn last(&self, hash: u64, key: &[u8]) -> Option<&Entry> {
        let mut found = None;
        let is_wanted = |number| found.insert(self.entry(number)).has_key(key);
        self.shard(hash)?.probe(hash, is_wanted).1.and(found)
    }

    /// The key's last change before `horizon`.
    #[inline]
    pub(crate) fn get(&self, hash: u64, key: &[u8], horizon: usize) -> Option<&Entry> {
        self.as_of(self.last_number(hash, key)?, horizon)
    }

    #[inline]
    pub(crate) fn prefetch_cell(&self, hash: u64) {
        self.shard(hash).inspect(|shard| prefetch(&shard.cells[shard.home(hash)]));
    }

    /// The place of what seems to be the change to `hash`, which is not read yet.
    #[inline]
    pub(crate) fn prefetch_change(&self, hash: u64) -> Option<&OnceLock<Entry>> {
        let number = self.shard(hash)?.probe(hash, |_| true).1?;
        self.entries.place(number).inspect(|&place| prefetch(place))
    }

    /// The end of a range from `hash` on that holds one shard's keys at most.
    pub(crate) fn stride_end(&self, hash: u64) -> u64 {
        let busy =
            (shard_of(hash)..self.shards().len()).find(|&at| self.shards()[at].get().is_some());
        busy.map_or(u64::MAX, |at| (at as u64) << (u64::BITS - SHARD_BITS) | u64::MAX >> SHARD_BITS)
    }

    /// The last change before `horizon` of each key within `hashes`, in no certain order.
    pub(crate) fn range(
        &self,
        hashes: RangeInclusive<u64>,
        horizon: usize,
    ) -> impl Iterator<Item = &Entry> {
        let shards = self
            .shards()
            .get(shard_of(*hashes.start())..=shard_of(*hashes.end()))
            .unwrap_or_default();
        let cells = shards.iter().filter_map(OnceLock::get).flat_map(|it| it.newest().taken());
        cells.filter_map(move |cell| {
            let number = cell.number().filter(|_| cell.may_be_within(&hashes))?;
            self.as_of(number, horizon).filter(|entry| hashes.contains(&entry.hash))
        })
    }

    /// Each key's last change, sorted by hash and then by key.
    pub(crate) fn sorted(&self) -> Vec<(u64, &Entry)> {
        let mut sorted = Vec::with_capacity(self.horizon());
        for shard in self.shards().iter().filter_map(OnceLock::get) {
            let start = sorted.len();
            let numbers = shard.newest().taken().filter_map(Cell::number);
            numbers.clone().for_each(|number| self.entries.prefetch(number));
            sorted.extend(numbers.map(|number| self.entry(number)).map(|it| (it.hash, it)));
            sorted[start..]
                .sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| a.1.key().cmp(b.1.key())));
        }
        sorted
    }
}
