//! One database: a table with a record for each key, and a table for the parts of large values.

use std::ops::RangeInclusive;
use std::sync::Arc;

use hedgerow_machine::{HashedKey, Table, Version};

use super::buckets::{CURSOR_SHIFT, Pair};
use super::collection::{Collection, Contents, Edit, Kind, SWEPT_BYTES_PER_MEMBER, Shape, View};
use super::entry::Entry;
use super::key_set::KeySet;
use super::notices::{Class, Classes, Notices};
use super::record::{Body, Head, Record};
use super::summary::Summary;
use super::uses::Measure;
use super::value::{self, PIECE_BYTES, Value};
use super::watch::{Watch, WatchState};
use super::{Millis, unless_damaged};
use crate::error::CommandError;
use crate::gauges::{Expired, Lookups};
use crate::migration::follows_valkey;

/// One of the sixteen that SELECT chooses from.
#[derive(Default)]
pub(crate) struct Database {
    pub(super) records: Table,
    pub(super) parts: Table,
    pub(super) summary: Summary,
    /// About how much has been rewritten, for the interpreter to take.
    pub(crate) written_bytes: usize,
    /// The reservations of its keys.
    pub(super) holds: Vec<Hold>,
    /// Whether an import follows another server, which alone says when a key or a field has expired.
    pub(super) is_following: bool,
    /// Whether tables are laid out as under version 1, which never writes to a clone.
    pub(crate) has_layout_1: bool,
    /// What queries see while changes are installed.
    pub(super) before_installing: Option<Box<Database>>,
    pub(super) scratch: [Vec<u8>; 2],
    pub(crate) notices: Notices,
    pub(super) expired: Expired,
    /// What the policy of eviction needs kept of each key's use.
    pub(crate) measure: Option<Measure>,
}

/// Keys that are reserved. They neither expire nor are swept, since a worker's changes rest on them.
#[derive(Clone)]
pub(super) struct Hold {
    pub(super) keys: Arc<KeySet>,
    pub(super) since: Millis,
}

fn record_in<'a>(records: &'a Table, key: HashedKey<'_>) -> Option<Record<'a>> {
    unless_damaged(records.get_hashed(key)).map(Record::decode)
}

/// Frees what `key` has outside its `record`, which the caller must replace or delete.
#[inline]
fn release(summary: &mut Summary, parts: &mut Table, key: &[u8], record: Record<'_>) -> Head {
    match record.head.body {
        Body::Short => {}
        Body::Long { id, .. } => value::delete_pieces(parts, id, record.tail),
        Body::Collection { .. } | Body::ExpiringHash { .. } => summary.discard(parts, record.tail),
    }
    summary.used_bytes -= record.weight(key);
    record.head
}

impl Database {
    pub(crate) fn prefetch<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) {
        self.records.prefetch(keys);
    }

    /// Prefetches members, each named after its key.
    pub(crate) fn prefetch_members(&self, members: &[Pair<'_>]) {
        let mut addresses = Vec::new();
        for members in members.chunk_by(|a, b| a.0 == b.0) {
            let record = self.record(members[0].0).filter(|it| it.head.kind().is_some());
            if let Some(buckets) = record.and_then(|record| Shape::decode(record.tail).buckets) {
                addresses.extend(members.iter().map(|it| buckets.address_for(&self.parts, it.1)));
            }
        }
        self.parts.prefetch(addresses.iter().map(|address| &address[..]));
    }

    pub(super) fn record(&self, key: &[u8]) -> Option<Record<'_>> {
        record_in(&self.records, self.records.hashed(key))
    }

    /// Since when the key is reserved, if it is.
    pub(crate) fn held_since(&self, key: &[u8]) -> Option<Millis> {
        self.holds.iter().find(|it| it.keys.has(self.records.hash(key))).map(|it| it.since)
    }

    pub(super) fn is_live(&self, key: &[u8], head: Head, now: Millis) -> bool {
        head.is_live(now) || self.held_since(key).is_some_and(|since| head.is_live(since))
    }

    /// The time by which a hash's fields expire, if any has.
    #[inline]
    fn expired_before(&self, key: &[u8], head: Head, now: Millis) -> Option<Millis> {
        let first = head.field_deadline().filter(|&first| first < now)?;
        Some(self.held_since(key).map_or(now, |since| since.min(now))).filter(|&now| first < now)
    }

    #[inline]
    fn live_entry<'a>(
        &'a self,
        key: &[u8],
        record: Option<Record<'a>>,
        now: Millis,
    ) -> Option<Entry<'a>> {
        let record = record.filter(|record| self.is_live(key, record.head, now))?;
        Some(Entry {
            record,
            parts: &self.parts,
            expired_before: self.expired_before(key, record.head, now),
        })
    }

    pub(crate) fn get(&self, key: &[u8], now: Millis) -> Option<Entry<'_>> {
        let entry = self.live_entry(key, self.record(key), now);
        Lookups::count(entry.is_some());
        entry
    }

    pub(crate) fn is_of_a_worker(&self) -> bool {
        self.summary.is_of_a_worker()
    }

    pub(crate) fn string(
        &self,
        key: &[u8],
        now: Millis,
    ) -> Result<Option<Value<'_>>, CommandError> {
        self.get(key, now).map(Entry::string).transpose()
    }

    /// A key that is not there is an empty collection of any kind.
    pub(crate) fn read(
        &self,
        key: &[u8],
        kind: Kind,
        now: Millis,
    ) -> Result<View<'_>, CommandError> {
        let empty = || Ok(Collection::new(&self.parts, Shape::new(0)));
        self.get(key, now).map_or_else(empty, |entry| entry.collection(kind))
    }

    /// Lets `change` work on a collection, which comes and goes with its members. Subscribers hear of `events` if it
    /// changes anything.
    pub(crate) fn edit<T>(
        &mut self,
        (key, kind): (&[u8], Kind),
        events: &[&'static str],
        now: Millis,
        change: impl FnOnce(&mut Edit<'_>) -> Result<T, CommandError>,
    ) -> Result<T, CommandError> {
        let hashed = self.records.hashed(key);
        let record = record_in(&self.records, hashed);
        let shape = match record {
            None => Shape::new(self.summary.next_id),
            Some(record) if !self.is_live(key, record.head, now) => {
                self.remove(key, now);
                return self.edit((key, kind), events, now, change);
            }
            Some(record) if record.head.kind() == Some(kind) => Shape::decode(record.tail),
            Some(_) => return Err(CommandError::WRONG_TYPE),
        };
        let expired_before = record.and_then(|it| self.expired_before(key, it.head, now));
        let draws_evenly = !self.has_layout_1 && matches!(kind, Kind::Set | Kind::Hash);
        let mut collection =
            Collection { expired_before, draws_evenly, ..Collection::new(&mut self.parts, shape) };
        let outcome = change(&mut collection);
        if collection.effects.changes == 0 {
            return outcome;
        }
        let first_deadline =
            if kind == Kind::Hash { collection.first_field_deadline() } else { None };
        let Collection { shape, effects, .. } = collection;
        let mut tail = std::mem::take(&mut self.scratch[1]);
        shape.encode(&mut tail);
        let (old, bytes, is_empty) = (record.map(|it| it.head), shape.bytes(), shape.is_empty());
        let body = match first_deadline {
            Some(first_deadline) => Body::ExpiringHash { bytes, first_deadline },
            None => Body::Collection { kind, bytes },
        };
        self.summary.used_bytes -= record.map_or(0, |it| it.weight(key));
        self.summary.added += effects.changes + effects.written_bytes / SWEPT_BYTES_PER_MEMBER;
        self.written_bytes += effects.written_bytes + effects.bucket_bytes.min(bytes);
        match (old, is_empty) {
            (None, true) => self.notify(Class::New, "new", key),
            (Some(old), true) => self.delete_record(hashed, old),
            (Some(old), false) if !effects.is_watched => {
                self.store(hashed, Record { head: Head { body, ..old }, tail: &tail })
            }
            (_, false) => {
                self.summary.take_ids(if old.is_none() { Shape::IDS } else { 0 });
                self.write(hashed, old, (body, &tail), old.and_then(|old| old.deadline));
            }
        }
        self.scratch[1] = tail;
        if self.notices.wanted != Classes::default() {
            effects
                .events
                .unwrap_or(events)
                .iter()
                .for_each(|event| self.notify(Class::of(kind), event, key));
            if is_empty {
                self.notify(Class::Generic, "del", key);
            }
        }
        outcome
    }

    fn store(&mut self, key: HashedKey<'_>, record: Record<'_>) {
        record.encode(&mut self.scratch[0]);
        self.summary.used_bytes += record.weight(key.bytes());
        self.records.put_hashed(key, &self.scratch[0]);
        self.written_bytes += self.scratch[0].len();
    }

    /// Gives `key` a new record, in place of `old`, whose weight the caller has taken off.
    #[inline(always)]
    fn write(
        &mut self,
        key: HashedKey<'_>,
        old: Option<Head>,
        body: (Body, &[u8]),
        due: Option<Millis>,
    ) {
        self.summary.version += 1;
        self.summary.keys += u64::from(old.is_none());
        let head = Head { version: self.summary.version, deadline: due, body: body.0 };
        self.store(key, Record { head, tail: body.1 });
        self.move_deadlines(key.hash(), old, Some(head));
        self.count_uses(key.hash(), old.is_some().into());
        self.note_change(key.bytes(), old, true);
    }

    fn delete_record(&mut self, key: HashedKey<'_>, old: Head) {
        self.records.delete_hashed(key);
        self.summary.count_removal(key.hash(), old.version);
        self.move_deadlines(key.hash(), Some(old), None);
        self.forget_use(key.hash());
        self.note_change(key.bytes(), Some(old), false);
    }

    /// [Releases](release) the record of `key`, if it has one.
    #[inline]
    fn vacate(&mut self, key: HashedKey<'_>) -> Option<Head> {
        let record = record_in(&self.records, key)?;
        Some(release(&mut self.summary, &mut self.parts, key.bytes(), record))
    }

    /// A live key's record, which the caller must write again.
    fn take_record(&mut self, key: HashedKey<'_>, now: Millis) -> Option<(Head, Vec<u8>)> {
        let record = self.live_entry(key.bytes(), record_in(&self.records, key), now)?.record;
        let (weight, taken) = (record.weight(key.bytes()), (record.head, record.tail.to_vec()));
        self.summary.used_bytes -= weight;
        Some(taken)
    }

    pub(crate) fn put(&mut self, key: &[u8], value: &[u8], deadline: Option<Millis>) {
        let key = self.records.hashed(key);
        let old = self.vacate(key);
        self.write_string(key, old, value, deadline);
    }

    /// Replaces a string, if there is one, with what `change` makes of it. The key keeps its deadline.
    pub(crate) fn update<V: AsRef<[u8]>>(
        &mut self,
        key: &[u8],
        now: Millis,
        change: impl FnOnce(Option<Value<'_>>) -> Result<V, CommandError>,
    ) -> Result<V, CommandError> {
        let hashed = self.records.hashed(key);
        let stored = record_in(&self.records, hashed);
        let live = self.live_entry(key, stored, now);
        let (value, deadline) =
            (change(live.map(Entry::string).transpose()?)?, live.and_then(Entry::deadline));
        let old = stored.map(|record| release(&mut self.summary, &mut self.parts, key, record));
        self.write_string(hashed, old, value.as_ref(), deadline);
        Ok(value)
    }

    #[inline]
    fn write_string(
        &mut self,
        key: HashedKey<'_>,
        old: Option<Head>,
        value: &[u8],
        deadline: Option<Millis>,
    ) {
        if value.len() <= PIECE_BYTES {
            return self.write(key, old, (Body::Short, value), deadline);
        }
        let (id, mut present) = (self.summary.take_ids(1), Vec::new());
        value::patch_pieces(&mut self.parts, (id, &mut present), 0, value);
        self.written_bytes += value.len();
        self.write(key, old, (Body::Long { id, len: value.len() }, &present), deadline);
    }

    /// Puts a new collection, which may be empty, in place of whatever `key` holds. Subscribers hear of `events` unless it is.
    pub(crate) fn replace(
        &mut self,
        (key, kind): (&[u8], Kind),
        events: &[&'static str],
        fill: impl FnOnce(&mut Edit<'_>),
    ) {
        let was_there = self.remove(key, self.notices.now);
        let earlier_notices = self.notices.list.len();
        let filled = self.edit((key, kind), events, 0, |collection| {
            fill(collection);
            Ok(!collection.is_empty())
        });
        let is_there = filled.expect("a key that was removed is of no wrong type");
        if was_there {
            self.notices
                .list
                .extract_if(earlier_notices.., |it| it.class == Class::New)
                .for_each(drop);
        }
        if was_there && !is_there {
            self.notify(Class::Generic, "del", key);
        }
    }

    pub(crate) fn paste(&mut self, key: &[u8], contents: &Contents, deadline: Option<Millis>) {
        match contents {
            Contents::String(value) => self.put(key, value, deadline),
            Contents::Collection(kind, entries) => {
                self.replace((key, *kind), &[], |collection| collection.paste(*kind, entries));
                self.set_deadline(key, deadline, 0);
            }
        }
    }

    /// As [`remove`](Self::remove), and subscribers hear of it.
    pub(crate) fn delete(&mut self, key: &[u8], now: Millis) -> bool {
        let was_live = self.remove(key, now);
        if was_live {
            self.notify(Class::Generic, "del", key);
        }
        was_live
    }

    /// Removes all the members of a collection at once, with the events of an [`edit`](Self::edit) that does.
    pub(crate) fn empty(&mut self, (key, kind): (&[u8], Kind), event: &'static str, now: Millis) {
        if self.remove(key, now) {
            self.notify(Class::of(kind), event, key);
            self.notify(Class::Generic, "del", key);
        }
    }

    /// Returns whether the key was live.
    pub(crate) fn remove(&mut self, key: &[u8], now: Millis) -> bool {
        let hashed = self.records.hashed(key);
        let Some(old) = self.vacate(hashed) else { return false };
        self.delete_record(hashed, old);
        self.is_live(key, old, now)
    }

    /// The parts stay where they are. The keys must differ.
    pub(crate) fn rename(&mut self, from: &[u8], to: &[u8], now: Millis) {
        let [from, to] = [from, to].map(|key| self.records.hashed(key));
        let Some((head, tail)) = self.take_record(from, now) else { return };
        self.delete_record(from, head);
        let old = self.vacate(to);
        self.write(to, old, (head.body, &tail), head.deadline);
    }

    /// Writes `patch` at `offset` of a string, which is created or padded with zeros if need be.
    /// The cost does not depend on the string's size.
    pub(crate) fn patch(&mut self, key: &[u8], offset: usize, patch: &[u8], now: Millis) {
        if !matches!(self.string(key, now), Ok(Some(_))) {
            self.put(key, b"", None);
        }
        let key = self.records.hashed(key);
        let Some((head, mut tail)) = self.take_record(key, now) else { return };
        let end = offset + patch.len();
        let body = match head.body {
            Body::Long { id, len } => Body::Long { id, len: len.max(end) },
            _ if end <= PIECE_BYTES => {
                value::patch(&mut tail, offset, patch);
                Body::Short
            }
            _ => {
                let (id, short) = (self.summary.take_ids(1), std::mem::take(&mut tail));
                value::patch_pieces(&mut self.parts, (id, &mut tail), 0, &short);
                Body::Long { id, len: end }
            }
        };
        if let Body::Long { id, .. } = body {
            value::patch_pieces(&mut self.parts, (id, &mut tail), offset, patch);
            self.written_bytes += 2 * PIECE_BYTES;
        }
        self.write(key, Some(head), (body, &tail), head.deadline);
    }

    /// A new deadline that is no later than this removes its key or field at once.
    #[inline]
    pub(crate) fn horizon(&self, now: Millis) -> Millis {
        if self.is_following { Millis::MIN } else { now }
    }

    /// A deadline that has come removes the key.
    pub(crate) fn set_deadline(&mut self, key: &[u8], deadline: Option<Millis>, now: Millis) {
        if deadline.is_some_and(|deadline| deadline <= self.horizon(now)) {
            self.remove(key, now);
            return;
        }
        let key = self.records.hashed(key);
        if let Some((head, tail)) = self.take_record(key, now) {
            self.write(key, Some(head), (head.body, &tail), deadline);
        }
    }

    /// Gives `key` the record that a worker has made for it, or none. The worker has seen to its parts.
    pub(super) fn install_record(&mut self, key: &[u8], record: Option<&[u8]>) {
        // The worker could touch a key that was lost only by deleting it.
        self.remove_lost(key);
        let old = self.record(key).map(|old| (old.head, old.weight(key)));
        self.summary.used_bytes -= old.map_or(0, |(_, weight)| weight);
        let key = self.records.hashed(key);
        match (old.map(|(head, _)| head), record.map(Record::decode)) {
            (Some(old), None) if self.is_live(key.bytes(), old, self.notices.now) => {
                self.delete_record(key, old)
            }
            // The worker may have created the key before it removed it, which must fail a watch.
            (old, None) => {
                old.into_iter().for_each(|old| self.delete_record(key, old));
                self.summary.count_unknown_removal();
                self.notify(Class::Created, "", key.bytes());
            }
            // The change fails no watch.
            (Some(old), Some(new)) if old.version == new.head.version => self.store(key, new),
            (old, Some(Record { head, tail })) => {
                self.write(key, old, (head.body, tail), head.deadline)
            }
        }
        // It belongs to no program.
        self.written_bytes = 0;
    }

    pub(super) fn clear(&mut self) {
        if self.summary.keys > 0 || self.has_lost_keys() {
            [&mut self.records, &mut self.parts].into_iter().for_each(Table::clear);
            self.summary.count_removal_of_all();
        }
    }

    /// How many keys there are, and how many have a deadline. Unswept ones count.
    pub(crate) fn sizes(&self) -> [usize; 2] {
        [self.summary.keys as usize, self.summary.deadlines.len()]
    }

    /// How many hashes have fields that expire.
    pub(crate) fn expiring_hashes(&self) -> usize {
        self.summary.field_deadlines.len()
    }

    /// Every key, in the order of their hashes.
    pub(crate) fn live_entries(&self, now: Millis) -> impl Iterator<Item = (&[u8], Entry<'_>)> {
        self.entries_within(0..=u64::MAX)
            .filter(move |(key, it)| self.is_live(key, it.record.head, now))
    }

    pub(super) fn entries_within(
        &self,
        hashes: RangeInclusive<u64>,
    ) -> impl Iterator<Item = (&[u8], Entry<'_>)> {
        let pairs = self.records.scan(hashes).map_while(|pair| unless_damaged(pair.map(Some)));
        pairs.map(|(key, it)| {
            (key, Entry { record: Record::decode(it), parts: &self.parts, expired_before: None })
        })
    }

    /// The keys in the order of their hashes, from `hash` on and around. Unswept ones are `None`.
    pub(crate) fn keys_around(
        &self,
        hash: u64,
        now: Millis,
    ) -> impl Iterator<Item = Option<&[u8]>> {
        let entries = self.entries_within(hash..=u64::MAX).chain(self.entries_within(0..=hash));
        entries.map(move |(key, entry)| self.is_live(key, entry.record.head, now).then_some(key))
    }

    /// About `count` keys in the order of their hashes, each with its type's name, and the cursor
    /// to go on from, or 0 at the end. A cursor means the same on every member.
    pub(crate) fn scan(&self, cursor: u64, count: usize, now: Millis) -> (Vec<(&[u8], &str)>, u64) {
        let (mut keys, mut last) = (Vec::new(), None);
        let Some(first) = cursor.checked_mul(1 << CURSOR_SHIFT) else { return (keys, 0) };
        for (passed, (key, entry)) in self.entries_within(first..=u64::MAX).enumerate() {
            let place = self.records.hash(key) >> CURSOR_SHIFT;
            if last.replace(place) != Some(place) && passed >= count {
                return (keys, place);
            }
            keys.extend(
                self.is_live(key, entry.record.head, now).then(|| (key, entry.type_name())),
            );
        }
        (keys, 0)
    }

    /// It changes with every write.
    pub(crate) fn version(&self) -> u64 {
        self.summary.version
    }

    pub(crate) fn state_of(
        &self,
        key: &[u8],
        watch: Watch,
        now: Millis,
        version: Version,
    ) -> WatchState {
        let head = self.record(key).map(|record| record.head);
        let exists = head.is_some_and(|head| self.is_live(key, head, now));
        let is_swapped = watch.version < self.summary.swapped_version;
        if is_swapped && !exists && !watch.existed && follows_valkey(version) {
            return WatchState::InDoubt;
        }
        let has_changed = exists != watch.existed
            || head.is_some_and(|head| head.version > watch.version)
            // A field may have expired that the sweep has not reached.
            || head.is_some_and(|head| watch.existed && self.expired_before(key, head, now).is_some())
            || (is_swapped && watch.existed);
        match head {
            _ if has_changed => WatchState::Changed,
            None if self.summary.removed_version(self.records.hash(key)) > watch.version => {
                WatchState::InDoubt
            }
            _ => WatchState::Unchanged,
        }
    }
}
