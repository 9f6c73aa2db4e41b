//! The link to one peer: a bounded queue, and a task that dials and drains it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use crate::event::report;
use crate::frame::write_frames;
use crate::handshake::{Connection, Established};
use crate::queue::Queue;
use crate::{Endpoint, Event, Member, NetError, Principal};

const REDIAL_MIN: Duration = Duration::from_millis(10);
const REDIAL_MAX: Duration = Duration::from_millis(500);

/// Dials that time out take these in turn. The long ones are for slow links, and the short ones soon
/// find a peer that was frozen and has moved.
const DIAL_TIMEOUTS: [Duration; 4] = [
    Duration::from_secs(10),
    Duration::from_secs(30),
    Duration::from_secs(10),
    Duration::from_secs(120),
];

/// A client and a member speak several times a second, and a large message may take long.
const SILENCE_MAX: Duration = Duration::from_secs(120);

/// The sending side of one connection.
#[derive(Default)]
pub(crate) struct Link {
    /// `None` while there is no connection.
    queue: Mutex<Option<Queue>>,
    queued: Notify,
    /// Rung when the peer dials us, since it will now answer too.
    pub(crate) peer_is_back: Notify,
}

impl Link {
    pub(crate) fn connected() -> Self {
        Self { queue: Mutex::new(Some(Queue::default())), ..Self::default() }
    }

    fn queue(&self) -> MutexGuard<'_, Option<Queue>> {
        self.queue.lock().expect("no holder of a link's queue panics")
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.queue().is_some()
    }

    /// Returns whether the message was queued.
    pub(crate) fn send(&self, push: impl FnOnce(&mut Queue) -> bool) -> bool {
        let is_queued = self.queue().as_mut().is_some_and(push);
        if is_queued {
            self.queued.notify_one();
        }
        is_queued
    }

    pub(crate) async fn run(
        self: Arc<Self>,
        endpoint: Arc<Endpoint>,
        member: Member,
        events: mpsc::Sender<Event>,
    ) {
        let Member { id, name, address } = &member;
        let (mut pause, mut last_failure) = (REDIAL_MIN, String::new());
        let mut timeouts = 0;
        loop {
            let dialled = timeout(DIAL_TIMEOUTS[timeouts], endpoint.dial(&member)).await;
            timeouts = if dialled.is_ok() { 0 } else { (timeouts + 1) % DIAL_TIMEOUTS.len() };
            let Err(failure) = match dialled.unwrap_or(Err(NetError::Timeout)) {
                Ok(Established { key, connection, version }) => {
                    tracing::info!(peer = name, address, version, "connected");
                    (pause, last_failure) = (REDIAL_MIN, String::new());
                    *self.queue() = Some(Queue::default());
                    let _ = events.send(Event::LinkUp(*id)).await;
                    if let Principal::Client(_) = endpoint.principal {
                        let limit = endpoint.config.message_bytes_max;
                        let ended = self
                            .converse(connection, limit, &events, |it| Event::Message(*id, it))
                            .await;
                        let _ = events.send(Event::LinkDown(*id)).await;
                        ended
                    } else {
                        tokio::select! {
                            ended = self.drain(connection) => ended,
                            () = key.revoked() => Err(std::io::Error::other("its key was renewed").into()),
                        }
                    }
                }
                Err(NetError::Removed) => {
                    return events.send(Event::Dismissed(*id)).await.unwrap_or(());
                }
                Err(failure) => Err(failure),
            };
            *self.queue() = None;
            if failure.to_string() != last_failure {
                last_failure = failure.to_string();
                tracing::info!(peer = name, address, error = last_failure, "cannot reach a peer");
            }
            let _ = timeout(pause, self.peer_is_back.notified()).await;
            pause = REDIAL_MAX.min(pause * 2);
        }
    }

    async fn drain(&self, connection: Connection) -> Result<Infallible, NetError> {
        let (mut stream, mut frames) = (connection.stream, Vec::new());
        loop {
            tokio::select! {
                biased;
                () = self.queued.notified() => {}
                // The peer sends nothing this way, so whatever comes is the end.
                _ = stream.read_u8() => {
                    return Err(std::io::Error::other("it closed the connection").into());
                }
            }
            self.write_all(&mut stream, &mut frames).await?;
        }
    }

    async fn write_all(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        frames: &mut Vec<u8>,
    ) -> Result<(), NetError> {
        loop {
            self.queue().as_mut().expect("the link is connected").take(frames);
            if frames.is_empty() {
                return Ok(());
            }
            write_frames(stream, frames).await?;
        }
    }

    /// Drains the queue into a connection that carries messages the other way too.
    pub(crate) async fn converse(
        &self,
        connection: Connection,
        limit: usize,
        events: &mpsc::Sender<Event>,
        event: impl Fn(Bytes) -> Event,
    ) -> Result<Infallible, NetError> {
        let ((mut reader, mut writer), mut frames) = (connection.split(), Vec::new());
        let read = async {
            loop {
                let message = timeout(SILENCE_MAX, reader.next(limit)).await??;
                report(events, message.len(), event(message)).await;
            }
        };
        let write = async {
            loop {
                self.queued.notified().await;
                self.write_all(&mut writer, &mut frames).await?;
            }
        };
        tokio::select! {
            ended = read => ended,
            ended = write => ended,
        }
    }
}
