//! The replica's blocking work, as jobs for two workers.
//!
//! Each worker runs its jobs in order. They are apart so that no sync of the log waits for a
//! snapshot. After a job fails a worker runs no other, since a failed sync must not be retried.

use std::sync::Arc;

use bytes::Bytes;
use hedgerow_consensus::{MemberId, WriteId};
use hedgerow_disk::{Caching, Directory, DiskError, File, Log};

use crate::StateMachine;
use crate::snapshot::file::{self, Verified};
use crate::snapshot::{Frozen, Manifest, SnapshotId, Stored};

const DOWNLOAD_NAME: &str = "download.tmp";

/// A donor, and its name for a snapshot.
type Source = (MemberId, SnapshotId);

/// Work for the [`LogWorker`].
pub struct LogJob(pub(crate) LogTask);

pub(crate) enum LogTask {
    Append(WriteId, Vec<u8>),
    Trim(u64),
}

/// Work for the [`SnapshotWorker`].
pub struct SnapshotJob<M>(pub(crate) SnapshotTask<M>);

pub(crate) enum SnapshotTask<M> {
    Save(Frozen),
    Discard(Vec<SnapshotId>),
    ReadChunk { to: MemberId, snapshot: SnapshotId, offset: u64, len: usize },
    WriteChunk { offset: u64, bytes: Bytes },
    Install { id: SnapshotId, machine: M, source: Source },
}

/// The result of a job, to be handed back to the replica.
pub struct Completion<M>(pub(crate) Result<Done<M>, DiskError>);

pub(crate) enum Done<M> {
    Nothing,
    Synced,
    Saved(Stored),
    ChunkRead {
        to: MemberId,
        snapshot: SnapshotId,
        offset: u64,
        bytes: Bytes,
    },
    ChunkWritten,
    Installed(Box<M>, Stored, Manifest),
    /// The download was damaged, and the machine is as it was.
    Refused(Box<M>, Source),
}

fn unless_failed<M>(
    failed: &mut bool,
    job: impl FnOnce() -> Result<Done<M>, DiskError>,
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
            LogTask::Append(write, frame) => {
                assert_eq!(self.log.append(&frame)?, write.0, "frames are written in order");
                Ok(Done::Synced)
            }
            LogTask::Trim(keep_from) => self.log.trim(keep_from).map(|()| Done::Nothing),
        })
    }
}

/// Saves, serves, downloads and installs snapshots.
pub struct SnapshotWorker {
    directory: Arc<dyn Directory>,
    download: Option<Box<dyn File>>,
    failed: bool,
}

impl SnapshotWorker {
    pub(crate) fn new(directory: Arc<dyn Directory>) -> Self {
        Self { directory, download: None, failed: false }
    }

    /// Blocks until the job is done.
    pub fn run<M: StateMachine>(&mut self, job: SnapshotJob<M>) -> Completion<M> {
        let (directory, download) = (&*self.directory, &mut self.download);
        unless_failed(&mut self.failed, || match job.0 {
            SnapshotTask::Save((id, manifest, body)) => {
                Ok(Done::Saved(Stored { id, size: file::save(directory, id, &manifest, body)? }))
            }
            SnapshotTask::Discard(ids) => {
                ids.iter().try_for_each(|id| directory.remove(&id.name()))?;
                Ok(Done::Nothing)
            }
            SnapshotTask::ReadChunk { to, snapshot, offset, len } => {
                let mut bytes = vec![0; len];
                directory.open(&snapshot.name(), Caching::Cached)?.read_at(offset, &mut bytes)?;
                Ok(Done::ChunkRead { to, snapshot, offset, bytes: bytes.into() })
            }
            SnapshotTask::WriteChunk { offset, bytes } => {
                if offset == 0 {
                    *download = Some(directory.create(DOWNLOAD_NAME, Caching::Cached)?);
                }
                let draft = download.as_deref_mut().expect("chunks are written in order");
                file::append(draft, offset, &bytes).map(|()| Done::ChunkWritten)
            }
            SnapshotTask::Install { id, machine, source } => install(
                directory,
                download.take().expect("a download has chunks"),
                id,
                machine,
                source,
            ),
        })
    }
}

fn install<M: StateMachine>(
    directory: &dyn Directory,
    mut draft: Box<dyn File>,
    id: SnapshotId,
    mut machine: M,
    source: Source,
) -> Result<Done<M>, DiskError> {
    let verified = match Verified::open(directory, DOWNLOAD_NAME, id.position) {
        Err(damage @ DiskError::Damaged { .. }) => {
            tracing::warn!("refused a peer's snapshot: {damage}");
            return Ok(Done::Refused(machine.into(), source));
        }
        other => other?,
    };
    let stored = Stored { id, size: verified.size };
    let manifest = verified.restore(&mut machine)?;
    file::publish(directory, DOWNLOAD_NAME, &mut *draft, id)?;
    Ok(Done::Installed(machine.into(), stored, manifest))
}
