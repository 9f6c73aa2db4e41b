//! Opening the store, saving a state to it, and restoring a machine from it.

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read};
use std::sync::Arc;

use hedgerow_consensus::LogPosition;
use hedgerow_disk::{Directory, DiskError, Log};
use hedgerow_machine::{StateMachine, Version};
use hedgerow_store::{Changes, Checkpoint, Checkpointer, Options, Patch, ShrinkProgress, Slack};

use crate::error::Fault;
use crate::protocol::{Manifest, ManifestError, read_manifest};

/// A state that is yet to be saved.
pub(crate) struct Frozen {
    pub(crate) position: LogPosition,
    /// The first frame of the log that a restart from this state needs.
    pub(crate) replay_from: u64,
    pub(crate) changes: Changes,
    pub(crate) metadata: Box<dyn Read + Send>,
}

/// Why a checkpoint is written anew.
pub(crate) enum Rewrite {
    /// To put sound blocks in the place of damaged ones.
    Patch(Vec<Patch>),
    /// To take one step towards a smaller file.
    Shrink { slack: Slack, step_bytes: u64 },
}

/// What a [`Rewrite`] has come to.
pub(crate) enum RewriteOutcome {
    Patched,
    Shrunk(ShrinkProgress),
    /// It has met a full disk or further damage, and has changed nothing.
    Failed,
}

/// A job that changes which checkpoint is the latest.
pub(crate) enum CheckpointTask {
    Save(Frozen),
    Rewrite(Rewrite),
    /// Makes the snapshot that has been downloaded the latest, and restores the machine from it.
    Install {
        machine: Box<dyn StateMachine>,
        supported: Version,
    },
}

/// What became of a [`CheckpointTask`].
pub(crate) enum CheckpointDone {
    Saved {
        checkpoint: Checkpoint,
        position: LogPosition,
        changes: Changes,
    },
    NoRoomToSave(Frozen),
    /// The changes lead through a damaged block.
    NotSaved,
    Rewritten(Checkpoint, RewriteOutcome),
    Installed {
        machine: Box<dyn StateMachine>,
        checkpoint: Checkpoint,
        manifest: Box<Manifest>,
    },
}

impl CheckpointTask {
    pub(super) fn run(self, store: &mut Checkpointer) -> Result<CheckpointDone, Fault> {
        match self {
            Self::Save(frozen) => save(store, frozen),
            Self::Rewrite(how) => rewrite(store, how),
            Self::Install { machine, supported } => install(store, machine, supported),
        }
    }
}

fn save(store: &mut Checkpointer, mut frozen: Frozen) -> Result<CheckpointDone, Fault> {
    // The state cannot be frozen again if the disk turns out to be full.
    let mut metadata = Vec::new();
    let unreadable = |cause| DiskError::io("read the snapshot for", store.latest().path(), cause);
    frozen.metadata.read_to_end(&mut metadata).map_err(unreadable)?;
    let mut attempt = || store.save(&frozen.changes, &mut &metadata[..], frozen.replay_from);
    // An unreadable page anywhere in the file spoils an attempt, although the changes may not lead through it.
    match attempt().or_else(|error| if error.is_damage() { attempt() } else { Err(error) }) {
        Ok(()) => Ok(CheckpointDone::Saved {
            checkpoint: store.latest().clone(),
            position: frozen.position,
            changes: frozen.changes,
        }),
        Err(error) if error.is_disk_full() => {
            let metadata = Box::new(Cursor::new(metadata));
            Ok(CheckpointDone::NoRoomToSave(Frozen { metadata, ..frozen }))
        }
        Err(error) if error.is_damage() => Ok(CheckpointDone::NotSaved),
        Err(error) => Err(error.into()),
    }
}

fn rewrite(store: &mut Checkpointer, how: Rewrite) -> Result<CheckpointDone, Fault> {
    let outcome = match how {
        Rewrite::Patch(patches) => store.patch(&patches).map(|()| RewriteOutcome::Patched),
        Rewrite::Shrink { slack, step_bytes } => {
            store.shrink(slack, step_bytes).map(RewriteOutcome::Shrunk)
        }
    };
    let outcome = match outcome {
        Err(error) if error.is_disk_full() || error.is_damage() => RewriteOutcome::Failed,
        outcome => outcome?,
    };
    Ok(CheckpointDone::Rewritten(store.latest().clone(), outcome))
}

/// The snapshot covers more than the last checkpoint here, so the same log completes it.
fn install(
    store: &mut Checkpointer,
    mut machine: Box<dyn StateMachine>,
    supported: Version,
) -> Result<CheckpointDone, Fault> {
    store.install(store.latest().replay_from())?;
    let manifest = restore(store.latest(), &mut *machine, supported)?.into();
    Ok(CheckpointDone::Installed { machine, checkpoint: store.latest().clone(), manifest })
}

/// Opens the store. It is made before the log, and has metadata only after that exists. So neither
/// can be lost unseen.
pub(crate) fn open_store(
    directory: &Arc<dyn Directory>,
    hash_key: [u8; 16],
) -> Result<Checkpointer, Fault> {
    let missing =
        |what| DiskError::damaged(directory.path(""), format!("{what} is missing")).into();
    let has_log = Log::exists(&**directory)?;
    if has_log && !Checkpointer::exists(&**directory)? {
        return Err(missing("store.trie"));
    }
    let mut options = Options::default();
    options.hash_key = Some(hash_key);
    let store = Checkpointer::open(directory.clone(), &options)?;
    if has_log || store.latest().note_bytes() == 0 { Ok(store) } else { Err(missing("the log")) }
}

/// Reads the manifest at the start of the `metadata` of `checkpoint`.
pub(super) fn manifest_of(
    checkpoint: &Checkpoint,
    metadata: &mut impl Read,
    supported: Version,
) -> Result<Manifest, Fault> {
    read_manifest(metadata, supported).map_err(|error| match error {
        ManifestError::UnknownVersion(needed) => Fault::UnknownVersion { needed, supported },
        ManifestError::Unreadable(cause) => unrestorable(checkpoint, cause),
    })
}

fn unrestorable(checkpoint: &Checkpoint, cause: io::Error) -> Fault {
    // The machine may have wrapped the error of a damaged block in any way.
    let damage =
        io::copy(&mut checkpoint.note(), &mut io::sink()).err().and_then(|it| it.downcast().ok());
    damage
        .unwrap_or_else(|| {
            DiskError::io("restore the state machine from", checkpoint.path(), cause)
        })
        .into()
}

/// Puts `machine` into the state of `checkpoint`. A store's first checkpoint has no metadata, and
/// stands for a blank machine.
pub(crate) fn restore(
    checkpoint: &Checkpoint,
    machine: &mut dyn StateMachine,
    supported: Version,
) -> Result<Manifest, Fault> {
    let mut manifest = Manifest::default();
    if checkpoint.note_bytes() > 0 {
        let mut metadata = checkpoint.note();
        manifest = manifest_of(checkpoint, &mut metadata, supported)?;
        machine.restore(&mut metadata).map_err(|cause| unrestorable(checkpoint, cause))?;
    }
    let mut names = BTreeSet::new();
    for (name, table) in machine.tables() {
        assert!(names.insert(name), "the state machine has two tables called {name}");
        *table = checkpoint.table(name);
    }
    Ok(manifest)
}
