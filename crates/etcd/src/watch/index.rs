//! Finds the watchers of a key without looking at all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::WatcherId;

/// Longer prefixes are cut to this, so a key takes at most this many lookups.
const PREFIX_BYTES_MAX: usize = 128;

/// Watchers by what all their keys start with.
#[derive(Default)]
pub(super) struct Index {
    by_length: BTreeMap<usize, foldhash::HashMap<Vec<u8>, BTreeSet<WatcherId>>>,
}

impl Index {
    pub(super) fn set(&mut self, prefix: &[u8], watcher: WatcherId, is_in: bool) {
        let prefix = &prefix[..prefix.len().min(PREFIX_BYTES_MAX)];
        let prefixes = self.by_length.entry(prefix.len()).or_default();
        let watchers = prefixes.entry(prefix.into()).or_default();
        _ = if is_in { watchers.insert(watcher) } else { watchers.remove(&watcher) };
        if watchers.is_empty() {
            prefixes.remove(prefix);
        }
        if prefixes.is_empty() {
            self.by_length.remove(&prefix.len());
        }
    }

    /// All that watch `key`, and maybe others.
    pub(super) fn candidates(&self, key: &[u8]) -> impl Iterator<Item = WatcherId> {
        let lengths = self.by_length.range(..=key.len());
        lengths.filter_map(|(&length, prefixes)| prefixes.get(&key[..length])).flatten().copied()
    }
}
