//! Strings. A long one is kept in pieces, so that changing a part costs only that part.
//!
//! Each piece is under its string's id and its own index. What is missing from a piece's end, or a
//! whole piece that is missing, is zeros.

use std::borrow::Cow;
use std::ops::Range;

pub(super) use hedgerow_machine::PageAddress as Address;
use hedgerow_machine::Table;

use super::unless_damaged;

/// Also the longest string that is kept whole, which is longer than any number.
pub(crate) const PIECE_BYTES: usize = 8 << 10;

static ZEROS: [u8; PIECE_BYTES] = [0; PIECE_BYTES];

/// The key of a part, as an ordered map would have it for a page.
#[inline]
pub(super) fn address(id: u64, index: usize) -> Address {
    Address::new(id, index as u64)
}

/// The id that an address starts with.
pub(super) fn id_in(address: &[u8]) -> u64 {
    postcard::take_from_bytes(address).expect("the store returns what it got").0
}

/// The index of each piece that `range` of a string touches, and the part of it.
fn spans(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let end = if range.is_empty() { 0 } else { range.end.div_ceil(PIECE_BYTES) };
    (range.start / PIECE_BYTES..end).map(move |index| {
        let start = index * PIECE_BYTES;
        (index, range.start.saturating_sub(start)..PIECE_BYTES.min(range.end - start))
    })
}

pub(super) fn patch(string: &mut Vec<u8>, offset: usize, patch: &[u8]) {
    let end = offset + patch.len();
    string.resize(end.max(string.len()), 0);
    string[offset..end].copy_from_slice(patch);
}

fn piece(parts: &Table, id: u64, index: usize) -> &[u8] {
    unless_damaged(parts.get(&address(id, index))).unwrap_or_default()
}

/// Writes `bytes` at `offset`, and sets the bits of their pieces in `present`.
pub(super) fn patch_pieces(
    parts: &mut Table,
    (id, present): (u64, &mut Vec<u8>),
    offset: usize,
    mut bytes: &[u8],
) {
    for (index, span) in spans(offset..offset + bytes.len()) {
        present.resize(present.len().max(index / 8 + 1), 0);
        let keeps_some = present[index / 8] >> (index % 8) & 1 == 1 && span.len() < PIECE_BYTES;
        let mut piece = if keeps_some { piece(parts, id, index).to_vec() } else { Vec::new() };
        patch(&mut piece, span.start, &bytes[..span.len()]);
        parts.put(&address(id, index), &piece);
        present[index / 8] |= 1 << (index % 8);
        bytes = &bytes[span.len()..];
    }
}

/// The addresses of the pieces whose bits are set in `present`.
fn piece_addresses(id: u64, present: &[u8]) -> impl Iterator<Item = Address> {
    let bytes = present.iter().enumerate().filter(|(_, bits)| **bits != 0);
    bytes.flat_map(move |(at, bits)| {
        (0..8).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| address(id, 8 * at + bit))
    })
}

pub(super) fn delete_pieces(parts: &mut Table, id: u64, present: &[u8]) {
    piece_addresses(id, present).for_each(|address| parts.delete(&address));
}

pub(super) fn has_all_pieces(parts: &Table, id: u64, present: &[u8]) -> bool {
    piece_addresses(id, present).all(|address| unless_damaged(parts.get(&address)).is_some())
}

/// A string that is read only as far as it is needed.
#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Short(&'a [u8]),
    Long { parts: &'a Table, id: u64, len: usize },
}

impl Default for Value<'_> {
    fn default() -> Self {
        Self::Short(&[])
    }
}

impl<'a> Value<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Short(bytes) => bytes.len(),
            Self::Long { len, .. } => len,
        }
    }

    /// `None` if it is too long to be a number.
    pub(crate) fn short(self) -> Option<&'a [u8]> {
        if let Self::Short(bytes) = self { Some(bytes) } else { None }
    }

    /// Hands `take` the bytes within `range`, in parts.
    pub(crate) fn read(self, range: Range<usize>, mut take: impl FnMut(&[u8])) {
        match self {
            Self::Short(bytes) => take(&bytes[range]),
            Self::Long { parts, id, .. } => {
                for (index, span) in spans(range) {
                    let piece = piece(parts, id, index);
                    let stored =
                        piece.get(span.start..span.end.min(piece.len())).unwrap_or_default();
                    take(stored);
                    take(&ZEROS[stored.len()..span.len()]);
                }
            }
        }
    }

    pub(crate) fn whole(self) -> Cow<'a, [u8]> {
        let assemble = || {
            let mut bytes = Vec::with_capacity(self.len());
            self.read(0..self.len(), |part| bytes.extend_from_slice(part));
            bytes.into()
        };
        self.short().map_or_else(assemble, Cow::from)
    }
}
