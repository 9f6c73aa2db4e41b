use std::io;
use std::path::PathBuf;

use hedgerow_disk::DiskError;
use hedgerow_replica::Fault;
use hedgerow_settings::files::FileError;

use crate::TableError;

/// Why a cluster could not be set up, or a node could not start or had to stop.
///
/// Each message is one line that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, a settings file or a key is wrong, or the data directory is not this member's,
    /// or is from a later release.
    #[error("{0}")]
    Settings(String),
    /// An address could not be bound, or a member could not be reached.
    #[error("{0}")]
    Network(String),
    /// Another process is using the data directory.
    #[error("{0}")]
    Locked(String),
    /// The operating system failed to read, write or sync a file.
    #[error("{0}")]
    Storage(String),
    /// Stored data is damaged or lost, or differs from a quorum's. The member must be replaced.
    #[error("{0}")]
    Data(String),
    /// A peer has another history than this member. Either may hold acknowledged writes, so the
    /// data must be kept until someone has chosen.
    #[error("{0}")]
    Forked(String),
    /// The cluster did not do what its administrator asked, and will not.
    #[error("{0}")]
    Refused(String),
    /// A request was sent and not answered. It has taken effect once, or will, or never will.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// The cluster has gone on without this member.
    #[error("this member was removed from its cluster")]
    Removed,
    /// The state machine or the node panicked.
    #[error("the node stopped after a panic")]
    Panicked,
}

impl Error {
    pub(crate) fn file(action: &str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| FileError::of(action, path)(cause).into()
    }

    pub(crate) fn from_fault(fault: impl Into<Fault>) -> Self {
        match fault.into() {
            Fault::Disk(locked @ DiskError::Locked { .. }) => Self::Locked(locked.to_string()),
            Fault::Disk(failure @ DiskError::Io { .. }) => Self::Storage(failure.to_string()),
            Fault::Store(failure @ TableError::Stopped(_)) => Self::Storage(failure.to_string()),
            wrong @ (Fault::ForeignData
            | Fault::UnknownVersion(_)
            | Fault::Disk(DiskError::UnknownVersion { .. })) => Self::Settings(wrong.to_string()),
            fork @ Fault::Forked(_) => Self::Forked(fork.to_string()),
            Fault::Removed => Self::Removed,
            other => Self::Data(other.to_string()),
        }
    }
}

impl From<crate::RequestError> for Error {
    fn from(error: crate::RequestError) -> Self {
        match error {
            crate::RequestError::OutcomeUnknown => Self::OutcomeUnknown(error.to_string()),
            _ => Self::Refused(error.to_string()),
        }
    }
}

#[doc(hidden)]
impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::Storage(error.0)
    }
}

/// Only keys are read through `?`; a failure to connect says to whom.
#[doc(hidden)]
impl From<hedgerow_net::NetError> for Error {
    fn from(error: hedgerow_net::NetError) -> Self {
        Self::Settings(error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The remedy for lost data is to replace the member, and this one only needs a restart.
    #[test]
    fn a_write_that_stops_the_store_is_not_lost_data() {
        let error = Error::from_fault(TableError::Stopped("no space".into()));
        assert!(matches!(error, Error::Storage(_)), "{error:?}");
    }
}
