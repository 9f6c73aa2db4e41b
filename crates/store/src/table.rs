use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::overlay::Overlay;
use crate::trie::{Shape, TableChanges, Trie};
use crate::view::View;
use crate::{Batch, Error, Options, Scan, Snapshot, VALUE_BYTES_MAX};

/// A map from bytes to bytes with one owner. Its changes read back at once, and stay in memory
/// until a checkpoint takes them or they are made into a batch.
///
/// The default is empty, and has nothing stored below it. One made from a [`Snapshot`] detects no
/// conflicts: if other writers touch the same keys, they must take turns.
pub struct Table {
    shape: Shape,
    changes: Overlay,
    /// Whether all that is below `changes` counts as deleted.
    is_cleared: bool,
    /// Newest first, each with its horizon.
    older: [Option<(Arc<Overlay>, usize)>; 2],
    trie: Option<Arc<Trie>>,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Table").finish_non_exhaustive()
    }
}

impl Default for Table {
    fn default() -> Self {
        let shape = Shape::new(&Options { hash_key: Some([0; 16]), ..Options::default() });
        Self { shape, changes: Overlay::new(0), is_cleared: false, older: [None, None], trie: None }
    }
}

impl From<Snapshot> for Table {
    fn from(Snapshot { layers, horizon }: Snapshot) -> Self {
        let frozen = layers.frozen.as_ref().map(|it| (it.changes.clone(), it.changes.horizon()));
        let older = [Some((layers.active.clone(), horizon)), frozen];
        Self { older, ..Self::over(layers.trie.clone()) }
    }
}

impl Table {
    pub(crate) fn over(trie: Arc<Trie>) -> Self {
        Self { shape: *trie.image.shape(), trie: Some(trie), ..Self::default() }
    }

    fn view_below(&self) -> View<'_> {
        let [newer, older] = self.older.each_ref().map(|it| it.as_ref().map(|it| (&*it.0, it.1)));
        View { shape: &self.shape, overlays: [None, newer, older], trie: self.trie.as_deref() }
    }

    fn view(&self) -> View<'_> {
        let mut view = self.view_below();
        if self.is_cleared {
            (view.overlays, view.trie) = Default::default();
        }
        view.overlays[0] = Some((&self.changes, self.changes.horizon()));
        view
    }

    /// The key's value, where it lies: nothing is copied.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, Error> {
        self.view().get(key)
    }

    /// Makes reading or writing `keys` next quicker, by waiting for the memory of all at once.
    /// It suits a few dozen at a time.
    pub fn prefetch<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) {
        self.view().prefetch(keys.into_iter().map(|key| self.hash(key)).collect());
    }

    /// Sets a key. Panics if it or the value is longer than [`VALUE_BYTES_MAX`].
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        assert!(key.len().max(value.len()) <= VALUE_BYTES_MAX, "a key or a value is too long");
        self.changes.overwrite(self.hash(key), (key, Some(value)));
    }

    /// Puts `new` in place of a part of a page, and returns the page's new length.
    pub(crate) fn splice(
        &mut self,
        key: &[u8],
        span: Range<usize>,
        new: &[u8],
    ) -> Result<usize, Error> {
        if let Some(len) = self.changes.splice(self.hash(key), key, span.clone(), new) {
            return Ok(len);
        }
        let kept = self.get(key)?.and_then(|old| old.get(..span.start).zip(old.get(span.end..)));
        let (before, after) = kept.ok_or(Error::BrokenPage)?;
        let page = [before, new, after].concat();
        self.put(key, &page);
        Ok(page.len())
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: &[u8]) {
        if key.len() <= VALUE_BYTES_MAX {
            self.changes.overwrite(self.hash(key), (key, None));
        }
    }

    /// Removes every key, in a time that does not depend on how many are stored.
    pub fn clear(&mut self) {
        if !self.is_cleared || self.changes.horizon() > 0 {
            (self.changes, self.is_cleared) = (Overlay::new(0), true);
        }
    }

    /// The key's place in the order of scans. It is the same in all stores with one hash key.
    pub fn hash(&self, key: &[u8]) -> u64 {
        self.shape.hash(key)
    }

    /// The keys within `hashes` and their values, ordered by hash and then by key.
    pub fn scan(&self, hashes: RangeInclusive<u64>) -> Scan<'_> {
        self.view().scan(hashes)
    }

    /// As [`Snapshot::digest`].
    pub fn digest(&self) -> Result<[u8; 32], Error> {
        self.view().digest()
    }

    /// About the work of the next checkpoint: the memory of the changes that none has taken, and
    /// the part of the index that they touch. It differs between members.
    #[doc(hidden)]
    pub fn unsaved_bytes(&self) -> usize {
        let index = self.trie.as_ref().map(|trie| trie.rewritten_bytes(self.changes.horizon()));
        self.changes.bytes() + index.unwrap_or(0)
    }

    /// The changes, for [`Store::write`](crate::Store::write).
    pub fn into_batch(self) -> Result<Batch, Error> {
        let mut batch = Batch::new();
        if self.is_cleared {
            for pair in self.view_below().scan(0..=u64::MAX) {
                batch.delete(pair?.0);
            }
        }
        for (_, change) in self.changes.sorted() {
            match change.value() {
                Some(value) => batch.put(change.key(), value),
                None => batch.delete(change.key()),
            };
        }
        Ok(batch)
    }

    /// Sets the changes aside, and goes on reading them until [`Table::rebase`].
    pub(crate) fn freeze(&mut self, name: &str, shape: &Shape) -> TableChanges {
        let is_on_checkpoint = self.shape == *shape && self.older.iter().all(Option::is_none);
        assert!(is_on_checkpoint, "table {name} is not the one that the last checkpoint gave");
        let keys = self.changes.horizon();
        let overlay = Arc::new(std::mem::replace(&mut self.changes, Overlay::new(keys)));
        self.older[0] = Some((overlay.clone(), keys));
        let clears = std::mem::take(&mut self.is_cleared);
        self.trie.take_if(|_| clears);
        TableChanges { name: name.to_owned(), clears, overlay }
    }

    /// Takes the trie that has the frozen changes in it.
    pub(crate) fn rebase(&mut self, trie: Arc<Trie>) {
        (self.older, self.trie) = ([None, None], Some(trie));
    }
}
