//! How often to poll and how long to wait, from what the polls themselves measure.

use std::time::Duration;

use hedgerow_consensus::Instant;

/// A poll costs the same messages for one payment as for thousands, so under load fewer polls
/// leave the processor to the signatures.
const INTERVAL_MIN: Duration = Duration::from_millis(2);
const INTERVAL_PER_CANDIDATE: Duration = Duration::from_micros(40);
const INTERVAL_UNDER_LOAD: Duration = Duration::from_millis(100);

/// While polls win nothing, the pause is this fraction of the time since one did.
const BACK_OFF: u32 = 16;
const BACK_OFF_MAX: Duration = Duration::from_millis(250);

const ROUND_TIME_GUESS: Duration = Duration::from_millis(250);
const PATIENCE_ROUNDS: u32 = 3;
const PATIENCE_MIN: Duration = Duration::from_millis(250);
const PATIENCE_MAX: Duration = Duration::from_secs(10);

/// A validator's measures of its polls.
#[derive(Default)]
pub(crate) struct Tempo {
    /// How long it usually takes to hear from enough voters.
    pub(crate) round_time: Option<Duration>,
    /// Polls in a row that ran out of time first.
    timeouts: u32,
    pub(crate) polled_at: Instant,
    /// When a payment last came or won a poll.
    pub(crate) progress_at: Instant,
}

impl Tempo {
    pub(crate) fn interval_for(candidates: usize) -> Duration {
        INTERVAL_UNDER_LOAD.min(INTERVAL_MIN + INTERVAL_PER_CANDIDATE * candidates as u32)
    }

    pub(crate) fn next_poll(&self, candidates: usize, concurrent_polls: u8) -> Instant {
        let spread = self.round_time.unwrap_or(ROUND_TIME_GUESS) / u32::from(concurrent_polls);
        let back_off = BACK_OFF_MAX.min((self.polled_at - self.progress_at) / BACK_OFF);
        self.polled_at + Self::interval_for(candidates).max(spread).max(back_off)
    }

    /// How long to wait for any answer.
    pub(crate) fn patience(&self) -> Duration {
        let usual = PATIENCE_MIN.max(self.round_time.unwrap_or(ROUND_TIME_GUESS) * PATIENCE_ROUNDS);
        PATIENCE_MAX.min(usual * (1 + self.timeouts))
    }

    pub(crate) fn on_enough_answers(&mut self, after: Duration) {
        self.round_time = Some(self.round_time.map_or(after, |usual| (7 * usual + after) / 8));
        self.timeouts = 0;
    }

    pub(crate) fn on_timeout(&mut self) {
        self.timeouts = (self.timeouts + 1).min(64);
    }
}
