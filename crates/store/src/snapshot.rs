use std::sync::Arc;

use arc_swap::Guard;

use crate::overlay::Overlay;
use crate::trie::Trie;
use crate::view::View;
use crate::{Error, Scan};

/// An overlay that takes no more changes, and where the log goes on after it.
pub(crate) struct Frozen {
    pub(crate) changes: Arc<Overlay>,
    pub(crate) replay_from: u64,
}

/// All that a store holds, newest first.
pub(crate) struct Layers {
    pub(crate) active: Arc<Overlay>,
    /// The size at which `active` is full.
    pub(crate) capacity_bytes: usize,
    pub(crate) frozen: Option<Frozen>,
    pub(crate) trie: Arc<Trie>,
}

/// The store as it was after some whole batch. Taking one costs next to nothing and pauses no
/// writer. While it lives, the space of what it shows is not reused.
pub struct Snapshot {
    pub(crate) layers: Guard<Arc<Layers>>,
    pub(crate) horizon: usize,
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Snapshot").finish_non_exhaustive()
    }
}

impl Clone for Snapshot {
    fn clone(&self) -> Self {
        Self { layers: Guard::from_inner(self.layers.clone()), horizon: self.horizon }
    }
}

impl Snapshot {
    pub(crate) fn new(layers: Guard<Arc<Layers>>) -> Self {
        Self { horizon: layers.active.horizon(), layers }
    }

    fn view(&self) -> View<'_> {
        let Layers { active, frozen, trie, .. } = &**self.layers;
        let frozen = frozen.as_ref().map(|frozen| (&*frozen.changes, frozen.changes.horizon()));
        let overlays = [Some((&**active, self.horizon)), frozen, None];
        View { shape: trie.image.shape(), overlays, trie: Some(trie) }
    }

    /// The key's value, where it lies: nothing is copied.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, Error> {
        self.view().get(key)
    }

    /// Every key and value, ordered by hash and then by key.
    pub fn scan(&self) -> Scan<'_> {
        self.view().scan(0..=u64::MAX)
    }

    /// Goes on with a scan that last returned `key`, whether or not that is still there. The scan
    /// may have been of any snapshot of any store with the same hash key. A key that is there
    /// throughout is returned exactly once.
    pub fn scan_after(&self, key: &[u8]) -> Scan<'_> {
        self.view().scan_after(key)
    }

    /// A BLAKE3 digest of the contents, which reads them all. Stores with the same hash key and
    /// the same contents have the same digest, however they came by them.
    pub fn digest(&self) -> Result<[u8; 32], Error> {
        self.view().digest()
    }

    /// Reads all of the trie on disk, and fails at the first damage.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.layers.trie.image.verify()?)
    }
}
