//! Leases, on the [lease clock](super::lease_clock). Nothing but a refresh moves one's end.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use hedgerow_machine::{LogTime, OrderedMap, Table};
use serde::{Deserialize, Serialize};

use super::{decode, owned, unless_damaged};
use crate::span::{Span, end_of_prefix};

/// A refresh gets its time before it is acknowledged, so a lease lasts this much longer.
const MARGIN: Duration = Duration::from_millis(250);

/// One lease's time to live, and when it ends.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Lease {
    /// In seconds.
    pub(super) ttl: i64,
    end: LogTime,
}

impl Lease {
    pub(super) fn seconds_left(self, now: LogTime) -> i64 {
        self.end.since(now).saturating_sub(MARGIN).as_secs() as i64
    }
}

/// The leases' state outside their table.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Summary {
    #[serde(deserialize_with = "owned")]
    by_id: OrderedMap<'static>,
    /// An end and an id.
    #[serde(deserialize_with = "owned")]
    ends: OrderedMap<'static>,
    /// An id and a key.
    #[serde(deserialize_with = "owned")]
    keys: OrderedMap<'static>,
    first: Option<(LogTime, i64)>,
}

impl Default for Summary {
    fn default() -> Self {
        let [by_id, ends, keys] = [0, 1, 2].map(OrderedMap::new);
        Self { by_id, ends, keys, first: None }
    }
}

/// All the leases, and the keys that each holds.
#[derive(Default)]
pub(super) struct Leases {
    pub(super) pages: Table,
    pub(super) summary: Summary,
}

fn end_entry(id: i64, lease: Lease) -> Vec<u8> {
    [lease.end.as_micros().to_be_bytes(), id.to_be_bytes()].concat()
}

fn key_entry(id: i64, key: &[u8]) -> Vec<u8> {
    [&id.to_be_bytes(), key].concat()
}

fn number(bytes: &[u8]) -> i64 {
    bytes.first_chunk().map_or(0, |it| i64::from_be_bytes(*it))
}

impl Leases {
    pub(super) fn cow_clone(&self) -> Self {
        Self { pages: self.pages.cow_clone(), summary: self.summary.clone() }
    }

    pub(super) fn get(&self, id: i64) -> Option<Lease> {
        unless_damaged(self.summary.by_id.get(&self.pages, &id.to_be_bytes())).map(decode)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = i64> {
        let all = self.summary.by_id.range(&self.pages, 0..usize::MAX);
        all.map_while(Result::ok).map(|(id, _)| number(id))
    }

    /// The lease that ends next.
    pub(super) fn first(&self) -> Option<(LogTime, i64)> {
        self.summary.first
    }

    pub(super) fn used_bytes(&self) -> u64 {
        let Summary { by_id, ends, keys, .. } = &self.summary;
        (by_id.bytes() + ends.bytes() + keys.bytes()) as u64
    }

    pub(super) fn start(&mut self, id: i64, ttl: i64, now: LogTime) {
        self.set(id, Some(Lease { ttl, end: now.after(Duration::from_secs(ttl as u64) + MARGIN) }));
    }

    pub(super) fn set(&mut self, id: i64, new: Option<Lease>) {
        let (old, pages) = (self.get(id), &mut self.pages);
        let Summary { by_id, ends, first, .. } = &mut self.summary;
        if let Some(old) = old {
            unless_damaged(ends.remove(pages, &end_entry(id, old)));
        }
        unless_damaged(match new {
            Some(new) => {
                unless_damaged(ends.insert(pages, &end_entry(id, new), &[]));
                let value = postcard::to_stdvec(&new).expect("it is plain data");
                by_id.insert(pages, &id.to_be_bytes(), &value)
            }
            None => by_id.remove(pages, &id.to_be_bytes()),
        });
        let entry = ends.range(pages, 0..1).next().and_then(Result::ok);
        *first = entry.map(|(it, _)| (LogTime::from_micros(number(it) as u64), number(&it[8..])));
    }

    /// Writes the maps anew after some of their pages may have been lost. It leaves the leases without keys, and
    /// returns the lease that each key is still known to have had.
    pub(super) fn rebuild(&mut self, now: LogTime) -> BTreeMap<Vec<u8>, i64> {
        let Self { pages, summary: Summary { by_id, ends, keys, .. } } = &*self;
        // Where only a lease's end is left, a refresh gives it the time that it has now.
        let by_end = ends.surviving_entries(pages).map(|(entry, _)| {
            let end = LogTime::from_micros(number(entry) as u64);
            (number(&entry[8..]), Lease { ttl: end.since(now).as_secs() as i64 + 1, end })
        });
        let mut leases = BTreeMap::from_iter(by_end);
        leases.extend(
            by_id.surviving_entries(pages).map(|(id, lease)| (number(id), decode::<Lease>(lease))),
        );
        let keys =
            keys.surviving_entries(pages).map(|(entry, _)| (entry[8..].to_vec(), number(entry)));
        let keys = keys.collect();
        self.pages.clear();
        self.summary = Summary::default();
        leases.into_iter().for_each(|(id, lease)| self.set(id, Some(lease)));
        keys
    }

    /// Changes what a refresh gives it, and not its end.
    pub(super) fn set_ttl(&mut self, id: i64, ttl: i64) {
        self.set(id, self.get(id).map(|lease| Lease { ttl, ..lease }));
    }

    /// Where the lease's keys within `span` lie among all leases' keys.
    fn ranks(&self, id: i64, span: Span<'_>) -> Range<usize> {
        let keys = &self.summary.keys;
        let rank = |key: &[u8]| unless_damaged(keys.rank(&self.pages, key));
        let end = match span.beyond() {
            Some(end) => rank(&key_entry(id, &end)),
            None if id == -1 => keys.len(),
            None => rank(&end_of_prefix(&id.to_be_bytes())),
        };
        rank(&key_entry(id, span.0))..end
    }

    pub(super) fn count_keys(&self, id: i64, span: Span<'_>) -> usize {
        self.ranks(id, span).len()
    }

    pub(super) fn keys(&self, id: i64) -> impl Iterator<Item = &[u8]> {
        self.keys_within(id, Span::ALL)
    }

    pub(super) fn keys_within<'a>(
        &'a self,
        id: i64,
        span: Span<'_>,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let entries = self.summary.keys.range(&self.pages, self.ranks(id, span));
        entries.map_while(Result::ok).map(|(entry, _)| &entry[8..])
    }

    /// Zero stands for no lease.
    pub(super) fn move_key(&mut self, key: &[u8], old: i64, new: i64) {
        if old != new && old != 0 {
            unless_damaged(self.summary.keys.remove(&mut self.pages, &key_entry(old, key)));
        }
        if old != new && new != 0 {
            unless_damaged(self.summary.keys.insert(&mut self.pages, &key_entry(new, key), &[]));
        }
    }
}
