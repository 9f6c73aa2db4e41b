use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A cluster version, which covers messages, stored forms and what each command does.
///
/// It is replicated state, and rises only between epochs, once every member supports the next. So a
/// log is always replayed under the rules that it was written under.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Version {
    number: u32,
    /// It travels with the number, so that a member of an earlier release can say what it lacks.
    first_release: [u16; 3],
}

impl Version {
    /// The first version.
    pub const V1: Self = Self { number: 1, first_release: [0, 1, 0] };
    /// Log time follows a steady clock, and members of different releases talk to each other.
    pub const V2: Self = Self { number: 2, first_release: [0, 2, 0] };

    /// The highest version that this release supports.
    pub const LATEST: Self = Self::V2;

    /// The first release that supports this version, such as `0.2.0`.
    pub fn first_release(self) -> String {
        let [major, minor, patch] = self.first_release;
        format!("{major}.{minor}.{patch}")
    }

    /// An imagined version after this one, for simulating upgrades.
    #[doc(hidden)]
    pub const fn successor(self) -> Self {
        let [major, minor, _] = self.first_release;
        Self { number: self.number + 1, first_release: [major, minor + 1, 0] }
    }
}

/// The default stands in where no version is known yet. It is stored too, so it is one that every
/// release which can take part in a rolling upgrade supports.
impl Default for Version {
    fn default() -> Self {
        Self::V2
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number.cmp(&other.number)
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Version {}

impl From<Version> for u32 {
    fn from(version: Version) -> Self {
        version.number
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise a member that is too old would name a release that does not exist yet.
    #[test]
    fn this_release_is_no_earlier_than_the_first_of_its_latest_version() {
        let release = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u16>().unwrap());
        assert!(release.ge(Version::LATEST.first_release));
    }
}
