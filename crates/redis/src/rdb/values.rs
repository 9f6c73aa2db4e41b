//! Reading a value of any type.

use super::packed::{Elements, Packing};
use super::streams::StreamDump;
use super::{BAD_FORMAT, Reader, tag};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Millis;
use crate::number::parse_double;

/// The kinds of node in a list of listpacks.
const PLAIN_NODE: u64 = 1;
const PACKED_NODE: u64 = 2;

/// One field of a hash.
pub(crate) struct Field {
    pub(crate) name: Vec<u8>,
    pub(crate) value: Vec<u8>,
    /// When it expires.
    pub(crate) date: Option<Millis>,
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

fn check_names<'a>(mut names: impl ExactSizeIterator<Item = &'a Vec<u8>>) -> Outcome {
    let mut seen = foldhash::HashSet::default();
    (names.len() > 0 && names.all(|name| seen.insert(name))).then_some(()).ok_or(BAD_FORMAT)
}

fn in_pairs<T>(
    elements: Vec<Vec<u8>>,
    make: impl Fn(Vec<u8>, Vec<u8>) -> Option<T>,
) -> Result<Vec<T>, CommandError> {
    let mut elements = elements.into_iter();
    let pairs = std::iter::from_fn(|| elements.next().map(|first| make(first, elements.next()?)));
    pairs.collect::<Option<_>>().ok_or(BAD_FORMAT)
}

impl Reader<'_> {
    /// Reads a type's tag and a value of that type.
    pub(crate) fn object(&mut self) -> Result<Object, CommandError> {
        let tag = self.byte()?;
        let object = match tag {
            tag::STRING => Object::String(self.element()?),
            tag::LIST => Object::List(self.all(Self::element)?),
            tag::LIST_ZIPLIST => Object::List(self.packed(Packing::Ziplist)?),
            tag::LIST_OF_ZIPLISTS => Object::List(self.nodes(|it| it.packed(Packing::Ziplist))?),
            tag::LIST_OF_LISTPACKS => Object::List(self.nodes(Self::list_node)?),
            tag::SET => Object::Set(self.all(Self::element)?),
            tag::SET_INTSET => Object::Set(self.packed(Packing::Intset)?),
            tag::SET_LISTPACK => Object::Set(self.packed(Packing::Listpack)?),
            tag::SORTED_SET => Object::SortedSet(
                self.all(|it| Ok((it.element()?, f64::from_le_bytes(it.array()?))))?,
            ),
            tag::SORTED_SET_AS_TEXT => {
                Object::SortedSet(self.all(|it| Ok((it.element()?, it.score_as_text()?)))?)
            }
            tag::SORTED_SET_ZIPLIST => self.packed_sorted_set(Packing::Ziplist)?,
            tag::SORTED_SET_LISTPACK => self.packed_sorted_set(Packing::Listpack)?,
            tag::HASH | tag::EXPIRING_HASH => {
                Object::Hash(self.all(|it| it.field(tag == tag::EXPIRING_HASH))?)
            }
            tag::HASH_ZIPMAP => self.packed_hash(Packing::Zipmap)?,
            tag::HASH_ZIPLIST => self.packed_hash(Packing::Ziplist)?,
            tag::HASH_LISTPACK => self.packed_hash(Packing::Listpack)?,
            tag::STREAM_1 | tag::STREAM_2 | tag::STREAM_3 => Object::Stream(self.stream(tag)?),
            _ => return Err(BAD_FORMAT),
        };
        match &object {
            Object::List(elements) if elements.is_empty() => Err(BAD_FORMAT),
            Object::SortedSet(members) if members.iter().any(|(_, score)| score.is_nan()) => {
                Err(BAD_FORMAT)
            }
            Object::SortedSet(members) => check_names(members.iter().map(|(name, _)| name)),
            Object::Set(names) => check_names(names.iter()),
            Object::Hash(fields) => check_names(fields.iter().map(|field| &field.name)),
            Object::String(_) | Object::List(_) | Object::Stream(_) => Ok(()),
        }
        .map(|()| object)
    }

    /// Reads a count, and then as many things.
    pub(super) fn all<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, CommandError>,
    ) -> Result<Vec<T>, CommandError> {
        let mut all = Vec::new();
        self.each(|reader| read(reader).map(|one| all.push(one))).map(|()| all)
    }

    fn nodes(
        &mut self,
        read: fn(&mut Self) -> Result<Vec<Vec<u8>>, CommandError>,
    ) -> Result<Vec<Vec<u8>>, CommandError> {
        let mut all = Vec::new();
        self.each(|reader| read(reader).map(|node| all.extend(node))).map(|()| all)
    }

    fn list_node(&mut self) -> Result<Vec<Vec<u8>>, CommandError> {
        match self.length()? {
            PLAIN_NODE => Ok(vec![self.element()?]),
            PACKED_NODE => self.packed(Packing::Listpack),
            _ => Err(BAD_FORMAT),
        }
    }

    fn packed(&mut self, packing: Packing) -> Result<Vec<Vec<u8>>, CommandError> {
        let string = self.string()?;
        let (mut elements, mut all) = (Elements::of(packing, &string)?, Vec::new());
        while !elements.is_at_end() {
            let text = elements.take()?.text();
            self.hold(1, text.len())?;
            all.push(text.into_owned());
        }
        Ok(all)
    }

    fn packed_sorted_set(&mut self, packing: Packing) -> Result<Object, CommandError> {
        in_pairs(self.packed(packing)?, |name, score| Some((name, parse_double(&score)?)))
            .map(Object::SortedSet)
    }

    fn packed_hash(&mut self, packing: Packing) -> Result<Object, CommandError> {
        in_pairs(self.packed(packing)?, |name, value| Some(Field { name, value, date: None }))
            .map(Object::Hash)
    }

    fn score_as_text(&mut self) -> Result<f64, CommandError> {
        match self.byte()? {
            253 => Ok(f64::NAN),
            254 => Ok(f64::INFINITY),
            255 => Ok(f64::NEG_INFINITY),
            length => parse_double(self.bytes(length.into())?).ok_or(BAD_FORMAT),
        }
    }

    fn field(&mut self, has_date: bool) -> Result<Field, CommandError> {
        let (name, value) = (self.element()?, self.element()?);
        let date = match if has_date { Millis::from_le_bytes(self.array()?) } else { -1 } {
            -1 => None,
            date @ 0.. => self.hold(1, 2 * name.len()).map(|()| Some(date))?,
            _ => return Err(BAD_FORMAT),
        };
        Ok(Field { name, value, date })
    }
}
