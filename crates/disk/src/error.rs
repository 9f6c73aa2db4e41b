use std::io;

/// Why storage failed. Every variant names the file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DiskError {
    /// The operating system refused.
    #[error("cannot {action} {path}: {cause}")]
    #[non_exhaustive]
    Io {
        /// The verb that failed.
        action: &'static str,
        /// The file or directory.
        path: String,
        /// The system's reason.
        cause: io::Error,
    },
    /// Data that had been synced is wrong or gone.
    #[error("{path} is damaged: {reason}")]
    #[non_exhaustive]
    Damaged {
        /// The file or directory.
        path: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The file is whole, but in a format that this release does not know.
    #[error("{path} has format version {found}, and this release reads version {supported}")]
    #[non_exhaustive]
    UnknownVersion {
        /// The file.
        path: String,
        /// The version in the file.
        found: u32,
        /// The version that this release writes.
        supported: u32,
    },
    /// Another process has the directory open.
    #[error("{path} is locked by another running process")]
    #[non_exhaustive]
    Locked {
        /// The directory.
        path: String,
    },
}

impl DiskError {
    /// Reports damage to `path`.
    #[doc(hidden)]
    pub fn damaged(path: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), reason: reason.into() }
    }

    /// Whether a write found no room. Unlike a failed sync, it may be tried again.
    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { action, cause, .. }
            if !action.starts_with("sync") && matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    /// Whether stored data is wrong, gone or unreadable.
    #[doc(hidden)]
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Io { action, cause, .. } => {
                *action == "read" && cause.raw_os_error() == Some(libc::EIO)
            }
            other => matches!(other, Self::Damaged { .. }),
        }
    }

    /// Reports that `action` failed on `path`.
    #[doc(hidden)]
    pub fn io(action: &'static str, path: impl Into<String>, cause: io::Error) -> Self {
        Self::Io { action, path: path.into(), cause }
    }
}
