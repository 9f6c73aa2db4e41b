//! HyperLogLogs, which are strings with the same bytes as in Valkey. This is a stored format.
//!
//! ```text
//! string:  HYLL | encoding u8 | 3 zeros | cached count u64, least significant byte first | registers
//! dense:   six bits for each register, from the lowest bit of each byte on
//! sparse:  runs of registers, each one of
//!            00llllll             up to 64 zeros
//!            01llllll llllllll    up to 16,384 zeros
//!            1vvvvvll             up to 4 of one value, up to 32          each number is one less than it stands for
//! ```
//!
//! The estimate is that of "New cardinality estimation algorithms for HyperLogLog sketches".

use std::ops::Range;

const INDEX_BITS: u32 = 14;
pub(crate) const REGISTERS: usize = 1 << INDEX_BITS;
const REGISTER_BITS: usize = 6;
const REGISTER_MASK: u16 = (1 << REGISTER_BITS) - 1;

/// The bits of a hash that are left to count zeros in.
const COUNTED_BITS: usize = (u64::BITS - INDEX_BITS) as usize;

pub(crate) const HEADER_BYTES: usize = 16;
pub(crate) const CACHE: Range<usize> = 8..HEADER_BYTES;
const DENSE_BYTES: usize = HEADER_BYTES + REGISTERS * REGISTER_BITS / 8;

/// The top bit of the cached count says that it is out of date.
const STALE: u8 = 0x80;

/// A sparse string that would grow beyond this becomes dense, as by Valkey's default.
pub(crate) const SPARSE_BYTES_MAX: usize = 3000;
const SPARSE_VALUE_MAX: u8 = 32;
const VALUE_RUN_MAX: usize = 4;
const SHORT_ZERO_RUN_MAX: usize = 64;

/// After a change, this many runs are looked at for equal neighbours to join.
const JOINS_TRIED: usize = 5;

/// The runs of a sparse string do not add up to all the registers.
pub(crate) struct Corrupted;

/// The first bytes of a HyperLogLog.
#[derive(Clone, Copy)]
pub(crate) struct Header([u8; HEADER_BYTES]);

impl Header {
    /// `None` unless a string of that length with these first bytes can be one.
    pub(crate) fn of(bytes: [u8; HEADER_BYTES], len: usize) -> Option<Self> {
        // Even a run for each register would take no more.
        let sparse_lengths = HEADER_BYTES..=HEADER_BYTES + 2 * REGISTERS;
        let fits = (bytes[4] == 0 && len == DENSE_BYTES)
            || (bytes[4] == 1 && sparse_lengths.contains(&len));
        (bytes.starts_with(b"HYLL") && fits).then_some(Self(bytes))
    }

    pub(crate) fn is_dense(self) -> bool {
        self.0[4] == 0
    }

    pub(crate) fn cached_count(self) -> Option<u64> {
        let count = u64::from_le_bytes(*self.0.last_chunk().expect("the header ends with it"));
        (self.0[CACHE.end - 1] & STALE == 0).then_some(count)
    }

    /// The header's last byte once the cached count is out of date.
    pub(crate) fn stale_byte(self) -> u8 {
        self.0[CACHE.end - 1] | STALE
    }
}

/// The value that one element raises one register to.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    index: usize,
    value: u8,
}

impl Observation {
    pub(crate) fn of(element: &[u8]) -> Self {
        let hash = murmur_hash_64a(element, 0xadc8_3b19);
        let zeros = (hash >> INDEX_BITS | 1 << COUNTED_BITS).trailing_zeros();
        Self { index: hash as usize % REGISTERS, value: zeros as u8 + 1 }
    }

    /// Where its register starts in a dense string. It may go on in the next byte.
    pub(crate) fn dense_offset(self) -> usize {
        HEADER_BYTES + self.index * REGISTER_BITS / 8
    }

    /// The two bytes from there on once the register has been raised, unless it is as high already.
    pub(crate) fn raise(self, bytes: [u8; 2]) -> Option<[u8; 2]> {
        let (bits, shift) = (u16::from_le_bytes(bytes), self.index * REGISTER_BITS % 8);
        let raised = bits & !(REGISTER_MASK << shift) | u16::from(self.value) << shift;
        (u16::from(self.value) > bits >> shift & REGISTER_MASK).then(|| raised.to_le_bytes())
    }
}

fn murmur_hash_64a(bytes: &[u8], seed: u64) -> u64 {
    const FACTOR: u64 = 0xc6a4_a793_5bd1_e995;
    let mix = |bits: u64| bits ^ bits >> 47;
    let (words, tail) = bytes.as_chunks();
    let mut hash = seed ^ (bytes.len() as u64).wrapping_mul(FACTOR);
    for &word in words {
        let word = mix(u64::from_le_bytes(word).wrapping_mul(FACTOR)).wrapping_mul(FACTOR);
        hash = (hash ^ word).wrapping_mul(FACTOR);
    }
    if !tail.is_empty() {
        hash = (hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
            .wrapping_mul(FACTOR);
    }
    mix(mix(hash).wrapping_mul(FACTOR))
}

/// Registers of one value in a sparse string.
#[derive(Clone, Copy)]
struct Run {
    value: u8,
    len: usize,
}

impl Run {
    /// The run that `bytes` start with, and how many of them it takes.
    #[inline]
    fn first_in(bytes: &[u8]) -> Option<(Self, usize)> {
        Some(match *bytes {
            [byte @ 0x80..=0xff, ..] => {
                (Self { value: (byte >> 2 & 0x1f) + 1, len: usize::from(byte & 3) + 1 }, 1)
            }
            [byte @ 0..0x40, ..] => (Self { value: 0, len: usize::from(byte) + 1 }, 1),
            [high, low, ..] => {
                (Self { value: 0, len: usize::from(u16::from_be_bytes([high & 0x3f, low])) + 1 }, 2)
            }
            _ => return None,
        })
    }

    fn encode(self) -> impl Iterator<Item = u8> {
        let stored = self.len.saturating_sub(1);
        let (bytes, width) = match self.len {
            0 => ([0; 2], 0),
            _ if self.value > 0 => ([0x80 | (self.value - 1) << 2 | stored as u8, 0], 1),
            1..=SHORT_ZERO_RUN_MAX => ([stored as u8, 0], 1),
            _ => ((0x4000 | stored as u16).to_be_bytes(), 2),
        };
        bytes.into_iter().take(width)
    }
}

/// The value of each register.
pub(crate) struct Registers(Box<[u8; REGISTERS]>);

impl Default for Registers {
    fn default() -> Self {
        Self(Box::new([0; REGISTERS]))
    }
}

impl Registers {
    /// Raises each to its value in `string`, which has that `header`.
    pub(crate) fn merge(&mut self, header: Header, string: &[u8]) -> Result<(), Corrupted> {
        let mut body = &string[HEADER_BYTES..];
        if header.is_dense() {
            for (registers, &[low, middle, high]) in
                self.0.chunks_exact_mut(4).zip(body.as_chunks().0)
            {
                let bits = u32::from_le_bytes([low, middle, high, 0]);
                for (at, register) in registers.iter_mut().enumerate() {
                    *register =
                        (*register).max((bits >> (at * REGISTER_BITS)) as u8 & REGISTER_MASK as u8);
                }
            }
            return Ok(());
        }
        let mut registers = &mut self.0[..];
        while !body.is_empty() {
            let (run, width) = Run::first_in(body).ok_or(Corrupted)?;
            let covered = registers.split_off_mut(..run.len).ok_or(Corrupted)?;
            covered.iter_mut().for_each(|register| *register = run.value.max(*register));
            body = &body[width..];
        }
        registers.is_empty().then_some(()).ok_or(Corrupted)
    }

    pub(crate) fn observations(&self) -> impl Iterator<Item = Observation> {
        self.0
            .iter()
            .enumerate()
            .filter(|it| *it.1 > 0)
            .map(|(index, &value)| Observation { index, value })
    }

    pub(crate) fn estimate(&self) -> u64 {
        let mut counts = [0.0; 1 << REGISTER_BITS];
        self.0.iter().for_each(|&value| counts[usize::from(value)] += 1.0);
        let size = REGISTERS as f64;
        let saturated = size * tau((size - counts[COUNTED_BITS + 1]) / size);
        let sum =
            counts[1..=COUNTED_BITS].iter().rfold(saturated, |sum, count| (sum + count) * 0.5);
        let alpha = 0.5 / std::f64::consts::LN_2;
        (alpha * size * size / (sum + size * sigma(counts[0] / size))).round() as i64 as u64
    }
}

/// The paper's correction for the share of registers that are zero.
fn sigma(mut share: f64) -> f64 {
    if share == 1.0 {
        return f64::INFINITY;
    }
    let (mut sum, mut weight) = (share, 1.0);
    loop {
        share *= share;
        let next = sum + share * weight;
        if next == sum {
            return sum;
        }
        (sum, weight) = (next, 2.0 * weight);
    }
}

/// The paper's correction for the share of registers that are not saturated.
fn tau(mut share: f64) -> f64 {
    if share == 0.0 || share == 1.0 {
        return 0.0;
    }
    let (mut sum, mut weight) = (1.0 - share, 1.0);
    loop {
        (share, weight) = (share.sqrt(), weight * 0.5);
        let next = sum - (1.0 - share) * (1.0 - share) * weight;
        if next == sum {
            return sum / 3.0;
        }
        sum = next;
    }
}

/// A whole HyperLogLog, to be changed.
pub(crate) struct Sketch(Vec<u8>);

impl Default for Sketch {
    fn default() -> Self {
        let header = *b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\0";
        Self(header.into_iter().chain(Run { value: 0, len: REGISTERS }.encode()).collect())
    }
}

impl Sketch {
    /// The string must have a valid [`Header`].
    pub(crate) fn new(string: Vec<u8>) -> Self {
        Self(string)
    }

    fn header(&self) -> Header {
        Header(*self.0.first_chunk().expect("it has been checked"))
    }

    /// Its bytes, with the cached count marked as out of date.
    pub(crate) fn into_stale_string(mut self) -> Vec<u8> {
        self.0[CACHE.end - 1] = self.header().stale_byte();
        self.0
    }

    pub(crate) fn make_dense(&mut self) -> Result<(), Corrupted> {
        if self.header().is_dense() {
            return Ok(());
        }
        let mut registers = Registers::default();
        registers.merge(self.header(), &self.0)?;
        self.0.truncate(HEADER_BYTES);
        self.0.resize(DENSE_BYTES, 0);
        self.0[4] = 0;
        registers.observations().for_each(|it| _ = self.observe_dense(it));
        Ok(())
    }

    /// Returns whether a register has changed.
    pub(crate) fn observe(&mut self, observation: Observation) -> Result<bool, Corrupted> {
        if !self.header().is_dense()
            && let Some(has_changed) = self.observe_sparse(observation)?
        {
            return Ok(has_changed);
        }
        self.make_dense()?;
        Ok(self.observe_dense(observation))
    }

    fn observe_dense(&mut self, observation: Observation) -> bool {
        let bytes = &mut self.0[observation.dense_offset()..];
        let raised = observation.raise([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
        bytes.iter_mut().zip(raised.into_iter().flatten()).for_each(|(old, new)| *old = new);
        raised.is_some()
    }

    /// `None` if the string must become dense first.
    fn observe_sparse(
        &mut self,
        Observation { index, value }: Observation,
    ) -> Result<Option<bool>, Corrupted> {
        if value > SPARSE_VALUE_MAX {
            return Ok(None);
        }
        let (mut start, mut previous_start, mut first_index) = (HEADER_BYTES, HEADER_BYTES, 0);
        let (old, width) = loop {
            let (run, width) = Run::first_in(&self.0[start..]).ok_or(Corrupted)?;
            if index < first_index + run.len {
                break (run, width);
            }
            (previous_start, start, first_index) = (start, start + width, first_index + run.len);
        };
        if old.value >= value {
            return Ok(Some(false));
        }
        let before = Run { len: index - first_index, ..old };
        let parts = [before, Run { value, len: 1 }, Run { len: old.len - before.len - 1, ..old }];
        let bytes =
            smallvec::SmallVec::<[u8; 5]>::from_iter(parts.into_iter().flat_map(Run::encode));
        if bytes.len() > width && self.0.len() + bytes.len() - width > SPARSE_BYTES_MAX {
            return Ok(None);
        }
        self.0.splice(start..start + width, bytes);
        self.join_runs(previous_start);
        Ok(Some(true))
    }

    fn join_runs(&mut self, mut start: usize) {
        for _ in 0..JOINS_TRIED {
            let Some((run, width)) = Run::first_in(&self.0[start..]) else { return };
            let joins = |next: &Run| {
                run.value > 0 && next.value == run.value && run.len + next.len <= VALUE_RUN_MAX
            };
            match Run::first_in(&self.0[start + width..]).map(|(next, _)| next).filter(joins) {
                Some(next) => {
                    _ = self
                        .0
                        .splice(start..start + 2, Run { len: run.len + next.len, ..run }.encode())
                }
                None => start += width,
            }
        }
    }
}
