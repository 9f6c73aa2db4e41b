//! One checkpoint's blocks, read in place. Each is checked against its pointer at each use.

use std::sync::Arc;

use hedgerow_disk::{Directory, DiskError, Mapping, read_faults};

use super::Span;
use super::damage::{KnownDamage, count_damaged_read};
use super::format::{
    Catalogue, Kind, POINTER_BYTES, Pointer, Root, Shape, Slot, checksum, hash_in, record_in,
    split_record,
};
use super::space::Space;
use super::superblock::Superblock;
use crate::prefetch::prefetch;

/// What all the images of one file share. It keeps the directory locked.
pub(super) struct Source {
    pub(super) _directory: Arc<dyn Directory>,
    pub(super) path: String,
    pub(super) known_damage: KnownDamage,
}

/// While this lives, nothing that it leads to is overwritten.
pub(crate) struct Image {
    pub(super) superblock: Superblock,
    pub(super) catalogue: Catalogue,
    pub(super) source: Arc<Source>,
    mapping: Box<dyn Mapping>,
}

/// A key of a table, where it is stored.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// The key's hash.
    pub hash: u64,
    /// The key.
    pub key: &'a [u8],
    /// Its value.
    pub value: &'a [u8],
}

impl Image {
    pub(super) fn new(
        superblock: Superblock,
        mapping: Box<dyn Mapping>,
        source: Arc<Source>,
    ) -> Result<Self, DiskError> {
        let mut image = Self { superblock, catalogue: Catalogue::default(), source, mapping };
        if let Some(block) = image.superblock.catalogue {
            let catalogue = postcard::from_bytes(image.block(block)?);
            image.catalogue = catalogue.map_err(|_| image.damage(block, "are no catalogue"))?;
        }
        Ok(image)
    }

    /// The same image, in a later view of the file. It reads nothing, so no damage can fail it.
    pub(super) fn copy_on(&self, mapping: Box<dyn Mapping>) -> Self {
        let Self { superblock, catalogue, source, .. } = self;
        Self {
            superblock: superblock.clone(),
            catalogue: catalogue.clone(),
            source: source.clone(),
            mapping,
        }
    }

    pub(crate) fn shape(&self) -> &Shape {
        &self.superblock.shape
    }

    pub(crate) fn replay_from(&self) -> u64 {
        self.superblock.replay_from
    }

    pub(crate) fn table_names(&self) -> impl Iterator<Item = &str> {
        self.catalogue.tables.keys().map(String::as_str)
    }

    /// How many keys each table has, in the order of their names.
    pub(crate) fn key_counts(&self) -> impl Iterator<Item = u64> {
        self.catalogue.tables.values().map(|root| root.keys)
    }

    pub(crate) fn metadata_block(&self, index: usize) -> Result<Option<&[u8]>, DiskError> {
        self.catalogue.metadata.get(index).map(|&block| self.block(block)).transpose()
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.catalogue.metadata.iter().map(|block| u64::from(block.len)).sum()
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.superblock.file_bytes
    }

    #[cold]
    pub(super) fn damage(&self, block: Pointer, problem: &str) -> DiskError {
        let reason = format!("the {} bytes at offset {} {problem}", block.len, block.offset);
        count_damaged_read();
        DiskError::damaged(self.path(), reason)
    }

    /// Fails if a page may have turned into zeros since the count was `earlier`.
    pub(super) fn check_read_faults(&self, earlier: u64) -> Result<(), DiskError> {
        if read_faults() == earlier {
            Ok(())
        } else {
            Err(DiskError::damaged(self.path(), "a page cannot be read"))
        }
    }

    pub(crate) fn known_damage(&self) -> &KnownDamage {
        &self.source.known_damage
    }

    pub(crate) fn path(&self) -> String {
        self.source.path.clone()
    }

    pub(super) fn unchecked(&self, block: Pointer) -> Result<&[u8], DiskError> {
        let bytes = self.mapping.bytes(block.offset, block.len as usize);
        bytes.ok_or_else(|| self.damage(block, "lie beyond the end of the file"))
    }

    /// Returns the block's bytes, which are not checked.
    pub(super) fn peek(&self, block: Pointer) -> &[u8] {
        self.mapping.bytes(block.offset, block.len as usize).unwrap_or_default()
    }

    /// As [`peek`](Self::peek), and asks the processor for them.
    pub(super) fn prefetch(&self, block: Pointer) -> &[u8] {
        let bytes = self.peek(block);
        prefetch(bytes);
        bytes
    }

    pub(super) fn block(&self, block: Pointer) -> Result<&[u8], DiskError> {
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

    /// A copy, for pointers that are kept. The node's page could turn into zeros after its check, which look like no children.
    pub(super) fn copy_children(&self, node: Pointer) -> Result<Vec<Option<Pointer>>, DiskError> {
        let faults = read_faults();
        let children = self.children(node)?.iter().map(Pointer::decode).collect();
        self.check_read_faults(faults).map(|()| children)
    }

    pub(super) fn slots(&self, bucket: Option<Pointer>) -> Result<&[Slot], DiskError> {
        bucket.map_or(Ok(&[]), |bucket| Ok(self.block(bucket)?.as_chunks().0))
    }

    pub(super) fn record(&self, slot: &Slot) -> Result<(&[u8], &[u8]), DiskError> {
        let record = record_in(slot);
        split_record(self.block(record)?).ok_or_else(|| self.damage(record, "are no record"))
    }

    pub(crate) fn records<'a>(
        &'a self,
        slots: impl IntoIterator<Item = &'a Slot, IntoIter: Clone>,
    ) -> impl Iterator<Item = Result<Record<'a>, DiskError>> {
        let slots = slots.into_iter();
        slots.clone().for_each(|slot| _ = self.prefetch(record_in(slot)));
        slots.map(|slot| {
            self.record(slot).map(|(key, value)| Record { hash: hash_in(slot), key, value })
        })
    }

    /// Shows `visit` every block of the trie below `top`. Records are not read.
    pub(super) fn walk(
        &self,
        top: Option<Pointer>,
        visit: &mut impl FnMut(Pointer, Kind) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        self.walk_outside(top, Span::ALL, &[], visit)
    }

    /// The same for a `top` that holds the hashes of `span`, but no subtree that is wholly `left_out` is read.
    fn walk_outside(
        &self,
        top: Option<Pointer>,
        span: Span,
        left_out: &[Span],
        visit: &mut impl FnMut(Pointer, Kind) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let is_left_out = span.overlapping(left_out).first().is_some_and(|it| it.covers(span));
        let Some(block) = top.filter(|_| !is_left_out) else { return Ok(()) };
        visit(block, if block.is_node { Kind::Node } else { Kind::Bucket })?;
        if block.is_node {
            let children = self.children(block)?.iter().map(Pointer::decode);
            children.clone().flatten().for_each(|child| _ = self.prefetch(child));
            children.enumerate().try_for_each(|(digit, child)| {
                self.walk_outside(child, span.part(self.shape().digit_bits, digit), left_out, visit)
            })
        } else {
            self.slots(top)?.iter().try_for_each(|slot| visit(record_in(slot), Kind::Data))
        }
    }

    pub(super) fn walk_all(
        &self,
        visit: &mut impl FnMut(Pointer, Kind) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let Catalogue { tables, metadata } = &self.catalogue;
        self.superblock
            .catalogue
            .iter()
            .chain(metadata)
            .try_for_each(|&block| visit(block, Kind::Data))?;
        tables.values().try_for_each(|root| self.walk(root.block, visit))
    }

    /// The root of the trie below `top`, with its counts. They leave out the subtrees that a merge of the `removed`
    /// spans drops unread.
    pub(super) fn measure(
        &self,
        top: Option<Pointer>,
        removed: &[Span],
    ) -> Result<Root, DiskError> {
        let mut root = Root { block: top, keys: 0, bytes: 0 };
        self.walk_outside(top, Span::ALL, removed, &mut |block, kind| {
            root.keys += u64::from(!kind.is_index());
            root.bytes += u64::from(block.len);
            Ok(())
        })?;
        Ok(root)
    }

    /// Where the tables' blocks are in the file.
    pub(crate) fn table_blocks(&self) -> Vec<std::ops::Range<u64>> {
        let mut blocks = Vec::new();
        for root in self.catalogue.tables.values() {
            let _ = self.walk(root.block, &mut |block, _| {
                blocks.push(block.bytes());
                Ok(())
            });
        }
        blocks
    }

    /// Where the catalogue and the metadata are in the file.
    pub(crate) fn metadata_blocks(&self) -> Vec<std::ops::Range<u64>> {
        let blocks = self.superblock.catalogue.iter().chain(&self.catalogue.metadata);
        blocks.map(|block| block.bytes()).collect()
    }

    pub(crate) fn has_sound_metadata(&self) -> bool {
        let mut blocks = self.superblock.catalogue.iter().chain(&self.catalogue.metadata);
        blocks.all(|&block| self.block(block).is_ok())
    }

    /// Checks every block's checksum, and that no two overlap.
    pub(crate) fn verify(&self) -> Result<(), DiskError> {
        Space::survey(self)?;
        self.walk_all(&mut |block, _| self.block(block).map(drop))
    }
}
