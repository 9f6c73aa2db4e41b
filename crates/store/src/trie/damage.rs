//! Noticing damaged blocks, and remembering which keys they hold.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Mutex;

use hedgerow_disk::read_faults;

use super::format::{Pointer, hash_in, record_in};
use super::image::Record;
use super::{Span, Trie};
use crate::threads::lock;

/// Further ones are found again once these are repaired.
const KNOWN_DAMAGE_MAX: usize = 4096;

thread_local! {
    /// How often this thread has read a damaged block.
    static DAMAGED_READS: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn count_damaged_read() {
    DAMAGED_READS.set(DAMAGED_READS.get() + 1);
}

/// Tells whether some work has met damage in any store, whatever it has made of the error. It must stay on the
/// thread that does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DamageWatch {
    damaged_reads: u64,
    /// A page can turn into zeros under any thread, after its blocks have passed their checksums.
    read_faults: u64,
}

impl DamageWatch {
    /// Watches what this thread reads from now on.
    pub fn begin() -> Self {
        Self { damaged_reads: DAMAGED_READS.get(), read_faults: read_faults() }
    }

    /// Whether anything that it has read since may be wrong.
    pub fn has_met_damage(self) -> bool {
        self != Self::begin()
    }

    /// Hides from all watches the damaged blocks that `work` reads. Nothing may depend on what it has read.
    pub fn ignoring(work: impl FnOnce()) {
        let earlier = DAMAGED_READS.get();
        work();
        DAMAGED_READS.set(earlier);
    }
}

/// A block of a table that fails its checksum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    /// The table's name.
    pub table: String,
    /// The hashes of the keys that cannot be read.
    pub span: Span,
    /// Whether the block is one key and value, and no part of the index.
    pub is_record: bool,
    pub(super) block: Pointer,
}

impl Damage {
    /// Where the block is in its file.
    pub fn offset(&self) -> u64 {
        self.block.offset
    }
}

/// The damage that anyone has met in one file, by its offset.
#[derive(Default)]
pub(crate) struct KnownDamage(Mutex<BTreeMap<u64, Damage>>);

impl KnownDamage {
    fn add(&self, damage: &Damage) {
        let mut known = lock(&self.0);
        if known.len() < KNOWN_DAMAGE_MAX {
            known.insert(damage.offset(), damage.clone());
        }
    }

    pub(crate) fn all(&self) -> Vec<Damage> {
        lock(&self.0).values().cloned().collect()
    }

    pub(crate) fn forget(&self, damage: &Damage) {
        lock(&self.0).remove(&damage.offset());
    }
}

impl Trie {
    /// Shows `visit` the records within `hashes` in order, and any damage in the place of those that it hides.
    pub(crate) fn inspect<'a>(
        &'a self,
        hashes: &RangeInclusive<u64>,
        visit: &mut impl FnMut(Result<Record<'a>, Damage>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.inspect_below(self.root.block, Span::ALL, hashes, visit)
    }

    fn inspect_below<'a>(
        &'a self,
        top: Option<Pointer>,
        span: Span,
        hashes: &RangeInclusive<u64>,
        visit: &mut impl FnMut(Result<Record<'a>, Damage>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let is_wanted =
            span.first <= *hashes.end() && *hashes.start() <= span.last() && !self.hides(span);
        let Some(block) = top.filter(|_| is_wanted) else { return ControlFlow::Continue(()) };
        let image = &self.image;
        if block.is_node {
            let Ok(children) = image.children(block) else {
                return visit(Err(self.note(block, span, false)));
            };
            children.iter().enumerate().try_for_each(|(digit, child)| {
                let part = span.part(image.shape().digit_bits, digit);
                self.inspect_below(Pointer::decode(child), part, hashes, visit)
            })
        } else {
            let Ok(slots) = image.slots(top) else {
                return visit(Err(self.note(block, span, false)));
            };
            let is_wanted = |hash| hashes.contains(&hash) && !self.hides(Span::of_one(hash));
            let slots = slots.iter().filter(|slot| is_wanted(hash_in(slot)));
            slots.clone().zip(image.records(slots)).try_for_each(|(slot, record)| {
                let note = |_| self.note(record_in(slot), Span::of_one(hash_in(slot)), true);
                visit(record.map_err(note))
            })
        }
    }

    fn note(&self, block: Pointer, span: Span, is_record: bool) -> Damage {
        let damage = Damage { table: self.name.clone(), span, is_record, block };
        self.image.known_damage().add(&damage);
        damage
    }

    /// Makes known what has failed a read within `hashes`.
    #[cold]
    pub(crate) fn locate_damage(&self, hashes: RangeInclusive<u64>) {
        let _ = self.inspect(&hashes, &mut |found| match found {
            Ok(_) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        });
    }

    /// Whether this trie leads to the damaged block. It does not read that.
    pub(crate) fn holds(&self, damage: &Damage) -> bool {
        let hash = damage.span.first;
        match self.follow(hash, (self.root.block, 0), damage.span.bits) {
            Ok((bucket, _)) if damage.is_record => {
                let slots = self.image.slots(bucket).unwrap_or_default();
                slots.iter().any(|slot| record_in(slot) == damage.block)
            }
            Ok((block, _)) => block == Some(damage.block),
            Err(_) => false,
        }
    }

    /// Whether the records with that hash have the lengths and checksums of these `pairs`. It does not read them.
    pub(crate) fn has_checksums_of(&self, hash: u64, pairs: &[(&[u8], &[u8])]) -> bool {
        let stored = self.stretch(hash, hash).map_or(&[][..], |(slots, _)| slots);
        let mut both = stored.iter().zip(pairs);
        stored.len() == pairs.len()
            && both.all(|(slot, &(key, value))| record_in(slot).fits(key, value))
    }
}
