//! The cluster version, which covers messages, stored forms and what each command does.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Fault;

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

    /// A member must stop rather than guess at the rules of a later release.
    pub(crate) fn check(self) -> Result<(), Fault> {
        (self <= Self::LATEST).then_some(()).ok_or(Fault::UnknownVersion(self))
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::LATEST
    }
}

impl From<Version> for u32 {
    fn from(version: Version) -> Self {
        version.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
