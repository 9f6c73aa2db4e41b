//! What each member tells each peer several times a second.

use std::time::Duration;

use hedgerow_consensus::{Incarnation, Instant, LogPosition, Signature};
use hedgerow_machine::{LogTime, Version};
use serde::{Deserialize, Serialize};

use super::digest::StateDigest;
use super::identity::{Admission, Stage, SyncMark};
use super::ids::{EpochNumber, MemberId};
use super::lane::{LaneProofs, LaneReport};
use super::membership::Membership;
use super::skip::Skip;
use super::validators::EpochChangeProof;

/// A member's whole state, as far as its peers care. It repeats every acknowledgement and
/// announcement, so none of those needs a timer of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    /// The highest cluster version that the sender's release supports.
    pub(crate) supported: Version,
    pub(crate) credentials: Credentials,
    pub(crate) pulse: Pulse,
    pub(crate) stats: PeerStats,
    pub(crate) progress: Progress,
    pub(crate) history: HistoryPoint,
    pub(crate) marks: MarkReport,
    pub(crate) lanes: Vec<LaneReport>,
    pub(crate) check: CheckReport,
    /// Whether the sender is a learner that has caught up.
    pub(crate) wants_vote: bool,
    pub(crate) lane_proofs: LaneProofs,
    pub(crate) membership_proofs: MembershipProofs,
    /// The latest command that the sender has promised not to apply.
    pub(crate) skip: Option<Skip>,
}

/// The part of a heartbeat that says who sends it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Credentials {
    pub(crate) admission: Admission,
    pub(crate) stage: Stage,
    /// The sender's membership, unless the receiver is known to have it.
    pub(crate) membership: Option<Membership>,
}

/// The part of a heartbeat that measures the link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub(crate) stamp: Stamp,
    pub(crate) echo: Option<Echo>,
    pub(crate) wants_echo: bool,
    pub(crate) clock: ClockReport,
}

/// When a heartbeat was sent, by its sender's monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) incarnation: Incarnation,
    pub(crate) sent: Instant,
}

/// The latest stamp that the sender has of the receiver, and how long ago that arrived.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Echo {
    pub(crate) stamp: Stamp,
    pub(crate) held_for: Duration,
}

/// What a member's copy of the steady clock rests on, from the least reliable to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum ClockSource {
    WallClock,
    Uptime,
    Quorum,
}

/// The part of a heartbeat that tells the time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ClockReport {
    pub(crate) wall: LogTime,
    pub(crate) steady: LogTime,
    pub(crate) source: ClockSource,
}

/// What one member has measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PeerStats {
    /// Its round trips to the peers that it reaches.
    pub(crate) round_trips: Vec<(MemberId, Duration)>,
    pub(crate) sync_time: Duration,
    /// About how many commands its clients have sent in the last second.
    pub(crate) commands: u32,
    /// Whether it should not be counted on: it is about to stop, its disk is full, or it is so far
    /// behind that it would not even learn that it leads.
    pub(crate) is_unfit: bool,
    pub(crate) is_disk_full: bool,
    pub(crate) is_lagging: bool,
    /// Whether its disk has been full, so that it writes into the space that it had set aside.
    pub(crate) is_on_reserve: bool,
    pub(crate) store: StoreHealth,
    /// Whom an operator has lately asked it to let lead.
    pub(crate) nomination: Option<Nomination>,
}

/// An operator's wish for a leader. Of several, the latest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Nomination {
    pub(crate) made_at: LogTime,
    pub(crate) member: MemberId,
}

/// Whether a member's state can be relied on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreHealth {
    /// It knows of nothing wrong.
    #[default]
    Sound,
    /// Some blocks are damaged. It fetches their keys from its peers, and goes on applying.
    Damaged,
    /// A command has met damage, or the state has differed from a quorum's. It applies nothing until it has a peer's.
    Paused,
}

impl PeerStats {
    pub(crate) fn is_well(&self) -> bool {
        !self.is_unfit && !self.is_lagging
    }

    /// Whether the member's state is undamaged and current, so that a snapshot of it would bring a peer up to date.
    pub(crate) fn can_donate_snapshot(&self) -> bool {
        self.store == StoreHealth::Sound && !self.is_lagging
    }
}

/// How far a member has come through the log.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Every decision up to here is known.
    pub(crate) decided: LogPosition,
    /// The state machine has run every decision up to here.
    pub(crate) applied: LogPosition,
    /// After a crash, the member would get this far from its own disk.
    pub(crate) recoverable: LogPosition,
}

/// The part of a heartbeat that shows which history its sender has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HistoryPoint {
    pub(crate) position: LogPosition,
    pub(crate) digest: u64,
    pub(crate) landmark: u64,
}

/// The part of a heartbeat that checks for a rollback, in both directions.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MarkReport {
    /// The furthest mark that the sender has seen of the receiver.
    pub(crate) seen: Option<SyncMark>,
    /// The latest mark that the receiver has shown the sender, who found it in its history.
    pub(crate) confirmed: Option<SyncMark>,
}

/// The part of a heartbeat that is about consistency checks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CheckReport {
    pub(crate) latest: Option<StateDigest>,
    pub(crate) signature: Option<Signature>,
    pub(crate) is_running: bool,
    /// Whether the latest digest is of a peer's snapshot that no check had confirmed, and so is no evidence of its own.
    pub(crate) is_copy: bool,
    /// The sender has applied every decision after this position itself.
    pub(crate) computed_since: LogPosition,
}

/// The part of a heartbeat that leads its receiver on to the sender's validator set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct MembershipProofs {
    /// The latest epoch whose validator set the sender knows.
    pub(crate) known_epoch: EpochNumber,
    pub(crate) proofs: Vec<EpochChangeProof>,
}
