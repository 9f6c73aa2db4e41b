//! The blocking work on the log.

use hedgerow_consensus::WriteId;
use hedgerow_disk::{DiskError, Log};

use super::record_file::{AdmissionFile, FenceFile, LossFile, SkipFile};
use crate::protocol::{Admission, FenceReason, Loss, SkipRecord};

/// A job for the log's worker.
pub(crate) enum LogTask {
    /// Writes a frame and syncs it.
    Append { write: WriteId, frame: Vec<u8> },
    /// Lets go of the frames before that one.
    Trim { keep_from: u64 },
    /// Reads the frames from that one on.
    Scrub { from: u64 },
    /// Replaces the file of skips, and syncs it.
    SaveSkips(SkipFile, SkipRecord),
    /// Has the next start apply these losses as it replays the log.
    SaveLosses(LossFile, Vec<Loss>),
    /// Has the next start give up the log.
    SaveAdmission(AdmissionFile, Admission),
    /// Keeps every later start from doing so.
    SaveFence(FenceFile, FenceReason),
}

/// What became of such a job.
pub(crate) enum LogDone {
    Synced,
    SkipsSaved(SkipRecord),
    /// A file has been saved that only the next start acts on.
    SavedForRestart,
    /// A start would not find all that it needs.
    Damaged,
    /// The disk is full, so the task must be given again later.
    NoRoom(LogTask),
}

impl LogTask {
    pub(super) fn run(self, log: &mut Log) -> Result<Option<LogDone>, DiskError> {
        let outcome = match &self {
            Self::Append { write, frame } => log.append(frame).map(|sequence| {
                assert_eq!(sequence, write.0, "frames are written in order");
                Some(LogDone::Synced)
            }),
            Self::Trim { keep_from } => return log.trim(*keep_from).map(|()| None),
            Self::Scrub { from } => return Ok(scrub(log, *from)),
            Self::SaveSkips(file, record) => {
                file.write(record).map(|()| Some(LogDone::SkipsSaved(record.clone())))
            }
            Self::SaveLosses(file, losses) => {
                file.write(losses).map(|()| Some(LogDone::SavedForRestart))
            }
            Self::SaveAdmission(file, admission) => {
                file.write(admission).map(|()| Some(LogDone::SavedForRestart))
            }
            Self::SaveFence(file, reason) => file.write(reason).map(|()| None),
        };
        match outcome {
            Err(error) if error.is_disk_full() => Ok(Some(LogDone::NoRoom(self))),
            outcome => outcome,
        }
    }
}

/// It only reads, so a lack of descriptors or memory need not stop the member.
fn scrub(log: &Log, from: u64) -> Option<LogDone> {
    let is_whole =
        log.is_whole(from).inspect_err(|error| tracing::warn!(%error, "could not scrub the log"));
    matches!(is_whole, Ok(false)).then_some(LogDone::Damaged)
}
