//! The steps by which one image is made from another.

use std::io::Read;
use std::sync::Arc;

use hedgerow_disk::DiskError;

use super::format::{Catalogue, Kind, Pointer};
use super::merge::Merge;
use super::staging::Staging;
use super::{Image, Span};
use crate::overlay::Overlay;

const METADATA_BLOCK_BYTES: u64 = 256 << 10;

/// A change writes its record, and seldom more than one block of the index.
const BLOCKS_PER_CHANGE: usize = 2;

/// What a checkpoint changes in one table.
pub(crate) struct TableChanges {
    pub(crate) name: String,
    /// Whether the table was emptied before them.
    pub(crate) clears: bool,
    /// The hashes whose keys were removed before them. They are in order, and do not overlap.
    pub(crate) removed: Vec<Span>,
    pub(crate) overlay: Arc<Overlay>,
}

impl TableChanges {
    pub(crate) fn new(name: &str, overlay: Arc<Overlay>) -> Self {
        Self { name: name.into(), clears: false, removed: Vec::new(), overlay }
    }

    /// Adds to changes that nothing else shares.
    pub(crate) fn set(&mut self, hash: u64, key: &[u8], value: Option<&[u8]>) {
        let overlay = Arc::get_mut(&mut self.overlay).expect("nothing else has it yet");
        overlay.overwrite(hash, (key, value), 0);
    }

    /// Adds to the removed hashes, in any order.
    pub(crate) fn remove(&mut self, spans: impl IntoIterator<Item = Span>) {
        self.removed.extend(spans);
        // Two spans that overlap are nested, and the outer one sorts first.
        self.removed.sort_unstable();
        self.removed.dedup_by(|inner, outer| outer.covers(*inner));
    }
}

/// The blocks that an image had, and its successor does without.
#[derive(Default)]
pub(super) struct Replaced {
    pub(super) blocks: Vec<Pointer>,
    /// The tops of whole subtrees.
    pub(super) cleared: Vec<Pointer>,
}

impl Replaced {
    /// Shows `visit` each of the blocks. Returns false if damage hides some.
    pub(super) fn visit(self, image: &Image, mut visit: impl FnMut(Pointer)) -> bool {
        self.blocks.into_iter().for_each(&mut visit);
        let mut visit = |block, _| {
            visit(block);
            Ok(())
        };
        self.cleared.into_iter().filter(|&top| image.walk(Some(top), &mut visit).is_err()).count()
            == 0
    }
}

/// The next image, while it is being written. Only the old image's blocks can be read, so a table is edited once.
pub(crate) struct Edit<'a> {
    pub(super) image: &'a Image,
    pub(super) staging: Staging<'a>,
    pub(super) catalogue: Catalogue,
    pub(super) replaced: Replaced,
}

impl Edit<'_> {
    pub(crate) fn change(&mut self, changes: &TableChanges) -> Result<(), DiskError> {
        let TableChanges { name, clears, removed, overlay } = changes;
        let Self { image, staging, catalogue, replaced } = self;
        let root = catalogue.tables.entry(name.clone()).or_default();
        if *clears {
            replaced.cleared.extend(std::mem::take(root).block);
        }
        // Lists that grow are copied again and again.
        replaced.blocks.reserve(BLOCKS_PER_CHANGE * overlay.horizon());
        staging.written.reserve(BLOCKS_PER_CHANGE * overlay.horizon());
        let merge = Merge { image, staging, replaced, root: *root, removed };
        *root = merge.run(&overlay.sorted())?;
        Ok(())
    }

    /// Makes `changes` whose removed spans are gone for good. Damaged blocks do not tell how many keys they held, so
    /// the rest of the index is counted anew.
    pub(crate) fn discard(&mut self, changes: &TableChanges) -> Result<(), DiskError> {
        if let Some(root) = self.catalogue.tables.get_mut(&changes.name).filter(|_| !changes.clears)
        {
            *root = self.image.measure(root.block, &changes.removed)?;
        }
        self.change(changes)
    }

    /// Makes `changes` that put back what damaged blocks held, so that the table's counts stay as they are.
    pub(crate) fn restore(&mut self, changes: &TableChanges) -> Result<(), DiskError> {
        let before = self.catalogue.tables[&changes.name];
        self.change(changes)?;
        let root = self.catalogue.tables.entry(changes.name.clone()).or_default();
        (root.keys, root.bytes) = (before.keys, before.bytes);
        Ok(())
    }

    /// Drops the tables that are not to be kept, and counts the keys of the others anew.
    pub(crate) fn recount(&mut self, is_kept: impl Fn(&str) -> bool) -> Result<(), DiskError> {
        let dropped = self.catalogue.tables.extract_if(.., |name, _| !is_kept(name));
        self.replaced.cleared.extend(dropped.filter_map(|(_, root)| root.block));
        for root in self.catalogue.tables.values_mut() {
            *root = self.image.measure(root.block, &[])?;
        }
        Ok(())
    }

    pub(crate) fn clear_metadata(&mut self) {
        self.replaced.blocks.append(&mut self.catalogue.metadata);
    }

    pub(crate) fn append_metadata(&mut self, metadata: &mut dyn Read) -> Result<(), DiskError> {
        let unreadable = |cause| DiskError::io("read the metadata for", self.image.path(), cause);
        let mut block = Vec::new();
        while metadata.take(METADATA_BLOCK_BYTES).read_to_end(&mut block).map_err(unreadable)? > 0 {
            self.catalogue.metadata.push(self.staging.add(&[&block], Kind::Data)?);
            block.clear();
        }
        Ok(())
    }

    /// Writes all that is staged, and returns the catalogue that leads to it.
    pub(super) fn finish(&mut self) -> Result<Pointer, DiskError> {
        self.replaced.blocks.extend(self.image.superblock.catalogue);
        let catalogue = postcard::to_stdvec(&self.catalogue).expect("it is plain data");
        let catalogue = self.staging.add(&[&catalogue], Kind::Data)?;
        self.staging.flush().map(|()| catalogue)
    }
}
