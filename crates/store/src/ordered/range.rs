use std::ops;

use super::page::{Entries, Entry, Pair, entries};
use super::{OrderedMap, Target};
use crate::{Error, Table};

/// Keys of an [`OrderedMap`] and their values, from either end. It ends after an error.
pub struct Range<'a> {
    map: &'a OrderedMap<'a>,
    table: &'a Table,
    /// Those that are yet to come.
    ranks: ops::Range<usize>,
    /// What is left of the leaf at each end.
    front: Entries<'a>,
    back: Vec<Entry<'a>>,
}

impl<'a> Range<'a> {
    pub(super) fn new(map: &'a OrderedMap<'a>, table: &'a Table, ranks: ops::Range<usize>) -> Self {
        Self { map, table, ranks, front: Entries::default(), back: Vec::new() }
    }

    fn enter_front(&mut self, rank: usize) -> Result<Option<Entry<'a>>, Error> {
        let (place, leaf) = self.map.find(self.table, Target::Rank(rank))?;
        self.front = entries(leaf, place.offset);
        Ok(self.front.next())
    }

    fn enter_back(&mut self, rank: usize) -> Result<Option<Entry<'a>>, Error> {
        let (place, leaf) = self.map.find(self.table, Target::Rank(rank))?;
        self.back.extend(entries(leaf, 0).take(place.index + 1));
        Ok(self.back.pop())
    }

    fn give(&mut self, found: Result<Option<Entry<'a>>, Error>) -> Result<Pair<'a>, Error> {
        let entry = found.and_then(|entry| entry.ok_or(Error::BrokenPage));
        entry.map(|entry| (entry.key, entry.value)).inspect_err(|_| self.ranks = 0..0)
    }
}

impl<'a> Iterator for Range<'a> {
    type Item = Result<(&'a [u8], &'a [u8]), Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let rank = self.ranks.next()?;
        if let Some(entry) = self.front.next() {
            return Some(Ok((entry.key, entry.value)));
        }
        let found = self.enter_front(rank);
        Some(self.give(found))
    }
}

impl DoubleEndedIterator for Range<'_> {
    fn next_back(&mut self) -> Option<Self::Item> {
        let rank = self.ranks.next_back()?;
        let found = self.back.pop().map_or_else(|| self.enter_back(rank), |entry| Ok(Some(entry)));
        Some(self.give(found))
    }
}
