//! The front door: sockets on one side, a node on the other, and a session between.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use hedgerow::{Node, Pending};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{ServerInfo, Session};

/// A connection's reads start small, so idle ones cost little, and double while they come full.
const READ_BYTES_MIN: usize = 1 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// How long to discard a refused client's bytes. Closing on them would reset the connection, and
/// could take the error with it.
const LINGER: Duration = Duration::from_secs(2);

/// How long to wait when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves Redis clients until the future is dropped, which closes their connections.
pub async fn serve(listener: TcpListener, node: Node, server: ServerInfo) {
    let (server, mut connections) = (Arc::new(server), JoinSet::new());
    for id in 1.. {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < server.clients_max {
            connections.spawn(converse(socket, Session::new(id, server.clone()), node.clone()));
        } else if let Ok(mut socket) = socket.into_std() {
            let _ = io::Write::write(&mut socket, b"-ERR max number of clients reached\r\n");
        }
    }
}

async fn converse(mut socket: TcpStream, mut session: Session, node: Node) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (mut reader, mut writer) = socket.split();
    let mut in_flight = VecDeque::<Pending>::new();
    let (mut read_bytes, mut output_peak, mut client_is_done) = (READ_BYTES_MIN, 0, false);
    loop {
        while let Some(request) = session.next_request() {
            in_flight.push_back(node.submit(request).await);
        }
        let reads = session.wants_input() && !client_is_done;
        if session.is_ignored() {
            tracing::warn!("closed a connection that left 1 GiB of replies unread");
            return Ok(());
        }
        let (input, output) = session.buffers();
        output_peak = output_peak.max(output.len());
        if input.capacity() - input.len() < read_bytes / 2 {
            input.reserve(read_bytes);
        }
        let (writes, room) = (!output.is_empty(), input.capacity() - input.len());
        tokio::select! {
            biased;
            Some(reply) = async { Some(in_flight.front_mut()?.await) } => {
                in_flight.pop_front();
                session.on_reply(reply);
            }
            written = writer.write_buf(output), if writes => {
                written?;
                if output.is_empty() && std::mem::take(&mut output_peak) > READ_BYTES_MAX {
                    *output = BytesMut::new();
                }
            }
            count = reader.read_buf(input), if reads => match count? {
                0 => client_is_done = true,
                count if count == room => read_bytes = READ_BYTES_MAX.min(2 * read_bytes),
                _ => {}
            },
            else => break,
        }
    }
    writer.shutdown().await?;
    let _ =
        tokio::time::timeout(LINGER, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
    Ok(())
}
