//! Tables whose owner has a log of its own, and makes them durable by checkpoints.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use hedgerow_disk::{Directory, DiskError};

use crate::error::Fuse;
use crate::trie::{Image, TableChanges, Trie, TrieFile, Update};
use crate::{Error, Import, Options, Table};

/// Named tables and a note, as they were when they were saved. Clones share them.
#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) image: Arc<Image>,
    tries: Arc<BTreeMap<String, Arc<Trie>>>,
}

/// What tables had changed when they were [frozen](Checkpoint::freeze).
pub struct Changes(Vec<TableChanges>);

impl Checkpoint {
    pub(crate) fn new(image: Arc<Image>) -> Self {
        let trie = |name: &str| (name.to_owned(), Arc::new(Trie::new(image.clone(), name)));
        Self { tries: Arc::new(image.table_names().map(trie).collect()), image }
    }

    pub(crate) fn trie(&self, name: &str) -> Arc<Trie> {
        let blank = || Arc::new(Trie::new(self.image.clone(), name));
        self.tries.get(name).cloned().unwrap_or_else(blank)
    }

    /// The table called `name`, which is empty if there is none.
    pub fn table(&self, name: &str) -> Table {
        Table::over(self.trie(name))
    }

    /// Each table's name, and how many keys it has.
    pub fn tables(&self) -> impl Iterator<Item = (&str, u64)> {
        self.tries.iter().map(|(name, trie)| (&**name, trie.keys()))
    }

    /// The frame of the owner's log from which to go on. It starts as 1.
    pub fn replay_from(&self) -> u64 {
        self.image.replay_from()
    }

    /// What the owner saved beside the tables. It starts empty.
    pub fn note(&self) -> impl Read {
        Note { image: &self.image, next_block: 0, rest: &[] }
    }

    /// The note's length.
    pub fn note_bytes(&self) -> u64 {
        self.image.note_bytes()
    }

    /// Takes the changes of tables that came from this checkpoint or were rebased on it. They go
    /// on showing them, and take more, but must be rebased before they are frozen again.
    pub fn freeze<'a>(
        &self,
        tables: impl IntoIterator<Item = (&'a str, &'a mut Table)>,
    ) -> Changes {
        let freeze = |(name, table): (&str, &mut Table)| table.freeze(name, self.image.shape());
        Changes(tables.into_iter().map(freeze).collect())
    }

    /// Lets tables forget their frozen changes, which this checkpoint was saved with.
    pub fn rebase<'a>(&self, tables: impl IntoIterator<Item = (&'a str, &'a mut Table)>) {
        tables.into_iter().for_each(|(name, table)| table.rebase(self.trie(name)));
    }

    /// Whether the store was made with this [hash key](Options::hash_key).
    pub fn has_hash_key(&self, hash_key: [u8; 16]) -> bool {
        self.image.shape().hash_key == hash_key
    }

    /// The file, for messages.
    pub fn path(&self) -> String {
        self.image.path()
    }

    /// The first damage that anyone has met in this checkpoint's file, whatever they made of it.
    pub fn damage(&self) -> Option<DiskError> {
        self.image.known_damage()
    }

    /// Reads every block, and fails at the first damage.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.image.verify()?)
    }
}

struct Note<'a> {
    image: &'a Image,
    next_block: usize,
    rest: &'a [u8],
}

impl Read for Note<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            let block = self.image.note_block(self.next_block).map_err(io::Error::other)?;
            (self.rest, self.next_block) = (block.unwrap_or_default(), self.next_block + 1);
        }
        self.rest.read(buffer)
    }
}

/// Saves checkpoints, on any thread, while the tables' owner goes on reading and changing them.
///
/// After a crash it opens at the last checkpoint that was saved whole, in a time that does not
/// depend on its size. The owner then replays its log from [`Checkpoint::replay_from`].
pub struct Checkpointer {
    directory: Arc<dyn Directory>,
    file: TrieFile,
    latest: Checkpoint,
    fuse: Fuse,
}

impl Checkpointer {
    /// Opens the store in `directory`, or creates one there. Only the options for a new store
    /// matter.
    pub fn open(directory: Arc<dyn Directory>, options: &Options) -> Result<Self, Error> {
        options.check()?;
        let file = TrieFile::open(directory.clone(), options, false)?;
        Ok(Self { directory, latest: Checkpoint::new(file.current()), file, fuse: Fuse::default() })
    }

    /// Whether `directory` holds a store.
    pub fn exists(directory: &dyn Directory) -> Result<bool, Error> {
        Ok(TrieFile::exists(directory)?)
    }

    /// The checkpoint that a reopening would find.
    pub fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    /// Makes a new checkpoint durable, in a time that depends on the changes and the note. If
    /// the disk is full, nothing has changed and it may be tried again.
    pub fn save(
        &mut self,
        changes: &Changes,
        note: &mut dyn Read,
        replay_from: u64,
    ) -> Result<(), Error> {
        let update = Update { tables: &changes.0, note, keeps_note: false, replay_from };
        self.fuse.guard(|| self.file.checkpoint(update))?;
        self.latest = Checkpoint::new(self.file.current());
        Ok(())
    }

    /// Starts to receive an [`Export`](crate::Export), into a second file. One at a time.
    pub fn import(&self) -> Result<Import, Error> {
        Ok(Import::new(TrieFile::draft(self.directory.clone(), *self.file.shape(), false)?))
    }

    /// Puts a whole import in place of the store, atomically. Tables must be taken anew.
    pub fn install(&mut self, import: Import, replay_from: u64) -> Result<(), Error> {
        let draft = import.finish(replay_from)?;
        // Once the name may have changed, the old file must not be written.
        let publish = || draft.publish().map_err(|error| Error::Stopped(error.to_string()));
        self.file = self.fuse.guard(publish)?;
        self.latest = Checkpoint::new(self.file.current());
        Ok(())
    }
}
