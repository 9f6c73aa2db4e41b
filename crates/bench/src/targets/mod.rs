//! The systems under test, each as processes on loopback.

mod etcd;
mod hedgerow;
mod ledger;
mod routines;
mod valkey;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use ::hedgerow::Engine;

pub(crate) use self::etcd::Etcd;
pub use self::hedgerow::Cluster;
pub use self::ledger::Validators;
pub use self::routines::Turn;
pub(crate) use self::valkey::ValkeyTrio;
use crate::load::Endpoint;
use crate::{Network, Process};

/// A system, and its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    /// With no setting changed.
    Hedgerow,
    /// With no setting changed.
    Etcd,
    /// With an election timeout of three round trips, or 100 ms if that is more.
    TunedEtcd,
    /// A primary and two replicas. It does not wait for its links, so they are not emulated.
    Valkey,
}

const NAMES: [(System, &str, &str); 4] = [
    (System::Hedgerow, "hedgerow", "Hedgerow"),
    (System::Etcd, "etcd", "etcd"),
    (System::TunedEtcd, "etcd-tuned", "etcd, tuned"),
    (System::Valkey, "valkey", "Valkey trio"),
];

impl FromStr for System {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = NAMES.iter().find(|names| names.1 == text.trim()).map(|names| names.0);
        found.ok_or_else(|| format!("expected one of {}", NAMES.map(|names| names.1).join(", ")))
    }
}

impl fmt::Display for System {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(NAMES[*self as usize].2)
    }
}

/// What experiments need of any running system.
pub(crate) trait Deployment {
    fn endpoint(&self, member: usize) -> Endpoint;
    /// Where nobody leads, any member stands in.
    fn leader(&self) -> anyhow::Result<usize>;
    fn process(&self, member: usize) -> &Process;
    fn processes(&self) -> Vec<&Process>;
}

impl System {
    pub(crate) fn deploy(
        self,
        (binary, engine): (&Path, Engine),
        size: usize,
        links: Option<(&Network, Duration)>,
    ) -> anyhow::Result<Box<dyn Deployment>> {
        let (network, round_trip) = links.unzip();
        let election = (3 * round_trip.unwrap_or_default()).max(Duration::from_millis(100));
        Ok(match self {
            Self::Hedgerow => Box::new(Cluster::start_with(binary, size, network, engine)?),
            Self::Etcd => Box::new(Etcd::start(size, network, None)?),
            Self::TunedEtcd => Box::new(Etcd::start(size, network, Some(election))?),
            Self::Valkey => Box::new(ValkeyTrio::start()?),
        })
    }
}
