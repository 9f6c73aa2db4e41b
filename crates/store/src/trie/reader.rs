//! Finding keys in one table of an image.

use std::sync::Arc;

use hedgerow_disk::{DiskError, read_faults};

use super::format::{Pointer, Root, SLOT_BYTES, Slot, hash_in};
use super::image::Record;
use super::shortcuts::{Place, Shortcuts};
use super::{Image, Span};

/// One table of an image, for reading.
pub(crate) struct Trie {
    pub(crate) image: Arc<Image>,
    pub(super) name: String,
    pub(super) root: Root,
    shortcuts: Shortcuts,
    /// The hashes whose keys count as absent. Their blocks are never read.
    hidden: Vec<Span>,
}

impl Trie {
    pub(crate) fn new(image: Arc<Image>, table: &str) -> Self {
        let root = image.catalogue.tables.get(table).copied().unwrap_or_default();
        Self {
            shortcuts: Shortcuts::new(image.shape(), root.keys),
            image,
            name: table.into(),
            root,
            hidden: Vec::new(),
        }
    }

    /// The same table without the keys of `spans`.
    pub(crate) fn hiding(&self, spans: &[Span]) -> Self {
        Self { hidden: [&self.hidden, spans].concat(), ..Self::new(self.image.clone(), &self.name) }
    }

    #[inline]
    pub(super) fn hides(&self, span: Span) -> bool {
        self.hidden.iter().any(|hidden| hidden.covers(span))
    }

    pub(crate) fn keys(&self) -> u64 {
        self.root.keys
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.root.bytes
    }

    /// About how much of the index is written anew when this many keys change.
    pub(crate) fn rewritten_bytes(&self, changes: usize) -> usize {
        let bucket_keys = self.image.shape().sluggishness.div_ceil(2);
        (changes * bucket_keys).min(self.root.keys as usize) * SLOT_BYTES
    }

    /// Goes down from `place` to a bucket, or until `bits_max` of the hash are used.
    pub(super) fn follow(
        &self,
        hash: u64,
        place: Place,
        bits_max: u32,
    ) -> Result<Place, DiskError> {
        let ((mut block, mut used_bits), shape) = (place, self.image.shape());
        while let Some(node) = block.filter(|block| block.is_node && used_bits < bits_max) {
            block = Pointer::decode(&self.image.children(node)?[shape.digit(hash, used_bits)]);
            used_bits += shape.digit_bits;
        }
        Ok((block, used_bits))
    }

    /// Finds the shortcut of `hash`, and those of its siblings while their parent is at hand.
    #[cold]
    fn learn_shortcuts(&self, hash: u64) -> Result<Place, DiskError> {
        let (shortcuts, shape, faults) = (&self.shortcuts, self.image.shape(), read_faults());
        let parent = self.follow(hash, (self.root.block, 0), shortcuts.bits - shape.digit_bits)?;
        let node = parent.0.filter(|block| block.is_node);
        let children = node.map(|node| self.image.copy_children(node)).transpose()?;
        self.image.check_read_faults(faults)?;
        let first = shortcuts.index(hash) / shape.branching() * shape.branching();
        let place =
            |at: usize| children.as_ref().map_or(parent, |children| (children[at], shortcuts.bits));
        (0..shape.branching()).for_each(|at| shortcuts.set(first + at, place(at)));
        Ok(place(shortcuts.index(hash) - first))
    }

    /// Finds all shortcuts at once if that many keys have `changed`, since readers then need most of them soon.
    pub(crate) fn prepare_shortcuts(&self, changed: usize) {
        let parent_bits = self.shortcuts.bits - self.image.shape().digit_bits;
        if changed >> parent_bits > 0 {
            self.learn_shortcuts_below((self.root.block, 0), 0);
        }
    }

    /// `prefix` is the bits of a hash that lead to `place`. Damage is left for the reads to report.
    fn learn_shortcuts_below(&self, place: Place, prefix: usize) {
        let ((block, used_bits), digit_bits) = (place, self.image.shape().digit_bits);
        let spare_bits = self.shortcuts.bits - used_bits;
        let Some(node) = block.filter(|block| block.is_node && spare_bits > 0) else {
            return (prefix << spare_bits..(prefix + 1) << spare_bits)
                .for_each(|at| self.shortcuts.set(at, place));
        };
        let children = self.image.copy_children(node).unwrap_or_default();
        if spare_bits > digit_bits {
            children.iter().flatten().for_each(|&child| _ = self.image.prefetch(child));
        }
        for (digit, child) in children.into_iter().enumerate() {
            self.learn_shortcuts_below(
                (child, used_bits + digit_bits),
                prefix << digit_bits | digit,
            );
        }
    }

    /// The bucket where `hash` belongs.
    #[inline]
    fn descend(&self, hash: u64) -> Result<Place, DiskError> {
        let start = self.shortcuts.get(hash).map_or_else(|| self.learn_shortcuts(hash), Ok)?;
        self.follow(hash, start, u64::BITS)
    }

    pub(crate) fn get(&self, hash: u64, key: &[u8]) -> Result<Option<&[u8]>, DiskError> {
        if self.hides(Span::of_one(hash)) {
            return Ok(None);
        }
        self.find(hash, key).inspect_err(|_| self.locate_damage(hash..=hash))
    }

    #[inline]
    fn find(&self, hash: u64, key: &[u8]) -> Result<Option<&[u8]>, DiskError> {
        let slots = self.image.slots(self.descend(hash)?.0)?;
        for slot in slots.iter().filter(|slot| hash_in(slot) == hash) {
            let (found, value) = self.image.record(slot)?;
            if found == key {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    pub(crate) fn prefetch_shortcut(&self, hash: u64) {
        self.shortcuts.prefetch(hash);
    }

    /// Damage is left for the reads to report.
    pub(crate) fn prefetch_records(&self, hashes: &[u64]) {
        let bucket = |&hash: &u64| Some((hash, self.image.prefetch(self.descend(hash).ok()?.0?)));
        let mut buckets = Vec::with_capacity(hashes.len());
        let shown = hashes.iter().filter(|&&hash| !self.hides(Span::of_one(hash)));
        buckets.extend(shown.filter_map(bucket));
        for (hash, bucket) in buckets {
            let slot = bucket.as_chunks().0.iter().find(|slot| hash_in(slot) == hash);
            let record = slot.and_then(|slot| slot.last_chunk().and_then(Pointer::decode));
            record.inspect(|&record| _ = self.image.prefetch(record));
        }
    }

    /// The keys from hash `first` on, up to `last` or the end of their bucket, which it returns.
    pub(crate) fn stretch(&self, first: u64, mut last: u64) -> Result<(&[Slot], u64), DiskError> {
        for hidden in self.hidden.iter().filter(|hidden| first <= hidden.last()) {
            if hidden.first <= first {
                return Ok((&[], last.min(hidden.last())));
            }
            last = last.min(hidden.first - 1);
        }
        let (bucket, used_bits) = self.descend(first)?;
        let last = last.min(first | u64::MAX.unbounded_shr(used_bits));
        let slots = self.image.slots(bucket)?;
        let start = slots.partition_point(|slot| hash_in(slot) < first);
        Ok((&slots[start..slots.partition_point(|slot| hash_in(slot) <= last)], last))
    }

    /// The last hash of the subtree around `hash` that both tries share, if there is one.
    fn end_of_shared(&self, other: &Self, hash: u64) -> Result<Option<u64>, DiskError> {
        let (mut ours, mut theirs) = ((self.root.block, 0), (other.root.block, 0));
        while ours != theirs {
            if ![ours, theirs].iter().all(|place| place.0.is_some_and(|block| block.is_node)) {
                return Ok(None);
            }
            ours = self.follow(hash, ours, ours.1 + 1)?;
            theirs = other.follow(hash, theirs, theirs.1 + 1)?;
        }
        Ok(Some(hash | u64::MAX.unbounded_shr(ours.1)))
    }

    /// Shows `visit` what turns `base`, an earlier trie of the same file, into this one, from
    /// hash `first` to the end of a bucket or of what they share, which it returns.
    pub(crate) fn compare(
        &self,
        base: Option<&Self>,
        first: u64,
        mut visit: impl FnMut(&[u8], Option<&[u8]>),
    ) -> Result<u64, DiskError> {
        if let Some(last) = base.map_or(Ok(None), |base| self.end_of_shared(base, first))? {
            return Ok(last);
        }
        let last = self.stretch(first, u64::MAX)?.1;
        let (old, last) = base.map_or(Ok((&[][..], last)), |base| base.stretch(first, last))?;
        let new = self.stretch(first, last)?.0;
        let added = new.iter().filter(|slot| !old.contains(slot));
        let added: Vec<_> = self.image.records(added).collect::<Result<_, _>>()?;
        for record in
            base.unwrap_or(self).image.records(old.iter().filter(|slot| !new.contains(slot)))
        {
            let Record { hash, key, .. } = record?;
            if !added.iter().any(|new| (new.hash, new.key) == (hash, key)) {
                visit(key, None);
            }
        }
        added.into_iter().for_each(|new| visit(new.key, Some(new.value)));
        Ok(last)
    }
}
