use std::io;
use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::{Closer, Connection, Receipt, TIMEOUT, VALUE, push_key};

const BURSTS_IN_FLIGHT_MAX: usize = 1000;

/// A gRPC connection that knows two calls.
pub(super) struct Channel {
    requests: SendRequest<Full<Bytes>>,
    room: Arc<Semaphore>,
    connection: AbortHandle,
    runtime: Runtime,
}

impl Channel {
    pub(super) fn connect(port: u16) -> anyhow::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (requests, connection) = runtime.block_on(handshake(port))?;
        Ok(Self {
            requests,
            room: Semaphore::new(BURSTS_IN_FLIGHT_MAX).into(),
            connection,
            runtime,
        })
    }
}

pub(crate) async fn handshake(
    port: u16,
) -> anyhow::Result<(SendRequest<Full<Bytes>>, AbortHandle)> {
    let socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
    socket.set_nodelay(true)?;
    let (requests, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
    Ok((requests, tokio::spawn(connection).abort_handle()))
}

/// A Put, or a linearizable Range of one key.
pub(crate) async fn call(
    mut requests: SendRequest<Full<Bytes>>,
    key: u64,
    reads: bool,
) -> anyhow::Result<()> {
    // Protobuf fields 1 and 2, each short enough for a length of one byte.
    let mut message = vec![1 << 3 | 2, 16];
    push_key(&mut message, key);
    if !reads {
        message.extend([&[2 << 3 | 2, VALUE.len() as u8], VALUE.as_bytes()].concat());
    }
    let body = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let method = if reads { "Range" } else { "Put" };
    let request = hyper::Request::post(format!("http://127.0.0.1/etcdserverpb.KV/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(Full::from(body))?;
    let body = requests.send_request(request).await?.into_body().collect().await?;
    let status = body.trailers().and_then(|trailers| trailers.get("grpc-status"));
    ensure!(status.is_some_and(|status| status == "0"), "etcd refused a {method}");
    Ok(())
}

impl Connection for Channel {
    fn send(&mut self, keys: &[u64], reads: bool, receipt: Receipt) -> io::Result<()> {
        if self.requests.is_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let room = self.runtime.block_on(self.room.clone().acquire_owned());
        let (requests, keys) = (self.requests.clone(), keys.to_vec());
        self.runtime.spawn(async move {
            let start = |key| tokio::time::timeout(TIMEOUT, call(requests.clone(), key, reads));
            let outcomes =
                tokio::task::JoinSet::from_iter(keys.into_iter().map(start)).join_all().await;
            receipt.sign(outcomes.iter().all(|outcome| matches!(outcome, Ok(Ok(())))));
            drop(room);
        });
        Ok(())
    }

    fn closer(&self) -> io::Result<Closer> {
        let connection = self.connection.clone();
        Ok(Box::new(move || connection.abort()))
    }
}
