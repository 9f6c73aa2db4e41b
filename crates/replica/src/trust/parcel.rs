//! What clients and members send each other, encoded with postcard.
//!
//! A *parcel* is a client's batch of requests under one signature. It goes into a lane as it is, so
//! this is a stored format too:
//!
//! ```text
//! label | signature | requests, packed, with the flag on each query
//! ```

use bytes::Bytes;
use hedgerow_consensus::{Digest, Position, Signature, Signer, Statement, Topic, digest_of};
use serde::{Deserialize, Serialize};

use super::{ClientId, Handover};
use crate::wire::encode;

/// The replies to one parcel stop at this size.
pub(super) const REPLY_BYTES_MAX: usize = 512 << 20;

/// The largest message to a client.
pub const RECEIPT_BYTES_MAX: usize = REPLY_BYTES_MAX + (80 << 20);

const STANDING_BYTES_MAX: usize = 1 << 20;

/// A client has this many parcels unanswered at most.
pub(super) const UNANSWERED_MAX: usize = 64;

/// Tells apart the processes that share a client key. A later one draws a higher number.
pub(crate) type SessionId = u128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) client: ClientId,
    pub(crate) session: SessionId,
    pub(crate) sequence: u64,
    /// Whether it may run only behind the one before. If not, the client has given up on that.
    pub(crate) follows: bool,
}

impl Label {
    pub(super) fn statement(&self, topic: Topic, digest: Digest) -> Statement {
        Statement { epoch: 0, topic, slot: (self.client.0, self.sequence), digest }
    }
}

pub(crate) struct Parcel<'a> {
    pub(crate) label: Label,
    pub(super) signature: Signature,
    pub(super) requests: &'a [u8],
}

impl<'a> Parcel<'a> {
    /// Returns its bytes, and what is signed.
    pub(super) fn seal(label: Label, requests: &[u8], signer: &Signer) -> (Bytes, Statement) {
        let statement = Parcel { label, signature: Signature::default(), requests }.statement();
        let mut bytes = encode(&(label, signer.sign(&statement)));
        bytes.extend_from_slice(requests);
        (bytes.into(), statement)
    }

    pub(crate) fn open(bytes: &'a [u8]) -> Option<Self> {
        let ((label, signature), requests) = postcard::take_from_bytes(bytes).ok()?;
        Some(Self { label, signature, requests })
    }

    pub(super) fn statement(&self) -> Statement {
        let requests = blake3::hash(self.requests);
        self.label.statement(Topic::Parcel, digest_of(&(self.label, requests.as_bytes())))
    }
}

/// What members sign of a parcel's outcome. It is the same on all that are honest.
pub(super) fn receipt_statement(
    parcel: &Statement,
    position: Position,
    replies: &[u8],
) -> Statement {
    let digest = digest_of(&(parcel.digest, position, blake3::hash(replies).as_bytes()));
    Statement { topic: Topic::Receipt, digest, ..*parcel }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToMember {
    Hello(Hello),
    /// To go into the member's lane.
    Parcel(Bytes),
}

/// Asks for a session's receipts from now on, and for the member's standing. It is repeated.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) session: SessionId,
    /// That of the client's lineup.
    pub(crate) epoch: u32,
    /// The parcels whose receipts it wants again.
    pub(crate) lacks: Vec<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToClient {
    Standing(Standing),
    Receipt(Receipt),
}

impl ToClient {
    /// Only a receipt may be large.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let is_receipt = bytes.first() == Some(&1);
        (is_receipt || bytes.len() <= STANDING_BYTES_MAX)
            .then(|| postcard::from_bytes(bytes).ok())?
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) has_quorum: bool,
    pub(crate) is_ready: bool,
    /// If the session has been forgotten: what the next must be above.
    pub(crate) floor: Option<SessionId>,
    pub(crate) handovers: Vec<Handover>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(super) session: SessionId,
    pub(super) sequence: u64,
    pub(super) position: Position,
    /// Packed, with the flag on each that was left out for its size.
    pub(super) replies: Bytes,
    pub(super) signature: Signature,
}
