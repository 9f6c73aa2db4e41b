//! What connections report to the owner of the mesh.

use std::net::SocketAddr;

use bytes::Bytes;
use tokio::sync::mpsc;

use crate::AdminConnection;

/// Readers wait while this many events are unhandled, and TCP then slows the senders.
pub(crate) const EVENTS_MAX: usize = 256;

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
        connection: u64,
        /// What its certificate names.
        client: u64,
        /// The message.
        message: Bytes,
    },
    /// A member of another cluster has called from there, and has been refused. Its key is one that this member trusts.
    OtherCluster(SocketAddr),
    /// The administrator has connected.
    Admin(Box<AdminConnection>),
}
