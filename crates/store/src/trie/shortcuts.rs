//! Where each value of a hash's top bits leads, so that most reads go straight to their bucket.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::format::{POINTER_BYTES, Pointer, Shape};
use crate::prefetch::prefetch;

/// 16 MiB of shortcuts, which reach the buckets of 30 million keys.
const BITS_MAX: u32 = 20;

const KNOWN: u8 = 1;

/// A block or an empty child, and how many bits of a hash lead to it.
pub(super) type Place = (Option<Pointer>, u32);

/// Readers fill it in as they go. Those that race write the same values.
pub(super) struct Shortcuts {
    /// An encoded pointer, the number of bits, and [`KNOWN`].
    places: Box<[[AtomicU64; 2]]>,
    pub(super) bits: u32,
}

impl Shortcuts {
    pub(super) fn new(shape: &Shape, keys: u64) -> Self {
        let mut bits = shape.digit_bits;
        while keys >> bits > shape.sluggishness as u64 && bits + shape.digit_bits <= BITS_MAX {
            bits += shape.digit_bits;
        }
        Self { places: (0..1 << bits).map(|_| Default::default()).collect(), bits }
    }

    pub(super) fn index(&self, hash: u64) -> usize {
        (hash >> (u64::BITS - self.bits)) as usize
    }

    pub(super) fn prefetch(&self, hash: u64) {
        prefetch(&self.places[self.index(hash)]);
    }

    pub(super) fn get(&self, hash: u64) -> Option<Place> {
        let [low, high] = &self.places[self.index(hash)];
        let high = high.load(Acquire);
        let bytes = (u128::from(high) << 64 | u128::from(low.load(Relaxed))).to_le_bytes();
        let [pointer @ .., used_bits, KNOWN] = bytes else { return None };
        Some((Pointer::decode(&pointer), used_bits.into()))
    }

    pub(super) fn set(&self, index: usize, (block, used_bits): Place) {
        let mut bytes = [KNOWN; 16];
        bytes[..POINTER_BYTES].copy_from_slice(&Pointer::encode(block));
        bytes[POINTER_BYTES] = used_bits as u8;
        let ([low, high], packed) = (&self.places[index], u128::from_le_bytes(bytes));
        low.store(packed as u64, Relaxed);
        high.store((packed >> 64) as u64, Release);
    }
}
