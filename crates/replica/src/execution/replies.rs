//! The replies of one turn.

use hedgerow_machine::{RequestError, Response};

use crate::interface::{Output, Reply, RequestId};
use crate::storage::{Job, Recipient, ReplyTask, Task};

/// Small requests can ask for large replies, and their clients may be about to be cut off. So no more
/// are built in a turn once there is this much.
const BYTES_PER_TURN_MAX: usize = 16 << 20;

/// Replies that are held until the turn ends, so that those that rest on a damaged block can be taken back.
#[derive(Default)]
pub(super) struct Replies {
    outputs: Vec<Output>,
    bytes: usize,
}

impl Replies {
    pub(super) fn push(&mut self, id: RequestId, reply: Vec<u8>) {
        self.bytes += reply.len();
        self.outputs.push(Output::Reply(id, Ok(Reply::Machine(reply))));
    }

    pub(super) fn fail(&mut self, caller: Option<RequestId>, error: RequestError) {
        self.outputs.extend(caller.map(|id| Output::Reply(id, Err(error))));
    }

    /// Takes a reply, or has a worker build it.
    pub(super) fn respond(&mut self, id: RequestId, response: Response) {
        match response {
            Response::Ready(reply) => self.push(id, reply),
            Response::Slow(reply) if reply.is_refusal() => self.push(id, reply.build()),
            Response::Slow(reply) => {
                self.outputs.push(Output::SlowReply(id, reply.handle().clone()));
                let recipient = Recipient::Caller(id);
                let task = ReplyTask { recipient, reply };
                self.outputs.push(Output::Job(Job(Task::Reply(task.into()))));
            }
        }
    }

    /// A mark for [`retract`](Self::retract).
    pub(super) fn mark(&self) -> usize {
        self.outputs.len()
    }

    /// Fails the requests that have been answered since `mark`.
    pub(super) fn retract(&mut self, mark: usize, error: RequestError) {
        for output in self.outputs.split_off(mark) {
            if let Output::Reply(id, _) | Output::SlowReply(id, _) = output {
                self.fail(Some(id), error);
            }
        }
    }

    /// Counts replies that leave another way.
    pub(super) fn count(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= BYTES_PER_TURN_MAX
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Output> {
        self.bytes = 0;
        self.outputs.drain(..)
    }
}
