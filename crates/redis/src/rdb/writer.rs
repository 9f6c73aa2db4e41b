//! Writing a value of any type.

use super::tag;
use crate::keyspace::{Entry, Kind, Millis, View};

/// The body of a payload, as it grows.
pub(crate) struct Writer {
    pub(super) bytes: Vec<u8>,
    /// What turns log time into a date.
    date_offset: Millis,
}

impl Writer {
    pub(crate) fn new(date_offset: Millis) -> Self {
        Self { bytes: Vec::new(), date_offset }
    }

    pub(crate) fn into_payload(self) -> Vec<u8> {
        super::seal(self.bytes)
    }

    pub(super) fn length(&mut self, length: u64) {
        match length {
            ..0x40 => self.bytes.push(length as u8),
            0x40..0x4000 => self.bytes.extend((0x4000 | length as u16).to_be_bytes()),
            0x4000..=0xffff_ffff => {
                self.bytes.extend([0x80].into_iter().chain((length as u32).to_be_bytes()))
            }
            _ => self.bytes.extend([0x81].into_iter().chain(length.to_be_bytes())),
        }
    }

    pub(super) fn string(&mut self, string: &[u8]) {
        self.length(string.len() as u64);
        self.bytes.extend_from_slice(string);
    }

    /// The date at a log time.
    pub(super) fn date(&mut self, time: Option<Millis>) {
        self.bytes
            .extend(time.map_or(-1, |it| it.saturating_add(self.date_offset).max(0)).to_le_bytes());
    }

    pub(crate) fn library(&mut self, code: &[u8]) {
        self.bytes.push(tag::LIBRARY);
        self.string(code);
    }

    /// Writes a type's tag and a key's value.
    pub(crate) fn object(&mut self, entry: Entry<'_>) {
        match entry.kind().and_then(|kind| Some((kind, entry.collection(kind).ok()?))) {
            Some((kind, collection)) => self.collection(kind, &collection),
            None => {
                self.bytes.push(tag::STRING);
                self.string(&entry.string().unwrap_or_default().whole());
            }
        }
    }

    fn collection(&mut self, kind: Kind, collection: &View<'_>) {
        let expires = kind == Kind::Hash && collection.has_field_deadlines();
        self.bytes.push(match kind {
            Kind::List => tag::LIST,
            Kind::Set => tag::SET,
            Kind::SortedSet => tag::SORTED_SET,
            Kind::Hash if expires => tag::EXPIRING_HASH,
            Kind::Hash => tag::HASH,
            Kind::Stream => tag::STREAM_3,
        });
        let all = 0..collection.len();
        if kind != Kind::Stream {
            self.length(all.len() as u64);
        }
        match kind {
            Kind::List => collection.elements(all).for_each(|element| self.string(element)),
            Kind::Set => collection.names().for_each(|name| self.string(name)),
            Kind::SortedSet => {
                // Valkey loads them most quickly from the highest down.
                for (name, score) in collection.ranked(all).rev() {
                    self.string(name);
                    self.bytes.extend(score.to_le_bytes());
                }
            }
            Kind::Hash => {
                // Fields that have expired go along with their dates, so that the payload is never that of an empty hash.
                for (name, value) in collection.members() {
                    self.string(name);
                    self.string(value);
                    if expires {
                        self.date(collection.field_deadline(name));
                    }
                }
            }
            Kind::Stream => self.stream(collection),
        }
    }
}
