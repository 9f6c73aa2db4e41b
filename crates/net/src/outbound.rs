//! The link to one peer: a bounded queue, and a task that dials and drains it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncReadExt;
use tokio::sync::{Notify, mpsc};

use crate::frame::write_frames;
use crate::handshake::Connection;
use crate::{Endpoint, Event, NetError};

/// Beyond this, messages to a peer that does not read are dropped.
pub(crate) const QUEUE_BYTES_MAX: usize = 128 << 20;

/// What a queued message costs beyond its bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 128;

const REDIAL_MIN: Duration = Duration::from_millis(10);
const REDIAL_MAX: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Link {
    queue: Mutex<Queue>,
    queued: Notify,
    /// Rung when the peer dials us, since it will now answer too.
    pub(crate) peer_is_back: Notify,
}

#[derive(Default)]
struct Queue {
    connected: bool,
    messages: Vec<Bytes>,
    /// Includes the messages that are being written.
    bytes: usize,
}

fn weight(message: &Bytes) -> usize {
    message.len() + MESSAGE_OVERHEAD_BYTES
}

impl Link {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("no holder of a link's queue panics")
    }

    /// Returns whether the message was queued.
    pub(crate) fn send(&self, message: Bytes) -> bool {
        let mut queue = self.queue();
        let fits = queue.connected && queue.bytes < QUEUE_BYTES_MAX;
        if fits {
            queue.bytes += weight(&message);
            queue.messages.push(message);
            self.queued.notify_one();
        }
        fits
    }

    pub(crate) async fn run(
        self: Arc<Self>,
        endpoint: Arc<Endpoint>,
        peer: usize,
        events: mpsc::Sender<Event>,
    ) {
        let member = &endpoint.terms.members[peer];
        let (mut pause, mut last_failure) = (REDIAL_MIN, String::new());
        loop {
            let Err(failure) = match endpoint.dial(peer).await {
                Ok(connection) => {
                    tracing::info!("connected to {} at {}", member.name, member.address);
                    (pause, last_failure) = (REDIAL_MIN, String::new());
                    self.queue().connected = true;
                    let _ = events.send(Event::LinkUp(peer)).await;
                    self.drain(connection).await
                }
                Err(failure) => Err(failure),
            };
            *self.queue() = Queue::default();
            if failure.to_string() != last_failure {
                last_failure = failure.to_string();
                tracing::info!("cannot reach {} at {}: {failure}", member.name, member.address);
            }
            let _ = tokio::time::timeout(pause, self.peer_is_back.notified()).await;
            pause = REDIAL_MAX.min(pause * 2);
        }
    }

    async fn drain(&self, connection: Connection) -> Result<std::convert::Infallible, NetError> {
        let (mut stream, mut messages, mut scratch) = (connection.stream, Vec::new(), Vec::new());
        loop {
            tokio::select! {
                biased;
                () = self.queued.notified() => {}
                // The peer sends nothing this way, so whatever comes is the end.
                _ = stream.read_u8() => {
                    return Err(std::io::Error::other("it closed the connection").into());
                }
            }
            std::mem::swap(&mut self.queue().messages, &mut messages);
            write_frames(&mut stream, &messages, &mut scratch).await?;
            let written: usize = messages.drain(..).map(|message| weight(&message)).sum();
            self.queue().bytes -= written;
        }
    }
}
