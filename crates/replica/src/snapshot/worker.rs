//! The blocking work on the store.

use bytes::Bytes;
use hedgerow_consensus::Position;
use hedgerow_store::{Changes, Checkpoint, Checkpointer, Error};

use super::{Frozen, Manifest, note};
use crate::storage::{Done, unless_failed};
use crate::wire::Nonce;
use crate::{Completion, Fault, StateMachine};

/// Work for the [`SnapshotWorker`].
pub struct SnapshotJob<M>(pub(crate) SnapshotTask<M>);

pub(crate) enum SnapshotTask<M> {
    Save(Frozen),
    /// Freeing much memory, or the last use of a file, takes too long for the replica's thread.
    Release(Box<dyn Send>),
    WriteChunk {
        transfer: Nonce,
        index: u64,
        bytes: Bytes,
    },
    EndImport,
    Install(M),
}

pub(crate) enum SnapshotDone<M> {
    Saved(Checkpoint, Position, Changes),
    /// With the copy's position, if it is now whole.
    ChunkWritten(Nonce, Option<Position>),
    /// The chunks do not make up a store.
    Refused(Nonce),
    Installed(Box<M>, Checkpoint, Manifest),
}

/// Saves, downloads and installs checkpoints.
pub struct SnapshotWorker {
    store: Checkpointer,
    failed: bool,
}

impl SnapshotWorker {
    pub(crate) fn new(store: Checkpointer) -> Self {
        Self { store, failed: false }
    }

    fn latest(&self) -> &Checkpoint {
        self.store.latest()
    }

    /// Blocks until the job is done.
    pub fn run<M: StateMachine>(&mut self, job: SnapshotJob<M>) -> Completion<M> {
        let mut failed = self.failed;
        let done = |done: Option<_>| done.map_or(Done::Nothing, Done::Snapshot);
        let completion = unless_failed(&mut failed, || self.carry_out(job.0).map(done));
        self.failed = failed;
        completion
    }

    fn carry_out<M: StateMachine>(
        &mut self,
        task: SnapshotTask<M>,
    ) -> Result<Option<SnapshotDone<M>>, Fault> {
        match task {
            SnapshotTask::Save(Frozen { position, replay_from, changes, mut note }) => {
                self.store.save(&changes, &mut note, replay_from)?;
                return Ok(Some(SnapshotDone::Saved(self.latest().clone(), position, changes)));
            }
            SnapshotTask::WriteChunk { transfer, index, bytes } => {
                return match self.write_chunk(index, &bytes) {
                    Err(refusal @ Error::BadTransfer(_)) => {
                        tracing::warn!("refused a peer's checkpoint: {refusal}");
                        Ok(Some(SnapshotDone::Refused(transfer)))
                    }
                    whole_at => Ok(Some(SnapshotDone::ChunkWritten(transfer, whole_at?))),
                };
            }
            SnapshotTask::Install(machine) => return self.install(machine).map(Some),
            SnapshotTask::Release(garbage) => drop(garbage),
            SnapshotTask::EndImport => self.store.discard_import()?,
        }
        Ok(None)
    }

    fn write_chunk(&mut self, index: u64, bytes: &[u8]) -> Result<Option<Position>, Error> {
        if index == 0 {
            self.store.begin_import()?;
        }
        let manifest = self.store.import(bytes)?.map(|mut note| note::read_manifest(&mut note));
        let manifest =
            manifest.transpose().map_err(|_| Error::BadTransfer("its note is unknown"))?;
        Ok(manifest.map(|manifest| manifest.position))
    }

    /// The copy covers more than the last checkpoint here, so the same log completes it.
    fn install<M: StateMachine>(&mut self, mut machine: M) -> Result<SnapshotDone<M>, Fault> {
        self.store.install(self.latest().replay_from())?;
        let manifest = note::restore(self.latest(), &mut machine)?.expect("its note has been read");
        Ok(SnapshotDone::Installed(machine.into(), self.latest().clone(), manifest))
    }
}
