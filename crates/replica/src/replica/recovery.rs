//! Rebuilding a replica from its last checkpoint and the log since.

use std::sync::Arc;

use hedgerow_consensus::{Engine, Instant, Position, WriteId};
use hedgerow_disk::{Directory, DiskError, Log, LogOptions};
use hedgerow_store::Checkpointer;

use super::{Guard, Replica};
use crate::apply::Applier;
use crate::audit::Auditor;
use crate::charter::Charter;
use crate::clock::{Clock, ClockAnchor, DateWatch};
use crate::courier::Courier;
use crate::epoch::{EarlyMail, Epoch, Past};
use crate::full_disk::FullDisk;
use crate::history::Anchors;
use crate::journal::{Journal, Record, Watermark};
use crate::origin::Origin;
use crate::peers::Peers;
use crate::post::Post;
use crate::readiness::Readiness;
use crate::reads::Reads;
use crate::rollback::{Marks, MarksByPeer};
use crate::roster::{EpochNumber, Roster};
use crate::snapshot::{Checkpoints, Uploads, note, open_store};
use crate::trust::Conduct;
use crate::wire::{Nonce, encode};
use crate::{Config, EngineMaker, Fault, LogWorker, SnapshotWorker, StateMachine, Time};

const CHECKPOINT_MISSING: &str = "follows a checkpoint that is missing";

/// A replica, and the workers for its jobs.
pub struct Opened<E: Engine, M> {
    /// The replica.
    pub replica: Replica<E, M>,
    /// Runs [`Output::Log`](crate::Output::Log).
    pub log: LogWorker,
    /// Runs [`Output::Snapshot`](crate::Output::Snapshot).
    pub snapshots: SnapshotWorker,
}

/// The parts of a replica that come from its disk.
pub(super) struct Recovery<E: Engine, M> {
    config: Config,
    make_engine: EngineMaker<E>,
    charter: Option<Charter>,
    clock_anchor: Option<ClockAnchor>,
    marks: MarksByPeer,
    epoch: Epoch<E>,
    past: Past,
    anchors: Anchors,
    conduct: Conduct,
    /// The epoch of the records that are being read. The state may be ahead of it.
    logged_epoch: EpochNumber,
    pub(super) applier: Applier<M>,
    pub(super) checkpointed: Position,
    replayed_bytes: u64,
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Recovers a member from `directory`, or starts one if that is empty. `machine` must be
    /// blank. Blocks until the new incarnation is synced, then reads `clock`.
    pub fn open(
        config: Config,
        make_engine: EngineMaker<E>,
        machine: M,
        directory: Arc<dyn Directory>,
        clock: impl FnOnce() -> Time,
    ) -> Result<Opened<E, M>, Fault> {
        let (recovery, store, mut log) = Recovery::run(config, make_engine, machine, directory)?;
        let Recovery {
            config,
            make_engine,
            charter,
            mut epoch,
            past,
            applier,
            anchors,
            conduct,
            ..
        } = recovery;
        let mut charter =
            Charter::for_boot(charter, &config, applier.position(), log.next_sequence());
        charter.catch_up_with(applier.roster());
        let first_records = [Record::<()>::Charter(charter.clone()), Record::Epoch(epoch.number)];
        log.append(&encode(&first_records))?;

        let (seat, incarnation, limits, time) =
            (epoch.seat, charter.incarnation(), config.limits, clock());
        epoch.engine.start(incarnation);
        let mut recoverable = Watermark::default();
        recoverable.raise_synced(applier.position());
        let own_lane = (epoch.own_lane(incarnation), &epoch.lanes);
        let origin = Origin::new(seat, own_lane, applier.roster().version, limits.batch_bytes);
        let mut replica = Self {
            guard: config.trust.as_ref().map(Guard::new),
            conduct,
            anchors,
            is_audit_waiting: false,
            // A newcomer that may not believe its peers must know whom to dial.
            later_roster: config
                .trust
                .as_ref()
                .map(|trust| Roster::from(&trust.lineup))
                .filter(|_| charter.is_founded()),
            config,
            time,
            charter,
            charter_write: WriteId::default(),
            fork_notice: None,
            marks: Marks::recover(recovery.marks),
            clock: Clock::recover(recovery.clock_anchor, applier.agenda().date_offset, time),
            clock_write: WriteId::default(),
            date_watch: DateWatch::default(),
            peers: Peers::new(seat, incarnation),
            heartbeat_at: Instant::default(),
            newcomer_heartbeat_at: Instant::default(),
            round_time: None,
            quorum_lost_at: None,
            readiness: Readiness::default(),
            has_booted: false,
            is_retiring: false,
            post: Post { epoch: epoch.number, ..Post::default() },
            make_engine,
            epoch,
            past,
            underway: Default::default(),
            early_mail: EarlyMail::default(),
            has_early_mail: false,
            has_leaver: false,
            propose_at: Instant::default(),
            key_generations: Default::default(),
            origin,
            applier,
            reads: Reads::new(seat, incarnation),
            auditor: Auditor::new(limits.audit_interval, incarnation > 1, time.now),
            journal: Journal::new(
                log.next_sequence(),
                recovery.replayed_bytes,
                limits.backlog_bytes,
            ),
            full_disk: FullDisk::new(),
            recoverable,
            checkpoints: Checkpoints::new(
                store.latest().clone(),
                recovery.checkpointed,
                limits,
                seat,
            ),
            download: None,
            last_transfer: Nonce { incarnation, round: 0 },
            uploads: Uploads::default(),
            courier: Courier::new(seat, 0),
            outputs: Vec::new(),
        };
        replica.post.mark = replica.sync_mark();
        replica.update_contacts();
        replica.follow_log_time();
        // A member that is the only voter needs no heartbeat to know the time.
        replica.steer_clock();
        Ok(Opened { replica, log: LogWorker::new(log), snapshots: SnapshotWorker::new(store) })
    }
}

impl<E: Engine, M: StateMachine> Recovery<E, M> {
    pub(super) fn run(
        config: Config,
        mut make_engine: EngineMaker<E>,
        mut machine: M,
        directory: Arc<dyn Directory>,
    ) -> Result<(Self, Checkpointer, Log), Fault> {
        let store = open_store(&directory, config.hash_key)?;
        let manifest = note::restore(store.latest(), &mut machine)?.unwrap_or_default();
        let mut epoch = Epoch::new(&manifest.agenda.roster, &config, &mut make_engine);
        let mut applier = Applier::new(machine, &config);
        epoch.skip_to(&manifest);
        applier.skip_to(&manifest);
        let options = LogOptions {
            segment_bytes: config.limits.segment_bytes,
            salt: (config.entropy >> 64) as u32,
        };
        let mut recovery = Self {
            config,
            make_engine,
            charter: None,
            clock_anchor: None,
            marks: MarksByPeer::new(),
            epoch,
            past: Past::default(),
            anchors: Anchors::default(),
            conduct: Conduct::default(),
            logged_epoch: 0,
            applier,
            checkpointed: manifest.position,
            replayed_bytes: 0,
        };
        let replay = |sequence, frame: &[u8]| {
            recovery.replay(frame).map_err(|reason| {
                DiskError::damaged(directory.path(""), format!("log frame {sequence} {reason}"))
            })
        };
        let log = Log::open(directory.clone(), options, store.latest().replay_from(), replay);
        if let Some(charter) = &recovery.charter {
            charter.check_owner(&recovery.config)?;
        }
        let log = store.latest().damage().map_or(log, Err)?;
        if let Some(charter) = &recovery.charter {
            charter.bar().filter(|_| !recovery.config.is_salvaging).map_or(Ok(()), Err)?;
            if charter.is_disowned_by(recovery.applier.roster()) {
                return Err(Fault::LostData);
            }
        }
        recovery.applier.roster().version.check()?;
        if !store.latest().has_hash_key(recovery.config.hash_key) {
            return Err(Fault::ForeignData);
        }
        Ok((recovery, store, log))
    }

    fn replay(&mut self, mut frame: &[u8]) -> Result<(), &'static str> {
        self.replayed_bytes += Log::frame_bytes(frame.len());
        while !frame.is_empty() {
            let record;
            (record, frame) = postcard::take_from_bytes(frame).map_err(|_| "cannot be decoded")?;
            if let Record::Decision(position, decision) = &record {
                self.anchors.offer(self.logged_epoch, *position, decision);
            }
            match record {
                Record::CharterV1(charter) => self.take_charter(charter.into())?,
                Record::Charter(charter) => self.take_charter(charter)?,
                Record::Clock(anchor) => self.clock_anchor = Some(anchor),
                Record::Marks(marks) => self.marks = marks,
                Record::Epoch(number) => self.reach(number)?,
                Record::Anchor(epoch, position, it) => self.anchors.offer(epoch, position, &it),
                Record::Exhibit(exhibit) => _ = self.conduct.keep(&exhibit),
                _ if self.logged_epoch < self.epoch.number => {}
                Record::Batch(lane, height, batch) => {
                    self.epoch
                        .lanes
                        .recover(lane, height, batch)
                        .map_err(|_| CHECKPOINT_MISSING)?;
                }
                Record::Decision(position, decision) => {
                    self.epoch.engine.learn(position, &decision);
                    self.epoch.keep(position, &decision);
                }
                Record::Engine(record) => self.epoch.engine.recover(record),
            }
        }
        while self.applier.has_room() && self.apply() {}
        Ok(())
    }

    fn take_charter(&mut self, charter: Charter) -> Result<(), &'static str> {
        let charter = self.charter.insert(charter);
        charter.check_owner(&self.config).map_err(|_| "is another member's")?;
        self.applier.found(charter);
        self.follow_roster();
        Ok(())
    }

    /// The records that follow can be read only in their own epoch, whatever memory that takes.
    fn reach(&mut self, epoch: EpochNumber) -> Result<(), &'static str> {
        while self.epoch.number < epoch && self.apply() {}
        self.logged_epoch = epoch;
        (self.epoch.number >= epoch).then_some(()).ok_or(CHECKPOINT_MISSING)
    }

    /// Returns whether there was anything to apply.
    fn apply(&mut self) -> bool {
        let (Epoch { history, lanes, .. }, no_clients) = (&mut self.epoch, |_, _| Vec::new());
        let step = self.applier.step(history, lanes, no_clients, &mut Post::default());
        self.follow_roster();
        step.is_some()
    }

    fn follow_roster(&mut self) {
        let roster = self.applier.roster();
        if roster.epoch > self.epoch.number {
            let next = Epoch::new(roster, &self.config, &mut self.make_engine);
            let ended = std::mem::replace(&mut self.epoch, next);
            self.past.push(ended, self.applier.restored_into(), roster.since);
        }
    }
}
