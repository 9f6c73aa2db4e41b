//! The connections of clients that hold a key of the cluster's. Messages pass both ways on each.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::mpsc;

use crate::Event;
use crate::handshake::Connection;
use crate::outbound::Link;

/// Further connections with one key are turned away.
const LINES_MAX: usize = 1024;

/// Each line's client and link.
#[derive(Default)]
pub(crate) struct Lines(Mutex<BTreeMap<u64, (u64, Arc<Link>)>>);

impl Lines {
    fn links(&self) -> MutexGuard<'_, BTreeMap<u64, (u64, Arc<Link>)>> {
        self.0.lock().expect("no holder of the lines panics")
    }

    pub(crate) fn get(&self, line: u64) -> Option<Arc<Link>> {
        self.links().get(&line).map(|(_, link)| link.clone())
    }

    pub(crate) async fn serve(
        self: Arc<Self>,
        (line, client): (u64, u64),
        (connection, limit): (Connection, usize),
        events: mpsc::Sender<Event>,
    ) {
        if self.links().values().filter(|(other, _)| *other == client).count() >= LINES_MAX {
            return tracing::warn!(
                "turned a client away, as {LINES_MAX} with its key are connected"
            );
        }
        let link = Arc::new(Link::connected());
        self.links().insert(line, (client, link.clone()));
        let event = |message| Event::Client { line, client, message };
        let Err(error) = link.converse((connection, limit), &events, event).await;
        tracing::debug!(%error, "a client has gone");
        self.links().remove(&line);
    }
}
