//! How much of the cluster's shared room a caller may take. A read-only user gets only a part of
//! each limit, so that it cannot use up what writers need.

use hedgerow_machine::Version;

use crate::migration;

/// How much of each shared limit a caller may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Share {
    Whole,
    Reader,
}

impl Share {
    pub(crate) fn of(is_read_only: bool, version: Version) -> Self {
        if is_read_only && migration::limits_readers(version) { Self::Reader } else { Self::Whole }
    }

    /// The most that all callers may hold of `limit` after this one has taken its part.
    pub(crate) fn of_limit(self, limit: usize) -> usize {
        match self {
            Self::Whole => limit,
            Self::Reader => limit / 2,
        }
    }
}
