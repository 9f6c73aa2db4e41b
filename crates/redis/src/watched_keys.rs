//! Whether the keys that this member's clients watch have been created. None of it is replicated.
//!
//! The keyspace keeps nothing of a removed key. So of a key that was absent at WATCH and is absent at EXEC, it often
//! cannot tell whether it has come and gone. The watcher's own member has seen every change, and settles that doubt.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::keyspace::{DATABASES, DbIndex, Watch};

/// The member's votes wait while the lock is held.
const KEYS_PER_LOCK: usize = 256;

/// Stands for a key, which may be too long to compare under the lock.
type KeyDigest = u128;

fn digest(key: &[u8]) -> KeyDigest {
    KeyDigest::from_le_bytes(*blake3::hash(key).as_bytes().first_chunk().expect("a hash is longer"))
}

/// One key that is watched.
#[derive(Debug)]
struct Watched {
    key: Arc<[u8]>,
    watchers: usize,
    /// Its database's version after the key was last created, or zero.
    created_version: u64,
}

/// The watched keys of one database.
#[derive(Debug, Default)]
struct OfDatabase {
    keys: BTreeMap<KeyDigest, Watched>,
    /// How often the member may have missed changes.
    gaps: u64,
}

/// All the keys that a member's clients watch.
#[derive(Debug, Default)]
pub(crate) struct WatchedKeys {
    databases: Mutex<[OfDatabase; DATABASES]>,
    /// It spares the lock.
    has_any: AtomicBool,
}

impl WatchedKeys {
    fn databases(&self) -> MutexGuard<'_, [OfDatabase; DATABASES]> {
        self.databases.lock().expect("no holder of the lock panics")
    }

    /// A key is added before its WATCH is sent, so every change that follows the WATCH sees this.
    #[inline]
    pub(crate) fn has_any(&self) -> bool {
        self.has_any.load(Acquire)
    }

    /// Those of `db`, unless `affords` refuses one.
    pub(crate) fn list(
        &self,
        db: DbIndex,
        mut affords: impl FnMut(&[u8]) -> bool,
    ) -> Option<Vec<Arc<[u8]>>> {
        let keys = &self.databases()[usize::from(db)].keys;
        keys.values().map(|it| affords(&it.key).then(|| it.key.clone())).collect()
    }

    pub(crate) fn on_created(&self, db: DbIndex, key: &[u8], version: u64) {
        let digest = digest(key);
        if let Some(watched) = self.databases()[usize::from(db)].keys.get_mut(&digest) {
            watched.created_version = version;
        }
    }

    /// Any key of `db` may have come and gone.
    pub(crate) fn on_gap(&self, db: DbIndex) {
        self.databases()[usize::from(db)].gaps += 1;
    }
}

/// Keeps one connection's keys among them for as long as it lives.
#[derive(Debug)]
pub(crate) struct WatchGuard {
    all: Arc<WatchedKeys>,
    keys: Vec<(DbIndex, KeyDigest)>,
    key_bytes: usize,
    gaps_before: [u64; DATABASES],
}

impl WatchGuard {
    pub(crate) fn new(all: Arc<WatchedKeys>) -> Self {
        let gaps_before = all.databases().each_ref().map(|it| it.gaps);
        Self { all, keys: Vec::new(), key_bytes: 0, gaps_before }
    }

    /// It must come before the WATCH is sent.
    pub(crate) fn add(&mut self, db: DbIndex, keys: &[&[u8]]) {
        for keys in keys.chunks(KEYS_PER_LOCK) {
            let copies = Vec::from_iter(keys.iter().map(|&key| (digest(key), Arc::from(key))));
            let watched = &mut self.all.databases()[usize::from(db)].keys;
            for (digest, key) in copies {
                let new = Watched { key, watchers: 0, created_version: 0 };
                self.keys.push((db, digest));
                self.key_bytes += new.key.len();
                watched.entry(digest).or_insert(new).watchers += 1;
            }
            self.all.has_any.store(true, Release);
        }
    }

    /// How many keys it has been given, counting repeats.
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// How long those are together.
    pub(crate) fn key_bytes(&self) -> usize {
        self.key_bytes
    }

    /// Whether the member knows that `key` has not been created since it was watched.
    pub(crate) fn has_stayed_absent(&self, key: &[u8], watch: Watch) -> bool {
        let (digest, db) = (digest(key), usize::from(watch.db));
        let OfDatabase { keys, gaps } = &self.all.databases()[db];
        *gaps == self.gaps_before[db]
            && keys.get(&digest).is_some_and(|it| it.created_version <= watch.version)
    }
}

impl Drop for WatchGuard {
    fn drop(&mut self) {
        for keys in self.keys.chunks(KEYS_PER_LOCK) {
            let mut databases = self.all.databases();
            for (db, digest) in keys {
                let keys = &mut databases[usize::from(*db)].keys;
                let watched = keys.get_mut(digest).expect("it was added");
                watched.watchers -= 1;
                if watched.watchers == 0 {
                    keys.remove(digest);
                }
            }
            self.all.has_any.store(databases.iter().any(|it| !it.keys.is_empty()), Release);
        }
    }
}
