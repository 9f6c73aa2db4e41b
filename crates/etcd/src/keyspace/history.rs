//! Every kept version of every key.
//!
//! | Table | Holds |
//! |---|---|
//! | `events` | Each change, under its revision and its number within that. It names the one before it |
//! | `heads` | For each key, its latest event |
//! | `order` | The pages of three ordered maps: the keys that exist, deleted ones that have events, and lost ones |

use std::cell::Cell;
use std::ops::Range;

use bytes::Bytes;
use hedgerow_machine::{LogTime, OrderedMap, Table};
use serde::{Deserialize, Serialize};

use super::counting::KnownCounts;
use super::meter::Meter;
use super::{decode, owned, unless_damaged};
use crate::proto::KeyValue;
use crate::span::Span;
use crate::{Error, Revision};

/// About what the store needs for an event beyond its bytes.
const EVENT_BYTES: usize = 64;

/// Names a change by its revision, and its number within that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct EventId(pub(super) Revision, pub(super) u32);

impl EventId {
    pub(super) fn address(self) -> [u8; 12] {
        let bytes = ((self.0 as u128) << 32 | u128::from(self.1)).to_be_bytes();
        *bytes.last_chunk().expect("twelve are fewer than sixteen")
    }

    /// The id with that [address](Self::address).
    pub(super) fn at(address: &[u8]) -> Self {
        let packed = address.iter().fold(0, |packed, &byte| packed << 8 | u128::from(byte));
        Self((packed >> 32) as Revision, packed as u32)
    }
}

/// A key from one change to the next. Number 0 is a deletion.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Version<'a> {
    #[serde(with = "serde_bytes")]
    pub(super) key: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub(super) value: &'a [u8],
    pub(super) number: i64,
    pub(super) created: Revision,
    pub(super) modified: Revision,
    pub(super) lease: i64,
    pub(super) previous: Option<EventId>,
}

/// No request and no import gives a key this revision of creation.
pub(super) const CREATION_OF_LOST: Revision = Revision::MIN;

impl<'a> Version<'a> {
    /// Stands for a key whose value was damaged on every member.
    pub(super) fn lost(key: &'a [u8], modified: Revision, lease: i64) -> Self {
        Self { key, number: 1, created: CREATION_OF_LOST, modified, lease, ..Self::default() }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.created == CREATION_OF_LOST
    }

    pub(super) fn exists(&self) -> bool {
        self.number > 0
    }

    pub(super) fn bytes(&self) -> usize {
        self.key.len() + self.value.len() + EVENT_BYTES
    }

    /// Against the quota. The last deletions outlast a compaction, so they must count for nothing.
    pub(super) fn weight(&self) -> u64 {
        if self.exists() { self.bytes() as u64 } else { 0 }
    }

    pub(super) fn show(self) -> KeyValue {
        KeyValue {
            key: Bytes::copy_from_slice(self.key),
            value: Bytes::copy_from_slice(self.value),
            version: self.number,
            create_revision: self.created,
            mod_revision: self.modified,
            lease: self.lease,
        }
    }
}

/// What the table of events holds under an id.
#[derive(Serialize, Deserialize)]
pub(super) enum Record<'a> {
    Change(#[serde(borrow)] Version<'a>),
    /// There is no revision between the one before and this.
    Jump(Revision),
}

/// How far old versions have been forgotten.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Compaction {
    /// Clients get nothing before it.
    pub(super) revision: Revision,
    /// What is before it may really be gone.
    pub(super) floor: Revision,
    /// The next floor.
    pub(super) rise: Option<(Revision, LogTime)>,
    /// The next event to pass. Nothing from it on has been removed.
    pub(super) cursor: EventId,
    /// How many events have been added since the last sweep.
    pub(super) added: u32,
}

impl Default for Compaction {
    fn default() -> Self {
        Self { revision: -1, floor: 0, rise: None, cursor: EventId(1, 0), added: 0 }
    }
}

impl Compaction {
    pub(super) fn count_event(&mut self) {
        self.added = self.added.saturating_add(1);
    }

    pub(super) fn due_at(&self) -> Option<LogTime> {
        if self.cursor.0 <= self.floor {
            Some(LogTime::default())
        } else {
            self.rise.map(|it| it.1)
        }
    }

    pub(super) fn raise_floor(&mut self, floor: Revision) {
        // The old floor's deletions were kept for watchers.
        self.cursor = self.cursor.min(EventId(self.floor, 0));
        self.floor = floor;
    }
}

/// The history's state outside its tables.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) revision: Revision,
    pub(super) used_bytes: u64,
    #[serde(deserialize_with = "owned")]
    pub(super) live: OrderedMap<'static>,
    #[serde(deserialize_with = "owned")]
    pub(super) dead: OrderedMap<'static>,
    pub(super) compaction: Compaction,
    /// Those of the live keys that are lost. The summaries of version 1 have none, so a snapshot keeps them apart.
    #[serde(skip, default = "no_lost_keys")]
    pub(super) lost: OrderedMap<'static>,
}

fn no_lost_keys() -> OrderedMap<'static> {
    OrderedMap::new(2)
}

impl Default for Summary {
    fn default() -> Self {
        let (live, dead) = (OrderedMap::new(0), OrderedMap::new(1));
        Self {
            revision: 1,
            used_bytes: 0,
            live,
            dead,
            compaction: Default::default(),
            lost: no_lost_keys(),
        }
    }
}

/// The keys, with every version that has not been compacted.
#[derive(Default)]
pub(super) struct History {
    pub(super) events: Table,
    pub(super) heads: Table,
    pub(super) order: Table,
    pub(super) summary: Summary,
    /// How many events the revision that is being made has, if one is.
    changes: Option<u32>,
    /// How many events have been read, for a range to pay for.
    pub(super) reads: Cell<usize>,
    pub(super) meter: Meter,
    pub(super) known_counts: KnownCounts,
    scratch: Vec<u8>,
}

impl History {
    pub(super) fn cow_clone(&self) -> Self {
        Self {
            events: self.events.cow_clone(),
            heads: self.heads.cow_clone(),
            order: self.order.cow_clone(),
            summary: self.summary.clone(),
            known_counts: self.known_counts.clone(),
            ..Self::default()
        }
    }

    pub(super) fn revision(&self) -> Revision {
        self.summary.revision
    }

    /// The revision that a request's stands for.
    pub(super) fn resolve(&self, asked: Revision) -> Result<Revision, Error> {
        match asked {
            ..=0 => Ok(self.revision()),
            _ if asked > self.revision() => Err(Error::FUTURE_REVISION),
            _ if asked < self.summary.compaction.revision => Err(Error::COMPACTED),
            _ => Ok(asked),
        }
    }

    pub(super) fn record(&self, id: EventId) -> Option<Record<'_>> {
        self.reads.set(self.reads.get().wrapping_add(1));
        if self.meter.is_spent() {
            return None;
        }
        let record = unless_damaged(self.events.get(&id.address()));
        self.meter.count_read(record.map_or(0, <[u8]>::len));
        record.map(decode)
    }

    pub(super) fn version(&self, id: EventId) -> Option<Version<'_>> {
        if let Record::Change(version) = self.record(id)? { Some(version) } else { None }
    }

    /// Fetches the latest versions of `keys` from memory, and the places of that many new revisions.
    pub(super) fn prefetch(&self, keys: &[&[u8]], revisions: Revision) {
        self.heads.prefetch(keys.iter().copied());
        let latest = keys.iter().filter_map(|key| self.head(key));
        let new = (1..=revisions).map(|later| EventId(self.revision().saturating_add(later), 0));
        let addresses = Vec::from_iter(latest.chain(new).map(EventId::address));
        self.events.prefetch(addresses.iter().map(|address| &address[..]));
    }

    pub(super) fn head(&self, key: &[u8]) -> Option<EventId> {
        unless_damaged(self.heads.get(key)).map(decode)
    }

    pub(super) fn get(&self, key: &[u8], at: Revision) -> Option<Version<'_>> {
        let mut id = self.head(key)?;
        while id.0 > at {
            id = self.version(id)?.previous?;
        }
        self.version(id).filter(Version::exists)
    }

    pub(super) fn latest(&self, key: &[u8]) -> Option<Version<'_>> {
        self.get(key, Revision::MAX)
    }

    /// It must not have been compacted away.
    pub(super) fn events_of(&self, revision: Revision) -> impl Iterator<Item = Version<'_>> {
        (0..).map_while(move |number| self.version(EventId(revision, number)))
    }

    pub(super) fn ranks(&self, map: &OrderedMap<'_>, span: Span<'_>) -> Range<usize> {
        let rank = |key: &[u8]| unless_damaged(map.rank(&self.order, key));
        rank(span.0)..span.beyond().map_or(map.len(), |end| rank(&end))
    }

    /// How many keys of `span` exist. It reads none of them.
    pub(super) fn count_live(&self, span: Span<'_>) -> usize {
        self.ranks(&self.summary.live, span).len()
    }

    /// How many keys of `span` there were at `at`. It reads no value that has been the same since.
    pub(super) fn count_by_heads(&self, span: Span<'_>, at: Revision) -> usize {
        let existed = |key: &[u8], exists: bool| {
            self.meter.count_read(0);
            match self.head(key) {
                Some(EventId(changed, _)) if changed <= at => exists,
                _ => self.get(key, at).is_some(),
            }
        };
        let count = |map, exists| {
            let keys = self.keys(map, self.ranks(map, span)).take_while(|_| !self.meter.is_spent());
            keys.filter(|key| existed(key, exists)).count()
        };
        count(&self.summary.live, true) + count(&self.summary.dead, false)
    }

    fn keys<'a>(
        &'a self,
        map: &'a OrderedMap<'a>,
        ranks: Range<usize>,
    ) -> impl Iterator<Item = &'a [u8]> {
        map.range(&self.order, ranks).map_while(Result::ok).map(|(key, _)| key)
    }

    /// In the order of their keys.
    pub(super) fn scan<'a>(
        &'a self,
        span: Span<'_>,
        at: Revision,
    ) -> impl Iterator<Item = Version<'a>> + use<'a> {
        let keys = |map: &'a OrderedMap<'a>, is_needed: bool| {
            let ranks = if is_needed && !span.is_single() { self.ranks(map, span) } else { 0..0 };
            self.keys(map, ranks).peekable()
        };
        let mut live = keys(&self.summary.live, true);
        let mut dead = keys(&self.summary.dead, at < self.revision());
        let merged = std::iter::from_fn(move || {
            dead.next_if(|key| live.peek().is_none_or(|other| key < other)).or_else(|| live.next())
        });
        let single = span.is_single().then(|| self.get(span.0, at)).flatten();
        single.into_iter().chain(
            merged.take_while(|_| !self.meter.is_spent()).filter_map(move |key| self.get(key, at)),
        )
    }

    /// The id of the next change. All until [`commit`](Self::commit) share a revision.
    pub(super) fn next_id(&mut self) -> EventId {
        let id = self.begin_revision();
        self.summary.compaction.count_event();
        self.changes = Some(id.1 + 1);
        id
    }

    /// Starts a revision unless one is being made. Returns the id that its next change will have.
    pub(super) fn begin_revision(&mut self) -> EventId {
        self.summary.revision += Revision::from(self.changes.is_none());
        EventId(self.revision(), *self.changes.get_or_insert(0))
    }

    pub(super) fn commit(&mut self) {
        self.changes = None;
    }

    pub(super) fn store(&mut self, id: EventId, record: &Record<'_>) {
        self.scratch.clear();
        postcard::to_io(record, &mut self.scratch).expect("it is plain data");
        self.events.put(&id.address(), &self.scratch);
    }

    pub(super) fn set_head(&mut self, key: &[u8], id: EventId) {
        self.heads.put(key, postcard::to_slice(&id, &mut [0; 16]).expect("an id is that short"));
    }

    /// Makes `new` its key's latest version.
    pub(super) fn write(&mut self, id: EventId, new: Version<'_>, existed: bool) {
        let (key, previous) = (new.key, self.head(new.key));
        self.store(id, &Record::Change(Version { previous, ..new }));
        self.set_head(key, id);
        let Summary { used_bytes, live, dead, lost, .. } = &mut self.summary;
        if !lost.is_empty() {
            unless_damaged(lost.remove(&mut self.order, key));
        }
        *used_bytes += new.weight();
        if existed != new.exists() {
            let (from, to) = if existed { (live, dead) } else { (dead, live) };
            if previous.is_some() {
                unless_damaged(from.remove(&mut self.order, key));
            }
            unless_damaged(to.insert(&mut self.order, key, &[]));
        }
    }
}
