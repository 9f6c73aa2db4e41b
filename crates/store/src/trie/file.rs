//! The file of tries: opening it, and moving it from one checkpoint to the next.

use std::io::Read;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock, Weak};

use hedgerow_disk::{Caching, Directory, DiskError, File};

use super::format::{Catalogue, Kind, Pointer, Shape};
use super::image::{Image, Source};
use super::merge::Merge;
use super::space::Space;
use super::staging::Staging;
use super::superblock::{DATA_START, Superblock};
use crate::overlay::Overlay;
use crate::{Error, Options};

const FILE_NAME: &str = "store.trie";
const DRAFT_NAME: &str = "store.tmp";
const METADATA_BLOCK_BYTES: u64 = 256 << 10;

/// What a checkpoint changes in one table.
pub(crate) struct TableChanges {
    pub(crate) name: String,
    /// Whether the table was emptied before them.
    pub(crate) clears: bool,
    pub(crate) overlay: Arc<Overlay>,
}

/// What makes one checkpoint into the next.
pub(crate) struct Update<'a> {
    pub(crate) tables: &'a [TableChanges],
    pub(crate) metadata: &'a mut dyn Read,
    /// Whether `metadata` goes behind the old metadata, instead of in its place.
    pub(crate) keeps_metadata: bool,
    pub(crate) replay_from: u64,
}

/// What an image had, and its successor does without.
#[derive(Default)]
struct PendingFrees {
    image: Weak<Image>,
    blocks: Vec<Pointer>,
    /// The tops of whole tries.
    cleared: Vec<Pointer>,
}

/// The open file, and its latest image.
pub(crate) struct TrieFile {
    file: Box<dyn File>,
    current: Arc<Image>,
    space: Option<Space>,
    pending_frees: PendingFrees,
}

impl TrieFile {
    pub(crate) fn exists(directory: &dyn Directory) -> Result<bool, DiskError> {
        Ok(directory.list()?.iter().any(|name| name == FILE_NAME))
    }

    /// Reads only the superblocks and the catalogue, however large the store is.
    pub(crate) fn open(
        directory: Arc<dyn Directory>,
        options: &Options,
        owns_log: bool,
    ) -> Result<Self, Error> {
        if !Self::exists(&*directory)? {
            return Ok(Self::draft(directory, Shape::new(options), owns_log)?.publish()?);
        }
        remove_draft(&*directory)?;
        let opened = Self::recover(directory)?;
        match (opened.current.superblock.owns_log, owns_log) {
            (true, false) => {
                Err(Error::Invalid("this store was made with a log of its own".into()))
            }
            (false, true) => {
                Err(Error::Invalid("this store was made without a log of its own".into()))
            }
            _ => Ok(opened),
        }
    }

    fn recover(directory: Arc<dyn Directory>) -> Result<Self, DiskError> {
        directory.sync()?;
        let mut file = directory.open(FILE_NAME, Caching::Cached)?;
        let superblock = Superblock::recover(&mut *file, &directory.path(FILE_NAME))?;
        Self::new(file, superblock, directory, FILE_NAME)
    }

    /// An empty file that no opening finds until it is [published](Self::publish).
    pub(crate) fn draft(
        directory: Arc<dyn Directory>,
        shape: Shape,
        owns_log: bool,
    ) -> Result<Self, DiskError> {
        let (generation, catalogue, file_bytes) = (0, None, DATA_START);
        let superblock =
            Superblock { generation, shape, catalogue, file_bytes, owns_log, replay_from: 1 };
        // Creating would shrink an earlier draft, which may still be mapped.
        remove_draft(&*directory)?;
        let mut file = directory.create(DRAFT_NAME, Caching::Cached)?;
        superblock.write(&mut *file)?;
        Self::new(file, superblock, directory, DRAFT_NAME)
    }

    fn new(
        mut file: Box<dyn File>,
        superblock: Superblock,
        directory: Arc<dyn Directory>,
        name: &'static str,
    ) -> Result<Self, DiskError> {
        let source = Arc::new(Source { directory, name, first_damage: OnceLock::new() });
        let current = Arc::new(Image::new(superblock, file.map()?, source)?);
        Ok(Self { file, current, space: None, pending_frees: PendingFrees::default() })
    }

    /// Makes a draft the store.
    pub(crate) fn publish(self) -> Result<Self, DiskError> {
        let directory = self.current.source.directory.clone();
        directory.rename(DRAFT_NAME, FILE_NAME)?;
        Self::recover(directory)
    }

    /// Deletes a draft.
    pub(crate) fn discard(self) -> Result<(), DiskError> {
        remove_draft(&*self.current.source.directory)
    }

    pub(crate) fn shape(&self) -> &Shape {
        self.current.shape()
    }

    pub(crate) fn image(&self) -> &Image {
        &self.current
    }

    pub(crate) fn current(&self) -> Arc<Image> {
        self.current.clone()
    }

    /// Makes the next image durable, and current. If the disk is full, all is left as it was.
    pub(crate) fn checkpoint(&mut self, update: Update<'_>) -> Result<(), Error> {
        let (old, replay_from) = (self.current(), update.replay_from);
        let space = match &mut self.space {
            Some(space) => space,
            unknown => unknown.insert(Space::survey(&old)?),
        };
        std::mem::take(&mut self.pending_frees).free(&old, space)?;

        let mut pending_frees =
            PendingFrees { image: Arc::downgrade(&old), ..PendingFrees::default() };
        let mut staging = Staging::new(&mut *self.file, space);
        let catalogue = write(update, &old, &mut staging, &mut pending_frees);
        let undone = catalogue.is_err().then_some(staging.written);
        space.end_checkpoint(undone);
        let catalogue = catalogue?;
        self.file.sync()?;

        let superblock = Superblock {
            generation: old.superblock.generation + 1,
            catalogue: Some(catalogue),
            file_bytes: self.file.size()?,
            replay_from,
            ..old.superblock
        };
        // Even a full disk may not be retried from here, since either root could be the durable one.
        superblock.write(&mut *self.file).map_err(|error| Error::Stopped(error.to_string()))?;
        self.current = Arc::new(Image::new(superblock, self.file.map()?, old.source.clone())?);
        self.pending_frees = pending_frees;
        Ok(())
    }
}

fn remove_draft(directory: &dyn Directory) -> Result<(), DiskError> {
    let exists = directory.list()?.iter().any(|name| name == DRAFT_NAME);
    if exists { directory.remove(DRAFT_NAME) } else { Ok(()) }
}

/// Writes every new block, and returns the catalogue that leads to them.
fn write(
    update: Update<'_>,
    image: &Image,
    staging: &mut Staging<'_>,
    pending_frees: &mut PendingFrees,
) -> Result<Pointer, DiskError> {
    let Catalogue { mut tables, mut metadata } = image.catalogue.clone();
    let replaced = &mut pending_frees.blocks;
    replaced.extend(image.superblock.catalogue);
    for TableChanges { name, clears, overlay } in update.tables {
        let root = tables.entry(name.clone()).or_default();
        if *clears {
            pending_frees.cleared.extend(std::mem::take(root).block);
        }
        *root = Merge { image, staging, replaced, root: *root }.run(&overlay.sorted())?;
    }
    if !update.keeps_metadata {
        replaced.append(&mut metadata);
    }
    let unreadable = |cause| DiskError::io("read the note for", image.path(), cause);
    let mut block = Vec::new();
    while update.metadata.take(METADATA_BLOCK_BYTES).read_to_end(&mut block).map_err(unreadable)?
        > 0
    {
        metadata.push(staging.add(&[&block], Kind::Data)?);
        block.clear();
    }
    let catalogue = postcard::to_stdvec(&Catalogue { tables, metadata }).expect("it is plain data");
    let catalogue = staging.add(&[&catalogue], Kind::Data)?;
    staging.flush().map(|()| catalogue)
}

impl PendingFrees {
    /// This waits for the next checkpoint, by when most readers have moved on.
    fn free(self, current: &Image, space: &mut Space) -> Result<(), DiskError> {
        space.unpin_the_dead();
        if self.image.strong_count() > 0 {
            space.pin(self.image);
        }
        // Counting references orders nothing, and the last reader must be done before any write.
        fence(Ordering::Acquire);
        self.blocks.into_iter().for_each(|block| space.free(block));
        let free = &mut |block, _| {
            space.free(block);
            Ok(())
        };
        self.cleared.into_iter().try_for_each(|top| current.walk(Some(top), free))
    }
}
