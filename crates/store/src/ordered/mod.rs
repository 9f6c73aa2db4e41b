//! A B+tree whose pages are values of a table, and whose branches count what is below them.
//!
//! A page is stored under the map's id and its own number, both LEB128. The root is not stored:
//! it is part of the map's value, so a small map has nothing in the table.

mod address;
mod bulk;
mod change;
mod page;
mod range;

use std::borrow::Cow;
use std::ops;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::address::Address;
use self::change::Replacement;
use self::page::{Child, Entry, Pair, entries, is_below};
pub use self::range::Range;
use crate::prefetch::prefetch;
use crate::{Error, HashedKey, Table};

/// Several entries must fit one value of the table.
const ENTRY_BYTES_MAX: usize = 32 << 20;

const ROOT: u64 = 0;

/// A map that keeps its entries in order and finds them by key or by rank, for what hashing cannot
/// do. Its pages are in a [`Table`], which every call is given.
///
/// This value holds the root, and changes with the map. Serialize it into the table or the
/// snapshot after each change. It borrows from the bytes that it is deserialized from.
///
/// Each operation reads one page per level. Keep keys and values short.
// Users store these fields, by name or in order, so they never change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OrderedMap<'a> {
    id: u64,
    pages_made: u64,
    /// The levels of branches.
    height: u8,
    len: usize,
    bytes: usize,
    #[serde(borrow, with = "serde_bytes")]
    root: Cow<'a, [u8]>,
}

/// What a descent looks for.
#[derive(Clone, Copy)]
enum Target<'a> {
    Key(&'a [u8]),
    Rank(usize),
}

/// A branch on the way to a leaf.
#[derive(Clone, Copy)]
struct Step {
    branch: Child,
    /// The hash of the branch's address, which an edit need not work out again.
    hash: u64,
    /// Where the entry of the child that was taken ends.
    end: usize,
}

/// Where an entry is, or belongs.
struct Place {
    /// From the root down.
    path: SmallVec<[Step; 6]>,
    leaf: Child,
    leaf_hash: u64,
    offset: usize,
    /// In the leaf.
    index: usize,
    rank: usize,
}

impl OrderedMap<'_> {
    /// An empty map. It owns the keys of its table that start with `id` in LEB128.
    pub fn new(id: u64) -> Self {
        Self { id, pages_made: 0, height: 0, len: 0, bytes: 0, root: Cow::default() }
    }

    /// The same map, borrowing nothing.
    pub fn into_owned(self) -> OrderedMap<'static> {
        let Self { id, pages_made, height, len, bytes, root } = self;
        OrderedMap { id, pages_made, height, len, bytes, root: root.into_owned().into() }
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.len
    }

    /// What the entries take in their pages: their keys and values, and a few bytes each.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether there are none. An empty map has nothing in the table.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn address(&self, number: u64) -> Address {
        Address::new(self.id, number)
    }

    fn page<'a>(&'a self, table: &'a Table, number: u64) -> Result<&'a [u8], Error> {
        self.page_hashed(table, number, table.hash(&self.address(number)))
    }

    /// `hash` is that of the page's address.
    #[inline]
    fn page_hashed<'a>(
        &'a self,
        table: &'a Table,
        number: u64,
        hash: u64,
    ) -> Result<&'a [u8], Error> {
        match number {
            ROOT => Ok(&self.root),
            _ => table
                .get_hashed(HashedKey { bytes: &self.address(number), hash })?
                .ok_or(Error::BrokenPage),
        }
    }

    /// Also returns the leaf.
    fn find<'a>(
        &'a self,
        table: &'a Table,
        target: Target<'_>,
    ) -> Result<(Place, &'a [u8]), Error> {
        let (mut path, mut before, mut hash) = (SmallVec::new(), 0, 0);
        let (mut node, mut page) = (Child { len: self.len, number: ROOT }, &self.root[..]);
        for _ in 0..self.height {
            let Some((end, skipped)) = choose_child(page, node.len, target, before) else {
                return Err(Error::BrokenPage);
            };
            path.push(Step { branch: node, hash, end });
            node = Child::ending(&page[..end]).ok_or(Error::BrokenPage)?;
            hash = table.hash(&self.address(node.number));
            page = self.page_hashed(table, node.number, hash)?;
            before += skipped;
        }
        // The first entry and the end are found without reading the leaf.
        if !matches!(target, Target::Rank(rank) if rank == before || rank == self.len) {
            prefetch(page);
        }
        let mut all = entries(page, 0).enumerate();
        let found = match target {
            Target::Key(key) => all.find(|(_, entry)| !is_below(entry.key, key)),
            Target::Rank(rank) if rank == self.len => None,
            Target::Rank(rank) => all.find(|(index, _)| before + index == rank),
        };
        let (index, offset) = found.map_or((node.len, page.len()), |(at, it)| (at, it.start));
        Ok((Place { path, leaf: node, leaf_hash: hash, offset, index, rank: before + index }, page))
    }

    fn find_key<'a>(
        &'a self,
        table: &'a Table,
        key: &[u8],
    ) -> Result<(Place, Option<Entry<'a>>), Error> {
        let (place, leaf) = self.find(table, Target::Key(key))?;
        let entry = entries(leaf, place.offset).next().filter(|entry| entry.key == key);
        Ok((place, entry))
    }

    /// The value of `key`.
    pub fn get<'a>(&'a self, table: &'a Table, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        Ok(self.find_key(table, key)?.1.map(|entry| entry.value))
    }

    /// How many keys are below `key`.
    pub fn rank(&self, table: &Table, key: &[u8]) -> Result<usize, Error> {
        Ok(self.find(table, Target::Key(key))?.0.rank)
    }

    /// The entries with these ranks, as far as there are any.
    pub fn range<'a>(&'a self, table: &'a Table, ranks: ops::Range<usize>) -> Range<'a> {
        Range::new(self, table, ranks.start..ranks.end.min(self.len))
    }

    /// The entries that are left, in order, after some pages may have been discarded.
    #[doc(hidden)]
    pub fn surviving_entries<'a>(&'a self, table: &'a Table) -> impl Iterator<Item = Pair<'a>> {
        let mut pages = vec![&self.root[..]];
        for _ in 0..self.height {
            let children = pages.iter().flat_map(|branch| entries(branch, 0));
            let numbers = children.filter_map(|it| Some(Child::ending(it.value)?.number));
            pages = numbers.filter_map(|number| self.page(table, number).ok()).collect();
        }
        pages.into_iter().flat_map(|leaf| entries(leaf, 0)).map(|entry| (entry.key, entry.value))
    }

    /// Sets `key`, and returns whether it was there before.
    pub fn insert(&mut self, table: &mut Table, key: &[u8], value: &[u8]) -> Result<bool, Error> {
        let (place, old) = self.find_key(table, key)?;
        let (removed, end) = old.map_or((0, place.offset), |old| (1, old.end));
        self.change(
            table,
            &place,
            Replacement::new(removed, place.offset..end, Some((key, value)))?,
        )
        .map(|()| removed == 1)
    }

    /// Removes `key`, and returns whether it was there.
    pub fn remove(&mut self, table: &mut Table, key: &[u8]) -> Result<bool, Error> {
        let (place, Some(Entry { end, .. })) = self.find_key(table, key)? else { return Ok(false) };
        self.change(table, &place, Replacement::new(1, place.offset..end, None)?).map(|()| true)
    }

    /// Puts `new`, if any, in place of the entries with these ranks. That makes a list of a map
    /// that is never searched by key; its keys are best left empty.
    pub fn splice(
        &mut self,
        table: &mut Table,
        ranks: ops::Range<usize>,
        new: Option<Pair<'_>>,
    ) -> Result<(), Error> {
        self.splice_showing(table, ranks, new, |_| {})
    }

    /// The same, and `show` sees each entry that goes, in order.
    #[doc(hidden)]
    pub fn splice_showing(
        &mut self,
        table: &mut Table,
        ranks: ops::Range<usize>,
        mut new: Option<Pair<'_>>,
        mut show: impl FnMut(Pair<'_>),
    ) -> Result<(), Error> {
        if ranks.start > ranks.end || ranks.end > self.len {
            return Err(Error::Invalid(format!(
                "a map of {} entries has no ranks {ranks:?}",
                self.len
            )));
        }
        let (mut rank, mut left) = (ranks.start, ranks.len());
        while left > 0 || new.is_some() {
            let (place, leaf) = self.find(table, Target::Rank(rank))?;
            let removed = entries(leaf, place.offset).take(left);
            let removed = removed.inspect(|it| show((it.key, it.value))).zip(1..).last();
            let removed = removed.map_or((0, place.offset), |(last, count)| (count, last.end));
            if removed.0 == 0 && left > 0 {
                return Err(Error::BrokenPage);
            }
            (rank, left) = (rank + usize::from(new.is_some()), left - removed.0);
            self.change(
                table,
                &place,
                Replacement::new(removed.0, place.offset..removed.1, new.take())?,
            )?;
        }
        Ok(())
    }
}

/// Where the entry of the target's child ends, and how much is in the children before it. `before`
/// entries come before the branch, and `len` are in it.
fn choose_child(
    branch: &[u8],
    len: usize,
    target: Target<'_>,
    before: usize,
) -> Option<(usize, usize)> {
    let before_last = len.checked_sub(Child::ending(branch)?.len)?;
    if matches!(target, Target::Rank(rank) if rank >= before + before_last) {
        return Some((branch.len(), before_last));
    }
    let (mut children, mut skipped) = (entries(branch, 0), 0);
    let mut chosen = children.next()?;
    for next in children {
        let through = skipped + Child::ending(chosen.value)?.len;
        match target {
            Target::Key(key) if is_below(key, next.key) => break,
            Target::Rank(rank) if rank < before + through => break,
            _ => (chosen, skipped) = (next, through),
        }
    }
    Some((chosen.end, skipped))
}
