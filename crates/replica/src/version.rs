//! The cluster version, which covers messages, stored forms and what each command does.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The rules under which a command runs. It is replicated state, and rises only between epochs, so
/// a log that an earlier release wrote is replayed under that release's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(u32);

impl Version {
    /// The first release.
    pub const V1: Self = Self(1);
    /// Log time follows a steady clock.
    pub const V2: Self = Self(2);
    /// The version under which this release serves clients.
    pub const LATEST: Self = Self::V2;
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
