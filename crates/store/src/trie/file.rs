//! The file of tries: opening it, and moving it from one checkpoint to the next.
//!
//! Beside the current image it may hold a *draft*, into which an import is written. A draft begins as the current
//! image and shares its blocks, so it takes room only for what differs. Installing it rewrites the superblock alone.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use hedgerow_disk::{Caching, Directory, DiskError, File, read_faults};

use super::edit::{Edit, Replaced};
use super::format::{Pointer, Shape};
use super::image::{Image, Source};
use super::space::Space;
use super::staging::{Staging, file_size_for};
use super::superblock::{DATA_START, Superblock};
use crate::{Error, Options};

const FILE_NAME: &str = "store.trie";

/// A new file has this name until it is whole.
const NEW_FILE_NAME: &str = "store.tmp";

/// Freeing much disk space at once holds up the whole file system's syncs.
const TRUNCATION_STEP_BYTES: u64 = 8 << 20;

/// What the image before the current one had, and the current one does without.
#[derive(Default)]
struct PendingFrees {
    image: Weak<Image>,
    replaced: Replaced,
}

/// The blocks of the next image, which are durable.
struct Written {
    catalogue: Pointer,
    blocks: Vec<Pointer>,
    replaced: Replaced,
}

/// The open file, and its latest image.
pub(crate) struct TrieFile {
    file: Box<dyn File>,
    /// How often the superblock has been written.
    generation: u64,
    current: Arc<Image>,
    draft: Option<Arc<Image>>,
    /// `None` until the first write.
    space: Option<Space>,
    pending_frees: PendingFrees,
    /// Whether space may count as used although nothing leads to it, as happens behind a damaged block.
    needs_survey: bool,
}

impl TrieFile {
    pub(crate) fn exists(directory: &dyn Directory) -> Result<bool, DiskError> {
        Ok(directory.list()?.iter().any(|name| name == FILE_NAME))
    }

    pub(crate) fn remove(directory: &dyn Directory) -> Result<(), DiskError> {
        if Self::exists(directory)? {
            directory.remove(FILE_NAME)?;
        }
        directory.sync()
    }

    /// Reads only the superblocks and the catalogue, however large the store is.
    pub(crate) fn open(
        directory: Arc<dyn Directory>,
        options: &Options,
        owns_log: bool,
    ) -> Result<Self, Error> {
        if directory.list()?.iter().any(|name| name == NEW_FILE_NAME) {
            directory.remove(NEW_FILE_NAME)?;
        }
        if !Self::exists(&*directory)? {
            create(&*directory, Shape::new(options), owns_log)?;
        }
        directory.sync()?;
        let (mut file, path) =
            (directory.open(FILE_NAME, Caching::Cached)?, directory.path(FILE_NAME));
        let superblock = Superblock::recover(&mut *file, &path)?;
        if superblock.owns_log != owns_log {
            let how = if owns_log { "without" } else { "with" };
            return Err(Error::Invalid(format!("this store was made {how} a log of its own")));
        }
        let source = Source { _directory: directory, path, known_damage: Default::default() };
        let current = Arc::new(Image::new(superblock, file.map()?, source.into())?);
        Ok(Self {
            file,
            generation: current.superblock.generation,
            current,
            draft: None,
            space: None,
            pending_frees: PendingFrees::default(),
            needs_survey: false,
        })
    }

    pub(crate) fn shape(&self) -> &Shape {
        self.current.shape()
    }

    pub(crate) fn current(&self) -> Arc<Image> {
        self.current.clone()
    }

    /// It must be dropped before the draft is edited again.
    pub(crate) fn draft(&self) -> Option<Arc<Image>> {
        self.draft.clone()
    }

    /// The map of the file's space, with all that has become free by now.
    pub(super) fn space(&mut self) -> Result<&mut Space, Error> {
        if self.space.is_none() {
            self.survey()?;
        }
        let space = self.space.as_mut().expect("it has just been surveyed");
        // Frees wait for the next write, by when most readers have moved on.
        let PendingFrees { image, replaced } = std::mem::take(&mut self.pending_frees);
        space.unpin_the_dead();
        if image.strong_count() > 0 {
            space.pin(image);
        }
        // Counting references orders nothing, and the last reader must be done before any write.
        fence(Ordering::Acquire);
        self.needs_survey |= !replaced.visit(&self.current, |block| space.free(block));
        if std::mem::take(&mut self.needs_survey)
            && let Ok(survey) = Space::survey(&self.current)
        {
            space.correct(&survey);
        }
        Ok(space)
    }

    /// Finds what the current image uses, and the draft that an earlier opening has left.
    fn survey(&mut self) -> Result<(), Error> {
        let mut space =
            Space::survey(&self.current).unwrap_or_else(|_| Space::all_used(&self.current));
        let superblock = self.current.superblock.clone();
        if let Some(catalogue) = superblock.draft {
            let draft = self.image(Superblock { catalogue: Some(catalogue), ..superblock.clone() });
            match draft.and_then(|draft| Ok((Space::survey(&draft)?, draft))) {
                Ok((survey, draft)) => {
                    space.recover_draft(survey);
                    self.draft = Some(draft);
                }
                // Its space is about to be reused, so no later opening may find it.
                Err(_) => _ = self.write_superblock(Superblock { draft: None, ..superblock })?,
            }
        }
        self.space = Some(space);
        Ok(())
    }

    /// Has the next write look for space that damaged blocks have hidden.
    pub(crate) fn survey_soon(&mut self) {
        self.needs_survey = true;
    }

    fn image(&mut self, superblock: Superblock) -> Result<Arc<Image>, DiskError> {
        Ok(Arc::new(Image::new(superblock, self.file.map()?, self.current.source.clone())?))
    }

    /// What is on disk, as far as it may differ from the current image's copy.
    fn superblock(&self) -> Result<Superblock, DiskError> {
        let draft = self.draft.as_ref().and_then(|draft| draft.superblock.catalogue);
        Ok(Superblock { draft, file_bytes: self.file.size()?, ..self.current.superblock.clone() })
    }

    fn write_superblock(&mut self, superblock: Superblock) -> Result<Superblock, Error> {
        self.generation += 1;
        let superblock = Superblock { generation: self.generation, ..superblock };
        // Even a full disk may not be retried from here, since either root could be the durable one.
        superblock.write(&mut *self.file).map_err(|error| Error::Stopped(error.to_string()))?;
        Ok(superblock)
    }

    /// Makes `superblock` durable, and returns the image of one of its catalogues.
    fn commit(
        &mut self,
        superblock: Superblock,
        catalogue: Option<Pointer>,
    ) -> Result<Arc<Image>, Error> {
        let superblock = Superblock { catalogue, ..self.write_superblock(superblock)? };
        self.image(superblock).map_err(|error| Error::Stopped(error.to_string()))
    }

    /// Writes and syncs the blocks that `edit` makes from `image`. If it fails, their space is free again.
    fn write(
        &mut self,
        image: &Image,
        edit: impl FnOnce(&mut Edit<'_>) -> Result<(), DiskError>,
    ) -> Result<Written, Error> {
        self.space()?;
        let space = self.space.as_mut().expect("it has just been surveyed");
        let (faults, staging) = (read_faults(), Staging::new(&mut *self.file, space));
        let (catalogue, replaced) = (image.catalogue.clone(), Replaced::default());
        let mut next = Edit { image, staging, catalogue, replaced };
        // Zeros may have been copied from a block that had passed its checksum.
        let catalogue = edit(&mut next).and_then(|()| next.finish());
        let catalogue =
            catalogue.and_then(|catalogue| image.check_read_faults(faults).map(|()| catalogue));
        let Edit { staging: Staging { written: blocks, .. }, replaced, .. } = next;
        match catalogue {
            Ok(catalogue) => {
                space.end_checkpoint(None);
                self.file.sync()?;
                Ok(Written { catalogue, blocks, replaced })
            }
            Err(error) => {
                space.end_checkpoint(Some(blocks));
                Err(error.into())
            }
        }
    }

    /// Makes the next image durable, and current. After a full disk or damage, all is left as it was.
    pub(crate) fn checkpoint(
        &mut self,
        replay_from: u64,
        edit: impl FnOnce(&mut Edit<'_>) -> Result<(), DiskError>,
    ) -> Result<(), Error> {
        let old = self.current();
        let Written { catalogue, replaced, .. } = self.write(&old, edit)?;
        let catalogue = Some(catalogue);
        self.current =
            self.commit(Superblock { catalogue, replay_from, ..self.superblock()? }, catalogue)?;
        self.pending_frees = PendingFrees { image: Arc::downgrade(&old), replaced };
        Ok(())
    }

    /// Begins a draft, unless there is one.
    pub(crate) fn ensure_draft(&mut self) -> Result<(), Error> {
        self.space()?;
        if self.draft.is_none() {
            self.space()?.fork_draft();
            self.draft = Some(self.current.copy_on(self.file.map()?).into());
        }
        Ok(())
    }

    /// Makes the draft's next image durable.
    pub(crate) fn edit_draft(
        &mut self,
        edit: impl FnOnce(&mut Edit<'_>) -> Result<(), DiskError>,
    ) -> Result<(), Error> {
        let old = self.draft().expect("an import has a draft");
        let Written { catalogue, blocks, replaced } = self.write(&old, edit)?;
        let draft = Some(catalogue);
        self.draft = Some(self.commit(Superblock { draft, ..self.superblock()? }, draft)?);
        let space = self.space()?;
        blocks.into_iter().for_each(|block| space.add_to_draft(block));
        replaced.visit(&old, |block| space.remove_from_draft(block));
        Ok(())
    }

    pub(crate) fn discard_draft(&mut self) -> Result<(), Error> {
        if self.space.is_none() && self.current.superblock.draft.is_none() {
            return Ok(());
        }
        self.space()?;
        if self.draft.take().is_some() {
            self.write_superblock(self.superblock()?)?;
            self.space()?.discard_draft();
            // The draft may have filled the disk.
            self.truncate(u64::MAX)?;
        }
        Ok(())
    }

    /// Makes the draft the current image.
    pub(crate) fn install_draft(&mut self, replay_from: u64) -> Result<(), Error> {
        let old = self.current();
        let catalogue = self.draft.take().expect("an import has a draft").superblock.catalogue;
        let installed =
            self.commit(Superblock { catalogue, replay_from, ..self.superblock()? }, catalogue)?;
        self.space()?.install_draft(Arc::downgrade(&old));
        self.current = installed;
        self.survey_soon();
        Ok(())
    }

    /// Gives up to `bytes_max` of the file's unused end back to the disk. Returns whether there was any.
    pub(super) fn truncate(&mut self, bytes_max: u64) -> Result<bool, Error> {
        let mut size = self.file.size()?;
        let file_bytes =
            file_size_for(self.space()?.end_of_used().max(size.saturating_sub(bytes_max)));
        if file_bytes >= size {
            return Ok(false);
        }
        // An opening takes a file that is shorter than its superblock says for damaged.
        let superblock = Superblock { file_bytes, ..self.superblock()? };
        self.write_superblock(superblock.clone())?;
        self.space()?.on_truncated(file_bytes);
        while size > file_bytes {
            size = file_bytes.max(size.saturating_sub(TRUNCATION_STEP_BYTES));
            self.file.truncate(size)?;
            self.file.sync()?;
        }
        let mut shorter = self.current.copy_on(self.file.map()?);
        shorter.superblock = superblock;
        let shorter = Arc::new(shorter);
        let image = Arc::downgrade(&std::mem::replace(&mut self.current, shorter));
        self.pending_frees = PendingFrees { image, replaced: Replaced::default() };
        Ok(true)
    }
}

fn create(directory: &dyn Directory, shape: Shape, owns_log: bool) -> Result<(), DiskError> {
    let superblock = Superblock {
        generation: 0,
        shape,
        catalogue: None,
        file_bytes: DATA_START,
        owns_log,
        replay_from: 1,
        draft: None,
    };
    superblock.write(&mut *directory.create(NEW_FILE_NAME, Caching::Cached)?)?;
    directory.rename(NEW_FILE_NAME, FILE_NAME)
}
