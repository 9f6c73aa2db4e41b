//! Trying a member's recovery without its state machine.

use std::io::{self, Read};
use std::sync::Arc;

use hedgerow_consensus::LogPosition;
use hedgerow_disk::{Directory, DryRun, Log};
use hedgerow_machine::{Context, LogTime, StateMachine};
use hedgerow_store::{Checkpoint, Checkpointer};

use super::open::{Replayed, replay};
use crate::config::Config;
use crate::error::Fault;
use crate::ordering::EngineMaker;
use crate::storage::open_store;

/// What a member's files hold.
pub struct Checked {
    /// Its last checkpoint, every block of which is whole.
    pub checkpoint: Checkpoint,
    /// That checkpoint's position.
    pub checkpointed: LogPosition,
    /// How far its log leads on from there.
    pub recoverable: LogPosition,
    /// Each path and offset that the next start would repair: a write that a crash tore, or one
    /// copy of what is kept twice.
    pub repairs: Vec<(String, u64)>,
}

/// A state machine that does nothing.
pub(super) struct Ignoring;

impl StateMachine for Ignoring {
    fn apply(&mut self, _: &[u8], _: &mut Context) -> Vec<u8> {
        Vec::new()
    }

    fn query(&self, _: &[u8], _: LogTime) -> Vec<u8> {
        Vec::new()
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(io::empty())
    }

    fn restore(&mut self, _: &mut dyn Read) -> io::Result<()> {
        Ok(())
    }
}

/// Reads all that a member's next start or any later read could need, and changes nothing.
/// Returns `None` if the member has stored nothing yet.
pub fn check(
    config: Config,
    make_engine: EngineMaker,
    directory: Arc<dyn Directory>,
) -> Result<Option<Checked>, Fault> {
    let dry_run = DryRun::new(directory);
    let directory: Arc<dyn Directory> = Arc::new(dry_run.clone());
    if !Log::exists(&*directory)? {
        // Opening reports a store whose log is lost.
        let has_store = Checkpointer::exists(&*directory)?;
        return has_store
            .then(|| open_store(&directory, config.hash_key))
            .transpose()
            .map(|_| None);
    }
    let Replayed { recovery, store, .. } =
        replay(config, make_engine, Box::new(Ignoring), directory)?;
    store.latest().verify()?;
    Ok(Some(Checked {
        checkpoint: store.latest().clone(),
        checkpointed: recovery.checkpointed(),
        recoverable: recovery.delivered(),
        repairs: dry_run.overwritten(),
    }))
}
