//! The power fails at every step of a workload, and again during recovery.

use std::sync::Arc;

use hedgerow_disk::{BLOCK_BYTES, Caching, Directory, DiskError, File, Mapping, MemoryDirectory};
use hedgerow_store::{Durability, Store};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::{Model, contents, options, random_batch};

const BATCHES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sync {
    Directory,
    Log,
    TrieBlocks,
    FirstSuperblock,
}

/// A disk that skips one kind of sync.
struct Careless(MemoryDirectory, Option<Sync>);

struct CarelessFile {
    file: Box<dyn File>,
    skipped: Option<Sync>,
    is_trie: bool,
    last_write: Option<Sync>,
}

impl Careless {
    fn wrap(&self, name: &str, file: Box<dyn File>) -> Box<dyn File> {
        Box::new(CarelessFile {
            file,
            skipped: self.1,
            is_trie: name.starts_with("store"),
            last_write: None,
        })
    }
}

impl Directory for Careless {
    fn sync(&self) -> Result<(), DiskError> {
        if self.1 == Some(Sync::Directory) { Ok(()) } else { self.0.sync() }
    }

    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        Ok(self.wrap(name, self.0.create(name, caching)?))
    }

    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        Ok(self.wrap(name, self.0.open(name, caching)?))
    }

    fn list(&self) -> Result<Vec<String>, DiskError> {
        self.0.list()
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), DiskError> {
        self.0.rename(from, to)
    }

    fn remove(&self, name: &str) -> Result<(), DiskError> {
        self.0.remove(name)
    }

    fn path(&self, name: &str) -> String {
        self.0.path(name)
    }

    fn space(&self) -> Option<hedgerow_disk::DiskSpace> {
        self.0.space()
    }
}

impl File for CarelessFile {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        self.last_write = match (self.is_trie, offset as usize) {
            (false, _) => Some(Sync::Log),
            (true, 0) => Some(Sync::FirstSuperblock),
            (true, BLOCK_BYTES) => None,
            (true, _) => Some(Sync::TrieBlocks),
        };
        self.file.write_at(offset, bytes)
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        if self.skipped.is_some() && self.skipped == self.last_write {
            Ok(())
        } else {
            self.file.sync()
        }
    }

    fn truncate(&mut self, size: u64) -> Result<(), DiskError> {
        self.file.truncate(size)
    }

    fn allocate(&mut self, size: u64) -> Result<(), DiskError> {
        self.file.allocate(size)
    }

    fn size(&self) -> Result<u64, DiskError> {
        self.file.size()
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        self.file.read_at(offset, buffer)
    }

    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError> {
        self.file.map()
    }
}

/// Runs the workload until the disk dies. Returns the contents after each batch that was begun,
/// and how many of those were promised to be durable.
fn work(disk: Careless, durability: Durability, seed: u64) -> (Vec<Model>, usize) {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (mut states, mut promised) = (vec![Model::new()], 0);
    let Ok(store) = Store::open_in(Arc::new(disk), options(durability)) else { return (states, 0) };
    for number in 1..=BATCHES {
        states.push(states[number - 1].clone());
        let batch = random_batch(&mut states[number], 0.3, rng);
        let flushes = rng.random_bool(0.2);
        if store.write(&batch).is_err() || (flushes && store.flush().is_err()) {
            break;
        }
        if flushes || durability == Durability::Synced {
            promised = number;
        }
    }
    (states, promised)
}

fn copy_to_real_files(disk: &MemoryDirectory) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for name in disk.list().unwrap() {
        let mut file = disk.open(&name, Caching::Cached).unwrap();
        let mut bytes = vec![0; file.size().unwrap() as usize];
        file.read_at(0, &mut bytes).unwrap();
        std::fs::write(directory.path().join(name), bytes).unwrap();
    }
    directory
}

/// Returns how many steps the workload has.
fn crash_at_every_step(
    durability: Durability,
    skipped: Option<Sync>,
    seed: u64,
) -> Result<u32, String> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    for steps in 0.. {
        let disk = MemoryDirectory::default();
        disk.fail_after(Some(steps));
        let (states, promised) = work(Careless(disk.clone(), skipped), durability, seed);
        let has_finished = disk.sync().is_ok() && states.len() > BATCHES;
        if rng.random_bool(0.8) {
            disk.lose_power(rng);
        }
        disk.fail_after(Some(rng.random_range(0..12)));
        drop(Store::open_in(Arc::new(disk.clone()), options(durability)));
        disk.lose_power(rng);
        disk.fail_after(None);

        let real = (steps % 8 == 0).then(|| copy_to_real_files(&disk));
        let recover = || {
            let store = match &real {
                Some(real) => Store::open(real, options(durability))?,
                None => Store::open_in(Arc::new(disk), options(durability))?,
            };
            store.snapshot().verify()?;
            contents(&store.snapshot())
        };
        let found = recover().map_err(|error| format!("step {steps}: {error}"))?;
        if !states[promised..].contains(&found) {
            return Err(format!(
                "step {steps}: not the contents after batch {promised} or a later one"
            ));
        }
        if has_finished {
            return Ok(steps);
        }
    }
    unreachable!("the workload ends")
}

#[test]
fn the_store_recovers_whole_batches_and_all_that_it_promised() {
    for durability in [Durability::Synced, Durability::Background] {
        for seed in 0..6 {
            let steps = crash_at_every_step(durability, None, seed);
            assert!(matches!(steps, Ok(30..)), "{durability:?}, seed {seed}: {steps:?}");
        }
    }
}

#[test]
fn removing_any_needed_sync_is_noticed() {
    for sync in [Sync::Directory, Sync::Log, Sync::TrieBlocks, Sync::FirstSuperblock] {
        let is_noticed = |seed| crash_at_every_step(Durability::Synced, Some(sync), seed).is_err();
        assert!((0..200).any(is_noticed), "{sync:?}");
    }
}
