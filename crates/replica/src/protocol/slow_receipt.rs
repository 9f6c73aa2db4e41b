//! The replies that workers build under HotStuff. Each is signed on its own, so that it holds up no other of its
//! bundle.

use bytes::Bytes;
use hedgerow_consensus::{Digest, Signature, Signer, Statement, Topic, digest_of};
use serde::{Deserialize, Serialize};

use super::ids::{ClientId, MemberId, SessionId};

/// Names a slow reply within its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SlowId {
    /// The number of its signed request.
    pub(crate) sequence: u64,
    /// Its place in that bundle.
    pub(crate) index: u32,
}

/// Names a slow reply among all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlowKey {
    pub(crate) client: ClientId,
    pub(crate) session: SessionId,
    pub(crate) id: SlowId,
}

/// A member's signed reply to one request that it has left to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SlowReceipt {
    pub(crate) session: SessionId,
    pub(crate) id: SlowId,
    pub(crate) reply: Bytes,
    /// The command of a [`Voucher`].
    pub(crate) vouched_command: Option<Bytes>,
    pub(crate) signature: Signature,
}

impl SlowReceipt {
    /// Stands for the reply and its request, whose client has signed `request`.
    pub(crate) fn outcome(&self, request: &Statement) -> Digest {
        digest_of(&(request.digest, self.id.index, blake3::hash(&self.reply).as_bytes()))
    }

    pub(crate) fn signed(self, request: &Statement, signer: &Signer) -> Self {
        let statement = slow_statement(self.outcome(request), self.vouched_command.as_deref());
        Self { signature: signer.sign(&statement), ..self }
    }
}

/// What members sign of a slow reply.
pub(crate) fn slow_statement(outcome: Digest, vouched_command: Option<&[u8]>) -> Statement {
    let digest = digest_of(&(outcome, vouched_command));
    Statement { epoch: 0, topic: Topic::SlowReceipt, slot: (0, 0), digest }
}

/// A [command](hedgerow_machine::SlowReply::vouching) that the members' workers have made, with their signatures.
/// It goes into a lane, so this is a stored format.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Voucher {
    pub(crate) command: Bytes,
    /// The [outcome](SlowReceipt::outcome) that was signed with it.
    pub(crate) outcome: Digest,
    /// In the order of their members' ids.
    pub(crate) signatures: Vec<(MemberId, Signature)>,
}

impl Voucher {
    pub(crate) fn statement(&self) -> Statement {
        slow_statement(self.outcome, Some(&self.command))
    }
}
