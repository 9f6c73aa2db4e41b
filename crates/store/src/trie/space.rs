//! Which parts of the file are in use: one bit for each 16 bytes, and next-fit allocation.
//!
//! It is never stored. The first checkpoint after opening rebuilds it from the trie's index, so no
//! crash can leak space or leave a block both free and reachable.

use hedgerow_disk::DiskError;

use super::Trie;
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

#[derive(Debug)]
pub(super) struct Space {
    /// Its length is the file's, in grains, and a multiple of 64.
    used: Vec<u64>,
    used_grains: u64,
    cursors: [Cursor; CLASSES],
}

fn grains(bytes: u64) -> u64 {
    bytes.div_ceil(GRAIN_BYTES)
}

impl Space {
    pub(super) fn survey(trie: &Trie) -> Result<Self, DiskError> {
        let words = grains(trie.superblock.file_bytes).div_ceil(64) as usize;
        let mut space = Self { used: vec![0; words], used_grains: 0, cursors: Default::default() };
        space.flip(0, grains(DATA_START), true);
        trie.walk(trie.superblock.root, &mut |block| {
            let (first, count) = (block.offset / GRAIN_BYTES, grains(block.len.into()));
            if space.next(first, true, first + count) < first + count {
                return Err(trie.damage(block, "overlap another block, or the file's end"));
            }
            space.flip(first, count, true);
            Ok(())
        })?;
        Ok(space)
    }

    fn end(&self) -> u64 {
        self.used.len() as u64 * 64
    }

    fn flip(&mut self, first: u64, count: u64, used: bool) {
        let (mut at, end) = (first, first + count);
        while at < end {
            let bits = (64 - at % 64).min(end - at);
            let (word, mask) =
                (&mut self.used[(at / 64) as usize], u64::MAX >> (64 - bits) << (at % 64));
            assert_eq!(
                *word & mask,
                if used { 0 } else { mask },
                "a block is taken or freed twice"
            );
            *word ^= mask;
            at += bits;
        }
        self.used_grains = if used { self.used_grains + count } else { self.used_grains - count };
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
        self.flip(first, count, true);
        first * GRAIN_BYTES
    }

    pub(super) fn free(&mut self, block: Pointer) {
        self.flip(block.offset / GRAIN_BYTES, grains(block.len.into()), false);
    }
}
