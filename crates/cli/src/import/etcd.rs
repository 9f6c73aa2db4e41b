//! Copies an etcd as it was at one revision. The keys keep their revisions, versions and leases.

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use hedgerow_etcd::proto::{
    Done, GrantRequest, ImportRequest, KeyValue, LeaseList, LeaseRequest, LeaseResponse,
    RangeRequest, RangeResponse, UserList,
};
use hedgerow_etcd::{Connection, Error};
use prost::Message;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Address, ETCD, TIMEOUT, addresses};
use crate::arguments::Import;

/// etcd counts all the keys that are left for each page, so pages grow while their values are small.
const PAGE_KEYS: std::ops::RangeInclusive<i64> = 64..=8192;
const PAGE_BYTES: usize = 8 << 20;

const BATCH_BYTES: usize = 512 << 10;

pub(crate) struct Report {
    pub(crate) keys: u64,
    pub(crate) leases: usize,
    pub(crate) revision: i64,
    /// How many the source has.
    pub(crate) users: usize,
}

struct Link {
    name: String,
    connection: Connection,
}

impl Link {
    async fn open(address: &Address, import: &Import) -> anyhow::Result<Self> {
        ensure!(address.db.is_none(), "etcd has no databases");
        let connect = async {
            let socket = TcpStream::connect((&*address.host, address.port)).await?;
            socket.set_nodelay(true)?;
            let mut connection = match address.tls(import, &["h2"])? {
                Some((config, server)) => {
                    let connector = tokio_rustls::TlsConnector::from(config);
                    Connection::open(connector.connect(server, socket).await?).await?
                }
                None => Connection::open(socket).await?,
            };
            match &address.login[..] {
                [] => {}
                [user, password] => {
                    let [user, password] =
                        [user, password].map(|it| String::from_utf8_lossy(it).into());
                    connection.log_in(user, password).await?;
                }
                _ => return Err(anyhow!("give both a user and a password")),
            }
            Ok(connection)
        };
        let connection =
            timeout(TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let connection = connection.with_context(|| format!("cannot reach {address}"))?;
        Ok(Self { name: address.to_string(), connection })
    }

    async fn call<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
    ) -> anyhow::Result<T> {
        let response = timeout(TIMEOUT, self.connection.call(method, request)).await;
        response
            .unwrap_or(Err(Error::TIMED_OUT))
            .with_context(|| format!("{method} failed on {}", self.name))
    }

    async fn range(&self, request: &RangeRequest) -> anyhow::Result<RangeResponse> {
        self.call("etcdserverpb.KV/Range", request).await
    }

    /// Each gets its whole TTL again, in which its holder must find the new cluster.
    async fn copy_leases(&self, target: &Self) -> anyhow::Result<usize> {
        let LeaseList { leases, .. } = self.call("etcdserverpb.Lease/LeaseLeases", &()).await?;
        let mut copied = 0;
        for LeaseRequest { id, .. } in leases {
            let LeaseResponse { granted_ttl: ttl, .. } = self
                .call("etcdserverpb.Lease/LeaseTimeToLive", &LeaseRequest { id, keys: false })
                .await?;
            if ttl > 0 {
                match target
                    .call::<Done>("etcdserverpb.Lease/LeaseGrant", &GrantRequest { ttl, id })
                    .await
                {
                    Err(error) if error.downcast_ref() != Some(&Error::LEASE_EXISTS) => {
                        return Err(error);
                    }
                    _ => copied += 1,
                }
            }
        }
        Ok(copied)
    }

    async fn adopt(&self, revision: i64, mut kvs: &[KeyValue]) -> anyhow::Result<()> {
        loop {
            let mut bytes = 0;
            let fitting = kvs.iter().take_while(|kv| {
                bytes += kv.encoded_len();
                bytes <= BATCH_BYTES
            });
            let batch = kvs.split_off(..fitting.count().max(1)).unwrap_or_default();
            self.call::<Done>(
                "hedgerow.Import/Import",
                &ImportRequest { revision, kvs: batch.into() },
            )
            .await?;
            if kvs.is_empty() {
                return Ok(());
            }
        }
    }
}

pub(crate) async fn run(
    import: &Import,
    mut progress: impl FnMut(u64, u64),
) -> anyhow::Result<Report> {
    let (from, into) = addresses(import, ETCD)?;
    let (source, target) = (Link::open(&from, import).await?, Link::open(&into, import).await?);
    let all = Bytes::from_static(&[0]);
    let mut page = RangeRequest { key: all.clone(), range_end: all, ..Default::default() };
    let census = RangeRequest { count_only: true, ..page.clone() };
    let (there, here) = (source.range(&census).await?, target.range(&census).await?);
    let [old, new] = [there.header, here.header].map(Option::unwrap_or_default);
    ensure!(old.cluster_id != new.cluster_id, "{from} and {into} are of one cluster");
    ensure!(
        import.replace || here.count == 0,
        "{into} has keys; give --replace to overwrite those that the source has too"
    );
    target.adopt(old.revision, &[]).await.context("--into must be a member of Hedgerow")?;

    let users = source
        .call("etcdserverpb.Auth/UserList", &())
        .await
        .map_or(0, |it: UserList| it.users.len());
    let mut report = Report {
        keys: 0,
        leases: source.copy_leases(&target).await?,
        revision: old.revision,
        users,
    };
    (page.revision, page.limit) = (old.revision, *PAGE_KEYS.start());
    loop {
        let RangeResponse { kvs, more, .. } = source.range(&page).await?;
        target.adopt(old.revision, &kvs).await?;
        report.keys += kvs.len() as u64;
        progress(report.keys, there.count as u64);
        let Some(last) = kvs.last().filter(|_| more) else { return Ok(report) };
        let is_light = kvs.iter().map(Message::encoded_len).sum::<usize>() < PAGE_BYTES;
        let limit = if is_light { page.limit * 2 } else { page.limit / 2 };
        page.limit = limit.clamp(*PAGE_KEYS.start(), *PAGE_KEYS.end());
        page.key = [&last.key[..], &[0]].concat().into();
    }
}
