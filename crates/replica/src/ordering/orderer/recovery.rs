//! Rebuilding ordering from the last checkpoint and the log since.
//!
//! The records go into the same [`ReplicatedLog`] that a running member has, which delivers them to
//! execution as it would then. The other workflows start only at the end.

use std::sync::Arc;

use hedgerow_consensus::LogPosition;
use hedgerow_disk::{Directory, Log, Reserve};
use hedgerow_store::Checkpoint;

use super::early::EarlyMessages;
use super::heartbeats::HeartbeatTimers;
use super::{Orderer, own_lane};
use crate::config::Config;
use crate::error::Fault;
use crate::interface::Time;
use crate::ordering::batcher::Batcher;
use crate::ordering::catch_up::CatchUp;
use crate::ordering::checkpoints::Checkpoints;
use crate::ordering::clock::Clock;
use crate::ordering::consistency::{ConsistencyChecks, ProvenanceLog};
use crate::ordering::contacts::ContactTracker;
use crate::ordering::disk_space::DiskSpace;
use crate::ordering::identity::Identity;
use crate::ordering::log::{EngineMaker, ReplicatedLog};
use crate::ordering::peers::QuorumWatch;
use crate::ordering::reads::Reads;
use crate::ordering::reconfiguration::Reconfiguration;
use crate::ordering::rejoining::Rejoining;
use crate::ordering::repair::{Losses, Repair};
use crate::ordering::seams::{FaultModel, Gap};
use crate::ordering::services::{Journal, Marks, Outbox, Penalties, Recovered, Services};
use crate::ordering::skips::Skips;
use crate::ordering::timekeeper::Timekeeper;
use crate::ordering::transfer::Transfers;
use crate::protocol::{
    ClockAnchor, EpochNumber, FenceReason, LogPoint, Manifest, MarksByPeer, NodeIdentity,
    Provenance, Record, encode,
};
use crate::storage::{AdmissionFile, FenceFile, LossFile, SkipFile};
use crate::work::{MachineState, Report, Work};

/// Why a frame of the log cannot be replayed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReplayError {
    #[error("cannot be decoded")]
    Undecodable(#[from] postcard::Error),
    #[error("follows a checkpoint that is missing")]
    CheckpointMissing,
    /// [`Recovery::check_usable`] says why.
    #[error("is not for this member or this release")]
    Unusable,
}

/// Does a piece of work at once, and returns the reports on it.
type Execute<'a> = &'a mut dyn FnMut(Work) -> Vec<Report>;

/// The parts of ordering that come from its disk.
pub(crate) struct Recovery {
    model: Box<dyn FaultModel>,
    log: ReplicatedLog,
    outbox: Outbox,
    penalties: Penalties,
    skips: Skips,
    losses: Losses,
    identity: Option<NodeIdentity>,
    clock_anchor: Option<ClockAnchor>,
    marks: MarksByPeer,
    provenance: Option<Provenance>,
    /// The epoch of the records that are being read. The checkpoint may be ahead of it.
    logged_epoch: EpochNumber,
    checkpointed: LogPoint,
    /// Whether a command has met damage, so that the rest of the log cannot be applied.
    has_met_damage: bool,
    has_lost_data: bool,
    /// Where the checkpoint's state was found to differ from a quorum's, if it was.
    diverged_at: Option<LogPosition>,
    /// Whether the log goes on from a later position than the checkpoint leads to.
    has_gap: bool,
    replayed_bytes: u64,
}

impl Recovery {
    /// Starts from the checkpoint that has that `manifest`, and left the `machine` in that state.
    pub(crate) fn new(
        config: Config,
        make_engine: EngineMaker,
        mut model: Box<dyn FaultModel>,
        manifest: &Manifest,
        machine: MachineState,
        directory: &Arc<dyn Directory>,
    ) -> Result<Self, Fault> {
        let mut outbox = Outbox::new(config.group);
        let skips =
            Skips::recover(SkipFile::within(directory.clone()), config.is_salvaging, &mut outbox)?;
        let losses = Losses::recover(LossFile::within(directory.clone()), &mut outbox)?;
        let mut log = ReplicatedLog::blank(config, make_engine, &*model);
        log.skip_to(manifest, machine, &mut *model, &mut outbox);
        Ok(Self {
            skips,
            losses,
            penalties: Penalties::new(model.peer_limits()),
            model,
            log,
            outbox,
            identity: None,
            clock_anchor: None,
            marks: MarksByPeer::new(),
            provenance: None,
            logged_epoch: 0,
            checkpointed: manifest.point(),
            has_met_damage: false,
            has_lost_data: false,
            diverged_at: None,
            has_gap: false,
            replayed_bytes: 0,
        })
    }

    /// The position of the checkpoint.
    pub(crate) fn checkpointed(&self) -> LogPosition {
        self.checkpointed.position
    }

    /// How far the log has led on from there.
    pub(crate) fn delivered(&self) -> LogPosition {
        self.log.delivered()
    }

    /// Whether the replay has ended short of the log's end, at a damaged block.
    pub(crate) fn has_met_damage(&self) -> bool {
        self.has_met_damage
    }

    pub(crate) fn replay(
        &mut self,
        mut frame: &[u8],
        execute: Execute<'_>,
    ) -> Result<(), ReplayError> {
        self.replayed_bytes += Log::frame_bytes(frame.len());
        while !frame.is_empty() {
            let record;
            (record, frame) = postcard::take_from_bytes(frame)?;
            self.take(record, execute)?;
        }
        while (self.log.execution.has_room() || self.losses.lie_ahead(self.log.delivered()))
            && !self.skips.holds_delivery()
            && !self.has_met_damage
            && !self.has_gap
            && self.deliver_next(execute)
        {}
        Ok(())
    }

    fn take(&mut self, record: Record, execute: Execute<'_>) -> Result<(), ReplayError> {
        if let Record::Decision(position, decision) = &record {
            self.log.last_proven.offer(self.logged_epoch, *position, decision);
        }
        match record {
            Record::IdentityV1(identity) => self.take_identity(identity.into())?,
            Record::Identity(identity) => self.take_identity(identity)?,
            Record::Clock(anchor) => self.clock_anchor = Some(anchor),
            Record::Marks(marks) => self.marks = marks,
            Record::Provenance(provenance) => self.provenance = Some(provenance),
            Record::Diverged(position) if position < self.checkpointed.position => {}
            Record::Diverged(position) => self.diverged_at = Some(position),
            Record::StateGap(manifest) => self.cross_gap(&manifest, execute),
            // A salvage takes the state from before the gap.
            _ if self.has_gap && self.log.config().is_salvaging => {}
            Record::Epoch(number) => self.reach(number, execute)?,
            Record::LastProven(epoch, position, decision) => {
                self.log.last_proven.offer(epoch, position, &decision);
            }
            Record::Equivocation(equivocation) => _ = self.penalties.keep(&equivocation),
            _ if self.logged_epoch < self.log.epoch.number => {}
            record @ (Record::Batch(..) | Record::Decision(..) | Record::Engine(_)) => {
                self.log.recover(record).map_err(|Gap| ReplayError::CheckpointMissing)?;
            }
        }
        Ok(())
    }

    fn take_identity(&mut self, identity: NodeIdentity) -> Result<(), ReplayError> {
        let identity = self.identity.insert(identity);
        if !is_own(identity, self.log.config()) {
            return Err(ReplayError::Unusable);
        }
        if identity.is_founded() {
            self.log.found(&identity.founders, &*self.model, &mut self.outbox);
        }
        Ok(())
    }

    fn cross_gap(&mut self, manifest: &Manifest, execute: Execute<'_>) {
        // A snapshot may have closed it since.
        if self.log.delivered() >= manifest.position {
            return;
        }
        self.has_gap = true;
        if self.log.config().is_salvaging {
            // Its next checkpoint drops the promises that follow.
            self.has_lost_data = true;
        } else {
            self.outbox.execute(Work::Pause);
            self.log.skip_without_state(manifest, &mut *self.model, &mut self.outbox);
            self.execute_work(execute);
        }
    }

    /// The records that follow can be read only in their own epoch, whatever memory that takes.
    fn reach(&mut self, epoch: EpochNumber, execute: Execute<'_>) -> Result<(), ReplayError> {
        while self.log.epoch.number < epoch && self.deliver_next(execute) {}
        self.log.check_version().map_err(|_| ReplayError::Unusable)?;
        self.logged_epoch = epoch;
        (self.log.epoch.number >= epoch).then_some(()).ok_or(ReplayError::CheckpointMissing)
    }

    /// Returns whether there was anything to deliver.
    fn deliver_next(&mut self, execute: Execute<'_>) -> bool {
        let delivered =
            self.log.deliver_next(|_, _| Vec::new(), &mut *self.model, &mut self.outbox);
        self.execute_work(execute);
        delivered.is_some()
    }

    fn execute_work(&mut self, execute: Execute<'_>) {
        while let Some(work) = self.outbox.take_work() {
            for report in execute(work) {
                match report {
                    Report::Applied(machine) => self.log.execution.on_applied(machine),
                    Report::EnvironmentSet(machine) => {
                        self.log.execution.on_environment_set(machine)
                    }
                    Report::BundleDone(outcome) => self.model.on_bundle_replayed(*outcome),
                    Report::Halted(halt) => self.skips.on_halted(halt),
                    Report::Paused => self.has_met_damage = true,
                    Report::Stuck(point) => self.losses.on_stuck(point),
                    _ => {}
                }
            }
        }
    }

    /// Fails if the data is another member's, or of a later release. That explains any other failure.
    pub(crate) fn check_usable(&self) -> Result<(), Fault> {
        if self.identity.as_ref().is_some_and(|identity| !is_own(identity, self.log.config())) {
            return Err(Fault::ForeignData);
        }
        self.log.check_version()
    }

    /// Notes that this stands in for a member whose files cannot be read.
    pub(crate) fn on_data_lost(&mut self) {
        self.has_lost_data = true;
    }

    fn fence_reason(&self) -> Option<FenceReason> {
        let identity = self.identity.as_ref();
        let is_disowned = identity.is_some_and(|it| it.is_disowned_by(self.log.membership()));
        let lost = (is_disowned || self.has_lost_data).then_some(FenceReason::Lost);
        identity.and_then(NodeIdentity::fence_reason).or(lost)
    }

    /// Fails if this member must never take part again.
    pub(crate) fn check_unfenced(&self, may_rejoin: bool) -> Result<(), Fault> {
        match self.fence_reason() {
            Some(FenceReason::Lost) if may_rejoin => Ok(()),
            Some(reason) if !self.log.config().is_salvaging => Err(reason.into()),
            _ => Ok(()),
        }
    }

    /// Syncs this boot's identity to `disk_log`, then reads the `clock` and starts the workflows. `directory` is
    /// the real one, also if the log is a stand-in.
    pub(crate) fn start(
        self,
        disk_log: &mut Log,
        latest: Checkpoint,
        reserve: Reserve,
        directory: &Arc<dyn Directory>,
        clock: impl FnOnce() -> Time,
    ) -> Result<Orderer, Fault> {
        let fence_reason = self.fence_reason();
        let Self { model, mut log, mut outbox, penalties, mut skips, .. } = self;
        let Config { me, limits, .. } = *log.config();
        let mut identity = Identity::for_boot(
            self.identity,
            log.config(),
            &*model,
            log.membership(),
            log.delivered(),
            disk_log.next_sequence(),
            FenceFile::within(directory.clone()),
        );
        let first_records =
            [Record::Identity(identity.record().clone()), Record::Epoch(log.epoch.number)];
        disk_log.append(&encode(&first_records))?;
        skips.before_serving(log.config().is_salvaging)?;

        let (time, quorums, incarnation) = (clock(), log.quorums(), identity.incarnation());
        log.epoch.engine.start(incarnation);
        outbox.epoch = log.epoch.number;
        let journal =
            Journal::new(disk_log.next_sequence(), self.replayed_bytes, limits.backlog_bytes);
        let recovered = Recovered { journal, marks: Marks::recover(self.marks), penalties, outbox };
        let mut services = Services::new(me, time, limits, quorums, incarnation, recovered);
        services.outbox.mark = identity.sync_mark(&services);
        fence_reason.into_iter().for_each(|reason| identity.fence(reason, &mut services));
        // A learner that may not believe its peers must know whom to dial.
        let trusted = model.trusted_membership().filter(|_| identity.is_founded());
        let date_offset = log.control_state().date_offset;
        let is_restart = incarnation > 1;
        let provenance = ProvenanceLog::recover(self.provenance, self.checkpointed.position);
        let mut orderer = Orderer {
            batcher: Batcher::new(own_lane(&log, &identity)),
            reads: Reads::new(quorums, incarnation),
            catch_up: CatchUp::default(),
            checkpoints: Checkpoints::new(latest, self.checkpointed, quorums),
            transfers: Transfers::new(incarnation, identity.record().admission.since),
            checks: ConsistencyChecks::new(limits.check_interval, is_restart, provenance, time.now),
            repair: Repair::new(incarnation, self.losses, model.believes_one_peer(), &services),
            shrinking: Default::default(),
            disk_space: DiskSpace::new(reserve),
            reconfiguration: Reconfiguration::default(),
            contacts: ContactTracker::new(
                trusted.unwrap_or_else(|| identity.record().founders.clone()),
            ),
            rejoining: Rejoining::new(log.config(), AdmissionFile::within(directory.clone())),
            identity,
            skips,
            timekeeper: Timekeeper::new(Clock::recover(self.clock_anchor, date_offset, time)),
            heartbeats: HeartbeatTimers::default(),
            early: EarlyMessages::default(),
            quorum: QuorumWatch::default(),
            news: Default::default(),
            model,
            services,
            log,
        };
        let Orderer { log, services, model, contacts, timekeeper, checkpoints, repair, .. } =
            &mut orderer;
        if self.has_gap && !log.config().is_salvaging {
            repair.on_gap(checkpoints, services);
        }
        match self.diverged_at {
            // A salvage takes the state as it is.
            Some(position) if !log.config().is_salvaging => {
                repair.on_diverged(position.max(log.delivered()), checkpoints, services)
            }
            _ if self.has_met_damage => repair.pause(checkpoints, services),
            _ => {}
        }
        repair.follow_losses(log, checkpoints, services);
        contacts.update(log, &mut **model, services);
        log.settle_recoverable(&services.journal);
        timekeeper.follow_log_time(log.delivery.log_time(), Default::default(), time);
        // A member that is the only voter needs no heartbeat to know the time.
        timekeeper.steer(quorums, services);
        Ok(orderer)
    }
}

fn is_own(identity: &NodeIdentity, config: &Config) -> bool {
    identity.cluster == config.cluster && identity.member == config.me
}
