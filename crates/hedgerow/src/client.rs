use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::{mpsc, oneshot};

use crate::admission::{self, Admission};
use crate::call::{Call, Task};
use crate::cluster::ClientHome;
use crate::proxy::Proxy;
use crate::{Error, Request, RequestError};

/// A way to send requests: through a [`Node`](crate::Node) in this process, or to a HotStuff
/// cluster. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) calls: mpsc::UnboundedSender<Call>,
    pub(crate) admission: Admission,
}

impl Client {
    /// Starts a client of a HotStuff cluster, on the current Tokio runtime. It signs each request,
    /// and believes a reply only if more members have signed it than may lie.
    ///
    /// `directory` is a client's, such as `DIR/default.client`, or else `DIR` itself. This does not
    /// wait for the members: requests fail while too few can be reached.
    pub async fn connect(directory: impl AsRef<Path>) -> Result<Self, Error> {
        let ((calls, queue), (admission, window)) = (mpsc::unbounded_channel(), admission::open());
        tokio::spawn(Proxy::new(ClientHome::read(directory.as_ref())?, queue, window)?.run());
        Ok(Self { calls, admission })
    }

    /// Replicates a command, and returns what [`StateMachine::apply`](crate::StateMachine::apply)
    /// made of it. By then a quorum has it on disk.
    ///
    /// Fails within 3 seconds without a quorum, and within 15 in any case.
    pub async fn propose(&self, command: impl Into<Vec<u8>>) -> Result<Vec<u8>, RequestError> {
        self.submit(Request::Command(command.into())).await.await
    }

    /// Returns what [`StateMachine::query`](crate::StateMachine::query) makes of `query`, in a state
    /// that includes every command that was answered before this call. It fails as
    /// [`propose`](Self::propose) does.
    pub async fn query(&self, query: impl Into<Vec<u8>>) -> Result<Vec<u8>, RequestError> {
        self.submit(Request::Query(query.into())).await.await
    }

    /// Hands a request over without waiting for its reply, for pipelining. Commands that run, run
    /// in the order of their submission, and so do queries; but a query may overtake a command.
    ///
    /// Waits while there are as many requests as can soon be answered. A request's time limit
    /// starts after that.
    pub async fn submit(&self, request: Request) -> Pending {
        let (bytes, if_stopped) = match &request {
            Request::Command(command) => (command.len(), RequestError::OutcomeUnknown),
            Request::Query(query) => (query.len(), RequestError::NotExecuted),
        };
        self.hand_over(Task::Request(request), bytes, if_stopped).await
    }

    /// Under HotStuff: a position that covers every command that was answered before this call.
    pub(crate) async fn position(&self) -> Result<u64, RequestError> {
        let reply = self.hand_over(Task::Barrier, 0, RequestError::NotExecuted).await.await?;
        Ok(u64::from_le_bytes(reply.try_into().expect("a barrier is answered with its position")))
    }

    async fn hand_over(&self, task: Task, bytes: usize, if_stopped: RequestError) -> Pending {
        let (respond, reply) = oneshot::channel();
        let ticket = self.admission.admit(bytes).await;
        match self.calls.send(Call::Task(task, respond, Some(ticket))) {
            Ok(()) => Pending { reply, if_stopped },
            Err(_) => Pending { reply, if_stopped: RequestError::NotExecuted },
        }
    }
}

/// The reply to a submitted request. Dropping it does not withdraw the request.
#[derive(Debug)]
pub struct Pending {
    reply: oneshot::Receiver<Result<Vec<u8>, RequestError>>,
    if_stopped: RequestError,
}

impl Future for Pending {
    type Output = Result<Vec<u8>, RequestError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.reply).poll(context).map(|reply| reply.unwrap_or(Err(self.if_stopped)))
    }
}
