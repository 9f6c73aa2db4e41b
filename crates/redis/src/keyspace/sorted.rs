//! The order of a sorted set. A member's value is its score, in eight bytes that sort as the
//! numbers do, and its key in `sorted` is that and its name.

use std::ops::{Deref, Range};

use hedgerow_machine::Table;
use smallvec::SmallVec;

use super::bucket::INLINE_BYTES_MAX;
use super::collection::{Collection, Edit, ShortBytes, pairs};
use super::unless_damaged;

const PREFETCHED_POPS: usize = 32;
const SIGN: u64 = 1 << 63;

/// Adding zero turns -0 into 0.
fn sortable(score: f64) -> u64 {
    let bits = (score + 0.0).to_bits();
    if bits & SIGN == 0 { bits | SIGN } else { !bits }
}

fn split(key: &[u8]) -> (&[u8], f64) {
    let (score, name) = key.split_first_chunk().unwrap_or((&[0; 8], key));
    let bits = u64::from_be_bytes(*score);
    (name, f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN }))
}

fn key(name: &[u8], score: f64) -> ShortBytes {
    let mut key = ShortBytes::from_slice(&sortable(score).to_be_bytes());
    key.extend_from_slice(name);
    key
}

impl<T: Deref<Target = Table>> Collection<'_, T> {
    /// The members of a plain set have the score 1.
    pub(crate) fn score(&self, name: &[u8]) -> Option<f64> {
        self.get(name).map(|value| if value.is_empty() { 1.0 } else { split(value).1 })
    }

    pub(crate) fn ranked(
        &self,
        ranks: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (&[u8], f64)> {
        pairs(&self.shape.sorted, &self.parts, ranks).map(|(key, _)| split(key))
    }

    /// How many members come before one with this name and score.
    pub(crate) fn rank(&self, name: &[u8], score: f64) -> usize {
        unless_damaged(self.shape.sorted.rank(&self.parts, &key(name, score)))
    }

    /// How many members have this score or a lower one.
    pub(crate) fn rank_after(&self, score: f64) -> usize {
        unless_damaged(self.shape.sorted.rank(&self.parts, &(sortable(score) + 1).to_be_bytes()))
    }
}

impl Edit<'_> {
    /// `old` is the member's score until now.
    pub(crate) fn set_score(&mut self, name: &[u8], old: Option<f64>, new: f64) {
        if let Some(old) = old {
            self.remove_sorted(&key(name, old));
        }
        let key = key(name, new);
        self.put(name, &key[..size_of::<u64>()]);
        self.put_sorted(&key, &[]);
    }

    pub(crate) fn remove_scored(&mut self, name: &[u8]) -> bool {
        self.score(name).is_some_and(|it| self.remove_sorted(&key(name, it)) && self.remove(name))
    }

    /// `show` sees each name that goes, with its score, lowest first.
    pub(crate) fn remove_ranked(&mut self, ranks: Range<usize>, mut show: impl FnMut(&[u8], f64)) {
        // A queue is popped at one end, again and again.
        if let Some(buckets) = self.shape.buckets
            && !ranks.is_empty()
            && buckets.len() % PREFETCHED_POPS == 0
            && buckets.bytes() <= buckets.len() * INLINE_BYTES_MAX
        {
            let first = ranks.end.saturating_sub(PREFETCHED_POPS).min(ranks.start);
            let next = self
                .ranked(first..first + PREFETCHED_POPS)
                .filter(|it| it.0.len() <= INLINE_BYTES_MAX);
            let addresses = Vec::from_iter(next.map(|it| buckets.address_for(self.parts, it.0)));
            self.parts.prefetch(addresses.iter().map(|address| &address[..]));
        }
        let mut names = SmallVec::<[ShortBytes; 1]>::new();
        self.cut_sorted(ranks, |(key, _)| {
            let (name, score) = split(key);
            show(name, score);
            names.push(ShortBytes::from_slice(name));
        });
        names.iter().for_each(|name| _ = self.remove(name));
    }
}
