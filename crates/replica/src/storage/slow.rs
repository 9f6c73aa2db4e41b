//! Building a reply that the state machine has left to a worker.

use bytes::Bytes;
use hedgerow_consensus::{Signature, Signer, Statement};
use hedgerow_machine::{SlowReply, VouchedReply};
use hedgerow_store::Checkpoint;

use crate::error::Fault;
use crate::protocol::{GroupId, RequestId, SlowKey, SlowReceipt, ToClient, encode_for};

/// A slow reply, and whom it is for.
pub(crate) struct ReplyTask {
    pub(crate) recipient: Recipient,
    pub(crate) reply: SlowReply,
    /// Of the file that the reply is read from, which may have been replaced by the time that it is built.
    pub(crate) checkpoint: Checkpoint,
}

/// Whom a slow reply is for.
pub(crate) enum Recipient {
    /// A caller on this member's host.
    Caller(RequestId),
    /// A client that needs a signed receipt.
    Client(Box<ReceiptOrder>),
}

/// What it takes to put a reply into a receipt. The worker does that too, since it hashes and copies all of it.
pub(crate) struct ReceiptOrder {
    pub(crate) group: GroupId,
    pub(crate) signer: Signer,
    pub(crate) key: SlowKey,
    /// What the client has signed.
    pub(crate) request: Statement,
}

/// A slow reply that has been built.
pub(crate) enum BuiltReply {
    ForCaller { id: RequestId, reply: Vec<u8> },
    ForClient { key: SlowKey, message: Bytes },
}

impl ReceiptOrder {
    /// The message to the client.
    pub(crate) fn fill(&self, VouchedReply { reply, voucher }: VouchedReply) -> Bytes {
        let receipt = SlowReceipt {
            session: self.key.session,
            id: self.key.id,
            reply: reply.into(),
            voucher: voucher.map(Bytes::from),
            signature: Signature::default(),
        };
        encode_for(self.group, &ToClient::SlowReceipt(receipt.signed(&self.request, &self.signer)))
    }
}

impl ReplyTask {
    /// Fails if the reply may rest on a damaged block.
    pub(super) fn run(self) -> Result<BuiltReply, Fault> {
        self.reply.source().set(&self.checkpoint);
        let built = match self.recipient {
            Recipient::Caller(id) => BuiltReply::ForCaller { id, reply: self.reply.build() },
            Recipient::Client(order) => {
                let message = order.fill(self.reply.build_vouched());
                BuiltReply::ForClient { key: order.key, message }
            }
        };
        self.checkpoint.damage().map_or(Ok(built), |damage| Err(damage.into()))
    }
}
