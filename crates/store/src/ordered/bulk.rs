//! Making many changes at once, in the order of their keys.
//!
//! Which changes go together decides where pages split. All members must agree on that, so it belongs to the cluster version.

use super::change::Replacement;
use super::page::{Child, entries, is_below};
use super::{OrderedMap, Target};
use crate::{Error, Table};

/// A key, and its new value unless it is removed.
type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// The leaves of this many changes are fetched from memory together.
const PREFETCHED_CHANGES: usize = 64;

impl OrderedMap<'_> {
    /// Sets or removes each of the keys, which must ascend. Those that share a leaf take one descent together.
    #[doc(hidden)]
    pub fn apply(&mut self, table: &mut Table, mut changes: &[Change<'_>]) -> Result<(), Error> {
        let mut prefetched = 0;
        while !changes.is_empty() {
            if prefetched == 0 && self.height > 0 {
                prefetched = PREFETCHED_CHANGES.min(changes.len());
                let mut leaves = Vec::new();
                self.list_leaves(
                    table,
                    &self.root,
                    self.height,
                    &changes[..prefetched],
                    &mut leaves,
                )?;
                let addresses = Vec::from_iter(leaves.into_iter().map(|it| self.address(it)));
                table.prefetch(addresses.iter().map(|address| &address[..]));
            }
            let made = self.change_one_leaf(table, changes)?;
            prefetched = prefetched.saturating_sub(made);
            changes = &changes[made..];
        }
        Ok(())
    }

    /// Adds the numbers of the leaves that the `changes` fall into, `height` levels below `branch`.
    fn list_leaves(
        &self,
        table: &Table,
        branch: &[u8],
        height: u8,
        mut changes: &[Change<'_>],
        leaves: &mut Vec<u64>,
    ) -> Result<(), Error> {
        let mut children = entries(branch, 0).peekable();
        while !changes.is_empty()
            && let Some(child) = children.next()
        {
            let is_within =
                |it: &&Change<'_>| children.peek().is_none_or(|next| is_below(it.0, next.key));
            let within;
            (within, changes) = changes.split_at(changes.iter().take_while(is_within).count());
            let number = Child::ending(child.value).ok_or(Error::BrokenPage)?.number;
            match height {
                _ if within.is_empty() => {}
                1 => leaves.push(number),
                _ => {
                    self.list_leaves(table, self.page(table, number)?, height - 1, within, leaves)?
                }
            }
        }
        Ok(())
    }

    /// Makes the first of the `changes`, and as many more as fall into its leaf and fit. Returns how many.
    fn change_one_leaf(
        &mut self,
        table: &mut Table,
        changes: &[Change<'_>],
    ) -> Result<usize, Error> {
        let (place, leaf) = self.find(table, Target::Key(changes[0].0))?;
        let is_last_leaf = place.rank - place.index + place.leaf.len == self.len;
        let last_key = || entries(leaf, place.offset).last().map(|it| it.key);
        // A key beyond the leaf's last may belong to the next leaf.
        let end = if is_last_leaf || changes.len() == 1 { None } else { Some(last_key()) };
        let is_within = |key| end.is_none_or(|last| last.is_some_and(|last| !is_below(last, key)));
        let (mut replacement, mut made) = (Replacement::new(0, place.offset, None)?, 0);
        for &(key, value) in changes {
            if made > 0 && (!is_within(key) || replacement.overfills(&place, leaf)) {
                break;
            }
            if let Some(old) = replacement.keep_below(leaf, key).filter(|it| it.key == key) {
                replacement.remove(old);
            }
            value.map_or(Ok(()), |value| replacement.add((key, value)))?;
            made += 1;
        }
        self.change(table, &place, replacement).map(|()| made)
    }
}
