//! The writer of a store whose owner has a log of its own.

use std::io::Read;
use std::sync::Arc;

use hedgerow_disk::Directory;

use crate::error::Fuse;
use crate::transfer::Import;
use crate::trie::{Shrinker, Span, TrieFile};
use crate::{Changes, Checkpoint, Error, Options, Patch, ShrinkProgress, Slack, repair};

/// What a chunk of an import has led to.
pub enum Imported {
    /// More is to come. The export needs this answer for its next chunk.
    Partly(Vec<u8>),
    /// The copy, which must be dropped before it is installed or discarded.
    Wholly(Checkpoint),
}

/// Saves checkpoints, on any thread, while the tables' owner goes on reading and changing them.
///
/// After a crash it opens at the last checkpoint that was saved whole, in a time that does not
/// depend on its size. The owner then replays its log from [`Checkpoint::replay_from`].
///
/// After a full disk or damage nothing has changed, and it may be used again.
pub struct Checkpointer {
    file: TrieFile,
    latest: Checkpoint,
    import: Option<Import>,
    shrinker: Shrinker,
    fuse: Fuse,
}

fn is_harmless(error: &Error) -> bool {
    error.is_disk_full() || error.is_damage() || matches!(error, Error::BadTransfer(_))
}

fn no_import() -> Error {
    Error::Invalid("no import is under way".into())
}

impl Checkpointer {
    /// Opens the store in `directory`, or creates one there. Only the options for a new store
    /// matter.
    pub fn open(directory: Arc<dyn Directory>, options: &Options) -> Result<Self, Error> {
        options.check()?;
        let file = TrieFile::open(directory, options, false)?;
        let latest = Checkpoint::new(file.current());
        Ok(Self {
            file,
            latest,
            import: None,
            shrinker: Shrinker::default(),
            fuse: Fuse::default(),
        })
    }

    /// Whether `directory` holds a store.
    pub fn exists(directory: &dyn Directory) -> Result<bool, Error> {
        Ok(TrieFile::exists(directory)?)
    }

    /// Deletes any store in `directory`, which must not be open.
    pub fn remove(directory: &dyn Directory) -> Result<(), Error> {
        Ok(TrieFile::remove(directory)?)
    }

    /// The checkpoint that a reopening would find.
    pub fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    fn write<T>(
        &mut self,
        work: impl FnOnce(&mut TrieFile, &mut Shrinker) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome =
            self.fuse.guard_unless(is_harmless, || work(&mut self.file, &mut self.shrinker));
        if !Arc::ptr_eq(&self.latest.image, &self.file.current()) {
            self.latest = Checkpoint::new(self.file.current());
        }
        outcome
    }

    /// Makes a new checkpoint durable, in a time that depends on the changes and the metadata.
    pub fn save(
        &mut self,
        changes: &Changes,
        metadata: &mut dyn Read,
        replay_from: u64,
    ) -> Result<(), Error> {
        self.write(|file, _| {
            file.checkpoint(replay_from, |edit| {
                changes.0.iter().try_for_each(|table| match table.removed.is_empty() {
                    true => edit.change(table),
                    false => edit.discard(table),
                })?;
                edit.clear_metadata();
                edit.append_metadata(metadata)
            })
        })
        .inspect_err(|error| {
            if error.is_damage() {
                self.locate_damage(changes);
            }
        })?;
        if changes.0.iter().any(|table| !table.removed.is_empty()) {
            self.shrinker.on_repaired();
        }
        for table in &changes.0 {
            self.latest.trie(&table.name).prepare_shortcuts(table.overlay.horizon());
        }
        Ok(())
    }

    /// Makes known the blocks that keep `changes` from being saved.
    fn locate_damage(&self, changes: &Changes) {
        for table in &changes.0 {
            let trie = self.latest.trie(&table.name).hiding(&table.removed);
            if !table.removed.is_empty() {
                trie.locate_damage(Span::ALL.hashes());
            }
            table
                .overlay
                .sorted()
                .into_iter()
                .for_each(|(hash, _)| trie.locate_damage(hash..=hash));
        }
    }

    /// Takes one step towards a file within `slack`, for about `step_bytes` of work. Tables must be rebased on the
    /// latest checkpoint, which holds what the last one did.
    pub fn shrink(&mut self, slack: Slack, step_bytes: u64) -> Result<ShrinkProgress, Error> {
        self.write(|file, shrinker| shrinker.step(file, slack, step_bytes))
    }

    /// Puts sound blocks in the place of damaged ones. Tables must be rebased on the latest checkpoint.
    pub fn patch(&mut self, patches: &[Patch]) -> Result<(), Error> {
        let tables = repair::changes_for(&self.latest, patches);
        let replay_from = self.latest.replay_from();
        self.shrinker.on_repaired();
        self.write(|file, _| {
            file.checkpoint(replay_from, |edit| tables.iter().try_for_each(|it| edit.restore(it)))?;
            file.survey_soon();
            Ok(())
        })
    }

    /// Starts to receive an [`Export`](crate::Export). It is written beside the latest checkpoint, and shares what has
    /// not changed with that, or with an earlier import that was interrupted.
    pub fn begin_import(&mut self) -> Result<(), Error> {
        self.import = None;
        self.write(|file, _| file.ensure_draft())?;
        self.import = Some(Import::default());
        Ok(())
    }

    /// Writes the export's next chunk to disk. An error interrupts the import.
    pub fn import(&mut self, chunk: &[u8]) -> Result<Imported, Error> {
        let mut import = self.import.take().ok_or_else(no_import)?;
        let answer = self.write(|file, _| import.feed(chunk, file))?;
        self.import = Some(import);
        Ok(self.imported().map_or(Imported::Partly(answer), Imported::Wholly))
    }

    /// The import, once it is whole. It must be dropped before that is installed or discarded.
    pub fn imported(&self) -> Option<Checkpoint> {
        let is_whole = self.import.as_ref().is_some_and(Import::is_whole);
        self.file.draft().filter(|_| is_whole).map(Checkpoint::new)
    }

    /// Frees the space of what has been imported, even by an earlier opening.
    pub fn discard_import(&mut self) -> Result<(), Error> {
        self.import = None;
        self.write(|file, _| file.discard_draft())
    }

    /// Puts a whole import in place of the store, atomically. Tables must be taken anew.
    pub fn install(&mut self, replay_from: u64) -> Result<(), Error> {
        if !self.import.take().ok_or_else(no_import)?.is_whole() {
            return Err(Error::BadTransfer("it was cut short"));
        }
        self.shrinker.on_repaired();
        self.write(|file, _| file.install_draft(replay_from))
    }
}
