use std::io;
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_etcd::proto::{Done, PutRequest, RangeRequest};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

use super::{Closer, Connection, Receipt, TIMEOUT, VALUE, push_key};

const BURSTS_IN_FLIGHT_MAX: usize = 1000;

/// A gRPC connection that knows two calls.
pub(super) struct Channel {
    requests: hedgerow_etcd::Connection,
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

async fn speak(socket: std::net::TcpStream) -> anyhow::Result<hedgerow_etcd::Connection> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(hedgerow_etcd::Connection::open(tokio::net::TcpStream::from_std(socket)?).await?)
}

/// Connects to a port on loopback.
pub async fn etcd_client(port: u16) -> anyhow::Result<hedgerow_etcd::Connection> {
    speak(std::net::TcpStream::connect(("127.0.0.1", port))?).await
}

pub(crate) fn key_of(number: u64) -> Bytes {
    let mut key = Vec::new();
    push_key(&mut key, number);
    key.into()
}

/// A Put, or a linearizable Range of one key.
pub(crate) async fn call(
    connection: &hedgerow_etcd::Connection,
    key: u64,
    reads: bool,
) -> anyhow::Result<()> {
    let key = key_of(key);
    let Done { .. } = match reads {
        true => {
            connection
                .call("etcdserverpb.KV/Range", &RangeRequest { key, ..Default::default() })
                .await?
        }
        false => {
            let put = PutRequest { key, value: VALUE.into(), ..Default::default() };
            connection.call("etcdserverpb.KV/Put", &put).await?
        }
    };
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
            let start = |key| {
                let requests = requests.clone();
                tokio::time::timeout(TIMEOUT, async move { call(&requests, key, reads).await })
            };
            let outcomes =
                tokio::task::JoinSet::from_iter(keys.into_iter().map(start)).join_all().await;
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
