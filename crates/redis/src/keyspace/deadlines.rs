//! Keys in the order of their deadlines.
//!
//! An entry is a deadline and a key's hash, both most significant byte first, so its size does not
//! depend on the key's. Should two keys ever share both, one may stay unswept; it expires all the
//! same.

use hedgerow::{OrderedMap, Table};

use super::{Millis, unless_damaged};

pub(super) struct Deadlines {
    pub(super) table: Table,
    map: OrderedMap,
}

impl Default for Deadlines {
    fn default() -> Self {
        Self { table: Table::default(), map: OrderedMap::new("") }
    }
}

/// No deadline is before the Unix epoch.
fn entry(deadline: Millis, hash: u64) -> [u8; 16] {
    ((deadline as u128) << 64 | u128::from(hash)).to_be_bytes()
}

impl Deadlines {
    pub(super) fn replace(&mut self, hash: u64, old: Option<Millis>, new: Option<Millis>) {
        if let Some(old) = old {
            unless_damaged(self.map.remove(&mut self.table, &entry(old, hash)));
        }
        if let Some(new) = new {
            unless_damaged(self.map.insert(&mut self.table, &entry(new, hash), &[]));
        }
    }

    /// The deadlines from `first` on, each with its key's hash.
    pub(super) fn from(&self, first: Millis) -> impl Iterator<Item = (Millis, u64)> {
        let range = unless_damaged(self.map.range(&self.table, &entry(first, 0)).map(Some));
        range.into_iter().flatten().map_while(|found| {
            let packed = u128::from_be_bytes(unless_damaged(found).0.try_into().ok()?);
            Some(((packed >> 64) as Millis, packed as u64))
        })
    }
}
