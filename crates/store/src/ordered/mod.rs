//! A B+tree whose pages are values of a table.
//!
//! ```text
//! prefix                  the number of the next new page, u64 least significant byte first
//! prefix | page number    a page; the root is number 0
//! ```

mod page;

use smallvec::SmallVec;

use self::page::{Page, Pair};
use crate::{Error, Table};

/// Every change rewrites a page, so they are small. One below a quarter of this is merged.
const PAGE_BYTES: usize = 1024;

/// A page of long keys is split only so far that a branch still branches.
const SPLIT_ENTRIES_MIN: usize = 4;

/// No sound map is deeper, since every branch has two children.
const DEPTH_MAX: usize = 64;

/// Several entries must fit one value of the table.
const ENTRY_BYTES_MAX: usize = 16 << 20;

type PageNumber = [u8; 8];
const ROOT: PageNumber = [0; 8];

/// The branches from the root down, each with the child that was taken.
type Path = SmallVec<[(PageNumber, usize); 6]>;

fn is_small(page: Page<'_>) -> bool {
    page.bytes().len() < PAGE_BYTES / 4 || page.len() < SPLIT_ENTRIES_MIN / 2
}

fn is_large(page: Page<'_>) -> bool {
    page.bytes().len() > PAGE_BYTES && page.len() >= SPLIT_ENTRIES_MIN
}

fn child(branch: Page<'_>, at: usize) -> Result<PageNumber, Error> {
    branch.entry(at)?.1.try_into().map_err(|_| Error::BrokenPage)
}

/// A map that keeps its keys in order, for what hashing cannot do. It owns a prefix of a
/// [`Table`]'s keys, and changes atomically with whatever else is in that.
///
/// Each operation reads one page per level, and most rewrite one. Keep keys and values short.
#[derive(Clone, Debug)]
pub struct OrderedMap {
    prefix: Vec<u8>,
}

impl OrderedMap {
    /// The map whose pages are under `prefix`, with which no other key may start.
    pub fn new(prefix: impl Into<Vec<u8>>) -> Self {
        Self { prefix: prefix.into() }
    }

    fn place(&self, number: PageNumber) -> SmallVec<[u8; 32]> {
        let mut place = SmallVec::from_slice(&self.prefix);
        place.extend_from_slice(&number);
        place
    }

    fn page<'a>(&self, table: &'a Table, number: PageNumber) -> Result<Page<'a>, Error> {
        match table.get(&self.place(number))? {
            None if number == ROOT => Ok(Page::EMPTY),
            bytes => Page::open(bytes.unwrap_or_default()),
        }
    }

    fn store_new(&self, table: &mut Table, page: &[u8]) -> Result<PageNumber, Error> {
        let number = table.get(&self.prefix)?.map_or(Ok(1u64.to_le_bytes()), PageNumber::try_from);
        let number = number.map_err(|_| Error::BrokenPage)?;
        table.put(&self.prefix, &(u64::from_le_bytes(number) + 1).to_le_bytes());
        table.put(&self.place(number), page);
        Ok(number)
    }

    /// The leaf where `key` belongs, and its number. `visit` sees each branch on the way.
    fn descend<'a>(
        &self,
        table: &'a Table,
        key: &[u8],
        mut visit: impl FnMut(PageNumber, Page<'a>, usize),
    ) -> Result<(PageNumber, Page<'a>), Error> {
        let (mut number, mut page) = (ROOT, self.page(table, ROOT)?);
        for _ in 0..DEPTH_MAX {
            if !page.is_branch() {
                return Ok((number, page));
            }
            let at = page.search(key)?.unwrap_or_else(|after| after.saturating_sub(1));
            visit(number, page, at);
            number = child(page, at)?;
            page = self.page(table, number)?;
        }
        Err(Error::BrokenPage)
    }

    /// The value of `key`.
    pub fn get<'a>(&self, table: &'a Table, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        let (_, leaf) = self.descend(table, key, |_, _, _| {})?;
        leaf.search(key)?.ok().map(|at| Ok(leaf.entry(at)?.1)).transpose()
    }

    /// The keys from `first` on, in order, and their values.
    pub fn range<'a>(&'a self, table: &'a Table, first: &[u8]) -> Result<Range<'a>, Error> {
        let mut path = Vec::new();
        let (_, leaf) = self.descend(table, first, |_, branch, at| path.push((branch, at + 1)))?;
        let (Ok(at) | Err(at)) = leaf.search(first)?;
        path.push((leaf, at));
        Ok(Range { map: self, table, path })
    }

    /// Sets `key`, and returns whether it was there before.
    pub fn insert(&self, table: &mut Table, key: &[u8], value: &[u8]) -> Result<bool, Error> {
        if key.len() + value.len() > ENTRY_BYTES_MAX {
            return Err(Error::Invalid("an entry of an ordered map is longer than 16 MiB"));
        }
        self.change(table, key, Some(value))
    }

    /// Removes `key`, and returns whether it was there. An empty map leaves nothing in the table.
    pub fn remove(&self, table: &mut Table, key: &[u8]) -> Result<bool, Error> {
        self.change(table, key, None)
    }

    fn change(&self, table: &mut Table, key: &[u8], value: Option<&[u8]>) -> Result<bool, Error> {
        let mut path = Path::new();
        let (mut number, leaf) =
            self.descend(table, key, |number, _, at| path.push((number, at)))?;
        let found = leaf.search(key)?;
        if found.is_err() && value.is_none() {
            return Ok(false);
        }
        let replaced = found.map_or_else(|at| at..at, |at| at..at + 1);
        let mut changed = leaf.splice(replaced, value.map(|value| (key, value)).as_slice())?;
        while let Some((parent, at)) = path.pop() {
            let page = Page::open(&changed)?;
            if !is_small(page) && !is_large(page) {
                table.put(&self.place(number), &changed);
                return Ok(found.is_ok());
            }
            (number, changed) = (parent, self.rebalance(table, parent, at, page)?);
        }
        self.store_root(table, Page::open(&changed)?).map(|()| found.is_ok())
    }

    /// Stores a changed child, joined with a sibling if it is small and split if it is then large.
    /// Returns the changed parent.
    fn rebalance(
        &self,
        table: &mut Table,
        parent: PageNumber,
        at: usize,
        changed: Page<'_>,
    ) -> Result<Vec<u8>, Error> {
        let parent = self.page(table, parent)?.bytes().to_vec();
        let parent = Page::open(&parent)?;
        let (mut children, mut joined) = (at..at + 1, changed.bytes().to_vec());
        if is_small(changed) {
            children = if at == 0 { 0..2 } else { at - 1..at + 1 };
            let sibling = self.page(table, child(parent, if at == 0 { 1 } else { at - 1 })?)?;
            let side = if at == 0 { changed.len() } else { 0 };
            joined = changed.splice(side..side, &sibling.entries()?)?;
            table.delete(&self.place(child(parent, children.end - 1)?));
        }
        let (joined, left) = (Page::open(&joined)?, self.place(child(parent, children.start)?));
        let replaced = children.start + 1..children.end;
        if !is_large(joined) {
            table.put(&left, joined.bytes());
            return parent.splice(replaced, &[]);
        }
        let ([left_half, right_half], divide) = joined.halve()?;
        table.put(&left, &left_half);
        parent.splice(replaced, &[(divide, &self.store_new(table, &right_half)?)])
    }

    fn store_root(&self, table: &mut Table, root: Page<'_>) -> Result<(), Error> {
        let place = self.place(ROOT);
        if is_large(root) {
            let ([left, right], divide) = root.halve()?;
            let (left, right) = (self.store_new(table, &left)?, self.store_new(table, &right)?);
            let entries: [Pair<'_>; 2] = [(&[], &left), (divide, &right)];
            table.put(&place, &Page::EMPTY_BRANCH.splice(0..0, &entries)?);
        } else if root.is_branch() && root.len() == 1 {
            let only_child = self.page(table, child(root, 0)?)?.bytes().to_vec();
            table.put(&place, &only_child);
            table.delete(&self.place(child(root, 0)?));
        } else if root.len() == 0 {
            table.delete(&place);
            table.delete(&self.prefix);
        } else {
            table.put(&place, root.bytes());
        }
        Ok(())
    }
}

/// Keys of an [`OrderedMap`] in order, and their values. It ends after an error.
pub struct Range<'a> {
    map: &'a OrderedMap,
    table: &'a Table,
    /// The pages from the root down, each with the entry to visit next.
    path: Vec<(Page<'a>, usize)>,
}

impl<'a> Range<'a> {
    fn step(&mut self) -> Result<Option<Pair<'a>>, Error> {
        while let Some((page, at)) = self.path.pop() {
            if at < page.len() {
                self.path.push((page, at + 1));
                if !page.is_branch() {
                    return page.entry(at).map(Some);
                }
                if self.path.len() > DEPTH_MAX {
                    return Err(Error::BrokenPage);
                }
                self.path.push((self.map.page(self.table, child(page, at)?)?, 0));
            }
        }
        Ok(None)
    }
}

impl<'a> Iterator for Range<'a> {
    type Item = Result<(&'a [u8], &'a [u8]), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step().inspect_err(|_| self.path.clear()).transpose()
    }
}
