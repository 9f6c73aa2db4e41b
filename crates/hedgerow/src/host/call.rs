//! What handles send to the host's task.

use hedgerow_machine::memory::Charge;
use hedgerow_replica::{EpochChangeProof, GroupId, Operation, Reply};
use tokio::sync::{mpsc, oneshot};

use super::admission::Ticket;
use crate::cluster::NodeDirectory;
use crate::{RequestError, Status};

/// Where the end of an operation goes.
pub(crate) type Respond = oneshot::Sender<Answered>;

/// The end of an operation. Its reply may wait behind an earlier one, and counts against its client meanwhile.
pub(crate) struct Answered {
    pub(crate) result: Result<Reply, RequestError>,
    pub(super) _charge: Option<Charge>,
}

/// What a [`Node`](crate::Node), a [`Client`](crate::Client) or the administrator asks of a host.
#[expect(clippy::large_enum_variant, reason = "nearly every call is a request")]
pub(crate) enum Call {
    /// An operation for the root group. Only those of the host's own making have no ticket.
    Request {
        operation: Operation,
        respond: Respond,
        ticket: Option<Ticket>,
    },
    EpochChangeProofs {
        after_epoch: u32,
        respond: oneshot::Sender<Vec<EpochChangeProof>>,
    },
    Status(oneshot::Sender<Status>),
    Directory(oneshot::Sender<NodeDirectory>),
    /// Lets the founders start the group.
    Found(GroupId),
    Stop,
}

/// A way to a host that does not keep it running, since a host stops with its last handle.
#[derive(Clone, Debug)]
pub(crate) struct WeakCalls(pub(crate) mpsc::WeakUnboundedSender<Call>);

impl WeakCalls {
    /// `None` if the host has stopped.
    pub(crate) fn send(&self, call: Call) -> Option<()> {
        self.0.upgrade()?.send(call).ok()
    }

    /// Sends a call and waits for its response. `None` if the host stops first.
    pub(crate) async fn ask<T>(&self, make: impl FnOnce(oneshot::Sender<T>) -> Call) -> Option<T> {
        let (respond, response) = oneshot::channel();
        self.send(make(respond))?;
        response.await.ok()
    }

    /// Has the root group carry out an operation. `None` if the host stops first.
    pub(crate) async fn request(
        &self,
        operation: Operation,
    ) -> Option<Result<Reply, RequestError>> {
        let answered = self.ask(|respond| Call::Request { operation, respond, ticket: None }).await;
        answered.map(|it| it.result)
    }
}
