//! A connection to an etcd or a member.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use hedgerow_etcd::proto::{
    Header, KeyValue, Login, RangeRequest, RangeResponse, WatchCreate, WatchRequest, WatchResponse,
    watch_request,
};
use hedgerow_etcd::{Code, Error, Revision};
use hedgerow_server::etcd::{Connection, Requests, Responses};
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::ALL_KEYS;
use crate::address::tls_hint;
use crate::{Address, QUICK_TIMEOUT, TIMEOUT, Tls};

/// A connection, with or without TLS.
pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// `protocol` is the name by which TLS offers it.
pub(super) async fn connect(
    address: &Address,
    tls: &Tls,
    protocol: &str,
) -> anyhow::Result<Box<dyn Socket>> {
    let socket = TcpStream::connect((&*address.host, address.port)).await?;
    socket.set_nodelay(true)?;
    Ok(match address.tls(tls, &[protocol])? {
        Some((config, server)) => {
            Box::new(tokio_rustls::TlsConnector::from(config).connect(server, socket).await?)
        }
        None => Box::new(socket),
    })
}

/// Whether a call failed with this refusal.
pub(super) fn is(error: &anyhow::Error, refusal: &Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|it| it.message == refusal.message)
}

/// Clones share the connection and its token.
#[derive(Clone)]
pub(super) struct Link {
    /// Its host and port.
    pub(super) name: String,
    pub(super) address: Address,
    pub(super) login: Option<Login>,
    connection: Arc<Mutex<Connection>>,
}

impl Link {
    /// To the first of `addresses` that answers.
    pub(super) async fn open_any(addresses: &[Address], tls: &Tls) -> anyhow::Result<Self> {
        let mut outcome = Self::open(&addresses[0], tls).await;
        for address in &addresses[1..] {
            if outcome.is_err() {
                outcome = Self::open(address, tls).await;
            }
        }
        outcome
    }

    async fn open(address: &Address, tls: &Tls) -> anyhow::Result<Self> {
        ensure!(address.db.is_none(), "etcd has no databases");
        let login = match &address.login[..] {
            [] => None,
            [name, password] => {
                let [name, password] =
                    [name, password].map(|it| String::from_utf8_lossy(it).into());
                Some(Login { name, password })
            }
            _ => bail!("give both a user and a password for {address}"),
        };
        let open = async { Ok(Connection::open(connect(address, tls, "h2").await?).await?) };
        let connection =
            within(QUICK_TIMEOUT, open).await.with_context(|| format!("cannot reach {address}"))?;
        let link = Self {
            name: address.to_string(),
            address: address.clone(),
            login,
            connection: Arc::new(connection.into()),
        };
        // Any answer will do, and a refusal too.
        if let Err(error) = link.header().await
            && error.downcast_ref::<Error>().is_some_and(|it| {
                it.code == Code::UNAVAILABLE && !it.message.starts_with("etcdserver")
            })
        {
            bail!("lost the connection to {address}{}: {}", tls_hint(false), error.root_cause());
        }
        link.log_in().await?;
        Ok(link)
    }

    fn connection(&self) -> std::sync::MutexGuard<'_, Connection> {
        self.connection.lock().expect("no holder of the connection panics")
    }

    async fn log_in(&self) -> anyhow::Result<()> {
        let Some(Login { name, password }) = self.login.clone() else { return Ok(()) };
        let mut connection = self.connection().clone();
        connection.metadata.clear();
        let outcome = in_time(async { Ok(connection.log_in(name, password).await?) }).await;
        outcome.with_context(|| format!("cannot log in to {}", self.name))?;
        *self.connection() = connection;
        Ok(())
    }

    /// Logs in again if the import has outlasted its token.
    pub(super) async fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> anyhow::Result<T> {
        let attempt = || async {
            let connection = self.connection().clone();
            let response = in_time(async { Ok(connection.call(method, request).await?) });
            response.await.with_context(|| format!("{method} failed on {}", self.name))
        };
        match attempt().await {
            Err(error) if is(&error, &Error::BAD_TOKEN) => self.log_in().await?,
            outcome => return outcome,
        }
        attempt().await
    }

    pub(super) async fn range(&self, request: &RangeRequest) -> anyhow::Result<RangeResponse> {
        self.call("etcdserverpb.KV/Range", request).await
    }

    pub(super) async fn get(&self, key: &Bytes) -> anyhow::Result<Option<KeyValue>> {
        Ok(self.range(&RangeRequest { key: key.clone(), ..Default::default() }).await?.kvs.pop())
    }

    /// How many keys there are at `revision`, with the header.
    pub(super) async fn census(&self, revision: Revision) -> anyhow::Result<RangeResponse> {
        let Range { start: key, end: range_end } = ALL_KEYS;
        self.range(&RangeRequest {
            key,
            range_end,
            revision,
            count_only: true,
            ..Default::default()
        })
        .await
    }

    /// The latest revision, and the cluster's id.
    pub(super) async fn header(&self) -> anyhow::Result<Header> {
        let request = RangeRequest { key: ALL_KEYS.start, count_only: true, ..Default::default() };
        Ok(within(QUICK_TIMEOUT, self.range(&request)).await?.header.unwrap_or_default())
    }

    /// Watches all keys. The watch ends with the first of the two halves.
    pub(super) async fn watch(
        &self,
        start_revision: Revision,
    ) -> anyhow::Result<(Requests, Responses<WatchResponse>)> {
        let Range { start: key, end: range_end } = ALL_KEYS;
        let create =
            WatchCreate { key, range_end, start_revision, fragment: true, ..Default::default() };
        let request = WatchRequest { request: Some(watch_request::Request::CreateRequest(create)) };
        let connection = self.connection().clone();
        let watch =
            in_time(async { Ok(connection.converse("etcdserverpb.Watch/Watch", &request).await?) });
        watch.await.with_context(|| format!("cannot watch {}", self.name))
    }
}

pub(super) async fn in_time<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    within(TIMEOUT, work).await
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    timeout(limit, work).await.ok().with_context(|| format!("no answer came within {limit:?}"))?
}
