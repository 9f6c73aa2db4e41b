//! The administrator's connections to the peer port.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use crate::frame::write_message;
use crate::handshake::{Connection, Established};
use crate::revocation::PeerKey;
use crate::{Endpoint, Member, NetError};

const MESSAGE_BYTES_MAX: usize = 16 << 20;
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// Far above what a handshake takes on any link that a cluster can run on.
const OPEN_TIMEOUT: Duration = Duration::from_secs(60);

/// Either end of a connection between the administrator and a member. Nothing passes once the key of
/// the other end is revoked.
pub struct AdminConnection {
    pub(crate) key: PeerKey,
    pub(crate) connection: Connection,
}

impl AdminConnection {
    /// `endpoint` must hold the administrator's key.
    pub async fn open(endpoint: &Endpoint, member: &Member) -> Result<Self, NetError> {
        let Established { key, connection, .. } =
            timeout(OPEN_TIMEOUT, endpoint.dial(member)).await??;
        Ok(Self { key, connection })
    }

    /// The generation of the other end's key.
    pub fn generation(&self) -> u64 {
        self.key.generation
    }

    fn check_key(&self) -> Result<(), NetError> {
        if self.key.is_revoked() { Err(NetError::PeerRevoked) } else { Ok(()) }
    }

    /// Sends a message of up to 16 MiB.
    pub async fn send(&mut self, message: &[u8]) -> Result<(), NetError> {
        self.check_key()?;
        timeout(SEND_TIMEOUT, write_message(&mut self.connection.stream, message)).await?
    }

    /// The next message, if it comes `within` the time given.
    pub async fn receive(&mut self, within: Duration) -> Result<Bytes, NetError> {
        let message = timeout(within, self.connection.next(MESSAGE_BYTES_MAX)).await??;
        self.check_key().map(|()| message)
    }
}
