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
    /// When the number last rose, or a request was sent.
    since: Option<Instant>,
    rose_by_answer: bool,
    unanswered: u32,
    /// Where peers may lie: none keeps the requests, or puts them off, with a trickle.
    is_wary: bool,
    source: Option<MemberId>,
    answered: bool,
    first_asked: Option<Instant>,
    /// Those that have been asked since the number rose, but for the latest request.
    tried: MemberSet,
    /// How long the last answer took, which for a large one on a slow link is many rounds.
    answer_time: Duration,
    /// How much longer to wait, as of when.
    patience: (Duration, Instant),
}

impl Chase {
    pub(crate) fn new(is_wary: bool) -> Self {
        Self { is_wary, ..Self::default() }
    }

    pub(crate) fn on_answer(&mut self) {
        self.answered = true;
    }

    /// Waiting for others before does not count as the time of this answer, or each silent peer
    /// would lengthen the wait for the next.
    pub(crate) fn on_answer_from(&mut self, peer: MemberId) {
        if self.source == Some(peer) && self.unanswered > 0 && !self.tried.contains(peer) {
            self.first_asked = self.since;
        }
        self.on_answer();
    }

    /// Nothing is missing any more.
    pub(crate) fn rest(&mut self) {
        *self = Self { source: self.source, patience: self.patience, ..Self::new(self.is_wary) };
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

    /// By the present round, since one that was measured across a stall is far too long.
    fn wait(&self, weather: &Weather) -> Duration {
        let Some(earlier) = self.unanswered.checked_sub(1) else {
            return if self.rose_by_answer { Duration::ZERO } else { weather.round_time };
        };
        // Backing off keeps a large answer on a slow link from being asked for many times.
        RETRY_MAX.min(RETRY_MIN * (1 << earlier.min(8)))
            + 2 * weather.round_time.max(self.answer_time)
    }

    /// Returns the peer to ask for what follows `reached`, if it is time to ask.
    pub(crate) fn poll(
        &mut self,
        reached: u64,
        holders: MemberSet,
        weather: &Weather,
        alarm: &mut Alarm,
    ) -> Option<MemberId> {
        let has_risen = reached != self.reached && (self.answered || !self.is_wary);
        self.reached = reached;
        if self.since.is_none() || has_risen {
            if let Some(asked) = self.first_asked.take().filter(|_| self.answered) {
                self.answer_time = RETRY_MAX.min(alarm.now() - asked);
            }
            self.unanswered = 0;
            (self.since, self.rose_by_answer) = (Some(alarm.now()), self.answered);
        }
        self.answered = false;
        let goes_on = self.is_wary && self.rose_by_answer && self.unanswered == 0;
        let wait = self.wait(weather)
            + if goes_on { Duration::ZERO } else { self.patience_at(alarm.now()) };
        if holders.is_empty() || !alarm.is_due(self.since? + wait) {
            return None;
        }
        self.tried = match self.unanswered {
            0 => MemberSet::default(),
            _ => self.tried.iter().chain(self.source).collect(),
        };
        let stays = |it: &MemberId| holders.contains(*it) && self.unanswered == 0 && !self.is_wary;
        self.source = self.source.filter(stays).or(holders.next_after(self.source));
        self.since = Some(alarm.now());
        self.first_asked.get_or_insert(alarm.now());
        self.unanswered += 1;
        alarm.after(self.wait(weather));
        self.source
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LogTime;

    fn weather() -> Weather {
        let round_time = Duration::from_millis(10);
        Weather {
            reachable: (0..3).map(MemberId).collect(),
            absent: MemberSet::default(),
            has_quorum: true,
            patience: round_time,
            round_time,
            round_trip: round_time,
            slowest_round_time: round_time,
            clock: LogTime::default(),
        }
    }

    /// Three newcomers once asked each other, and took four seconds for each page from the one voter.
    #[test]
    fn silent_peers_do_not_lengthen_the_wait_for_each_other() {
        let (weather, mut chase, mut pages) = (weather(), Chase::new(true), 0);
        for millis in 0..10_000 {
            let alarm = &mut Alarm::new(Instant(millis * 1000));
            if let Some(peer @ MemberId(0)) = chase.poll(pages, weather.reachable, &weather, alarm)
            {
                chase.on_answer_from(peer);
                pages += 1;
            }
        }
        assert!(pages > 90, "{pages}");
    }

    /// A liar raises the number a little before each poll, and does or does not call that an answer.
    #[test]
    fn a_trickle_keeps_no_request_from_the_other_peers() {
        let (holders, weather) = (weather().reachable, weather());
        for is_answer in [false, true] {
            let mut chase = Chase::new(true);
            let asked = (0..100).filter_map(|step| {
                if is_answer {
                    chase.on_answer();
                }
                chase.poll(step, holders, &weather, &mut Alarm::new(Instant(step * 5000)))
            });
            assert_eq!(MemberSet::from_iter(asked), holders);
        }
    }
}
