//! The encodings in which one string holds many elements: listpacks, ziplists, intsets and zipmaps.

use std::borrow::Cow;

use super::BAD_FORMAT;
use super::reader::take_array;
use crate::error::CommandError;
use crate::number::parse_integer;

const END: u8 = 0xff;
const LISTPACK_HEADER_BYTES: usize = 6;
const ZIPLIST_HEADER_BYTES: usize = 10;

/// One element of a packed string.
#[derive(Clone, Copy)]
pub(super) enum Element<'a> {
    Number(i64),
    Bytes(&'a [u8]),
}

impl<'a> Element<'a> {
    pub(super) fn text(self) -> Cow<'a, [u8]> {
        match self {
            Self::Number(number) => number.to_string().into_bytes().into(),
            Self::Bytes(bytes) => bytes.into(),
        }
    }

    pub(super) fn number(self) -> Option<i64> {
        match self {
            Self::Number(number) => Some(number),
            Self::Bytes(digits) => parse_integer(digits),
        }
    }
}

/// How a string is packed.
#[derive(Clone, Copy)]
pub(super) enum Packing {
    Listpack,
    Ziplist,
    Intset,
    Zipmap,
}

/// The elements that are left of a packed string.
pub(super) struct Elements<'a> {
    packing: Packing,
    rest: &'a [u8],
    /// The bytes of each number in an intset.
    width: usize,
    is_at_value: bool,
}

impl<'a> Elements<'a> {
    pub(super) fn of(packing: Packing, bytes: &'a [u8]) -> Result<Self, CommandError> {
        let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
        let between = |header_bytes: usize| bytes.get(header_bytes..)?.strip_suffix(&[END]);
        let (first_word, has_own_size) = (word(0).unwrap_or(0), word(0) == Some(bytes.len()));
        let rest = match packing {
            Packing::Listpack => between(LISTPACK_HEADER_BYTES).filter(|_| has_own_size),
            Packing::Ziplist => between(ZIPLIST_HEADER_BYTES).filter(|_| has_own_size),
            Packing::Zipmap => between(1),
            Packing::Intset => {
                let fits = |numbers: &&[u8]| {
                    [2, 4, 8].contains(&first_word)
                        && word(4).map(|count| count * first_word) == Some(numbers.len())
                };
                bytes.get(8..).filter(fits)
            }
        };
        Ok(Self { packing, rest: rest.ok_or(BAD_FORMAT)?, width: first_word, is_at_value: false })
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// It fails at the end.
    pub(super) fn take(&mut self) -> Result<Element<'a>, CommandError> {
        let element = match self.packing {
            Packing::Listpack => self.take_from_listpack(),
            Packing::Ziplist => self.take_from_ziplist(),
            Packing::Intset => self.number(self.width),
            Packing::Zipmap => self.take_from_zipmap(),
        };
        element.ok_or(BAD_FORMAT)
    }

    fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn bytes(&mut self, count: impl TryInto<usize>) -> Option<Element<'a>> {
        self.rest.split_off(..count.try_into().ok()?).map(Element::Bytes)
    }

    /// A signed one, least significant byte first.
    fn number(&mut self, width: usize) -> Option<Element<'a>> {
        let mut bytes = [0; 8];
        bytes[8 - width..].copy_from_slice(self.rest.split_off(..width)?);
        Some(Element::Number(i64::from_le_bytes(bytes) >> (8 * (8 - width))))
    }

    fn take_from_listpack(&mut self) -> Option<Element<'a>> {
        let before = self.rest.len();
        let element = match self.byte()? {
            small @ ..0x80 => Element::Number(small.into()),
            short @ 0x80..0xc0 => self.bytes(short & 0x3f)?,
            high @ 0xc0..0xe0 => {
                Element::Number((i16::from_be_bytes([high, self.byte()?]) << 3 >> 3).into())
            }
            high @ 0xe0..0xf0 => {
                self.byte().and_then(|low| self.bytes(u16::from_be_bytes([high & 0x0f, low])))?
            }
            0xf0 => take_array(&mut self.rest)
                .and_then(|length| self.bytes(u32::from_le_bytes(length)))?,
            wide @ 0xf1..=0xf4 => self.number([2, 3, 4, 8][usize::from(wide - 0xf1)])?,
            _ => return None,
        };
        // Its own size follows, in groups of seven bits, for those who read backwards.
        let (size, mut told) = (before - self.rest.len(), usize::from(self.byte()?));
        while told < size {
            told = told << 7 | usize::from(self.byte()?.checked_sub(0x80)?);
        }
        (told == size).then_some(element)
    }

    fn take_from_ziplist(&mut self) -> Option<Element<'a>> {
        // The size of the element before comes first.
        if self.byte()? == 0xfe {
            self.bytes(4)?;
        }
        match self.byte()? {
            short @ ..0x40 => self.bytes(short),
            high @ 0x40..0x80 => {
                self.byte().and_then(|low| self.bytes(u16::from_be_bytes([high & 0x3f, low])))
            }
            0x80 => {
                take_array(&mut self.rest).and_then(|length| self.bytes(u32::from_be_bytes(length)))
            }
            0xc0 => self.number(2),
            0xd0 => self.number(4),
            0xe0 => self.number(8),
            0xf0 => self.number(3),
            0xfe => self.number(1),
            small @ 0xf1..=0xfd => Some(Element::Number((small - 0xf1).into())),
            _ => None,
        }
    }

    fn take_from_zipmap(&mut self) -> Option<Element<'a>> {
        let length = match self.byte()? {
            0xfe => u32::from_le_bytes(take_array(&mut self.rest)?),
            short => short.into(),
        };
        let spare_bytes = if self.is_at_value { self.byte()? } else { 0 };
        self.is_at_value = !self.is_at_value;
        let element = self.bytes(length)?;
        self.bytes(spare_bytes).and(Some(element))
    }
}

/// A listpack that is being written.
#[derive(Default)]
pub(super) struct Listpack {
    body: Vec<u8>,
    count: usize,
}

impl Listpack {
    pub(super) fn bytes(&self) -> usize {
        self.body.len()
    }

    pub(super) fn push(&mut self, element: Element<'_>) {
        let start = self.body.len();
        match element {
            Element::Number(small @ 0..0x80) => self.body.push(small as u8),
            Element::Number(number) => {
                self.body.extend([0xf4].into_iter().chain(number.to_le_bytes()))
            }
            Element::Bytes(bytes) => {
                match bytes.len() {
                    short @ ..0x40 => self.body.push(0x80 | short as u8),
                    middling @ 0x40..0x1000 => {
                        self.body.extend((0xe000 | middling as u16).to_be_bytes())
                    }
                    long => self.body.extend([0xf0].into_iter().chain((long as u32).to_le_bytes())),
                }
                self.body.extend_from_slice(bytes);
            }
        }
        let size = self.body.len() - start;
        // Older servers took one more byte for 16,383 and 2,097,151. Valkey 9.1 would crash on that.
        let groups = size.ilog2() as usize / 7 + 1;
        let group =
            |at: usize| (size >> (7 * at)) as u8 & 0x7f | if at + 1 < groups { 0x80 } else { 0 };
        self.body.extend((0..groups).rev().map(group));
        self.count += 1;
    }

    pub(super) fn append(&mut self, later: Self) {
        self.body.extend(later.body);
        self.count += later.count;
    }

    pub(super) fn finish(self) -> Vec<u8> {
        let size = (LISTPACK_HEADER_BYTES + self.body.len() + 1) as u32;
        // The highest count stands for any from there on.
        let count = u16::try_from(self.count).unwrap_or(u16::MAX);
        [&size.to_le_bytes()[..], &count.to_le_bytes(), &self.body, &[END]].concat()
    }
}
