//! When to ask for something that is missing, and whom.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, MemberId, MemberSet};

use crate::peers::Weather;

const RETRY_MIN: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(1);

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
}

impl Chase {
    pub(crate) fn on_answer(&mut self) {
        self.answered = true;
    }

    /// Nothing is missing any more.
    pub(crate) fn rest(&mut self) {
        *self = Self { source: self.source, ..Self::default() };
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
        if holders.is_empty() || !alarm.is_due(self.ask_at?) {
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
