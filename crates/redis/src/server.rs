//! The front door: sockets on one side, a cluster on the other, and a session between.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use hedgerow::{Client, Pending};
use hedgerow_net::{ClientTls, accept};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::login::Doorman;
use crate::{ServerInfo, Session};

/// A connection's reads start small, so idle ones cost little, and double while they come full.
const READ_BYTES_MIN: usize = 1 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// How long to discard a refused client's bytes. Closing on them would reset the connection, and
/// could take the error with it.
const LINGER: Duration = Duration::from_secs(2);

/// How long the commands that have been read get to be answered when the door closes.
const DRAIN: Duration = Duration::from_secs(2);

/// Of that, how long each connection lingers.
const LINGER_WHEN_CLOSING: Duration = Duration::from_millis(50);

/// A client that must log in is cut off if it has not after this long.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

struct Door {
    cluster: Client,
    tls: Option<ClientTls>,
    doorman: Doorman,
    is_closing: watch::Sender<bool>,
}

/// Serves Redis clients until `closed`, and then answers what it has read. Dropping the future
/// closes their connections at once.
pub async fn serve(
    (listener, tls): (TcpListener, Option<ClientTls>),
    cluster: Client,
    server: ServerInfo,
    closed: impl Future<Output = ()>,
) {
    let doorman = Doorman::new(cluster.clone());
    let door = Arc::new(Door { cluster, tls, doorman, is_closing: watch::Sender::new(false) });
    let (server, mut connections) = (Arc::new(server), JoinSet::new());
    let admit = async {
        for id in 1.. {
            let (socket, _) = accept(&listener).await;
            while connections.try_join_next().is_some() {}
            if connections.len() < server.clients_max {
                connections.spawn(door.clone().open(socket, Session::new(id, server.clone())));
            } else if let (Ok(mut socket), None) = (socket.into_std(), &door.tls) {
                let _ = io::Write::write(&mut socket, b"-ERR max number of clients reached\r\n");
            }
        }
    };
    tokio::select! {
        () = admit => {}
        () = closed => {}
    }
    drop(listener);
    door.is_closing.send_replace(true);
    let _ = tokio::time::timeout(DRAIN, async { while connections.join_next().await.is_some() {} })
        .await;
}

impl Door {
    async fn open(self: Arc<Self>, mut socket: TcpStream, session: Session) -> io::Result<()> {
        socket.set_nodelay(true)?;
        match &self.tls {
            None => self.converse(socket.split(), session).await,
            Some(tls) => {
                let stream = tls
                    .accept(socket)
                    .await
                    .inspect_err(|error| tracing::debug!(%error, "refused a client"));
                self.converse(tokio::io::split(stream.map_err(io::Error::other)?), session).await
            }
        }
    }

    async fn converse(
        &self,
        (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
        mut session: Session,
    ) -> io::Result<()> {
        let (mut in_flight, mut is_closing) =
            (VecDeque::<Pending>::new(), self.is_closing.subscribe());
        let mut closing = std::pin::pin!(async { _ = is_closing.wait_for(|&it| it).await });
        let mut login_timer =
            session.is_stranger().then(|| Box::pin(tokio::time::sleep(LOGIN_TIMEOUT)));
        let (mut read_bytes, mut output_peak) = (READ_BYTES_MIN, 0);
        let (mut is_done_reading, mut writes) = (false, false);
        loop {
            while let Some(request) = session.next_request() {
                in_flight.push_back(self.cluster.submit(request).await);
            }
            if let Some(login) = session.login() {
                session.on_verdict(self.doorman.judge(login).await);
                continue;
            }
            login_timer.take_if(|_| !session.is_stranger());
            let reads = session.wants_input() && !is_done_reading;
            if session.is_ignored() {
                tracing::warn!("closed a connection that left too many replies unread");
                return Ok(());
            }
            let (input, output) = session.buffers();
            output_peak = output_peak.max(output.len());
            if input.capacity() - input.len() < read_bytes / 2 {
                input.reserve(read_bytes);
            }
            let room = input.capacity() - input.len();
            writes |= !output.is_empty();
            tokio::select! {
                biased;
                Some(reply) = async { Some(in_flight.front_mut()?.await) } => {
                    in_flight.pop_front();
                    session.on_reply(reply);
                }
                written = write_some(&mut writer, output), if writes => {
                    written?;
                    writes = !output.is_empty();
                    if !writes && std::mem::take(&mut output_peak) > READ_BYTES_MAX {
                        *output = BytesMut::new();
                    }
                }
                Some(()) = async { login_timer.as_mut()?.await; Some(()) }, if reads || writes => return Ok(()),
                () = &mut closing, if reads => is_done_reading = true,
                count = reader.read_buf(input), if reads => match count {
                    // Many clients close a TLS connection without saying so.
                    Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                    Ok(0) | Err(_) => is_done_reading = true,
                    Ok(count) if count == room => read_bytes = READ_BYTES_MAX.min(2 * read_bytes),
                    Ok(_) => {}
                },
                else => break,
            }
        }
        writer.shutdown().await?;
        let linger = if *self.is_closing.borrow() { LINGER_WHEN_CLOSING } else { LINGER };
        let _ = tokio::time::timeout(linger, tokio::io::copy(&mut reader, &mut tokio::io::sink()))
            .await;
        Ok(())
    }
}

/// TLS may hold back the last of the output until it is flushed.
async fn write_some(
    writer: &mut (impl AsyncWrite + Unpin),
    output: &mut BytesMut,
) -> io::Result<()> {
    writer.write_buf(output).await?;
    if output.is_empty() { writer.flush().await } else { Ok(()) }
}
