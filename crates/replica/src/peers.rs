//! What heartbeats tell: who is there, how far away, how far along, and what time it is.
//!
//! All of it steers timing alone. No decision and no read depends on it for safety.

use std::cmp::Reverse;
use std::time::Duration;

use hedgerow_consensus::{
    Candidate, Incarnation, Instant, LaneId, MemberId, MemberSet, Position, Seat,
};

use crate::median::Median;
use crate::ranking::{Map, Survey};
use crate::wire::{Heartbeat, Progress, Pulse, Stamp};
use crate::{LogTime, Time};

/// A peer is absent once it has echoed nothing new for this long.
const ABSENCE: Duration = Duration::from_secs(1);

/// More decisions than are ever in flight.
const BEHIND_DECISIONS: Position = 128;

/// Stands in for the round time until a quorum has been measured.
const ROUND_TIME_UNKNOWN: Duration = Duration::from_millis(20);

/// One member, as another sees it.
#[derive(Clone, Copy, Debug)]
pub struct PeerStatus {
    /// Whether messages pass both ways.
    pub reachable: bool,
    /// The recent round-trip time.
    pub round_trip: Duration,
    /// Its recent time to sync its log.
    pub sync_time: Duration,
}

#[derive(Clone, Debug, Default)]
struct Peer {
    latest: Option<(Stamp, Instant)>,
    /// The latest of our stamps that it has echoed.
    echoed: Option<Instant>,
    present_until: Instant,
    round_trip: Median,
    survey: Survey,
    /// Its wall clock less our monotonic clock, in microseconds.
    clock_offset: i64,
    progress: Progress,
}

#[derive(Debug)]
pub(crate) struct Peers {
    seat: Seat,
    incarnation: Incarnation,
    /// Indexed by member; this member's own entry is unused.
    peers: Vec<Peer>,
    recent_commands: f32,
    candidates: Vec<Candidate>,
}

/// The state of the cluster at one moment, as one member sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weather {
    /// The peers with which messages pass both ways.
    pub(crate) reachable: MemberSet,
    /// The others, less those that have not yet had the time to answer this boot.
    pub(crate) absent: MemberSet,
    pub(crate) has_quorum: bool,
    /// How long it takes until a quorum has synced something and said so.
    pub(crate) round_time: Duration,
    pub(crate) slowest_round_time: Duration,
    /// The quorum-th highest clock, which no minority can push forward.
    pub(crate) clock: LogTime,
}

impl Peers {
    pub(crate) fn new(seat: Seat, incarnation: Incarnation, now: Instant) -> Self {
        let unheard = Peer { present_until: now + ABSENCE, ..Peer::default() };
        let peers = vec![unheard; seat.size()];
        Self { seat, incarnation, peers, recent_commands: 0.0, candidates: Vec::new() }
    }

    /// Larger clusters beat more slowly, so that an idle member's work stays about the same.
    pub(crate) fn heartbeat_interval(&self) -> Duration {
        Duration::from_millis(100.max(20 * self.seat.size() as u64))
    }

    pub(crate) fn has_heard(&self, member: MemberId) -> bool {
        self.peers[member.index()].latest.is_some()
    }

    fn is_reachable(&self, member: MemberId, now: Instant) -> bool {
        let peer = &self.peers[member.index()];
        peer.echoed.is_some() && now < peer.present_until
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
        let round_trip = |peer| self.is_reachable(peer, now).then(|| self.round_trip(peer, now));
        let round_trips = self.seat.all().iter().map(round_trip).collect();
        let is_behind = self.furthest_decided(self.seat.others()) > decided + BEHIND_DECISIONS;
        Survey { round_trips, sync_time, commands: self.recent_commands as u32, is_behind }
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
        self.candidates = Map { seat: self.seat, surveys }.candidates();
        self.recent_commands *= 1.0 - self.heartbeat_interval().as_secs_f32();
    }

    pub(crate) fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    pub(crate) fn pulse_for(&self, member: MemberId, time: Time) -> Pulse {
        let latest = self.peers[member.index()].latest;
        Pulse {
            stamp: Stamp { incarnation: self.incarnation, sent: time.now },
            echo: latest.map(|(stamp, arrived)| (stamp, time.now - arrived)),
            wants_echo: !self.is_reachable(member, time.now),
            wall: time.wall,
        }
    }

    /// Returns false for a heartbeat that a later one has overtaken.
    pub(crate) fn observe(&mut self, from: MemberId, time: Time, heartbeat: &Heartbeat) -> bool {
        let Heartbeat { pulse, progress, ref survey, .. } = *heartbeat;
        let peer = &mut self.peers[from.index()];
        if peer.latest.is_some_and(|(stamp, _)| stamp > pulse.stamp) {
            return false;
        }
        peer.latest = Some((pulse.stamp, time.now));
        (peer.survey, peer.progress) = (survey.clone(), progress);
        if let Some((stamp, held)) = pulse.echo
            && stamp.incarnation == self.incarnation
            && Some(stamp.sent) > peer.echoed
        {
            let round_trip = (time.now - stamp.sent).saturating_sub(held);
            peer.echoed = Some(stamp.sent);
            peer.present_until = time.now + ABSENCE;
            peer.round_trip.add(round_trip);
            // Its clock now lies within one round trip after its reading. Taking the point
            // nearest our own keeps a slow link from passing for a slow clock.
            let earliest = pulse.wall.as_micros();
            let latest = earliest.saturating_add(round_trip.as_micros() as u64);
            let estimate = time.wall.as_micros().clamp(earliest, latest);
            peer.clock_offset = estimate.wrapping_sub(time.now.0) as i64;
        }
        true
    }

    pub(crate) fn lose(&mut self, member: MemberId) {
        self.peers[member.index()].present_until = Instant::default();
    }

    pub(crate) fn weather(&self, time: Time, own_sync_time: Duration) -> Weather {
        let (seat, now) = (self.seat, time.now);
        let others = || seat.others().iter();
        let reachable: MemberSet = others().filter(|&at| self.is_reachable(at, now)).collect();
        let absent = others().filter(|at| now >= self.peers[at.index()].present_until).collect();
        let peers = || reachable.iter().map(|at| &self.peers[at.index()]);

        let round_of = |at: MemberId| {
            self.round_trip(at, now).saturating_add(self.peers[at.index()].survey.sync_time)
        };
        let rounds = || reachable.iter().map(round_of).chain([own_sync_time]);
        let round_time = seat.quorum_high(rounds().map(Reverse));
        let clock_of =
            |peer: &Peer| LogTime::from_micros(now.0.wrapping_add_signed(peer.clock_offset));
        let clock = seat.quorum_high(peers().map(clock_of).chain([time.wall]));
        Weather {
            reachable,
            absent,
            has_quorum: clock.is_some(),
            round_time: round_time.map_or(ROUND_TIME_UNKNOWN, |round| round.0.min(ABSENCE * 10)),
            slowest_round_time: rounds().max().unwrap_or_default(),
            clock: clock.unwrap_or_default(),
        }
    }

    /// Those of `members` that know decisions beyond `position`.
    pub(crate) fn ahead_of(&self, position: Position, members: MemberSet) -> MemberSet {
        members.iter().filter(|at| self.peers[at.index()].progress.decided > position).collect()
    }

    pub(crate) fn furthest_decided(&self, members: MemberSet) -> Position {
        members.iter().map(|at| self.peers[at.index()].progress.decided).max().unwrap_or(0)
    }

    /// No peer will ever ask for what came at or before this position.
    pub(crate) fn recoverable_by_all(&self) -> Position {
        let others = self.seat.others().iter();
        others.map(|at| self.peers[at.index()].progress.recoverable).min().unwrap_or(Position::MAX)
    }

    pub(crate) fn status(&self, member: MemberId, now: Instant) -> PeerStatus {
        let (reachable, peer) = (self.is_reachable(member, now), &self.peers[member.index()]);
        let round_trip =
            if reachable { self.round_trip(member, now) } else { peer.round_trip.value() };
        PeerStatus { reachable, round_trip, sync_time: peer.survey.sync_time }
    }
}
