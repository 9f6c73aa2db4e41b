//! Who would lead best, by every member's measurements of its links and its disk.

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{Candidate, LaneId, MemberIndex, QuorumConfig};

use crate::protocol::{MemberId, Nomination, PeerStats};

/// What a link counts as if nothing passes it, since other members then relay.
const DOWN: Duration = Duration::from_secs(2);

/// A leader needs its own disk only to have room for batches, so only one this slow counts.
const SYNC_TIME_HARMLESS: Duration = Duration::from_millis(50);

/// Clients may come to any member, so this share of the load is taken to be spread over all.
const EVEN_SHARE: f64 = 0.1;

/// Writes that come to a follower take more turns and messages, which on short links costs about a seventh of their rate.
/// Heartbeats do not measure that. So it counts as this much time, which moves the lead to a member with most of the load.
const RELAYING: Duration = Duration::from_millis(4);

/// Below this many write requests a second, relaying counts for less in proportion. A pipeline is one request.
const BUSY_COMMANDS: f64 = 2000.0;

/// What every other voter counts as beside one that an operator has nominated. It is enough to move the lead, and too
/// little to change who hedges.
const NOT_NOMINATED: Duration = Duration::from_millis(40);

/// A nominee is passed over if it would cost this much more than the best.
const NOMINEE_HANDICAP_MAX: Duration = Duration::from_millis(500);

/// What one member has measured, and in which of its boots.
pub(super) struct Measured<'a> {
    pub(super) boot: LaneId,
    pub(super) stats: &'a PeerStats,
}

/// The measurements of this member, and of each voter that it reaches.
pub(super) struct Topology<'a> {
    pub(super) quorums: QuorumConfig,
    pub(super) ids: &'a [MemberId],
    pub(super) voters: Vec<Option<Measured<'a>>>,
    /// The nomination that was made through this member, while its caller may still wait.
    pub(super) request: Option<Nomination>,
}

impl Topology<'_> {
    fn stats(&self, member: MemberIndex) -> Option<&PeerStats> {
        self.voters[member.index()].as_ref().map(|voter| voter.stats)
    }

    /// Either end may have been heard from. If both were, the worse view counts.
    fn one_way(&self, from: MemberIndex, to: MemberIndex) -> Duration {
        let view = |by, of: MemberIndex| {
            let link = self.stats(by)?.round_trips.iter().find(|it| it.0 == self.ids[of.index()]);
            Some(link.map_or(DOWN, |&(_, round_trip)| DOWN.min(round_trip / 2)))
        };
        if from == to { Duration::ZERO } else { view(from, to).max(view(to, from)).unwrap_or(DOWN) }
    }

    /// A batch goes to the leader, its proposal to all, and a quorum's votes back to the origin.
    fn write_time(&self, origin: MemberIndex, leader: MemberIndex) -> Duration {
        let sync_time =
            |member| self.stats(member).map_or(Duration::ZERO, |it| DOWN.min(it.sync_time));
        let vote =
            |by| Reverse(self.one_way(leader, by) + sync_time(by) + self.one_way(by, origin));
        let quorum = self.quorums.quorum_high(self.quorums.all().iter().map(vote));
        self.one_way(origin, leader)
            + quorum.map_or(DOWN, |time| time.0)
            + sync_time(leader).saturating_sub(SYNC_TIME_HARMLESS)
    }

    pub(super) fn candidates(&self) -> Vec<Candidate> {
        let members = || self.quorums.all().iter();
        let is_alive =
            |&it: &MemberIndex| members().any(|by| by != it && self.one_way(by, it) < DOWN);
        let origins: Vec<_> = members().filter(is_alive).collect();
        let commands = |member| self.stats(member).map_or(0.0, |it| f64::from(it.commands));
        let total: f64 = origins.iter().copied().map(commands).sum();
        let even = 1.0 / origins.len() as f64;
        let weight = |origin| match total > 0.0 {
            true => EVEN_SHARE * even + (1.0 - EVEN_SHARE) * commands(origin) / total,
            false => even,
        };
        let relaying = RELAYING.mul_f64((total / BUSY_COMMANDS).min(1.0));
        let cost = |origin, leader| {
            self.write_time(origin, leader)
                + if origin == leader { Duration::ZERO } else { relaying }
        };
        let candidate = |&Measured { boot, stats }: &Measured<'_>| {
            let times = origins.iter().map(|&it| cost(it, boot.member).mul_f64(weight(it)));
            let handicap = times.chain(stats.is_unfit.then_some(DOWN)).sum();
            Candidate { boot, handicap, is_requested: false }
        };
        let mut candidates: Vec<_> = self.voters.iter().flatten().map(candidate).collect();
        candidates.sort_by_key(|candidate| candidate.handicap);
        let best = candidates.first().map_or(Duration::ZERO, |best| best.handicap);
        candidates.iter_mut().for_each(|candidate| candidate.handicap -= best);
        self.favour_nominee(&mut candidates);
        candidates
    }

    /// A member that may lie could keep a bad leader so, and is not listened to.
    fn favour_nominee(&self, candidates: &mut [Candidate]) {
        let nominations = self.voters.iter().flatten().filter_map(|voter| voter.stats.nomination);
        let Some(latest) = nominations.max().filter(|_| self.quorums.max_byzantine() == 0) else {
            return;
        };
        let is_nominee = |it: &Candidate| self.ids[it.boot.member.index()] == latest.member;
        if candidates.iter().any(|it| is_nominee(it) && it.handicap < NOMINEE_HANDICAP_MAX) {
            for candidate in candidates.iter_mut() {
                candidate.is_requested = is_nominee(candidate) && self.request == Some(latest);
                candidate.handicap = match is_nominee(candidate) {
                    true => Duration::ZERO,
                    false => candidate.handicap.max(NOT_NOMINATED),
                };
            }
            candidates.sort_by_key(|candidate| candidate.handicap);
        }
    }
}
