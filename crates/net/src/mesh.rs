use std::sync::Arc;

use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::outbound::Link;
use crate::{Endpoint, inbound};

/// Readers wait while this many events are unhandled, and TCP then slows the senders.
const EVENTS_MAX: usize = 256;

/// What the mesh reports. Members are numbered as in [`Terms::members`](crate::Terms::members).
#[derive(Debug)]
pub enum Event {
    /// A peer's message.
    Message(usize, Bytes),
    /// Messages to this peer now go out.
    LinkUp(usize),
    /// The peer's connection to this member ended.
    LinkDown(usize),
    /// The administrator's request, and where its answer goes.
    AdminCall(Bytes, oneshot::Sender<Bytes>),
}

/// One member's connections. Dropping it closes them.
pub struct Mesh {
    links: Vec<Arc<Link>>,
    tasks: JoinSet<()>,
}

impl Mesh {
    /// Accepts on `listener`, and keeps dialling every member but `me`.
    pub fn start(
        endpoint: Endpoint,
        me: usize,
        listener: TcpListener,
    ) -> (Self, mpsc::Receiver<Event>) {
        let (events, receiver) = mpsc::channel(EVENTS_MAX);
        let endpoint = Arc::new(endpoint);
        let links: Vec<Arc<Link>> = endpoint.terms.members.iter().map(|_| Arc::default()).collect();
        let mut tasks = JoinSet::new();
        for (peer, link) in links.iter().enumerate().filter(|&(peer, _)| peer != me) {
            tasks.spawn(link.clone().run(endpoint.clone(), peer, events.clone()));
        }
        tasks.spawn(inbound::listen(listener, endpoint, links.clone(), events));
        (Self { links, tasks }, receiver)
    }

    /// Queues a small message, ahead of all bulk data, and never waits. Returns false if it was
    /// dropped instead, because the peer is not connected or has not read the last 16 MiB of them.
    pub fn send_urgent(&self, peer: usize, message: &[u8]) -> bool {
        self.links[peer].send(|queue| queue.push_urgent(message))
    }

    /// The same for a message of any size, of which 128 MiB may wait.
    pub fn send_bulk(&self, peer: usize, message: Bytes) -> bool {
        self.links[peer].send(|queue| queue.push_bulk(message))
    }

    /// Closes every connection, and returns once the port is free.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
    }
}
