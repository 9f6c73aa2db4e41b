//! A whole value in memory, as RESTORE needs it before it changes anything.

use super::{BAD_FORMAT, Part, Reader};
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::keyspace::{Consumer, Delivery, Group, History, Millis, StreamId};

/// One field of a hash.
pub(crate) struct Field {
    pub(crate) name: Vec<u8>,
    pub(crate) value: Vec<u8>,
    /// When it expires.
    pub(crate) date: Option<Millis>,
}

/// A stream that has been read. Its times are dates.
#[derive(Default)]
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

/// A value that has been read. Only a stream may be empty, and no name comes twice.
pub(crate) enum Object {
    String(Vec<u8>),
    List(Vec<Vec<u8>>),
    Set(Vec<Vec<u8>>),
    SortedSet(Vec<(Vec<u8>, f64)>),
    Hash(Vec<Field>),
    Stream(StreamDump),
}

fn all_differ<'a>(mut names: impl Iterator<Item = &'a Vec<u8>>) -> bool {
    let mut seen = foldhash::HashSet::default();
    names.all(|name| seen.insert(name))
}

impl StreamDump {
    fn last_group(&mut self) -> Result<&mut GroupDump, CommandError> {
        self.groups.last_mut().ok_or(BAD_FORMAT)
    }

    fn add(&mut self, part: Part<'_>) -> Outcome {
        match part {
            Part::Entry { id, words } => self.entries.push((id, item::encode(words))),
            Part::History { last_id, entries_added, max_deleted_id } => {
                self.history = History { last_id, entries_added, max_deleted_id }
            }
            Part::Group { name, last_id, entries_read } => self.groups.push(GroupDump {
                name: name.into(),
                group: Group { last_id, entries_read },
                consumers: Vec::new(),
                deliveries: Vec::new(),
            }),
            Part::Consumer { name, seen_at, active_at, .. } => {
                self.last_group()?.consumers.push((name.into(), Consumer { seen_at, active_at }))
            }
            Part::Pending { consumer, id, delivered_at: at, count, .. } => self
                .last_group()?
                .deliveries
                .push((id, Delivery { consumer: consumer.into(), at, count })),
            _ => return Err(BAD_FORMAT),
        }
        Ok(())
    }
}

impl Object {
    /// An empty value of the type that `part` belongs to.
    fn for_part(part: Part<'_>) -> Self {
        match part {
            Part::String(_) => Self::String(Vec::new()),
            Part::Element(_) => Self::List(Vec::new()),
            Part::Member(_) => Self::Set(Vec::new()),
            Part::Scored { .. } => Self::SortedSet(Vec::new()),
            Part::Field { .. } => Self::Hash(Vec::new()),
            _ => Self::Stream(StreamDump::default()),
        }
    }

    fn add(&mut self, part: Part<'_>) -> Outcome {
        match (self, part) {
            (Self::String(string), Part::String(bytes)) => *string = bytes.into(),
            (Self::List(all), Part::Element(one)) | (Self::Set(all), Part::Member(one)) => {
                all.push(one.into())
            }
            (Self::SortedSet(all), Part::Scored { name, score }) => all.push((name.into(), score)),
            (Self::Hash(all), Part::Field { name, value, date }) => {
                all.push(Field { name: name.into(), value: value.into(), date })
            }
            (Self::Stream(stream), part) => stream.add(part)?,
            _ => return Err(BAD_FORMAT),
        }
        Ok(())
    }

    fn has_no_name_twice(&self) -> bool {
        match self {
            Self::String(_) | Self::List(_) => true,
            Self::Set(names) => all_differ(names.iter()),
            Self::SortedSet(members) => all_differ(members.iter().map(|(name, _)| name)),
            Self::Hash(fields) => all_differ(fields.iter().map(|field| &field.name)),
            Self::Stream(StreamDump { groups, .. }) => {
                all_differ(groups.iter().map(|it| &it.name))
                    && groups.iter().all(|it| all_differ(it.consumers.iter().map(|(name, _)| name)))
            }
        }
    }
}

impl Reader<'_> {
    /// Reads a type's tag and a value of that type.
    pub(crate) fn object(&mut self) -> Result<Object, CommandError> {
        let (tag, mut object) = (self.byte()?, None);
        self.value(tag, &mut |part| {
            object.get_or_insert_with(|| Object::for_part(part)).add(part)
        })?;
        object.filter(Object::has_no_name_twice).ok_or(BAD_FORMAT)
    }
}
