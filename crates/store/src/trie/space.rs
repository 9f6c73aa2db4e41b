//! Where new blocks go: next-fit, among the holes that no image leads to.
//!
//! Nothing of this is stored. The first checkpoint after opening rebuilds it from the index, so no
//! crash can leak space or leave a block both free and reachable.
//!
//! The disk writes whole pages, so a checkpoint costs as much as the stretch of the file that its
//! blocks are scattered over. The index is rewritten far more often than the records. It gets
//! zones of its own, which are kept emptier.

use std::sync::Weak;

use hedgerow_disk::{DiskError, read_faults};

use super::Image;
use super::format::{Kind, Pointer};
use super::superblock::DATA_START;
use super::usage::{Bitmap, GRAIN_BYTES, Usage, ZONE_GRAINS, Zones, masks};

/// The file grows rather than be searched again while less than this share of it is free.
const FREE_PERCENT_MIN: u64 = 20;
const FREE_INDEX_PERCENT_MIN: u64 = 45;

/// A smaller file is cheap to write in any case, and mixes all blocks.
const ZONED_GRAINS_MIN: u64 = 32 * ZONE_GRAINS;

/// Records of like size share a cursor, so that a large one does not skip the holes of small ones.
/// The index has one more.
const CLASSES: usize = 12;

/// Where the search for the next hole goes on.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    at: u64,
    zones: Zones,
    /// Nothing is freed during a checkpoint, so one new pass in each is all that can help.
    may_wrap: bool,
    /// How often it may yet start over, to stay below the ceiling. The last pass takes any zone.
    passes_below_ceiling: u8,
}

/// The file's allocator.
#[derive(Default)]
pub(super) struct Space {
    usage: Usage,
    cursors: [Cursor; CLASSES + 1],
    /// Where the cursors stood and the file ended when this checkpoint began.
    start: ([Cursor; CLASSES + 1], u64),
    /// Whether the checkpoint before failed, as it does when the file cannot grow.
    is_cramped: bool,
    /// Old images that are still being read, each with the grains that it may lead to.
    pins: Vec<(Weak<Image>, Bitmap)>,
    /// The grains that the draft may lead to, while there is one.
    draft: Option<Bitmap>,
    /// The grains that count as used only for the sake of those images and the draft.
    held: Bitmap,
    /// While the file is shrinking, the offset below which new blocks should stay.
    pub(super) ceiling: Option<u64>,
}

fn grains(bytes: u64) -> u64 {
    bytes.div_ceil(GRAIN_BYTES)
}

fn masks_of(block: Pointer) -> impl Iterator<Item = (usize, u64)> {
    masks(block.offset / GRAIN_BYTES, grains(block.len.into()))
}

fn word_of(bitmap: &Bitmap, word: usize) -> u64 {
    bitmap.get(word).copied().unwrap_or(0)
}

impl Space {
    pub(super) fn survey(image: &Image) -> Result<Self, DiskError> {
        let (mut usage, faults) = (Usage::default(), read_faults());
        usage.resize(grains(image.superblock.file_bytes));
        usage.take(0, grains(DATA_START), Kind::Data);
        image.walk_all(&mut |block, kind| {
            let (first, count) = (block.offset / GRAIN_BYTES, grains(block.len.into()));
            if usage.next(first, true, first + count) < first + count {
                return Err(image.damage(block, "overlap another block, or the file's end"));
            }
            usage.take(first, count, kind);
            Ok(())
        })?;
        // A node that has turned into zeros meanwhile seems to have no children.
        image.check_read_faults(faults)?;
        Ok(Self { usage, ..Self::default() })
    }

    /// For an image whose index is damaged, so that no part of the file is known to be free.
    pub(super) fn all_used(image: &Image) -> Self {
        let mut usage = Usage::default();
        usage.resize(grains(image.superblock.file_bytes));
        usage.take(0, grains(image.superblock.file_bytes), Kind::Data);
        Self { usage, ..Self::default() }
    }

    /// Frees what a new `survey` of the current image has not found, as far as nothing else leads to it.
    pub(super) fn correct(&mut self, survey: &Self) {
        self.set_current(&survey.usage.bits);
    }

    fn set_current(&mut self, current: &Bitmap) {
        let words = self.usage.bits.iter().enumerate();
        self.held = words.map(|(word, used)| used & !word_of(current, word)).collect();
        self.release_unpinned();
    }

    /// The grains that the current image may lead to.
    fn current(&mut self) -> Bitmap {
        self.held.resize(self.usage.bits.len(), 0);
        self.usage.bits.iter().zip(&self.held).map(|(used, held)| used & !held).collect()
    }

    /// What is in use, for any image.
    pub(super) fn used_bytes(&self) -> u64 {
        self.usage.used_grains() * GRAIN_BYTES
    }

    /// What is in use for the current image.
    pub(super) fn current_bytes(&self) -> u64 {
        let held_grains: u64 = self.held.iter().map(|word| u64::from(word.count_ones())).sum();
        self.used_bytes() - held_grains * GRAIN_BYTES
    }

    /// Whether an old image or the draft keeps the file from ending at `offset`.
    pub(super) fn holds_any_beyond(&self, offset: u64) -> bool {
        self.held.iter().skip((grains(offset) / 64) as usize).any(|&word| word != 0)
    }

    /// The offset from which the file is unused.
    pub(super) fn end_of_used(&self) -> u64 {
        self.usage.end_of_used() * GRAIN_BYTES
    }

    /// The file has been cut down to `size`.
    pub(super) fn on_truncated(&mut self, size: u64) {
        self.usage.resize(grains(size));
        self.held.truncate(self.usage.bits.len());
        self.cursors.iter_mut().for_each(|cursor| cursor.at = 0);
    }

    pub(super) fn begin_checkpoint(&mut self) {
        let free = |zones| self.usage.free_percent(zones);
        let within = |zones, percent_min| (zones, free(zones) >= percent_min);
        let [for_data, for_index] = if self.is_cramped {
            [(Zones::All, true); 2]
        } else if self.usage.end() < ZONED_GRAINS_MIN {
            [within(Zones::All, FREE_PERCENT_MIN); 2]
        } else {
            // A zone that the index has touched seldom empties again, so it takes none needlessly.
            let is_roomy = free(Zones::Index) >= FREE_INDEX_PERCENT_MIN;
            let for_index = if is_roomy { Zones::Index } else { Zones::IndexOrEmpty };
            [
                within(Zones::DataOrEmpty, FREE_PERCENT_MIN),
                within(for_index, FREE_INDEX_PERCENT_MIN),
            ]
        };
        for (class, cursor) in self.cursors.iter_mut().enumerate() {
            (cursor.zones, cursor.may_wrap) = if class == CLASSES { for_index } else { for_data };
            cursor.passes_below_ceiling = if self.ceiling.is_some() { 2 } else { 0 };
        }
        self.start = (self.cursors, self.usage.end());
    }

    /// Takes the blocks that it allocated if it has failed, so that trying again does not place
    /// them further and further out.
    pub(super) fn end_checkpoint(&mut self, undone: Option<Vec<Pointer>>) {
        self.is_cramped = undone.is_some();
        if let Some(blocks) = undone {
            blocks.into_iter().for_each(|block| self.free(block));
            self.cursors = self.start.0;
            self.usage.resize(self.start.1);
            self.held.truncate(self.usage.bits.len());
        }
    }

    /// Returns the offset of `bytes` that nothing uses.
    pub(super) fn allocate(&mut self, bytes: usize, kind: Kind) -> u64 {
        let count = grains(bytes as u64);
        let class =
            if kind.is_index() { CLASSES } else { (count.ilog2() as usize).min(CLASSES - 1) };
        let Cursor { at, zones, may_wrap, passes_below_ceiling } = &mut self.cursors[class];
        let usage = &mut self.usage;
        let first = loop {
            let first = usage.next(*at, false, u64::MAX).max(*at);
            if *passes_below_ceiling > 0 && Some((first + count) * GRAIN_BYTES) > self.ceiling {
                *passes_below_ceiling -= 1;
                *at = 0;
                if *passes_below_ceiling == 0 {
                    *zones = Zones::All;
                }
                continue;
            }
            if let Some(end) = usage.end_of_closed_zone(first, count, *zones) {
                *at = end;
                continue;
            }
            *at = usage.next(first, true, first + count);
            if *at == first + count {
                break first;
            } else if *at < usage.end() {
                continue;
            } else if std::mem::take(may_wrap) {
                *at = 0;
                continue;
            } else if *zones == Zones::Index {
                (*at, *zones) = (0, Zones::IndexOrEmpty);
                continue;
            }
            *at = first + count;
            usage.resize(if *zones == Zones::All { *at } else { at.next_multiple_of(ZONE_GRAINS) });
            break first;
        };
        usage.take(first, count, kind);
        first * GRAIN_BYTES
    }

    /// The block is reused once no pinned image can lead to it.
    pub(super) fn free(&mut self, block: Pointer) {
        for (word, mask) in masks_of(block) {
            let pinned = self.pinned(word) & mask;
            self.usage.release(word, mask ^ pinned);
            if pinned != 0 {
                self.hold(word, pinned);
            }
        }
    }

    fn hold(&mut self, word: usize, mask: u64) {
        self.held.resize(self.usage.bits.len(), 0);
        self.held[word] |= mask;
    }

    fn pinned(&self, word: usize) -> u64 {
        let bitmaps = self.pins.iter().map(|(_, grains)| grains).chain(&self.draft);
        bitmaps.fold(0, |pinned, grains| pinned | word_of(grains, word))
    }

    /// Keeps what is in use now from being reused while `image` lives. What is written later is
    /// not held back, so an image costs at most its own size however long it lives.
    pub(super) fn pin(&mut self, image: Weak<Image>) {
        let current = self.current();
        self.pins.push((image, current));
    }

    pub(super) fn unpin_the_dead(&mut self) {
        if self.pins.extract_if(.., |(image, _)| image.strong_count() == 0).count() > 0 {
            self.release_unpinned();
        }
    }

    fn release_unpinned(&mut self) {
        (0..self.held.len()).for_each(|word| self.release_if_unpinned(word));
    }

    fn release_if_unpinned(&mut self, word: usize) {
        let freed = word_of(&self.held, word) & !self.pinned(word);
        if freed != 0 {
            self.held[word] ^= freed;
            self.usage.release(word, freed);
        }
    }

    /// Begins a draft that shares all blocks of the current image.
    pub(super) fn fork_draft(&mut self) {
        self.draft = Some(self.current());
    }

    /// Takes up the draft that was on disk, given its `survey`.
    pub(super) fn recover_draft(&mut self, survey: Self) {
        for (word, &grains) in survey.usage.bits.iter().enumerate() {
            let own = grains & !self.usage.bits[word];
            self.usage.take_in_word(word, own, Kind::Data);
            self.hold(word, own);
        }
        self.draft = Some(survey.usage.bits);
    }

    /// The block has just been written for the draft.
    pub(super) fn add_to_draft(&mut self, block: Pointer) {
        for (word, mask) in masks_of(block) {
            *self.word_of_draft(word) |= mask;
            self.hold(word, mask);
        }
    }

    pub(super) fn remove_from_draft(&mut self, block: Pointer) {
        for (word, mask) in masks_of(block) {
            *self.word_of_draft(word) &= !mask;
            self.release_if_unpinned(word);
        }
    }

    fn word_of_draft(&mut self, word: usize) -> &mut u64 {
        let draft = self.draft.as_mut().expect("a draft is forked before it is written");
        draft.resize(draft.len().max(word + 1), 0);
        &mut draft[word]
    }

    pub(super) fn discard_draft(&mut self) {
        self.draft = None;
        self.release_unpinned();
    }

    /// The draft has become the current image, in the place of `old`.
    pub(super) fn install_draft(&mut self, old: Weak<Image>) {
        self.pin(old);
        let draft = self.draft.take().expect("a draft is forked before it is installed");
        self.set_current(&draft);
    }
}
