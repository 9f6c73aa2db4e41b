//! Making many changes at once, in the order of their keys.
//!
//! Which changes go together decides where pages split. All members must agree on that, so it belongs to the cluster version.

use std::cell::LazyCell;

use super::change::{LEAF_ENTRIES_MAX, Replacement};
use super::page::{CHILD_BYTES, Child, entries, is_below};
use super::{OrderedMap, ROOT, Target};
use crate::{Error, Table};

/// A key, and its new value unless it is removed.
type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// This many pages are fetched from memory together.
const PREFETCHED_PAGES: usize = 32;

/// A page that some of the changes fall into.
#[derive(Clone, Copy)]
struct Visit<'a> {
    page: Child,
    /// The hash of its address.
    hash: u64,
    /// The index of its parent's visit, and where its entry ends in that page.
    parent: usize,
    entry_end: usize,
    changes: &'a [Change<'a>],
    /// How many entries are below the page once the changes are made.
    new_len: usize,
}

impl OrderedMap<'_> {
    /// Sets or removes each of the keys, which must ascend. No page is searched more than a few times for them all.
    #[doc(hidden)]
    pub fn apply(&mut self, table: &mut Table, changes: &[Change<'_>]) -> Result<(), Error> {
        let remaining = match self.height > 0 && changes.len() > 1 {
            true => &self.change_keeping_shape(table, changes)?,
            false => changes,
        };
        let mut made = 0;
        while made < remaining.len() {
            made += self.change_one_leaf(table, &remaining[made..])?;
        }
        Ok(())
    }

    /// Makes the changes to those leaves that they neither split nor join, a level of the tree at a time, and returns
    /// the other changes. No branch loses a child by this, so none is joined.
    fn change_keeping_shape<'a>(
        &mut self,
        table: &mut Table,
        changes: &'a [Change<'a>],
    ) -> Result<Vec<Change<'a>>, Error> {
        let page = Child { len: self.len, number: ROOT };
        let root = Visit { page, hash: 0, parent: 0, entry_end: 0, changes, new_len: self.len };
        let (mut visits, mut remaining) = (vec![root], Vec::new());
        let mut level = 0..1;
        for height in (0..=self.height).rev() {
            for index in level.clone() {
                if height < self.height && (index - level.start) % PREFETCHED_PAGES == 0 {
                    let next = visits[index..level.end].iter().take(PREFETCHED_PAGES);
                    table.prefetch_hashes(next.map(|visit| visit.hash));
                }
                if height > 0 {
                    self.visit_children(table, index, &mut visits)?;
                } else if !self.change_leaf_in_place(table, &mut visits[index])? {
                    remaining.extend(visits[index].changes);
                }
            }
            level = level.end..visits.len();
        }
        // Children come after their parents, so each count is final by the time that it is written.
        for index in (1..visits.len()).rev() {
            let Visit { page, parent, entry_end, new_len, .. } = visits[index];
            if new_len != page.len {
                let parent = &mut visits[parent];
                parent.new_len = (parent.new_len + new_len).saturating_sub(page.len);
                let (span, count) =
                    (entry_end - CHILD_BYTES..entry_end, Child { len: new_len, ..page });
                self.edit_hashed(table, parent.page.number, parent.hash, span, &count.encode())?;
            }
        }
        self.len = visits[0].new_len;
        Ok(remaining)
    }

    /// Adds a visit to each child of the branch at `parent` that any of its changes fall into.
    fn visit_children(
        &self,
        table: &Table,
        parent: usize,
        visits: &mut Vec<Visit<'_>>,
    ) -> Result<(), Error> {
        let Visit { page, hash, changes: mut rest, .. } = visits[parent];
        let mut children = entries(self.page_hashed(table, page.number, hash)?, 0);
        let mut child = children.next().ok_or(Error::BrokenPage)?;
        while !rest.is_empty() {
            let next = children.next();
            let is_within = |it: &&Change<'_>| next.is_none_or(|next| is_below(it.0, next.key));
            let changes;
            (changes, rest) = rest.split_at(rest.iter().take_while(is_within).count());
            if !changes.is_empty() {
                let page = Child::ending(child.value).ok_or(Error::BrokenPage)?;
                let hash = table.hash(&self.address(page.number));
                let (entry_end, new_len) = (child.end, page.len);
                visits.push(Visit { page, hash, parent, entry_end, changes, new_len });
            }
            child = next.unwrap_or(child);
        }
        Ok(())
    }

    /// Returns false, and changes nothing, if the leaf might have to be split or joined.
    fn change_leaf_in_place(
        &mut self,
        table: &mut Table,
        visit: &mut Visit<'_>,
    ) -> Result<bool, Error> {
        if visit.changes.len() > LEAF_ENTRIES_MAX {
            return Ok(false);
        }
        let leaf = self.page_hashed(table, visit.page.number, visit.hash)?;
        let first = entries(leaf, 0).find(|entry| !is_below(entry.key, visit.changes[0].0));
        let start = first.map_or(leaf.len(), |entry| entry.start);
        let mut replacement = Replacement::new(0, start..start, None)?;
        visit.changes.iter().try_for_each(|&(key, value)| replacement.set(leaf, key, value))?;
        let keeps_shape = replacement.keeps_shape(visit.page, leaf);
        if keeps_shape {
            visit.new_len =
                self.replace_in_leaf(table, visit.page, visit.hash, &replacement)?.child.len;
        }
        Ok(keeps_shape)
    }

    /// Makes the first of the `changes`, and as many more as fall into its leaf and fit. Returns how many.
    fn change_one_leaf(
        &mut self,
        table: &mut Table,
        changes: &[Change<'_>],
    ) -> Result<usize, Error> {
        let (place, leaf) = self.find(table, Target::Key(changes[0].0))?;
        let is_last_leaf = place.rank - place.index + place.leaf.len == self.len;
        // A key beyond the leaf's last may belong to the next leaf.
        let last = LazyCell::new(|| entries(leaf, place.offset).last());
        let is_within = |key| is_last_leaf || last.is_some_and(|last| !is_below(last.key, key));
        let mut replacement = Replacement::new(0, place.offset..place.offset, None)?;
        let mut made = 0;
        for &(key, value) in changes {
            if made > 0 && (!is_within(key) || replacement.overfills(place.leaf, leaf)) {
                break;
            }
            replacement.set(leaf, key, value)?;
            made += 1;
        }
        self.change(table, &place, replacement).map(|()| made)
    }
}
