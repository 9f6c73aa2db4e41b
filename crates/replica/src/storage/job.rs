//! Jobs, and the workers that run them.
//!
//! Each worker runs its jobs in order. They are apart so that no sync of the log waits for a
//! checkpoint. After a job fails a worker runs no other, since a failed sync must not be retried.
//! A write that only found the disk full is no such failure, and neither is a damaged block.

use hedgerow_disk::Log;
use hedgerow_store::Checkpointer;

use super::checkpoint::{CheckpointDone, CheckpointTask};
use super::digest::{DigestProgress, Digester};
use super::log::{LogDone, LogTask};
use super::slow::{BuiltReply, ReplyTask};
use super::transfer::{ChunkToRead, ImportTask, TransferDone};
use super::upkeep::{UpkeepDone, UpkeepTask};
use crate::error::Fault;

/// Which kind of worker must run a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WorkerKind {
    /// Writes and syncs the log. Every write waits for it.
    Log,
    /// Saves, downloads and installs checkpoints.
    Store,
    /// Reads checkpoints, so that transfers and consistency checks go on while others are saved.
    Reader,
    /// Builds slow replies. Their order does not matter, so a host may have any number of these workers, for
    /// all its groups.
    Replies,
}

/// What a job does.
pub(crate) enum Task {
    Log(LogTask),
    Checkpoint(CheckpointTask),
    Import(ImportTask),
    /// Drops the value. Freeing much memory, or the last use of a file, takes too long for the
    /// replica's thread.
    Release(Box<dyn Send>),
    ReadChunk(ChunkToRead),
    Digest(Box<Digester>),
    Upkeep(UpkeepTask),
    Reply(Box<ReplyTask>),
}

/// Blocking work, which must run after the earlier jobs of its worker.
pub struct Job(pub(crate) Task);

impl Job {
    /// The worker that must run it.
    pub fn worker(&self) -> WorkerKind {
        match self.0 {
            Task::Log(_) => WorkerKind::Log,
            Task::Checkpoint(_) | Task::Import(_) | Task::Release(_) => WorkerKind::Store,
            Task::ReadChunk(_) | Task::Digest(_) | Task::Upkeep(_) => WorkerKind::Reader,
            Task::Reply(_) => WorkerKind::Replies,
        }
    }

    /// For a slow reply, the name of its queue. Different queues should not share their workers.
    pub fn queue(&self) -> Option<&'static str> {
        if let Task::Reply(task) = &self.0 { Some(task.reply.queue()) } else { None }
    }

    /// Whether a member does it from time to time even when nothing happens.
    pub fn is_routine(&self) -> bool {
        matches!(
            self.0,
            Task::Upkeep(UpkeepTask::Scrub { .. } | UpkeepTask::RefillReserve(_))
                | Task::Log(LogTask::Scrub { .. })
        )
    }

    /// Whether it saves a checkpoint.
    pub fn is_checkpoint(&self) -> bool {
        matches!(self.0, Task::Checkpoint(CheckpointTask::Save(_)))
    }

    /// How much it appends to the log.
    pub fn log_bytes(&self) -> usize {
        if let Task::Log(LogTask::Append { frame, .. }) = &self.0 { frame.len() } else { 0 }
    }
}

/// What a job has done.
pub(crate) enum Done {
    Nothing,
    Log(LogDone),
    Transfer(TransferDone),
    Checkpoint(CheckpointDone),
    Digest(DigestProgress),
    Upkeep(UpkeepDone),
    Reply(BuiltReply),
}

/// The result of a job, to be handed back to the replica.
pub struct Completion(pub(crate) Result<Done, Fault>);

/// What a worker has to itself.
enum Resource {
    Log(Box<Log>),
    Store(Box<Checkpointer>),
    Nothing(WorkerKind),
}

/// Runs the jobs of one [`WorkerKind`], on any thread.
pub struct Worker {
    resource: Resource,
    has_failed: bool,
}

impl Worker {
    /// A replica's workers, in the order of their kinds.
    pub(crate) fn all(log: Log, store: Checkpointer) -> [Self; 3] {
        let reader = Resource::Nothing(WorkerKind::Reader);
        [Resource::Log(log.into()), Resource::Store(store.into()), reader]
            .map(|resource| Self { resource, has_failed: false })
    }

    /// One more worker that builds slow replies.
    pub fn for_replies() -> Self {
        Self { resource: Resource::Nothing(WorkerKind::Replies), has_failed: false }
    }

    /// Which jobs it runs.
    pub fn kind(&self) -> WorkerKind {
        match self.resource {
            Resource::Log(_) => WorkerKind::Log,
            Resource::Store(_) => WorkerKind::Store,
            Resource::Nothing(kind) => kind,
        }
    }

    /// Blocks until the job is done.
    pub fn run(&mut self, job: Job) -> Completion {
        let result = if self.has_failed { Ok(Done::Nothing) } else { self.carry_out(job.0) };
        self.has_failed |= result.is_err();
        Completion(result)
    }

    fn carry_out(&mut self, task: Task) -> Result<Done, Fault> {
        Ok(match (task, &mut self.resource) {
            (Task::Log(task), Resource::Log(log)) => {
                task.run(log)?.map_or(Done::Nothing, Done::Log)
            }
            (Task::Checkpoint(task), Resource::Store(store)) => Done::Checkpoint(task.run(store)?),
            (Task::Import(task), Resource::Store(store)) => {
                task.run(store)?.map_or(Done::Nothing, Done::Transfer)
            }
            (Task::Release(garbage), _) => {
                drop(garbage);
                Done::Nothing
            }
            (Task::ReadChunk(chunk), _) => Done::Transfer(chunk.read()),
            (Task::Digest(digester), _) => Done::Digest(digester.run()),
            (Task::Upkeep(task), _) => Done::Upkeep(task.run()),
            (Task::Reply(task), _) => Done::Reply(task.run()),
            (Task::Log(_) | Task::Checkpoint(_) | Task::Import(_), _) => {
                unreachable!("the host has given a job to the wrong worker")
            }
        })
    }
}
