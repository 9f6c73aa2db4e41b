//! Opening a replica from its last checkpoint and the log since.

use std::sync::Arc;

use hedgerow_consensus::{AnyEngine, Timing};
use hedgerow_disk::{Directory, DiskError, Log, LogOptions, MemoryDirectory, Reserve};
use hedgerow_machine::StateMachine;
use hedgerow_store::Checkpointer;

use super::Replica;
use super::check::Ignoring;
use crate::byzantine::ByzantineFaults;
use crate::config::Config;
use crate::crash::CrashFaults;
use crate::error::Fault;
use crate::execution::Executor;
use crate::interface::Time;
use crate::ordering::seams::FaultModel;
use crate::ordering::{EngineMaker, Recovery, may_rejoin};
use crate::storage::{FenceFile, Worker, has_peers, open_store, restore, start_anew_if_admitted};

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

fn log_options(config: &Config) -> LogOptions {
    LogOptions { segment_bytes: config.limits.segment_bytes, salt: (config.entropy >> 64) as u32 }
}

pub(super) fn replay(
    config: Config,
    make_engine: EngineMaker,
    mut machine: Box<dyn StateMachine>,
    directory: Arc<dyn Directory>,
) -> Result<Replayed, Fault> {
    let (hash_key, is_salvaging) = (config.hash_key, config.is_salvaging);
    let options = log_options(&config);
    let model = fault_model(&config);
    let may_rejoin = may_rejoin(&config, &*model);
    if may_rejoin {
        start_anew_if_admitted(&directory, &config, options)?;
    }
    let store = open_store(&directory, hash_key)?;
    let manifest = restore(store.latest(), &mut *machine, config.supported)?;
    let mut executor = Executor::new(machine, store.latest().clone(), &config);
    let state = executor.machine_state();
    let mut recovery = Recovery::new(config, make_engine, model, &manifest, state, &directory)?;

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
    recovery.check_unfenced(may_rejoin)?;
    if is_salvaging && recovery.has_met_damage() {
        // No peer can help, so the damage is the end.
        store.latest().verify()?;
    }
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
        let reserve = Reserve::open(directory, config.limits.reserve_bytes)?;
        let directory: Arc<dyn Directory> = Arc::new(reserve.clone());
        let may_rejoin = may_rejoin(&config, &*fault_model(&config));
        if may_rejoin && let Some(reason) = FenceFile::within(directory.clone()).read()? {
            return Err(reason.into());
        }
        let replayed = match replay(config.clone(), make_engine, machine, directory.clone()) {
            Err(fault) if fault.is_damage() && may_rejoin && has_peers(&directory, &config)? => {
                tracing::error!("{fault}");
                without_files(config.clone())?
            }
            replayed => replayed?,
        };
        let Replayed { recovery, executor, store, mut log } = replayed;
        let orderer =
            recovery.start(&mut log, store.latest().clone(), reserve, &directory, clock)?;
        let replica = Self { group: config.group, orderer, executor };
        Ok(Opened { replica, workers: Worker::all(log, store) })
    }
}

/// A member whose files cannot be read. It leaves them alone, and only asks its peers to take it back.
fn without_files(config: Config) -> Result<Replayed, Fault> {
    let make_engine: EngineMaker =
        Box::new(|config| Box::new(AnyEngine::new(config, Timing::default(), [0; 32])));
    let config = Config { founders: Vec::new(), ..config };
    let mut replayed =
        replay(config, make_engine, Box::new(Ignoring), Arc::new(MemoryDirectory::default()))?;
    replayed.recovery.on_data_lost();
    Ok(replayed)
}
