//! The keys, their values and their deadlines.

mod snapshot;

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashTable;
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use crate::program::Watch;

/// Milliseconds of log time since the Unix epoch.
pub(crate) type Millis = i64;

/// Keys are spread over shards by the top bits of their hash. A snapshot shares the shards, and
/// a write copies only the one that it touches.
const SHARD_BITS: u32 = 12;

/// A cursor is this many top bits of a hash, so that clients can hold it in a double.
const CURSOR_BITS: u32 = 48;

/// How many expired keys one batch sweeps away. The others are invisible while they wait.
const SWEEP_KEYS_MAX: usize = 1024;

type Bytes = SmallVec<[u8; 16]>;
type Shard = Arc<HashTable<Slot>>;

#[derive(Clone, Debug)]
struct Slot {
    key: Bytes,
    value: Bytes,
    /// `Millis::MIN` for none.
    deadline: Millis,
    version: u64,
}

/// A live key's contents.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry<'a> {
    pub(crate) value: &'a [u8],
    /// The last millisecond of its life.
    pub(crate) deadline: Option<Millis>,
}

impl Slot {
    fn deadline(&self) -> Option<Millis> {
        Some(self.deadline).filter(|&deadline| deadline != Millis::MIN)
    }

    fn is_live(&self, now: Millis) -> bool {
        self.deadline().is_none_or(|deadline| now <= deadline)
    }
}

/// The Redis [`StateMachine`](hedgerow::StateMachine).
#[derive(Debug)]
pub struct Keyspace {
    /// Drawn from the log's random source by the first command, so clients cannot aim at it.
    hash_key: Option<[u64; 2]>,
    shards: Vec<Shard>,
    deadlines: BTreeSet<(Millis, Bytes)>,
    value_bytes: usize,
    /// Counts changes. Each key carries the count at its last one, for WATCH.
    version: u64,
    /// For each shard, the highest version of any key that was removed from it.
    removed_versions: Vec<u64>,
    /// The time of the latest batch.
    clock: Millis,
    /// How much this member has replied to that batch. It is no part of the replicated state.
    pub(crate) batch_reply_bytes: usize,
}

impl Default for Keyspace {
    fn default() -> Self {
        Self {
            hash_key: None,
            shards: vec![Shard::default(); 1 << SHARD_BITS],
            deadlines: BTreeSet::new(),
            value_bytes: 0,
            version: 0,
            removed_versions: vec![0; 1 << SHARD_BITS],
            clock: 0,
            batch_reply_bytes: 0,
        }
    }
}

fn hash(hash_key: Option<[u64; 2]>, key: &[u8]) -> u64 {
    let [low, high] = hash_key.unwrap_or_default();
    SipHasher13::new_with_keys(low, high).hash(key)
}

/// A key's shard, and its hash within it: a table tells entries apart by the top bits too.
fn locate(hash_key: Option<[u64; 2]>, key: &[u8]) -> (usize, u64) {
    let hash = hash(hash_key, key);
    ((hash >> (64 - SHARD_BITS)) as usize, hash.rotate_left(32))
}

impl Keyspace {
    pub(crate) fn seed(&mut self, random: impl FnOnce() -> [u64; 2]) {
        self.hash_key.get_or_insert_with(random);
    }

    fn slot(&self, key: &[u8]) -> Option<&Slot> {
        let (shard, hash) = locate(self.hash_key, key);
        self.shards[shard].find(hash, |slot| *slot.key == *key)
    }

    pub(crate) fn get(&self, key: &[u8], now: Millis) -> Option<Entry<'_>> {
        let slot = self.slot(key).filter(|slot| slot.is_live(now))?;
        Some(Entry { value: &slot.value, deadline: slot.deadline() })
    }

    pub(crate) fn put(&mut self, key: &[u8], value: &[u8], deadline: Option<Millis>) {
        self.version += 1;
        let (key, value) = (Bytes::from_slice(key), Bytes::from_slice(value));
        let deadline = deadline.unwrap_or(Millis::MIN);
        self.insert(Slot { key, value, deadline, version: self.version });
    }

    fn insert(&mut self, slot: Slot) {
        self.value_bytes += slot.value.len();
        let (hash_key, (shard, hash)) = (self.hash_key, locate(self.hash_key, &slot.key));
        let due = slot.deadline().map(|deadline| (deadline, slot.key.clone()));
        let shard = Arc::make_mut(&mut self.shards[shard]);
        if let Some(place) = shard.find_mut(hash, |old| old.key == slot.key) {
            let old = std::mem::replace(place, slot);
            self.forget(old);
        } else {
            shard.insert_unique(hash, slot, |slot| locate(hash_key, &slot.key).1);
        }
        self.deadlines.extend(due);
    }

    fn forget(&mut self, old: Slot) {
        self.value_bytes -= old.value.len();
        if let Some(deadline) = old.deadline() {
            self.deadlines.remove(&(deadline, old.key));
        }
    }

    /// Returns whether the key was live.
    pub(crate) fn remove(&mut self, key: &[u8], now: Millis) -> bool {
        let (shard, hash) = locate(self.hash_key, key);
        let table = Arc::make_mut(&mut self.shards[shard]);
        let Ok(found) = table.find_entry(hash, |slot| *slot.key == *key) else { return false };
        let (old, _) = found.remove();
        self.removed_versions[shard] = self.removed_versions[shard].max(old.version);
        let was_live = old.is_live(now);
        self.forget(old);
        was_live
    }

    /// Changes a live key in place, so that the cost does not depend on its value's size.
    fn edit<T>(
        &mut self,
        key: &[u8],
        now: Millis,
        change: impl FnOnce(&mut Slot) -> T,
    ) -> Option<T> {
        let (shard, hash) = locate(self.hash_key, key);
        let slot = Arc::make_mut(&mut self.shards[shard]).find_mut(hash, |slot| *slot.key == *key);
        let slot = slot.filter(|slot| slot.is_live(now))?;
        self.version += 1;
        slot.version = self.version;
        self.value_bytes -= slot.value.len();
        let result = change(slot);
        self.value_bytes += slot.value.len();
        Some(result)
    }

    /// Writes `patch` at `offset` of a value, which is created or padded with zeros if need be.
    pub(crate) fn patch(&mut self, key: &[u8], offset: usize, patch: &[u8], now: Millis) {
        if self.get(key, now).is_none() {
            self.put(key, b"", None);
        }
        self.edit(key, now, |Slot { value, .. }| {
            let end = offset + patch.len();
            if value.is_empty() {
                // Fresh zeros cost nothing until they are touched.
                *value = Bytes::from_elem(0, end);
            }
            value.resize(end.max(value.len()), 0);
            value[offset..end].copy_from_slice(patch);
        });
    }

    /// A deadline that has come removes the key.
    pub(crate) fn set_deadline(&mut self, key: &[u8], deadline: Option<Millis>, now: Millis) {
        let new = deadline.unwrap_or(Millis::MIN);
        if deadline.is_some_and(|deadline| deadline <= now) {
            self.remove(key, now);
        } else if let Some(old) =
            self.edit(key, now, |slot| std::mem::replace(&mut slot.deadline, new))
        {
            self.deadlines.remove(&(old, key.into()));
            self.deadlines.extend(deadline.map(|deadline| (deadline, key.into())));
        }
    }

    /// The size of all values, expired ones included until they are swept.
    pub(crate) fn value_bytes(&self) -> usize {
        self.value_bytes
    }

    pub(crate) fn clear(&mut self) {
        for (shard, removed) in self.shards.iter_mut().zip(&mut self.removed_versions) {
            if !shard.is_empty() {
                *removed = shard.iter().map(|slot| slot.version).fold(*removed, u64::max);
                *shard = Shard::default();
            }
        }
        self.deadlines.clear();
        self.value_bytes = 0;
    }

    pub(crate) fn len(&self, now: Millis) -> usize {
        let expired = self.deadlines.range(..(now, Bytes::new())).count();
        self.shards.iter().map(|shard| shard.len()).sum::<usize>() - expired
    }

    /// About `count` keys in the order of their hashes, and the cursor to go on from, or 0 at the
    /// end. A cursor means the same on every member.
    pub(crate) fn scan(&self, cursor: u64, count: usize, now: Millis) -> (Vec<&[u8]>, u64) {
        let mut keys = Vec::new();
        let mut last = None;
        for shard in self.shards.iter().skip((cursor >> (CURSOR_BITS - SHARD_BITS)) as usize) {
            let live = shard.iter().filter(|slot| slot.is_live(now));
            let place = |key| hash(self.hash_key, key) >> (64 - CURSOR_BITS);
            let mut sorted: Vec<_> = live.map(|slot| (place(&slot.key), &slot.key[..])).collect();
            sorted.sort_unstable();
            for (place, key) in sorted.into_iter().filter(|&(place, _)| place >= cursor) {
                if keys.len() >= count && last != Some(place) {
                    return (keys, place);
                }
                keys.push(key);
                last = Some(place);
            }
        }
        (keys, 0)
    }

    pub(crate) fn watch(&self, key: &[u8], now: Millis) -> Watch {
        Watch { version: self.version, existed: self.get(key, now).is_some() }
    }

    /// Nothing is kept of a removed key. So a watch on an absent key also fails if another key of
    /// its shard was both written and removed since.
    pub(crate) fn is_unchanged(&self, key: &[u8], watch: Watch, now: Millis) -> bool {
        let slot = self.slot(key);
        let exists = slot.is_some_and(|slot| slot.is_live(now));
        let removed = self.removed_versions[locate(self.hash_key, key).0];
        exists == watch.existed && slot.map_or(removed, |slot| slot.version) <= watch.version
    }

    pub(crate) fn advance_to(&mut self, now: Millis) {
        self.clock = now;
        for _ in 0..SWEEP_KEYS_MAX {
            let Some((_, key)) = self.deadlines.first().filter(|(due, _)| *due < now) else {
                break;
            };
            self.remove(&key.clone(), now);
        }
    }

    pub(crate) fn first_deadline(&self) -> Option<Millis> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Whether `key`, or any key, is live at the latest batch's time but no longer at `now`.
    pub(crate) fn expires_by(&self, key: Option<&[u8]>, now: Millis) -> bool {
        let deadline = match key {
            Some(key) => self.get(key, self.clock).and_then(|entry| entry.deadline),
            None => self.deadlines.range((self.clock, Bytes::new())..).next().map(|due| due.0),
        };
        deadline.is_some_and(|deadline| deadline < now)
    }
}
