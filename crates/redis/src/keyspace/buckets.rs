//! A hash table whose buckets are values of a table, so that finding a member is one read and
//! changing it one write, however many there are.
//!
//! The buckets are the leaves of a binary trie over the hashes, whose nodes are numbered as in a
//! heap. As in linear hashing, the nodes below `split` have been split and are not stored, so a
//! search starts at the *frontier* from `split` to twice that, which moves a node at a time.
//!
//! A client that works in the order of a scan can crowd all members into a few hashes. So a bucket
//! that is too large splits ahead of the frontier, and leaves a mark in its place.
//!
//! Node n has the address 2n + 1. The records of long names and values have the even ones.

use std::ops::Range;

use hedgerow_machine::Table;
use serde::{Deserialize, Serialize};

use super::bucket::{self, Bucket, Entry, INLINE_BYTES_MAX, Part, Reference, SPLIT, entries};
use super::density::DensityBound;
use super::pair_list::PairList;
use super::unless_damaged;
use super::value::{Address, address};
use crate::random::Random;

/// A member's name and its value.
pub(crate) type Pair<'a> = (&'a [u8], &'a [u8]);

/// The frontier keeps the mean size of its nodes between these, unless most are empty.
const MEAN_BYTES: Range<usize> = 48..256;
const BUCKET_BYTES_MAX: usize = 1024;
const JOINED_BYTES_MAX: usize = BUCKET_BYTES_MAX / 2;
const FRONTIER_STEPS_MAX: usize = 16;

/// A cursor is a hash without this many low bits, so that clients can hold it in a double.
pub(super) const CURSOR_SHIFT: u32 = 16;
const DEPTH_MAX: u32 = u64::BITS - CURSOR_SHIFT;

/// A large collection's hash table, as its key's record describes it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Buckets {
    id: u64,
    split: u64,
    /// How many nodes of the frontier have any member.
    occupied: u64,
    len: usize,
    bytes: usize,
    record_bytes: usize,
    records_made: u64,
    /// How many nodes of the frontier have been deleted, once no key has the table.
    eroded: u64,
    /// Only sets and hashes have one. Version 1 did not, so a record keeps it apart.
    #[serde(skip)]
    pub(super) density: Option<DensityBound>,
}

fn node_at(depth: u32, hash: u64) -> u64 {
    1 << depth | hash.unbounded_shr(u64::BITS - depth)
}

fn density(node: u64, bucket: &[u8]) -> u64 {
    (entries(bucket).count() as u64) << node.ilog2()
}

/// The hash after the last of a node, or 0.
fn end_of(node: u64) -> u64 {
    (node + 1).unbounded_shl(u64::BITS - node.ilog2())
}

impl Buckets {
    /// It owns the addresses under `id`, but for 0.
    pub(super) fn new(id: u64, draws_evenly: bool) -> Self {
        Self { id, split: 1, density: draws_evenly.then(DensityBound::default), ..Self::default() }
    }

    /// A table of members whose names all differ. Each of its buckets is written once.
    pub(super) fn build(
        id: u64,
        parts: &mut Table,
        members: &PairList,
        draws_evenly: bool,
    ) -> Self {
        let bytes: usize =
            members.iter().map(|(name, value)| bucket::entry_bytes(name, value)).sum();
        let split = bytes.div_ceil(MEAN_BYTES.end) as u64;
        let mut table = Self { split, len: members.len(), bytes, ..Self::new(id, draws_evenly) };
        let mut hashed =
            Vec::from_iter(members.iter().map(|(name, _)| parts.hash(name)).zip(0_u32..));
        // The sort is quick where the members come from another table, in long runs.
        let frontier = table;
        let node_of = |&(hash, _): &(u64, u32)| frontier.frontier_node(hash);
        hashed.sort_by_key(node_of);
        for run in hashed.chunk_by(|a, b| node_of(a) == node_of(b)) {
            let mut bucket = Bucket::new();
            for &(hash, index) in run {
                let member = <[_; 2]>::from(members.get(index as usize));
                bucket::push(&mut bucket, hash, member.map(|it| table.place(parts, hash, it)));
            }
            table.store_bucket(parts, node_of(&run[0]), &bucket);
            table.occupied += 1;
        }
        while table.is_sparse() {
            table.move_frontier(parts);
        }
        table
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.record_bytes
    }

    fn address(&self, node: u64) -> Address {
        address(self.id, 2 * node as usize + 1)
    }

    fn record_address(&self, record: u64) -> Address {
        address(self.id, 2 * record as usize)
    }

    fn node<'a>(&self, parts: &'a Table, node: u64) -> &'a [u8] {
        unless_damaged(parts.get(&self.address(node))).unwrap_or_default()
    }

    fn store(&self, parts: &mut Table, node: u64, bytes: &[u8]) {
        let address = self.address(node);
        if bytes.is_empty() { parts.delete(&address) } else { parts.put(&address, bytes) }
    }

    fn read<'a>(&self, parts: &'a Table, part: Part<'a>) -> &'a [u8] {
        match part {
            Part::Inline(bytes) => bytes,
            Part::Long(Reference { record, .. }) => {
                unless_damaged(parts.get(&self.record_address(record))).unwrap_or_default()
            }
        }
    }

    fn frontier_node(&self, hash: u64) -> u64 {
        let node = node_at(self.split.ilog2(), hash);
        if node < self.split { node_at(node.ilog2() + 1, hash) } else { node }
    }

    /// Where a search for `name` starts.
    pub(super) fn address_for(&self, parts: &Table, name: &[u8]) -> Address {
        self.address(self.frontier_node(parts.hash(name)))
    }

    fn leaf<'a>(&self, parts: &'a Table, hash: u64) -> (u64, &'a [u8]) {
        let mut node = self.frontier_node(hash);
        loop {
            match self.node(parts, node) {
                SPLIT => node = node_at(node.ilog2() + 1, hash),
                bucket => return (node, bucket),
            }
        }
    }

    fn find<'a>(
        &self,
        parts: &Table,
        bucket: &'a [u8],
        hash: u64,
        name: &[u8],
    ) -> Option<Entry<'a>> {
        entries(bucket).filter(|entry| entry.may_have(hash)).find(|entry| match entry.name() {
            Part::Long(reference) if reference.hash != hash => false,
            part => self.read(parts, part) == name,
        })
    }

    pub(super) fn get<'a>(&self, parts: &'a Table, name: &[u8]) -> Option<&'a [u8]> {
        let hash = parts.hash(name);
        let entry = self.find(parts, self.leaf(parts, hash).1, hash, name)?;
        Some(self.read(parts, entry.value()))
    }

    /// The buckets from `hash` on, each with the hash after its last, or 0.
    fn leaves(self, parts: &Table, hash: u64) -> impl Iterator<Item = (&[u8], u64)> {
        let mut next = Some(hash);
        std::iter::from_fn(move || {
            let (node, bucket) = self.leaf(parts, next?);
            let end = end_of(node);
            next = (end > 0).then_some(end);
            Some((bucket, end))
        })
    }

    fn entries(self, parts: &Table) -> impl Iterator<Item = Entry<'_>> {
        self.leaves(parts, 0).flat_map(|(bucket, _)| entries(bucket))
    }

    /// Whether none of its parts is missing. A bucket that is missing reads as an empty one.
    pub(super) fn is_whole(self, parts: &Table) -> bool {
        // What is too long for its bucket is never empty.
        let is_there = |part| matches!(part, Part::Inline(_)) || !self.read(parts, part).is_empty();
        self.entries(parts).filter(|it| is_there(it.name()) && is_there(it.value())).count()
            == self.len
    }

    pub(super) fn names(self, parts: &Table) -> impl Iterator<Item = &[u8]> {
        self.entries(parts).map(move |entry| self.read(parts, entry.name()))
    }

    pub(super) fn members(self, parts: &Table) -> impl Iterator<Item = Pair<'_>> {
        self.entries(parts)
            .map(move |it| (self.read(parts, it.name()), self.read(parts, it.value())))
    }

    /// About `count` names in the order of their hashes, and the next cursor, or 0 at the end.
    pub(super) fn scan(self, parts: &Table, cursor: u64, count: usize) -> (Vec<&[u8]>, u64) {
        let (mut names, mut next) = (Vec::new(), 0);
        let first = cursor.checked_mul(1 << CURSOR_SHIFT).into_iter();
        for (bucket, end) in first.flat_map(|hash| self.leaves(parts, hash)).take(count) {
            names.extend(entries(bucket).map(|entry| self.read(parts, entry.name())));
            next = end >> CURSOR_SHIFT;
            if names.len() >= count {
                break;
            }
        }
        (names, next)
    }

    /// About how many buckets a [draw](Self::draw) reads.
    pub(super) fn draw_reads(self) -> usize {
        let tries = self
            .density
            .and_then(DensityBound::get)
            .map_or(1, |bound| bound as usize / self.len.max(1));
        tries.min(self.len).max(1)
    }

    /// Each member is as likely as any other. It draws a place among as many as the table would have if all its
    /// buckets were like the densest, until one is taken. Where that takes long, it counts through the members.
    pub(super) fn draw<'a>(self, parts: &'a Table, random: &mut Random) -> Option<&'a [u8]> {
        let Some(bound) = self.density.and_then(DensityBound::get) else {
            return self.draw_as_in_version_1(parts, random);
        };
        let tries = if self.draw_reads() < self.len { self.len } else { 0 };
        let found = (0..tries).find_map(|_| {
            let (node, bucket) = self.leaf(parts, random.next());
            entries(bucket).nth(random.below(bound as usize) >> node.ilog2())
        });
        Some(
            self.read(
                parts,
                found.or_else(|| self.entries(parts).nth(random.below(self.len)))?.name(),
            ),
        )
    }

    /// It draws among more places than a bucket is likely to have members, until one is taken. So
    /// only those of a crowded bucket are less likely than the others.
    fn draw_as_in_version_1<'a>(self, parts: &'a Table, random: &mut Random) -> Option<&'a [u8]> {
        const TRIES_MAX: usize = 256;
        let depth = self.split.ilog2() + 1;
        let places = 1 + (3 * self.len).div_ceil(2 << depth);
        let found = (0..TRIES_MAX).find_map(|_| {
            let mut node = self.frontier_node(random.next());
            let (places, mut bucket) = (places << (depth - node.ilog2()), self.node(parts, node));
            let is_crowded = bucket == SPLIT;
            while bucket == SPLIT {
                node = 2 * node + (random.next() & 1);
                node ^= u64::from(self.node(parts, node).is_empty());
                bucket = self.node(parts, node);
            }
            let len = entries(bucket).count();
            entries(bucket).nth(random.below(if is_crowded { len } else { len.max(places) }))
        });
        Some(self.read(parts, found.or_else(|| self.entries(parts).next())?.name()))
    }

    /// Gives a member a value, or removes it. Returns whether it was there, and its bucket's size.
    pub(super) fn set(
        &mut self,
        parts: &mut Table,
        name: &[u8],
        value: Option<&[u8]>,
    ) -> (bool, usize) {
        let hash = parts.hash(name);
        let (node, before) = self.leaf(parts, hash);
        let old = self.find(parts, before, hash, name);
        if old.is_none() && value.is_none() {
            return (false, 0);
        }
        let (gap, mut bucket) =
            (old.map_or(0..0, |it| it.start..it.start + it.bytes.len()), Bucket::new());
        bucket.extend_from_slice(&before[..gap.start]);
        bucket.extend_from_slice(&before[gap.end..]);
        let (len_before, records) = (before.len(), old.map(Entry::references).unwrap_or_default());
        records.into_iter().flatten().for_each(|record| self.delete_record(parts, record));
        if let Some(value) = value {
            bucket::push(&mut bucket, hash, [name, value].map(|it| self.place(parts, hash, it)));
        }
        self.len = (self.len + usize::from(value.is_some())) - usize::from(!gap.is_empty());
        self.bytes = (self.bytes + bucket.len()).saturating_sub(len_before);
        self.store_bucket(parts, node, &bucket);
        if node < 2 * self.split {
            self.count_occupied([len_before > 0], [!bucket.is_empty()]);
        } else if bucket.len() < len_before {
            let mut parent = node / 2;
            while parent >= self.split && self.join(parts, parent).0 {
                parent /= 2;
            }
        }
        self.move_frontier(parts);
        if value.is_none() {
            self.lower_density_bound(parts);
        }
        (!gap.is_empty(), bucket.len())
    }

    fn lower_density_bound(&mut self, parts: &Table) {
        if let Some(hash) = self.density.and_then(|it| it.due_hash(self.len)) {
            let (node, bucket) = self.leaf(parts, hash);
            self.density
                .iter_mut()
                .for_each(|it| it.on_visited(density(node, bucket), end_of(node)));
        }
    }

    fn place<'a>(&mut self, parts: &mut Table, hash: u64, bytes: &'a [u8]) -> Part<'a> {
        if bytes.len() <= INLINE_BYTES_MAX {
            return Part::Inline(bytes);
        }
        self.records_made += 1;
        self.record_bytes += bytes.len();
        parts.put(&self.record_address(self.records_made), bytes);
        Part::Long(Reference { hash, record: self.records_made, len: bytes.len() as u64 })
    }

    fn delete_record(&mut self, parts: &mut Table, Reference { record, len, .. }: Reference) {
        self.record_bytes = self.record_bytes.saturating_sub(len as usize);
        parts.delete(&self.record_address(record));
    }

    fn store_bucket(&mut self, parts: &mut Table, node: u64, bucket: &[u8]) {
        if bucket.len() <= BUCKET_BYTES_MAX || node.ilog2() >= DEPTH_MAX {
            self.density.iter_mut().for_each(|it| it.on_written(density(node, bucket)));
            return self.store(parts, node, bucket);
        }
        self.store_halves(parts, node, bucket);
        self.store(parts, node, SPLIT);
    }

    fn store_halves(&mut self, parts: &mut Table, node: u64, bucket: &[u8]) {
        let mut halves = [Bucket::new(), Bucket::new()];
        for entry in entries(bucket) {
            let hash = match entry.name() {
                Part::Inline(name) => parts.hash(name),
                Part::Long(reference) => reference.hash,
            };
            halves[node_at(node.ilog2() + 1, hash) as usize % 2].extend_from_slice(entry.bytes);
        }
        for (child, half) in (2 * node..).zip(&halves).filter(|(_, half)| !half.is_empty()) {
            self.store_bucket(parts, child, half);
        }
    }

    /// Makes a node the bucket of its children's members, if they are few. Returns whether it
    /// did, and which of them had any.
    fn join(&self, parts: &mut Table, node: u64) -> (bool, [bool; 2]) {
        let children = [2 * node, 2 * node + 1].map(|child| self.node(parts, child));
        let (joined, are_occupied) = (children.concat(), children.map(|it| !it.is_empty()));
        let fits = !children.contains(&SPLIT) && joined.len() <= JOINED_BYTES_MAX;
        if fits {
            (2 * node..)
                .zip(are_occupied)
                .filter(|it| it.1)
                .for_each(|it| self.store(parts, it.0, &[]));
            self.store(parts, node, &joined);
        }
        (fits, are_occupied)
    }

    fn count_occupied<const OLD: usize, const NEW: usize>(
        &mut self,
        old: [bool; OLD],
        new: [bool; NEW],
    ) {
        let count = |nodes: &[bool]| nodes.iter().filter(|&&it| it).count() as u64;
        self.occupied = (self.occupied + count(&new)).saturating_sub(count(&old));
    }

    /// Whether the frontier must move back, since its nodes are too small or most are empty.
    fn is_sparse(&self) -> bool {
        self.split > 1
            && (self.bytes < MEAN_BYTES.start * self.split as usize
                || 8 * self.occupied < self.split)
    }

    fn move_frontier(&mut self, parts: &mut Table) {
        for _ in 0..FRONTIER_STEPS_MAX {
            let (node, size) = (self.split, self.split as usize);
            if self.bytes > MEAN_BYTES.end * size && 2 * self.occupied > node {
                let bucket = Bucket::from_slice(self.node(parts, node));
                self.store_halves(parts, node, &bucket);
                self.store(parts, node, &[]);
                let children = [0, 1].map(|at| !self.node(parts, 2 * node + at).is_empty());
                self.count_occupied([!bucket.is_empty()], children);
                self.split += 1;
            } else if self.is_sparse() {
                self.split -= 1;
                let (has_joined, children) = self.join(parts, self.split);
                if !has_joined {
                    self.store(parts, self.split, SPLIT);
                }
                self.count_occupied(children, [children.contains(&true)]);
            } else {
                break;
            }
        }
    }

    /// Deletes a node of a table that nobody will read again. Returns about how many reads and
    /// writes that took, and what is left of the table.
    pub(super) fn erode(mut self, parts: &mut Table) -> (usize, Option<Self>) {
        let top = self.split + self.eroded;
        let mut node = top;
        while self.node(parts, node) == SPLIT
            && let Some(child) =
                (2 * node..=2 * node + 1).find(|&it| !self.node(parts, it).is_empty())
        {
            node = child;
        }
        let doomed = Vec::from_iter(entries(self.node(parts, node)).map(Entry::references));
        doomed.iter().flatten().flatten().for_each(|&record| self.delete_record(parts, record));
        self.store(parts, node, &[]);
        self.eroded += u64::from(node == top);
        let work = doomed.len().max(1) + (node.ilog2() - top.ilog2()) as usize;
        (work, (self.eroded < self.split).then_some(self))
    }
}
