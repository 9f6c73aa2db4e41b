//! Reading through overlays and the trie below them.

use std::ops::RangeInclusive;

use crate::Error;
use crate::overlay::Overlay;
use crate::trie::{Shape, Trie};

pub(crate) struct View<'a> {
    pub(crate) shape: &'a Shape,
    /// Newest first, each with its horizon.
    pub(crate) overlays: [Option<(&'a Overlay, usize)>; 3],
    pub(crate) trie: Option<&'a Trie>,
}

impl<'a> View<'a> {
    fn overlays(&self) -> impl Iterator<Item = (&'a Overlay, usize)> + use<'a> {
        self.overlays.into_iter().flatten().filter(|&(_, horizon)| horizon > 0)
    }

    #[inline]
    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        let hash = self.shape.hash(key);
        match self.overlays().find_map(|(overlay, horizon)| overlay.get(hash, key, horizon)) {
            Some(change) => Ok(change.value()),
            None => Ok(self.trie.map_or(Ok(None), |trie| trie.get(hash, key))?),
        }
    }

    pub(crate) fn prefetch(&self, mut hashes: Vec<u64>) {
        self.overlays().for_each(|(overlay, _)| overlay.prefetch(&mut hashes));
        self.trie.inspect(|trie| trie.prefetch(&hashes));
    }

    pub(crate) fn scan(self, hashes: RangeInclusive<u64>) -> Scan<'a> {
        Scan { view: self, hashes: Some(hashes), after: None, ready: Vec::new() }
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

/// A hash, its key, and the value unless the key was deleted.
type Found<'a> = (u64, &'a [u8], Option<&'a [u8]>);

/// Keys and their values, in the order of their hashes. It ends after an error.
pub struct Scan<'a> {
    view: View<'a>,
    /// Those that are yet to be read.
    hashes: Option<RangeInclusive<u64>>,
    after: Option<(u64, Vec<u8>)>,
    /// The rest of one stretch of hashes, last first.
    ready: Vec<Found<'a>>,
}

impl Scan<'_> {
    fn fill(&mut self, first: u64, end: u64) -> Result<(), Error> {
        let strides = self.view.overlays().map(|(overlay, _)| overlay.stride_end(first));
        let (mut last, mut slots) = (strides.fold(end, u64::min), &[][..]);
        if let Some(trie) = self.view.trie {
            (slots, last) = trie.stretch(first, last)?;
        }
        for (overlay, horizon) in self.view.overlays() {
            let changes = overlay.range(first..=last, horizon);
            self.ready.extend(changes.map(|change| (change.hash, change.key(), change.value())));
        }
        for record in self.view.trie.into_iter().flat_map(|trie| trie.image.records(slots)) {
            let (hash, key, value) = record.inspect_err(|_| self.ready.clear())?;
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
                        return Some(Err(error));
                    }
                }
            }
        }
    }
}
