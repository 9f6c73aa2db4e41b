//! What heartbeats tell: who is there, how far away, how far along, and what their clocks show.
//!
//! All of it steers timing alone. No decision and no read depends on it for safety.

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{
    Candidate, Incarnation, Instant, LaneId, MemberId, MemberSet, Position, Seat,
};

use crate::audit::AuditReport;
use crate::clock::{ClockReport, ClockSample};
use crate::median::Median;
use crate::ranking::{Map, Survey};
use crate::roster::{EpochNumber, Roster};
use crate::wire::{Heartbeat, Progress, Pulse, Stamp};
use crate::{LogTime, NO_QUORUM_TIMEOUT, PeerId, REQUEST_TIMEOUT, Time};

/// A peer is absent once it has echoed nothing new for this long, or for these round trips if they
/// take longer. TCP holds a sender back for a round trip at a time, as BBR does every ten seconds.
const ABSENCE: Duration = Duration::from_secs(1);
const ABSENCE_ROUND_TRIPS: u32 = 3;

/// More decisions than are ever in flight.
const BEHIND_DECISIONS: Position = 128;

/// Stands in for the round time until a quorum has been measured.
const ROUND_TIME_UNKNOWN: Duration = Duration::from_millis(20);

/// A request may take this many round trips, however slow the links are.
const PATIENCE_ROUND_TRIPS: u32 = 16;

#[derive(Clone, Debug, Default)]
struct Peer {
    latest: Option<(Stamp, Instant)>,
    /// The latest of our stamps that it has echoed.
    echoed: Option<Instant>,
    present_until: Instant,
    round_trip: Median,
    survey: Survey,
    clock: Option<ClockSample>,
    epoch: EpochNumber,
    progress: Progress,
    audit: AuditReport,
    lineup_epoch: EpochNumber,
}

#[derive(Debug)]
pub(crate) struct Peers {
    seat: Seat,
    incarnation: Incarnation,
    /// The voters in their seats, then the newcomers, and then any others.
    ids: Vec<PeerId>,
    /// In the same order; this member's own entry is unused.
    peers: Vec<Peer>,
    newcomers: MemberSet,
    /// This member's epoch, and the last position before it.
    epoch: (EpochNumber, Position),
    recent_commands: f32,
    candidates: Vec<Candidate>,
}

/// The state of the cluster at one moment, as one member sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weather {
    /// The peers with which messages pass both ways.
    pub(crate) reachable: MemberSet,
    /// The other voters, less those that have not yet had the time to answer this boot.
    pub(crate) absent: MemberSet,
    pub(crate) has_quorum: bool,
    /// How long a request may wait.
    pub(crate) patience: Duration,
    /// How long it takes until a quorum has synced something and said so.
    pub(crate) round_time: Duration,
    /// The usual round trip to the nearest quorum, which no slow disk or single pause lengthens.
    pub(crate) round_trip: Duration,
    pub(crate) slowest_round_time: Duration,
    /// The steady clock.
    pub(crate) clock: LogTime,
}

impl Peers {
    pub(crate) fn new(seat: Seat, incarnation: Incarnation) -> Self {
        let (ids, peers, newcomers, epoch, recent_commands, candidates) = Default::default();
        Self { seat, incarnation, ids, peers, newcomers, epoch, recent_commands, candidates }
    }

    /// Numbers the peers as in `ids`, and keeps what is known of each.
    pub(crate) fn reseat(&mut self, seat: Seat, roster: &Roster, ids: Vec<PeerId>, now: Instant) {
        let unheard = || Peer { present_until: now + ABSENCE, ..Peer::default() };
        let known = |&id: &PeerId| self.find(id).map(|at| self.peers[at.index()].clone());
        self.peers = ids.iter().map(|id| known(id).unwrap_or_else(unheard)).collect();
        if self.epoch.0 != roster.epoch {
            self.candidates.clear();
        }
        (self.seat, self.ids, self.epoch) = (seat, ids, (roster.epoch, roster.since));
        let newcomers = self.others().iter().filter(|&peer| roster.is_newcomer(self.id(peer)));
        self.newcomers = newcomers.collect();
    }

    pub(crate) fn find(&self, id: PeerId) -> Option<MemberId> {
        self.ids.iter().position(|&known| known == id).map(|at| MemberId(at as u8))
    }

    pub(crate) fn id(&self, peer: MemberId) -> PeerId {
        self.ids[peer.index()]
    }

    /// With a vote or without.
    pub(crate) fn others(&self) -> MemberSet {
        (0..self.ids.len() as u8).map(MemberId).collect::<MemberSet>().without(self.seat.me())
    }

    pub(crate) fn newcomers_among(&self, peers: MemberSet) -> MemberSet {
        peers.without(peers.without(self.newcomers))
    }

    /// Larger clusters beat more slowly, so that an idle member's work stays about the same.
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        Duration::from_millis(100.max(20 * self.seat.size() as u64))
    }

    pub(crate) fn has_heard(&self, member: MemberId) -> bool {
        self.peers[member.index()].latest.is_some()
    }

    pub(crate) fn is_reachable(&self, member: MemberId, now: Instant) -> bool {
        let peer = &self.peers[member.index()];
        peer.echoed.is_some() && now < peer.present_until
    }

    pub(crate) fn is_well(&self, member: MemberId, now: Instant) -> bool {
        self.is_reachable(member, now) && self.survey_of(member).is_well()
    }

    pub(crate) fn has_reached(&self, member: MemberId, epoch: EpochNumber, now: Instant) -> bool {
        self.is_reachable(member, now) && self.peers[member.index()].epoch >= epoch
    }

    /// An echo that is overdue counts for as long as it has been.
    fn round_trip(&self, member: MemberId, now: Instant) -> Duration {
        let peer = &self.peers[member.index()];
        let age = peer.echoed.map_or(Duration::ZERO, |sent| now - sent);
        peer.round_trip
            .or_latest_if_less()
            .max(age.saturating_sub(self.heartbeat_interval() * 9 / 4))
    }

    pub(crate) fn count_command(&mut self) {
        self.recent_commands += 1.0;
    }

    pub(crate) fn survey(&self, now: Instant, sync_time: Duration, decided: Position) -> Survey {
        let reachable = self.others().iter().filter(|&peer| self.is_reachable(peer, now));
        Survey {
            round_trips: reachable
                .map(|peer| (self.id(peer), self.round_trip(peer, now)))
                .collect(),
            sync_time,
            commands: self.recent_commands as u32,
            is_unfit: self.furthest_decided(self.seat.others()) > decided + BEHIND_DECISIONS,
            ..Survey::default()
        }
    }

    /// Once for each heartbeat.
    pub(crate) fn rank(&mut self, now: Instant, own: Survey) {
        let survey = |member: MemberId| {
            if member == self.seat.me() {
                return Some((LaneId { member, incarnation: self.incarnation }, &own));
            }
            let Peer { latest, survey, .. } = &self.peers[member.index()];
            let (Stamp { incarnation, .. }, _) =
                latest.filter(|_| self.is_reachable(member, now))?;
            Some((LaneId { member, incarnation }, survey))
        };
        let surveys = self.seat.all().iter().map(survey).collect();
        self.candidates = Map { seat: self.seat, ids: self.ids.clone(), surveys }.candidates();
        self.recent_commands *= 1.0 - self.heartbeat_interval().as_secs_f32();
    }

    pub(crate) fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    pub(crate) fn pulse_for(&self, member: MemberId, time: Time, clock: ClockReport) -> Pulse {
        let latest = self.peers[member.index()].latest;
        Pulse {
            stamp: Stamp { incarnation: self.incarnation, sent: time.now },
            echo: latest.map(|(stamp, arrived)| (stamp, time.now - arrived)),
            wants_echo: !self.is_reachable(member, time.now),
            clock,
        }
    }

    /// Returns false for a heartbeat that a later one has overtaken.
    pub(crate) fn observe(
        &mut self,
        from: MemberId,
        time: Time,
        epoch: EpochNumber,
        heartbeat: &Heartbeat,
    ) -> bool {
        let Heartbeat { pulse, progress, ref survey, ref audit, ref testimony, .. } = *heartbeat;
        let peer = &mut self.peers[from.index()];
        if peer.latest.is_some_and(|(stamp, _)| stamp > pulse.stamp) {
            return false;
        }
        peer.latest = Some((pulse.stamp, time.now));
        (peer.survey, peer.epoch, peer.progress, peer.audit) =
            (survey.clone(), epoch, progress, audit.clone());
        peer.lineup_epoch = testimony.as_ref().map_or(0, |it| it.lineup_epoch);
        if let Some((stamp, held)) = pulse.echo
            && stamp.incarnation == self.incarnation
            && Some(stamp.sent) > peer.echoed
        {
            let round_trip = (time.now - stamp.sent).saturating_sub(held);
            peer.echoed = Some(stamp.sent);
            peer.round_trip.add(round_trip);
            let silence = ABSENCE_ROUND_TRIPS * peer.round_trip.or_latest_if_less();
            peer.present_until = time.now + ABSENCE.max(silence);
            let arrived = time.uptime.now;
            peer.clock = Some(ClockSample { report: pulse.clock, arrived, round_trip });
        }
        true
    }

    pub(crate) fn lose(&mut self, id: PeerId) {
        if let Some(peer) = self.find(id) {
            self.peers[peer.index()].present_until = Instant::default();
        }
    }

    pub(crate) fn clock_sample(&self, member: MemberId) -> Option<ClockSample> {
        self.peers[member.index()].clock
    }

    /// Those of the other voters that are reachable.
    pub(crate) fn clock_samples(&self, now: Instant) -> Vec<ClockSample> {
        let voters = self.seat.others().iter().filter(|&voter| self.is_reachable(voter, now));
        voters.filter_map(|voter| self.clock_sample(voter)).collect()
    }

    pub(crate) fn weather(&self, now: Instant, own_sync_time: Duration, clock: LogTime) -> Weather {
        let seat = self.seat;
        let reachable: MemberSet =
            self.others().iter().filter(|&at| self.is_reachable(at, now)).collect();
        let is_absent = |at: &MemberId| now >= self.peers[at.index()].present_until;
        let voters = || reachable.iter().filter(|&at| seat.knows(at));

        let round_of =
            |at: MemberId| self.round_trip(at, now).saturating_add(self.survey_of(at).sync_time);
        let rounds = || voters().map(round_of).chain(seat.is_voter().then_some(own_sync_time));
        let round_time = seat.quorum_high(rounds().map(Reverse));
        let round_trips = voters().map(|at| self.peers[at.index()].round_trip.value());
        let round_trips = round_trips.chain(seat.is_voter().then_some(Duration::ZERO));
        let round_trip = seat.quorum_high(round_trips.map(Reverse)).map(|Reverse(it)| it);
        let patience = round_trip
            .map_or(NO_QUORUM_TIMEOUT, |it| REQUEST_TIMEOUT.max(PATIENCE_ROUND_TRIPS * it));
        Weather {
            reachable,
            absent: seat.others().iter().filter(is_absent).collect(),
            has_quorum: round_time.is_some(),
            patience,
            round_trip: round_trip.unwrap_or_default(),
            round_time: round_time.map_or(ROUND_TIME_UNKNOWN, |round| round.0.min(ABSENCE * 10)),
            slowest_round_time: rounds().max().unwrap_or_default(),
            clock,
        }
    }

    /// What an earlier epoch decided beyond its end counts for nothing.
    fn decided(&self, member: MemberId) -> Position {
        let (Peer { epoch, progress, .. }, (own_epoch, since)) =
            (&self.peers[member.index()], self.epoch);
        if *epoch < own_epoch { progress.decided.min(since) } else { progress.decided }
    }

    /// Those of `members` that know decisions beyond `position`.
    pub(crate) fn ahead_of(&self, position: Position, members: MemberSet) -> MemberSet {
        members.iter().filter(|&at| self.decided(at) > position).collect()
    }

    /// The voters that say that they should not be counted on.
    pub(crate) fn unfit(&self) -> impl Iterator<Item = MemberId> {
        self.seat.others().iter().filter(|&peer| self.survey_of(peer).is_unfit)
    }

    pub(crate) fn furthest_decided(&self, members: MemberSet) -> Position {
        let is_heard = |at: &MemberId| self.seat.liars() == 0 || self.seat.knows(*at);
        let positions = members.iter().filter(is_heard).map(|at| self.decided(at));
        self.seat.credible_high(positions).unwrap_or(0)
    }

    /// No peer will ever ask for what came at or before this position.
    pub(crate) fn recoverable_by_all(&self) -> Position {
        self.others()
            .iter()
            .map(|at| self.progress_of(at).recoverable)
            .min()
            .unwrap_or(Position::MAX)
    }

    pub(crate) fn survey_of(&self, member: MemberId) -> &Survey {
        &self.peers[member.index()].survey
    }

    pub(crate) fn progress_of(&self, member: MemberId) -> Progress {
        self.peers[member.index()].progress
    }

    pub(crate) fn audit_report(&self, member: MemberId) -> &AuditReport {
        &self.peers[member.index()].audit
    }

    pub(crate) fn lineup_epoch(&self, member: MemberId) -> EpochNumber {
        self.peers[member.index()].lineup_epoch
    }

    /// Unlike that of a peer that is reachable, that of one that is gone does not grow.
    pub(crate) fn last_round_trip(&self, member: MemberId, now: Instant) -> Duration {
        match self.is_reachable(member, now) {
            true => self.round_trip(member, now),
            false => self.peers[member.index()].round_trip.value(),
        }
    }
}
