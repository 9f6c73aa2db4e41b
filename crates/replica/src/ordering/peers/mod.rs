//! What heartbeats tell: who is there, how far away, how far along, and what their clocks show.
//!
//! All of it steers timing alone. No decision and no read depends on it for safety.

mod health;
mod median;
mod ranking;
mod readiness;

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{
    Candidate, Incarnation, Instant, LaneId, LogPosition, MemberIndex, MemberSet, QuorumConfig,
};
use hedgerow_machine::{LogTime, Version};

pub(crate) use self::health::{ClusterHealth, QuorumWatch};
pub(crate) use self::median::Median;
use self::ranking::{Measured, Topology};
pub(crate) use self::readiness::Readiness;
use super::clock::ClockSample;
use crate::config::{NO_QUORUM_TIMEOUT, REQUEST_TIMEOUT};
use crate::interface::Time;
use crate::protocol::{
    CheckReport, ClockReport, Echo, EpochNumber, Heartbeat, MemberId, Membership, Nomination,
    PeerStats, Progress, Pulse, Stamp,
};

/// A peer is absent once it has echoed nothing new for this long, or for these round trips if they
/// take longer. TCP holds a sender back for a round trip at a time, as BBR does every ten seconds.
const ABSENCE: Duration = Duration::from_secs(1);
const ABSENCE_ROUND_TRIPS: u32 = 3;

/// A member is slow if its round takes more than this many times a quorum's.
const SLOW_FACTOR: u32 = 3;

/// More decisions than are ever in flight.
const BEHIND_DECISIONS: LogPosition = 128;

/// Stands in for the round time until a quorum has been measured.
const ROUND_TIME_UNKNOWN: Duration = Duration::from_millis(20);

/// A request may take this many round trips, however slow the links are.
const PATIENCE_ROUND_TRIPS: u32 = 16;

/// Long enough to stop or remove the leader before, which is why operators name another.
const NOMINATION_LIFETIME: Duration = Duration::from_secs(300);

/// For this long the lead is handed to the nominee at once, even if that has lost it before.
const NOMINATION_URGENCY: Duration = Duration::from_secs(3);

/// The stamp of a peer's heartbeat, and when that arrived.
#[derive(Clone, Copy, Debug)]
struct Heard {
    stamp: Stamp,
    arrived: Instant,
}

/// What one peer's latest heartbeat said, and what this member has measured of the link.
#[derive(Clone, Debug, Default)]
struct Peer {
    latest: Option<Heard>,
    /// The latest of our stamps that it has echoed.
    echoed: Option<Instant>,
    present_until: Instant,
    round_trip: Median,
    stats: PeerStats,
    clock: Option<ClockSample>,
    epoch: EpochNumber,
    progress: Progress,
    check: CheckReport,
    /// The latest epoch whose validator set it knows.
    known_epoch: EpochNumber,
    supported: Option<Version>,
}

/// Every member that this one talks to, by index.
#[derive(Debug)]
pub(crate) struct Peers {
    quorums: QuorumConfig,
    incarnation: Incarnation,
    /// The voters in the order of their indexes, then the learners, and then any others.
    ids: Vec<MemberId>,
    /// The peers in the same order. This member's own entry is unused.
    peers: Vec<Peer>,
    learners: MemberSet,
    /// This member's epoch.
    epoch: EpochNumber,
    /// The last position before that epoch.
    epoch_since: LogPosition,
    recent_commands: f32,
    /// The latest that was made here, and when.
    nomination: Option<(Nomination, Instant)>,
    candidates: Vec<Candidate>,
}

impl Peers {
    pub(crate) fn new(quorums: QuorumConfig, incarnation: Incarnation) -> Self {
        Self {
            quorums,
            incarnation,
            ids: Vec::new(),
            peers: Vec::new(),
            learners: MemberSet::default(),
            epoch: 0,
            epoch_since: 0,
            recent_commands: 0.0,
            nomination: None,
            candidates: Vec::new(),
        }
    }

    /// Numbers the peers as in `ids`, and keeps what is known of each.
    pub(crate) fn renumber(
        &mut self,
        quorums: QuorumConfig,
        membership: &Membership,
        ids: Vec<MemberId>,
        now: Instant,
    ) {
        let unheard = || Peer { present_until: now + ABSENCE, ..Peer::default() };
        let known = |&id: &MemberId| self.find(id).map(|at| self.peers[at.index()].clone());
        self.peers = ids.iter().map(|id| known(id).unwrap_or_else(unheard)).collect();
        if self.epoch != membership.epoch {
            self.candidates.clear();
        }
        self.quorums = quorums;
        self.ids = ids;
        self.epoch = membership.epoch;
        self.epoch_since = membership.since;
        let learners = self.others().iter().filter(|&peer| membership.is_learner(self.id(peer)));
        self.learners = learners.collect();
    }

    /// Each member's id, by index.
    pub(crate) fn ids(&self) -> &[MemberId] {
        &self.ids
    }

    pub(crate) fn find(&self, id: MemberId) -> Option<MemberIndex> {
        self.ids.iter().position(|&known| known == id).map(|at| MemberIndex(at as u8))
    }

    pub(crate) fn id(&self, peer: MemberIndex) -> MemberId {
        self.ids[peer.index()]
    }

    /// Every peer, with a vote or without.
    pub(crate) fn others(&self) -> MemberSet {
        (0..self.ids.len() as u8).map(MemberIndex).collect::<MemberSet>().without(self.quorums.me())
    }

    pub(crate) fn learners_among(&self, peers: MemberSet) -> MemberSet {
        peers.without(peers.without(self.learners))
    }

    /// Larger clusters beat more slowly, so that an idle member's work stays about the same.
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        Duration::from_millis(100.max(20 * self.quorums.size() as u64))
    }

    pub(crate) fn has_heard(&self, member: MemberIndex) -> bool {
        self.peers[member.index()].latest.is_some()
    }

    pub(crate) fn is_reachable(&self, member: MemberIndex, now: Instant) -> bool {
        let peer = &self.peers[member.index()];
        peer.echoed.is_some() && now < peer.present_until
    }

    pub(crate) fn is_well(&self, member: MemberIndex, now: Instant) -> bool {
        self.is_reachable(member, now) && self.stats_of(member).is_well()
    }

    pub(crate) fn has_reached(
        &self,
        member: MemberIndex,
        epoch: EpochNumber,
        now: Instant,
    ) -> bool {
        self.is_reachable(member, now) && self.peers[member.index()].epoch >= epoch
    }

    /// An echo that is overdue counts for as long as it has been.
    fn round_trip(&self, member: MemberIndex, now: Instant) -> Duration {
        let peer = &self.peers[member.index()];
        let age = peer.echoed.map_or(Duration::ZERO, |sent| now - sent);
        peer.round_trip
            .or_latest_if_less()
            .max(age.saturating_sub(self.heartbeat_interval() * 9 / 4))
    }

    pub(crate) fn count_command(&mut self) {
        self.recent_commands += 1.0;
    }

    pub(crate) fn nominate(&mut self, member: MemberId, made_at: LogTime, now: Instant) {
        self.nomination = Some((Nomination { made_at, member }, now));
    }

    fn nomination_within(&self, age: Duration, now: Instant) -> Option<Nomination> {
        self.nomination.filter(|&(_, made)| now < made + age).map(|(it, _)| it)
    }

    pub(crate) fn stats(
        &self,
        now: Instant,
        sync_time: Duration,
        decided: LogPosition,
    ) -> PeerStats {
        let reachable = self.others().iter().filter(|&peer| self.is_reachable(peer, now));
        PeerStats {
            round_trips: reachable
                .map(|peer| (self.id(peer), self.round_trip(peer, now)))
                .collect(),
            sync_time,
            commands: self.recent_commands as u32,
            is_unfit: self.furthest_decided(self.quorums.others()) > decided + BEHIND_DECISIONS,
            nomination: self.nomination_within(NOMINATION_LIFETIME, now),
            ..PeerStats::default()
        }
    }

    /// Ranks the voters as leaders. It must be called once in each heartbeat interval.
    pub(crate) fn rank(&mut self, now: Instant, own: &PeerStats) {
        let measured = |member: MemberIndex| {
            if member == self.quorums.me() {
                let boot = LaneId { member, incarnation: self.incarnation };
                return Some(Measured { boot, stats: own });
            }
            let Peer { latest, stats, .. } = &self.peers[member.index()];
            let incarnation = latest.filter(|_| self.is_reachable(member, now))?.stamp.incarnation;
            Some(Measured { boot: LaneId { member, incarnation }, stats })
        };
        let voters = self.quorums.all().iter().map(measured).collect();
        let request = self.nomination_within(NOMINATION_URGENCY, now);
        self.candidates =
            Topology { quorums: self.quorums, ids: &self.ids, voters, request }.candidates();
        self.recent_commands *= 1.0 - self.heartbeat_interval().as_secs_f32();
    }

    pub(crate) fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    pub(crate) fn pulse_for(&self, member: MemberIndex, time: Time, clock: ClockReport) -> Pulse {
        let latest = self.peers[member.index()].latest;
        Pulse {
            stamp: Stamp { incarnation: self.incarnation, sent: time.now },
            echo: latest
                .map(|Heard { stamp, arrived }| Echo { stamp, held_for: time.now - arrived }),
            wants_echo: !self.is_reachable(member, time.now),
            clock,
        }
    }

    /// Returns false for a heartbeat that a later one has overtaken.
    pub(crate) fn observe(
        &mut self,
        from: MemberIndex,
        time: Time,
        epoch: EpochNumber,
        heartbeat: &Heartbeat,
    ) -> bool {
        let pulse = heartbeat.pulse;
        let peer = &mut self.peers[from.index()];
        if peer.latest.is_some_and(|latest| latest.stamp > pulse.stamp) {
            return false;
        }
        peer.latest = Some(Heard { stamp: pulse.stamp, arrived: time.now });
        peer.epoch = epoch;
        peer.stats.clone_from(&heartbeat.stats);
        // Until the next ranking, this member would hand back a lead that a later nomination has given it.
        if heartbeat.stats.nomination > self.nomination.map(|(it, _)| it) {
            self.candidates.iter_mut().for_each(|candidate| candidate.is_requested = false);
        }
        peer.progress = heartbeat.progress;
        peer.check.clone_from(&heartbeat.check);
        peer.known_epoch = heartbeat.membership_proofs.known_epoch;
        peer.supported = Some(heartbeat.supported);
        if let Some(Echo { stamp, held_for }) = pulse.echo
            && stamp.incarnation == self.incarnation
            && Some(stamp.sent) > peer.echoed
        {
            let round_trip = (time.now - stamp.sent).saturating_sub(held_for);
            peer.echoed = Some(stamp.sent);
            peer.round_trip.add(round_trip);
            let silence = ABSENCE_ROUND_TRIPS * peer.round_trip.or_latest_if_less();
            peer.present_until = time.now + ABSENCE.max(silence);
            let arrived = time.uptime.now;
            peer.clock = Some(ClockSample { report: pulse.clock, arrived, round_trip });
        }
        true
    }

    pub(crate) fn lose(&mut self, id: MemberId) {
        if let Some(peer) = self.find(id) {
            self.peers[peer.index()].present_until = Instant::default();
        }
    }

    pub(crate) fn clock_sample(&self, member: MemberIndex) -> Option<ClockSample> {
        self.peers[member.index()].clock
    }

    /// The clock samples of the other voters that are reachable.
    pub(crate) fn clock_samples(&self, now: Instant) -> Vec<ClockSample> {
        let voters = self.quorums.others().iter().filter(|&voter| self.is_reachable(voter, now));
        voters.filter_map(|voter| self.clock_sample(voter)).collect()
    }

    pub(crate) fn health(
        &self,
        now: Instant,
        own_sync_time: Duration,
        clock: LogTime,
    ) -> ClusterHealth {
        let quorums = self.quorums;
        let reachable: MemberSet =
            self.others().iter().filter(|&at| self.is_reachable(at, now)).collect();
        let is_absent = |at: &MemberIndex| now >= self.peers[at.index()].present_until;
        let voters = || reachable.iter().filter(|&at| quorums.knows(at));

        let round_of = |at: MemberIndex| match at == quorums.me() {
            true => own_sync_time,
            false => self.round_trip(at, now).saturating_add(self.stats_of(at).sync_time),
        };
        let present = || voters().chain(quorums.is_voter().then_some(quorums.me()));
        let round_time = quorums.quorum_high(present().map(|at| Reverse(round_of(at))));
        let is_slow =
            |&at: &MemberIndex| round_time.is_some_and(|it| round_of(at) / SLOW_FACTOR > it.0);
        let round_trips = voters().map(|at| self.peers[at.index()].round_trip.value());
        let round_trips = round_trips.chain(quorums.is_voter().then_some(Duration::ZERO));
        let round_trip = quorums.quorum_high(round_trips.map(Reverse)).map(|Reverse(it)| it);
        let patience = round_trip
            .map_or(NO_QUORUM_TIMEOUT, |it| REQUEST_TIMEOUT.max(PATIENCE_ROUND_TRIPS * it));
        ClusterHealth {
            reachable,
            absent: quorums.others().iter().filter(is_absent).collect(),
            has_quorum: round_time.is_some(),
            patience,
            round_trip: round_trip.unwrap_or_default(),
            round_time: round_time.map_or(ROUND_TIME_UNKNOWN, |round| round.0.min(ABSENCE * 10)),
            slow: present().filter(is_slow).collect(),
            clock,
        }
    }

    /// What an earlier epoch decided beyond its end counts for nothing.
    fn decided(&self, member: MemberIndex) -> LogPosition {
        let Peer { epoch, progress, .. } = &self.peers[member.index()];
        if *epoch < self.epoch { progress.decided.min(self.epoch_since) } else { progress.decided }
    }

    /// Those of `members` that know decisions beyond `position`.
    pub(crate) fn ahead_of(&self, position: LogPosition, members: MemberSet) -> MemberSet {
        members.iter().filter(|&at| self.decided(at) > position).collect()
    }

    /// The voters that say that they should not be counted on.
    pub(crate) fn unfit(&self) -> impl Iterator<Item = MemberIndex> {
        self.quorums.others().iter().filter(|&peer| self.stats_of(peer).is_unfit)
    }

    pub(crate) fn furthest_decided(&self, members: MemberSet) -> LogPosition {
        let counted = members.iter().filter(|&member| self.quorums.counts_word_of(member));
        let positions = counted.map(|member| self.decided(member));
        self.quorums.credible_high(positions).unwrap_or(0)
    }

    /// No peer will ever ask for what came at or before this position.
    pub(crate) fn recoverable_by_all(&self) -> LogPosition {
        self.others()
            .iter()
            .map(|at| self.progress_of(at).recoverable)
            .min()
            .unwrap_or(LogPosition::MAX)
    }

    pub(crate) fn stats_of(&self, member: MemberIndex) -> &PeerStats {
        &self.peers[member.index()].stats
    }

    pub(crate) fn progress_of(&self, member: MemberIndex) -> Progress {
        self.peers[member.index()].progress
    }

    pub(crate) fn check_report(&self, member: MemberIndex) -> &CheckReport {
        &self.peers[member.index()].check
    }

    /// The latest epoch whose validator set the peer knows.
    pub(crate) fn known_epoch(&self, member: MemberIndex) -> EpochNumber {
        self.peers[member.index()].known_epoch
    }

    /// The highest cluster version that the peer supported when it was last heard.
    pub(crate) fn supported(&self, member: MemberIndex) -> Option<Version> {
        self.peers[member.index()].supported
    }

    /// The round trip to show. It does not go on growing for a peer that is gone.
    pub(crate) fn last_round_trip(&self, member: MemberIndex, now: Instant) -> Duration {
        match self.is_reachable(member, now) {
            true => self.round_trip(member, now),
            false => self.peers[member.index()].round_trip.value(),
        }
    }
}
