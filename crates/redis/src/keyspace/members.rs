//! The members of a set, a hash or a sorted set, each with a value, by name and by position.
//!
//! A few are kept as the entries of `items`, in the order in which they came. Beyond that, `items`
//! has only names, and each member has a record: its position in LEB128 and its value, under the
//! collection's id, a zero and its name. Finding one is then a single read, however many there
//! are. The last member takes the place of one that goes.

use std::ops::{Deref, Range};

use hedgerow::Table;

use super::collection::{Collection, Edit, Pair, pairs};
use super::unless_damaged;
use super::value::{Address, address};
use crate::program::{push_length, take_length};

const COMPACT_MEMBERS_MAX: usize = 64;
const COMPACT_BYTES_MAX: usize = 1000;

/// About what the store needs for a member's record beyond its bytes.
const RECORD_BYTES: usize = 24;

impl<T: Deref<Target = Table>> Collection<'_, T> {
    fn address_of(&self, name: &[u8]) -> Address {
        let mut address = address(self.shape.id, 0);
        address.extend_from_slice(name);
        address
    }

    fn find(&self, name: &[u8]) -> Option<(usize, &[u8])> {
        if self.is_compact() {
            let mut all = pairs(&self.shape.items, &self.parts, 0..usize::MAX).enumerate();
            return all.find_map(|(at, (key, value))| (key == name).then_some((at, value)));
        }
        let mut record = unless_damaged(self.parts.get(&self.address_of(name)))?;
        Some((take_length(&mut record)?, record))
    }

    pub(crate) fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.find(name).map(|(_, value)| value)
    }

    pub(crate) fn names(&self, positions: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let entries = pairs(&self.shape.items, &self.parts, positions);
        entries.map(|(key, value)| if self.is_compact() { key } else { value })
    }

    pub(crate) fn members(&self, positions: Range<usize>) -> impl Iterator<Item = Pair<'_>> {
        pairs(&self.shape.items, &self.parts, positions).map(|entry| match entry {
            entry if self.is_compact() => entry,
            (_, name) => (name, self.get(name).unwrap_or_default()),
        })
    }

    /// The positions to visit at `cursor`. Their start is the next cursor. A scan goes down, as
    /// members do, so it misses none that is there throughout.
    pub(crate) fn scan(&self, cursor: u64, count: usize) -> Range<usize> {
        let end = if cursor == 0 { self.len() } else { self.len().min(cursor as usize) };
        if self.is_compact() { 0..self.len() } else { end.saturating_sub(count)..end }
    }
}

impl Edit<'_> {
    fn put_record(&mut self, name: &[u8], position: usize, value: &[u8]) {
        let mut record = Address::new();
        push_length(&mut record, position as u64);
        record.extend_from_slice(value);
        self.parts.put(&self.address_of(name), &record);
        self.count_change(Some((name, value)), true);
    }

    /// Counts a member whose value had one length, if any, and now has another.
    fn reweigh(&mut self, name: &[u8], lengths: [Option<usize>; 2]) {
        let [old, new] = lengths.map(|it| it.map_or(0, |len| RECORD_BYTES + name.len() + len));
        self.shape.index_bytes = self.shape.index_bytes.map(|it| (it + new).saturating_sub(old));
    }

    fn make_index(&mut self) {
        let own = |(name, value): Pair<'_>| (name.to_vec(), value.to_vec());
        let members = Vec::from_iter(self.members(0..usize::MAX).map(own));
        self.splice_items(0..members.len(), None);
        self.shape.index_bytes = Some(0);
        members.iter().for_each(|(name, value)| _ = self.put(name, value));
    }

    /// Returns whether the member is new.
    pub(crate) fn put(&mut self, name: &[u8], value: &[u8]) -> bool {
        let old = self.find(name).map(|(position, value)| (position, value.len()));
        self.put_over(old, name, value)
    }

    /// Like `put`, but leaves a member that is there as it is.
    pub(crate) fn add(&mut self, name: &[u8], value: &[u8]) -> bool {
        self.find(name).is_none() && self.put_over(None, name, value)
    }

    fn put_over(&mut self, old: Option<(usize, usize)>, name: &[u8], value: &[u8]) -> bool {
        let position = old.map_or(self.len(), |(position, _)| position);
        if self.is_compact() {
            let added = old.map_or(name.len() + value.len(), |it| value.len().saturating_sub(it.1));
            if position < COMPACT_MEMBERS_MAX
                && self.shape.items.bytes() + added <= COMPACT_BYTES_MAX
            {
                let replaced = position..position + usize::from(old.is_some());
                self.splice_items(replaced, Some((name, value)));
                return old.is_none();
            }
            self.make_index();
        }
        if old.is_none() {
            self.splice(position..position, Some(name));
        }
        self.put_record(name, position, value);
        self.reweigh(name, [old.map(|(_, len)| len), Some(value.len())]);
        old.is_none()
    }

    /// Returns whether the member was there.
    pub(crate) fn remove(&mut self, name: &[u8]) -> bool {
        let Some((position, len)) = self.find(name).map(|it| (it.0, it.1.len())) else {
            return false;
        };
        if self.is_compact() {
            self.splice_items(position..position + 1, None);
            return true;
        }
        let last = self.len().saturating_sub(1);
        let moved = self.members(last.max(position + 1)..last + 1).next();
        if let Some((moved, value)) = moved.map(|it| (Address::from(it.0), Address::from(it.1))) {
            self.splice(position..position + 1, Some(&moved));
            self.put_record(&moved, position, &value);
        }
        self.splice_items(last..last + 1, None);
        self.parts.delete(&self.address_of(name));
        self.reweigh(name, [Some(len), None]);
        true
    }

    /// Deletes the records of members that are about to go.
    pub(super) fn forget_members(&mut self, positions: Range<usize>) {
        if !self.is_compact() {
            let addresses = Vec::from_iter(self.names(positions).map(|it| self.address_of(it)));
            addresses.iter().for_each(|address| self.parts.delete(address));
        }
    }
}
