//! The replicated log: the epoch that is being decided, those before it, and how far it is delivered.
//!
//! Recovery and a running member change it by the same calls.

pub(crate) mod control;
mod delivery;
mod epoch;
mod fork;
mod held;
mod history;
mod parked;
mod voting;
mod window;

use std::ops::RangeInclusive;

use hedgerow_consensus::{Cut, Height, LaneId, LogPosition, MemberSet, QuorumConfig, WriteId};

pub(crate) use self::delivery::Callers;
use self::delivery::{Delivery, Step};
pub(crate) use self::epoch::Archive;
pub use self::epoch::EngineMaker;
use self::epoch::{Epoch, PastEpochs};
use self::history::LastProven;
pub(crate) use self::history::ProvenDecision;
use self::window::ExecutionWindow;
use super::lanes::Lanes;
use super::seams::{DeliveryPoint, FaultModel, Gap};
use super::services::{Journal, Outbox, Services, Watermark};
use crate::config::Config;
use crate::error::Fault;
use crate::protocol::{ControlState, EpochNumber, Manifest, Membership, Record};
use crate::work::MachineState;

/// With this many decisions undelivered, a member takes no more until it has caught up.
pub(crate) const UNDELIVERED_DECISIONS_MAX: LogPosition = 16_384;

/// The replicated log, as one member has it.
pub(crate) struct ReplicatedLog {
    config: Config,
    make_engine: EngineMaker,
    pub(crate) epoch: Epoch,
    past: PastEpochs,
    pub(crate) last_proven: LastProven,
    /// The write that holds the latest proof of a decision.
    proof_write: WriteId,
    pub(crate) delivery: Delivery,
    pub(crate) execution: ExecutionWindow,
    /// The position that this member could reach again from its own disk.
    recoverable: Watermark,
    /// The last position that `recoverable` has been told of.
    recoverable_soon: LogPosition,
    /// The decisions that the engine wants peers to be told of.
    shares: Vec<Share>,
    /// A position at which two different decisions have been seen.
    fork: Option<LogPosition>,
}

/// Decisions to tell some peers of.
pub(crate) struct Share {
    pub(crate) positions: RangeInclusive<LogPosition>,
    pub(crate) to: MemberSet,
}

/// What [`ReplicatedLog::deliver_next`] has led to.
pub(crate) struct Delivered {
    /// If it has ended an epoch, how much of each lane ran in that.
    pub(crate) ended: Option<Cut>,
    /// Whether members now compare their states.
    pub(crate) calls_for_check: bool,
}

impl ReplicatedLog {
    /// The log of a member that has no state yet.
    pub(crate) fn blank(
        config: Config,
        mut make_engine: EngineMaker,
        model: &dyn FaultModel,
    ) -> Self {
        Self {
            epoch: Epoch::new(&Membership::default(), &config, &mut make_engine, model),
            make_engine,
            past: PastEpochs::default(),
            last_proven: LastProven::default(),
            proof_write: WriteId::default(),
            delivery: Delivery::new(config.cluster),
            execution: ExecutionWindow::new(config.limits),
            recoverable: Watermark::default(),
            recoverable_soon: 0,
            shares: Vec::new(),
            fork: None,
            config,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn quorums(&self) -> QuorumConfig {
        self.epoch.quorums
    }

    pub(crate) fn lanes(&self) -> &Lanes {
        &self.epoch.archive.lanes
    }

    pub(crate) fn control_state(&self) -> &ControlState {
        self.delivery.state()
    }

    /// The membership that has been delivered.
    pub(crate) fn membership(&self) -> &Membership {
        &self.delivery.state().membership
    }

    /// Every decision up to here is known.
    pub(crate) fn decided(&self) -> LogPosition {
        self.epoch.archive.history.decided()
    }

    /// Every decision up to here has gone to execution.
    pub(crate) fn delivered(&self) -> LogPosition {
        self.delivery.position()
    }

    pub(crate) fn delivery_point(&self) -> DeliveryPoint {
        DeliveryPoint {
            epoch: self.epoch.number,
            quorums: self.epoch.quorums,
            position: self.delivered(),
            is_between_cuts: !self.delivery.is_amid_cut() && !self.execution.is_installing(),
            bytes: self.delivery.bytes(),
        }
    }

    /// What this member still has of `epoch`.
    pub(crate) fn archive(&self, epoch: EpochNumber) -> Option<&Archive> {
        if epoch == self.epoch.number {
            Some(&self.epoch.archive)
        } else {
            self.past.archive(epoch)
        }
    }

    /// A peer that has delivered less than this cannot catch up from what this member has of any epoch.
    pub(crate) fn floor(&self) -> LogPosition {
        self.past.oldest().unwrap_or(&self.epoch.archive).floor()
    }

    /// No checkpoint may be saved before this write is synced, since this member may be alone in
    /// holding the proof of what it has delivered.
    pub(crate) fn proof_write(&self) -> WriteId {
        self.proof_write
    }

    /// After a crash, this member would get this far from its own disk.
    pub(crate) fn recoverable(&self) -> LogPosition {
        self.recoverable.synced()
    }

    /// What has been delivered is recoverable once all that has been logged by then is synced.
    pub(crate) fn settle_recoverable(&mut self, journal: &Journal) {
        if self.delivered() > self.recoverable_soon {
            self.recoverable_soon = self.delivered();
            self.recoverable.raise_after(journal.last_write(), self.recoverable_soon);
        }
        self.recoverable.settle(journal);
    }

    /// Fails if the cluster has gone on to a version whose rules this release does not know.
    pub(crate) fn check_version(&self) -> Result<(), Fault> {
        let (needed, supported) = (self.membership().version, self.config.supported);
        if needed <= supported { Ok(()) } else { Err(Fault::UnknownVersion { needed, supported }) }
    }

    /// Gives execution the next batch, if there is one. The caller decides whether it has room.
    pub(crate) fn deliver_next(
        &mut self,
        callers_of: impl FnOnce(LaneId, Height) -> Callers,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> Option<Delivered> {
        self.check_version().ok()?;
        let Step { batch_bytes, calls_for_check } =
            self.delivery.step(&mut self.epoch.archive, callers_of, model, outbox)?;
        self.execution.on_delivered(batch_bytes, self.delivered());
        let ended = self.follow_membership(model).map(|ended| {
            let ran = ended.archive.lanes.delivered().clone();
            self.past.push(ended, self.delivery.position());
            ran
        });
        Some(Delivered { ended, calls_for_check })
    }

    /// Begins the first epoch with the `founders`. Returns false if it has begun before.
    pub(crate) fn found(
        &mut self,
        founders: &Membership,
        model: &dyn FaultModel,
        outbox: &mut Outbox,
    ) -> bool {
        self.delivery.found(founders, outbox);
        self.follow_membership(model).is_some()
    }

    /// Goes on from a checkpoint that the machine has been restored from. Returns whether that is of
    /// a later epoch.
    pub(crate) fn skip_to(
        &mut self,
        manifest: &Manifest,
        machine: MachineState,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> bool {
        self.execution.on_restored(manifest.position, machine);
        self.recoverable.raise_synced(manifest.position);
        self.follow_manifest(manifest, model, outbox)
    }

    /// The same, but the machine stays where it is. It must have been told to pause.
    pub(crate) fn skip_without_state(
        &mut self,
        manifest: &Manifest,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> bool {
        // The gap counts as a batch that execution has refused, so that no later position passes for applied.
        self.execution.on_delivered(Some(0), manifest.position);
        self.follow_manifest(manifest, model, outbox)
    }

    fn follow_manifest(
        &mut self,
        manifest: &Manifest,
        model: &mut dyn FaultModel,
        outbox: &mut Outbox,
    ) -> bool {
        // After the gap, the past epochs no longer connect to this epoch's history.
        self.past = PastEpochs::default();
        self.delivery.skip_to(manifest, model, outbox);
        let is_later = self.follow_membership(model).is_some();
        self.epoch.skip_to(manifest);
        is_later
    }

    /// Moves on to the epoch of the membership that has been delivered, and returns the one before.
    fn follow_membership(&mut self, model: &dyn FaultModel) -> Option<Epoch> {
        let membership = &self.delivery.state().membership;
        if membership.epoch <= self.epoch.number {
            return None;
        }
        self.shares.clear();
        let next = Epoch::new(membership, &self.config, &mut self.make_engine, model);
        Some(std::mem::replace(&mut self.epoch, next))
    }

    /// Takes back a batch, a decision or an engine's record of this epoch from the journal.
    pub(crate) fn recover(&mut self, record: Record) -> Result<(), Gap> {
        let Epoch { archive, engine, .. } = &mut self.epoch;
        match record {
            Record::Batch(lane, height, batch) => {
                archive.certifier.recover(&mut archive.lanes, lane, height, batch)?;
            }
            Record::Decision(position, decision) => {
                engine.learn(position, &decision);
                archive.keep(position, &decision);
            }
            Record::Engine(record) => engine.recover(record),
            other => unreachable!("{other:?} belongs to no epoch"),
        }
        Ok(())
    }

    /// Logs again all of the replicated log that a checkpoint taken now would not cover.
    pub(crate) fn log_live_records(&self, services: &mut Services) {
        services.log(&Record::Epoch(self.epoch.number));
        let undelivered = self.epoch.archive.history.after(self.delivered());
        let decisions = undelivered.map(|(at, decision)| Record::Decision(at, decision.clone()));
        let engine_records = self.epoch.engine.live_records().into_iter().map(Record::Engine);
        let records = self.lanes().live_records().chain(decisions);
        for record in records.chain(self.last_proven.live_records()).chain(engine_records) {
            services.log(&record);
        }
    }

    pub(crate) fn manifest(&self, model: &dyn FaultModel) -> Manifest {
        self.delivery.manifest(&self.epoch.archive, model)
    }

    /// Forgets what has been delivered up to `unneeded`.
    pub(crate) fn trim(&mut self, unneeded: LogPosition) {
        self.past.trim(unneeded);
        self.epoch.archive.trim(unneeded.min(self.delivery.position()));
    }
}
