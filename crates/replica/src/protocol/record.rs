//! What a member writes to its log. A frame of the log is a run of records.

use hedgerow_consensus::{AnyRecord, Decision, Evidence, Height, Instant, LaneId, LogPosition};
use hedgerow_machine::LogTime;
use serde::{Deserialize, Serialize};

use super::batch::Batch;
use super::identity::{MarksByPeer, NodeIdentity};
use super::ids::{EpochNumber, MemberId};
use super::manifest::Manifest;
use super::migration::NodeIdentityV1;

/// One entry of a member's log.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Record {
    /// Version 1 wrote it, and it is only ever read.
    IdentityV1(NodeIdentityV1),
    Batch(LaneId, Height, Batch),
    Decision(LogPosition, Decision),
    Engine(AnyRecord),
    /// The batches, decisions and engine records that follow are of this epoch.
    Epoch(EpochNumber),
    /// The last decision of an epoch that has a proof.
    LastProven(EpochNumber, LogPosition, Decision),
    Equivocation(Box<Equivocation>),
    Identity(NodeIdentity),
    Clock(ClockAnchor),
    Marks(MarksByPeer),
    /// This member's state has differed from a quorum's, so no checkpoint up to that position may be used.
    Diverged(LogPosition),
    /// The log goes on from here, although the store does not. Only a later snapshot can close the gap.
    StateGap(Box<Manifest>),
    Provenance(Provenance),
}

/// How this member has come by its state. It is logged, since it decides whom a consistency check may believe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Provenance {
    /// It has applied every decision after this position itself.
    pub(crate) computed_since: LogPosition,
    /// The last position at which a quorum had its state, or zero.
    pub(crate) agreed_until: LogPosition,
    /// Whether the state comes from a peer's snapshot, and no check has confirmed it since.
    pub(crate) is_copy: bool,
    /// Whether a peer's snapshot may replace the state before the next of these records is synced.
    pub(crate) is_copying: bool,
}

/// Proof that a member has signed two conflicting statements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Equivocation {
    /// The member.
    pub culprit: MemberId,
    /// What it signed.
    pub evidence: Evidence,
}

/// The steady clock beside the machine's clocks at one moment. It is logged, so that the next boot
/// can tell how much time has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClockAnchor {
    pub(crate) machine_boot: u64,
    pub(crate) uptime: Instant,
    pub(crate) wall: LogTime,
    pub(crate) steady: LogTime,
}
