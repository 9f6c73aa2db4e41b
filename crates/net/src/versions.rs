//! Agreeing on a version with the other end of a connection.

use std::fmt;

/// The versions that one release can talk in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VersionRange {
    /// The lowest.
    pub oldest: u32,
    /// The highest.
    pub newest: u32,
}

impl VersionRange {
    /// The highest version in both ranges, if they have any in common.
    pub(crate) fn negotiate(self, other: Self) -> Option<u32> {
        Some(self.newest.min(other.newest))
            .filter(|&version| version >= self.oldest.max(other.oldest))
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.oldest == self.newest {
            true => write!(formatter, "version {}", self.newest),
            false => write!(formatter, "versions {} to {}", self.oldest, self.newest),
        }
    }
}
