//! When the date should step. It is the steady clock plus an offset that the log holds.

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{Instant, QuorumConfig};

/// Wall clocks that are closer to the date than this agree with it.
const SKEW_MAX_MICROS: i64 = 100_000;

/// A quorum's wall clocks must disagree with the date for this long, so that a step that is soon
/// taken back moves nothing.
const DISAGREEMENT_MIN: Duration = Duration::from_secs(10);

/// Watches for a quorum of wall clocks that are all ahead of the date, or all behind it.
#[derive(Debug, Default)]
pub(crate) struct DateWatch {
    disagreement: Option<Disagreement>,
}

/// How far a quorum's wall clocks have been from the date, and since when.
#[derive(Clone, Copy, Debug)]
struct Disagreement {
    since: Instant,
    skew: i64,
}

impl DateWatch {
    /// Takes the voters' `skews` from the date, in microseconds. Returns by how much to step the
    /// date, once that is due. `pending_step` is the step that the log already holds from this member, if no other has
    /// seconded it. That one is not repeated, since the others may never see clocks at the limit as beyond it.
    pub(crate) fn observe(
        &mut self,
        quorums: QuorumConfig,
        skews: &[i64],
        pending_step: Option<i64>,
        now: Instant,
    ) -> Option<i64> {
        let ahead = quorums.quorum_high(skews.iter().copied()).filter(|&it| it > SKEW_MAX_MICROS);
        let behind = quorums.quorum_high(skews.iter().copied().map(Reverse)).map(|Reverse(it)| it);
        let earlier = self.disagreement.take();
        let skew = ahead.or(behind.filter(|&it| it < -SKEW_MAX_MICROS))?;
        // Clocks that step again begin a new wait, or a leap could ride on a small lasting error.
        let is_same = |it: &Disagreement| it.skew.abs_diff(skew) <= skew.unsigned_abs() / 2;
        let since = earlier.filter(is_same).map_or(now, |it| it.since);
        let is_due = now - since >= DISAGREEMENT_MIN;
        self.disagreement = (!is_due).then_some(Disagreement { since, skew });
        let is_new = pending_step
            .is_none_or(|pending_step| pending_step.abs_diff(skew) > SKEW_MAX_MICROS as u64);
        (is_due && is_new).then_some(skew)
    }
}
