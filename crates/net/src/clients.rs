//! The connections of clients that hold a key of the cluster's. Messages pass both ways on each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::mpsc;

use crate::Event;
use crate::handshake::Connection;
use crate::outbound::Link;

/// Further connections with one key are turned away.
const CONNECTIONS_MAX: usize = 1024;

/// One client's connection.
struct Entry {
    client: u64,
    link: Arc<Link>,
}

/// The clients' connections, by their numbers.
#[derive(Default)]
pub(crate) struct ClientConnections(Mutex<BTreeMap<u64, Entry>>);

impl ClientConnections {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.0.lock().expect("no holder of the connections panics")
    }

    pub(crate) fn get(&self, number: u64) -> Option<Arc<Link>> {
        self.entries().get(&number).map(|entry| entry.link.clone())
    }

    pub(crate) async fn serve(
        self: Arc<Self>,
        number: u64,
        client: u64,
        connection: Connection,
        message_bytes_max: usize,
        events: mpsc::Sender<Event>,
    ) {
        if self.entries().values().filter(|entry| entry.client == client).count() >= CONNECTIONS_MAX
        {
            return tracing::warn!(
                "turned a client away, as {CONNECTIONS_MAX} with its key are connected"
            );
        }
        let link = Arc::new(Link::connected());
        self.entries().insert(number, Entry { client, link: link.clone() });
        let event = |message| Event::Client { connection: number, client, message };
        let Err(error) = link.converse(connection, message_bytes_max, &events, event).await;
        tracing::debug!(%error, "a client has gone");
        self.entries().remove(&number);
    }
}
