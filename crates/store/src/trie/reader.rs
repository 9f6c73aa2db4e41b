//! One checkpoint's trie, read in place. Each block is checked against its pointer at each use.

use std::sync::{Arc, OnceLock};

use hedgerow_disk::{Directory, DiskError, Mapping};

use super::file::FILE_NAME;
use super::format::{
    POINTER_BYTES, Pointer, Shape, Slot, checksum, hash_in, record_in, split_record,
};
use super::superblock::Superblock;

/// While this lives, nothing that it leads to is overwritten, and the directory stays locked.
pub(crate) struct Trie {
    pub(super) superblock: Superblock,
    mapping: Box<dyn Mapping>,
    pub(super) directory: Arc<dyn Directory>,
    /// Where each value of a hash's top bits leads, once a reader has been there.
    shortcuts: Box<[OnceLock<Place>]>,
}

/// A block or an empty child, and how many bits of a hash lead to it.
type Place = (Option<Pointer>, u32);

/// A trie has a shortcut for about this much data, up to 2 MiB of them.
const BYTES_PER_SHORTCUT: u64 = 4096;
const SHORTCUT_BITS_MAX: u32 = 16;

/// A hash, and its key and value.
type Pair<'a> = (u64, &'a [u8], &'a [u8]);

impl Trie {
    pub(super) fn new(
        superblock: Superblock,
        mapping: Box<dyn Mapping>,
        directory: Arc<dyn Directory>,
    ) -> Self {
        let bits =
            (superblock.live_bytes / BYTES_PER_SHORTCUT).max(1).ilog2().min(SHORTCUT_BITS_MAX);
        let whole_digits = bits - bits % superblock.shape.digit_bits;
        let shortcuts = (0..1 << whole_digits).map(|_| OnceLock::new()).collect();
        Self { superblock, mapping, directory, shortcuts }
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.superblock.shape
    }

    pub(crate) fn note(&self) -> &[u8] {
        &self.superblock.note
    }

    pub(crate) fn live_bytes(&self) -> u64 {
        self.superblock.live_bytes
    }

    pub(crate) fn replay_from(&self) -> Option<u64> {
        self.superblock.replay_from
    }

    #[cold]
    pub(super) fn damage(&self, block: Pointer, problem: &str) -> DiskError {
        let reason = format!("the {} bytes at offset {} {problem}", block.len, block.offset);
        DiskError::damaged(self.directory.path(FILE_NAME), reason)
    }

    pub(super) fn unchecked(&self, block: Pointer) -> Result<&[u8], DiskError> {
        let bytes = self.mapping.bytes(block.offset, block.len as usize);
        bytes.ok_or_else(|| self.damage(block, "lie beyond the end of the file"))
    }

    fn block(&self, block: Pointer) -> Result<&[u8], DiskError> {
        let bytes = self.unchecked(block)?;
        if checksum(bytes) == block.checksum {
            Ok(bytes)
        } else {
            Err(self.damage(block, "fail their checksum"))
        }
    }

    pub(super) fn children(&self, node: Pointer) -> Result<&[[u8; POINTER_BYTES]], DiskError> {
        Ok(self.block(node)?.as_chunks().0)
    }

    pub(super) fn slots(&self, bucket: Option<Pointer>) -> Result<&[Slot], DiskError> {
        bucket.map_or(Ok(&[]), |bucket| Ok(self.block(bucket)?.as_chunks().0))
    }

    pub(super) fn record(&self, slot: &Slot) -> Result<(&[u8], &[u8]), DiskError> {
        let record = record_in(slot);
        split_record(self.block(record)?).ok_or_else(|| self.damage(record, "are no record"))
    }

    /// Goes down from `place` to a bucket, or until `bits_max` of the hash are used.
    fn follow(
        &self,
        hash: u64,
        (mut block, mut used_bits): Place,
        bits_max: u32,
    ) -> Result<Place, DiskError> {
        while let Some(node) = block.filter(|block| block.is_node && used_bits < bits_max) {
            block = Pointer::decode(&self.children(node)?[self.shape().digit(hash, used_bits)]);
            used_bits += self.shape().digit_bits;
        }
        Ok((block, used_bits))
    }

    /// The bucket where `hash` belongs, and how many of its bits lead there.
    fn descend(&self, hash: u64) -> Result<(&[Slot], u32), DiskError> {
        let bits = self.shortcuts.len().ilog2();
        let shortcut = &self.shortcuts[hash.unbounded_shr(u64::BITS - bits) as usize];
        let start = match shortcut.get() {
            Some(&known) => known,
            None => self
                .follow(hash, (self.superblock.root, 0), bits)
                .inspect(|&found| _ = shortcut.set(found))?,
        };
        let (bucket, used_bits) = self.follow(hash, start, u64::BITS)?;
        Ok((self.slots(bucket)?, used_bits))
    }

    pub(crate) fn get(&self, hash: u64, key: &[u8]) -> Result<Option<&[u8]>, DiskError> {
        for slot in self.descend(hash)?.0.iter().filter(|slot| hash_in(slot) == hash) {
            let (found, value) = self.record(slot)?;
            if found == key {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// The keys from hash `first` on, up to `last` or the end of their bucket, which it returns.
    pub(crate) fn stretch(&self, first: u64, last: u64) -> Result<(Vec<Pair<'_>>, u64), DiskError> {
        let (slots, used_bits) = self.descend(first)?;
        let last = last.min(first | u64::MAX.unbounded_shr(used_bits));
        let within = slots.iter().filter(|slot| (first..=last).contains(&hash_in(slot)));
        let pair = |slot| self.record(slot).map(|(key, value)| (hash_in(slot), key, value));
        Ok((within.map(pair).collect::<Result<_, _>>()?, last))
    }

    /// Shows `visit` every block below `place`. Records are not read.
    pub(super) fn walk(
        &self,
        place: Option<Pointer>,
        visit: &mut impl FnMut(Pointer) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let Some(block) = place else { return Ok(()) };
        visit(block)?;
        if block.is_node {
            self.children(block)?
                .iter()
                .try_for_each(|child| self.walk(Pointer::decode(child), visit))
        } else {
            self.slots(place)?.iter().try_for_each(|slot| visit(record_in(slot)))
        }
    }

    /// Checks every block's checksum, and that no two overlap.
    pub(crate) fn verify(&self) -> Result<(), DiskError> {
        super::space::Space::survey(self)?;
        self.walk(self.superblock.root, &mut |block| self.block(block).map(drop))
    }
}
