use hedgerow_disk::DiskError;
use hedgerow_machine::Version;

use crate::protocol::FenceReason;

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
    /// A consistency check found that a quorum has another state, and that may not simply be copied.
    #[error("this member's state differed from that of a quorum at position {0}")]
    Diverged(u64),
    /// A peer has other decisions than this member, at this position or before it.
    #[error(
        "the cluster's history has forked at or before position {0}, as happens when members go \
         on after their data was rolled back; either side may hold acknowledged writes"
    )]
    Forked(u64),
    /// The cluster runs under the rules of a later release. A member stops rather than guess at them.
    #[error(
        "the data is of cluster version {needed}, and this release supports versions up to {supported}; \
         install release {} or a later one", needed.first_release()
    )]
    UnknownVersion {
        /// The cluster's version.
        needed: Version,
        /// The highest that this release supports.
        supported: Version,
    },
    /// The state machine has panicked or has read a damaged block, and must go on from the last checkpoint. Or the
    /// member has lost its data, and its peers have taken it back.
    #[error("this member must start again with a new state machine, and replay its log")]
    MustRestart,
    /// The member has been salvaged without a command that its peers may yet apply.
    #[error(
        "this member has left out a command in order to be salvaged, so it must not take part again"
    )]
    Salvaged,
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

impl From<FenceReason> for Fault {
    fn from(reason: FenceReason) -> Self {
        match reason {
            FenceReason::Lost => Self::LostData,
            FenceReason::Diverged(position) => Self::Diverged(position),
            FenceReason::Forked(position) => Self::Forked(position),
        }
    }
}

impl Fault {
    /// Whether a write found no room.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Disk(error) if error.is_disk_full())
    }

    /// Whether a block has failed its checksum.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Disk(error) if error.is_damage())
    }
}

/// Something that no honest member would have sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent something that is forged")]
pub struct Forged;
