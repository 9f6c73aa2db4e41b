//! Digests of a member's state, and of the decisions that led to it.

use std::collections::VecDeque;

use hedgerow_consensus::{Certificate, Digest, LogPosition, Statement, Topic};
use serde::{Deserialize, Serialize};

use super::ids::EpochNumber;

/// What a consistency check has found a checkpoint to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StateDigest {
    pub(crate) epoch: EpochNumber,
    pub(crate) position: LogPosition,
    /// About the size of a snapshot of it.
    pub(crate) bytes: u64,
    pub(crate) digest: Digest,
}

impl StateDigest {
    /// A true snapshot of that state is shorter than this.
    pub(crate) fn snapshot_bytes_max(&self) -> u64 {
        self.bytes.saturating_mul(2).saturating_add(64 << 10)
    }

    pub(crate) fn statement(&self) -> Statement {
        let Self { epoch, position, bytes, digest } = *self;
        Statement { epoch, topic: Topic::Checkpoint, slot: (position, bytes), digest }
    }
}

/// The digest of a checkpoint, and the members' signatures on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attestation {
    pub(crate) digest: StateDigest,
    pub(crate) certificate: Certificate,
}

impl Attestation {
    /// A true snapshot of the checkpoint is shorter than this.
    pub fn bytes_max(&self) -> u64 {
        self.digest.snapshot_bytes_max()
    }
}

/// The running digest of all decisions at a position where a lane began.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Landmark {
    pub(crate) position: LogPosition,
    pub(crate) digest: u64,
}

/// The running digest of all decisions, and its latest landmarks. Members find forks by it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HistoryDigest {
    pub(crate) latest: u64,
    pub(crate) landmarks: VecDeque<Landmark>,
}
