//! The administrator's connections to the peer port.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use crate::frame::write_message;
use crate::handshake::Connection;
use crate::{Endpoint, Member, NetError};

const MESSAGE_BYTES_MAX: usize = 16 << 20;
const SEND_TIMEOUT: Duration = Duration::from_secs(60);

/// Either end of a connection between the administrator and a member.
pub struct AdminLine(pub(crate) Connection);

impl AdminLine {
    /// `endpoint` must hold the administrator's key.
    pub async fn open(endpoint: &Endpoint, member: &Member) -> Result<Self, NetError> {
        endpoint.dial(member).await.map(Self)
    }

    /// Sends a message of up to 16 MiB.
    pub async fn send(&mut self, message: &[u8]) -> Result<(), NetError> {
        timeout(SEND_TIMEOUT, write_message(&mut self.0.stream, message)).await?
    }

    /// The next message, if it comes `within` the time given.
    pub async fn receive(&mut self, within: Duration) -> Result<Bytes, NetError> {
        timeout(within, self.0.next(MESSAGE_BYTES_MAX)).await?
    }
}
