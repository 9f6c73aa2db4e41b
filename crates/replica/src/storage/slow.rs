//! Building a reply that the state machine has left to a worker.

use hedgerow_machine::SlowReply;
use hedgerow_store::Checkpoint;

use crate::error::Fault;
use crate::protocol::RequestId;

/// A slow reply, and whom it is for.
pub(crate) struct ReplyTask {
    pub(crate) id: RequestId,
    pub(crate) reply: SlowReply,
    /// Of the file that the reply is read from, which may have been replaced by the time that it is built.
    pub(crate) checkpoint: Checkpoint,
}

/// A slow reply that has been built.
pub(crate) struct BuiltReply {
    pub(crate) id: RequestId,
    pub(crate) bytes: Vec<u8>,
}

impl ReplyTask {
    /// Fails if the reply may rest on a damaged block.
    pub(super) fn run(self) -> Result<BuiltReply, Fault> {
        self.reply.source().set(&self.checkpoint);
        let bytes = self.reply.build();
        match self.checkpoint.damage() {
            Some(damage) => Err(damage.into()),
            None => Ok(BuiltReply { id: self.id, bytes }),
        }
    }
}
