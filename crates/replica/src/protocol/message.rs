//! What members send each other.

use bytes::Bytes;
use hedgerow_consensus::{AnyMessage, Decision, Height, LaneId, LogPosition, ReadIndex};
use hedgerow_store::Excerpt;
use serde::{Deserialize, Serialize};

use super::digest::Attestation;
use super::heartbeat::{Heartbeat, HistoryPoint};
use super::identity::{Admission, SyncMark};
use super::ids::{DiskId, EpochNumber, LogPoint, Nonce};
use super::lane::LaneMessage;
use super::loss::{Headway, TablePart};
use super::manifest::Manifest;

/// A message, with what its receiver must know before it may act on it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope<M = Message> {
    /// How far the sender's log is synced. It covers every write that the message vouches for.
    pub(crate) mark: SyncMark,
    /// Member indexes, lanes and the positions beyond an epoch's end mean nothing in another.
    pub(crate) epoch: EpochNumber,
    pub(crate) message: M,
}

/// What one member says to another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Engine(AnyMessage),
    Lane(LaneMessage),
    Transfer(Transfer),
    Heartbeat(Box<Heartbeat>),
    Fetch(Fetch),
    Decisions {
        first: LogPosition,
        decisions: Vec<Decision>,
        fetched: bool,
    },
    ReadIndexRequest(Nonce),
    ReadIndexReply(Nonce, ReadIndex),
    /// The sender has another history than the receiver, at this position or before it.
    Forked(LogPosition),
    ExcerptRequest(ExcerptRequest),
    Excerpts(Excerpts),
    /// The sender has lost its data, and asks to be taken back with this disk. It counts only in the message's epoch.
    Rejoin(DiskId, HistoryPoint),
    /// The answer, once that has happened and no fork has shown.
    Readmitted(Admission, HistoryPoint),
    ManifestOffer(Box<ManifestOffer>),
}

/// A request for something that the sender lacks. It is answered in the sender's epoch, even by a
/// member that has left that. `delivered` shows whether the sender needs a snapshot instead.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Fetch {
    Batches { lane: LaneId, first: Height, delivered: LogPosition },
    Decisions { first: LogPosition },
    ChainPage { lane: LaneId, first: Height, through: Height, delivered: LogPosition },
}

/// A step of a snapshot transfer, which goes on across epochs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Transfer {
    /// The answer to a request for something that was trimmed.
    Offer(Offer),
    /// A request for the first chunk starts a transfer, under a name that the receiver has chosen. Each later one
    /// carries the receiver's answer to the chunk before, which tells what it has already.
    Fetch(ChunkId, Bytes),
    Chunk(ChunkId, Bytes),
    /// The sender has forgotten the transfer.
    Gone(Nonce),
    /// The sender cannot go on from its own state, and asks for the offer of one at this position or later.
    Want(LogPosition),
}

/// A request for the keys that damaged blocks of the sender's store have held.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ExcerptRequest {
    pub(crate) id: Nonce,
    /// An earlier checkpoint than this may be of no use.
    pub(crate) since: LogPoint,
    pub(crate) places: Vec<TablePart>,
    /// Whether the answer may fill a whole message, since no peer could send a snapshot instead.
    pub(crate) is_last_resort: bool,
}

impl ExcerptRequest {
    pub(crate) const PLACES_MAX: usize = 64;
}

/// The answer to an [`ExcerptRequest`], in the order of its places.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Excerpts {
    pub(crate) id: Nonce,
    /// That of the checkpoint which they are from.
    pub(crate) point: LogPoint,
    /// Names that checkpoint among the sender's. It changes with each patch too.
    pub(crate) checkpoint: Nonce,
    pub(crate) excerpts: Vec<Excerpt>,
    pub(crate) headway: Headway,
}

/// What a damaged member has in the place of a snapshot. It lets the receiver vote again, but not apply.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ManifestOffer {
    /// It is never from amid a cut.
    pub(crate) manifest: Manifest,
    /// A member that has delivered this much can fetch the rest from the sender's log instead.
    pub(crate) floor: LogPosition,
}

/// A snapshot that a member could send.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The snapshot would reach this position, or a later one.
    pub(crate) position: LogPosition,
    /// The sender has nothing else for a member that has delivered less than this.
    pub(crate) floor: LogPosition,
    /// With an attestation, the snapshot is of exactly that checkpoint.
    pub(crate) attestation: Option<Attestation>,
}

/// Names a chunk of some snapshot transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ChunkId {
    pub(crate) transfer: Nonce,
    pub(crate) index: u64,
}
