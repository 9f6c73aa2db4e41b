//! How crowded the most crowded of a table's [buckets](super::buckets) is, which an even draw must know.
//!
//! A bucket's *density* is how many members the table would have if all hashes were as crowded as its own. Removing
//! members in the order of a scan leaves some buckets far denser than the mean.

use serde::{Deserialize, Serialize};

/// A bound that is higher than this many times the members may be out of date, so it is worked out again.
const STALE_RATIO: u64 = 4;

/// An upper bound on all densities. It rises with each bucket that is written. It falls by a pass over the buckets,
/// which goes on by one with each removal.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct DensityBound {
    bound: u64,
    /// The highest among the buckets that have been visited or written since the pass began.
    highest_in_pass: u64,
    /// The hash at which the pass goes on, or zero between passes.
    next_hash: u64,
}

impl DensityBound {
    /// That of a table which version 1 has made, until its first pass has ended.
    pub(super) const UNKNOWN: Self = Self { bound: u64::MAX, highest_in_pass: 0, next_hash: 0 };

    pub(super) fn get(self) -> Option<u64> {
        (self.bound != Self::UNKNOWN.bound).then_some(self.bound)
    }

    pub(super) fn on_written(&mut self, density: u64) {
        self.bound = self.bound.max(density);
        if self.next_hash != 0 {
            self.highest_in_pass = self.highest_in_pass.max(density);
        }
    }

    /// The hash whose bucket should be visited now, in a table of `len` members.
    pub(super) fn due_hash(self, len: usize) -> Option<u64> {
        (self.next_hash != 0 || self.bound > STALE_RATIO * len as u64).then_some(self.next_hash)
    }

    /// Takes the density of that bucket, and the hash after its last, or zero.
    pub(super) fn on_visited(&mut self, density: u64, end: u64) {
        self.highest_in_pass = self.highest_in_pass.max(density);
        self.next_hash = end;
        if end == 0 {
            self.bound = std::mem::take(&mut self.highest_in_pass);
        }
    }
}
