//! Streams, read and written.
//!
//! ```text
//! stream:  nodes | length | last id | first id | highest deleted id | entries added | groups
//! node:    first id | listpack: live entries | deleted entries | count of fields | fields | 0 | entries
//! entry:   flags | id less the node's | count of fields | fields and values | count of elements
//! ```
//!
//! An entry with the same fields as its node has only its values.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::packed::{Element, Elements, Listpack, Packing};
use super::values::Take;
use super::{BAD_FORMAT, Part, Reader, Writer, tag};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::keyspace::{Consumer, Group, Millis, StreamId, View};

/// An entry's flags.
const DELETED: i64 = 1;
const SAME_FIELDS: i64 = 2;

/// A node takes no more entries beyond these, as by Valkey's defaults.
const NODE_ENTRIES: usize = 100;
const NODE_BYTES: usize = 4096;

/// The entries that a stream has shown so far.
#[derive(Default)]
struct Entries {
    count: i64,
    last_id: Option<StreamId>,
}

/// When a pending entry was last delivered, and how often.
struct Deliveries {
    last_at: Millis,
    count: i64,
}

fn require(holds: bool) -> Outcome {
    holds.then_some(()).ok_or(BAD_FORMAT)
}

impl Elements<'_> {
    fn take_number(&mut self) -> Result<i64, CommandError> {
        self.take()?.number().ok_or(BAD_FORMAT)
    }
}

impl Reader<'_> {
    fn id(&mut self) -> Result<StreamId, CommandError> {
        Ok(StreamId::new(self.length()?, self.length()?))
    }

    fn raw_id(&mut self) -> Result<StreamId, CommandError> {
        self.array().map(u128::from_be_bytes).map(StreamId)
    }

    pub(super) fn stream(&mut self, tag: u8, take: Take<'_>) -> Outcome {
        let mut entries = Entries::default();
        self.each(|reader| reader.node(&mut entries, take))?;
        let (len, last_id) = (self.signed_count()?, self.id()?);
        let (_first_id, max_deleted_id, entries_added) = match tag {
            tag::STREAM_1 => (StreamId::MIN, StreamId::MIN, len),
            _ => (self.id()?, self.id()?, self.signed_count()?),
        };
        require(len == entries.count && entries.last_id <= Some(last_id) && entries_added >= len)?;
        take(Part::History { last_id, entries_added, max_deleted_id })?;
        self.each(|reader| reader.group(tag, take))?;
        if tag >= tag::redis::STREAM_4 { self.producers(take) } else { Ok(()) }
    }

    /// Redis can remember the ids that producers have given their messages, between two settings and two counters.
    fn producers(&mut self, take: Take<'_>) -> Outcome {
        let mut has_ids = false;
        self.skip_lengths(2)?;
        self.each(|reader| {
            reader.string()?;
            reader.each(|reader| {
                has_ids = true;
                reader.string().and_then(|_| reader.id()).map(drop)
            })
        })?;
        self.skip_lengths(2)?;
        let lack = Part::Foreign("the copy lacks its producers' ids, since Hedgerow has no IDMP");
        if has_ids { take(lack) } else { Ok(()) }
    }

    /// Takes `count` elements, and pays for them.
    fn held_elements<'e>(
        &mut self,
        elements: &mut Elements<'e>,
        count: i64,
    ) -> Result<Vec<Cow<'e, [u8]>>, CommandError> {
        let take = |_| {
            self.pay(1, cost::ELEMENT)?;
            let text = elements.take()?.text();
            self.hold(0, size_of_val(&text) + text.len()).map(|()| text)
        };
        (0..count).map(take).collect()
    }

    fn node(&mut self, entries: &mut Entries, take: Take<'_>) -> Outcome {
        let first_id =
            StreamId(u128::from_be_bytes(self.string()?.try_into().map_err(|_| BAD_FORMAT)?));
        let listpack = self.string()?;
        let elements = &mut Elements::of(Packing::Listpack, &listpack)?;
        let [_live, _deleted, field_count] = [(); 3].map(|()| elements.take_number());
        let names = self.held_elements(elements, field_count?)?;
        let names_bytes = names.iter().map(|name| size_of_val(name) + name.len()).sum();
        require(elements.take_number()? == 0)?;
        while !elements.is_at_end() {
            let (flags, millis, sequence) =
                (elements.take_number()?, elements.take_number()?, elements.take_number()?);
            let id = StreamId::new(
                first_id.millis().wrapping_add_signed(millis),
                (first_id.0 as u64).wrapping_add_signed(sequence),
            );
            let words = match flags & SAME_FIELDS {
                0 => {
                    let count = elements.take_number()?.saturating_mul(2);
                    self.hold(1, 0)?;
                    self.held_elements(elements, count)?
                }
                _ => {
                    self.hold(1, names_bytes)?;
                    let values = self.held_elements(elements, names.len() as i64)?;
                    names
                        .iter()
                        .zip(values)
                        .flat_map(|(name, value)| [name.clone(), value])
                        .collect()
                }
            };
            elements.take_number()?;
            require(!words.is_empty())?;
            if flags & DELETED == 0 {
                require(entries.last_id.replace(id) < Some(id))?;
                entries.count += 1;
                take(Part::Entry { id, words: &words })?;
            }
        }
        Ok(())
    }

    fn group(&mut self, tag: u8, take: Take<'_>) -> Outcome {
        let (group, last_id) = (&self.element()?, self.id()?);
        let entries_read =
            if tag == tag::STREAM_1 { None } else { i64::try_from(self.length()?).ok() };
        take(Part::Group { name: group, last_id, entries_read })?;
        // The pending entries come first, and then each consumer says which are its own.
        let mut pending = BTreeMap::new();
        self.each(|reader| {
            reader.hold(2, 2 * group.len())?;
            let (id, last_at, count) = (reader.raw_id()?, reader.date()?, reader.signed_count()?);
            require(pending.insert(id, Deliveries { last_at, count }).is_none())
        })?;
        self.each(|reader| {
            let (name, seen_at) = (&reader.element()?, reader.date()?);
            let active_at = if tag >= tag::STREAM_3 { reader.date()? } else { seen_at };
            reader.hold(0, group.len())?;
            take(Part::Consumer {
                group,
                name,
                seen_at,
                active_at: Some(active_at).filter(|&it| it >= 0),
            })?;
            reader.pending_of([group, name], &mut pending, take)
        })?;
        if tag >= tag::redis::STREAM_5 {
            // XNACK leaves entries that belong to nobody. Redis shows them under the empty name.
            if !pending.is_empty() {
                take(Part::Consumer { group, name: b"", seen_at: 0, active_at: None })?;
            }
            self.pending_of([group, b""], &mut pending, take)?;
        }
        require(pending.is_empty())
    }

    /// Reads which of a group's `pending` entries are one consumer's, and takes them out.
    fn pending_of(
        &mut self,
        [group, consumer]: [&[u8]; 2],
        pending: &mut BTreeMap<StreamId, Deliveries>,
        take: Take<'_>,
    ) -> Outcome {
        self.each(|reader| {
            reader.hold(0, 2 * consumer.len())?;
            let (id, Deliveries { last_at, count }) =
                pending.remove_entry(&reader.raw_id()?).ok_or(BAD_FORMAT)?;
            take(Part::Pending { group, consumer, id, delivered_at: last_at, count })
        })
    }
}

/// Takes the entries of one node, and returns its listpack. The first is at `first_id`.
fn pack_node<'a>(
    first_id: StreamId,
    entries: &mut impl Iterator<Item = (StreamId, &'a [u8])>,
) -> Vec<u8> {
    let (mut names, mut body, mut count) = (Vec::new(), Listpack::default(), 0);
    while count < NODE_ENTRIES
        && body.bytes() < NODE_BYTES
        && let Some((id, item)) = entries.next()
    {
        let words = item::split(item).next().unwrap_or_default();
        let own_names = words.iter().copied().step_by(2);
        if count == 0 {
            names.extend(own_names.clone());
        }
        let is_same = own_names.eq(names.iter().copied());
        let flags = if is_same { SAME_FIELDS } else { 0 };
        let offsets = [
            id.millis().wrapping_sub(first_id.millis()),
            (id.0 as u64).wrapping_sub(first_id.0 as u64),
        ];
        let numbers = [flags, offsets[0] as i64, offsets[1] as i64]
            .into_iter()
            .chain((!is_same).then_some(words.len() as i64 / 2));
        let texts = words.iter().skip(is_same.into()).step_by(1 + usize::from(is_same));
        let elements = numbers.map(Element::Number).chain(texts.map(|text| Element::Bytes(text)));
        let written = elements.map(|element| body.push(element)).count();
        body.push(Element::Number(written as i64));
        count += 1;
    }
    let mut node = Listpack::default();
    [count, 0, names.len()]
        .into_iter()
        .for_each(|number| node.push(Element::Number(number as i64)));
    names.into_iter().for_each(|name| node.push(Element::Bytes(name)));
    node.push(Element::Number(0));
    node.append(body);
    node.finish()
}

/// Each node's first id and listpack.
fn nodes(stream: &View<'_>) -> impl Iterator<Item = (StreamId, Vec<u8>)> {
    let mut entries = stream.entries(0..usize::MAX).peekable();
    std::iter::from_fn(move || {
        let &(id, _) = entries.peek()?;
        Some((id, pack_node(id, &mut entries)))
    })
}

impl Writer<'_> {
    fn id(&mut self, id: StreamId) {
        self.length(id.millis());
        self.length(id.0 as u64);
    }

    pub(super) fn stream(&mut self, stream: &View<'_>) {
        // The count comes first, and a stream may not fit in memory. So the nodes are made twice.
        self.length(nodes(stream).count() as u64);
        for (id, listpack) in nodes(stream) {
            self.string(&id.0.to_be_bytes());
            self.string(&listpack);
        }
        let first_id = stream.entries(0..1).next().map_or(StreamId::MIN, |(id, _)| id);
        let (history, groups) = (stream.history(), stream.groups());
        self.length(stream.entry_count() as u64);
        [history.last_id, first_id, history.max_deleted_id].into_iter().for_each(|id| self.id(id));
        self.length(history.entries_added as u64);
        self.length(groups.len() as u64);
        groups.into_iter().for_each(|(name, group)| self.group(stream, name, group));
    }

    fn group(&mut self, stream: &View<'_>, name: &[u8], group: Group) {
        let pending = |consumer| stream.pending(name, consumer, StreamId::MIN..=StreamId::MAX);
        self.string(name);
        self.id(group.last_id);
        self.length(group.entries_read.unwrap_or(-1) as u64);
        let (count, ids) = pending(None);
        self.length(count as u64);
        for (id, delivery) in ids.filter_map(|id| Some((id, stream.delivery(name, id)?))) {
            self.raw(&id.0.to_be_bytes());
            self.date(Some(delivery.at));
            self.length(delivery.count as u64);
        }
        let consumers = stream.consumers(name);
        self.length(consumers.len() as u64);
        for (consumer, Consumer { seen_at, active_at }) in consumers {
            self.string(consumer);
            self.date(Some(seen_at));
            self.date(active_at);
            let (count, ids) = pending(Some(consumer));
            self.length(count as u64);
            ids.for_each(|id| self.raw(&id.0.to_be_bytes()));
        }
    }
}
