//! When to ask for something that is missing, and whom.

use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, MemberIndex, MemberSet};

use super::peers::ClusterHealth;

const RETRY_MIN: Duration = Duration::from_millis(20);
const RETRY_MAX: Duration = Duration::from_secs(1);

/// Extra patience starts here, doubles with each needless answer, and halves each second.
const PATIENCE_MIN: Duration = Duration::from_millis(20);
const PATIENCE_MAX: Duration = Duration::from_secs(2);

/// Whom to ask next, once a request has been answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Rotation {
    /// The same peer, for as long as it answers.
    #[default]
    Sticky,
    /// The next peer, so that none can keep the requests to itself, or put them off, with a trickle.
    RoundRobin,
}

/// How much longer than usual to wait, which halves each second.
#[derive(Clone, Copy, Debug, Default)]
struct Patience {
    extra: Duration,
    as_of: Instant,
}

/// Times the requests that raise one number: a lane's height, the decided prefix, or a file's length.
///
/// What is missing is usually on its way, so the first request waits a round. After that, each
/// answer brings the next request at once, and each silence brings it to another peer.
#[derive(Debug, Default)]
pub(crate) struct FetchRetry {
    reached: u64,
    /// When the number last rose, or a request was sent.
    since: Option<Instant>,
    rose_by_answer: bool,
    unanswered: u32,
    rotation: Rotation,
    source: Option<MemberIndex>,
    answered: bool,
    first_asked: Option<Instant>,
    /// Those that have been asked since the number rose, but for the latest request.
    tried: MemberSet,
    /// How long the last answer took, which for a large one on a slow link is many rounds.
    answer_time: Duration,
    patience: Patience,
}

impl FetchRetry {
    pub(crate) fn new(rotation: Rotation) -> Self {
        Self { rotation, ..Self::default() }
    }

    pub(crate) fn on_answer(&mut self) {
        self.answered = true;
    }

    /// Waiting for others before does not count as the time of this answer, or each silent peer
    /// would lengthen the wait for the next.
    pub(crate) fn on_answer_from(&mut self, peer: MemberIndex) {
        if self.source == Some(peer) && self.unanswered > 0 && !self.tried.contains(peer) {
            self.first_asked = self.since;
        }
        self.on_answer();
    }

    /// Nothing is missing any more.
    pub(crate) fn rest(&mut self) {
        *self = Self { source: self.source, patience: self.patience, ..Self::new(self.rotation) };
    }

    /// Much data came twice. So it was only slow, as on a full link, where asking makes it slower.
    pub(crate) fn on_duplicate(&mut self, now: Instant) {
        let extra = (2 * self.patience_at(now)).clamp(PATIENCE_MIN, PATIENCE_MAX);
        self.patience = Patience { extra, as_of: now };
    }

    pub(crate) fn lose_patience(&mut self) {
        self.patience = Default::default();
    }

    fn patience_at(&self, now: Instant) -> Duration {
        self.patience.extra / (1 << (now - self.patience.as_of).as_secs().min(31))
    }

    pub(crate) fn unanswered(&self) -> u32 {
        self.unanswered
    }

    /// How long to wait for an answer. It goes by the present round, since one that was measured
    /// across a stall is far too long.
    fn wait(&self, health: &ClusterHealth) -> Duration {
        let Some(earlier) = self.unanswered.checked_sub(1) else {
            return if self.rose_by_answer { Duration::ZERO } else { health.round_time };
        };
        // Backing off keeps a large answer on a slow link from being asked for many times.
        RETRY_MAX.min(RETRY_MIN * (1 << earlier.min(8)))
            + 2 * health.round_time.max(self.answer_time)
    }

    /// Returns the peer to ask for what follows `reached`, if it is time to ask.
    pub(crate) fn poll(
        &mut self,
        reached: u64,
        holders: MemberSet,
        health: &ClusterHealth,
        alarm: &mut Alarm,
    ) -> Option<MemberIndex> {
        let is_sticky = self.rotation == Rotation::Sticky;
        let has_risen = reached != self.reached && (self.answered || is_sticky);
        self.reached = reached;
        if self.since.is_none() || has_risen {
            if let Some(asked) = self.first_asked.take().filter(|_| self.answered) {
                self.answer_time = RETRY_MAX.min(alarm.now() - asked);
            }
            self.unanswered = 0;
            self.since = Some(alarm.now());
            self.rose_by_answer = self.answered;
        }
        self.answered = false;
        let goes_on = !is_sticky && self.rose_by_answer && self.unanswered == 0;
        let wait = self.wait(health)
            + if goes_on { Duration::ZERO } else { self.patience_at(alarm.now()) };
        if holders.is_empty() || !alarm.is_due(self.since? + wait) {
            return None;
        }
        self.tried = match self.unanswered {
            0 => MemberSet::default(),
            _ => self.tried.iter().chain(self.source).collect(),
        };
        let stays = |it: &MemberIndex| holders.contains(*it) && self.unanswered == 0 && is_sticky;
        self.source = self.source.filter(stays).or(holders.next_after(self.source));
        self.since = Some(alarm.now());
        self.first_asked.get_or_insert(alarm.now());
        self.unanswered += 1;
        alarm.after(self.wait(health));
        self.source
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn health() -> ClusterHealth {
        ClusterHealth::calm((0..3).map(MemberIndex).collect(), Duration::from_millis(10))
    }

    /// Three learners once asked each other, and took four seconds for each page from the one voter.
    #[test]
    fn silent_peers_do_not_lengthen_the_wait_for_each_other() {
        let (health, mut retry, mut pages) = (health(), FetchRetry::new(Rotation::RoundRobin), 0);
        for millis in 0..10_000 {
            let alarm = &mut Alarm::new(Instant(millis * 1000));
            if let Some(peer @ MemberIndex(0)) = retry.poll(pages, health.reachable, &health, alarm)
            {
                retry.on_answer_from(peer);
                pages += 1;
            }
        }
        assert!(pages > 90, "{pages}");
    }

    /// A Byzantine member raises the number a little before each poll, and does or does not call that an answer.
    #[test]
    fn a_trickle_keeps_no_request_from_the_other_peers() {
        let (holders, health) = (health().reachable, health());
        for is_answer in [false, true] {
            let mut retry = FetchRetry::new(Rotation::RoundRobin);
            let asked = (0..100).filter_map(|step| {
                if is_answer {
                    retry.on_answer();
                }
                retry.poll(step, holders, &health, &mut Alarm::new(Instant(step * 5000)))
            });
            assert_eq!(MemberSet::from_iter(asked), holders);
        }
    }

    #[test]
    fn a_round_that_was_measured_across_a_pause_delays_no_fetch_once_rounds_are_short_again() {
        let (calm, mut retry) = (health(), FetchRetry::new(Rotation::RoundRobin));
        let paused = ClusterHealth::calm(calm.reachable, Duration::from_secs(100));
        let mut asks = |health, millis: u64| {
            retry.poll(0, calm.reachable, health, &mut Alarm::new(Instant(millis * 1000))).is_some()
        };
        assert!(!asks(&paused, 0));
        assert!(asks(&calm, 1000));
    }
}
