//! A page of the ordered map, which is searched and edited without being decoded. Numbers are four
//! bytes, least significant first.
//!
//! ```text
//! page:  1 for a branch u8 | count | (end of key | end of value)... | (key | value)...
//! ```
//!
//! In a branch, an entry is a child's number under a key that no key in the child is below.

use std::cmp::Ordering;
use std::ops::Range;

use crate::Error;

const HEADER_BYTES: usize = 5;

pub(super) type Pair<'a> = (&'a [u8], &'a [u8]);
type Ends = [[u8; 4]; 2];

#[derive(Clone, Copy)]
pub(super) struct Page<'a> {
    bytes: &'a [u8],
    ends: &'a [Ends],
    data: &'a [u8],
}

fn number(bytes: [u8; 4]) -> usize {
    u32::from_le_bytes(bytes) as usize
}

impl<'a> Page<'a> {
    pub(super) const EMPTY: Self = Self { bytes: &[0; HEADER_BYTES], ends: &[], data: &[] };
    pub(super) const EMPTY_BRANCH: Self = Self { bytes: &[1, 0, 0, 0, 0], ..Self::EMPTY };

    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, Error> {
        let split =
            bytes.split_first_chunk::<HEADER_BYTES>().and_then(|([_, count @ ..], rest)| {
                rest.split_at_checked(number(*count) * size_of::<Ends>())
            });
        let (ends, data) = split.ok_or(Error::BrokenPage)?;
        Ok(Self { bytes, ends: ends.as_chunks().0.as_chunks().0, data })
    }

    pub(super) fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub(super) fn is_branch(self) -> bool {
        self.bytes[0] == 1
    }

    pub(super) fn len(self) -> usize {
        self.ends.len()
    }

    fn start(self, at: usize) -> usize {
        at.checked_sub(1).map_or(0, |before| number(self.ends[before][1]))
    }

    pub(super) fn entry(self, at: usize) -> Result<Pair<'a>, Error> {
        let entry = self.ends.get(at).and_then(|ends| {
            let [key_end, end] = ends.map(number);
            self.data.get(self.start(at)..key_end).zip(self.data.get(key_end..end))
        });
        entry.ok_or(Error::BrokenPage)
    }

    pub(super) fn entries(self) -> Result<Vec<Pair<'a>>, Error> {
        (0..self.len()).map(|at| self.entry(at)).collect()
    }

    /// Where `key` is, or else where it belongs.
    pub(super) fn search(self, key: &[u8]) -> Result<Result<usize, usize>, Error> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match self.entry(middle)?.0.cmp(key) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Ok(Ok(middle)),
                Ordering::Greater => high = middle,
            }
        }
        Ok(Err(low))
    }

    /// A copy with `new` in place of the entries in `replaced`.
    pub(super) fn splice(self, replaced: Range<usize>, new: &[Pair<'_>]) -> Result<Vec<u8>, Error> {
        let (cut, resumed) = (self.start(replaced.start), self.start(replaced.end));
        let kept = self.data.get(..cut).zip(self.data.get(resumed..));
        let (before, after) = kept.ok_or(Error::BrokenPage)?;
        let added = new.iter().map(|(key, value)| size_of::<Ends>() + key.len() + value.len());
        let mut page = Vec::with_capacity(self.bytes.len() + added.sum::<usize>());

        page.push(self.bytes[0]);
        page.extend(((self.len() - replaced.len() + new.len()) as u32).to_le_bytes());
        page.extend_from_slice(self.ends[..replaced.start].as_flattened().as_flattened());
        let (parts, mut end) = (new.iter().flat_map(|&(key, value)| [key, value]), cut as u32);
        for part in parts.clone() {
            end += part.len() as u32;
            page.extend(end.to_le_bytes());
        }
        let shift = end.wrapping_sub(resumed as u32);
        let shifted = |old: &[u8; 4]| u32::from_le_bytes(*old).wrapping_add(shift).to_le_bytes();
        page.extend(self.ends[replaced.end..].as_flattened().iter().flat_map(shifted));
        [before].into_iter().chain(parts).chain([after]).for_each(|it| page.extend_from_slice(it));
        Ok(page)
    }

    /// The two halves, and the first key of the second.
    pub(super) fn halve(self) -> Result<([Vec<u8>; 2], &'a [u8]), Error> {
        let middle = self.len() / 2;
        let left = self.splice(middle..self.len(), &[])?;
        Ok(([left, self.splice(0..middle, &[])?], self.entry(middle)?.0))
    }
}
