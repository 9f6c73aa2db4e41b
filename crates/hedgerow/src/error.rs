use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use hedgerow_disk::DiskError;
use hedgerow_machine::{RequestError, TableError};
use hedgerow_replica::Fault;
use hedgerow_settings::files::FileError;

/// Why a cluster could not be set up, or a node could not start or had to stop.
///
/// Each message is one line that names the cause. Where another error lies behind it,
/// [`source`](std::error::Error::source) gives that one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, a settings file or a key is wrong, or the data directory is not this member's,
    /// or is from a later release.
    #[error(transparent)]
    Settings(Cause),
    /// An address could not be bound, or a member could not be reached.
    #[error(transparent)]
    Network(Cause),
    /// Another process is using the data directory.
    #[error(transparent)]
    Locked(Cause),
    /// The operating system failed to read, write or sync a file.
    #[error(transparent)]
    Storage(Cause),
    /// Stored data is damaged or lost, or differs from a quorum's. The member must be replaced.
    #[error(transparent)]
    Data(Cause),
    /// A peer has another history than this member. Either may hold acknowledged writes, so the
    /// data must be kept until someone has chosen.
    #[error(transparent)]
    Forked(Cause),
    /// The cluster did not do what its administrator asked, and will not.
    #[error(transparent)]
    Refused(Cause),
    /// A request was sent and not answered. It has taken effect once, or will, or never will.
    #[error(transparent)]
    OutcomeUnknown(Cause),
    /// The cluster has gone on without this member.
    #[error("this member was removed from its cluster")]
    Removed,
    /// [`StateMachine::apply`](crate::StateMachine::apply) has panicked, and the node can now get past that. Start
    /// it again, with a machine in its initial state.
    #[error("this member must start again to get past a panic")]
    MustRestart,
    /// The node panicked, or the state machine did while it applied no command.
    #[error("the node stopped after a panic")]
    Panicked,
}

/// What lies behind an [`Error`]: a message for people, and the error that led to it, if any did.
#[derive(Clone, Debug)]
pub struct Cause {
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Cause {
    /// `source`, told in its own words.
    pub(crate) fn of(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { message: source.to_string(), source: Some(Arc::new(source)) }
    }

    /// `source`, told after what was being `attempted`.
    pub(crate) fn within(
        attempted: &str,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self { message: format!("{attempted}: {source}"), source: Some(Arc::new(source)) }
    }

    pub(crate) fn followed_by(self, advice: &str) -> Self {
        Self { message: self.message + advice, ..self }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self { message, source: None }
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl Error {
    pub(crate) fn settings(cause: impl Into<Cause>) -> Self {
        Self::Settings(cause.into())
    }

    pub(crate) fn network(cause: impl Into<Cause>) -> Self {
        Self::Network(cause.into())
    }

    pub(crate) fn data(cause: impl Into<Cause>) -> Self {
        Self::Data(cause.into())
    }

    pub(crate) fn refused(cause: impl Into<Cause>) -> Self {
        Self::Refused(cause.into())
    }

    pub(crate) fn outcome_unknown(cause: impl Into<Cause>) -> Self {
        Self::OutcomeUnknown(cause.into())
    }

    pub(crate) fn file(action: &str, path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| FileError::of(action, path)(cause).into()
    }

    pub(crate) fn from_fault(fault: impl Into<Fault>) -> Self {
        let fault = fault.into();
        let variant = match &fault {
            Fault::Disk(DiskError::Locked { .. }) => Self::Locked,
            Fault::Disk(DiskError::Io { .. }) | Fault::Store(TableError::Stopped(_)) => {
                Self::Storage
            }
            Fault::ForeignData
            | Fault::UnknownVersion { .. }
            | Fault::Disk(DiskError::UnknownVersion { .. }) => Self::Settings,
            Fault::Forked(_) => Self::Forked,
            Fault::Removed => return Self::Removed,
            Fault::MustRestart => return Self::MustRestart,
            _ => Self::Data,
        };
        variant(Cause::of(fault))
    }
}

impl From<RequestError> for Error {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::OutcomeUnknown => Self::OutcomeUnknown(Cause::of(error)),
            _ => Self::Refused(Cause::of(error)),
        }
    }
}

#[doc(hidden)]
impl From<FileError> for Error {
    fn from(FileError { message, cause }: FileError) -> Self {
        Self::Storage(Cause { message, source: cause.map(|cause| Arc::new(cause) as _) })
    }
}

/// Only keys are read through `?`; a failure to connect says to whom.
#[doc(hidden)]
impl From<hedgerow_net::NetError> for Error {
    fn from(error: hedgerow_net::NetError) -> Self {
        Self::Settings(Cause::of(error))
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

    #[test]
    fn the_operating_systems_error_is_among_the_sources() {
        let error = Error::file("read", "a.toml")(io::ErrorKind::PermissionDenied.into());
        let mut sources =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let kind = sources.find_map(|it| it.downcast_ref().map(io::Error::kind));
        assert_eq!(kind, Some(io::ErrorKind::PermissionDenied));
    }
}
