use serde::{Deserialize, Serialize};

/// The hashes that share their top bits. Each block of a trie stands for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub(crate) first: u64,
    /// How many bits they share.
    pub(crate) bits: u32,
}

impl Span {
    pub(crate) const ALL: Self = Self { first: 0, bits: 0 };

    /// The hashes that share that many `bits` with `hash`.
    pub(crate) fn around(hash: u64, bits: u32) -> Self {
        Self { first: hash & !u64::MAX.unbounded_shr(bits), bits }
    }

    pub(crate) fn of_one(hash: u64) -> Self {
        Self::around(hash, u64::BITS)
    }

    pub(crate) fn last(self) -> u64 {
        self.first | u64::MAX.unbounded_shr(self.bits)
    }

    /// All its hashes.
    pub fn hashes(self) -> std::ops::RangeInclusive<u64> {
        self.first..=self.last()
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.first <= other.first && other.last() <= self.last()
    }

    /// The hashes that both have. Two spans that overlap are nested.
    pub fn intersection(self, other: Self) -> Option<Self> {
        [(self, other), (other, self)]
            .into_iter()
            .find_map(|(outer, inner)| outer.covers(inner).then_some(inner))
    }

    /// Whether one that has come from a peer is of the form that all others have.
    pub fn is_well_formed(self) -> bool {
        self.bits <= u64::BITS && self == Self::around(self.first, self.bits)
    }

    /// The part whose next `digit_bits` are `digit`. A hash's last digit is padded with zeros.
    pub(crate) fn part(self, digit_bits: u32, digit: usize) -> Self {
        let digit = ((digit as u64) << (u64::BITS - digit_bits)).unbounded_shr(self.bits);
        Self { first: self.first | digit, bits: u64::BITS.min(self.bits + digit_bits) }
    }

    /// Those of `spans` that overlap this one. They must be in order, and not overlap each other.
    pub(crate) fn overlapping(self, spans: &[Self]) -> &[Self] {
        let start = spans.partition_point(|span| span.last() < self.first);
        &spans[start..spans.partition_point(|span| span.first <= self.last())]
    }
}
