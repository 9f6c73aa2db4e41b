//! What a database does by itself, a little before each batch: removing the keys that have
//! expired, and the parts of collections that have been removed.

use hedgerow_machine::Table;

use super::collection::{Collection, Shape};
use super::deadlines::Deadline;
use super::summary::Summary;
use super::value::address;
use super::{Database, Entry, Millis, unless_damaged};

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

    fn wholly_held_since(&self) -> Option<Millis> {
        self.holds.iter().find(|it| it.keys.hashes().is_none()).map(|it| it.since)
    }

    fn may_sweep(&self, hash: u64) -> bool {
        !self.holds.iter().any(|it| it.keys.has(hash))
    }

    /// No key that may be swept has an earlier deadline.
    fn first_deadline(&self) -> Option<Millis> {
        let deadlines = &self.summary.deadlines;
        match &self.holds[..] {
            [] => deadlines.earliest(),
            _ if self.wholly_held_since().is_some() => None,
            _ => deadlines.earliest_of(&self.parts, |hash| self.may_sweep(hash)),
        }
    }

    /// Moves the deadline of the key with this `hash`.
    #[inline]
    pub(super) fn move_deadline(&mut self, hash: u64, old: Option<Millis>, new: Option<Millis>) {
        if old == new {
            return;
        }
        let deadlines = &mut self.summary.deadlines;
        if let Some(at) = old {
            deadlines.remove(&mut self.parts, Deadline { at, hash });
        }
        // Version 1 made the removal and the addition one after the other.
        if self.settles_each_deadline {
            deadlines.settle(&mut self.parts);
        }
        if let Some(at) = new {
            deadlines.add(&mut self.parts, Deadline { at, hash });
            self.summary.added += 1;
        }
        if self.settles_each_deadline {
            deadlines.settle(&mut self.parts);
        }
    }

    /// The last millisecond in which there is nothing to sweep.
    pub(crate) fn idle_until(&self) -> Option<Millis> {
        if self.summary.garbage.is_empty() { self.first_deadline() } else { Some(0) }
    }

    /// `on_expiry` is told of each key that goes.
    pub(crate) fn sweep(&mut self, now: Millis, on_expiry: impl FnMut(&[u8])) {
        let added = std::mem::take(&mut self.summary.added);
        let is_due = self.summary.deadlines.earliest().is_some_and(|first| first < now);
        if is_due && self.wholly_held_since().is_none() {
            self.summary.deadlines.settle(&mut self.parts);
            self.sweep_keys(now, SWEPT_KEYS_MIN + added, on_expiry);
            self.summary.deadlines.settle(&mut self.parts);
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

    fn sweep_keys(&mut self, now: Millis, quota: usize, mut on_expiry: impl FnMut(&[u8])) {
        let due = self.summary.deadlines.settled(&self.parts).take_while(|it| it.at < now);
        let hashes = due.map(|it| it.hash).filter(|&hash| self.may_sweep(hash));
        let entries = hashes.take(quota).flat_map(|hash| self.entries_within(hash..=hash));
        let expired = entries.filter(|(_, entry)| entry.deadline().is_some_and(|it| it < now));
        for key in Vec::from_iter(expired.map(|(key, _)| key.to_vec())) {
            self.remove(&key, now);
            on_expiry(&key);
        }
    }

    /// Whether `key`, or any key, is live at `clock` but no longer at `now`.
    pub(crate) fn expires_within(&self, key: Option<&[u8]>, clock: Millis, now: Millis) -> bool {
        match key {
            Some(key) => self.get(key, clock).and_then(Entry::deadline).is_some_and(|it| it < now),
            None => self.count_before(now) > self.count_before(clock),
        }
    }
}
