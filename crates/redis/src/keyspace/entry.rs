//! A key's value and deadline, to be read.

use hedgerow_machine::Table;

use super::Millis;
use super::collection::{CHANGE_BYTES, Collection, Contents, Kind, Shape, View};
use super::record::{Body, Record};
use super::value::Value;
use crate::error::CommandError;

/// A live key.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(super) record: Record<'a>,
    pub(super) parts: &'a Table,
    /// As in a [`Collection`].
    pub(super) expired_before: Option<Millis>,
}

impl<'a> Entry<'a> {
    /// The earliest among those of its fields.
    pub(crate) fn field_deadline(self) -> Option<Millis> {
        self.record.head.field_deadline()
    }

    /// The last millisecond of its life.
    pub(crate) fn deadline(self) -> Option<Millis> {
        self.record.head.deadline
    }

    /// `None` for a string.
    pub(crate) fn kind(self) -> Option<Kind> {
        self.record.head.kind()
    }

    pub(crate) fn type_name(self) -> &'static str {
        self.kind().map_or("string", Kind::name)
    }

    /// What it counts for against the quota, but for its key.
    pub(crate) fn weight(self) -> u64 {
        self.record.weight(&[])
    }

    pub(crate) fn string(self) -> Result<Value<'a>, CommandError> {
        match self.record.head.body {
            Body::Short => Ok(Value::Short(self.record.tail)),
            Body::Long { id, len } => Ok(Value::Long { parts: self.parts, id, len }),
            Body::Collection { .. } | Body::ExpiringHash { .. } => Err(CommandError::WRONG_TYPE),
        }
    }

    pub(crate) fn collection(self, kind: Kind) -> Result<View<'a>, CommandError> {
        match self.kind() == Some(kind) {
            true => {
                let collection = Collection::new(self.parts, Shape::decode(self.record.tail));
                Ok(Collection { expired_before: self.expired_before, ..collection })
            }
            false => Err(CommandError::WRONG_TYPE),
        }
    }

    /// How many entries its maps have. A string has none.
    pub(crate) fn entries(self) -> usize {
        self.kind().map_or(0, |_| Shape::decode(self.record.tail).entries())
    }

    /// About the memory that a copy takes.
    pub(crate) fn copy_bytes(self) -> usize {
        self.string()
            .map_or_else(|_| self.weight() as usize + self.entries() * CHANGE_BYTES, Value::len)
    }

    /// Its value, apart from any database.
    pub(crate) fn copy(self) -> Contents {
        match self.kind() {
            Some(kind) => Collection::new(self.parts, Shape::decode(self.record.tail)).copy(kind),
            None => Contents::String(self.string().unwrap_or_default().whole().into_owned()),
        }
    }
}
