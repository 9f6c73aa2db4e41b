//! Lists, sets, hashes, sorted sets and streams. Each is two ordered maps, whose roots are in its
//! key's record, so a small one is nothing but that record.
//!
//! | Kind | `items` | `sorted` |
//! |---|---|---|
//! | List | The elements, by position | |
//! | Set | The [members](super::members), while they are few | |
//! | Hash | Likewise, with their values | [The deadlines of fields](super::fields) |
//! | Sorted set | Likewise, with their scores | [Score and member](super::sorted) |
//! | Stream | [Its history and groups](super::stream) | The entries, by id |

use std::ops::{Deref, Range};

use hedgerow_machine::{OrderedMap, Table};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::buckets::{Buckets, Pair};
use super::pair_list::PairList;
use super::{Millis, unless_damaged};

/// About the memory that a change takes until the next checkpoint, beyond its bytes.
pub(super) const CHANGE_BYTES: usize = 64;

/// In a sweep, a member counts once more for each this many bytes.
pub(super) const SWEPT_BYTES_PER_MEMBER: usize = 1024;

/// A name or a key of either map, which is mostly short.
pub(super) type ShortBytes = SmallVec<[u8; 64]>;

/// The entries of both maps.
type Entries = [PairList; 2];

/// The type of a collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    List,
    Set,
    Hash,
    SortedSet,
    Stream,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        ["list", "set", "hash", "zset", "stream"][self as usize]
    }

    fn has_members(self) -> bool {
        !matches!(self, Self::List | Self::Stream)
    }
}

/// A key's value, apart from any database.
pub(crate) enum Contents {
    String(Vec<u8>),
    Collection(Kind, Entries),
}

/// The tail of a collection's record, in postcard. The buckets' bound on their density follows, if they have one.
#[derive(Serialize, Deserialize)]
pub(super) struct Shape<'a> {
    /// The id of `items` or `buckets`. The next id is that of `sorted`.
    pub(super) id: u64,
    /// In place of `items`, for many members.
    pub(super) buckets: Option<Buckets>,
    #[serde(borrow)]
    pub(super) items: OrderedMap<'a>,
    #[serde(borrow)]
    pub(super) sorted: OrderedMap<'a>,
}

impl<'a> Shape<'a> {
    pub(super) const IDS: u64 = 2;

    pub(super) fn new(id: u64) -> Self {
        Self { id, buckets: None, items: OrderedMap::new(id), sorted: OrderedMap::new(id + 1) }
    }

    pub(super) fn decode(tail: &'a [u8]) -> Self {
        let (mut shape, rest): (Self, _) =
            postcard::take_from_bytes(tail).expect("the store returns what it got");
        if let Some(buckets) = shape.buckets.as_mut().filter(|_| !rest.is_empty()) {
            buckets.density = postcard::from_bytes(rest).ok();
        }
        shape
    }

    pub(super) fn encode(&self, tail: &mut Vec<u8>) {
        tail.clear();
        *tail = postcard::to_extend(self, std::mem::take(tail)).expect("a shape is plain data");
        if let Some(density) = self.buckets.and_then(|it| it.density) {
            *tail = postcard::to_extend(&density, std::mem::take(tail)).expect("so is this");
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty() && self.sorted.is_empty() && self.buckets.is_none()
    }

    /// Whether none of its parts is missing.
    pub(super) fn is_whole(&self, parts: &Table) -> bool {
        let is_whole = |map: &OrderedMap<'_>| map.surviving_entries(parts).count() == map.len();
        is_whole(&self.items)
            && is_whole(&self.sorted)
            && self.buckets.is_none_or(|it| it.is_whole(parts))
    }

    fn len(&self) -> usize {
        self.buckets.map_or(self.items.len(), |buckets| buckets.len())
    }

    pub(super) fn entries(&self) -> usize {
        self.len() + self.sorted.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.items.bytes() + self.sorted.bytes() + self.buckets.map_or(0, |it| it.bytes())
    }
}

/// What an edit of a collection has done so far.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) changes: usize,
    pub(super) written_bytes: usize,
    /// Of the buckets that they fell into, each time.
    pub(super) bucket_bytes: usize,
    /// Whether any of them fails a WATCH. Those to a stream's groups do not.
    pub(super) is_watched: bool,
    /// What to notify of, in place of the events that the edit began with.
    pub(super) events: Option<&'static [&'static str]>,
}

/// A collection, with the table of its parts to read or to edit.
pub(crate) struct Collection<'a, T> {
    pub(super) parts: T,
    pub(super) shape: Shape<'a>,
    pub(super) effects: Effects,
    /// The time, for a hash with fields that have expired by then and are not swept yet.
    pub(super) expired_before: Option<Millis>,
    /// Whether an edit keeps what an even draw of a member needs.
    pub(super) draws_evenly: bool,
}

pub(crate) type View<'a> = Collection<'a, &'a Table>;
pub(crate) type Edit<'a> = Collection<'a, &'a mut Table>;

pub(super) fn pairs<'a>(
    map: &'a OrderedMap<'_>,
    parts: &'a Table,
    ranks: Range<usize>,
) -> impl DoubleEndedIterator<Item = Pair<'a>> {
    map.range(parts, ranks).filter_map(Result::ok)
}

impl<'a, T: Deref<Target = Table>> Collection<'a, T> {
    pub(super) fn new(parts: T, shape: Shape<'a>) -> Self {
        Self {
            parts,
            shape,
            effects: Effects::default(),
            expired_before: None,
            draws_evenly: false,
        }
    }

    /// Of anything but a stream.
    pub(crate) fn len(&self) -> usize {
        self.shape.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape.bytes()
    }

    /// Whether there is no such key.
    pub(crate) fn is_empty(&self) -> bool {
        self.shape.is_empty()
    }

    /// Of a list.
    pub(crate) fn elements(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = &[u8]> {
        pairs(&self.shape.items, &self.parts, ranks).map(|(_, element)| element)
    }

    pub(super) fn copy(&self, kind: Kind) -> Contents {
        let all = |map| pairs(map, &self.parts, 0..usize::MAX).collect();
        let items = match kind.has_members() {
            true => self.members().collect(),
            false => all(&self.shape.items),
        };
        Contents::Collection(kind, [items, all(&self.shape.sorted)])
    }
}

impl Edit<'_> {
    pub(super) fn count_change(&mut self, new: Option<Pair<'_>>, is_watched: bool) {
        self.effects.changes += 1;
        self.effects.written_bytes += CHANGE_BYTES + new.map_or(0, |it| it.0.len() + it.1.len());
        self.effects.is_watched |= is_watched;
    }

    /// Says what subscribers hear, if anything changes.
    pub(crate) fn announce_as(&mut self, events: &'static [&'static str]) {
        self.effects.events = Some(events);
    }

    /// Fails watches, as Redis does for some commands that change nothing.
    pub(crate) fn touch(&mut self) {
        self.count_change(None, true);
    }

    pub(super) fn splice_items(&mut self, ranks: Range<usize>, new: Option<Pair<'_>>) {
        if !ranks.is_empty() || new.is_some() {
            self.count_change(new, true);
            unless_damaged(self.shape.items.splice(self.parts, ranks, new));
        }
    }

    /// Puts `new`, if any, in place of some elements of a list.
    pub(crate) fn splice(&mut self, ranks: Range<usize>, new: Option<&[u8]>) {
        self.splice_items(ranks, new.map(|element| (&[][..], element)));
    }

    pub(super) fn put_sorted(&mut self, key: &[u8], value: &[u8]) {
        self.count_change(Some((key, value)), true);
        unless_damaged(self.shape.sorted.insert(self.parts, key, value));
    }

    /// The key must be above all the others.
    pub(super) fn append_sorted(&mut self, key: &[u8], value: &[u8]) {
        self.count_change(Some((key, value)), true);
        let end = self.shape.sorted.len();
        unless_damaged(self.shape.sorted.splice(self.parts, end..end, Some((key, value))));
    }

    pub(super) fn remove_sorted(&mut self, key: &[u8]) -> bool {
        let was_there = unless_damaged(self.shape.sorted.remove(self.parts, key));
        was_there.then(|| self.touch()).is_some()
    }

    /// `show` sees each entry that goes.
    pub(super) fn cut_sorted(&mut self, ranks: Range<usize>, show: impl FnMut(Pair<'_>)) {
        if !ranks.is_empty() {
            self.touch();
            unless_damaged(self.shape.sorted.splice_showing(self.parts, ranks, None, show));
        }
    }

    pub(super) fn paste(&mut self, kind: Kind, [items, sorted]: &Entries) {
        match kind.has_members() {
            true => self.fill(items),
            false => {
                (0..).zip(items.iter()).for_each(|(at, item)| self.splice_items(at..at, Some(item)))
            }
        }
        sorted.iter().for_each(|(key, value)| self.append_sorted(key, value));
    }

    /// Removes up to `quota` entries of a collection that no key has, and returns what is left of
    /// the quota.
    pub(super) fn erode(&mut self, mut quota: usize) -> usize {
        while let Some(buckets) = self.shape.buckets.filter(|_| quota > 0) {
            let (work, rest) = buckets.erode(self.parts);
            (quota, self.shape.buckets) = (quota.saturating_sub(work), rest);
        }
        let each = 1 + self.bytes() / self.shape.entries().max(1) / SWEPT_BYTES_PER_MEMBER;
        let mut last = |len: usize| {
            let count = len.min(quota.div_ceil(each));
            quota = quota.saturating_sub(count * each);
            len - count..len
        };
        let (items, sorted) = (last(self.shape.items.len()), last(self.shape.sorted.len()));
        self.splice_items(items, None);
        self.cut_sorted(sorted, |_| {});
        quota
    }
}
