//! What handles send to the task behind them.

use hedgerow_consensus::{Position, Signature};
use hedgerow_replica::{Attestation, Change, Handover, KeyHolder};
use hedgerow_store::Checkpoint;
use tokio::sync::{mpsc, oneshot};

use crate::admission::Ticket;
use crate::{RequestError, Status};

/// The most inputs of one kind between two polls, so that none starves the others.
pub(crate) const INPUTS_PER_TURN_MAX: usize = 1024;

/// What [`Client::submit`](crate::Client::submit) takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// For [`StateMachine::apply`](crate::StateMachine::apply), on every member.
    Command(Vec<u8>),
    /// For [`StateMachine::query`](crate::StateMachine::query).
    Query(Vec<u8>),
}

pub(crate) type Saved = (Checkpoint, Position, Option<Attestation>);

pub(crate) type Respond = oneshot::Sender<Result<Vec<u8>, RequestError>>;

/// What a [`Node`](crate::Node) or the administrator asks of the driver.
pub(crate) enum Call {
    Task(Task, Respond, Option<Ticket>),
    /// With whether to wait for an attestation.
    Save(oneshot::Sender<Saved>, bool),
    Handovers(oneshot::Sender<Vec<Handover>>, u32),
    Status(oneshot::Sender<Status>),
    /// Lets the founders start the cluster.
    Found,
    Stop,
}

pub(crate) enum Task {
    Request(Request),
    Change(Change, Option<(u32, Signature)>),
    Barrier,
    KeyUsed(KeyHolder, u64),
}

/// A way to the driver that does not keep it running, since a node stops with its last handle.
#[derive(Clone)]
pub(crate) struct WeakCalls(pub(crate) mpsc::WeakUnboundedSender<Call>);

impl WeakCalls {
    /// `None` if the driver has stopped.
    pub(crate) fn send(&self, call: Call) -> Option<()> {
        self.0.upgrade()?.send(call).ok()
    }

    /// Sends a call and waits for its response. `None` if the driver stops first.
    pub(crate) async fn ask<T>(&self, make: impl FnOnce(oneshot::Sender<T>) -> Call) -> Option<T> {
        let (respond, response) = oneshot::channel();
        self.send(make(respond))?;
        response.await.ok()
    }
}
