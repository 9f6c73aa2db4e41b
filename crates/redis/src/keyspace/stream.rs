//! A stream. Its entries are in `sorted`: under each id, the fields and values as an
//! [item]. All else is in `items`, by key, in postcard:
//!
//! ```text
//! h                            History
//! g | group                    Group
//! c | (group) | consumer       Consumer          (name) is its length u32 and then the name
//! p | (group) | id             Delivery
//! q | (group) | (consumer) | id                  the same delivery, without a value
//! ```

use std::fmt;
use std::ops::{Deref, Range, RangeInclusive};

use hedgerow_machine::Table;
use serde::{Deserialize, Serialize};

use super::collection::{Collection, Edit, ShortBytes, pairs};
use super::{Millis, unless_damaged};
use crate::item;

/// Milliseconds in the upper half, and a sequence number in the lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(pub(crate) u128);

impl StreamId {
    pub(crate) const MIN: Self = Self(0);
    pub(crate) const MAX: Self = Self(u128::MAX);

    pub(crate) fn new(millis: u64, sequence: u64) -> Self {
        Self(u128::from(millis) << 64 | u128::from(sequence))
    }

    pub(crate) fn millis(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub(crate) fn next(self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }

    fn ending(key: &[u8]) -> Self {
        Self(key.last_chunk().map_or(0, |bytes| u128::from_be_bytes(*bytes)))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.millis(), self.0 as u64)
    }
}

/// What a stream remembers of the entries that it has had.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) last_id: StreamId,
    pub(crate) entries_added: i64,
    /// Of those that XDEL took.
    pub(crate) max_deleted_id: StreamId,
}

/// How far a consumer group has read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Group {
    pub(crate) last_id: StreamId,
    /// Of all entries ever added, how many are up to `last_id`, if that is known.
    pub(crate) entries_read: Option<i64>,
}

/// When a consumer last asked, and when it last got an entry.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Consumer {
    pub(crate) seen_at: Millis,
    pub(crate) active_at: Option<Millis>,
}

/// An entry that a group's consumer has been given, and has not acknowledged.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub(crate) consumer: Vec<u8>,
    pub(crate) at: Millis,
    pub(crate) count: i64,
}

fn key(tag: u8, names: &[&[u8]], rest: &[u8]) -> ShortBytes {
    let mut key = ShortBytes::from_slice(&[tag]);
    for name in names {
        key.extend_from_slice(&(name.len() as u32).to_be_bytes());
        key.extend_from_slice(name);
    }
    key.extend_from_slice(rest);
    key
}

fn delivery_key(group: &[u8], consumer: Option<&[u8]>, rest: &[u8]) -> ShortBytes {
    consumer.map_or_else(|| key(b'p', &[group], rest), |it| key(b'q', &[group, it], rest))
}

/// The first key that does not start with `prefix`, and is above it.
fn beyond(mut prefix: ShortBytes) -> ShortBytes {
    while let Some(last) = prefix.pop() {
        if last < u8::MAX {
            prefix.push(last + 1);
            break;
        }
    }
    prefix
}

fn decode<'a, T: Deserialize<'a>>(value: &'a [u8]) -> T {
    postcard::from_bytes(value).expect("the store returns what it got")
}

impl<T: Deref<Target = Table>> Collection<'_, T> {
    fn state<'a, S: Deserialize<'a>>(&'a self, key: &[u8]) -> Option<S> {
        unless_damaged(self.shape.items.get(&self.parts, key)).map(decode)
    }

    /// The ranks of the keys from `first` to those that start with `last`.
    fn between(&self, first: &[u8], last: ShortBytes) -> Range<usize> {
        let rank = |key: &[u8]| unless_damaged(self.shape.items.rank(&self.parts, key));
        rank(first)..rank(&beyond(last))
    }

    fn named<'a, S: Deserialize<'a>>(&'a self, prefix: ShortBytes) -> Vec<(&'a [u8], S)> {
        let found = pairs(&self.shape.items, &self.parts, self.between(&prefix, prefix.clone()));
        found.map(|(key, value)| (&key[prefix.len()..], decode(value))).collect()
    }

    pub(crate) fn history(&self) -> History {
        self.state(b"h").unwrap_or_default()
    }

    pub(crate) fn entry_count(&self) -> usize {
        self.shape.sorted.len()
    }

    /// How many entries are before `id`.
    pub(crate) fn entry_rank(&self, id: StreamId) -> usize {
        unless_damaged(self.shape.sorted.rank(&self.parts, &id.0.to_be_bytes()))
    }

    /// The ranks of the entries after `id`.
    pub(crate) fn entries_after(&self, id: StreamId) -> Range<usize> {
        id.next().map_or(self.entry_count(), |next| self.entry_rank(next))..self.entry_count()
    }

    /// Each with its fields and values as an item, which takes time to read.
    pub(crate) fn entries(
        &self,
        ranks: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (StreamId, &[u8])> {
        pairs(&self.shape.sorted, &self.parts, ranks).map(|(id, item)| (StreamId::ending(id), item))
    }

    pub(crate) fn entry(&self, id: StreamId) -> Option<&[u8]> {
        unless_damaged(self.shape.sorted.get(&self.parts, &id.0.to_be_bytes()))
    }

    pub(crate) fn group(&self, name: &[u8]) -> Option<Group> {
        self.state(&key(b'g', &[], name))
    }

    pub(crate) fn groups(&self) -> Vec<(&[u8], Group)> {
        self.named(key(b'g', &[], &[]))
    }

    pub(crate) fn consumer(&self, group: &[u8], name: &[u8]) -> Option<Consumer> {
        self.state(&key(b'c', &[group], name))
    }

    pub(crate) fn consumers(&self, group: &[u8]) -> Vec<(&[u8], Consumer)> {
        self.named(key(b'c', &[group], &[]))
    }

    pub(crate) fn delivery(&self, group: &[u8], id: StreamId) -> Option<Delivery> {
        self.state(&delivery_key(group, None, &id.0.to_be_bytes()))
    }

    /// How many of `ids` are pending for a group, or for one of its consumers, and which.
    pub(crate) fn pending<'a>(
        &'a self,
        group: &[u8],
        consumer: Option<&[u8]>,
        ids: RangeInclusive<StreamId>,
    ) -> (usize, impl DoubleEndedIterator<Item = StreamId> + use<'a, T>) {
        let [first, last] =
            [ids.start(), ids.end()].map(|id| delivery_key(group, consumer, &id.0.to_be_bytes()));
        let ranks = self.between(&first, last);
        let found: Box<dyn DoubleEndedIterator<Item = _>> =
            Box::new(pairs(&self.shape.items, &self.parts, ranks.clone()));
        (ranks.len(), found.map(|(key, _)| StreamId::ending(key)))
    }
}

impl Edit<'_> {
    fn put_state(&mut self, key: &[u8], state: &impl Serialize) {
        let value = postcard::to_extend(state, ShortBytes::new()).expect("it is plain data");
        self.count_change(Some((key, &value)), false);
        unless_damaged(self.shape.items.insert(self.parts, key, &value));
    }

    fn remove_state(&mut self, ranks: Range<usize>) {
        self.count_change(None, false);
        unless_damaged(self.shape.items.splice(self.parts, ranks, None));
    }

    fn remove_key(&mut self, key: &[u8]) {
        self.count_change(None, false);
        unless_damaged(self.shape.items.remove(self.parts, key));
    }

    /// This makes the stream, if it is new.
    pub(crate) fn set_history(&mut self, history: History) {
        self.put_state(b"h", &history);
    }

    /// `id` must be above all the others.
    pub(crate) fn add_entry(&mut self, id: StreamId, fields: &[&[u8]]) {
        self.add_encoded_entry(id, &item::encode(fields));
    }

    pub(crate) fn add_encoded_entry(&mut self, id: StreamId, item: &[u8]) {
        self.append_sorted(&id.0.to_be_bytes(), item);
    }

    pub(crate) fn remove_entry(&mut self, id: StreamId) -> bool {
        self.remove_sorted(&id.0.to_be_bytes())
    }

    pub(crate) fn remove_oldest_entries(&mut self, count: usize) {
        self.cut_sorted(0..count, |_| {});
    }

    pub(crate) fn set_group(&mut self, name: &[u8], group: Group) {
        self.put_state(&key(b'g', &[], name), &group);
    }

    pub(crate) fn remove_group(&mut self, name: &[u8]) {
        self.remove_key(&key(b'g', &[], name));
        for prefix in b"cpq".map(|tag| key(tag, &[name], &[])) {
            self.remove_state(self.between(&prefix, prefix.clone()));
        }
    }

    pub(crate) fn set_consumer(&mut self, group: &[u8], name: &[u8], consumer: Consumer) {
        self.put_state(&key(b'c', &[group], name), &consumer);
    }

    /// Returns how many deliveries went with it.
    pub(crate) fn remove_consumer(&mut self, group: &[u8], name: &[u8]) -> usize {
        let ids = Vec::from_iter(self.pending(group, Some(name), StreamId::MIN..=StreamId::MAX).1);
        self.remove_key(&key(b'c', &[group], name));
        ids.into_iter().filter(|&id| self.remove_delivery(group, id)).count()
    }

    pub(crate) fn set_delivery(&mut self, group: &[u8], id: StreamId, delivery: &Delivery) {
        self.remove_delivery(group, id);
        self.put_state(&delivery_key(group, None, &id.0.to_be_bytes()), delivery);
        self.put_state(&delivery_key(group, Some(&delivery.consumer), &id.0.to_be_bytes()), &());
    }

    pub(crate) fn remove_delivery(&mut self, group: &[u8], id: StreamId) -> bool {
        let Some(Delivery { consumer, .. }) = self.delivery(group, id) else { return false };
        for consumer in [None, Some(&consumer[..])] {
            self.remove_key(&delivery_key(group, consumer, &id.0.to_be_bytes()));
        }
        true
    }
}
