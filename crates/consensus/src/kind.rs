use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::QuorumConfig;
use crate::names::{UnknownName, choose};

/// The consensus protocol that orders a cluster's commands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum EngineKind {
    /// One round trip with a leader, and no timeout without one.
    #[default]
    QuePaxa,
    /// A leader's chain of blocks, and a randomised fallback that commits while it is replaced.
    Racs,
    /// No leader at all. It suits a local network.
    Rabia,
    /// Signed votes, among members of which less than a third may lie.
    HotStuff,
}

impl EngineKind {
    /// Every engine of this release.
    pub const ALL: &[Self] = &[Self::QuePaxa, Self::Racs, Self::Rabia, Self::HotStuff];

    /// Those whose members may crash but not lie. A running cluster can change between them.
    pub const CRASH_TOLERANT: &[Self] = &[Self::QuePaxa, Self::Racs, Self::Rabia];

    /// The quorums that this engine needs among `voters`, for the member with the index `me`.
    /// `vacancies` are the places of voters that are being replaced.
    pub fn quorums(self, me: usize, voters: usize, vacancies: usize) -> QuorumConfig {
        match self {
            Self::QuePaxa | Self::Racs | Self::Rabia => QuorumConfig::new(me, voters),
            Self::HotStuff => QuorumConfig::byzantine(me, voters, vacancies),
        }
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::QuePaxa => "quepaxa",
            Self::Racs => "racs",
            Self::Rabia => "rabia",
            Self::HotStuff => "hotstuff",
        })
    }
}

impl FromStr for EngineKind {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        choose("engine", Self::ALL, name)
    }
}
