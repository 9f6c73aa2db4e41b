use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use hedgerow_disk::{Directory, OsDirectory};

use crate::error::Fuse;
use crate::journal::Journal;
use crate::overlay::Overlay;
use crate::snapshot::{Frozen, Layers};
use crate::threads::{Helper, lock};
use crate::trie::{Trie, TrieFile};
use crate::{Batch, Durability, Error, Options, Snapshot};

const BACKGROUND_SYNC_DELAY: Duration = Duration::from_millis(10);

/// A checkpoint needs room for its changes beside what they replace. Keeping them to this
/// fraction of the data keeps the file's size in proportion.
const DATA_BYTES_PER_OVERLAY_BYTE: u64 = 8;

/// Below this, a checkpoint's syncs would cost more than its writes.
const OVERLAY_BYTES_MIN: usize = 1 << 20;

/// An open store, to be shared between threads. Writers take turns; readers wait for nobody.
///
/// Dropping it syncs the log, but only [`Store::flush`] can report a failure to.
pub struct Store {
    shared: Arc<Shared>,
    /// The note of the latest batch that had one. Holding it is the turn to write.
    turn: Mutex<Vec<u8>>,
    checkpointer: Option<Helper>,
    syncer: Option<Helper>,
}

struct Shared {
    options: Options,
    /// A writer replaces it only while nothing is frozen, and a checkpoint only while something is.
    layers: ArcSwap<Layers>,
    file: Mutex<TrieFile>,
    fuse: Fuse,
    journal: Option<Journal>,
}

fn new_overlay(options: &Options, trie: &Trie, first: &Batch) -> Arc<Overlay> {
    let in_proportion = (trie.live_bytes() / DATA_BYTES_PER_OVERLAY_BYTE) as usize;
    // One overlay fills while another is merged, which takes half as much memory again.
    let bytes = in_proportion.max(OVERLAY_BYTES_MIN).min(options.memory_bytes / 5 * 2);
    Arc::new(Overlay::new(bytes, first))
}

impl Store {
    /// Opens the store in `directory`, or creates one there, and locks the directory.
    pub fn open(directory: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        Self::open_in(Arc::new(OsDirectory::lock(directory.as_ref())?), options)
    }

    /// The same on any file system, such as a simulated one.
    pub fn open_in(directory: Arc<dyn Directory>, options: Options) -> Result<Self, Error> {
        options.check()?;
        // The log is made first, so that a store without one has lost it.
        if options.durability != Durability::Checkpoints && !TrieFile::exists(&*directory)? {
            Journal::create(directory.clone(), &options)?;
        }
        let file = TrieFile::open(directory.clone(), &options)?;
        let trie = file.current();
        let (journal, replayed) = match (trie.replay_from(), options.durability) {
            (None, Durability::Checkpoints) => (None, Batch::new()),
            (None, _) => return Err(Error::Invalid("this store was made without a log")),
            (_, Durability::Checkpoints) => {
                return Err(Error::Invalid("this store was made with a log"));
            }
            (Some(from), _) => {
                let (journal, replayed) = Journal::open(directory, from, &options)?;
                (Some(journal), replayed)
            }
        };
        let active = new_overlay(&options, &trie, &replayed);
        active.insert(&replayed, |key| trie.shape().hash(key));

        let turn = Mutex::new(trie.note().to_vec());
        let layers = ArcSwap::from_pointee(Layers { active, frozen: None, trie });
        let Options { threads, durability, .. } = options;
        let shared = Arc::new(Shared {
            options,
            layers,
            file: Mutex::new(file),
            fuse: Fuse::default(),
            journal,
        });
        let sync_soon = |shared: &Shared| {
            std::thread::sleep(BACKGROUND_SYNC_DELAY);
            shared.flush()
        };
        let syncs = threads && durability == Durability::Background;
        Ok(Self {
            checkpointer: threads
                .then(|| Helper::spawn(&shared, Shared::merge_frozen))
                .transpose()?,
            syncer: syncs.then(|| Helper::spawn(&shared, sync_soon)).transpose()?,
            shared,
            turn,
        })
    }

    /// The store as of the last batch whose write has returned, or a later one.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.shared.layers.load_full())
    }

    /// Applies all of `batch` or none of it. Waits if checkpoints have fallen behind.
    pub fn write(&self, batch: &Batch) -> Result<(), Error> {
        batch.check()?;
        self.shared.fuse.check()?;
        let mut note = lock(&self.turn);
        if self.needs_new_overlay(batch) {
            self.freeze(&note, batch)?;
            Helper::wake(self.checkpointer.as_ref());
        }
        match (&self.shared.journal, self.shared.options.durability) {
            (Some(journal), Durability::Synced) => journal.add_synced(batch)?,
            (Some(journal), _) if journal.add_pending(batch)? => Helper::wake(self.syncer.as_ref()),
            _ => {}
        }
        let layers = self.shared.layers.load();
        layers.active.insert(batch, |key| layers.trie.shape().hash(key));
        if let Some(new) = &batch.note {
            note.clone_from(new);
        }
        Ok(())
    }

    fn needs_new_overlay(&self, batch: &Batch) -> bool {
        let active = &self.shared.layers.load().active;
        // Small writes take far more of the log, a block for each sync, than of the overlay.
        let logged = self.shared.journal.as_ref().map_or(0, Journal::bytes_to_replay);
        !active.fits(batch) || logged > 2 * active.capacity_bytes() as u64
    }

    /// Starts a new overlay with room for `next`. The caller has the turn.
    fn freeze(&self, note: &[u8], next: &Batch) -> Result<(), Error> {
        self.shared.merge_frozen()?;
        let old = self.shared.layers.load();
        let replay_from = self.shared.journal.as_ref().map(Journal::take_replay_point);
        let frozen = Some(Frozen { changes: old.active.clone(), replay_from, note: note.to_vec() });
        let active = new_overlay(&self.shared.options, &old.trie, next);
        self.shared.layers.store(Arc::new(Layers { active, frozen, trie: old.trie.clone() }));
        Ok(())
    }

    /// Makes every earlier write durable: in the log, or without one, by a checkpoint.
    pub fn flush(&self) -> Result<(), Error> {
        if self.shared.journal.is_some() { self.shared.flush() } else { self.checkpoint() }
    }

    /// Merges every earlier write into the trie, so that reopening has nothing to replay.
    /// Other threads go on writing meanwhile.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let note = lock(&self.turn);
        self.shared.journal.as_ref().map_or(Ok(()), Journal::seal)?;
        self.freeze(&note, &Batch::new())?;
        drop(note);
        self.shared.merge_frozen()
    }

    /// The latest [note](Batch::note) among the batches of the last checkpoint. Under
    /// [`Durability::Checkpoints`] it says, after opening, just which batches the store holds,
    /// and later, which ones the caller's log need no longer keep.
    pub fn checkpointed_note(&self) -> Vec<u8> {
        self.shared.layers.load().trie.note().to_vec()
    }
}

impl Shared {
    fn flush(&self) -> Result<(), Error> {
        self.journal.as_ref().map_or(Ok(()), Journal::flush)
    }

    /// Returns once nothing is frozen, whether this thread or another did the work.
    fn merge_frozen(&self) -> Result<(), Error> {
        let mut file = lock(&self.file);
        let layers = self.layers.load_full();
        let Some(Frozen { changes, replay_from, note }) = &layers.frozen else { return Ok(()) };
        self.flush()?;
        self.fuse.guard(|| file.checkpoint(changes, *replay_from, note))?;
        let (active, trie) = (layers.active.clone(), file.current());
        self.layers.store(Arc::new(Layers { active, frozen: None, trie }));
        drop(file);
        self.journal.as_ref().zip(*replay_from).map_or(Ok(()), |(journal, from)| journal.trim(from))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        [self.checkpointer.take(), self.syncer.take()].into_iter().flatten().for_each(Helper::stop);
        if let Some(journal) = self.shared.journal.as_ref().filter(|_| !std::thread::panicking()) {
            let _ = journal.seal();
        }
    }
}
