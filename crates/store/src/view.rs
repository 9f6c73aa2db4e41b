//! Reading through overlays and the trie below them.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use crate::Error;
use crate::overlay::{Entry, Overlay};
use crate::trie::{Record, Shape, Trie};

/// One table as of one moment.
pub(crate) struct View<'a> {
    pub(crate) shape: &'a Shape,
    /// Newest first, each with its horizon.
    pub(crate) overlays: [Option<(&'a Overlay, usize)>; 3],
    pub(crate) trie: Option<&'a Trie>,
}

impl<'a> View<'a> {
    #[inline]
    fn overlays(&self) -> impl Iterator<Item = (&'a Overlay, usize)> + use<'a> {
        self.overlays.into_iter().flatten().filter(|&(_, horizon)| horizon > 0)
    }

    #[inline]
    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        self.get_hashed(self.shape.hash(key), key)
    }

    #[inline]
    pub(crate) fn get_hashed(&self, hash: u64, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        match self.overlays().find_map(|(overlay, horizon)| overlay.get(hash, key, horizon)) {
            Some(change) => Ok(change.value()),
            None => Ok(self.trie.map_or(Ok(None), |trie| trie.get(hash, key))?),
        }
    }

    /// Takes each step for all the hashes before the next, so that their cache misses overlap. Spreading the steps
    /// between other work measures slower.
    pub(crate) fn prefetch(&self, mut hashes: Vec<u64>) {
        for (overlay, _) in self.overlays() {
            hashes.iter().for_each(|&hash| overlay.prefetch_cell(hash));
        }
        if let Some(trie) = self.trie {
            hashes.iter().for_each(|&hash| trie.prefetch_shortcut(hash));
        }
        let mut changes = Vec::with_capacity(hashes.len());
        for (overlay, _) in self.overlays() {
            hashes.retain(|&hash| {
                overlay.prefetch_change(hash).map(|change| changes.push(change)).is_none()
            });
        }
        self.trie.inspect(|trie| trie.prefetch_records(&hashes));
        changes.into_iter().filter_map(OnceLock::get).for_each(Entry::prefetch_bytes);
    }

    pub(crate) fn scan(self, hashes: RangeInclusive<u64>) -> Scan<'a> {
        Scan { view: self, hashes: Some(hashes), after: None, buckets: 1, ready: Vec::new() }
    }

    pub(crate) fn scan_after(self, key: &[u8]) -> Scan<'a> {
        let hash = self.shape.hash(key);
        Scan { after: Some((hash, key.to_vec())), ..self.scan(hash..=u64::MAX) }
    }

    pub(crate) fn digest(self) -> Result<[u8; 32], Error> {
        let mut hasher = blake3::Hasher::new();
        for pair in self.scan(0..=u64::MAX) {
            for part in <[&[u8]; 2]>::from(pair?) {
                hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
            }
        }
        Ok(hasher.finalize().into())
    }
}

const BUCKETS_PER_FILL_MAX: usize = 64;

/// A hash, its key, and the value unless the key was deleted.
type Found<'a> = (u64, &'a [u8], Option<&'a [u8]>);

/// Keys and their values, in the order of their hashes. It ends after an error.
pub struct Scan<'a> {
    view: View<'a>,
    /// Those that are yet to be read.
    hashes: Option<RangeInclusive<u64>>,
    after: Option<(u64, Vec<u8>)>,
    /// How many to read next. Each fill searches the overlays, so a long scan takes more at once.
    buckets: usize,
    /// The rest of one stretch of hashes, last first.
    ready: Vec<Found<'a>>,
}

impl Scan<'_> {
    fn fill(&mut self, first: u64, end: u64) -> Result<(), Error> {
        let strides = self.view.overlays().map(|(overlay, _)| overlay.stride_end(first));
        let (mut last, mut slots) = (strides.fold(end, u64::min), Vec::new());
        if let Some(trie) = self.view.trie {
            let (mut from, stride_end) = (Some(first), last);
            for _ in 0..self.buckets {
                let Some(first) = from.filter(|&from| from <= stride_end) else { break };
                let stretch;
                (stretch, last) = trie.stretch(first, stride_end)?;
                slots.push(stretch);
                from = last.checked_add(1);
            }
            self.buckets = BUCKETS_PER_FILL_MAX.min(2 * self.buckets);
        }
        for (overlay, horizon) in self.view.overlays() {
            let changes = overlay.range(first..=last, horizon);
            self.ready.extend(changes.map(|change| (change.hash, change.key(), change.value())));
        }
        let stored = slots.into_iter().filter_map(|it| Some(self.view.trie?.image.records(it)));
        for record in stored.flatten() {
            let Record { hash, key, value } = record.inspect_err(|_| self.ready.clear())?;
            self.ready.push((hash, key, Some(value)));
        }
        // The sort is stable, so the newest layer's word on a key is the one that stays.
        self.ready.sort_by_key(|&(hash, key, _)| std::cmp::Reverse((hash, key)));
        self.ready.dedup_by_key(|&mut (hash, key, _)| (hash, key));
        if let Some((after_hash, after_key)) = self.after.take() {
            self.ready.retain(|&(hash, key, _)| (hash, key) > (after_hash, &after_key));
        }
        self.hashes = (last < end).then(|| last + 1..=end);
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
                    let (first, end) = self.hashes.take().filter(|it| !it.is_empty())?.into_inner();
                    if let Err(error) = self.fill(first, end) {
                        self.view.trie.inspect(|trie| trie.locate_damage(first..=end));
                        return Some(Err(error));
                    }
                }
            }
        }
    }
}
