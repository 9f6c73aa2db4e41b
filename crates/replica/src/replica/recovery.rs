//! Rebuilding a replica from its newest whole snapshot and the log since.

use std::sync::Arc;

use hedgerow_consensus::{Engine, Instant, MemberSet, WriteId};
use hedgerow_disk::{Caching, Directory, DiskError, Log, LogOptions};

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
use crate::snapshot::file::Verified;
use crate::snapshot::{Checkpoints, SnapshotId, Stored};
use crate::wire::{Post, encode_into};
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
struct Recovery<E, M> {
    config: Config,
    charter: Option<Charter>,
    lanes: Lanes,
    engine: E,
    history: History,
    applier: Applier<M>,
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
        let Config { cluster, seat, entropy, limits } = config;
        let mut recovery = Recovery {
            config,
            charter: None,
            lanes: Lanes::new(seat, limits),
            engine,
            history: History::default(),
            applier: Applier::new(machine, cluster),
            replayed_bytes: 0,
        };
        let (stored, damaged) = recovery.load_snapshot(&*directory)?;
        let replay_from = stored.last().map_or(1, |newest| newest.id.replay_from);
        let options =
            LogOptions { segment_bytes: limits.segment_bytes, salt: (entropy >> 64) as u32 };
        let log = Log::open(directory.clone(), options, replay_from, |sequence, frame| {
            recovery.replay(frame).map_err(|reason| {
                DiskError::damaged(directory.path(""), format!("log frame {sequence} {reason}"))
            })
        });
        if let Some(charter) = &recovery.charter {
            charter.check_owner(&config)?;
        }
        let mut log = set_aside(&*directory, damaged, log)?;

        let Recovery { charter, lanes, mut engine, history, applier, replayed_bytes, .. } =
            recovery;
        if charter.is_none() && !stored.is_empty() {
            return Err(DiskError::damaged(directory.path(""), "the log is missing").into());
        }
        if charter.as_ref().is_some_and(Charter::is_lost) {
            return Err(Fault::LostData);
        }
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
            readiness: Readiness::default(),
            origin: Origin::new(seat, lane, limits.page_bytes),
            lanes,
            gate: Gate::new(seat.size()),
            engine,
            history,
            decision_chase: Chase::default(),
            applier,
            reads: Reads::new(seat, lane.incarnation),
            journal: Journal::new(log.next_sequence(), replayed_bytes, limits.backlog_bytes),
            held: HeldMessages::new(),
            recoverable,
            checkpoints: Checkpoints::new(stored, limits.checkpoint_bytes),
            download: None,
            chunks_being_written: 0,
            chunks_being_read: MemberSet::default(),
            post: Post::default(),
            courier: Courier::new(seat),
            outputs: Vec::new(),
        };
        Ok(Opened { replica, log: LogWorker::new(log), snapshots: SnapshotWorker::new(directory) })
    }
}

/// A snapshot that failed its checks, and why.
type Damaged = (SnapshotId, DiskError);

/// If the log made up for the damaged snapshots, renames them out of the way. If not, they are
/// the cause to report.
fn set_aside(
    directory: &dyn Directory,
    mut damaged: Vec<Damaged>,
    log: Result<Log, DiskError>,
) -> Result<Log, DiskError> {
    let log = log.map_err(|error| match error {
        DiskError::Damaged { .. } if !damaged.is_empty() => damaged.remove(0).1,
        other => other,
    })?;
    for (id, damage) in damaged {
        tracing::warn!("{damage}; recovered without it, from the log");
        directory.rename(&id.name(), &format!("{}.damaged", id.name()))?;
    }
    Ok(log)
}

impl<E: Engine, M: StateMachine> Recovery<E, M> {
    /// Returns the snapshots up to the one that it loaded, and the damaged ones after it.
    fn load_snapshot(
        &mut self,
        directory: &dyn Directory,
    ) -> Result<(Vec<Stored>, Vec<Damaged>), DiskError> {
        let mut ids: Vec<_> =
            directory.list()?.iter().filter_map(|n| SnapshotId::parse(n)).collect();
        ids.sort();
        let mut damaged = Vec::new();
        while let Some(&id) = ids.last() {
            match Verified::open(directory, &id.name(), id.position) {
                Err(damage @ DiskError::Damaged { .. }) => damaged.push((id, damage)),
                verified => {
                    let machine = self.applier.machine.as_mut().expect("nothing has taken it");
                    let manifest = verified?.restore(machine)?;
                    self.applier.skip_to(
                        manifest,
                        &mut self.engine,
                        &mut self.history,
                        &mut self.lanes,
                    );
                    break;
                }
            }
            ids.pop();
        }
        let measure = |id: SnapshotId| {
            Ok(Stored { id, size: directory.open(&id.name(), Caching::Cached)?.size()? })
        };
        Ok((ids.into_iter().map(measure).collect::<Result<_, DiskError>>()?, damaged))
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
                    recovered.map_err(|_| "follows a snapshot that is missing")?;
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
