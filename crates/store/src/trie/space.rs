//! Which parts of the file are in use: one bit for each 16 bytes, and next-fit allocation.
//!
//! It is never stored. The first checkpoint after opening rebuilds it from the index, so no
//! crash can leak space or leave a block both free and reachable.

use std::sync::Weak;

use hedgerow_disk::DiskError;

use super::Image;
use super::format::Pointer;
use super::superblock::DATA_START;

const GRAIN_BYTES: u64 = 16;

/// The file grows rather than be searched again while less than this share of it is free. In a
/// fuller file a checkpoint would touch every page to find its holes.
const FREE_PERCENT_MIN: u64 = 22;

/// Blocks of like size share a cursor, so that a large one does not skip the holes of small ones.
const CLASSES: usize = 12;

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    at: u64,
    /// Nothing is freed during a checkpoint, so one new pass in each is all that can help.
    has_wrapped: bool,
}

type Bitmap = Vec<u64>;

pub(super) struct Space {
    /// Its length is the file's, in grains, and a multiple of 64.
    used: Bitmap,
    used_grains: u64,
    cursors: [Cursor; CLASSES],
    /// Old images that are still being read, each with the grains that it may lead to.
    pins: Vec<(Weak<Image>, Bitmap)>,
    /// The grains that count as used only for their sake.
    held: Bitmap,
}

fn grains(bytes: u64) -> u64 {
    bytes.div_ceil(GRAIN_BYTES)
}

fn word(bitmap: &Bitmap, index: usize) -> u64 {
    bitmap.get(index).copied().unwrap_or(0)
}

/// Sets or clears `count` bits, which must all change.
fn flip(bitmap: &mut Bitmap, first: u64, count: u64, sets: bool) {
    let (mut at, end) = (first, first + count);
    while at < end {
        let bits = (64 - at % 64).min(end - at);
        let (word, mask) = (&mut bitmap[(at / 64) as usize], u64::MAX >> (64 - bits) << (at % 64));
        assert_eq!(*word & mask, if sets { 0 } else { mask }, "a block is taken or freed twice");
        *word ^= mask;
        at += bits;
    }
}

impl Space {
    pub(super) fn survey(image: &Image) -> Result<Self, DiskError> {
        let used = vec![0; grains(image.superblock.file_bytes).div_ceil(64) as usize];
        let (used_grains, cursors, pins, held) = Default::default();
        let mut space = Self { used, used_grains, cursors, pins, held };
        space.take(0, grains(DATA_START));
        image.walk_all(&mut |block| {
            let (first, count) = (block.offset / GRAIN_BYTES, grains(block.len.into()));
            if space.next(first, true, first + count) < first + count {
                return Err(image.damage(block, "overlap another block, or the file's end"));
            }
            space.take(first, count);
            Ok(())
        })?;
        Ok(space)
    }

    fn end(&self) -> u64 {
        self.used.len() as u64 * 64
    }

    fn take(&mut self, first: u64, count: u64) {
        flip(&mut self.used, first, count, true);
        self.used_grains += count;
    }

    /// The first grain from `at` on that is `used`, or else `limit` or the file's end.
    fn next(&self, mut at: u64, used: bool, limit: u64) -> u64 {
        let limit = limit.min(self.end());
        while at < limit {
            let word = self.used[(at / 64) as usize];
            let ahead = if used { word } else { !word } >> (at % 64);
            if ahead != 0 {
                return limit.min(at + u64::from(ahead.trailing_zeros()));
            }
            at += 64 - at % 64;
        }
        limit
    }

    pub(super) fn begin_checkpoint(&mut self) {
        self.cursors.iter_mut().for_each(|cursor| cursor.has_wrapped = false);
    }

    /// Returns the offset of `bytes` that nothing uses.
    pub(super) fn allocate(&mut self, bytes: usize) -> u64 {
        let count = grains(bytes as u64);
        let class = (count.ilog2() as usize).min(CLASSES - 1);
        let Cursor { mut at, mut has_wrapped } = self.cursors[class];
        let first = loop {
            let first = self.next(at, false, u64::MAX);
            at = self.next(first, true, first + count);
            if at == first + count {
                break first;
            }
            if at < self.end() {
                continue;
            }
            if has_wrapped || self.used_grains * 100 > self.end() * (100 - FREE_PERCENT_MIN) {
                at = first + count;
                self.used.resize(at.div_ceil(64) as usize, 0);
                break first;
            }
            (at, has_wrapped) = (0, true);
        };
        self.cursors[class] = Cursor { at, has_wrapped };
        self.take(first, count);
        first * GRAIN_BYTES
    }

    /// The block is reused once no pinned image can lead to it.
    pub(super) fn free(&mut self, block: Pointer) {
        let (first, count) = (block.offset / GRAIN_BYTES, grains(block.len.into()));
        if self.pinned((first / 64) as usize) >> (first % 64) & 1 == 1 {
            flip(&mut self.held, first, count, true);
        } else {
            flip(&mut self.used, first, count, false);
            self.used_grains -= count;
        }
    }

    fn pinned(&self, index: usize) -> u64 {
        self.pins.iter().fold(0, |pinned, (_, grains)| pinned | word(grains, index))
    }

    /// Keeps what is in use now from being reused while `image` lives. What is written later is
    /// not held back, so an image costs at most its own size however long it lives.
    pub(super) fn pin(&mut self, image: Weak<Image>) {
        self.held.resize(self.used.len(), 0);
        let live = self.used.iter().zip(&self.held).map(|(used, held)| used & !held);
        self.pins.push((image, live.collect()));
    }

    pub(super) fn unpin_the_dead(&mut self) {
        if self.pins.extract_if(.., |(image, _)| image.strong_count() == 0).count() == 0 {
            return;
        }
        for index in 0..self.held.len() {
            let freed = self.held[index] & !self.pinned(index);
            self.held[index] ^= freed;
            self.used[index] ^= freed;
            self.used_grains -= u64::from(freed.count_ones());
        }
    }
}
