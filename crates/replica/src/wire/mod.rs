//! What members send each other, encoded with postcard.

mod decode;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{
    Decision, Height, Incarnation, Instant, LaneCertificate, LaneId, Mark, Position,
};
use serde::{Deserialize, Serialize};

pub(crate) use self::decode::{decode, few_batches};
use crate::Handover;
use crate::audit::AuditReport;
use crate::batch::Batch;
use crate::charter::Credentials;
use crate::clock::ClockReport;
use crate::fork::HistoryPoint;
use crate::lanes::{Claim, Links, Vouch};
use crate::ranking::Survey;
use crate::rollback::{MarkReport, SyncMark};
use crate::roster::EpochNumber;
use crate::snapshot::{ChunkId, Offer};

/// Rises with every change to the messages of the replica or of an engine.
pub const PROTOCOL_VERSION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope<E> {
    /// It covers every write that the message vouches for.
    pub(crate) mark: SyncMark,
    /// Seats, lanes and the positions beyond an epoch's end mean nothing in another.
    pub(crate) epoch: EpochNumber,
    pub(crate) body: Body<E>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Body<E> {
    Engine(E),
    Replica(Message),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Heartbeat(Box<Heartbeat>),
    /// Consecutive batches: a new one from its origin, or the answer to a fetch from anyone.
    Batches {
        lane: LaneId,
        first: Height,
        #[serde(deserialize_with = "few_batches")]
        batches: Vec<Batch>,
        fetched: bool,
    },
    /// To a lane's origin: the sender has synced every batch up to `height`.
    Stored {
        lane: LaneId,
        height: Height,
    },
    /// From a lane's origin: a quorum has.
    Certified {
        lane: LaneId,
        height: Height,
    },
    Fetch(Fetch),
    Decisions {
        first: Position,
        decisions: Vec<Decision>,
        fetched: bool,
    },
    Probe(Nonce),
    Touched(Nonce, Mark),
    Transfer(Transfer),
    /// Under HotStuff, in the place of `Stored` and `Certified`.
    Vouch(Vouch),
    Links(Links),
    /// The sender has another history than the receiver, at this position or before it.
    Forked(Position),
}

/// Answered in the sender's epoch, even by a member that has left it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Fetch {
    Batches { lane: LaneId, first: Height, applied: Position },
    Decisions { first: Position },
    Links { lane: LaneId, first: Height, through: Height, applied: Position },
}

/// Copying a store, which goes on across epochs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Transfer {
    /// The answer to a request for something that was trimmed.
    Offer(Offer),
    /// The first chunk starts a copy, under a name that the asker has chosen.
    Fetch(ChunkId),
    Chunk(ChunkId, Bytes),
    /// The donor has forgotten the copy.
    Gone(Nonce),
}

/// Names a round of the read barrier or a copy of the store, across restarts too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Nonce {
    pub(crate) incarnation: Incarnation,
    pub(crate) round: u64,
}

/// A member's whole standing. It repeats every acknowledgement and announcement, so none of
/// those needs a timer of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub(crate) credentials: Credentials,
    pub(crate) pulse: Pulse,
    pub(crate) survey: Survey,
    pub(crate) progress: Progress,
    pub(crate) history: HistoryPoint,
    pub(crate) marks: MarkReport,
    pub(crate) lanes: Vec<LaneReport>,
    pub(crate) audit: AuditReport,
    /// From a newcomer that has caught up.
    pub(crate) wants_vote: bool,
    pub(crate) testimony: Option<Testimony>,
}

/// The part of a heartbeat that a member of a HotStuff cluster can check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Testimony {
    /// That of the latest lineup that the sender knows.
    pub(crate) lineup_epoch: EpochNumber,
    pub(crate) handovers: Vec<Handover>,
    pub(crate) claim: Option<Claim>,
    pub(crate) certificates: Vec<LaneCertificate>,
}

/// The part of a heartbeat that measures the link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub(crate) stamp: Stamp,
    /// The receiver's latest stamp, and how long ago it arrived.
    pub(crate) echo: Option<(Stamp, Duration)>,
    pub(crate) wants_echo: bool,
    pub(crate) clock: ClockReport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) incarnation: Incarnation,
    pub(crate) sent: Instant,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Every decision up to here is known.
    pub(crate) decided: Position,
    pub(crate) applied: Position,
    /// After a crash, the sender would get this far from its own disk.
    pub(crate) recoverable: Position,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LaneReport {
    pub(crate) lane: LaneId,
    pub(crate) held: Height,
    pub(crate) stored: Height,
    pub(crate) certified: Height,
}

pub(crate) fn encode_into(bytes: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, bytes).expect("every value of ours can be encoded into memory");
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    encode_into(&mut bytes, value);
    bytes
}
