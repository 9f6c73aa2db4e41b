//! The trie's file: opening it, and moving it from one checkpoint to the next.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use hedgerow_disk::{Caching, Directory, DiskError, File};

use super::Trie;
use super::format::{Pointer, Shape};
use super::merge::Merge;
use super::space::Space;
use super::staging::Staging;
use super::superblock::{DATA_START, Superblock};
use crate::overlay::Overlay;
use crate::{Durability, Error, Options};

pub(super) const FILE_NAME: &str = "store.trie";
const DRAFT_NAME: &str = "store.tmp";

pub(crate) struct TrieFile {
    file: Box<dyn File>,
    current: Arc<Trie>,
    space: Option<Space>,
    /// Earlier tries, oldest first, each with the blocks that its successor replaced.
    retired: VecDeque<(Weak<Trie>, Vec<Pointer>)>,
}

fn create(directory: &dyn Directory, options: &Options) -> Result<(), DiskError> {
    let superblock = Superblock {
        generation: 0,
        shape: Shape {
            digit_bits: options.branching.ilog2(),
            sluggishness: options.sluggishness.into(),
            hash_key: options.hash_key.unwrap_or_else(rand::random),
            hash_mask: options.hash_mask,
        },
        root: None,
        file_bytes: DATA_START,
        live_bytes: 0,
        replay_from: (options.durability != Durability::Checkpoints).then_some(1),
        note: Vec::new(),
    };
    superblock.write(&mut *directory.create(DRAFT_NAME, Caching::Cached)?)?;
    directory.rename(DRAFT_NAME, FILE_NAME)
}

impl TrieFile {
    pub(crate) fn exists(directory: &dyn Directory) -> Result<bool, DiskError> {
        Ok(directory.list()?.iter().any(|name| name == FILE_NAME))
    }

    /// Reads only the superblocks, however large the store is.
    pub(crate) fn open(
        directory: Arc<dyn Directory>,
        options: &Options,
    ) -> Result<Self, DiskError> {
        if !Self::exists(&*directory)? {
            create(&*directory, options)?;
        }
        directory.sync()?;
        let mut file = directory.open(FILE_NAME, Caching::Cached)?;
        let superblock = Superblock::recover(&mut *file, &directory.path(FILE_NAME))?;
        let current = Arc::new(Trie::new(superblock, file.map()?, directory));
        Ok(Self { file, current, space: None, retired: VecDeque::new() })
    }

    pub(crate) fn current(&self) -> Arc<Trie> {
        self.current.clone()
    }

    /// Makes a trie with `changes` in it durable, and current. If the disk is full, all is left as
    /// it was.
    pub(crate) fn checkpoint(
        &mut self,
        changes: &Overlay,
        replay_from: Option<u64>,
        note: &[u8],
    ) -> Result<(), Error> {
        let old = self.current();
        let space = match &mut self.space {
            Some(space) => space,
            unknown => unknown.insert(Space::survey(&old)?),
        };
        while let Some((_, blocks)) =
            self.retired.pop_front_if(|(trie, _)| trie.strong_count() == 0)
        {
            blocks.into_iter().for_each(|block| space.free(block));
        }

        let staging = Staging::new(&mut *self.file, space);
        let mut merge = Merge { trie: &old, staging, replaced: Vec::new() };
        let root = merge.run(&changes.sorted());
        let (written, replaced) = (merge.staging.written, merge.replaced);
        let root = root.inspect_err(|_| written.iter().for_each(|&block| space.free(block)))?;
        self.file.sync()?;

        let bytes =
            |blocks: &[Pointer]| blocks.iter().map(|block| u64::from(block.len)).sum::<u64>();
        let superblock = Superblock {
            generation: old.superblock.generation + 1,
            shape: old.superblock.shape,
            root,
            file_bytes: self.file.size()?,
            live_bytes: old.superblock.live_bytes + bytes(&written) - bytes(&replaced),
            replay_from,
            note: note.to_vec(),
        };
        // Even a full disk may not be retried from here, since either root could be the durable one.
        superblock.write(&mut *self.file).map_err(|error| Error::Stopped(error.to_string()))?;
        self.current = Arc::new(Trie::new(superblock, self.file.map()?, old.directory.clone()));
        self.retired.push_back((Arc::downgrade(&old), replaced));
        Ok(())
    }
}
