//! Streams, read and written.
//!
//! ```text
//! stream:  nodes | length | last id | first id | highest deleted id | entries added | groups
//! node:    first id | listpack: live entries | deleted entries | count of fields | fields | 0 | entries
//! entry:   flags | id less the node's | count of fields | fields and values | count of elements
//! ```
//!
//! An entry with the same fields as its node has only its values.

use std::collections::{BTreeMap, BTreeSet};

use super::packed::{Element, Elements, Listpack, Packing};
use super::{BAD_FORMAT, Reader, Writer, tag};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::keyspace::{Consumer, Delivery, Group, History, Millis, StreamId, View};

/// An entry's flags.
const DELETED: i64 = 1;
const SAME_FIELDS: i64 = 2;

/// A node takes no more entries beyond these, as by Valkey's defaults.
const NODE_ENTRIES: usize = 100;
const NODE_BYTES: usize = 4096;

/// A stream that has been read. Its times are dates.
pub(crate) struct StreamDump {
    /// Each with its fields and values as an item.
    pub(crate) entries: Vec<(StreamId, Vec<u8>)>,
    pub(crate) history: History,
    pub(crate) groups: Vec<GroupDump>,
}

/// A consumer group that has been read.
pub(crate) struct GroupDump {
    pub(crate) name: Vec<u8>,
    pub(crate) group: Group,
    pub(crate) consumers: Vec<(Vec<u8>, Consumer)>,
    pub(crate) deliveries: Vec<(StreamId, Delivery)>,
}

fn require(holds: bool) -> Outcome {
    holds.then_some(()).ok_or(BAD_FORMAT)
}

fn all_differ<'a>(mut names: impl Iterator<Item = &'a Vec<u8>>) -> bool {
    let mut seen = BTreeSet::new();
    names.all(|name| seen.insert(name))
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

    fn date(&mut self) -> Result<Millis, CommandError> {
        self.array().map(Millis::from_le_bytes)
    }

    fn signed_count(&mut self) -> Result<i64, CommandError> {
        i64::try_from(self.length()?).map_err(|_| BAD_FORMAT)
    }

    pub(super) fn stream(&mut self, tag: u8) -> Result<StreamDump, CommandError> {
        let mut entries = Vec::new();
        self.each(|reader| reader.node(&mut entries))?;
        let (len, last_id) = (self.signed_count()?, self.id()?);
        let mut history = History { last_id, entries_added: len, max_deleted_id: StreamId::MIN };
        if tag != tag::STREAM_1 {
            (_, history.max_deleted_id, history.entries_added) =
                (self.id()?, self.id()?, self.signed_count()?);
        }
        let ids = entries.iter().map(|&(id, _)| id);
        require(len == entries.len() as i64 && ids.clone().is_sorted_by(|a, b| a < b))?;
        require(ids.clone().all(|id| id <= last_id) && history.entries_added >= len)?;
        let groups = self.all(|reader| reader.group(tag))?;
        require(all_differ(groups.iter().map(|it| &it.name)))?;
        Ok(StreamDump { entries, history, groups })
    }

    /// Takes `count` elements, and pays for them.
    fn held_elements<'e>(
        &mut self,
        elements: &mut Elements<'e>,
        count: i64,
    ) -> Result<Vec<std::borrow::Cow<'e, [u8]>>, CommandError> {
        let take = |_| {
            self.budget.pay_ahead(1, cost::ELEMENT)?;
            let text = elements.take()?.text();
            self.hold(0, size_of_val(&text) + text.len()).map(|()| text)
        };
        (0..count).map(take).collect()
    }

    fn node(&mut self, entries: &mut Vec<(StreamId, Vec<u8>)>) -> Outcome {
        let first_id =
            StreamId(u128::from_be_bytes((*self.string()?).try_into().map_err(|_| BAD_FORMAT)?));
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
            entries.extend((flags & DELETED == 0).then(|| (id, item::encode(&words))));
        }
        Ok(())
    }

    fn group(&mut self, tag: u8) -> Result<GroupDump, CommandError> {
        let (name, last_id) = (self.element()?, self.id()?);
        let entries_read =
            if tag == tag::STREAM_1 { None } else { i64::try_from(self.length()?).ok() };
        let mut pending = BTreeMap::new();
        self.each(|reader| {
            reader.hold(2, 2 * name.len())?;
            let (id, at, count) = (reader.raw_id()?, reader.date()?, reader.signed_count()?);
            require(pending.insert(id, Delivery { consumer: Vec::new(), at, count }).is_none())
        })?;
        let mut deliveries = Vec::new();
        let consumers = self.all(|reader| {
            let (consumer, seen_at) = (reader.element()?, reader.date()?);
            let active_at = if tag == tag::STREAM_3 { reader.date()? } else { seen_at };
            reader.hold(0, name.len())?;
            reader.each(|reader| {
                reader.hold(0, 2 * consumer.len())?;
                let (id, delivery) = pending.remove_entry(&reader.raw_id()?).ok_or(BAD_FORMAT)?;
                deliveries.push((id, Delivery { consumer: consumer.clone(), ..delivery }));
                Ok(())
            })?;
            Ok((consumer, Consumer { seen_at, active_at: Some(active_at).filter(|&it| it >= 0) }))
        })?;
        require(pending.is_empty() && all_differ(consumers.iter().map(|(name, _)| name)))?;
        Ok(GroupDump { name, group: Group { last_id, entries_read }, consumers, deliveries })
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

impl Writer {
    fn id(&mut self, id: StreamId) {
        self.length(id.millis());
        self.length(id.0 as u64);
    }

    pub(super) fn stream(&mut self, stream: &View<'_>) {
        let (mut entries, mut nodes, mut count) =
            (stream.entries(0..usize::MAX).peekable(), Self::new(0), 0);
        let first_id = entries.peek().map_or(StreamId::MIN, |&(id, _)| id);
        while let Some(&(id, _)) = entries.peek() {
            nodes.string(&id.0.to_be_bytes());
            nodes.string(&pack_node(id, &mut entries));
            count += 1;
        }
        self.length(count);
        self.bytes.extend(nodes.bytes);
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
            self.bytes.extend(id.0.to_be_bytes());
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
            ids.for_each(|id| self.bytes.extend(id.0.to_be_bytes()));
        }
    }
}
