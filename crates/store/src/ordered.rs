//! A B+tree whose pages are values of the store.
//!
//! ```text
//! prefix                  the number of the next new page, u64 least significant byte first
//! prefix | page number    a page, encoded with postcard; the root is number 0
//! ```

use serde::{Deserialize, Serialize};

use crate::{Draft, Error};

/// Every change rewrites a page, so they are small. One below a quarter of this is merged.
const PAGE_BYTES: usize = 1024;

/// A page of long keys is split only so far that a branch still branches.
const SPLIT_ENTRIES_MIN: usize = 4;

type PageNumber = [u8; 8];
const ROOT: PageNumber = [0; 8];

type Pair<'a> = (&'a [u8], &'a [u8]);

/// In a branch, an entry is a child's number under a key that no key in the child is below.
#[derive(Clone, Serialize, Deserialize)]
struct Page<'a> {
    is_branch: bool,
    #[serde(borrow)]
    entries: Vec<Pair<'a>>,
}

impl<'a> Page<'a> {
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, Error> {
        let page: Option<Self> = bytes.and_then(|bytes| postcard::from_bytes(bytes).ok());
        page.filter(|page| !(page.is_branch && page.entries.is_empty())).ok_or(Error::BrokenPage)
    }

    fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a page can be encoded")
    }

    fn bytes(&self) -> usize {
        self.entries.iter().map(|(key, value)| 2 + key.len() + value.len()).sum()
    }

    fn search(&self, key: &[u8]) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&key, |entry| entry.0)
    }

    fn child_for(&self, key: &[u8]) -> usize {
        self.search(key).unwrap_or_else(|after| after.saturating_sub(1))
    }

    /// Halves the page, if it is over its size.
    fn split(&mut self) -> Option<Self> {
        let is_over = self.bytes() > PAGE_BYTES && self.entries.len() >= SPLIT_ENTRIES_MIN;
        let entries = is_over.then(|| self.entries.split_off(self.entries.len() / 2))?;
        Some(Self { is_branch: self.is_branch, entries })
    }
}

/// A map that keeps its keys in order, for what hashing cannot do. It owns a prefix of the store's
/// keys, and changes atomically with whatever else is in the same [`Draft`].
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

    fn place(&self, number: &[u8]) -> Vec<u8> {
        [&self.prefix, number].concat()
    }

    fn page<'a>(&self, draft: &'a Draft, number: &[u8]) -> Result<Page<'a>, Error> {
        match draft.get(&self.place(number))? {
            None if number == ROOT => Ok(Page { is_branch: false, entries: Vec::new() }),
            bytes => Page::decode(bytes),
        }
    }

    fn store_new(&self, draft: &mut Draft, page: &Page<'_>) -> Result<PageNumber, Error> {
        let number = draft.get(&self.prefix)?.map_or(Ok(1u64.to_le_bytes()), PageNumber::try_from);
        let number = number.map_err(|_| Error::BrokenPage)?;
        draft.put(&*self.prefix, (u64::from_le_bytes(number) + 1).to_le_bytes());
        draft.put(self.place(&number), page.encode());
        Ok(number)
    }

    /// The value of `key`.
    pub fn get<'a>(&'a self, draft: &'a Draft, key: &[u8]) -> Result<Option<&'a [u8]>, Error> {
        let first = self.range(draft, key)?.next().transpose()?;
        Ok(first.filter(|(found, _)| *found == key).map(|(_, value)| value))
    }

    /// The keys from `first` on, in order, and their values.
    pub fn range<'a>(&'a self, draft: &'a Draft, first: &[u8]) -> Result<Range<'a>, Error> {
        let (mut path, mut page) = (Vec::new(), self.page(draft, &ROOT)?);
        while page.is_branch {
            let at = page.child_for(first);
            let child = self.page(draft, page.entries[at].1)?;
            path.push((std::mem::replace(&mut page, child), at + 1));
        }
        let (Ok(at) | Err(at)) = page.search(first);
        path.push((page, at));
        Ok(Range { map: self, draft, path })
    }

    /// Sets `key`, and returns whether it was there before.
    pub fn insert(&self, draft: &mut Draft, key: &[u8], value: &[u8]) -> Result<bool, Error> {
        self.change(draft, key, Some(value))
    }

    /// Removes `key`, and returns whether it was there. An empty map leaves nothing in the store.
    pub fn remove(&self, draft: &mut Draft, key: &[u8]) -> Result<bool, Error> {
        self.change(draft, key, None)
    }

    fn change(&self, draft: &mut Draft, key: &[u8], value: Option<&[u8]>) -> Result<bool, Error> {
        let (existed, changed) = self.change_below(draft, &ROOT, key, value)?;
        let Some(changed) = changed else { return Ok(existed) };
        let mut root = Page::decode(Some(&changed))?;
        let place = self.place(&ROOT);
        if let Some(right) = root.split() {
            let numbers = [self.store_new(draft, &root)?, self.store_new(draft, &right)?];
            let entries = vec![(&[][..], &numbers[0][..]), (right.entries[0].0, &numbers[1][..])];
            draft.put(place, Page { is_branch: true, entries }.encode());
        } else if let (true, [(_, only_child)]) = (root.is_branch, &root.entries[..]) {
            draft.put(place, self.page(draft, only_child)?.encode());
            draft.delete(self.place(only_child));
        } else if root.entries.is_empty() {
            draft.delete(place);
            draft.delete(&*self.prefix);
        } else {
            draft.put(place, changed);
        }
        Ok(existed)
    }

    /// Returns whether the key existed, and the page if it changed. The caller stores that, since
    /// it may have to be split or merged.
    fn change_below(
        &self,
        draft: &mut Draft,
        number: &[u8],
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(bool, Option<Vec<u8>>), Error> {
        let mut page = self.page(draft, number)?;
        if page.is_branch {
            let at = page.child_for(key);
            let child = page.entries[at].1.to_vec();
            let (existed, changed) = self.change_below(draft, &child, key, value)?;
            let stored =
                changed.map(|changed| self.store_child(draft, number, (at, &child), &changed));
            return Ok((existed, stored.transpose()?.flatten()));
        }
        let found = page.search(key);
        match (found, value) {
            (Ok(at), Some(value)) => page.entries[at].1 = value,
            (Err(at), Some(value)) => page.entries.insert(at, (key, value)),
            (Ok(at), None) => _ = page.entries.remove(at),
            (Err(_), None) => return Ok((false, None)),
        }
        Ok((found.is_ok(), Some(page.encode())))
    }

    /// Stores a changed child, joined with a sibling if it is small and split if it is then large.
    /// Returns the parent, if that changed too.
    fn store_child(
        &self,
        draft: &mut Draft,
        parent: &[u8],
        (at, number): (usize, &[u8]),
        changed: &[u8],
    ) -> Result<Option<Vec<u8>>, Error> {
        let mut child = Page::decode(Some(changed))?;
        let is_small =
            child.bytes() < PAGE_BYTES / 4 || child.entries.len() < SPLIT_ENTRIES_MIN / 2;
        if !is_small && child.bytes() <= PAGE_BYTES {
            draft.put(self.place(number), changed);
            return Ok(None);
        }
        let parent = self.page(draft, parent)?.encode();
        let mut parent = Page::decode(Some(&parent))?;
        let (mut first, sibling_bytes, right_number) = (at, &mut Vec::new(), &mut ROOT.clone());
        if is_small {
            first = at.saturating_sub(1);
            *sibling_bytes =
                self.page(draft, parent.entries[if at == 0 { 1 } else { first }].1)?.encode();
            let sibling = Page::decode(Some(sibling_bytes))?.entries;
            child.entries =
                if at == 0 { [child.entries, sibling] } else { [sibling, child.entries] }.concat();
            draft.delete(self.place(parent.entries.remove(first + 1).1));
        }
        if let Some(right) = child.split() {
            *right_number = self.store_new(draft, &right)?;
            parent.entries.insert(first + 1, (right.entries[0].0, right_number));
        }
        draft.put(self.place(parent.entries[first].1), child.encode());
        Ok(Some(parent.encode()))
    }
}

/// Keys of an [`OrderedMap`] in order, and their values. It ends after an error.
pub struct Range<'a> {
    map: &'a OrderedMap,
    draft: &'a Draft,
    /// The pages from the root down, each with the entry to visit next.
    path: Vec<(Page<'a>, usize)>,
}

impl<'a> Iterator for Range<'a> {
    type Item = Result<(&'a [u8], &'a [u8]), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (page, next) = self.path.last_mut()?;
            let Some(&entry) = page.entries.get(*next) else {
                self.path.pop();
                continue;
            };
            *next += 1;
            if !page.is_branch {
                return Some(Ok(entry));
            }
            match self.map.page(self.draft, entry.1) {
                Ok(child) => self.path.push((child, 0)),
                Err(error) => {
                    self.path.clear();
                    return Some(Err(error));
                }
            }
        }
    }
}
