//! What a database does by itself, a little before each batch: removing the keys and fields that have
//! expired, and the parts of collections that have been removed.

use hedgerow_machine::Table;

use super::collection::{Collection, Shape};
use super::deadlines::Deadlines;
use super::record::Head;
use super::summary::Summary;
use super::value::address;
use super::{Database, Entry, Kind, Millis, unless_damaged};

/// How many keys, and how many members, one batch sweeps away beyond what the batch before added.
/// The others are invisible while they wait.
const SWEPT_KEYS_MIN: usize = 1024;
const SWEPT_MEMBERS_MIN: usize = 4096;

/// A collection of up to this many members goes at once.
pub(crate) const DISCARDED_MEMBERS_MAX: usize = 128;

impl Summary {
    /// Removes the collection with this encoded shape, or leaves the rest of it for later. The
    /// shape then waits as the collection's part number 0, which no page has.
    pub(super) fn discard(&mut self, parts: &mut Table, shape: &[u8]) {
        self.erode(parts, shape, DISCARDED_MEMBERS_MAX);
    }

    /// Returns how much of the quota is left.
    fn erode(&mut self, parts: &mut Table, shape: &[u8], quota: usize) -> usize {
        let mut collection = Collection::new(&mut *parts, Shape::decode(shape));
        let (left, shape) = (collection.erode(quota), collection.shape);
        if !shape.is_empty() {
            let (id, mut encoded) = (shape.id, Vec::new());
            shape.encode(&mut encoded);
            parts.put(&address(id, 0), &encoded);
            unless_damaged(self.garbage.insert(parts, &id.to_be_bytes(), &[]));
        }
        left
    }
}

impl Database {
    fn count_before(&self, deadline: Millis) -> usize {
        self.summary.deadlines.count_before(&self.parts, deadline)
    }

    /// How many keys are live.
    pub(crate) fn count(&self, now: Millis) -> usize {
        let expired = self.count_before(self.wholly_held_since().unwrap_or(now));
        let held = self.holds.iter().filter_map(|it| it.keys.hashes()).flatten();
        let is_kept_live = |(key, entry): &(&[u8], Entry<'_>)| {
            entry.deadline().is_some_and(|it| it < now) && self.get(key, now).is_some()
        };
        let kept_live =
            held.flat_map(|&hash| self.entries_within(hash..=hash)).filter(is_kept_live);
        (self.summary.keys as usize + kept_live.count()).saturating_sub(expired)
    }

    /// How many keys [`count`](Self::count) must look at.
    pub(crate) fn held_keys(&self) -> usize {
        self.holds.iter().filter_map(|it| it.keys.hashes()).map(<[u64]>::len).sum()
    }

    pub(super) fn wholly_held_since(&self) -> Option<Millis> {
        self.holds.iter().find(|it| it.keys.hashes().is_none()).map(|it| it.since)
    }

    pub(super) fn may_sweep(&self, hash: u64) -> bool {
        !self.holds.iter().any(|it| it.keys.has(hash))
    }

    /// No key that may be swept has an earlier one of these `deadlines`.
    fn first_of(&self, deadlines: &Deadlines) -> Option<Millis> {
        match &self.holds[..] {
            [] => deadlines.earliest(),
            _ if self.wholly_held_since().is_some() => None,
            _ => deadlines.earliest_of(&self.parts, |hash| self.may_sweep(hash)),
        }
    }

    /// Makes the indexes follow the record of the key with this `hash`.
    #[inline]
    pub(super) fn move_deadlines(&mut self, hash: u64, old: Option<Head>, new: Option<Head>) {
        let [old_deadline, new_deadline] = [old, new].map(|head| head?.deadline);
        if old_deadline != new_deadline {
            self.move_key_deadline(hash, old_deadline, new_deadline);
        }
        let [old_first, new_first] = [old, new].map(|head| head?.field_deadline());
        if old_first != new_first {
            self.summary.field_deadlines.replace(&mut self.parts, hash, old_first, new_first);
        }
    }

    #[inline]
    fn move_key_deadline(&mut self, hash: u64, old: Option<Millis>, new: Option<Millis>) {
        let deadlines = &mut self.summary.deadlines;
        self.summary.added += usize::from(new.is_some());
        if !self.has_layout_1 {
            return deadlines.replace(&mut self.parts, hash, old, new);
        }
        // Version 1 made the removal and the addition one after the other.
        for (old, new) in [(old, None), (None, new)] {
            deadlines.replace(&mut self.parts, hash, old, new);
            deadlines.settle(&mut self.parts);
        }
    }

    /// The last millisecond in which there is nothing to sweep.
    pub(crate) fn idle_until(&self) -> Option<Millis> {
        let Summary { garbage, deadlines, field_deadlines, .. } = &self.summary;
        let first =
            self.first_of(deadlines).into_iter().chain(self.first_of(field_deadlines)).min();
        if garbage.is_empty() { first } else { Some(0) }
    }

    fn is_due(&self, deadlines: &Deadlines, now: Millis) -> bool {
        deadlines.earliest().is_some_and(|first| first < now) && self.wholly_held_since().is_none()
    }

    /// `on_expiry` is told of each key that goes.
    pub(crate) fn sweep(&mut self, now: Millis, on_expiry: impl FnMut(&[u8])) {
        let added = std::mem::take(&mut self.summary.added);
        self.notices.now = now;
        if self.is_due(&self.summary.deadlines, now) {
            self.summary.deadlines.settle(&mut self.parts);
            self.sweep_keys(now, SWEPT_KEYS_MIN + added, on_expiry);
            self.summary.deadlines.settle(&mut self.parts);
        }
        if self.is_due(&self.summary.field_deadlines, now) {
            self.summary.field_deadlines.settle(&mut self.parts);
            self.sweep_fields(now, SWEPT_KEYS_MIN + added);
            self.summary.field_deadlines.settle(&mut self.parts);
        }
        let mut quota = SWEPT_MEMBERS_MIN + added;
        while quota > 0 && !self.summary.garbage.is_empty() {
            let first = self.summary.garbage.range(&self.parts, 0..1).next();
            let Some(Ok(Ok(id))) = first.map(|it| it.map(|(id, _)| id.try_into())) else { return };
            let place = address(u64::from_be_bytes(id), 0);
            let Some(shape) = unless_damaged(self.parts.get(&place)).map(Vec::from) else { return };
            self.parts.delete(&place);
            unless_damaged(self.summary.garbage.remove(&mut self.parts, &id));
            quota = self.summary.erode(&mut self.parts, &shape, quota);
        }
    }

    /// Up to `quota` keys that may be swept, and whose `deadline_of` has passed.
    fn due_keys(
        &self,
        deadlines: &Deadlines,
        deadline_of: fn(Entry<'_>) -> Option<Millis>,
        now: Millis,
        quota: usize,
    ) -> Vec<Vec<u8>> {
        let due = deadlines.settled(&self.parts).take_while(|it| it.at < now);
        let hashes = due.map(|it| it.hash).filter(|&hash| self.may_sweep(hash));
        let entries = hashes.take(quota).flat_map(|hash| self.entries_within(hash..=hash));
        let expired = entries.filter(|&(_, entry)| deadline_of(entry).is_some_and(|it| it < now));
        expired.map(|(key, _)| key.to_vec()).collect()
    }

    fn sweep_keys(&mut self, now: Millis, quota: usize, mut on_expiry: impl FnMut(&[u8])) {
        for key in self.due_keys(&self.summary.deadlines, |it| it.deadline(), now, quota) {
            self.remove(&key, now);
            self.expired.keys += 1;
            on_expiry(&key);
        }
    }

    fn sweep_fields(&mut self, now: Millis, mut quota: usize) {
        for key in
            self.due_keys(&self.summary.field_deadlines, |it| it.field_deadline(), now, quota)
        {
            let swept = self.edit((&key, Kind::Hash), &["hexpired"], now, |hash| {
                Ok(hash.sweep_fields(now, &mut quota))
            });
            self.expired.fields += swept.expect("only a hash has fields") as u64;
            if quota == 0 {
                break;
            }
        }
        // These changes are no command's, so they neither raise the next sweep's quota nor take from an allowance.
        self.summary.added = 0;
        self.written_bytes = 0;
    }

    /// Whether `key` or a field of it is live at `clock` but no longer at `now`. Without a key, whether any may be.
    pub(crate) fn expires_within(&self, key: Option<&[u8]>, clock: Millis, now: Millis) -> bool {
        let Some(key) = key else {
            return self.count_before(now) > self.count_before(clock)
                || self.first_of(&self.summary.field_deadlines).is_some_and(|first| first < now);
        };
        self.get(key, clock).is_some_and(|entry| {
            let loses_fields = || {
                let hash = entry.collection(Kind::Hash);
                hash.is_ok_and(|it| {
                    it.fields_expiring_before(now) > it.fields_expiring_before(clock)
                })
            };
            entry.deadline().is_some_and(|it| it < now)
                || (entry.field_deadline().is_some_and(|it| it < now) && loses_fields())
        })
    }
}
