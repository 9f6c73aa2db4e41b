//! Whether the keys that this member's clients watch have been created.
//!
//! The keyspace keeps nothing of a removed key. So of a key that was absent at WATCH and is absent at EXEC, it often
//! cannot tell whether it has come and gone. The watcher's own member has seen every change, and settles that doubt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use super::{ConnectionRegistry, lock};
use crate::keyspace::{DbIndex, Watch};

/// The member's votes wait while the lock is held.
const KEYS_PER_LOCK: usize = 256;

/// Stands for one key of one database.
type KeyDigest = u128;

fn digest(db: DbIndex, key: &[u8]) -> KeyDigest {
    let hash = blake3::Hasher::new().update(&[db]).update(key).finalize();
    KeyDigest::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}

/// One key that is watched.
#[derive(Debug, Default)]
struct Watched {
    watchers: usize,
    /// Its database's version after the key was last created, or zero.
    created_version: u64,
}

/// All of them.
#[derive(Debug, Default)]
pub(super) struct WatchedKeys {
    keys: BTreeMap<KeyDigest, Watched>,
    /// How often the member may have missed changes.
    pub(super) gaps: u64,
}

impl WatchedKeys {
    pub(super) fn on_created(&mut self, db: DbIndex, key: &[u8], version: u64) {
        if let Some(watched) = self.keys.get_mut(&digest(db, key)) {
            watched.created_version = version;
        }
    }
}

/// Keeps one connection's keys among them for as long as it lives.
#[derive(Debug)]
pub(crate) struct WatchGuard {
    registry: Arc<ConnectionRegistry>,
    keys: Vec<KeyDigest>,
    gaps_before: u64,
}

impl WatchGuard {
    pub(crate) fn new(registry: Arc<ConnectionRegistry>) -> Self {
        let gaps_before = lock(&registry.entries).watched.gaps;
        Self { registry, keys: Vec::new(), gaps_before }
    }

    /// It must come before the WATCH is sent.
    pub(crate) fn add(&mut self, db: DbIndex, keys: &[&[u8]]) {
        let first_new = self.keys.len();
        self.keys.extend(keys.iter().map(|key| digest(db, key)));
        for digests in self.keys[first_new..].chunks(KEYS_PER_LOCK) {
            let watched = &mut lock(&self.registry.entries).watched;
            digests
                .iter()
                .for_each(|&digest| watched.keys.entry(digest).or_default().watchers += 1);
            self.registry.has_watchers.store(true, Release);
        }
    }

    /// How many keys it has been given, counting repeats.
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether the member knows that `key` has not been created since it was watched.
    pub(crate) fn has_stayed_absent(&self, key: &[u8], watch: Watch) -> bool {
        let digest = digest(watch.db, key);
        let watched = &lock(&self.registry.entries).watched;
        watched.gaps == self.gaps_before
            && watched.keys.get(&digest).is_some_and(|it| it.created_version <= watch.version)
    }
}

impl Drop for WatchGuard {
    fn drop(&mut self) {
        for digests in self.keys.chunks(KEYS_PER_LOCK) {
            let keys = &mut lock(&self.registry.entries).watched.keys;
            for digest in digests {
                let watched = keys.get_mut(digest).expect("it was added");
                watched.watchers -= 1;
                if watched.watchers == 0 {
                    keys.remove(digest);
                }
            }
            self.registry.has_watchers.store(!keys.is_empty(), Release);
        }
    }
}
