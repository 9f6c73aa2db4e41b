//! Latency over time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::load::Sample;
use crate::report::{Plot, Points};
use crate::statistics::millis;

pub(super) fn plot(title: &str) -> Plot {
    Plot::new(title, "Seconds", "Slowest write, ms")
}

/// For each `step` from `start` on, the longest that a request which was due in it took to end.
pub(super) fn slowest<'a>(
    samples: impl IntoIterator<Item = &'a Sample>,
    start: Instant,
    step: Duration,
) -> Points {
    let mut slowest = BTreeMap::new();
    for Sample { due, ended, .. } in samples.into_iter().filter(|sample| sample.due >= start) {
        let longest = slowest.entry((*due - start).div_duration_f64(step) as u32).or_default();
        *longest = (*ended - *due).max(*longest);
    }
    slowest.into_iter().map(|(at, longest)| ((step * at).as_secs_f64(), millis(longest))).collect()
}
