//! Building a reply that the state machine has left to a worker.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use hedgerow_consensus::{Signature, Signer, Statement};
use hedgerow_machine::memory::Charged;
use hedgerow_machine::{SlowReply, VouchedReply};

use crate::protocol::{
    GroupId, RequestId, SLOW_REPLY_BYTES_MAX, SlowKey, SlowReceipt, ToClient, encode_for,
};

/// A slow reply, and whom it is for.
pub(crate) struct ReplyTask {
    pub(crate) recipient: Recipient,
    pub(crate) reply: SlowReply,
}

/// Whom a slow reply is for.
pub(crate) enum Recipient {
    /// A caller on this member's host.
    Caller(RequestId),
    /// A client that needs a signed receipt.
    Client(Box<ReceiptWriter>),
}

/// What it takes to put a reply into a receipt. The worker does that too, since it hashes and copies all of it.
pub(crate) struct ReceiptWriter {
    pub(crate) group: GroupId,
    pub(crate) signer: Signer,
    pub(crate) key: SlowKey,
    /// What the client has signed.
    pub(crate) request: Statement,
}

/// The end of a slow reply's work. It has no result if the work has panicked, or has read a damaged block.
pub(crate) enum BuiltReply {
    ForCaller { id: RequestId, reply: Option<Vec<u8>> },
    ForClient { key: SlowKey, message: Option<Bytes> },
}

impl ReceiptWriter {
    /// Builds the reply, and returns the message to the client, unless that would be too large for it.
    pub(crate) fn build_and_sign(&self, reply: SlowReply) -> Option<Bytes> {
        let charge = reply.handle().memory.new_charge();
        let VouchedReply { reply, vouched_command } = reply.build_vouched();
        let receipt = SlowReceipt {
            session: self.key.session,
            id: self.key.id,
            reply: Some(reply).filter(|it| it.len() <= SLOW_REPLY_BYTES_MAX)?.into(),
            vouched_command: vouched_command.map(Bytes::from),
            signature: Signature::default(),
        };
        let message = encode_for(
            self.group,
            &ToClient::SlowReceipt(receipt.signed(&self.request, &self.signer)),
        );
        Some(match charge {
            Some(charge) => Bytes::from_owner(Charged::new(message, charge)),
            None => message,
        })
    }
}

/// The work has touched only clones, so its panic need not stop the member. Under HotStuff it would stop them all.
fn unless_it_panics<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    outcome.inspect_err(|_| tracing::error!("a worker has panicked, and its request fails")).ok()
}

impl ReplyTask {
    pub(super) fn run(self) -> BuiltReply {
        let Self { recipient, reply } = self;
        let source = reply.source().clone();
        source.watch();
        match recipient {
            Recipient::Caller(id) => {
                let reply = unless_it_panics(|| reply.build());
                BuiltReply::ForCaller { id, reply: reply.filter(|_| source.is_intact()) }
            }
            Recipient::Client(writer) => {
                let message = unless_it_panics(|| writer.build_and_sign(reply)).flatten();
                BuiltReply::ForClient {
                    key: writer.key,
                    message: message.filter(|_| source.is_intact()),
                }
            }
        }
    }
}
