//! A page of the ordered map, which is searched and edited without being decoded.
//!
//! ```text
//! page:   (length of key | length of value | key | value)...      lengths are LEB128
//! child:  its entries u48 | its number u48                        least significant byte first
//! ```
//!
//! In a branch, a value is a child, under a key that no key in the child is below. The first
//! child's key is never looked at.

use smallvec::SmallVec;

pub(super) const CHILD_BYTES: usize = 12;

pub(super) type Pair<'a> = (&'a [u8], &'a [u8]);
pub(super) type Encoded = SmallVec<[u8; 128]>;

#[derive(Clone, Copy)]
pub(super) struct Child {
    /// In all the leaves below it.
    pub(super) len: usize,
    pub(super) number: u64,
}

impl Child {
    /// The one whose entry ends where `bytes` do.
    pub(super) fn ending(bytes: &[u8]) -> Option<Self> {
        let mut packed = [0; 16];
        packed[..CHILD_BYTES].copy_from_slice(bytes.last_chunk::<CHILD_BYTES>()?);
        let packed = u128::from_le_bytes(packed);
        Some(Self { len: (packed & ((1 << 48) - 1)) as usize, number: (packed >> 48) as u64 })
    }

    pub(super) fn encode(self) -> [u8; CHILD_BYTES] {
        let packed = (self.len as u128 | u128::from(self.number) << 48).to_le_bytes();
        std::array::from_fn(|at| packed[at])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) key: &'a [u8],
    pub(super) value: &'a [u8],
    /// Where it lies in its page.
    pub(super) start: usize,
    pub(super) end: usize,
}

pub(super) fn push_length(bytes: &mut Encoded, mut length: u64) {
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
}

#[inline]
fn take_length(bytes: &mut &[u8]) -> Option<usize> {
    let mut length = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(length);
        }
    }
    None
}

pub(super) fn encode<'a>(pairs: impl IntoIterator<Item = Pair<'a>>) -> Encoded {
    let mut bytes = Encoded::new();
    for (key, value) in pairs {
        [key, value].iter().for_each(|part| push_length(&mut bytes, part.len() as u64));
        [key, value].iter().for_each(|part| bytes.extend_from_slice(part));
    }
    bytes
}

/// It ends early if the page is malformed.
#[derive(Clone, Default)]
pub(super) struct Entries<'a> {
    page: &'a [u8],
    start: usize,
}

pub(super) fn entries(page: &[u8], start: usize) -> Entries<'_> {
    Entries { page, start }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    #[inline]
    fn next(&mut self) -> Option<Entry<'a>> {
        let mut rest = self.page.get(self.start..)?;
        let (key, value) = (take_length(&mut rest)?, take_length(&mut rest)?);
        let (key, value) = (rest.split_off(..key)?, rest.split_off(..value)?);
        let end = self.page.len() - rest.len();
        Some(Entry { key, value, start: std::mem::replace(&mut self.start, end), end })
    }
}
