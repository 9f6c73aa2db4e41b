//! The state of the cluster, as one member sees it.

use std::time::Duration;

use hedgerow_consensus::{Instant, MemberSet, QuorumConfig};
use hedgerow_machine::LogTime;

use crate::config::{QUORUM_HICCUP, REQUEST_TIMEOUT};

/// The state of the cluster at one moment, as one member sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClusterHealth {
    /// The peers with which messages pass both ways.
    pub(crate) reachable: MemberSet,
    /// The voters that are not, except for those that have not yet had the time to answer this boot.
    pub(crate) absent: MemberSet,
    pub(crate) has_quorum: bool,
    /// How long a request may wait.
    pub(crate) patience: Duration,
    /// How long it takes until a quorum has synced something and said so.
    pub(crate) round_time: Duration,
    /// The usual round trip to the nearest quorum, which no slow disk or single pause lengthens.
    pub(crate) round_trip: Duration,
    /// The voters in reach, this one too, whose rounds take several times as long as a quorum's.
    pub(crate) slow: MemberSet,
    /// The steady clock.
    pub(crate) clock: LogTime,
}

/// Whether this member has had a quorum, from one poll to the next.
#[derive(Debug, Default)]
pub(crate) struct QuorumWatch {
    round_time: Option<Duration>,
    lost_at: Option<Instant>,
    /// Whether a quorum has ordered a batch of this boot, and it has been delivered.
    pub(crate) has_booted: bool,
}

impl QuorumWatch {
    /// Takes this poll's `health`, and returns it with the patience that a short loss of the quorum
    /// leaves to requests.
    pub(crate) fn observe(
        &mut self,
        health: ClusterHealth,
        quorums: QuorumConfig,
        now: Instant,
    ) -> ClusterHealth {
        self.round_time = health.has_quorum.then_some(health.round_time);
        self.lost_at = (!health.has_quorum).then(|| self.lost_at.unwrap_or(now));
        let is_hiccup =
            quorums.is_voter() && self.lost_at.is_some_and(|lost| now - lost < QUORUM_HICCUP);
        if is_hiccup { ClusterHealth { patience: REQUEST_TIMEOUT, ..health } } else { health }
    }

    /// The round time as of the last poll. `None` if there was no quorum.
    pub(crate) fn round_time(&self) -> Option<Duration> {
        self.round_time
    }
}

#[cfg(test)]
impl ClusterHealth {
    /// The view of a member that reaches `peers`, all of which are well.
    pub(crate) fn calm(peers: MemberSet, round_time: Duration) -> Self {
        Self {
            reachable: peers,
            absent: MemberSet::default(),
            has_quorum: true,
            patience: Duration::from_secs(15),
            round_time,
            round_trip: round_time,
            slow: MemberSet::default(),
            clock: LogTime::default(),
        }
    }
}
