//! Rebuilding a replica from its last checkpoint and the log since.

use std::sync::Arc;

use hedgerow_consensus::{Engine, Instant, Position, WriteId};
use hedgerow_disk::{Directory, DiskError, Log, LogOptions};
use hedgerow_store::{Checkpointer, Options};

use super::Replica;
use crate::apply::Applier;
use crate::charter::Charter;
use crate::chase::Chase;
use crate::courier::Courier;
use crate::gate::Gate;
use crate::history::History;
use crate::journal::{HeldMessages, Journal, Record, Watermark};
use crate::lanes::Lanes;
use crate::origin::Origin;
use crate::peers::Peers;
use crate::readiness::Readiness;
use crate::reads::Reads;
use crate::snapshot::{Checkpoints, Uploads, note};
use crate::wire::{Nonce, Post, encode_into};
use crate::{Config, Fault, LogWorker, SnapshotWorker, StateMachine, Time};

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
pub(super) struct Recovery<E, M> {
    config: Config,
    charter: Option<Charter>,
    lanes: Lanes,
    engine: E,
    history: History,
    pub(super) applier: Applier<M>,
    pub(super) checkpointed: Position,
    replayed_bytes: u64,
}

impl<E: Engine, M: StateMachine> Replica<E, M> {
    /// Recovers a member from `directory`, or starts one if that is empty. `engine` and `machine`
    /// must be blank. Blocks until the new incarnation is synced, then reads `clock`.
    pub fn open(
        config: Config,
        engine: E,
        machine: M,
        directory: Arc<dyn Directory>,
        clock: impl FnOnce() -> Time,
    ) -> Result<Opened<E, M>, Fault> {
        let Config { seat, limits, .. } = config;
        let (recovery, store, mut log) = Recovery::run(config, engine, machine, directory)?;
        let Recovery { charter, lanes, mut engine, history, applier, .. } = recovery;
        let charter = Charter::for_boot(charter, &config);
        let mut frame = Vec::new();
        encode_into(&mut frame, &Record::<()>::Charter(charter.clone()));
        log.append(&frame)?;

        let (lane, time) = (charter.lane(), clock());
        engine.start(lane.incarnation);
        let mut recoverable = Watermark::default();
        recoverable.raise_synced(applier.position());
        let replica = Self {
            config,
            time,
            charter,
            charter_write: WriteId::default(),
            peers: Peers::new(seat, lane.incarnation, time.now),
            heartbeat_at: Instant::default(),
            round_time: None,
            readiness: Readiness::default(),
            origin: Origin::new(seat, lane, limits.batch_bytes),
            lanes,
            gate: Gate::new(seat.size()),
            engine,
            history,
            decision_chase: Chase::default(),
            applier,
            reads: Reads::new(seat, lane.incarnation),
            journal: Journal::new(
                log.next_sequence(),
                recovery.replayed_bytes,
                limits.backlog_bytes,
            ),
            held: HeldMessages::new(),
            recoverable,
            checkpoints: Checkpoints::new(store.latest().clone(), recovery.checkpointed, &config),
            download: None,
            last_transfer: Nonce { incarnation: lane.incarnation, round: 0 },
            uploads: Uploads::default(),
            post: Post::default(),
            courier: Courier::new(seat),
            outputs: Vec::new(),
        };
        Ok(Opened { replica, log: LogWorker::new(log), snapshots: SnapshotWorker::new(store) })
    }
}

/// Members share it, so that they scan in one order. No client is told it.
fn hash_key(config: &Config) -> [u8; 16] {
    config.cluster.to_le_bytes()
}

/// The store is made before the log, and has a note only after it. So neither can be lost unseen.
pub(super) fn open_store(
    directory: &Arc<dyn Directory>,
    config: &Config,
) -> Result<Checkpointer, Fault> {
    let missing =
        |what| DiskError::damaged(directory.path(""), format!("{what} is missing")).into();
    let has_log = Log::exists(&**directory)?;
    if has_log && !Checkpointer::exists(&**directory)? {
        return Err(missing("store.trie"));
    }
    let mut options = Options::default();
    options.hash_key = Some(hash_key(config));
    let store = Checkpointer::open(directory.clone(), &options)?;
    if has_log || store.latest().note_bytes() == 0 { Ok(store) } else { Err(missing("the log")) }
}

impl<E: Engine, M: StateMachine> Recovery<E, M> {
    pub(super) fn run(
        config: Config,
        engine: E,
        mut machine: M,
        directory: Arc<dyn Directory>,
    ) -> Result<(Self, Checkpointer, Log), Fault> {
        let Config { seat, entropy, limits, .. } = config;
        let store = open_store(&directory, &config)?;
        let manifest = note::restore(store.latest(), &mut machine)?;
        let mut recovery = Self {
            config,
            charter: None,
            lanes: Lanes::new(seat, limits),
            engine,
            history: History::default(),
            applier: Applier::new(machine, &config),
            checkpointed: manifest.as_ref().map_or(0, |manifest| manifest.position),
            replayed_bytes: 0,
        };
        if let Some(manifest) = manifest {
            let Self { applier, engine, history, lanes, .. } = &mut recovery;
            applier.skip_to(manifest, engine, history, lanes);
        }
        let options =
            LogOptions { segment_bytes: limits.segment_bytes, salt: (entropy >> 64) as u32 };
        let replay = |sequence, frame: &[u8]| {
            recovery.replay(frame).map_err(|reason| {
                DiskError::damaged(directory.path(""), format!("log frame {sequence} {reason}"))
            })
        };
        let log = Log::open(directory.clone(), options, store.latest().replay_from(), replay);
        if let Some(charter) = &recovery.charter {
            charter.check_owner(&config)?;
        }
        let log = store.latest().damage().map_or(log, Err)?;
        if recovery.charter.as_ref().is_some_and(Charter::is_lost) {
            return Err(Fault::LostData);
        }
        if !store.latest().has_hash_key(hash_key(&config)) {
            return Err(Fault::ForeignData);
        }
        Ok((recovery, store, log))
    }

    fn replay(&mut self, mut frame: &[u8]) -> Result<(), &'static str> {
        self.replayed_bytes += Log::frame_bytes(frame.len());
        while !frame.is_empty() {
            let record;
            (record, frame) = postcard::take_from_bytes(frame).map_err(|_| "cannot be decoded")?;
            match record {
                Record::Charter(charter) => {
                    let owned = self.charter.insert(charter).check_owner(&self.config);
                    owned.map_err(|_| "is another member's")?;
                }
                Record::Batch(lane, height, batch) => {
                    let recovered = self.lanes.recover(lane, height, batch);
                    recovered.map_err(|_| "follows a checkpoint that is missing")?;
                }
                Record::Decision(position, decision) => {
                    self.engine.learn(position, &decision);
                    if self.history.insert(position, &decision) {
                        self.lanes.on_decided(&decision.cut);
                    }
                }
                Record::Engine(record) => self.engine.recover(record),
            }
        }
        let (no_clients, post) = (|_, _| Vec::new(), &mut Post::default());
        while self.applier.step(&self.history, &mut self.lanes, no_clients, post).is_some() {}
        Ok(())
    }
}
