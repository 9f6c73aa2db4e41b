use hedgerow_disk::DiskError;

use crate::{COMMAND_BYTES_MAX, Version};

/// Why a request got no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// No quorum answered in time. The request has had no effect and never will, so it is safe
    /// to send it again.
    #[error("no quorum answered in time; the command was not executed")]
    NotExecuted,
    /// The command left this member, but its result did not come back. It has taken effect once,
    /// or will, or never will; sending it again may run it twice.
    #[error("the outcome is unknown; the command may have taken effect, or may yet")]
    OutcomeUnknown,
    /// The request is over the size limit, and was not executed.
    #[error("the command is larger than {COMMAND_BYTES_MAX} bytes and was not executed")]
    TooLarge,
    /// The cluster runs HotStuff, and none of its client keys has signed the request.
    #[error(
        "this cluster runs only commands that are signed with one of its client keys, as \
         `hedgerow proxy` does; the command was not executed"
    )]
    Unsigned,
}

/// Why a replica cannot start, or must stop.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// Storage failed or is damaged.
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// The store refused for another reason.
    #[error(transparent)]
    Store(hedgerow_store::Error),
    /// The data directory was written by some other member.
    #[error("the data directory belongs to another member or another cluster")]
    ForeignData,
    /// The peers know this member by a disk that it no longer has, or by a later state of it.
    #[error(
        "this member's data was erased or rolled back, so it may have forgotten its promises \
         and must not vote"
    )]
    LostData,
    /// An audit found that a quorum has another state.
    #[error("this member's state differed from that of a quorum at position {0}")]
    Diverged(u64),
    /// A peer has other decisions than this member, at this position or before it.
    #[error(
        "the cluster's history has forked at or before position {0}, as happens when members go \
         on after their data was rolled back; either side may hold acknowledged writes"
    )]
    Forked(u64),
    /// The cluster runs under the rules of a later release.
    #[error(
        "the cluster is at version {0}, and this release knows versions up to {latest}; \
         install a later release", latest = Version::LATEST
    )]
    UnknownVersion(Version),
    /// The cluster has gone on without this member.
    #[error("this member was removed from its cluster")]
    Removed,
}

impl From<hedgerow_store::Error> for Fault {
    fn from(error: hedgerow_store::Error) -> Self {
        match error {
            hedgerow_store::Error::Disk(error) => Self::Disk(error),
            other => Self::Store(other),
        }
    }
}

impl Fault {
    /// Whether a write found no room.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Disk(error) if error.is_disk_full())
    }
}
