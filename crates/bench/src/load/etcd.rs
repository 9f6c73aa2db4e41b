use std::io;
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_etcd::proto::{
    Done, PutRequest, RangeRequest, RequestOp, TxnRequest, WatchCreate, WatchRequest,
    WatchResponse, request_op, watch_request,
};
use hedgerow_server::etcd::Responses;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::{Closer, Connection, Receipt, TIMEOUT, VALUE, push_key};

const BURSTS_IN_FLIGHT_MAX: usize = 1000;

/// A gRPC connection that knows two calls.
pub(super) struct Channel {
    requests: hedgerow_server::etcd::Connection,
    room: Arc<Semaphore>,
    socket: std::net::TcpStream,
    runtime: Runtime,
}

impl Channel {
    pub(super) fn connect(port: u16) -> anyhow::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let socket = std::net::TcpStream::connect(("127.0.0.1", port))?;
        let requests = runtime.block_on(speak(socket.try_clone()?))?;
        Ok(Self { requests, room: Semaphore::new(BURSTS_IN_FLIGHT_MAX).into(), socket, runtime })
    }
}

async fn speak(socket: std::net::TcpStream) -> anyhow::Result<hedgerow_server::etcd::Connection> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(hedgerow_server::etcd::Connection::open(tokio::net::TcpStream::from_std(socket)?).await?)
}

/// Connects to a port on loopback.
pub async fn etcd_client(port: u16) -> anyhow::Result<hedgerow_server::etcd::Connection> {
    speak(std::net::TcpStream::connect(("127.0.0.1", port))?).await
}

pub(crate) fn key_of(number: u64) -> Bytes {
    let mut key = Vec::new();
    push_key(&mut key, number);
    key.into()
}

fn put(key: u64) -> PutRequest {
    PutRequest { key: key_of(key), value: VALUE.into(), ..Default::default() }
}

/// A Put, or a linearizable Range of one key.
pub(crate) async fn call(
    connection: &hedgerow_server::etcd::Connection,
    key: u64,
    reads: bool,
) -> anyhow::Result<()> {
    let range = RangeRequest { key: key_of(key), ..Default::default() };
    let Done { .. } = match reads {
        true => connection.call("etcdserverpb.KV/Range", &range).await?,
        false => connection.call("etcdserverpb.KV/Put", &put(key)).await?,
    };
    Ok(())
}

/// Puts the first `keys` keys, in transactions.
pub(crate) async fn fill(port: u16, keys: u64) -> anyhow::Result<()> {
    const LOADERS: u64 = 10;
    const PUTS: u64 = 125;
    let (connection, mut loaders) = (etcd_client(port).await?, JoinSet::new());
    for (loader, connection) in (0..LOADERS).zip(std::iter::repeat(connection)) {
        loaders.spawn(async move {
            for first in (loader * PUTS..keys).step_by((LOADERS * PUTS) as usize) {
                let success = (first..keys.min(first + PUTS)).map(|key| RequestOp {
                    request: Some(request_op::Request::RequestPut(put(key))),
                });
                let txn = TxnRequest { success: success.collect(), ..Default::default() };
                connection.call::<Done>("etcdserverpb.KV/Txn", &txn).await?;
            }
            anyhow::Ok(())
        });
    }
    loaders.join_all().await.into_iter().collect()
}

/// Opens one stream, and waits until all its watchers have been created.
pub(crate) async fn watch(
    connection: &hedgerow_server::etcd::Connection,
    watchers: impl Iterator<Item = WatchCreate>,
) -> anyhow::Result<Responses<WatchResponse>> {
    let create =
        |terms| WatchRequest { request: Some(watch_request::Request::CreateRequest(terms)) };
    let requests = Vec::from_iter(watchers.map(create));
    let mut responses = connection.stream("etcdserverpb.Watch/Watch", &requests).await?;
    for _ in &requests {
        responses.next().await?;
    }
    Ok(responses)
}

impl Connection for Channel {
    fn send(&mut self, keys: &[u64], reads: bool, receipt: Receipt) -> io::Result<()> {
        if self.requests.is_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let room = self.runtime.block_on(self.room.clone().acquire_owned());
        let (requests, keys) = (self.requests.clone(), keys.to_vec());
        self.runtime.spawn(async move {
            let start = |key| {
                let requests = requests.clone();
                tokio::time::timeout(TIMEOUT, async move { call(&requests, key, reads).await })
            };
            let outcomes = JoinSet::from_iter(keys.into_iter().map(start)).join_all().await;
            receipt.sign(outcomes.iter().all(|outcome| matches!(outcome, Ok(Ok(())))));
            drop(room);
        });
        Ok(())
    }

    fn closer(&self) -> io::Result<Closer> {
        let socket = self.socket.try_clone()?;
        Ok(Box::new(move || _ = socket.shutdown(std::net::Shutdown::Both)))
    }
}
