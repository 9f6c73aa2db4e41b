//! The administrator's calls: one request and one answer on a connection to the peer port.

use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::frame::write_message;
use crate::handshake::Connection;
use crate::{Endpoint, Event, NetError};

const CALL_BYTES_MAX: usize = 1 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends `request` to a member and returns its answer, if that comes `within` the time given.
/// `endpoint` must hold the administrator's key.
pub async fn ask(
    endpoint: &Endpoint,
    member: usize,
    request: Bytes,
    within: Duration,
) -> Result<Bytes, NetError> {
    timeout(within, async {
        let mut connection = endpoint.dial(member).await?;
        write_message(&mut connection.stream, &request).await?;
        connection.next(CALL_BYTES_MAX).await
    })
    .await?
}

pub(crate) async fn answer(
    mut connection: Connection,
    events: mpsc::Sender<Event>,
) -> Result<(), NetError> {
    timeout(ANSWER_TIMEOUT, async {
        let (respond, response) = oneshot::channel();
        let request = connection.next(CALL_BYTES_MAX).await?;
        let _ = events.send(Event::AdminCall(request, respond)).await;
        if let Ok(response) = response.await {
            write_message(&mut connection.stream, &response).await?;
        }
        Ok(connection.stream.shutdown().await?)
    })
    .await?
}
