//! Reading a value of any type, a part at a time.

use std::borrow::Cow;

use super::packed::{Elements, Packing};
use super::reader::Trouble;
use super::{BAD_FORMAT, Dialect, Reader, tag};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Millis, StreamId};
use crate::number::{parse_double, parse_integer};

/// The kinds of node in a list of listpacks.
const PLAIN_NODE: u64 = 1;
const PACKED_NODE: u64 = 2;

/// A module's id is its name, in nine of these letters, and then ten bits of version.
const MODULE_LETTERS: &[u8; 64] =
    b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

/// One part of a value. Dates are in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are named as in the replies to commands")]
pub enum Part<'a> {
    /// All of a string.
    String(&'a [u8]),
    /// The next element of a list.
    Element(&'a [u8]),
    /// A member of a set.
    Member(&'a [u8]),
    /// A member of a sorted set.
    Scored { name: &'a [u8], score: f64 },
    /// A field of a hash, and when it expires.
    Field { name: &'a [u8], value: &'a [u8], date: Option<i64> },
    /// The next entry of a stream, with its fields and values in turn.
    Entry { id: StreamId, words: &'a [Cow<'a, [u8]>] },
    /// A stream's counters, which come after its entries. Even an empty stream has them.
    History { last_id: StreamId, entries_added: i64, max_deleted_id: StreamId },
    /// A consumer group. Its consumers follow.
    Group { name: &'a [u8], last_id: StreamId, entries_read: Option<i64> },
    /// A consumer. Its pending entries follow.
    Consumer { group: &'a [u8], name: &'a [u8], seen_at: i64, active_at: Option<i64> },
    /// An entry that has been delivered, and not acknowledged.
    Pending { group: &'a [u8], consumer: &'a [u8], id: StreamId, delivered_at: i64, count: i64 },
    /// Says what the value has that Hedgerow cannot hold, which may be all of it.
    Foreign(&'a str),
}

/// What is handed the parts of a value.
pub(super) type Take<'t> = &'t mut dyn FnMut(Part<'_>) -> Outcome;

fn scored<'a>(name: &'a [u8], score: Option<f64>) -> Result<Part<'a>, CommandError> {
    Ok(Part::Scored { name, score: score.filter(|it| !it.is_nan()).ok_or(BAD_FORMAT)? })
}

impl Reader<'_> {
    /// Reads a value of the type with that `tag`.
    pub(super) fn value(&mut self, tag: u8, take: Take<'_>) -> Outcome {
        use Packing::{Intset, Listpack, Ziplist, Zipmap};
        match tag {
            tag::STRING => take(Part::String(&self.element()?)),
            tag::LIST => self.each(|it| take(Part::Element(&it.element()?))),
            tag::LIST_ZIPLIST => self.packed_list(Ziplist, take),
            tag::LIST_OF_ZIPLISTS => self.each(|it| it.packed_list(Ziplist, take)),
            tag::LIST_OF_LISTPACKS => self.each(|it| match it.length()? {
                PLAIN_NODE => take(Part::Element(&it.element()?)),
                PACKED_NODE => it.packed_list(Listpack, take),
                _ => Err(BAD_FORMAT),
            }),
            tag::SET => self.each(|it| take(Part::Member(&it.element()?))),
            tag::SET_INTSET => self.packed(Intset, |[name]| take(Part::Member(name))),
            tag::SET_LISTPACK => self.packed(Listpack, |[name]| take(Part::Member(name))),
            tag::SORTED_SET => {
                self.each(|it| take(scored(&it.element()?, Some(f64::from_le_bytes(it.array()?)))?))
            }
            tag::SORTED_SET_AS_TEXT => {
                self.each(|it| take(scored(&it.element()?, it.score_as_text()?)?))
            }
            tag::SORTED_SET_ZIPLIST => self.packed_sorted_set(Ziplist, take),
            tag::SORTED_SET_LISTPACK => self.packed_sorted_set(Listpack, take),
            tag::HASH => self.each(|it| it.field(None, take)),
            tag::HASH_ZIPMAP => self.packed_hash(Zipmap, take),
            tag::HASH_ZIPLIST => self.packed_hash(Ziplist, take),
            tag::HASH_LISTPACK => self.packed_hash(Listpack, take),
            tag::STREAM_1 | tag::STREAM_2 | tag::STREAM_3 => self.stream(tag, take),
            tag::MODULE => {
                take(Part::Foreign(&format!("Hedgerow has no type {}", self.module_data()?)))
            }
            _ if self.dialect == Dialect::Redis => self.value_of_redis(tag, take),
            tag::EXPIRING_HASH => self.each(|it| it.dated_field(take)),
            _ => self.fail(Trouble::UnknownType(tag)),
        }
    }

    fn value_of_redis(&mut self, tag: u8, take: Take<'_>) -> Outcome {
        use tag::redis::*;
        // The dates of a hash's fields count from the first of them. Zero stands for none.
        let origin = match tag {
            EXPIRING_HASH | EXPIRING_LISTPACK => self.date()?.saturating_sub(1),
            _ => 0,
        };
        match tag {
            EXPIRING_HASH | DRAFT_EXPIRING_HASH => self.each(|it| {
                let offset = Some(it.signed_count()?).filter(|&it| it != 0);
                it.field(offset.map(|offset| origin.saturating_add(offset)), take)
            }),
            EXPIRING_LISTPACK | DRAFT_EXPIRING_LISTPACK => {
                self.packed(Packing::Listpack, |[name, value, date]| {
                    let date = Some(parse_integer(date).ok_or(BAD_FORMAT)?).filter(|&it| it != 0);
                    take(Part::Field { name, value, date })
                })
            }
            STREAM_4 | STREAM_5 => self.stream(tag, take),
            ARRAY => {
                self.skip_array().and_then(|()| take(Part::Foreign("Hedgerow has no type array")))
            }
            _ => self.fail(Trouble::UnknownType(tag)),
        }
    }

    pub(super) fn date(&mut self) -> Result<Millis, CommandError> {
        self.array().map(Millis::from_le_bytes)
    }

    pub(super) fn signed_count(&mut self) -> Result<i64, CommandError> {
        i64::try_from(self.length()?).map_err(|_| BAD_FORMAT)
    }

    /// Reads one string of many elements, and hands them on `N` at a time.
    fn packed<const N: usize>(
        &mut self,
        packing: Packing,
        mut take: impl FnMut([&[u8]; N]) -> Outcome,
    ) -> Outcome {
        let string = self.string()?;
        let mut elements = Elements::of(packing, &string)?;
        while !elements.is_at_end() {
            let mut texts = [(); N].map(|()| Cow::default());
            for text in &mut texts {
                *text = elements.take()?.text();
                self.hold(1, text.len())?;
            }
            take(texts.each_ref().map(|text| &text[..]))?;
        }
        Ok(())
    }

    fn packed_list(&mut self, packing: Packing, take: Take<'_>) -> Outcome {
        self.packed(packing, |[element]| take(Part::Element(element)))
    }

    fn packed_sorted_set(&mut self, packing: Packing, take: Take<'_>) -> Outcome {
        self.packed(packing, |[name, score]| take(scored(name, parse_double(score))?))
    }

    fn packed_hash(&mut self, packing: Packing, take: Take<'_>) -> Outcome {
        self.packed(packing, |[name, value]| take(Part::Field { name, value, date: None }))
    }

    fn score_as_text(&mut self) -> Result<Option<f64>, CommandError> {
        Ok(match self.byte()? {
            253 => None,
            254 => Some(f64::INFINITY),
            255 => Some(f64::NEG_INFINITY),
            length => parse_double(&self.bytes(length.into())?),
        })
    }

    fn field(&mut self, date: Option<Millis>, take: Take<'_>) -> Outcome {
        take(Part::Field { name: &self.element()?, value: &self.element()?, date })
    }

    fn dated_field(&mut self, take: Take<'_>) -> Outcome {
        let (name, value) = (&self.element()?, &self.element()?);
        let date = match self.date()? {
            -1 => None,
            date @ 0.. => self.hold(1, 2 * name.len()).map(|()| Some(date))?,
            _ => return Err(BAD_FORMAT),
        };
        take(Part::Field { name, value, date })
    }

    /// Passes over a module's id and what it has saved. Returns the name of its type.
    pub(super) fn module_data(&mut self) -> Result<String, CommandError> {
        let id = self.length()?;
        let letter = |at: u32| char::from(MODULE_LETTERS[(id >> (58 - 6 * at)) as usize % 64]);
        self.skip_module_values().map(|()| (0..9).map(letter).collect())
    }

    /// Each value that a module saves comes after a number for its kind, and a zero ends them.
    pub(super) fn skip_module_values(&mut self) -> Outcome {
        loop {
            match self.length()? {
                0 => return Ok(()),
                1 | 2 => _ = self.length()?,
                3 => _ = self.array::<4>()?,
                4 => _ = self.array::<8>()?,
                5 => _ = self.string()?,
                _ => return Err(BAD_FORMAT),
            }
        }
    }

    /// An array has a count and perhaps a cursor. Each element then has an index, a kind, and a number or a string.
    fn skip_array(&mut self) -> Outcome {
        let (count, has_cursor) = (self.length()?, self.length()? != 0);
        self.skip_lengths(has_cursor.into())?;
        (0..count).try_for_each(|_| match [self.length()?, self.length()?] {
            [_, 0 | 3] => self.string().map(drop),
            [_, 1 | 2] => self.array::<8>().map(drop),
            _ => Err(BAD_FORMAT),
        })
    }
}
