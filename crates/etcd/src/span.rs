use std::ops::Bound;

/// Keys, as etcd names them: without an end only the first, and with a zero byte all from it on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'a>(pub(crate) &'a [u8], pub(crate) &'a [u8]);

impl<'a> Span<'a> {
    pub(crate) const ALL: Self = Self(&[], &[0]);

    /// Whether all its keys come before `key`.
    pub(crate) fn is_before(self, key: &[u8]) -> bool {
        self.0 <= key && !self.contains(key)
    }

    /// The keys of these ranges, as sorted ones that do not overlap. None may be single or empty.
    pub(crate) fn merge(ranges: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|range| range.0);
        ranges.dedup_by(|later, kept| {
            let overlaps = kept.contains(later.0);
            if overlaps && kept.1 != [0] && (later.1 == [0] || later.1 > kept.1) {
                kept.1 = later.1;
            }
            overlaps
        });
        ranges
    }

    pub(crate) fn overlaps(self, other: Span<'_>) -> bool {
        !self.is_empty() && !other.is_empty() && (self.contains(other.0) || other.contains(self.0))
    }

    pub(crate) fn is_single(self) -> bool {
        self.1.is_empty()
    }

    pub(crate) fn is_empty(self) -> bool {
        matches!(self.end(), Bound::Excluded(end) if end <= self.0)
    }

    pub(crate) fn end(self) -> Bound<&'a [u8]> {
        match self.1 {
            [] => Bound::Included(self.0),
            [0] => Bound::Unbounded,
            end => Bound::Excluded(end),
        }
    }

    pub(crate) fn contains(self, key: &[u8]) -> bool {
        std::ops::RangeBounds::<[u8]>::contains(&(Bound::Included(self.0), self.end()), key)
    }

    /// The least key above all of it.
    pub(crate) fn beyond(self) -> Option<Vec<u8>> {
        match self.end() {
            Bound::Included(key) => Some([key, &[0]].concat()),
            Bound::Excluded(end) => Some(end.into()),
            Bound::Unbounded => None,
        }
    }

    /// What all its keys start with.
    pub(crate) fn prefix(self) -> &'a [u8] {
        match self.end() {
            Bound::Included(key) => key,
            Bound::Excluded(end) if end == end_of_prefix(self.0) => self.0,
            Bound::Excluded(end) => {
                &self.0[..self.0.iter().zip(end).take_while(|(a, b)| a == b).count()]
            }
            Bound::Unbounded => &[],
        }
    }
}

/// The end of the span of the keys that start with `prefix`.
pub fn end_of_prefix(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < u8::MAX) {
        Some(at) => [&prefix[..at], &[prefix[at] + 1]].concat(),
        None => vec![0],
    }
}
