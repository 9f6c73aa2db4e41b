//! The blocking work on the store.

use std::io::{Cursor, Read};

use bytes::Bytes;
use hedgerow_consensus::Position;
use hedgerow_disk::DiskError;
use hedgerow_store::{Changes, Checkpoint, Checkpointer, Error};

use super::{ChunkId, Frozen, Manifest, note};
use crate::audit::{Digester, Finding};
use crate::storage::{Done, unless_failed};
use crate::wire::Nonce;
use crate::{Completion, Fault, StateMachine};

/// Work for the [`SnapshotWorker`].
pub struct SnapshotJob<M>(pub(crate) SnapshotTask<M>);

pub(crate) enum SnapshotTask<M> {
    Save(Frozen),
    /// Freeing much memory, or the last use of a file, takes too long for the replica's thread.
    Release(Box<dyn Send>),
    /// With what the whole copy must be, if its donor may lie.
    WriteChunk(ChunkId, Bytes, Option<Finding>),
    EndImport,
    Install(M),
}

pub(crate) enum SnapshotDone<M> {
    Saved(Checkpoint, Position, Changes),
    /// With the copy's position, if it is now whole.
    ChunkWritten(Nonce, Option<Position>),
    /// The chunks do not make up a store.
    Refused(Nonce),
    Installed(Box<M>, Checkpoint, Box<Manifest>),
    NoRoomToSave(Frozen),
    NoRoomToImport,
    NoRoomToInstall(Box<M>),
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
            SnapshotTask::Save(frozen) => return self.save(frozen).map(Some),
            SnapshotTask::WriteChunk(ChunkId { transfer, index }, bytes, expected) => {
                return match self.write_chunk(index, &bytes, expected) {
                    Err(refusal @ Error::BadTransfer(_)) => {
                        tracing::warn!("refused a peer's checkpoint: {refusal}");
                        Ok(Some(SnapshotDone::Refused(transfer)))
                    }
                    Err(error) if error.is_disk_full() => Ok(Some(SnapshotDone::NoRoomToImport)),
                    whole_at => Ok(Some(SnapshotDone::ChunkWritten(transfer, whole_at?))),
                };
            }
            SnapshotTask::Install(machine) => return self.install(machine).map(Some),
            SnapshotTask::Release(garbage) => drop(garbage),
            SnapshotTask::EndImport => self.store.discard_import()?,
        }
        Ok(None)
    }

    fn save<M>(&mut self, mut frozen: Frozen) -> Result<SnapshotDone<M>, Fault> {
        // The state cannot be frozen again if the disk turns out to be full.
        let mut note = Vec::new();
        let unreadable =
            |cause| DiskError::io("read the snapshot for", self.latest().path(), cause);
        frozen.note.read_to_end(&mut note).map_err(unreadable)?;
        match self.store.save(&frozen.changes, &mut &note[..], frozen.replay_from) {
            Ok(()) => {
                Ok(SnapshotDone::Saved(self.latest().clone(), frozen.position, frozen.changes))
            }
            Err(error) if error.is_disk_full() => Ok(SnapshotDone::NoRoomToSave(Frozen {
                note: Box::new(Cursor::new(note)),
                ..frozen
            })),
            Err(error) => Err(error.into()),
        }
    }

    fn write_chunk(
        &mut self,
        index: u64,
        bytes: &[u8],
        expected: Option<Finding>,
    ) -> Result<Option<Position>, Error> {
        if index == 0 {
            self.store.begin_import()?;
        }
        self.store.import(bytes)?;
        let copy = self.store.imported();
        if let Some((copy, expected)) = copy.clone().zip(expected)
            && !Digester::confirms(copy, expected)?
        {
            return Err(Error::BadTransfer("it is not what the members have signed"));
        }
        let manifest = copy.map(|copy| note::read_manifest(&mut copy.note()));
        let manifest =
            manifest.transpose().map_err(|_| Error::BadTransfer("its note is unknown"))?;
        Ok(manifest.map(|manifest| manifest.position))
    }

    /// The copy covers more than the last checkpoint here, so the same log completes it.
    fn install<M: StateMachine>(&mut self, mut machine: M) -> Result<SnapshotDone<M>, Fault> {
        match self.store.install(self.latest().replay_from()) {
            Err(error) if error.is_disk_full() => {
                return Ok(SnapshotDone::NoRoomToInstall(machine.into()));
            }
            installed => installed?,
        }
        let manifest = note::restore(self.latest(), &mut machine)?.expect("its note has been read");
        Ok(SnapshotDone::Installed(machine.into(), self.latest().clone(), manifest.into()))
    }
}
