//! The replica's blocking work, as jobs for workers.
//!
//! Each worker runs its jobs in order. They are apart so that no sync of the log waits for a
//! checkpoint. After a job fails a worker runs no other, since a failed sync must not be retried.
//! A write that only found the disk full is no such failure: the job comes back.

use hedgerow_consensus::WriteId;
use hedgerow_disk::Log;

use crate::Fault;
use crate::audit::{Digested, Digester};
use crate::snapshot::{ChunkRead, ChunkToRead, SnapshotDone};

/// Work for the [`LogWorker`].
pub struct LogJob(pub(crate) LogTask);

impl LogJob {
    /// How much it writes.
    pub fn bytes(&self) -> usize {
        if let LogTask::Append(_, frame) = &self.0 { frame.len() } else { 0 }
    }
}

pub(crate) enum LogTask {
    Append(WriteId, Vec<u8>),
    Trim(u64),
}

/// Work that only reads a checkpoint, and needs no worker's state.
pub struct ReadJob {
    pub(crate) task: ReadTask,
    /// About how much to read.
    pub(crate) bytes: usize,
}

pub(crate) enum ReadTask {
    Upload(ChunkToRead),
    Audit(Box<Digester>),
}

impl ReadJob {
    /// Blocks until the job is done.
    pub fn run<M>(self) -> Completion<M> {
        let done = match self.task {
            ReadTask::Upload(chunk) => chunk.read(self.bytes).map(Done::ChunkRead),
            ReadTask::Audit(digester) => digester.run(self.bytes).map(Done::Digested),
        };
        Completion(done.map_err(Into::into))
    }
}

/// The result of a job, to be handed back to the replica.
pub struct Completion<M>(pub(crate) Result<Done<M>, Fault>);

pub(crate) enum Done<M> {
    Nothing,
    Synced,
    NoRoom(LogJob),
    Snapshot(SnapshotDone<M>),
    ChunkRead(ChunkRead),
    Digested(Digested),
}

pub(crate) fn unless_failed<M>(
    failed: &mut bool,
    job: impl FnOnce() -> Result<Done<M>, Fault>,
) -> Completion<M> {
    let result = if *failed { Ok(Done::Nothing) } else { job() };
    *failed |= result.is_err();
    Completion(result)
}

/// Writes and syncs the log.
pub struct LogWorker {
    log: Log,
    failed: bool,
}

impl LogWorker {
    pub(crate) fn new(log: Log) -> Self {
        Self { log, failed: false }
    }

    /// Blocks until the job is done.
    pub fn run<M>(&mut self, job: LogJob) -> Completion<M> {
        unless_failed(&mut self.failed, || match job.0 {
            LogTask::Append(write, ref frame) => match self.log.append(frame) {
                Err(error) if error.is_disk_full() => Ok(Done::NoRoom(job)),
                sequence => {
                    assert_eq!(sequence?, write.0, "frames are written in order");
                    Ok(Done::Synced)
                }
            },
            LogTask::Trim(keep_from) => Ok(self.log.trim(keep_from).map(|()| Done::Nothing)?),
        })
    }
}
