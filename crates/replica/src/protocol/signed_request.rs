//! What clients and members send each other, encoded with postcard.
//!
//! A *signed request* is a client's bundle of commands and queries under one signature. It goes into a lane as it is, so
//! this is a stored format too:
//!
//! ```text
//! label | signature | bundle
//! ```

use bytes::Bytes;
use hedgerow_consensus::{Digest, LogPosition, Signature, Signer, Statement, Topic, digest_of};
use serde::{Deserialize, Serialize};

use super::bundle::BUNDLE_REPLY_BYTES_MAX;
use super::codec::encode;
use super::ids::{ClientId, SessionId};
use super::slow_receipt::{SlowId, SlowReceipt};
use super::validators::EpochChangeProof;

/// The largest message to a client.
pub const RECEIPT_BYTES_MAX: usize = BUNDLE_REPLY_BYTES_MAX + (80 << 20);

/// The largest slow reply, which leaves room for the rest of its receipt.
pub(crate) const SLOW_REPLY_BYTES_MAX: usize = RECEIPT_BYTES_MAX - (1 << 20);

const STATE_BYTES_MAX: usize = 1 << 20;

/// A client has this many signed requests unanswered at most.
pub(crate) const UNANSWERED_MAX: usize = 64;

/// Names a signed request, and its place in its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RequestLabel {
    pub(crate) client: ClientId,
    pub(crate) session: SessionId,
    pub(crate) sequence: u64,
    /// Whether it may run only behind the one before. If not, the client has given up on that.
    pub(crate) follows: bool,
}

impl RequestLabel {
    pub(crate) fn statement(&self, topic: Topic, digest: Digest) -> Statement {
        Statement { epoch: 0, topic, slot: (self.client.0, self.sequence), digest }
    }
}

/// A client's bundle of commands and queries, as it lies in a lane.
pub(crate) struct SignedRequest<'a> {
    pub(crate) label: RequestLabel,
    pub(crate) signature: Signature,
    pub(crate) requests: &'a [u8],
}

impl<'a> SignedRequest<'a> {
    /// Returns its bytes, and what is signed.
    pub(crate) fn seal(
        label: RequestLabel,
        requests: &[u8],
        signer: &Signer,
    ) -> (Bytes, Statement) {
        let statement =
            SignedRequest { label, signature: Signature::default(), requests }.statement();
        let mut bytes = encode(&(label, signer.sign(&statement)));
        bytes.extend_from_slice(requests);
        (bytes.into(), statement)
    }

    pub(crate) fn open(bytes: &'a [u8]) -> Option<Self> {
        let ((label, signature), requests) = postcard::take_from_bytes(bytes).ok()?;
        Some(Self { label, signature, requests })
    }

    pub(crate) fn statement(&self) -> Statement {
        let requests = blake3::hash(self.requests);
        self.label.statement(Topic::SignedRequest, digest_of(&(self.label, requests.as_bytes())))
    }
}

/// What members sign of a signed request's outcome. It is the same on all that are honest.
pub(crate) fn receipt_statement(
    signed_request: &Statement,
    position: LogPosition,
    replies: &[u8],
) -> Statement {
    let digest = digest_of(&(signed_request.digest, position, blake3::hash(replies).as_bytes()));
    Statement { topic: Topic::Receipt, digest, ..*signed_request }
}

/// What a client says to a member.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToMember {
    Hello(Hello),
    /// A signed request for the member's lane.
    SignedRequest(Bytes),
}

/// Asks for a session's receipts from now on, and for the member's state. It is repeated.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) session: SessionId,
    /// The epoch of the client's validator set.
    pub(crate) epoch: u32,
    /// The signed requests whose receipts it wants again.
    pub(crate) lacks: Vec<u64>,
    /// The first signed request whose receipts it has yet to believe.
    pub(crate) first_unanswered: u64,
    /// The slow replies to earlier ones that it still wants from this member. The others can be given up.
    pub(crate) awaits: Vec<SlowId>,
}

/// What a member says to a client.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToClient {
    MemberState(MemberState),
    Receipt(Receipt),
    SlowReceipt(SlowReceipt),
}

impl ToClient {
    /// Only a receipt may be large.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let is_receipt = matches!(bytes.first(), Some(1 | 2));
        (is_receipt || bytes.len() <= STATE_BYTES_MAX).then(|| postcard::from_bytes(bytes).ok())?
    }
}

/// A member's answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MemberState {
    pub(crate) has_quorum: bool,
    pub(crate) is_ready: bool,
    /// If the session has been forgotten: what the next must be above.
    pub(crate) floor: Option<SessionId>,
    pub(crate) epoch_change_proofs: Vec<EpochChangeProof>,
    /// The session's slow replies that it is building, or has built and keeps.
    pub(crate) held_replies: Vec<SlowId>,
}

/// A member's signed replies to one signed request.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub(crate) session: SessionId,
    pub(crate) sequence: u64,
    pub(crate) position: LogPosition,
    /// A [`BundleReply`](super::BundleReply) for each request.
    pub(crate) replies: Bytes,
    pub(crate) signature: Signature,
}
