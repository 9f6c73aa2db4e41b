//! Counting the requests that a node answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How many requests were answered, and how quickly.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Timings {
    /// How many.
    pub count: u64,
    /// How many of those failed.
    pub failures: u64,
    /// The sum of their times, in microseconds.
    pub total_us: u64,
    buckets: [u64; 20],
}

impl Timings {
    /// Each bucket's longest time, and how many took longer than those of the bucket before. The
    /// last has all the rest.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + '_ {
        let is_bounded = |at: usize| at + 1 < self.buckets.len();
        let bound = move |at| is_bounded(at).then(|| Duration::from_micros(Self::bound_us(at)));
        (0..).map(bound).zip(self.buckets)
    }

    fn bound_us(bucket: usize) -> u64 {
        64 << bucket
    }

    /// Counts one more.
    #[doc(hidden)]
    pub fn add(&mut self, time: Duration, has_failed: bool) {
        let (micros, last) = (time.as_micros() as u64, self.buckets.len() - 1);
        self.buckets[(0..last).find(|&at| micros <= Self::bound_us(at)).unwrap_or(last)] += 1;
        self.count += 1;
        self.failures += u64::from(has_failed);
        self.total_us += micros;
    }
}
