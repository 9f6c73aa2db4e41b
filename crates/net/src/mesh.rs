use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::lines::Lines;
use crate::outbound::Link;
use crate::queue::Queue;
use crate::{AdminLine, Endpoint, Member, inbound};

/// Readers wait while this many events are unhandled, and TCP then slows the senders.
const EVENTS_MAX: usize = 256;

/// After a message of this size, its reader waits until it has been handled.
const LARGE_BYTES: usize = 256 << 10;

/// Passes on a message of that many `bytes`.
pub(crate) async fn report(events: &mpsc::Sender<Event>, bytes: usize, event: Event) {
    if events.send(event).await.is_ok() && bytes > LARGE_BYTES {
        let _ = events.reserve_many(EVENTS_MAX).await;
    }
}

/// What the mesh reports. Members go by their ids.
pub enum Event {
    /// A message from any member that is not refused, whether this one dials it or not.
    Message(u64, Bytes),
    /// Messages to this peer now go out.
    LinkUp(u64),
    /// The peer's connection to this member ended.
    LinkDown(u64),
    /// That peer has refused this member as removed.
    Dismissed(u64),
    /// A client has sent a message.
    Client {
        /// Numbers its connection.
        line: u64,
        /// What its certificate names.
        client: u64,
        /// The message.
        message: Bytes,
    },
    /// The administrator has connected.
    Admin(Box<AdminLine>),
}

#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) links: BTreeMap<u64, Arc<Link>>,
    pub(crate) refused: Vec<u64>,
}

/// The connections of one member, or one client. Dropping it closes them.
pub struct Mesh {
    endpoint: Arc<Endpoint>,
    events: mpsc::Sender<Event>,
    peers: watch::Sender<Peers>,
    diallers: BTreeMap<u64, (Member, Arc<Link>, AbortHandle)>,
    lines: Arc<Lines>,
    tasks: JoinSet<()>,
}

impl Mesh {
    /// Accepts on `listener`, and dials nobody yet.
    pub fn start(endpoint: Endpoint, listener: TcpListener) -> (Self, mpsc::Receiver<Event>) {
        let (mut mesh, receiver) = Self::dial_only(endpoint);
        let Self { endpoint, events, peers, lines, tasks, .. } = &mut mesh;
        let (endpoint, peers) = (endpoint.clone(), peers.subscribe());
        tasks.spawn(inbound::listen(listener, endpoint, peers, lines.clone(), events.clone()));
        (mesh, receiver)
    }

    /// For a client, to which members answer on its own connections.
    pub fn dial_only(endpoint: Endpoint) -> (Self, mpsc::Receiver<Event>) {
        let ((events, receiver), endpoint) = (mpsc::channel(EVENTS_MAX), Arc::new(endpoint));
        let (peers, diallers, lines, tasks) = Default::default();
        (Self { endpoint, events, peers, diallers, lines, tasks }, receiver)
    }

    /// Keeps dialling `members` and no others, and turns away those that are `refused`.
    pub fn set_peers(&mut self, members: Vec<Member>, refused: Vec<u64>) {
        let gone = self.diallers.extract_if(.., |_, (member, ..)| !members.contains(member));
        gone.for_each(|(_, (.., task))| task.abort());
        while self.tasks.try_join_next().is_some() {}
        for member in members {
            if !self.diallers.contains_key(&member.id) {
                let link = Arc::<Link>::default();
                let dial =
                    link.clone().run(self.endpoint.clone(), member.clone(), self.events.clone());
                self.diallers.insert(member.id, (member, link, self.tasks.spawn(dial)));
            }
        }
        let links = self.diallers.iter().map(|(&id, (_, link, _))| (id, link.clone())).collect();
        self.peers.send_replace(Peers { links, refused });
    }

    fn send(&self, peer: u64, push: impl FnOnce(&mut Queue) -> bool) -> bool {
        self.diallers.get(&peer).is_some_and(|(_, link, _)| link.send(push))
    }

    /// Whether messages to this peer go out.
    pub fn is_connected(&self, peer: u64) -> bool {
        self.diallers.get(&peer).is_some_and(|(_, link, _)| link.is_connected())
    }

    /// Queues a small message, ahead of all bulk data, and never waits. Returns false if it was
    /// dropped instead, because the peer is not connected or has not read the last 16 MiB of them.
    pub fn send_urgent(&self, peer: u64, message: &[u8]) -> bool {
        self.send(peer, |queue| queue.push_urgent(message))
    }

    /// The same for a message of any size, of which 128 MiB may wait.
    pub fn send_bulk(&self, peer: u64, message: Bytes) -> bool {
        self.send(peer, |queue| queue.push_bulk(message))
    }

    /// Queues a message for a client, within the same limits.
    pub fn tell(&self, line: u64, message: Bytes, is_urgent: bool) -> bool {
        self.lines.get(line).is_some_and(|link| match is_urgent {
            true => link.send(|queue| queue.push_urgent(&message)),
            false => link.send(|queue| queue.push_bulk(message)),
        })
    }

    /// Closes every connection, and returns once the port is free.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
    }
}
