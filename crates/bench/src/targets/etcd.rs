use std::process::Command;

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{Process, free_ports, http_get, wait_until};

/// Three etcd members with default settings, and no TLS.
pub(crate) struct Etcd {
    pub(crate) client_ports: Vec<u16>,
    _processes: Vec<Process>,
    _scratch: TempDir,
}

impl Etcd {
    pub(crate) fn start() -> anyhow::Result<Self> {
        let (scratch, client_ports, peer_ports) =
            (tempfile::tempdir()?, free_ports(3)?, free_ports(3)?);
        let url = |port: u16| format!("http://127.0.0.1:{port}");
        let members: Vec<_> =
            peer_ports.iter().map(|&port| format!("e{port}={}", url(port))).collect();
        let mut processes = Vec::new();
        for (&client, &peer) in client_ports.iter().zip(&peer_ports) {
            let mut etcd = Command::new("etcd");
            etcd.current_dir(&scratch).args(["--name", &format!("e{peer}")]);
            etcd.args([
                "--listen-client-urls",
                &url(client),
                "--advertise-client-urls",
                &url(client),
            ]);
            etcd.args([
                "--listen-peer-urls",
                &url(peer),
                "--initial-advertise-peer-urls",
                &url(peer),
            ]);
            etcd.args(["--initial-cluster", &members.join(",")]);
            processes.push(Process::spawn(&mut etcd, &scratch.path().join(format!("{peer}.log")))?);
        }
        for &port in &client_ports {
            wait_until("etcd is healthy", || {
                http_get(port, "/health").ok().filter(|got| got.0 == 200)
            })?;
        }
        Ok(Self { client_ports, _processes: processes, _scratch: scratch })
    }

    pub(crate) fn leader(&self) -> anyhow::Result<usize> {
        let leads = |&port: &u16| {
            http_get(port, "/metrics")
                .is_ok_and(|(_, text)| text.contains("\netcd_server_is_leader 1"))
        };
        wait_until("etcd has a leader", || self.client_ports.iter().position(leads))
    }
}

/// A gRPC client that knows one call.
pub(crate) struct EtcdClient {
    runtime: Runtime,
    requests: SendRequest<Full<Bytes>>,
}

impl EtcdClient {
    pub(crate) fn connect(port: u16) -> anyhow::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let requests = runtime.block_on(async {
            let socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
            socket.set_nodelay(true)?;
            let (requests, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            anyhow::Ok(requests)
        })?;
        Ok(Self { runtime, requests })
    }

    /// The key and the value must each be under 128 bytes, so that their lengths take one byte.
    pub(crate) fn put(&mut self, key: &str, value: &str) -> anyhow::Result<()> {
        let field =
            |tag: u8, text: &str| [&[tag << 3 | 2, text.len() as u8], text.as_bytes()].concat();
        let message = [field(1, key), field(2, value)].concat();
        let body = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let request = hyper::Request::post("http://127.0.0.1/etcdserverpb.KV/Put")
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .body(Full::from(body))?;
        self.runtime.block_on(async {
            let body = self.requests.send_request(request).await?.into_body().collect().await?;
            let status = body.trailers().and_then(|trailers| trailers.get("grpc-status"));
            ensure!(status.is_some_and(|status| status == "0"), "etcd refused a put");
            Ok(())
        })
    }
}
