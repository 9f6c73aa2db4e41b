//! Merges sorted changes into a trie, by copying the paths that they touch.

use std::cmp::Ordering;

use hedgerow_disk::DiskError;

use super::edit::Replaced;
use super::format::{
    Kind, Pointer, Root, SLOT_BYTES, Slot, hash_in, record_in, slot, split_record,
};
use super::staging::Staging;
use super::{Image, Span};
use crate::overlay::Entry;
use crate::prefetch::prefetch;

type Changes<'a> = &'a [(u64, &'a Entry)];

/// The blocks of this many changes are fetched together, and stay in the processor's cache until they are used.
const PREFETCHED_CHANGES_MAX: usize = 256;

/// Keys stay unwritten until it is known whether they merge with their siblings.
enum Subtree {
    Stored(Option<Pointer>),
    Loose(Vec<Slot>),
}

impl Subtree {
    /// `None` for a node, which has more than a bucket can hold.
    fn bucket_len(&self) -> Option<usize> {
        match self {
            Self::Stored(None) => Some(0),
            Self::Stored(Some(block)) => {
                (!block.is_node).then_some(block.len as usize / SLOT_BYTES)
            }
            Self::Loose(slots) => Some(slots.len()),
        }
    }
}

/// One table's merge that is under way.
pub(super) struct Merge<'a, 'b> {
    pub(super) image: &'a Image,
    pub(super) staging: &'a mut Staging<'b>,
    /// The blocks of the old image that the new one does without.
    pub(super) replaced: &'a mut Replaced,
    /// Its counts are too high once a whole subtree has been removed, which is not read here.
    pub(super) root: Root,
    /// The hashes whose stored keys go, before the changes are made. They are in order, and do not overlap.
    pub(super) removed: &'a [Span],
}

impl Merge<'_, '_> {
    /// Returns the new root, with everything below it staged.
    pub(super) fn run(mut self, changes: Changes<'_>) -> Result<Root, DiskError> {
        if !(changes.is_empty() && self.removed.is_empty()) {
            let merged = self.merge(self.root.block, Span::ALL, changes, false)?;
            self.root.block = self.store(merged, 0)?;
        }
        Ok(self.root)
    }

    fn add(&mut self, parts: &[&[u8]], kind: Kind) -> Result<Pointer, DiskError> {
        let block = self.staging.add(parts, kind)?;
        self.root.bytes += u64::from(block.len);
        Ok(block)
    }

    fn replace(&mut self, block: Option<Pointer>) {
        self.root.bytes -= block.map_or(0, |block| block.len.into());
        self.replaced.blocks.extend(block);
    }

    fn merge(
        &mut self,
        mut old: Option<Pointer>,
        span: Span,
        changes: Changes<'_>,
        mut is_prefetched: bool,
    ) -> Result<Subtree, DiskError> {
        if !is_prefetched && changes.len() <= PREFETCHED_CHANGES_MAX {
            old.inspect(|&top| self.prefetch(top, span.bits, changes));
            is_prefetched = true;
        }
        let removed = span.overlapping(self.removed);
        if removed.first().is_some_and(|removed| removed.covers(span)) {
            self.replaced.cleared.extend(old.take());
        }
        self.replace(old);
        let Some(node) = old.filter(|block| block.is_node) else {
            let old = self.image.slots(old)?;
            return match removed {
                [] => self.merge_bucket(old, changes),
                removed => {
                    let kept = self.remove_from(old, removed);
                    self.merge_bucket(&kept, changes)
                }
            }
            .map(Subtree::Loose);
        };
        let (image, shape, used_bits) = (self.image, self.image.shape(), span.bits);
        let old_children = image.children(node)?;
        let digit = |change: &(u64, &Entry)| shape.digit(change.0, used_bits);
        let mut groups = changes.chunk_by(|a, b| digit(a) == digit(b)).peekable();
        let mut children = Vec::with_capacity(old_children.len());
        for (at, child) in old_children.iter().map(Pointer::decode).enumerate() {
            let part = span.part(shape.digit_bits, at);
            children.push(match groups.next_if(|changes| digit(&changes[0]) == at) {
                None if part.overlapping(removed).is_empty() => Subtree::Stored(child),
                changes => self.merge(child, part, changes.unwrap_or_default(), is_prefetched)?,
            });
        }

        // Only buckets are ever hoisted. A lone node must stay, as its depth chooses its digit.
        let total: Option<usize> = children.iter().map(Subtree::bucket_len).sum();
        // A damaged bucket stays where it is, so that changes to its neighbours can still be saved.
        let is_damaged =
            |child: &Subtree| matches!(child, Subtree::Stored(it) if image.slots(*it).is_err());
        if total.is_none_or(|total| total > shape.sluggishness) || children.iter().any(is_damaged) {
            return self.store_node(children, used_bits).map(Subtree::Stored);
        }
        let mut slots = Vec::new();
        for child in children {
            match child {
                Subtree::Loose(loose) => slots.extend(loose),
                Subtree::Stored(bucket) => {
                    slots.extend(image.slots(bucket)?);
                    self.replace(bucket);
                }
            }
        }
        Ok(Subtree::Loose(slots))
    }

    /// Fetches all that `changes` lead through below `top`, and the records that they replace. It goes one level at a
    /// time, so that the cache misses of a level overlap. Nothing is checked yet, so a damaged node may lead anywhere.
    fn prefetch(&self, top: Pointer, mut used_bits: u32, changes: Changes<'_>) {
        let (image, shape) = (self.image, self.image.shape());
        changes.iter().for_each(|&(_, change)| prefetch(change));
        let (mut level, mut below) = (vec![(top, changes)], Vec::with_capacity(changes.len()));
        while !level.is_empty() && used_bits < u64::BITS {
            let digit = |change: &(u64, &Entry)| shape.digit(change.0, used_bits);
            for (block, changes) in level.drain(..) {
                let bytes = image.peek(block);
                if block.is_node {
                    for changes in changes.chunk_by(|a, b| digit(a) == digit(b)) {
                        let child =
                            bytes.as_chunks().0.get(digit(&changes[0])).and_then(Pointer::decode);
                        child.inspect(|&child| _ = image.prefetch(child));
                        below.extend(child.map(|child| (child, changes)));
                    }
                } else {
                    let slots = bytes.as_chunks().0;
                    for &(hash, _) in changes {
                        let old = slots
                            .iter()
                            .take(shape.sluggishness)
                            .find(|slot| hash_in(slot) == hash);
                        old.inspect(|old| _ = image.prefetch(Pointer { len: 1, ..record_in(old) }));
                    }
                }
            }
            std::mem::swap(&mut level, &mut below);
            used_bits += shape.digit_bits;
        }
    }

    /// Returns the slots that are not within `removed`.
    fn remove_from(&mut self, slots: &[Slot], removed: &[Span]) -> Vec<Slot> {
        let is_kept = |slot: &Slot| Span::of_one(hash_in(slot)).overlapping(removed).is_empty();
        let (kept, gone): (Vec<Slot>, Vec<Slot>) = slots.iter().copied().partition(is_kept);
        self.root.keys -= gone.len() as u64;
        gone.iter().for_each(|slot| self.replace(Some(record_in(slot))));
        kept
    }

    fn merge_bucket(
        &mut self,
        mut old: &[Slot],
        changes: Changes<'_>,
    ) -> Result<Vec<Slot>, DiskError> {
        self.root.keys -= old.len() as u64;
        let mut merged = Vec::with_capacity(old.len() + changes.len());
        for &(hash, change) in changes {
            while let [first, rest @ ..] = old {
                match self.compare(first, hash, change.key())? {
                    Ordering::Less => merged.push(*first),
                    Ordering::Equal => self.replace(Some(record_in(first))),
                    Ordering::Greater => break,
                }
                old = rest;
            }
            if let Some(value) = change.value() {
                let key_len = (change.key().len() as u32).to_le_bytes();
                merged.push(slot(hash, self.add(&[&key_len, change.key(), value], Kind::Data)?));
            }
        }
        merged.extend(old);
        self.root.keys += merged.len() as u64;
        Ok(merged)
    }

    fn compare(&self, slot: &Slot, hash: u64, key: &[u8]) -> Result<Ordering, DiskError> {
        if hash_in(slot) != hash {
            return Ok(hash_in(slot).cmp(&hash));
        }
        // An equal key proves itself, which spares reading the value that is being replaced.
        let unchecked = split_record(self.image.unchecked(record_in(slot))?);
        if unchecked.is_some_and(|(found, _)| found == key) {
            return Ok(Ordering::Equal);
        }
        Ok(self.image.record(slot)?.0.cmp(key))
    }

    /// Writes loose keys as a bucket, or splits them if they are too many and the hash has digits
    /// left to tell them apart.
    fn store(&mut self, subtree: Subtree, used_bits: u32) -> Result<Option<Pointer>, DiskError> {
        let (shape, slots) = match subtree {
            Subtree::Stored(block) => return Ok(block),
            Subtree::Loose(slots) if slots.is_empty() => return Ok(None),
            Subtree::Loose(slots) => (self.image.shape(), slots),
        };
        if slots.len() <= shape.sluggishness || used_bits >= u64::BITS {
            return self.add(&[slots.as_flattened()], Kind::Bucket).map(Some);
        }
        let mut children: Vec<_> = (0..shape.branching()).map(|_| Subtree::Stored(None)).collect();
        let digit = |slot: &Slot| shape.digit(hash_in(slot), used_bits);
        for slots in slots.chunk_by(|a, b| digit(a) == digit(b)) {
            children[digit(&slots[0])] = Subtree::Loose(slots.to_vec());
        }
        self.store_node(children, used_bits)
    }

    fn store_node(
        &mut self,
        children: Vec<Subtree>,
        used_bits: u32,
    ) -> Result<Option<Pointer>, DiskError> {
        let below = used_bits + self.image.shape().digit_bits;
        let mut node = Vec::with_capacity(children.len());
        for child in children {
            node.push(Pointer::encode(self.store(child, below)?));
        }
        self.add(&[node.as_flattened()], Kind::Node).map(Some)
    }
}
