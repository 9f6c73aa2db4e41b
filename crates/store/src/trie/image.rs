//! One checkpoint's blocks, read in place. Each is checked against its pointer at each use.

use std::sync::{Arc, OnceLock};

use hedgerow_disk::{Directory, DiskError, Mapping};

use super::format::{
    Catalogue, Kind, POINTER_BYTES, Pointer, Shape, Slot, checksum, hash_in, record_in,
    split_record,
};
use super::space::Space;
use super::superblock::Superblock;
use crate::prefetch::prefetch;

/// What all the images of one file share. It keeps the directory locked.
pub(super) struct Source {
    pub(super) directory: Arc<dyn Directory>,
    pub(super) name: &'static str,
    pub(super) first_damage: OnceLock<String>,
}

/// While this lives, nothing that it leads to is overwritten.
pub(crate) struct Image {
    pub(super) superblock: Superblock,
    pub(super) catalogue: Catalogue,
    pub(super) source: Arc<Source>,
    mapping: Box<dyn Mapping>,
}

/// A hash, and its key and value.
type Record<'a> = (u64, &'a [u8], &'a [u8]);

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

    pub(crate) fn shape(&self) -> &Shape {
        &self.superblock.shape
    }

    pub(crate) fn replay_from(&self) -> u64 {
        self.superblock.replay_from
    }

    pub(crate) fn table_names(&self) -> impl Iterator<Item = &str> {
        self.catalogue.tables.keys().map(String::as_str)
    }

    pub(crate) fn metadata_block(&self, index: usize) -> Result<Option<&[u8]>, DiskError> {
        self.catalogue.metadata.get(index).map(|&block| self.block(block)).transpose()
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.catalogue.metadata.iter().map(|block| u64::from(block.len)).sum()
    }

    /// Whether equal pointers in the two images lead to the same bytes.
    pub(crate) fn shares_file_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
    }

    #[cold]
    pub(super) fn damage(&self, block: Pointer, problem: &str) -> DiskError {
        let reason = format!("the {} bytes at offset {} {problem}", block.len, block.offset);
        self.source.first_damage.get_or_init(|| reason.clone());
        DiskError::damaged(self.path(), reason)
    }

    pub(crate) fn known_damage(&self) -> Option<DiskError> {
        self.source.first_damage.get().map(|reason| DiskError::damaged(self.path(), reason))
    }

    pub(crate) fn path(&self) -> String {
        self.source.directory.path(self.source.name)
    }

    pub(super) fn unchecked(&self, block: Pointer) -> Result<&[u8], DiskError> {
        let bytes = self.mapping.bytes(block.offset, block.len as usize);
        bytes.ok_or_else(|| self.damage(block, "lie beyond the end of the file"))
    }

    /// Returns the block's bytes, which are not checked.
    pub(super) fn prefetch(&self, block: Pointer) -> &[u8] {
        let bytes = self.mapping.bytes(block.offset, block.len as usize).unwrap_or_default();
        prefetch(bytes);
        bytes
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

    pub(crate) fn records<'a>(
        &'a self,
        slots: impl IntoIterator<Item = &'a Slot, IntoIter: Clone>,
    ) -> impl Iterator<Item = Result<Record<'a>, DiskError>> {
        let slots = slots.into_iter();
        slots.clone().for_each(|slot| _ = self.prefetch(record_in(slot)));
        slots.map(|slot| self.record(slot).map(|(key, value)| (hash_in(slot), key, value)))
    }

    /// Shows `visit` every block of the trie below `top`. Records are not read.
    pub(super) fn walk(
        &self,
        top: Option<Pointer>,
        visit: &mut impl FnMut(Pointer, Kind) -> Result<(), DiskError>,
    ) -> Result<(), DiskError> {
        let Some(block) = top else { return Ok(()) };
        visit(block, if block.is_node { Kind::Node } else { Kind::Bucket })?;
        if block.is_node {
            let mut children = self.children(block)?.iter().map(Pointer::decode);
            children.clone().flatten().for_each(|child| _ = self.prefetch(child));
            children.try_for_each(|child| self.walk(child, visit))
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

    /// Checks every block's checksum, and that no two overlap.
    pub(crate) fn verify(&self) -> Result<(), DiskError> {
        Space::survey(self)?;
        self.walk_all(&mut |block, _| self.block(block).map(drop))
    }
}
