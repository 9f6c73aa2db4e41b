//! The replicated state that is not the machine's.

use hedgerow_consensus::{Cut, LogPosition, Tip};
use hedgerow_machine::LogTime;
use serde::{Deserialize, Serialize};

use super::control::ControlState;
use super::digest::HistoryDigest;
use super::ids::LogPoint;
use super::sessions::Sessions;

/// Where in the log a checkpoint was taken, and all that ordering needs to go on from there. It means
/// the same on every member.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) position: LogPosition,
    /// How much of each lane the checkpoint holds. It may reach into the next decision's cut.
    pub(crate) delivered: Cut,
    pub(crate) is_amid_cut: bool,
    pub(crate) log_time: LogTime,
    /// The engine's latest payload in any decision of this epoch.
    pub(crate) payload: Vec<u8>,
    pub(crate) control_state: ControlState,
    /// The digests that go with `delivered`, if lanes are hash chains.
    pub(crate) tips: Vec<Tip>,
    pub(crate) sessions: Sessions,
    pub(crate) history: HistoryDigest,
}

impl Manifest {
    pub(crate) fn point(&self) -> LogPoint {
        LogPoint { position: self.position, is_amid_cut: self.is_amid_cut }
    }
}
