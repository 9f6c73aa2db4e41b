//! Where each session's receipts go.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::Instant;

use crate::interface::ClientConnection;
use crate::protocol::{ClientId, SessionId};

/// A client says hello several times a second.
const SILENCE_MAX: Duration = Duration::from_secs(30);

/// The most routes for one client key.
const ROUTES_MAX: usize = 4096;

/// How long that many bytes are given to pass between a client and a member.
pub(super) fn time_to_pass(bytes: usize) -> Duration {
    const BYTES_PER_SECOND: f64 = 8e6;
    Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
}

/// The connection on which a session last said hello, and when.
#[derive(Debug)]
struct Route {
    connection: ClientConnection,
    heard: Instant,
}

/// The route of each session of each client key.
#[derive(Debug, Default)]
pub(super) struct ClientRoutes(BTreeMap<ClientId, BTreeMap<SessionId, Route>>);

impl ClientRoutes {
    pub(super) fn add(
        &mut self,
        client: ClientId,
        session: SessionId,
        connection: ClientConnection,
        now: Instant,
    ) {
        let routes = self.0.entry(client).or_default();
        if !routes.contains_key(&session) {
            routes.retain(|_, route| {
                route.connection != connection && now - route.heard < SILENCE_MAX
            });
        }
        if routes.len() < ROUTES_MAX || routes.contains_key(&session) {
            routes.insert(session, Route { connection, heard: now });
        }
    }

    pub(super) fn connection_of(
        &self,
        client: ClientId,
        session: SessionId,
    ) -> Option<ClientConnection> {
        Some(self.0.get(&client)?.get(&session)?.connection)
    }
}
