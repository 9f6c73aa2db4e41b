//! The keys, their values and their deadlines, in three tables of the store.

mod deadlines;
mod record;
mod tally;
mod value;

use std::sync::Arc;

use hedgerow::Table;

use self::deadlines::Deadlines;
use self::record::{Body, Head, Record};
pub(crate) use self::tally::Tally;
pub(crate) use self::value::Value;
use self::value::{PIECE_BYTES, Pieces};
use crate::Gauges;
use crate::program::Watch;

/// Milliseconds of log time since the Unix epoch.
pub(crate) type Millis = i64;

/// A cursor is a hash without this many low bits, so that clients can hold it in a double.
const CURSOR_SHIFT: u32 = 16;

/// How many expired keys one batch sweeps away, beyond as many as the batch before gave deadlines.
/// The others are invisible while they wait.
const SWEEP_KEYS_MIN: u64 = 1024;

/// A read fails only on damage, and then the node stops before anything that follows gets out.
fn unless_damaged<T: Default, E>(read: Result<T, E>) -> T {
    read.unwrap_or_default()
}

/// A live key's contents.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) value: Value<'a>,
    /// The last millisecond of its life.
    pub(crate) deadline: Option<Millis>,
}

/// The Redis [`StateMachine`](hedgerow::StateMachine).
#[derive(Default)]
pub struct Keyspace {
    records: Table,
    pieces: Pieces,
    deadlines: Deadlines,
    pub(crate) tally: Tally,
    /// How much this member has replied to the latest batch. It is no part of the replicated state.
    pub(crate) batch_reply_bytes: usize,
    /// How much the running program has rewritten, about.
    pub(crate) written_bytes: usize,
    scratch: Vec<u8>,
    gauges: Arc<Gauges>,
}

impl Keyspace {
    /// For this member's [`ServerInfo`](crate::ServerInfo).
    pub fn gauges(&self) -> Arc<Gauges> {
        self.gauges.clone()
    }

    pub(crate) fn update_gauges(&self) {
        self.gauges.follow(&self.tally.rules);
    }

    pub(crate) fn named_tables(&mut self) -> Vec<(&str, &mut Table)> {
        vec![
            ("redis.keys", &mut self.records),
            ("redis.pieces", &mut self.pieces.0),
            ("redis.deadlines", &mut self.deadlines.table),
        ]
    }

    pub(crate) fn prefetch<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) {
        self.records.prefetch(keys);
    }

    fn record(&self, key: &[u8]) -> Option<Record<'_>> {
        unless_damaged(self.records.get(key)).map(Record::decode)
    }

    fn live_record(&self, key: &[u8], now: Millis) -> Option<Record<'_>> {
        self.record(key).filter(|record| record.head.is_live(now))
    }

    pub(crate) fn get(&self, key: &[u8], now: Millis) -> Option<Entry<'_>> {
        let record = self.live_record(key, now)?;
        Some(Entry { value: self.pieces.value_of(record), deadline: record.head.deadline })
    }

    /// Gives `key` a new record, in place of `old`, whose weight the caller has taken off.
    fn write(&mut self, key: &[u8], old: Option<Head>, body: (Body, &[u8]), due: Option<Millis>) {
        self.tally.version += 1;
        self.tally.keys += u64::from(old.is_none());
        let head = Head { version: self.tally.version, deadline: due, body: body.0 };
        let record = Record { head, tail: body.1 };
        record.encode(&mut self.scratch);
        self.tally.rules.used_bytes += record.weight(key);
        self.records.put(key, &self.scratch);
        self.written_bytes += self.scratch.len();
        self.move_deadline(key, old.and_then(|old| old.deadline), due);
    }

    fn move_deadline(&mut self, key: &[u8], old: Option<Millis>, new: Option<Millis>) {
        if old == new {
            return;
        }
        let (hash, first) = (self.records.hash(key), self.tally.first_deadline);
        self.deadlines.replace(hash, old, new);
        self.tally.deadlines_added += u64::from(new.is_some());
        self.tally.first_deadline = match old == first {
            true => self.deadlines.from(0).next().map(|(deadline, _)| deadline),
            false => first.into_iter().chain(new).min(),
        };
    }

    /// Frees what `key` has outside its record, which the caller must replace or delete.
    fn vacate(&mut self, key: &[u8]) -> Option<Head> {
        let record = unless_damaged(self.records.get(key)).map(Record::decode)?;
        self.pieces.delete(record);
        self.tally.rules.used_bytes -= record.weight(key);
        Some(record.head)
    }

    /// A live key's record, which the caller must write again.
    fn take_record(&mut self, key: &[u8], now: Millis) -> Option<(Head, Vec<u8>)> {
        let record = self.live_record(key, now)?;
        let (weight, taken) = (record.weight(key), (record.head, record.tail.to_vec()));
        self.tally.rules.used_bytes -= weight;
        Some(taken)
    }

    pub(crate) fn put(&mut self, key: &[u8], value: &[u8], deadline: Option<Millis>) {
        let old = self.vacate(key);
        if value.len() <= PIECE_BYTES {
            return self.write(key, old, (Body::Short, value), deadline);
        }
        let (id, mut present) = (self.tally.version + 1, Vec::new());
        self.pieces.patch(id, &mut present, 0, value);
        self.write(key, old, (Body::Long { id, len: value.len() }, &present), deadline);
    }

    /// Returns whether the key was live.
    pub(crate) fn remove(&mut self, key: &[u8], now: Millis) -> bool {
        let Some(old) = self.vacate(key) else { return false };
        self.records.delete(key);
        self.tally.count_removal(self.records.hash(key), old.version);
        self.move_deadline(key, old.deadline, None);
        old.is_live(now)
    }

    /// Writes `patch` at `offset` of a value, which is created or padded with zeros if need be.
    /// The cost does not depend on the value's size.
    pub(crate) fn patch(&mut self, key: &[u8], offset: usize, patch: &[u8], now: Millis) {
        if self.live_record(key, now).is_none() {
            self.put(key, b"", None);
        }
        let Some((head, mut tail)) = self.take_record(key, now) else { return };
        let end = offset + patch.len();
        let body = match head.body {
            Body::Short if end <= PIECE_BYTES => {
                value::patch(&mut tail, offset, patch);
                Body::Short
            }
            Body::Short => {
                let (id, short) = (self.tally.version + 1, std::mem::take(&mut tail));
                self.pieces.patch(id, &mut tail, 0, &short);
                Body::Long { id, len: end }
            }
            Body::Long { id, len } => Body::Long { id, len: len.max(end) },
        };
        if let Body::Long { id, .. } = body {
            self.pieces.patch(id, &mut tail, offset, patch);
            self.written_bytes += 2 * PIECE_BYTES;
        }
        self.write(key, Some(head), (body, &tail), head.deadline);
    }

    /// A deadline that has come removes the key.
    pub(crate) fn set_deadline(&mut self, key: &[u8], deadline: Option<Millis>, now: Millis) {
        if deadline.is_some_and(|deadline| deadline <= now) {
            self.remove(key, now);
        } else if let Some((head, tail)) = self.take_record(key, now) {
            self.write(key, Some(head), (head.body, &tail), deadline);
        }
    }

    pub(crate) fn clear(&mut self) {
        if self.tally.keys > 0 {
            self.named_tables().into_iter().for_each(|(_, table)| table.clear());
            self.tally.count_removal_of_all();
        }
    }

    /// How many keys are live, and how many others had to be counted.
    pub(crate) fn count(&self, now: Millis) -> (usize, usize) {
        let expired = self.deadlines.from(0).take_while(|&(deadline, _)| deadline < now).count();
        (self.tally.keys as usize - expired, expired)
    }

    fn records_within(
        &self,
        hashes: std::ops::RangeInclusive<u64>,
    ) -> impl Iterator<Item = (&[u8], Head)> {
        let pairs = self.records.scan(hashes).map_while(|pair| unless_damaged(pair.map(Some)));
        pairs.map(|(key, record)| (key, Record::decode(record).head))
    }

    /// About `count` keys in the order of their hashes, and the cursor to go on from, or 0 at the
    /// end. A cursor means the same on every member.
    pub(crate) fn scan(&self, cursor: u64, count: usize, now: Millis) -> (Vec<&[u8]>, u64) {
        let (mut keys, mut last) = (Vec::new(), None);
        let Some(first) = cursor.checked_mul(1 << CURSOR_SHIFT) else { return (keys, 0) };
        for (passed, (key, head)) in self.records_within(first..=u64::MAX).enumerate() {
            let place = self.records.hash(key) >> CURSOR_SHIFT;
            if last.replace(place) != Some(place) && passed >= count {
                return (keys, place);
            }
            keys.extend(head.is_live(now).then_some(key));
        }
        (keys, 0)
    }

    pub(crate) fn watch(&self, key: &[u8], now: Millis) -> Watch {
        Watch { version: self.tally.version, existed: self.live_record(key, now).is_some() }
    }

    pub(crate) fn is_unchanged(&self, key: &[u8], watch: Watch, now: Millis) -> bool {
        let head = self.record(key).map(|record| record.head);
        let removed = || self.tally.removed_version(self.records.hash(key));
        head.is_some_and(|head| head.is_live(now)) == watch.existed
            && head.map_or_else(removed, |head| head.version) <= watch.version
    }

    pub(crate) fn advance_to(&mut self, now: Millis) {
        self.tally.clock = now;
        let quota = SWEEP_KEYS_MIN + std::mem::take(&mut self.tally.deadlines_added);
        if self.tally.first_deadline.is_none_or(|first| now <= first) {
            return;
        }
        let due = self.deadlines.from(0).take_while(|&(deadline, _)| deadline < now);
        let records = due.take(quota as usize).flat_map(|(_, it)| self.records_within(it..=it));
        let expired = records.filter(|(_, head)| !head.is_live(now)).map(|(key, _)| key.to_vec());
        for key in Vec::from_iter(expired) {
            self.remove(&key, now);
        }
    }

    /// Whether `key`, or any key, is live at the latest batch's time but no longer at `now`.
    pub(crate) fn expires_by(&self, key: Option<&[u8]>, now: Millis) -> bool {
        let deadline = match key {
            Some(key) => self.get(key, self.tally.clock).and_then(|entry| entry.deadline),
            None => self.deadlines.from(self.tally.clock).next().map(|(deadline, _)| deadline),
        };
        deadline.is_some_and(|deadline| deadline < now)
    }
}
