use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hedgerow_replica::{Operation, Reply};
use tokio::sync::oneshot;

use crate::cluster::ClientDirectory;
use crate::host::{Answered, Call, Handle, HostTask};
use crate::{Error, Request, RequestError, Requester};

/// A way to send requests: through a [`Node`](crate::Node) in this process, or to a HotStuff
/// cluster. Clones share it.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) host: Handle,
}

impl Client {
    /// Starts a client of a HotStuff cluster, on the current Tokio runtime. It signs each request,
    /// and believes a reply only if more members have signed it than may lie.
    ///
    /// `directory` is a client's, such as `DIR/default.client`, or else `DIR` itself. This does not
    /// wait for the members: requests fail while too few can be reached.
    pub async fn connect(directory: impl AsRef<Path>) -> Result<Self, Error> {
        let (task, host) = HostTask::for_client(ClientDirectory::read(directory.as_ref())?)?;
        task.spawn();
        Ok(Self { host })
    }

    /// Replicates a command, and returns what [`StateMachine::apply`](crate::StateMachine::apply)
    /// made of it. By then a quorum has it on disk.
    ///
    /// Fails within 3 seconds without a quorum, and within 15 in any case, unless the machine has left the reply
    /// to a [worker](crate::SlowReply).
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
        self.submit_for(None, request).await
    }

    /// As [`submit`](Self::submit), for one of a server's connections. It then gets its share under overload,
    /// and is named if the request is slow.
    #[doc(hidden)]
    pub async fn submit_for(&self, requester: Option<Arc<Requester>>, request: Request) -> Pending {
        let (bytes, if_stopped) = match &request {
            Request::Command(command) => (command.len(), RequestError::OutcomeUnknown),
            Request::Query(query) | Request::LocalQuery(query) => {
                (query.len(), RequestError::NotExecuted)
            }
            other => unreachable!("this release has no request {other:?}"),
        };
        self.hand_over(request.into(), bytes, requester, if_stopped).await
    }

    /// The memory budget, on which a server's connections draw.
    #[doc(hidden)]
    pub fn memory(&self) -> &crate::memory::MemoryBudget {
        &self.host.memory
    }

    /// The requests of this process's clients that workers have answered.
    #[doc(hidden)]
    pub fn slow_log(&self) -> Arc<crate::SlowLog> {
        self.host.slow_log.clone()
    }

    /// Under HotStuff: a position that covers every command that was answered before this call.
    pub(crate) async fn position(&self) -> Result<u64, RequestError> {
        let pending = self.hand_over(Operation::Barrier, 0, None, RequestError::NotExecuted).await;
        match pending.reply.await.map_or(Err(pending.if_stopped), |it| it.result)? {
            Reply::Done(position) => Ok(position),
            _ => unreachable!("a barrier is answered with its position"),
        }
    }

    async fn hand_over(
        &self,
        operation: Operation,
        bytes: usize,
        requester: Option<Arc<Requester>>,
        if_stopped: RequestError,
    ) -> Pending {
        let (respond, reply) = oneshot::channel();
        let ticket = Some(self.host.admission.admit(bytes, requester).await);
        match self.host.calls.send(Call::Request { operation, respond, ticket }) {
            Ok(()) => Pending { reply, if_stopped },
            Err(_) => Pending { reply, if_stopped: RequestError::NotExecuted },
        }
    }
}

/// The reply to a submitted request. Dropping it does not withdraw the request, but may spare a
/// query's work, and cancels a [slow reply](crate::SlowReply).
pub struct Pending {
    reply: oneshot::Receiver<Answered>,
    if_stopped: RequestError,
}

impl std::fmt::Debug for Pending {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Future for Pending {
    type Output = Result<Vec<u8>, RequestError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.reply).poll(context).map(|reply| {
            match reply.map_or(Err(self.if_stopped), |it| it.result)? {
                Reply::Machine(reply) => Ok(reply),
                _ => unreachable!("the state machine answers commands and queries"),
            }
        })
    }
}
