//! Tables whose owner has a log of its own, and makes them durable by checkpoints.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use hedgerow_disk::{Directory, DiskError};

use crate::error::Fuse;
use crate::transfer::Import;
use crate::trie::{Image, TableChanges, Trie, TrieFile, Update};
use crate::{Error, Options, Table};

fn no_import() -> Error {
    Error::Invalid("no import is under way".into())
}

/// Named tables and a metadata, as they were when they were saved. Clones share them.
#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) image: Arc<Image>,
    tries: Arc<BTreeMap<String, Arc<Trie>>>,
}

/// What tables had changed when they were [frozen](Checkpoint::freeze).
pub struct Changes(Vec<TableChanges>);

impl Checkpoint {
    fn new(image: Arc<Image>) -> Self {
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

    /// The size of the tables, with their index.
    pub fn bytes(&self) -> u64 {
        self.tries.values().map(|trie| trie.bytes()).sum()
    }

    /// The frame of the owner's log from which to go on. It starts as 1.
    pub fn replay_from(&self) -> u64 {
        self.image.replay_from()
    }

    /// What the owner saved beside the tables. It starts empty.
    pub fn note(&self) -> impl Read {
        Metadata::new(&self.image)
    }

    /// The metadata's length.
    pub fn note_bytes(&self) -> u64 {
        self.image.metadata_bytes()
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

/// Reads a checkpoint's note, block by block.
struct Metadata<'a> {
    image: &'a Image,
    next_block: usize,
    rest: &'a [u8],
}

impl<'a> Metadata<'a> {
    fn new(image: &'a Image) -> Self {
        Self { image, next_block: 0, rest: &[] }
    }
}

impl Read for Metadata<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            let block = self.image.metadata_block(self.next_block).map_err(io::Error::other)?;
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
    import: Option<Import>,
    fuse: Fuse,
}

impl Checkpointer {
    /// Opens the store in `directory`, or creates one there. Only the options for a new store
    /// matter.
    pub fn open(directory: Arc<dyn Directory>, options: &Options) -> Result<Self, Error> {
        options.check()?;
        let file = TrieFile::open(directory.clone(), options, false)?;
        let (latest, fuse) = (Checkpoint::new(file.current()), Fuse::default());
        Ok(Self { directory, file, latest, import: None, fuse })
    }

    /// Whether `directory` holds a store.
    pub fn exists(directory: &dyn Directory) -> Result<bool, Error> {
        Ok(TrieFile::exists(directory)?)
    }

    /// The checkpoint that a reopening would find.
    pub fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    /// Makes a new checkpoint durable, in a time that depends on the changes and the metadata. If
    /// the disk is full, nothing has changed and it may be tried again.
    pub fn save(
        &mut self,
        changes: &Changes,
        metadata: &mut dyn Read,
        replay_from: u64,
    ) -> Result<(), Error> {
        let update = Update { tables: &changes.0, metadata, keeps_metadata: false, replay_from };
        self.fuse.guard(|| self.file.checkpoint(update))?;
        self.latest = Checkpoint::new(self.file.current());
        Ok(())
    }

    /// Starts to receive an [`Export`](crate::Export) into a second file, in place of any import
    /// that was under way.
    pub fn begin_import(&mut self) -> Result<(), Error> {
        self.import = None;
        let draft = TrieFile::draft(self.directory.clone(), *self.file.shape(), false)?;
        self.import = Some(Import::new(draft));
        Ok(())
    }

    /// Writes the export's next chunk to disk. Once that was the last, returns the metadata of the
    /// copy. An error ends the import.
    pub fn import(&mut self, chunk: &[u8]) -> Result<Option<impl Read + use<'_>>, Error> {
        let mut import = self.import.take().ok_or_else(no_import)?;
        if let Err(error) = import.feed(chunk) {
            return import.discard().and(Err(error));
        }
        Ok(self.import.insert(import).whole_image().map(Metadata::new))
    }

    /// The import, once it is whole. It must be dropped before that is installed or discarded.
    pub fn imported(&self) -> Option<Checkpoint> {
        self.import.as_ref()?.whole_checkpoint().map(Checkpoint::new)
    }

    /// Deletes what has been imported.
    pub fn discard_import(&mut self) -> Result<(), Error> {
        self.import.take().map_or(Ok(()), Import::discard)
    }

    /// Puts a whole import in place of the store, atomically. Tables must be taken anew.
    pub fn install(&mut self, replay_from: u64) -> Result<(), Error> {
        let draft = self.import.take().ok_or_else(no_import)?.finish(replay_from)?;
        // Once the name may have changed, the old file must not be written.
        let publish = || draft.publish().map_err(|error| Error::Stopped(error.to_string()));
        self.file = self.fuse.guard(publish)?;
        self.latest = Checkpoint::new(self.file.current());
        Ok(())
    }
}
