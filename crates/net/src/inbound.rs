//! The peer port: handshakes, then one reader for each peer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::clients::ClientConnections;
use crate::event::report;
use crate::handshake::{Connection, Established};
use crate::outbound::Link;
use crate::revocation::PeerKey;
use crate::{AdminConnection, Endpoint, Event, NetError, Principal, accept};

/// Beyond this many, the oldest handshake makes way, so idle strangers cannot lock peers out.
const HANDSHAKES_MAX: usize = 128;

/// What the listener must know of the peers.
#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) links: BTreeMap<u64, Arc<Link>>,
    pub(crate) refused: Vec<u64>,
}

pub(crate) async fn listen(
    listener: TcpListener,
    endpoint: Arc<Endpoint>,
    mut peers: watch::Receiver<Peers>,
    clients: Arc<ClientConnections>,
    events: mpsc::Sender<Event>,
) {
    let (mut handshakes, mut pending) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    let (mut readers, mut reader_of) = (JoinSet::new(), BTreeMap::<u64, AbortHandle>::new());
    let mut client_connections = 0;
    loop {
        tokio::select! {
            (socket, address) = accept(&listener) => {
                pending.retain(|handshake| !handshake.is_finished());
                if pending.len() == HANDSHAKES_MAX && let Some(oldest) = pending.pop_front() {
                    oldest.abort();
                }
                let (endpoint, events, peers) = (endpoint.clone(), events.clone(), peers.clone());
                pending.push_back(handshakes.spawn(async move {
                    match endpoint.accept(socket, |id| peers.borrow().refused.contains(&id)).await {
                        Ok(Established { key, connection, .. }) if key.holder == Principal::Administrator => {
                            _ = events.send(Event::Admin(AdminConnection { key, connection }.into())).await;
                        }
                        Ok(accepted) => return Some(accepted),
                        Err(NetError::MemberOfOtherCluster) => _ = events.send(Event::OtherCluster(address)).await,
                        Err(error @ (NetError::PeerRevoked | NetError::NameNotAllowed | NetError::OnlyForClients)) => {
                            tracing::warn!(%address, %error, "refused a connection");
                        }
                        Err(error) => tracing::debug!(%address, %error, "refused a connection"),
                    }
                    None
                }));
            }
            Some(handshake) = handshakes.join_next() => {
                let limit = endpoint.config.message_bytes_max;
                let Ok(Some(Established { key, connection, .. })) = handshake else { continue };
                let peer = match key.holder {
                    Principal::Member(peer) => peer,
                    Principal::Client(client) => {
                        client_connections += 1;
                        readers.spawn(clients.clone().serve(client_connections, client, connection, limit, events.clone()));
                        continue;
                    }
                    Principal::Administrator => continue,
                };
                let reader = readers.spawn(read(peer, key, connection, limit, events.clone()));
                // The old connection may be dead without our knowing.
                if let Some(old) = reader_of.insert(peer, reader) {
                    old.abort();
                }
                peers.borrow().links.get(&peer).inspect(|link| link.peer_is_back.notify_one());
            }
            Ok(()) = peers.changed() => {}
            Some(_) = readers.join_next() => {}
        }
        let is_over = |id: &u64, reader: &mut AbortHandle| {
            reader.is_finished() || peers.borrow().refused.contains(id)
        };
        reader_of.extract_if(.., is_over).for_each(|(_, reader)| reader.abort());
    }
}

async fn read(
    peer: u64,
    key: PeerKey,
    mut connection: Connection,
    limit: usize,
    events: mpsc::Sender<Event>,
) {
    let pass_on = async {
        while let Ok(message) = connection.next(limit).await {
            report(&events, message.len(), Event::Message(peer, message)).await;
        }
    };
    tokio::select! {
        () = pass_on => {}
        () = key.revoked() => {}
    }
    let _ = events.send(Event::LinkDown(peer)).await;
}
