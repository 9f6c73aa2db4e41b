//! Where new blocks go: next-fit, among the holes that no image leads to.
//!
//! Nothing of this is stored. The first checkpoint after opening rebuilds it from the index, so no
//! crash can leak space or leave a block both free and reachable.
//!
//! The disk writes whole pages, so a checkpoint costs as much as the stretch of the file that its
//! blocks are scattered over. The index is rewritten far more often than the records. It gets
//! zones of its own, which are kept emptier.

use std::sync::Weak;

use hedgerow_disk::DiskError;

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
    /// The grains that count as used only for their sake.
    held: Bitmap,
}

fn grains(bytes: u64) -> u64 {
    bytes.div_ceil(GRAIN_BYTES)
}

impl Space {
    pub(super) fn survey(image: &Image) -> Result<Self, DiskError> {
        let mut usage = Usage::default();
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
        Ok(Self { usage, ..Self::default() })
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
        }
    }

    /// Returns the offset of `bytes` that nothing uses.
    pub(super) fn allocate(&mut self, bytes: usize, kind: Kind) -> u64 {
        let count = grains(bytes as u64);
        let class =
            if kind.is_index() { CLASSES } else { (count.ilog2() as usize).min(CLASSES - 1) };
        let (Cursor { at, zones, may_wrap }, usage) = (&mut self.cursors[class], &mut self.usage);
        let first = loop {
            let first = usage.next(*at, false, u64::MAX).max(*at);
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
        for (word, mask) in masks(block.offset / GRAIN_BYTES, grains(block.len.into())) {
            if self.pinned(word) & mask == 0 {
                self.usage.release(word, mask);
            } else {
                self.held[word] |= mask;
            }
        }
    }

    fn pinned(&self, word: usize) -> u64 {
        self.pins.iter().fold(0, |pinned, (_, grains)| pinned | grains.get(word).unwrap_or(&0))
    }

    /// Keeps what is in use now from being reused while `image` lives. What is written later is
    /// not held back, so an image costs at most its own size however long it lives.
    pub(super) fn pin(&mut self, image: Weak<Image>) {
        self.held.resize(self.usage.bits.len(), 0);
        let live = self.usage.bits.iter().zip(&self.held).map(|(used, held)| used & !held);
        self.pins.push((image, live.collect()));
    }

    pub(super) fn unpin_the_dead(&mut self) {
        if self.pins.extract_if(.., |(image, _)| image.strong_count() == 0).count() == 0 {
            return;
        }
        for word in 0..self.held.len() {
            let freed = self.held[word] & !self.pinned(word);
            self.held[word] ^= freed;
            self.usage.release(word, freed);
        }
    }
}
