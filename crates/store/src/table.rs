use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::overlay::Overlay;
use crate::savepoint::{BeforeClear, Savepoint};
use crate::trie::{Shape, Span, TableChanges, Trie};
use crate::view::View;
use crate::{Batch, Error, Options, Scan, Snapshot, VALUE_BYTES_MAX};

/// A map from bytes to bytes with one owner. Its changes read back at once, and stay in memory
/// until a checkpoint takes them or they are made into a batch.
///
/// The default is empty, and has nothing stored below it. One made from a [`Snapshot`] detects no
/// conflicts: if other writers touch the same keys, they must take turns.
pub struct Table {
    shape: Shape,
    /// Clones share it. While any does, it keeps versions for them.
    changes: Arc<Overlay>,
    /// Whether all that is below `changes` counts as deleted.
    is_cleared: bool,
    /// The hashes whose stored keys have been [discarded](Self::discard) since the table was last frozen.
    discarded: Vec<Span>,
    /// Newest first, each with its horizon.
    older: [Option<(Arc<Overlay>, usize)>; 2],
    trie: Option<Arc<Trie>>,
    savepoint: Savepoint,
}

/// A key with its hash, for several calls on the table that has [made](Table::hashed) it.
#[derive(Clone, Copy, Debug)]
pub struct HashedKey<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) hash: u64,
}

impl<'a> HashedKey<'a> {
    /// The key itself.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// As [`Table::hash`].
    pub fn hash(self) -> u64 {
        self.hash
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Table").finish_non_exhaustive()
    }
}

impl Default for Table {
    fn default() -> Self {
        let shape = Shape::new(&Options { hash_key: Some([0; 16]), ..Options::default() });
        Self {
            shape,
            changes: Overlay::new(0).into(),
            is_cleared: false,
            discarded: Vec::new(),
            older: [None, None],
            trie: None,
            savepoint: Savepoint::default(),
        }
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

    #[inline]
    fn view_below(&self) -> View<'_> {
        let [newer, older] = self.older.each_ref().map(|it| it.as_ref().map(|it| (&*it.0, it.1)));
        View { shape: &self.shape, overlays: [None, newer, older], trie: self.trie.as_deref() }
    }

    fn view(&self) -> View<'_> {
        self.view_before(self.changes.horizon())
    }

    #[inline]
    fn view_before(&self, horizon: usize) -> View<'_> {
        let mut view = self.view_below();
        if self.is_cleared {
            (view.overlays, view.trie) = Default::default();
        }
        view.overlays[0] = Some((&self.changes, horizon));
        view
    }

    /// The key's value, where it lies: nothing is copied.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, Error> {
        self.get_hashed(self.hashed(key))
    }

    /// Works the key's hash out, once for several calls.
    #[doc(hidden)]
    #[inline]
    pub fn hashed<'a>(&self, key: &'a [u8]) -> HashedKey<'a> {
        HashedKey { bytes: key, hash: self.hash(key) }
    }

    /// As [`get`](Self::get).
    #[doc(hidden)]
    pub fn get_hashed(
        &self,
        HashedKey { bytes, hash }: HashedKey<'_>,
    ) -> Result<Option<&[u8]>, Error> {
        // This table is the only writer of its changes, so it needs no horizon to read them.
        match self.changes.last(hash, bytes) {
            Some(change) => Ok(change.value()),
            None if self.is_cleared => Ok(None),
            None => self.view_below().get_hashed(hash, bytes),
        }
    }

    /// Makes reading or writing `keys` next quicker, by waiting for the memory of all at once.
    /// It suits a few dozen at a time.
    pub fn prefetch<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) {
        self.prefetch_hashes(keys.into_iter().map(|key| self.hash(key)));
    }

    pub(crate) fn prefetch_hashes(&self, hashes: impl IntoIterator<Item = u64>) {
        self.view().prefetch(hashes.into_iter().collect());
    }

    /// Sets a key. Panics if it or the value is longer than [`VALUE_BYTES_MAX`].
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        self.put_hashed(self.hashed(key), value);
    }

    /// As [`put`](Self::put).
    #[doc(hidden)]
    pub fn put_hashed(&mut self, key: HashedKey<'_>, value: &[u8]) {
        assert!(
            key.bytes.len().max(value.len()) <= VALUE_BYTES_MAX,
            "a key or a value is too long"
        );
        self.write(key, Some(value));
    }

    #[inline]
    fn write(&mut self, HashedKey { bytes, hash }: HashedKey<'_>, value: Option<&[u8]>) {
        let change = (bytes, value);
        let kept = self.savepoint.protect(&self.changes, hash, change.0);
        match Arc::get_mut(&mut self.changes) {
            Some(changes) => changes.overwrite(hash, change, kept),
            None => self.changes.append_change(hash, change),
        }
    }

    /// Puts `new` in place of a part of a page, and returns the page's new length.
    pub(crate) fn splice(
        &mut self,
        page: HashedKey<'_>,
        span: Range<usize>,
        new: &[u8],
    ) -> Result<usize, Error> {
        let HashedKey { bytes: key, hash } = page;
        let kept = self.savepoint.protect(&self.changes, hash, key);
        if let Some(changes) = Arc::get_mut(&mut self.changes)
            && let Some(len) = changes.splice(hash, key, span.clone(), new, kept)
        {
            return Ok(len);
        }
        let kept =
            self.get_hashed(page)?.and_then(|old| old.get(..span.start).zip(old.get(span.end..)));
        let (before, after) = kept.ok_or(Error::BrokenPage)?;
        let contents = [before, new, after].concat();
        self.put_hashed(page, &contents);
        Ok(contents.len())
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: &[u8]) {
        self.delete_hashed(self.hashed(key));
    }

    /// As [`delete`](Self::delete).
    #[doc(hidden)]
    pub fn delete_hashed(&mut self, key: HashedKey<'_>) {
        if key.bytes.len() <= VALUE_BYTES_MAX {
            self.write(key, None);
        }
    }

    /// Removes every key, in a time that does not depend on how many are stored.
    pub fn clear(&mut self) {
        if !self.is_cleared || self.changes.horizon() > 0 {
            let changes = std::mem::replace(&mut self.changes, Overlay::new(0).into());
            let is_cleared = std::mem::replace(&mut self.is_cleared, true);
            if self.savepoint.horizon.is_some() {
                self.savepoint.before_clear.get_or_insert(BeforeClear { changes, is_cleared });
            }
        }
    }

    /// Removes every key within `spans` without reading what is stored for them, which may be damaged. It cannot be
    /// rolled back.
    #[doc(hidden)]
    pub fn discard(&mut self, spans: &[Span]) -> Result<(), Error> {
        self.discarded.extend(spans);
        self.trie = self.trie.as_ref().map(|trie| trie.hiding(spans).into());
        let unsaved = spans.iter().flat_map(|span| self.scan(span.hashes()));
        let keys: Vec<Vec<u8>> =
            unsaved.map(|it| Ok(it?.0.into())).collect::<Result<_, Error>>()?;
        keys.iter().for_each(|key| self.delete(key));
        Ok(())
    }

    /// A table with the same contents, for another thread to read. It takes a time that does not depend on
    /// their size, and neither table sees the other's later changes. While a clone lives, the store reuses no
    /// space that it reads.
    ///
    /// Panics if this table has changes, and was itself made from a clone or a [`Snapshot`].
    pub fn cow_clone(&self) -> Self {
        let own = Some((self.changes.clone(), self.changes.horizon())).filter(|it| it.1 > 0);
        let below = self.older.iter().flatten().filter(|_| !self.is_cleared).cloned();
        let mut layers = own.into_iter().chain(below);
        let older = [layers.next(), layers.next()];
        assert!(layers.next().is_none(), "a clone that has been changed cannot be cloned");
        Self {
            shape: self.shape,
            changes: Overlay::new(0).into(),
            is_cleared: false,
            discarded: Vec::new(),
            older,
            trie: self.trie.clone().filter(|_| !self.is_cleared),
            savepoint: Savepoint::default(),
        }
    }

    /// Whether it has been cleared since it was cloned or frozen.
    #[doc(hidden)]
    pub fn is_cleared(&self) -> bool {
        self.is_cleared
    }

    /// Each key that has been changed since then, with its value unless it was deleted.
    #[doc(hidden)]
    pub fn changes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.changes.sorted().into_iter().map(|(_, change)| (change.key(), change.value()))
    }

    /// About the memory that those changes take.
    #[doc(hidden)]
    pub fn changed_bytes(&self) -> usize {
        self.changes.bytes()
    }

    /// Makes the changes from now on such that they can be [rolled back](Self::roll_back). The savepoint must
    /// end before the next checkpoint.
    #[doc(hidden)]
    pub fn set_savepoint(&mut self) {
        self.savepoint.horizon.get_or_insert(self.changes.horizon());
    }

    /// Keeps the changes since the savepoint, and ends it.
    #[doc(hidden)]
    pub fn release_savepoint(&mut self) {
        self.savepoint.release();
    }

    /// Takes back the changes since the savepoint, if there is one, and ends it.
    #[doc(hidden)]
    pub fn roll_back(&mut self) -> Result<(), Error> {
        let Savepoint { horizon, overwritten, before_clear } = std::mem::take(&mut self.savepoint);
        let Some(horizon) = horizon else { return Ok(()) };
        if let Some(before) = before_clear {
            self.changes = before.changes;
            self.is_cleared = before.is_cleared;
        }
        // An overlay cannot forget a key, so each that was added gets its earlier value.
        for number in horizon..self.changes.horizon() {
            let key = self.changes.entry(number as u32).key().to_vec();
            let old = self.view_before(horizon).get(&key)?.map(Vec::from);
            self.write(self.hashed(&key), old.as_deref());
        }
        let oldest_last = Vec::from_iter(overwritten.changes()).into_iter().rev();
        oldest_last.for_each(|(key, value)| self.write(self.hashed(key), value));
        Ok(())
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
    /// the part of the index that they touch. It differs between members, and is zero only if there is nothing to save.
    #[doc(hidden)]
    pub fn unsaved_bytes(&self) -> usize {
        let index = self.trie.as_ref().map(|trie| trie.rewritten_bytes(self.changes.horizon()));
        self.changes.bytes()
            + index.unwrap_or(0)
            + usize::from(self.is_cleared)
            + self.discarded.len()
    }

    /// The changes, for [`Store::write`](crate::Store::write).
    pub fn into_batch(self) -> Result<Batch, Error> {
        let mut batch = Batch::new();
        if self.is_cleared {
            for pair in self.view_below().scan(0..=u64::MAX) {
                batch.delete(pair?.0);
            }
        }
        self.changes().for_each(|change| _ = batch.change(change));
        Ok(batch)
    }

    /// Sets the changes aside, and goes on reading them until [`Table::rebase`].
    pub(crate) fn freeze(&mut self, name: &str, shape: &Shape) -> TableChanges {
        let is_on_checkpoint = self.shape == *shape && self.older.iter().all(Option::is_none);
        assert!(is_on_checkpoint, "table {name} is not the one that the last checkpoint gave");
        let keys = self.changes.horizon();
        let overlay = std::mem::replace(&mut self.changes, Overlay::new(keys).into());
        self.older[0] = Some((overlay.clone(), keys));
        let clears = std::mem::take(&mut self.is_cleared);
        self.trie.take_if(|_| clears);
        let mut changes = TableChanges { clears, ..TableChanges::new(name, overlay) };
        changes.remove(self.discarded.drain(..));
        changes
    }

    /// Takes the trie that has the frozen changes in it.
    pub(crate) fn rebase(&mut self, trie: Arc<Trie>) {
        let trie =
            if self.discarded.is_empty() { trie } else { trie.hiding(&self.discarded).into() };
        (self.older, self.trie) = ([None, None], Some(trie));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    type Model = BTreeMap<Vec<u8>, Vec<u8>>;

    fn contents(table: &Table) -> Model {
        table.scan(0..=u64::MAX).map(Result::unwrap).map(|(k, v)| (k.into(), v.into())).collect()
    }

    #[test]
    fn clones_keep_their_contents_and_a_rollback_restores_those_of_its_savepoint() {
        for seed in 0..30 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let (mut table, mut model) = (Table::default(), Model::new());
            let (mut saved, mut clones) = (None, Vec::new());
            for step in 0..1000 {
                let key = vec![rng.random_range(0..20)];
                match rng.random_range(0..100) {
                    0..40 => {
                        let value = vec![step as u8; [1, 100, 20_000][rng.random_range(0..3)]];
                        table.put(&key, &value);
                        model.insert(key, value);
                    }
                    40..70 if model.contains_key(&key) => {
                        table.splice(table.hashed(&key), 0..1, &[step as u8; 2]).unwrap();
                        model.get_mut(&key).unwrap().splice(0..1, [step as u8; 2]);
                    }
                    40..84 => {
                        table.delete(&key);
                        model.remove(&key);
                    }
                    84 => {
                        table.clear();
                        model.clear();
                    }
                    85..87 => clones.push((table.cow_clone(), model.clone())),
                    87..92 => clones.drain(..).for_each(|it| assert!(contents(&it.0) == it.1)),
                    92..96 => {
                        table.set_savepoint();
                        saved.get_or_insert_with(|| model.clone());
                    }
                    96 => {
                        table.release_savepoint();
                        saved = None;
                    }
                    _ => {
                        table.roll_back().unwrap();
                        model = saved.take().unwrap_or(model);
                        assert!(contents(&table) == model, "seed {seed}, step {step}");
                    }
                }
            }
        }
    }
}
