//! The blocking work on the log.

use hedgerow_consensus::WriteId;
use hedgerow_disk::{DiskError, Log};

use super::skip_file::SkipFile;
use crate::protocol::SkipRecord;

/// A job for the log's worker.
pub(crate) enum LogTask {
    /// Writes a frame and syncs it.
    Append { write: WriteId, frame: Vec<u8> },
    /// Lets go of the frames before that one.
    Trim { keep_from: u64 },
    /// Replaces the file of skips, and syncs it.
    SaveSkips(SkipFile, SkipRecord),
}

/// What became of such a job.
pub(crate) enum LogDone {
    Synced,
    SkipsSaved(SkipRecord),
    /// The disk is full, so the task must be given again later.
    NoRoom(LogTask),
}

impl LogTask {
    pub(super) fn run(self, log: &mut Log) -> Result<Option<LogDone>, DiskError> {
        match self {
            Self::Append { write, ref frame } => match log.append(frame) {
                Err(error) if error.is_disk_full() => Ok(Some(LogDone::NoRoom(self))),
                sequence => {
                    assert_eq!(sequence?, write.0, "frames are written in order");
                    Ok(Some(LogDone::Synced))
                }
            },
            Self::Trim { keep_from } => log.trim(keep_from).map(|()| None),
            Self::SaveSkips(ref file, ref record) => match file.write(record) {
                Err(error) if error.is_disk_full() => Ok(Some(LogDone::NoRoom(self))),
                outcome => outcome.map(|()| Some(LogDone::SkipsSaved(record.clone()))),
            },
        }
    }
}
