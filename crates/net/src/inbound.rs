//! The peer port: handshakes, then one reader for each peer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::handshake::{Caller, Connection};
use crate::outbound::Link;
use crate::{Endpoint, Event, admin};

/// Beyond this many, the oldest handshake makes way, so idle strangers cannot lock peers out.
const HANDSHAKES_MAX: usize = 128;

/// How long to wait when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) async fn listen(
    listener: TcpListener,
    endpoint: Arc<Endpoint>,
    links: Vec<Arc<Link>>,
    events: mpsc::Sender<Event>,
) {
    let (mut handshakes, mut pending) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    let mut readers = JoinSet::new();
    let mut reader_of: Vec<Option<AbortHandle>> = vec![None; links.len()];
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let Ok((socket, address)) = accepted else {
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                };
                pending.retain(|handshake| !handshake.is_finished());
                if pending.len() == HANDSHAKES_MAX && let Some(oldest) = pending.pop_front() {
                    oldest.abort();
                }
                let (endpoint, events) = (endpoint.clone(), events.clone());
                pending.push_back(handshakes.spawn(async move {
                    let outcome = match endpoint.accept(socket).await {
                        Ok((Caller::Member(peer), connection)) => return Some((peer, connection)),
                        Ok((Caller::Administrator, connection)) => {
                            admin::answer(connection, events).await
                        }
                        Err(refusal) => Err(refusal),
                    };
                    if let Err(refusal) = outcome {
                        tracing::debug!("closed the connection from {address}: {refusal}");
                    }
                    None
                }));
            }
            Some(handshake) = handshakes.join_next() => {
                let Ok(Some((peer, connection))) = handshake else { continue };
                let limit = endpoint.terms.message_bytes_max;
                let reader = readers.spawn(read(peer, connection, limit, events.clone()));
                // The old connection may be dead without our knowing.
                if let Some(old) = reader_of[peer].replace(reader) {
                    old.abort();
                }
                links[peer].peer_is_back.notify_one();
            }
            Some(_) = readers.join_next() => {}
        }
    }
}

async fn read(peer: usize, mut connection: Connection, limit: usize, events: mpsc::Sender<Event>) {
    while let Ok(message) = connection.next(limit).await
        && events.send(Event::Message(peer, message)).await.is_ok()
    {}
    let _ = events.send(Event::LinkDown(peer)).await;
}
