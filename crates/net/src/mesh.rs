use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::clients::ClientConnections;
use crate::event::EVENTS_MAX;
use crate::inbound::{self, Peers};
use crate::outbound::Link;
use crate::queue::BULK_BYTES_MAX;
use crate::{Endpoint, Event, Generations, Member};

/// The connections of one member, or one client. Dropping it closes them.
pub struct Mesh {
    endpoint: Arc<Endpoint>,
    events: mpsc::Sender<Event>,
    peers: watch::Sender<Peers>,
    diallers: BTreeMap<u64, (Member, Arc<Link>, AbortHandle)>,
    clients: Arc<ClientConnections>,
    tasks: JoinSet<()>,
    bulk_bytes_max: usize,
}

impl Mesh {
    /// Accepts on `listener`, and dials nobody yet.
    pub fn start(endpoint: Endpoint, listener: TcpListener) -> (Self, mpsc::Receiver<Event>) {
        let (mut mesh, receiver) = Self::dial_only(endpoint);
        let Self { endpoint, events, peers, clients, tasks, .. } = &mut mesh;
        let (endpoint, peers) = (endpoint.clone(), peers.subscribe());
        tasks.spawn(inbound::listen(listener, endpoint, peers, clients.clone(), events.clone()));
        (mesh, receiver)
    }

    /// For a client, to which members answer on its own connections.
    pub fn dial_only(endpoint: Endpoint) -> (Self, mpsc::Receiver<Event>) {
        let ((events, receiver), endpoint) = (mpsc::channel(EVENTS_MAX), Arc::new(endpoint));
        let (peers, diallers, clients, tasks) = Default::default();
        (
            Self {
                endpoint,
                events,
                peers,
                diallers,
                clients,
                tasks,
                bulk_bytes_max: BULK_BYTES_MAX,
            },
            receiver,
        )
    }

    /// Lowers how much bulk data may wait for each link.
    pub fn limit_queues(&mut self, bytes: usize) {
        self.bulk_bytes_max = BULK_BYTES_MAX.min(bytes);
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

    /// Turns away the keys that are older than these, and ends their connections.
    pub fn accept_only(&self, generations: Generations) {
        self.endpoint.accepted.send_replace(generations);
    }

    /// Whose connections these are.
    pub fn endpoint(&self) -> Arc<Endpoint> {
        self.endpoint.clone()
    }

    /// Whether messages to this peer go out.
    pub fn is_connected(&self, peer: u64) -> bool {
        self.diallers.get(&peer).is_some_and(|(_, link, _)| link.is_connected())
    }

    /// Queues a message, and never waits. An urgent one must be small, and goes ahead of all others.
    /// Returns false if it was dropped instead, because the peer is not connected, or has left
    /// 16 MiB of urgent messages or 128 MiB of others unread.
    pub fn send(&self, peer: u64, message: Bytes, is_urgent: bool) -> bool {
        self.diallers.get(&peer).is_some_and(|(_, link, _)| self.push(link, message, is_urgent))
    }

    /// Queues a message for a client's connection, as [`send`](Self::send) does for a peer.
    pub fn send_to_client(&self, connection: u64, message: Bytes, is_urgent: bool) -> bool {
        self.clients.get(connection).is_some_and(|link| self.push(&link, message, is_urgent))
    }

    /// Closes every connection, and returns once the port is free.
    pub async fn close(mut self) {
        self.tasks.shutdown().await;
    }

    fn push(&self, link: &Link, message: Bytes, is_urgent: bool) -> bool {
        link.send(|queue| match is_urgent {
            true => queue.push_urgent(&message),
            false => queue.push_bulk(message, self.bulk_bytes_max),
        })
    }
}
