//! Opening a replica from its last checkpoint and the log since.

use std::sync::Arc;

use hedgerow_disk::{Directory, DiskError, Log, LogOptions, Reserve};
use hedgerow_machine::StateMachine;
use hedgerow_store::Checkpointer;

use super::Replica;
use crate::byzantine::ByzantineFaults;
use crate::config::Config;
use crate::crash::CrashFaults;
use crate::error::Fault;
use crate::execution::Executor;
use crate::interface::Time;
use crate::ordering::seams::FaultModel;
use crate::ordering::{EngineMaker, Recovery};
use crate::storage::{SkipFile, Worker, open_store, restore};

/// A replica, and the workers for its jobs.
pub struct Opened {
    /// The replica.
    pub replica: Replica,
    /// Its log's, its store's and its reader, in that order. The host adds some [for replies](Worker::for_replies).
    pub workers: [Worker; 3],
}

/// Both halves of a replica, having replayed all that its files hold.
pub(super) struct Replayed {
    pub(super) recovery: Recovery,
    executor: Executor,
    pub(super) store: Checkpointer,
    log: Log,
}

/// This is the one place that asks whether members may lie.
fn fault_model(config: &Config) -> Box<dyn FaultModel> {
    match &config.byzantine {
        Some(byzantine) => Box::new(ByzantineFaults::new(config.me, byzantine)),
        None => Box::new(CrashFaults { me: config.me }),
    }
}

pub(super) fn replay(
    config: Config,
    make_engine: EngineMaker,
    mut machine: Box<dyn StateMachine>,
    directory: Arc<dyn Directory>,
) -> Result<Replayed, Fault> {
    let (hash_key, is_salvaging) = (config.hash_key, config.is_salvaging);
    let options = LogOptions {
        segment_bytes: config.limits.segment_bytes,
        salt: (config.entropy >> 64) as u32,
    };
    let store = open_store(&directory, hash_key)?;
    let manifest = restore(store.latest(), &mut *machine, config.supported)?;
    let mut executor = Executor::new(machine, store.latest().clone(), &config);
    let model = fault_model(&config);
    let (state, skip_file) = (executor.machine_state(), SkipFile(directory.clone()));
    let mut recovery = Recovery::new(config, make_engine, model, &manifest, state, skip_file)?;

    let mut execute = |work| {
        executor.handle(work);
        executor.end_replayed_turn();
        Vec::from_iter(executor.reports())
    };
    let replay_frame = |sequence, frame: &[u8]| {
        recovery.replay(frame, &mut execute).map_err(|reason| {
            DiskError::damaged(directory.path(""), format!("log frame {sequence} {reason}"))
        })
    };
    let log = Log::open(directory.clone(), options, store.latest().replay_from(), replay_frame);
    recovery.check_usable()?;
    let log = log?;
    if is_salvaging && recovery.has_met_damage() {
        // No peer can help, so the damage is the end.
        store.latest().verify()?;
    }
    recovery.check_unfenced()?;
    if !store.latest().has_hash_key(hash_key) {
        return Err(Fault::ForeignData);
    }
    Ok(Replayed { recovery, executor, store, log })
}

impl Replica {
    /// Recovers a member from `directory`, or starts one if that is empty. `machine` must be
    /// blank. Blocks until the new incarnation is synced, then reads `clock`.
    pub fn open(
        config: Config,
        make_engine: EngineMaker,
        machine: Box<dyn StateMachine>,
        directory: Arc<dyn Directory>,
        clock: &dyn Fn() -> Time,
    ) -> Result<Opened, Fault> {
        let (group, reserve) =
            (config.group, Reserve::open(directory, config.limits.reserve_bytes)?);
        let Replayed { recovery, executor, store, mut log } =
            replay(config, make_engine, machine, Arc::new(reserve.clone()))?;
        let orderer = recovery.start(&mut log, store.latest().clone(), reserve, clock)?;
        Ok(Opened { replica: Self { group, orderer, executor }, workers: Worker::all(log, store) })
    }
}
