//! The fields of a hash, as clients see them. Those that expire have two entries in `sorted`:
//!
//! ```text
//! d | deadline | field         no value
//! f | field                    the deadline         a deadline is a u64, most significant byte first
//! ```
//!
//! A field that has expired is invisible until it is swept.

use std::ops::Deref;

use hedgerow_machine::Table;

use super::buckets::Pair;
use super::collection::{Collection, Edit, SWEPT_BYTES_PER_MEMBER, ShortBytes, pairs};
use super::{Millis, unless_damaged};

const NAME_START: usize = 1 + size_of::<Millis>();

fn by_deadline(deadline: Millis, name: &[u8]) -> ShortBytes {
    let mut key = ShortBytes::from_slice(b"d");
    key.extend_from_slice(&deadline.to_be_bytes());
    key.extend_from_slice(name);
    key
}

fn by_name(name: &[u8]) -> ShortBytes {
    let mut key = ShortBytes::from_slice(b"f");
    key.extend_from_slice(name);
    key
}

fn leading_deadline(bytes: &[u8]) -> Option<Millis> {
    bytes.first_chunk().copied().map(Millis::from_be_bytes)
}

impl<T: Deref<Target = Table>> Collection<'_, T> {
    pub(crate) fn has_field_deadlines(&self) -> bool {
        !self.shape.sorted.is_empty()
    }

    /// The last millisecond of the field's life.
    pub(crate) fn field_deadline(&self, name: &[u8]) -> Option<Millis> {
        self.has_field_deadlines().then_some(())?;
        leading_deadline(unless_damaged(self.shape.sorted.get(&self.parts, &by_name(name)))?)
    }

    pub(super) fn first_field_deadline(&self) -> Option<Millis> {
        self.has_field_deadlines().then_some(())?;
        let (key, _) = pairs(&self.shape.sorted, &self.parts, 0..1).next()?;
        leading_deadline(key.get(1..)?)
    }

    pub(super) fn fields_expiring_before(&self, at: Millis) -> usize {
        unless_damaged(self.shape.sorted.rank(&self.parts, &by_deadline(at, &[])))
    }

    pub(crate) fn has_expired_fields(&self) -> bool {
        self.expired_before.is_some()
    }

    /// Whether a member of any collection is visible.
    #[inline]
    pub(crate) fn is_live(&self, name: &[u8]) -> bool {
        self.expired_before.is_none_or(|now| self.field_deadline(name).is_none_or(|it| now <= it))
    }

    pub(crate) fn field(&self, name: &[u8]) -> Option<&[u8]> {
        self.get(name).filter(|_| self.is_live(name))
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = Pair<'_>> {
        self.members().filter(|(name, _)| self.is_live(name))
    }

    pub(crate) fn live_names(&self) -> impl Iterator<Item = &[u8]> {
        self.names().filter(|name| self.is_live(name))
    }

    pub(crate) fn live_len(&self) -> usize {
        self.len()
            .saturating_sub(self.expired_before.map_or(0, |now| self.fields_expiring_before(now)))
    }
}

impl Edit<'_> {
    /// The field must be there, and `old` must be its deadline until now.
    pub(crate) fn move_field_deadline(
        &mut self,
        name: &[u8],
        old: Option<Millis>,
        new: Option<Millis>,
    ) {
        if let Some(old) = old {
            self.remove_sorted(&by_deadline(old, name));
        }
        match new {
            Some(new) => {
                self.put_sorted(&by_deadline(new, name), &[]);
                self.put_sorted(&by_name(name), &new.to_be_bytes());
            }
            None if old.is_some() => _ = self.remove_sorted(&by_name(name)),
            None => {}
        }
    }

    /// Returns whether the field is new.
    #[inline]
    pub(crate) fn put_field(
        &mut self,
        name: &[u8],
        value: &[u8],
        deadline: Option<Millis>,
    ) -> bool {
        let had_expired = !self.is_live(name);
        let is_new = self.put(name, value) || had_expired;
        let old = self.field_deadline(name);
        if old != deadline {
            self.move_field_deadline(name, old, deadline);
        }
        is_new
    }

    /// Sets a field, which keeps its deadline unless that has passed.
    pub(crate) fn update_field(&mut self, name: &[u8], value: &[u8]) {
        self.put_field(name, value, self.field_deadline(name).filter(|_| self.is_live(name)));
    }

    /// Returns whether the field was there.
    pub(crate) fn remove_field(&mut self, name: &[u8]) -> bool {
        let was_there = self.is_live(name) && self.remove(name);
        if was_there {
            self.move_field_deadline(name, self.field_deadline(name), None);
        }
        was_there
    }

    /// Removes fields that have expired, and takes them from `quota`. Returns how many.
    pub(super) fn sweep_fields(&mut self, now: Millis, quota: &mut usize) -> usize {
        let mut names = Vec::new();
        for (key, _) in
            pairs(&self.shape.sorted, self.parts, 0..self.fields_expiring_before(now).min(*quota))
        {
            names.push(ShortBytes::from_slice(key.get(NAME_START..).unwrap_or_default()));
            *quota = quota.saturating_sub(1 + key.len() / SWEPT_BYTES_PER_MEMBER);
            if *quota == 0 {
                break;
            }
        }
        self.cut_sorted(0..names.len(), |_| {});
        for name in &names {
            self.remove_sorted(&by_name(name));
            self.remove(name);
        }
        names.len()
    }
}
