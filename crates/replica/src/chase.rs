//! When to ask for something that is missing, and whom.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, MemberId, MemberSet};

use crate::peers::Weather;

const RETRY_MIN: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(1);

/// Extra patience starts here, doubles with each needless answer, and halves each second.
const PATIENCE_MIN: Duration = Duration::from_millis(20);
const PATIENCE_MAX: Duration = Duration::from_secs(2);

/// The pursuit of one rising number: a lane's height, the decided prefix, or a file's length.
///
/// What is missing is usually on its way, so the first request waits a round. After that, each
/// answer brings the next request at once, and each silence brings it to another peer.
#[derive(Debug, Default)]
pub(crate) struct Chase {
    reached: u64,
    ask_at: Option<Instant>,
    unanswered: u32,
    source: usize,
    answered: bool,
    first_asked: Option<Instant>,
    /// How long the last answer took, which for a large one on a slow link is many rounds.
    answer_time: Duration,
    /// How much longer to wait, as of when.
    patience: (Duration, Instant),
}

impl Chase {
    pub(crate) fn on_answer(&mut self) {
        self.answered = true;
    }

    /// Nothing is missing any more.
    pub(crate) fn rest(&mut self) {
        *self = Self { source: self.source, patience: self.patience, ..Self::default() };
    }

    /// Much data came twice. So it was only slow, as on a full link, where asking makes it slower.
    pub(crate) fn on_duplicate(&mut self, now: Instant) {
        self.patience = ((2 * self.patience_at(now)).clamp(PATIENCE_MIN, PATIENCE_MAX), now);
    }

    pub(crate) fn lose_patience(&mut self) {
        self.patience = Default::default();
    }

    fn patience_at(&self, now: Instant) -> Duration {
        self.patience.0 / (1 << (now - self.patience.1).as_secs().min(31))
    }

    pub(crate) fn unanswered(&self) -> u32 {
        self.unanswered
    }

    /// Returns the peer to ask for what follows `reached`, if it is time to ask.
    pub(crate) fn poll(
        &mut self,
        reached: u64,
        holders: MemberSet,
        weather: &Weather,
        alarm: &mut Alarm,
    ) -> Option<MemberId> {
        if self.ask_at.is_none() || reached != self.reached {
            let grace = if self.answered { Duration::ZERO } else { weather.round_time };
            if let Some(asked) = self.first_asked.take().filter(|_| self.answered) {
                self.answer_time = RETRY_MAX.min(alarm.now() - asked);
            }
            (self.reached, self.unanswered) = (reached, 0);
            self.ask_at = Some(alarm.now() + grace);
        }
        self.answered = false;
        if holders.is_empty() || !alarm.is_due(self.ask_at? + self.patience_at(alarm.now())) {
            return None;
        }
        self.source += usize::from(self.unanswered > 0);
        // Backing off keeps a large answer on a slow link from being asked for many times.
        let backoff = RETRY_MAX.min(RETRY_MIN * (1 << self.unanswered.min(8)));
        self.ask_at = Some(alarm.after(backoff + 2 * weather.round_time.max(self.answer_time)));
        self.first_asked.get_or_insert(alarm.now());
        self.unanswered += 1;
        holders.iter().nth(self.source % holders.len())
    }
}
