//! Keys and values that have been copied out of a collection. There can be millions, so they share one buffer.

use super::buckets::Pair;

/// Where a pair lies in the buffer.
#[derive(Clone, Copy)]
struct Span {
    key_start: u32,
    value_start: u32,
    end: u32,
}

/// A list of keys with their values, of [at most 512 MiB](crate::budget::check_copy).
#[derive(Default)]
pub(crate) struct PairList {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl PairList {
    pub(super) fn len(&self) -> usize {
        self.spans.len()
    }

    pub(super) fn get(&self, index: usize) -> Pair<'_> {
        let Span { key_start, value_start, end } = self.spans[index];
        self.bytes[key_start as usize..end as usize].split_at((value_start - key_start) as usize)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Pair<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl<'a> FromIterator<Pair<'a>> for PairList {
    fn from_iter<I: IntoIterator<Item = Pair<'a>>>(pairs: I) -> Self {
        let mut bytes = Vec::new();
        let mut append = |part: &[u8]| {
            bytes.extend_from_slice(part);
            u32::try_from(bytes.len()).expect("the size of a copy has been checked")
        };
        let span = |(key, value)| Span {
            key_start: append(&[]),
            value_start: append(key),
            end: append(value),
        };
        let spans = pairs.into_iter().map(span).collect();
        Self { bytes, spans }
    }
}
