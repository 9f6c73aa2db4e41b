//! The keys of a database that were damaged on every member, and have not been deleted since.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// So many names are kept to be shown, and so much of each.
const NAMES_MAX: usize = 1000;
const NAME_BYTES_MAX: usize = 256;

/// They go by their hashes, since a key's name is lost with its record. Where a part of the store's index is lost, any
/// key within a range of hashes may have been there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LostKeys {
    /// The first and the last hash of ranges that do not overlap. Savepoints and clones share it.
    ranges: Arc<BTreeMap<u64, u64>>,
    /// By their hashes, the names of keys that only lacked a part.
    names: Arc<BTreeMap<u64, Vec<u8>>>,
}

impl LostKeys {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// A range counts as one key.
    pub(super) fn count(&self) -> u64 {
        self.ranges.len() as u64
    }

    /// The last range that has any of `hashes`.
    fn overlapping(&self, hashes: &RangeInclusive<u64>) -> Option<RangeInclusive<u64>> {
        let (&first, &last) = self.ranges.range(..=hashes.end()).next_back()?;
        (last >= *hashes.start()).then_some(first..=last)
    }

    pub(super) fn contains(&self, hash: u64) -> bool {
        self.overlapping(&(hash..=hash)).is_some()
    }

    pub(super) fn insert(&mut self, mut hashes: RangeInclusive<u64>) {
        while let Some(other) = self.overlapping(&hashes) {
            Arc::make_mut(&mut self.ranges).remove(other.start());
            hashes = *hashes.start().min(other.start())..=*hashes.end().max(other.end());
        }
        Arc::make_mut(&mut self.ranges).insert(*hashes.start(), *hashes.end());
    }

    pub(super) fn insert_named(&mut self, hash: u64, name: &[u8]) {
        self.insert(hash..=hash);
        if self.names.len() < NAMES_MAX {
            Arc::make_mut(&mut self.names)
                .insert(hash, name[..name.len().min(NAME_BYTES_MAX)].into());
        }
    }

    /// One line of text for each range.
    pub(super) fn descriptions(&self) -> impl Iterator<Item = String> {
        self.ranges.iter().map(|(first, last)| match self.names.get(first) {
            _ if first != last => format!("any keys with hashes from {first:016x} to {last:016x}"),
            Some(name) => format!("the key \"{}\"", name.escape_ascii()),
            None => format!("the key with the hash {first:016x}"),
        })
    }

    /// Returns whether the hash was there.
    pub(super) fn remove(&mut self, hash: u64) -> bool {
        let Some(range) = self.overlapping(&(hash..=hash)) else { return false };
        Arc::make_mut(&mut self.names).remove(&hash);
        let ranges = Arc::make_mut(&mut self.ranges);
        ranges.remove(range.start());
        ranges.extend((*range.start() < hash).then(|| (*range.start(), hash - 1)));
        ranges.extend((hash < *range.end()).then(|| (hash + 1, *range.end())));
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ranges_join_where_they_overlap_and_part_where_a_key_is_deleted() {
        let mut lost = LostKeys::default();
        [2..=3, 5..=5, 9..=12, 3..=9, u64::MAX..=u64::MAX]
            .into_iter()
            .for_each(|it| lost.insert(it));
        assert_eq!(lost.count(), 2);
        let removed = [2, 7, 7, 12, 13, u64::MAX].map(|hash| lost.remove(hash));
        assert_eq!(removed, [true, true, false, true, false, true]);
        let left = BTreeSet::from_iter((0..20).filter(|&hash| lost.contains(hash)));
        assert_eq!((left, lost.count()), ([3, 4, 5, 6, 8, 9, 10, 11].into(), 2));
    }
}
