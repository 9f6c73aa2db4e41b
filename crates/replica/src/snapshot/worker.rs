//! The blocking work on the store.

use std::collections::BTreeMap;

use bytes::Bytes;
use hedgerow_consensus::{MemberId, Position};
use hedgerow_store::{Changes, Checkpoint, Checkpointer, Error, Export, Import};

use super::{Frozen, Manifest, note};
use crate::storage::{Done, unless_failed};
use crate::wire::Nonce;
use crate::{Completion, Fault, StateMachine};

/// Work for the [`SnapshotWorker`].
pub struct SnapshotJob<M>(pub(crate) SnapshotTask<M>);

pub(crate) enum SnapshotTask<M> {
    Save(Frozen),
    /// Freeing much memory, or the last use of a file, takes too long for the replica's thread.
    Release(Checkpoint, Option<Changes>),
    ReadChunk {
        to: MemberId,
        transfer: Nonce,
        index: u64,
        bytes_max: usize,
    },
    EndExport(MemberId),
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
    ChunkRead {
        to: MemberId,
        transfer: Nonce,
        index: u64,
        bytes: Bytes,
    },
    /// With the copy's position, if it is now whole.
    ChunkWritten(Nonce, Option<Position>),
    /// The chunks do not make up a store.
    Refused(Nonce),
    Installed(Box<M>, Checkpoint, Manifest),
}

/// Saves, serves, downloads and installs checkpoints.
pub struct SnapshotWorker {
    store: Checkpointer,
    exports: BTreeMap<MemberId, Export>,
    import: Option<Import>,
    failed: bool,
}

impl SnapshotWorker {
    pub(crate) fn new(store: Checkpointer) -> Self {
        Self { store, exports: BTreeMap::new(), import: None, failed: false }
    }

    /// The last checkpoint that is durable.
    pub fn latest(&self) -> &Checkpoint {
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
            SnapshotTask::ReadChunk { to, transfer, index, bytes_max } => {
                let bytes = self.read_chunk(to, index, bytes_max)?;
                return Ok(bytes.map(|bytes| SnapshotDone::ChunkRead {
                    to,
                    transfer,
                    index,
                    bytes,
                }));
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
            SnapshotTask::Release(checkpoint, changes) => drop((checkpoint, changes)),
            SnapshotTask::EndExport(to) => drop(self.exports.remove(&to)),
            SnapshotTask::EndImport => self.import.take().map_or(Ok(()), Import::discard)?,
        }
        Ok(None)
    }

    fn read_chunk(
        &mut self,
        to: MemberId,
        index: u64,
        bytes: usize,
    ) -> Result<Option<Bytes>, Error> {
        if index == 0 {
            self.exports.insert(to, Export::new(self.latest().clone()));
        }
        let Some(export) = self.exports.get_mut(&to) else { return Ok(None) };
        let chunk = export.next_chunk(self.store.latest(), bytes)?;
        if export.is_done() {
            self.exports.remove(&to);
        }
        Ok(Some(chunk.into()))
    }

    fn write_chunk(&mut self, index: u64, bytes: &[u8]) -> Result<Option<Position>, Error> {
        if index == 0 {
            self.import = Some(self.store.import()?);
        }
        let import = self.import.as_mut().expect("chunks are written in order");
        if !import.feed(bytes)? {
            return Ok(None);
        }
        Ok(Some(note::open(&import.checkpoint())?.0.position))
    }

    /// The copy covers more than the last checkpoint here, so the same log completes it.
    fn install<M: StateMachine>(&mut self, mut machine: M) -> Result<SnapshotDone<M>, Fault> {
        let import = self.import.take().expect("only a whole download is installed");
        self.store.install(import, self.latest().replay_from())?;
        let manifest = note::restore(self.latest(), &mut machine)?.expect("its note has been read");
        Ok(SnapshotDone::Installed(machine.into(), self.latest().clone(), manifest))
    }
}
