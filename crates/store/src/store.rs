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
use crate::trie::{Shrinker, Slack, TableChanges, Trie, TrieFile};
use crate::{Batch, Durability, Error, Options, Snapshot};

/// The name of a store's one table.
const TABLE: &str = "";

const BACKGROUND_SYNC_DELAY: Duration = Duration::from_millis(10);

/// A checkpoint needs room for its changes beside what they replace. Keeping them to this
/// fraction of the data keeps the file's size in proportion.
const DATA_BYTES_PER_OVERLAY_BYTE: u64 = 8;

/// A file with no more unused space than this never shrinks.
const SLACK_BYTES_MIN: u64 = 32 << 20;

/// An open store, to be shared between threads. Writers take turns; readers wait for nobody.
///
/// Dropping it syncs the log, but only [`Store::flush`] can report a failure to.
pub struct Store {
    shared: Arc<Shared>,
    /// Holding it is the turn to write.
    turn: Mutex<()>,
    checkpointer: Option<Helper>,
    syncer: Option<Helper>,
}

impl std::fmt::Debug for Store {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Store").finish_non_exhaustive()
    }
}

/// What a store shares with its threads.
struct Shared {
    options: Options,
    /// A writer replaces it only while nothing is frozen, and a checkpoint only while something is.
    layers: ArcSwap<Layers>,
    file: Mutex<(TrieFile, Shrinker)>,
    fuse: Fuse,
    journal: Journal,
}

fn overlay_capacity(options: &Options, trie: &Trie) -> usize {
    let in_proportion = (trie.bytes() / DATA_BYTES_PER_OVERLAY_BYTE) as usize;
    // One overlay fills while another is merged, which takes half as much memory again.
    in_proportion.max(options.checkpoint_bytes_min).min(options.memory_bytes / 5 * 2)
}

impl Store {
    /// Opens the store in `directory`, or creates one there, and locks the directory.
    pub fn open(directory: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        Self::open_in(Arc::new(OsDirectory::lock(directory.as_ref())?), options)
    }

    /// Opens a store on any file system, such as a simulated one. No snapshot of an earlier opening
    /// may be left.
    #[doc(hidden)]
    pub fn open_in(directory: Arc<dyn Directory>, options: Options) -> Result<Self, Error> {
        options.check()?;
        // The log is made first, so that a store without one has lost it.
        if !TrieFile::exists(&*directory)? {
            Journal::create(directory.clone(), &options)?;
        }
        let file = TrieFile::open(directory.clone(), &options, true)?;
        let trie = Arc::new(Trie::new(file.current(), TABLE));
        let (journal, replayed) = Journal::open(directory, trie.image.replay_from(), &options)?;
        let active = Arc::new(Overlay::new(replayed.changes().count()));
        active.append(&replayed, |key| file.shape().hash(key));

        let capacity_bytes = overlay_capacity(&options, &trie);
        let layers = ArcSwap::from_pointee(Layers { active, capacity_bytes, frozen: None, trie });
        let Options { threads, durability, .. } = options;
        let shared = Arc::new(Shared {
            options,
            layers,
            file: Mutex::new((file, Shrinker::default())),
            fuse: Fuse::default(),
            journal,
        });
        let sync_soon = |shared: &Shared| {
            std::thread::sleep(BACKGROUND_SYNC_DELAY);
            shared.journal.flush()
        };
        let syncs = threads && durability == Durability::Background;
        Ok(Self {
            checkpointer: threads
                .then(|| Helper::spawn(&shared, Shared::merge_frozen))
                .transpose()?,
            syncer: syncs.then(|| Helper::spawn(&shared, sync_soon)).transpose()?,
            shared,
            turn: Mutex::default(),
        })
    }

    /// The store as of the last batch whose write has returned, or a later one.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.shared.layers.load())
    }

    /// Applies all of `batch` or none of it. Waits if checkpoints have fallen behind.
    pub fn write(&self, batch: &Batch) -> Result<(), Error> {
        batch.check()?;
        self.shared.fuse.check()?;
        let _turn = lock(&self.turn);
        if self.needs_new_overlay() {
            self.freeze()?;
            Helper::wake(self.checkpointer.as_ref());
        }
        let Shared { options, journal, layers, .. } = &*self.shared;
        match options.durability {
            Durability::Synced => journal.add_synced(batch)?,
            _ if journal.add_pending(batch)? => Helper::wake(self.syncer.as_ref()),
            _ => {}
        }
        let layers = layers.load();
        layers.active.append(batch, |key| layers.trie.image.shape().hash(key));
        Ok(())
    }

    fn needs_new_overlay(&self) -> bool {
        let Layers { active, capacity_bytes, .. } = &**self.shared.layers.load();
        // Small writes take far more of the log, a block for each sync, than of the overlay.
        active.bytes().max(self.shared.journal.bytes_to_replay() as usize / 2) > *capacity_bytes
    }

    /// Starts a new overlay. The caller has the turn.
    fn freeze(&self) -> Result<(), Error> {
        self.shared.merge_frozen()?;
        let Layers { active, trie, .. } = &**self.shared.layers.load();
        let replay_from = self.shared.journal.take_replay_point();
        self.shared.layers.store(Arc::new(Layers {
            active: Arc::new(Overlay::new(active.horizon())),
            capacity_bytes: overlay_capacity(&self.shared.options, trie),
            frozen: Some(Frozen { changes: active.clone(), replay_from }),
            trie: trie.clone(),
        }));
        Ok(())
    }

    /// Makes every earlier write durable.
    pub fn flush(&self) -> Result<(), Error> {
        self.shared.journal.flush()
    }

    /// Merges every earlier write into the trie, so that reopening has nothing to replay.
    /// Other threads go on writing meanwhile.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let turn = lock(&self.turn);
        self.shared.journal.seal()?;
        self.freeze()?;
        drop(turn);
        self.shared.merge_frozen()
    }
}

impl Shared {
    /// Returns once nothing is frozen, whether this thread or another did the work.
    fn merge_frozen(&self) -> Result<(), Error> {
        let mut writer = lock(&self.file);
        let (file, shrinker) = &mut *writer;
        let layers = self.layers.load_full();
        let Some(Frozen { ref changes, replay_from }) = layers.frozen else { return Ok(()) };
        self.journal.seal()?;
        // This comes first, since the space that the last checkpoint has freed is no longer being read by now.
        let room = 2 * layers.capacity_bytes as u64;
        let slack = Slack { percent: Slack::USUAL_PERCENT, bytes: SLACK_BYTES_MIN.max(2 * room) };
        // A step that fails is simply left out, unless it has blown the fuse.
        let _ = self.fuse.guard(|| shrinker.step(file, slack, room));
        let changes = TableChanges::new(TABLE, changes.clone());
        self.fuse.guard(|| file.checkpoint(replay_from, |edit| edit.change(&changes)))?;
        let (active, trie) = (layers.active.clone(), Arc::new(Trie::new(file.current(), TABLE)));
        self.layers.store(Arc::new(Layers { active, frozen: None, trie, ..*layers }));
        drop(writer);
        self.journal.trim(replay_from)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        [self.checkpointer.take(), self.syncer.take()].into_iter().flatten().for_each(Helper::stop);
        if !std::thread::panicking() {
            let _ = self.shared.journal.seal();
        }
    }
}
