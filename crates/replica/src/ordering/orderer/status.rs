//! What a replica shows of itself and its cluster.

use std::time::Duration;

use hedgerow_consensus::{EngineKind, LogPosition, MemberIndex, Report};
use hedgerow_machine::{DataSize, Version};
use hedgerow_store::Checkpoint;

use super::Orderer;
use crate::ordering::peers::ClusterHealth;
use crate::ordering::timekeeper::ClockState;
use crate::protocol::{Contact, EpochChangeProof, Equivocation, MemberId, StoreHealth, SyncMark};
use crate::work::Halt;

/// One member's view of itself and its cluster.
#[derive(Clone, Debug)]
pub struct Status {
    /// Rises with each change of the members or the engine.
    pub epoch: u32,
    /// This epoch's cluster version.
    pub version: Version,
    /// Whether the administrator keeps that from rising.
    pub is_version_held: bool,
    /// The place in `members` of the one that is preferred as proposer.
    pub leader: Option<MemberIndex>,
    /// How many new leaders this boot has seen, with its first.
    pub leader_changes: u64,
    /// This epoch's engine.
    pub engine_kind: EngineKind,
    /// The engine's own figures, for this epoch.
    pub engine: Report,
    /// The last position applied here.
    pub applied: LogPosition,
    /// The position of the last checkpoint.
    pub checkpointed: LogPosition,
    /// How far it has read the log. A paused member may read on, and apply nothing.
    pub delivered: LogPosition,
    /// A peer that has not come this far needs a snapshot from it.
    pub history_floor: LogPosition,
    /// The size of that checkpoint's tables.
    pub stored_bytes: u64,
    /// How much the state machine holds, and may hold, if it tells.
    pub data_size: Option<DataSize>,
    /// The size of the store's file.
    pub file_bytes: u64,
    /// How often this boot has read the whole store for damage.
    pub scrubs: u64,
    /// How often it has replaced damaged blocks, or a state that was wrong.
    pub repairs: u64,
    /// Whether the voters that have disk space make no quorum, as the log has it.
    pub is_out_of_space: bool,
    /// Whether the next checkpoint is being saved.
    pub is_checkpointing: bool,
    /// The last position at which a quorum's state was found to equal this member's.
    pub checked: Option<LogPosition>,
    /// Whether a peer's was found to differ, and no quorum shows whose is right.
    pub is_disputed: bool,
    /// Where this member has stopped applying, if it has.
    pub halt: Option<Halt>,
    /// Whether the command there may have been applied before, by this member or by one that has left.
    pub may_have_applied: bool,
    /// Whether the cluster has started.
    pub founded: bool,
    /// Whether all the founders have met, and wait for [permission](crate::Event::Found).
    pub awaits_founding: bool,
    /// Whether this member has lost its data, and waits for a quorum of the others to take it back.
    pub is_rejoining: bool,
    /// Whether this member reaches a quorum.
    pub has_quorum: bool,
    /// Whether it also votes, has caught up and is fit to go on.
    pub ready: bool,
    /// How many voters make a quorum.
    pub needed: usize,
    /// How many may lie.
    pub max_byzantine: usize,
    /// How many messages this boot has dropped as forged, malformed or of another epoch.
    pub dropped: u64,
    /// Proof that members have lied.
    pub equivocations: Vec<Equivocation>,
    /// The voters, and then the learners.
    pub members: Vec<PeerStatus>,
}

/// One member, as another sees it.
#[derive(Clone, Debug)]
pub struct PeerStatus {
    /// Who it is.
    pub contact: Contact,
    /// The highest cluster version that its release supports, if it has been heard.
    pub supported: Option<Version>,
    /// Whether it has a vote.
    pub is_voter: bool,
    /// Whether it gets none until the administrator says so.
    pub is_held: bool,
    /// Whether messages pass both ways.
    pub reachable: bool,
    /// The recent round-trip time.
    pub round_trip: Duration,
    /// Its own round trips, to the peers that it reaches.
    pub round_trips: Vec<(MemberId, Duration)>,
    /// Its recent time to sync its log.
    pub sync_time: Duration,
    /// Whether its disk is full.
    pub is_disk_full: bool,
    /// Whether its disk has been full, so that it writes into the space that it had set aside.
    pub is_on_reserve: bool,
    /// Whether its state can be relied on.
    pub store: StoreHealth,
    /// The last position that it has applied.
    pub applied: LogPosition,
    /// Whether it takes more than a second to apply what its peers have decided.
    pub is_lagging: bool,
    /// The microseconds by which its wall clock is ahead of the cluster's date.
    pub clock_skew_micros: i64,
    /// Whether its lane has held a forgery in this epoch.
    pub is_discredited: bool,
}

impl Orderer {
    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready_in(&self.health())
    }

    pub(super) fn is_ready_in(&self, health: &ClusterHealth) -> bool {
        let services = &self.services;
        let is_fit =
            !services.is_shutting_down && !services.full_disk.is_full() && self.is_applying();
        health.has_quorum && self.quorum.has_booted && services.readiness.is_caught_up() && is_fit
    }

    pub(crate) fn halt(&self) -> Option<&Halt> {
        self.skips.halt()
    }

    pub(crate) fn latest_checkpoint(&self) -> &Checkpoint {
        self.checkpoints.latest()
    }

    pub(crate) fn clock_state(&self) -> ClockState {
        self.timekeeper.state(&self.services)
    }

    pub(crate) fn sync_mark(&self) -> SyncMark {
        self.identity.sync_mark(&self.services)
    }

    pub(crate) fn logged_mark_of(&self, peer: MemberId) -> Option<SyncMark> {
        let journal = &self.services.journal;
        self.services.marks.logged(peer).filter(|_| journal.is_synced(journal.last_write()))
    }

    pub(crate) fn proofs_after(&self, epoch: u32) -> Vec<EpochChangeProof> {
        self.log.control_state().proofs_after(epoch)
    }

    pub(crate) fn status(&self, data_size: Option<DataSize>) -> Status {
        let Self { log, services, checkpoints, checks, identity, .. } = self;
        let membership = self.contacts.known(log);
        Status {
            epoch: log.epoch.number,
            version: membership.version,
            is_version_held: membership.is_version_held,
            leader: log.epoch.engine.leader(),
            leader_changes: self.news.leader_changes(),
            engine_kind: membership.engine,
            engine: log.epoch.engine.report(),
            applied: log.execution.applied(),
            checkpointed: checkpoints.point().position,
            stored_bytes: checkpoints.latest().bytes(),
            data_size,
            file_bytes: checkpoints.latest().file_bytes(),
            scrubs: self.repair.scrubs(),
            repairs: self.repair.repairs(),
            is_out_of_space: log.control_state().is_out_of_space,
            delivered: log.delivered(),
            history_floor: log.epoch.archive.floor(),
            is_checkpointing: !checkpoints.is_idle(),
            checked: checks.confirmed(),
            is_disputed: checks.is_disputed(),
            halt: self.halt().cloned(),
            may_have_applied: self.skips.may_have_applied(log),
            founded: identity.is_founded(),
            awaits_founding: identity.awaits_founding(),
            is_rejoining: identity.is_rejoining(),
            has_quorum: self.reaches_quorum(),
            ready: self.is_ready(),
            needed: membership.quorums().quorum(),
            max_byzantine: membership.quorums().max_byzantine(),
            dropped: services.penalties.dropped(),
            equivocations: services.penalties.equivocations().into(),
            members: membership.members().map(|member| self.status_of(member)).collect(),
        }
    }

    fn status_of(&self, contact: &Contact) -> PeerStatus {
        let Self { log, services, .. } = self;
        let (peers, now, membership) = (&services.peers, services.now(), self.contacts.known(log));
        let peer = peers.find(contact.id).filter(|_| contact.id != services.me);
        let own = || services.own_stats(log.decided());
        let stats = peer.map_or_else(own, |peer| peers.stats_of(peer).clone());
        let state = log.control_state();
        PeerStatus {
            contact: contact.clone(),
            supported: peer.map_or(Some(log.config().supported), |peer| peers.supported(peer)),
            is_voter: self.identity.is_founded() && !membership.is_learner(contact.id),
            is_held: membership.held.contains(&contact.id),
            reachable: peer.is_none_or(|peer| peers.is_reachable(peer, now)),
            round_trip: peer.map_or(Duration::ZERO, |peer| peers.last_round_trip(peer, now)),
            round_trips: stats.round_trips,
            sync_time: stats.sync_time,
            is_disk_full: stats.is_disk_full,
            is_on_reserve: stats.is_on_reserve,
            store: stats.store,
            applied: peer.map_or(self.progress(), |peer| peers.progress_of(peer)).applied,
            is_lagging: stats.is_lagging,
            clock_skew_micros: self.timekeeper.skew(peer, state.date_offset, services),
            is_discredited: state.discredited.contains(membership.quorums_for(contact.id).me()),
        }
    }
}
