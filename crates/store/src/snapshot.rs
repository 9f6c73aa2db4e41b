use std::sync::Arc;

use crate::Error;
use crate::overlay::Overlay;
use crate::trie::Trie;

/// An overlay that takes no more changes, and what its checkpoint will say.
pub(crate) struct Frozen {
    pub(crate) changes: Arc<Overlay>,
    pub(crate) replay_from: Option<u64>,
    pub(crate) note: Vec<u8>,
}

/// All that a store holds, newest first.
pub(crate) struct Layers {
    pub(crate) active: Arc<Overlay>,
    pub(crate) frozen: Option<Frozen>,
    pub(crate) trie: Arc<Trie>,
}

/// The store as it was after some whole batch. Taking one costs next to nothing and pauses no
/// writer, but while it lives no space that is freed can be reused, and the file grows.
#[derive(Clone)]
pub struct Snapshot {
    layers: Arc<Layers>,
    horizon: usize,
}

impl Snapshot {
    pub(crate) fn new(layers: Arc<Layers>) -> Self {
        Self { horizon: layers.active.horizon(), layers }
    }

    /// Newest first, each with its horizon.
    fn overlays(&self) -> impl Iterator<Item = (&Overlay, usize)> {
        let frozen =
            self.layers.frozen.iter().map(|frozen| (&*frozen.changes, frozen.changes.horizon()));
        std::iter::once((&*self.layers.active, self.horizon)).chain(frozen)
    }

    /// The key's value, where it lies: nothing is copied.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, Error> {
        let hash = self.layers.trie.shape().hash(key);
        match self.overlays().find_map(|(overlay, horizon)| overlay.get(hash, key, horizon)) {
            Some(change) => Ok(change.value()),
            None => Ok(self.layers.trie.get(hash, key)?),
        }
    }

    /// Every key and value, ordered by hash and then by key.
    pub fn scan(&self) -> Scan<'_> {
        Scan { snapshot: self, next_hash: Some(0), after: None, ready: Vec::new() }
    }

    /// Goes on with a scan that last returned `key`, whether or not that is still there. The scan
    /// may have been of any snapshot of any store with the same hash key. A key that is there
    /// throughout is returned exactly once.
    pub fn scan_after(&self, key: &[u8]) -> Scan<'_> {
        let hash = self.layers.trie.shape().hash(key);
        Scan { next_hash: Some(hash), after: Some((hash, key.to_vec())), ..self.scan() }
    }

    /// A BLAKE3 digest of the contents, which reads them all. Stores with the same hash key and
    /// the same contents have the same digest, however they came by them.
    pub fn digest(&self) -> Result<[u8; 32], Error> {
        let mut hasher = blake3::Hasher::new();
        for pair in self.scan() {
            for part in <[&[u8]; 2]>::from(pair?) {
                hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
            }
        }
        Ok(hasher.finalize().into())
    }

    /// Reads all of the trie on disk, and fails at the first damage.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.layers.trie.verify()?)
    }
}

/// A hash, its key, and the value unless the key was deleted.
type Found<'a> = (u64, &'a [u8], Option<&'a [u8]>);

/// Keys and their values, in the order of their hashes. It ends after an error.
pub struct Scan<'a> {
    snapshot: &'a Snapshot,
    next_hash: Option<u64>,
    after: Option<(u64, Vec<u8>)>,
    /// The rest of one stretch of hashes, last first.
    ready: Vec<Found<'a>>,
}

impl Scan<'_> {
    fn fill(&mut self, first: u64) -> Result<(), Error> {
        let snapshot = self.snapshot;
        let busy = snapshot.overlays().filter(|&(_, horizon)| horizon > 0);
        let last = busy.map(|(overlay, _)| overlay.stride_end(first)).min().unwrap_or(u64::MAX);
        let (stored, last) = snapshot.layers.trie.stretch(first, last)?;
        self.next_hash = last.checked_add(1);

        let changes =
            snapshot.overlays().flat_map(|(overlay, horizon)| overlay.range(first..=last, horizon));
        self.ready.extend(changes.map(|change| (change.hash, change.key(), change.value())));
        self.ready.extend(stored.into_iter().map(|(hash, key, value)| (hash, key, Some(value))));
        // The sort is stable, so the newest layer's word on a key is the one that stays.
        self.ready.sort_by_key(|&(hash, key, _)| std::cmp::Reverse((hash, key)));
        self.ready.dedup_by_key(|&mut (hash, key, _)| (hash, key));
        if let Some((after_hash, after_key)) = self.after.take() {
            self.ready.retain(|&(hash, key, _)| (hash, key) > (after_hash, &after_key));
        }
        Ok(())
    }
}

impl<'a> Iterator for Scan<'a> {
    type Item = Result<(&'a [u8], &'a [u8]), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.ready.pop() {
                Some((_, key, Some(value))) => return Some(Ok((key, value))),
                Some((.., None)) => {}
                None => {
                    let first = self.next_hash.take()?;
                    if let Err(error) = self.fill(first) {
                        return Some(Err(error));
                    }
                }
            }
        }
    }
}
