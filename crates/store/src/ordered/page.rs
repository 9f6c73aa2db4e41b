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

/// A branch's reference to a page below it.
#[derive(Clone, Copy)]
pub(super) struct Child {
    /// In all the leaves below it.
    pub(super) len: usize,
    pub(super) number: u64,
}

impl Child {
    /// The one whose entry ends where `bytes` do.
    #[inline]
    pub(super) fn ending(bytes: &[u8]) -> Option<Self> {
        let child = bytes.last_chunk::<CHILD_BYTES>()?;
        let [low, high] =
            [child.first_chunk()?, child.last_chunk()?].map(|it| u64::from_le_bytes(*it));
        Some(Self { len: (low & ((1 << 48) - 1)) as usize, number: high >> 16 })
    }

    pub(super) fn encode(self) -> [u8; CHILD_BYTES] {
        let packed = (self.len as u128 | u128::from(self.number) << 48).to_le_bytes();
        std::array::from_fn(|at| packed[at])
    }
}

/// One key and its value in a page.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) key: &'a [u8],
    pub(super) value: &'a [u8],
    /// Where it lies in its page.
    pub(super) start: usize,
    pub(super) end: usize,
}

fn push_length(bytes: &mut Encoded, mut length: u64) {
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
}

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

#[inline(never)]
fn take_lengths(mut entry: &[u8]) -> Option<(usize, usize, &[u8])> {
    Some((take_length(&mut entry)?, take_length(&mut entry)?, entry))
}

/// `a < b`. Most keys are so short that calling `memcmp` would cost more than comparing them.
#[inline(always)]
pub(super) fn is_below(a: &[u8], b: &[u8]) -> bool {
    let shared = a.len().min(b.len());
    let (Some(a_end), Some(b_end)) = (a[..shared].last_chunk(), b[..shared].last_chunk()) else {
        return a.iter().lt(b);
    };
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        if a != b {
            return u64::from_be_bytes(*a) < u64::from_be_bytes(*b);
        }
    }
    (u64::from_be_bytes(*a_end), a.len()) < (u64::from_be_bytes(*b_end), b.len())
}

pub(super) fn encode<'a>(pairs: impl IntoIterator<Item = Pair<'a>>) -> Encoded {
    let mut bytes = Encoded::new();
    pairs.into_iter().for_each(|pair| push(&mut bytes, pair));
    bytes
}

pub(super) fn push(bytes: &mut Encoded, (key, value): Pair<'_>) {
    [key, value].iter().for_each(|part| push_length(bytes, part.len() as u64));
    [key, value].iter().for_each(|part| bytes.extend_from_slice(part));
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

    #[inline(always)]
    fn next(&mut self) -> Option<Entry<'a>> {
        let (key, value, mut rest) = match self.page.get(self.start..)? {
            &[key @ ..0x80, value @ ..0x80, ref rest @ ..] => (key.into(), value.into(), rest),
            entry => take_lengths(entry)?,
        };
        let (key, value) = (rest.split_off(..key)?, rest.split_off(..value)?);
        let end = self.page.len() - rest.len();
        Some(Entry { key, value, start: std::mem::replace(&mut self.start, end), end })
    }
}
