//! Changing a leaf, and keeping the pages above it counted and of a good size.

use std::ops::Range;

use super::page::{self, CHILD_BYTES, Child, Encoded, Entry, Pair, entries, is_below};
use super::{ENTRY_BYTES_MAX, OrderedMap, Place, ROOT, Step};
use crate::{Error, HashedKey, Table};

/// A checkpoint writes each changed page whole, and a page is searched from its start, so they are
/// small. One below a quarter of this tries to join a sibling each time that its entries halve.
const PAGE_BYTES: usize = 1024;
pub(super) const LEAF_ENTRIES_MAX: usize = 64;

/// A page that has just been changed.
#[derive(Clone, Copy)]
pub(super) struct Changed {
    pub(super) child: Child,
    bytes: usize,
    is_leaf: bool,
}

impl Changed {
    /// In quarters of a page.
    fn exceeds(self, quarters: usize) -> bool {
        self.bytes > quarters * PAGE_BYTES / 4
            || (self.is_leaf && self.child.len > quarters * LEAF_ENTRIES_MAX / 4)
    }

    fn should_join(self, len_before: usize) -> bool {
        self.child.len.checked_ilog2() < len_before.checked_ilog2() && !self.exceeds(1)
    }
}

/// Where to split a page. A map that grows at one end leaves full pages behind.
#[derive(Clone, Copy)]
enum Cut {
    Start,
    Middle,
    End,
}

/// What takes the place of some of a leaf's entries.
pub(super) struct Replacement {
    removed: usize,
    /// Where those lie in the leaf.
    span: Range<usize>,
    added: usize,
    bytes: Encoded,
}

impl Replacement {
    #[inline]
    pub(super) fn new(
        removed: usize,
        span: Range<usize>,
        new: Option<Pair<'_>>,
    ) -> Result<Self, Error> {
        let mut replacement = Self { removed, span, added: 0, bytes: Encoded::new() };
        new.map_or(Ok(()), |pair| replacement.add(pair)).map(|()| replacement)
    }

    /// Sets or removes a key of the `leaf`, which must be above all that it has so far.
    pub(super) fn set(
        &mut self,
        leaf: &[u8],
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<(), Error> {
        if let Some(old) = self.keep_below(leaf, key).filter(|it| it.key == key) {
            self.removed += 1;
            self.span.end = old.end;
        }
        value.map_or(Ok(()), |value| self.add((key, value)))
    }

    fn add(&mut self, (key, value): Pair<'_>) -> Result<(), Error> {
        if key.len() + value.len() > ENTRY_BYTES_MAX {
            return Err(Error::Invalid("an entry of an ordered map is longer than 32 MiB".into()));
        }
        self.added += 1;
        page::push(&mut self.bytes, (key, value));
        Ok(())
    }

    /// Passes over the entries of the `leaf` that are below `key`, and returns the first that is not.
    fn keep_below<'a>(&mut self, leaf: &'a [u8], key: &[u8]) -> Option<Entry<'a>> {
        let (start, mut kept) = (self.span.end, 0);
        let next = entries(leaf, start).find(|it| {
            let is_kept = is_below(it.key, key);
            kept += usize::from(is_kept);
            !is_kept
        });
        self.span.end = next.map_or(leaf.len(), |it| it.start);
        self.bytes.extend_from_slice(&leaf[start..self.span.end]);
        self.removed += kept;
        self.added += kept;
        next
    }

    fn recount(&self, child: Child) -> Child {
        Child { len: (child.len + self.added).saturating_sub(self.removed), ..child }
    }

    /// What becomes of the `leaf` with this `page`.
    fn outcome(&self, leaf: Child, page: &[u8]) -> Changed {
        let bytes = page.len() - self.span.len() + self.bytes.len();
        Changed { child: self.recount(leaf), bytes, is_leaf: true }
    }

    /// Whether the leaf will have to be split.
    pub(super) fn overfills(&self, leaf: Child, page: &[u8]) -> bool {
        self.outcome(leaf, page).exceeds(4)
    }

    /// Whether the leaf will be neither split nor joined.
    pub(super) fn keeps_shape(&self, leaf: Child, page: &[u8]) -> bool {
        let outcome = self.outcome(leaf, page);
        !outcome.exceeds(4) && !outcome.should_join(leaf.len)
    }
}

impl OrderedMap<'_> {
    /// Changes the leaf alone, and returns its new count and size.
    #[inline]
    pub(super) fn replace_in_leaf(
        &mut self,
        table: &mut Table,
        leaf: Child,
        hash: u64,
        replacement: &Replacement,
    ) -> Result<Changed, Error> {
        let Replacement { span, bytes: new, .. } = replacement;
        self.bytes = (self.bytes + new.len()).saturating_sub(span.len());
        let bytes = self.edit_hashed(table, leaf.number, hash, span.clone(), new)?;
        Ok(Changed { child: replacement.recount(leaf), bytes, is_leaf: true })
    }

    pub(super) fn change(
        &mut self,
        table: &mut Table,
        place: &Place,
        replacement: Replacement,
    ) -> Result<(), Error> {
        let cut = match place.rank {
            0 => Cut::Start,
            rank if rank == self.len => Cut::End,
            _ => Cut::Middle,
        };
        let recount = |child| replacement.recount(child);
        let mut changed = self.replace_in_leaf(table, place.leaf, place.leaf_hash, &replacement)?;
        let mut len_before = place.leaf.len;
        for &step in place.path.iter().rev() {
            let count_span = step.end - CHILD_BYTES..step.end;
            let restructured = if changed.exceeds(4) && changed.child.len > 0 {
                Some((count_span.clone(), self.split(table, changed, cut)?))
            } else if changed.should_join(len_before) {
                self.join(table, step, changed)?
            } else {
                None
            };
            let count = changed.child.encode();
            let (span, entry) = match &restructured {
                Some((span, entry)) => (span.clone(), &entry[..]),
                None => (count_span, &count[..]),
            };
            let bytes = self.edit_hashed(table, step.branch.number, step.hash, span, entry)?;
            changed = Changed { child: recount(step.branch), bytes, is_leaf: false };
            len_before = step.branch.len;
        }
        self.len = changed.child.len;
        self.mend_root(table, changed, cut)
    }

    /// Returns the page's new size.
    fn edit(
        &mut self,
        table: &mut Table,
        number: u64,
        span: Range<usize>,
        bytes: &[u8],
    ) -> Result<usize, Error> {
        self.edit_hashed(table, number, table.hash(&self.address(number)), span, bytes)
    }

    pub(super) fn edit_hashed(
        &mut self,
        table: &mut Table,
        number: u64,
        hash: u64,
        span: Range<usize>,
        bytes: &[u8],
    ) -> Result<usize, Error> {
        if number != ROOT {
            return table.splice(HashedKey { bytes: &self.address(number), hash }, span, bytes);
        }
        match span.len() == bytes.len() {
            true => self.root.to_mut()[span].copy_from_slice(bytes),
            false => {
                self.root =
                    [&self.root[..span.start], bytes, &self.root[span.end..]].concat().into()
            }
        }
        Ok(self.root.len())
    }

    fn store_new(&mut self, table: &mut Table, page: &[u8]) -> u64 {
        self.pages_made += 1;
        table.put(&self.address(self.pages_made), page);
        self.pages_made
    }

    /// Returns the child's value for its parent, and after that the entry of its new sibling. A
    /// page of long entries is split only so far that a branch still branches.
    fn split(&mut self, table: &mut Table, large: Changed, cut: Cut) -> Result<Encoded, Error> {
        let page = self.page(table, large.child.number)?;
        let (all, least) = (Vec::from_iter(entries(page, 0)), if large.is_leaf { 1 } else { 2 });
        if all.len() < 2 * least {
            return Ok(Encoded::from_slice(&large.child.encode()));
        }
        let at = match cut {
            Cut::Start => 0,
            Cut::Middle => all.partition_point(|it| it.start.midpoint(it.end) < page.len() / 2),
            Cut::End => all.len(),
        };
        let (left, right) = all.split_at(at.clamp(least, all.len() - least));
        let weigh = |it: &Entry<'_>| Child::ending(it.value).map_or(0, |child| child.len);
        let (len, divide) = match large.is_leaf {
            true => (right.len(), shortest_above(left[left.len() - 1].key, right[0].key)),
            false => (right.iter().map(weigh).sum(), right[0].key),
        };
        let (span, divide) = (right[0].start..page.len(), divide.to_vec());
        let moved = page[span.clone()].to_vec();
        let sibling = Child { len, number: self.store_new(table, &moved) };
        self.edit(table, large.child.number, span, &[])?;
        let kept = Child { len: large.child.len.saturating_sub(len), ..large.child };
        let added = page::encode([(&divide[..], &sibling.encode()[..])]);
        Ok(kept.encode().into_iter().chain(added).collect())
    }

    /// Drops a page that is empty, or joins it to a sibling. Returns the edit for its parent.
    fn join(
        &mut self,
        table: &mut Table,
        parent: Step,
        small: Changed,
    ) -> Result<Option<(Range<usize>, Encoded)>, Error> {
        let branch = self.page(table, parent.branch.number)?;
        let before = entries(branch, 0).take_while(|it| it.end < parent.end).last();
        let mut children = entries(branch, before.map_or(0, |it| it.end));
        let own = children.next().ok_or(Error::BrokenPage)?;
        if small.child.len == 0 {
            let span = own.start..own.end;
            table.delete(&self.address(small.child.number));
            return Ok(Some((span, Encoded::new())));
        }
        let pairs = [before.zip(Some(own)), Some(own).zip(children.next())];
        for (left, right) in Vec::from_iter(pairs.into_iter().flatten()) {
            let child = |it: Entry<'_>| match it.end == own.end {
                true => Ok(small.child),
                false => Child::ending(it.value).ok_or(Error::BrokenPage),
            };
            let (kept, gone) = (child(left)?, child(right)?);
            let (end, moved) =
                (self.page(table, kept.number)?.len(), self.page(table, gone.number)?);
            let child = Child { len: kept.len + gone.len, ..kept };
            if (Changed { child, bytes: end + moved.len(), ..small }).exceeds(4) {
                continue;
            }
            // A branch's first key has not been kept up, and now it will be looked at.
            let key = |it: Entry<'_>| (it.start == 0 && !small.is_leaf).then_some(right.key);
            let moved =
                page::encode(entries(moved, 0).map(|it| (key(it).unwrap_or(it.key), it.value)));
            let span = left.end - CHILD_BYTES..right.end;
            self.edit(table, kept.number, end..end, &moved)?;
            table.delete(&self.address(gone.number));
            return Ok(Some((span, Encoded::from_slice(&child.encode()))));
        }
        Ok(None)
    }

    fn mend_root(&mut self, table: &mut Table, root: Changed, cut: Cut) -> Result<(), Error> {
        if root.exceeds(4) && entries(&self.root, 0).nth(if root.is_leaf { 1 } else { 3 }).is_some()
        {
            let page = std::mem::take(&mut self.root);
            let child = Child { number: self.store_new(table, &page), ..root.child };
            let children = self.split(table, Changed { child, ..root }, cut)?;
            let (first, second) = children.split_at(CHILD_BYTES);
            self.root = [&page::encode([(&[][..], first)])[..], second].concat().into();
            self.height += 1;
        }
        while self.height > 0 && entries(&self.root, 0).nth(1).is_none() {
            let only = Child::ending(&self.root).map(|child| child.number);
            let page = only.map(|number| self.page(table, number)).transpose()?;
            (self.root, self.height) = (page.unwrap_or_default().to_vec().into(), self.height - 1);
            only.into_iter().for_each(|number| table.delete(&self.address(number)));
        }
        Ok(())
    }
}

/// The shortest start of `high` that is above `low`.
fn shortest_above<'a>(low: &[u8], high: &'a [u8]) -> &'a [u8] {
    let shared = low.iter().zip(high).take_while(|(low, high)| low == high).count();
    &high[..high.len().min(shared + 1)]
}
