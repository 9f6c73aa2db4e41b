//! Writing a value of any type.

use super::{Dialect, tag};
use crate::keyspace::{Entry, Kind, Millis, View};

/// Hands on the bytes of a payload or a file as they are made.
pub(crate) struct Writer<'a> {
    output: &'a mut dyn FnMut(&[u8]),
    /// That in which hashes with fields that expire are written.
    dialect: Dialect,
    /// What turns log time into a date.
    date_offset: Millis,
}

impl<'a> Writer<'a> {
    pub(super) fn new(
        output: &'a mut dyn FnMut(&[u8]),
        dialect: Dialect,
        date_offset: Millis,
    ) -> Self {
        Self { output, dialect, date_offset }
    }

    pub(super) fn raw(&mut self, bytes: &[u8]) {
        (self.output)(bytes);
    }

    pub(super) fn length(&mut self, length: u64) {
        match length {
            ..0x40 => self.raw(&[length as u8]),
            0x40..0x4000 => self.raw(&(0x4000 | length as u16).to_be_bytes()),
            0x4000..=0xffff_ffff => {
                self.raw(&[0x80]);
                self.raw(&(length as u32).to_be_bytes());
            }
            _ => {
                self.raw(&[0x81]);
                self.raw(&length.to_be_bytes());
            }
        }
    }

    pub(super) fn string(&mut self, string: &[u8]) {
        self.length(string.len() as u64);
        self.raw(string);
    }

    fn date_of(&self, time: Millis) -> Millis {
        time.saturating_add(self.date_offset).max(0)
    }

    /// Redis has no later date for a field than one in the year 4199.
    fn field_date_for_redis(&self, time: Millis) -> Millis {
        self.date_of(time).min((1 << 46) - 1)
    }

    /// The date at a log time.
    pub(super) fn date(&mut self, time: Option<Millis>) {
        self.raw(&time.map_or(-1, |it| self.date_of(it)).to_le_bytes());
    }

    pub(crate) fn library(&mut self, code: &[u8]) {
        self.raw(&[tag::LIBRARY]);
        self.string(code);
    }

    /// Writes a type's tag, then the key's name if it is for a file, and then its value.
    pub(crate) fn object(&mut self, name: Option<&[u8]>, entry: Entry<'_>) {
        self.raw(&[match (entry.kind(), entry.field_deadline().map(|_| self.dialect)) {
            (None, _) => tag::STRING,
            (Some(Kind::List), _) => tag::LIST,
            (Some(Kind::Set), _) => tag::SET,
            (Some(Kind::SortedSet), _) => tag::SORTED_SET,
            (Some(Kind::Hash), None) => tag::HASH,
            (Some(Kind::Hash), Some(Dialect::Valkey)) => tag::EXPIRING_HASH,
            (Some(Kind::Hash), Some(Dialect::Redis)) => tag::redis::EXPIRING_HASH,
            (Some(Kind::Stream), _) => tag::STREAM_3,
        }]);
        name.into_iter().for_each(|name| self.string(name));
        match entry.kind().and_then(|kind| Some((kind, entry.collection(kind).ok()?))) {
            Some((kind, collection)) => self.collection(kind, &collection, entry.field_deadline()),
            None => {
                let string = entry.string().unwrap_or_default();
                self.length(string.len() as u64);
                string.read(0..string.len(), |part| self.raw(part));
            }
        }
    }

    fn collection(&mut self, kind: Kind, collection: &View<'_>, first_deadline: Option<Millis>) {
        let all = 0..collection.len();
        if let (Some(first), Dialect::Redis) = (first_deadline, self.dialect) {
            self.raw(&self.field_date_for_redis(first).to_le_bytes());
        }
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
                    self.raw(&score.to_le_bytes());
                }
            }
            Kind::Hash => self.fields(collection, first_deadline),
            Kind::Stream => self.stream(collection),
        }
    }

    /// Fields that have expired go along with their dates, so that no hash is written empty.
    fn fields(&mut self, hash: &View<'_>, first_deadline: Option<Millis>) {
        for (name, value) in hash.members() {
            let deadline = hash.field_deadline(name);
            if let (Some(first), Dialect::Redis) = (first_deadline, self.dialect) {
                let later = |deadline| {
                    self.field_date_for_redis(deadline).abs_diff(self.field_date_for_redis(first))
                        + 1
                };
                self.length(deadline.map_or(0, later));
            }
            self.string(name);
            self.string(value);
            if let (Some(_), Dialect::Valkey) = (first_deadline, self.dialect) {
                self.date(deadline);
            }
        }
    }
}
