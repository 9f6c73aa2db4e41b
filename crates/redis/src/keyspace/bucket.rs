//! One bucket of [members](super::buckets), which is read without being decoded.
//!
//! ```text
//! bucket:  entry...                       or a single zero, if it has been split
//! entry:   low byte of hash | length of name u8 | length of value u8 | name | value
//! ```
//!
//! A long name or value has the length 255, and a [`Reference`] in its place.

use smallvec::SmallVec;

pub(super) const SPLIT: &[u8] = &[0];
pub(super) const INLINE_BYTES_MAX: usize = 160;

const HEAD_BYTES: usize = 3;
const LONG: u8 = u8::MAX;
const REFERENCE_BYTES: usize = 24;

pub(super) type Bucket = SmallVec<[u8; 1024]>;

/// Each is a u64, least significant byte first.
#[derive(Clone, Copy)]
pub(super) struct Reference {
    /// Of the member's name, so that a split need not read it.
    pub(super) hash: u64,
    pub(super) record: u64,
    pub(super) len: u64,
}

/// A member's name or value, which is in the bucket unless it is long.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Inline(&'a [u8]),
    Long(Reference),
}

impl<'a> Part<'a> {
    fn decode(length: u8, bytes: &'a [u8]) -> Self {
        match bytes.as_chunks().0 {
            &[hash, record, len] if length == LONG => {
                let [hash, record, len] = [hash, record, len].map(u64::from_le_bytes);
                Self::Long(Reference { hash, record, len })
            }
            _ => Self::Inline(bytes),
        }
    }
}

/// One member in a bucket.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    /// Where it starts in its bucket.
    pub(super) start: usize,
    pub(super) bytes: &'a [u8],
}

fn width(length: u8) -> usize {
    if length == LONG { REFERENCE_BYTES } else { length.into() }
}

impl<'a> Entry<'a> {
    pub(super) fn may_have(self, hash: u64) -> bool {
        self.bytes[0] == hash as u8
    }

    pub(super) fn name(self) -> Part<'a> {
        Part::decode(self.bytes[1], &self.bytes[HEAD_BYTES..][..width(self.bytes[1])])
    }

    pub(super) fn value(self) -> Part<'a> {
        Part::decode(self.bytes[2], &self.bytes[HEAD_BYTES + width(self.bytes[1])..])
    }

    pub(super) fn references(self) -> [Option<Reference>; 2] {
        [self.name(), self.value()]
            .map(|part| if let Part::Long(it) = part { Some(it) } else { None })
    }
}

pub(super) fn entries(bucket: &[u8]) -> impl Iterator<Item = Entry<'_>> + Clone {
    let mut start = 0;
    std::iter::from_fn(move || {
        let &[_, name, value] = bucket[start..].first_chunk()?;
        let end = start + HEAD_BYTES + width(name) + width(value);
        Some(Entry { bytes: bucket.get(start..end)?, start: std::mem::replace(&mut start, end) })
    })
}

/// The size of a member's entry.
pub(super) fn entry_bytes(name: &[u8], value: &[u8]) -> usize {
    let width =
        |part: &[u8]| if part.len() <= INLINE_BYTES_MAX { part.len() } else { REFERENCE_BYTES };
    HEAD_BYTES + width(name) + width(value)
}

pub(super) fn push(bucket: &mut Bucket, hash: u64, name_and_value: [Part<'_>; 2]) {
    let [name, value] =
        name_and_value.map(|part| if let Part::Inline(it) = part { it.len() as u8 } else { LONG });
    bucket.extend_from_slice(&[hash as u8, name, value]);
    for part in name_and_value {
        match part {
            Part::Inline(bytes) => bucket.extend_from_slice(bytes),
            Part::Long(Reference { hash, record, len }) => {
                bucket.extend_from_slice([hash, record, len].map(u64::to_le_bytes).as_flattened())
            }
        }
    }
}
