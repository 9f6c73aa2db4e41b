//! Tables whose owner has a log of its own, and makes them durable by checkpoints.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::{ControlFlow, Range, RangeInclusive};
use std::sync::Arc;

use crate::trie::{Image, TableChanges, Trie};
use crate::{Damage, Error, Record, Slack, Table};

/// Named tables and a metadata, as they were when they were saved. Clones share them.
#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) image: Arc<Image>,
    tries: Arc<BTreeMap<String, Arc<Trie>>>,
}

/// What tables had changed when they were [frozen](Checkpoint::freeze).
pub struct Changes(pub(crate) Vec<TableChanges>);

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

    /// Whether the store was made with this [hash key](crate::Options::hash_key).
    pub fn has_hash_key(&self, hash_key: [u8; 16]) -> bool {
        self.image.shape().hash_key == hash_key
    }

    /// The file, for messages.
    pub fn path(&self) -> String {
        self.image.path()
    }

    /// The size of its file, when it was saved.
    pub fn file_bytes(&self) -> u64 {
        self.image.file_bytes()
    }

    /// Whether its file should [shrink](crate::Checkpointer::shrink).
    pub fn exceeds(&self, slack: Slack) -> bool {
        self.image.exceeds(slack)
    }

    /// Shows `visit` a table's records within `hashes` in order, and any damage in the place of those that it hides.
    pub fn inspect(
        &self,
        table: &str,
        hashes: RangeInclusive<u64>,
        mut visit: impl FnMut(Result<Record<'_>, Damage>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.trie(table).inspect(&hashes, &mut |found| visit(found))
    }

    /// The damaged blocks that anyone has met. Those that this checkpoint does not hold are forgotten,
    /// so it should be the latest.
    pub fn known_damage(&self) -> Vec<Damage> {
        let known = self.image.known_damage();
        let (held, gone) = known.all().into_iter().partition::<Vec<_>, _>(|it| self.holds(it));
        gone.iter().for_each(|damage| known.forget(damage));
        held
    }

    /// Whether it leads to that block. No key can change behind a damaged block, so between two checkpoints that
    /// hold it, its keys have been the same throughout.
    pub fn holds(&self, damage: &Damage) -> bool {
        self.trie(&damage.table).holds(damage)
    }

    /// Where the tables' blocks are in the file, for tests that damage them.
    pub fn table_blocks(&self) -> Vec<Range<u64>> {
        self.image.table_blocks()
    }

    /// Likewise for all its other blocks.
    pub fn metadata_blocks(&self) -> Vec<Range<u64>> {
        self.image.metadata_blocks()
    }

    /// Reads the blocks that belong to no table. Each checkpoint writes them anew.
    pub fn has_sound_metadata(&self) -> bool {
        self.image.has_sound_metadata()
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
