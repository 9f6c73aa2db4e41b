//! What a replica shows of itself and its cluster.

use std::time::Duration;

use hedgerow_consensus::{Engine, EngineKind, MemberId, Position, Report};

use super::Replica;
use crate::{Contact, Exhibit, PeerId, StateMachine, Version};

/// One member's view of itself and its cluster.
#[derive(Clone, Debug)]
pub struct Status {
    /// Rises with each change of the members or the engine.
    pub epoch: u32,
    /// This epoch's.
    pub version: Version,
    /// The place in `members` of the one that is preferred as proposer.
    pub leader: Option<MemberId>,
    /// This epoch's.
    pub engine_kind: EngineKind,
    /// The engine's own figures, for this epoch.
    pub engine: Report,
    /// The last position applied here.
    pub applied: Position,
    /// The position of the last checkpoint.
    pub checkpointed: Position,
    /// The size of that checkpoint's tables.
    pub stored_bytes: u64,
    /// Whether the next is being saved.
    pub is_checkpointing: bool,
    /// The last position at which a quorum's state was found to equal this member's.
    pub audited: Option<Position>,
    /// Whether a peer's was found to differ, and no quorum shows whose is right.
    pub is_disputed: bool,
    /// Whether the cluster has started.
    pub founded: bool,
    /// Whether all the founders have met, and wait for [permission](crate::Input::Found).
    pub awaits_founding: bool,
    /// Whether this member reaches a quorum.
    pub has_quorum: bool,
    /// Whether it also votes, has caught up and is fit to go on.
    pub ready: bool,
    /// How many voters make a quorum.
    pub needed: usize,
    /// How many may lie.
    pub liars: usize,
    /// How many messages this boot has dropped as forged, malformed or of another epoch.
    pub dropped: u64,
    /// Proof that members have lied.
    pub exhibits: Vec<Exhibit>,
    /// The voters, and then the newcomers.
    pub members: Vec<PeerStatus>,
}

/// One member, as another sees it.
#[derive(Clone, Debug)]
pub struct PeerStatus {
    /// Who it is.
    pub contact: Contact,
    /// Whether it has a vote.
    pub is_voter: bool,
    /// Whether messages pass both ways.
    pub reachable: bool,
    /// The recent round-trip time.
    pub round_trip: Duration,
    /// Its own round trips, to the peers that it reaches.
    pub round_trips: Vec<(PeerId, Duration)>,
    /// Its recent time to sync its log.
    pub sync_time: Duration,
    /// Whether its disk is full.
    pub is_disk_full: bool,
    /// The last position that it has applied.
    pub applied: Position,
    /// Whether it takes more than a second to apply what its peers have decided.
    pub is_lagging: bool,
    /// The microseconds by which its wall clock is ahead of the cluster's date.
    pub clock_skew_micros: i64,
    /// Whether its lane has held a forgery in this epoch.
    pub is_discredited: bool,
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// As [`Status::ready`].
    pub fn is_ready(&self) -> bool {
        let is_fit = !self.is_retiring && !self.full_disk.is_full();
        self.weather().has_quorum && self.has_booted && self.readiness.is_caught_up() && is_fit
    }

    /// This member's view, as of the last call.
    pub fn status(&self) -> Status {
        let (roster, now, own) = (self.known_roster(), self.time.now, self.survey());
        let member = |contact: &Contact| {
            let peer = self.peers.find(contact.id).filter(|_| contact.id != self.config.me);
            let survey = peer.map_or(&own, |peer| self.peers.survey_of(peer));
            PeerStatus {
                contact: contact.clone(),
                is_voter: self.charter.is_founded() && !roster.is_newcomer(contact.id),
                reachable: peer.is_none_or(|peer| self.peers.is_reachable(peer, now)),
                round_trip: peer
                    .map_or(Duration::ZERO, |peer| self.peers.last_round_trip(peer, now)),
                round_trips: survey.round_trips.clone(),
                sync_time: survey.sync_time,
                is_disk_full: survey.is_disk_full,
                applied: peer.map_or(self.progress(), |peer| self.peers.progress_of(peer)).applied,
                is_lagging: survey.is_lagging,
                clock_skew_micros: self.clock_skew(peer),
                is_discredited: self
                    .applier
                    .agenda()
                    .discredited
                    .contains(roster.seat_of(contact.id).me()),
            }
        };
        Status {
            epoch: self.epoch.number,
            version: roster.version,
            leader: self.epoch.engine.leader(),
            engine_kind: roster.engine,
            engine: self.epoch.engine.report(),
            applied: self.applier.position(),
            checkpointed: self.checkpoints.position(),
            stored_bytes: self.checkpoints.latest().bytes(),
            is_checkpointing: !self.checkpoints.is_idle(),
            audited: self.auditor.confirmed(),
            is_disputed: self.auditor.is_disputed(),
            founded: self.charter.is_founded(),
            awaits_founding: self.charter.awaits_founding(),
            has_quorum: self.reaches_quorum(),
            ready: self.is_ready(),
            needed: roster.seat(0).quorum(),
            liars: roster.liars(),
            dropped: self.conduct.dropped,
            exhibits: self.conduct.exhibits().into(),
            members: roster.members().map(member).collect(),
        }
    }
}
