//! How to serve: from flags, or else the environment, or else `serve.toml`.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use hedgerow::MEMORY_BYTES_MIN;
use hedgerow_net::{ClientTls, KeyFiles, TlsPolicy};
use hedgerow_redis::ServerInfo;
use hedgerow_server::etcd::{Listener, Port, Retention, Terms};
use hedgerow_server::redis::{Ports, UnixSocket};
use hedgerow_settings::{SettingsFile, number_or_text};
use serde::{Deserialize, Deserializer};

use crate::listen::{ClientUrl, ListenAddress, advertised_urls};

const DEFAULT_FILE: &str = "serve.toml";

pub(crate) const NO_ETCD_UNDER_HOTSTUFF: &str =
    "--etcd does not work under hotstuff: its watches and logins rest on one member's word";

#[derive(Args, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// Serve Redis clients at HOST:PORT, or on loopback at PORT
    #[arg(long, env = "HEDGEROW_REDIS", value_name = "ADDR")]
    pub(crate) redis: Option<ListenAddress>,
    /// Also serve Redis clients at a Unix socket with this path, without TLS
    #[arg(long, env = "HEDGEROW_REDIS_SOCKET", value_name = "PATH")]
    redis_socket: Option<PathBuf>,
    /// Serve etcd clients at HOST:PORT or a URL, or on loopback at PORT
    #[arg(long, env = "HEDGEROW_ETCD", value_name = "ADDR")]
    pub(crate) etcd: Option<ClientUrl>,
    /// What etcd's list of members gives as this one's client URLs, with commas between [default: from --etcd]
    #[arg(long, env = "HEDGEROW_ETCD_URL", value_name = "URL")]
    etcd_url: Option<String>,
    /// Compact etcd's history by itself, and keep a time such as 1h or a number of revisions
    #[arg(long, env = "HEDGEROW_ETCD_RETENTION", value_name = "TIME|COUNT")]
    etcd_retention: Option<KeptHistory>,
    /// Answer etcd's serializable reads without a quorum, and so perhaps with old data
    #[arg(long, env = "HEDGEROW_ETCD_STALE_READS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    etcd_stale_reads: Option<bool>,
    /// Serve the dashboard, metrics, status and health checks at HOST:PORT, or on loopback at PORT
    #[arg(long, env = "HEDGEROW_HTTP", value_name = "ADDR")]
    pub(crate) http: Option<ListenAddress>,
    /// Listen for peers here instead of at the address that they dial
    #[arg(long, env = "HEDGEROW_PEER_LISTEN", value_name = "ADDR")]
    pub(crate) peer_listen: Option<ListenAddress>,
    /// Keep the log and the store here [default: DIR/NAME/data]
    #[arg(long, env = "HEDGEROW_DATA", value_name = "PATH")]
    pub(crate) data: Option<PathBuf>,
    /// Run each kind of large command on this many threads, up to 255 [default: one for each core]
    #[arg(long, env = "HEDGEROW_THREADS", value_name = "N")]
    threads: Option<NonZeroU8>,
    /// Stay within this much memory, such as 4GiB [default: all that the cgroup or the machine has]
    #[arg(long, env = "HEDGEROW_MEMORY", value_name = "SIZE")]
    memory: Option<MemorySize>,
    /// Serve clients over TLS, with this certificate chain
    #[arg(long, env = "HEDGEROW_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, env = "HEDGEROW_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Take only clients with a certificate from an authority in this file
    #[arg(long, env = "HEDGEROW_CLIENT_CA", value_name = "FILE")]
    client_ca: Option<PathBuf>,
    /// Take only clients that log in, even while there are no users
    #[arg(long, env = "HEDGEROW_REQUIRE_AUTH", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    require_auth: Option<bool>,
    /// Serve clients beyond loopback even if none has to show who it is
    #[arg(long, env = "HEDGEROW_ALLOW_ANONYMOUS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_anonymous: Option<bool>,
    /// Also answer as a sentinel here, for clients that need a port of their own for it
    #[arg(long, env = "HEDGEROW_SENTINEL", value_name = "ADDR")]
    sentinel: Option<ListenAddress>,
    /// What Sentinel clients know the cluster as [default: mymaster]
    #[arg(long, env = "HEDGEROW_SENTINEL_NAME", value_name = "NAME")]
    sentinel_name: Option<String>,
    /// Send Sentinel clients to this HOST:PORT [default: where their connection arrived]
    #[arg(long, env = "HEDGEROW_SENTINEL_ADDRESS", value_name = "ADDR")]
    sentinel_address: Option<ListenAddress>,
    /// How to log to standard error [default: text]
    #[arg(long, env = "HEDGEROW_LOG_FORMAT", value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    /// How much to log [default: info]
    #[arg(long, env = "HEDGEROW_LOG_LEVEL", value_name = "LEVEL")]
    pub(crate) log_level: Option<LogLevel>,
}

/// The size of a memory budget.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct MemorySize(u64);

impl FromStr for MemorySize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.trim().parse().ok().map(|ByteSize(bytes)| bytes);
        let least = MEMORY_BYTES_MIN >> 20;
        let refusal = || format!("expected a size of at least {least}MiB, such as 4GiB");
        bytes.filter(|&bytes| bytes >= MEMORY_BYTES_MIN).map(Self).ok_or_else(refusal)
    }
}

impl TryFrom<String> for MemorySize {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// How much of etcd's history is kept.
#[derive(Clone, Copy)]
struct KeptHistory(Retention);

impl FromStr for KeptHistory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim().parse(), humantime::parse_duration(text.trim())) {
            (Ok(count @ 1..), _) => Ok(Self(Retention::Revisions(count))),
            (_, Ok(period)) if !period.is_zero() => Ok(Self(Retention::Period(period))),
            _ => Err("expected a time such as 1h, or a number of revisions, above zero"),
        }
    }
}

impl<'de> Deserialize<'de> for KeptHistory {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        number_or_text::<u64, _, _>(
            value,
            "expected a time such as \"1h\", or a number of revisions",
        )
    }
}

/// How the lines of the log are written.
#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// The least important kind of line that is logged.
#[derive(Clone, Copy, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

impl Settings {
    /// Takes what is not set yet from `config`, or from the member's own file if it has one.
    pub(crate) fn or_from_file(self, home: &Path, config: Option<&Path>) -> anyhow::Result<Self> {
        let default = home.join(DEFAULT_FILE);
        let Some(path) = config.or(default.symlink_metadata().is_ok().then_some(&default)) else {
            return Ok(self);
        };
        let file: Self =
            SettingsFile::read(path).and_then(|it| it.parse()).map_err(|why| anyhow!(why))?;
        let beside = |relative: Option<PathBuf>| Some(path.parent()?.join(relative?));
        Ok(Self {
            redis: self.redis.or(file.redis),
            redis_socket: self.redis_socket.or(beside(file.redis_socket)),
            etcd: self.etcd.or(file.etcd),
            etcd_url: self.etcd_url.or(file.etcd_url),
            etcd_retention: self.etcd_retention.or(file.etcd_retention),
            etcd_stale_reads: self.etcd_stale_reads.or(file.etcd_stale_reads),
            http: self.http.or(file.http),
            peer_listen: self.peer_listen.or(file.peer_listen),
            data: self.data.or(beside(file.data)),
            threads: self.threads.or(file.threads),
            memory: self.memory.or(file.memory),
            tls_cert: self.tls_cert.or(beside(file.tls_cert)),
            tls_key: self.tls_key.or(beside(file.tls_key)),
            client_ca: self.client_ca.or(beside(file.client_ca)),
            require_auth: self.require_auth.or(file.require_auth),
            allow_anonymous: self.allow_anonymous.or(file.allow_anonymous),
            sentinel: self.sentinel.or(file.sentinel),
            sentinel_name: self.sentinel_name.or(file.sentinel_name),
            sentinel_address: self.sentinel_address.or(file.sentinel_address),
            log_format: self.log_format.or(file.log_format),
            log_level: self.log_level.or(file.log_level),
        })
    }

    pub(crate) fn with_data(data: Option<PathBuf>) -> Self {
        Self { data, ..Self::default() }
    }

    pub(crate) fn node_options(&self) -> hedgerow::Options {
        let options = self.data.iter().fold(hedgerow::Options::default(), |it, path| it.data(path));
        let options = self.threads.into_iter().fold(options, |it, count| it.threads(count.into()));
        let options = self.memory.into_iter().fold(options, |it, size| it.memory(size.0));
        self.peer_listen.iter().fold(options, |it, address| it.peer_listen(address.to_string()))
    }

    pub(crate) fn check_for_proxy(&self) -> anyhow::Result<()> {
        let is_members = self.http.is_some() || self.peer_listen.is_some() || self.data.is_some();
        let is_members = is_members || self.threads.is_some() || self.memory.is_some();
        ensure!(
            !is_members,
            "--http, --peer-listen, --data, --threads and --memory are only for `hedgerow serve`"
        );
        ensure!(self.etcd.is_none(), NO_ETCD_UNDER_HOTSTUFF);
        Ok(())
    }

    /// All of it that the settings decide.
    pub(crate) fn server_info(&self) -> ServerInfo {
        ServerInfo {
            requires_auth: self.requires_auth(),
            sentinel_name: self.sentinel_name.clone().unwrap_or("mymaster".into()),
            sentinel_address: self.sentinel_address.as_ref().map(ListenAddress::host_and_port),
            ..ServerInfo::default()
        }
    }

    fn requires_auth(&self) -> bool {
        self.require_auth == Some(true)
    }

    fn client_tls(&self, protocols: &'static [&str]) -> anyhow::Result<Option<ClientTls>> {
        let authority = self.client_ca.clone();
        match (self.tls_cert.clone(), self.tls_key.clone()) {
            (Some(certificate), Some(key)) => Ok(Some(ClientTls::new(
                KeyFiles { certificate, key, authority },
                protocols,
                TlsPolicy::default(),
            )?)),
            (None, None) if authority.is_none() => Ok(None),
            _ => bail!("TLS needs both --tls-cert and --tls-key"),
        }
    }

    async fn check_exposure(&self) -> anyhow::Result<()> {
        let is_allowed =
            self.requires_auth() || self.client_ca.is_some() || self.allow_anonymous == Some(true);
        for address in self
            .redis
            .iter()
            .chain(&self.sentinel)
            .chain(self.etcd.iter().map(|it| &it.address))
            .filter(|_| !is_allowed)
        {
            ensure!(
                address.is_loopback().await?,
                "{address} is not on loopback, so anyone who reaches it could read and write; \
                 give --require-auth or --client-ca, or else --allow-anonymous"
            );
        }
        Ok(())
    }

    pub(crate) async fn open_etcd_port(&self) -> anyhow::Result<Option<Port>> {
        self.check_exposure().await?;
        let urls = advertised_urls(self.etcd_url.as_deref().unwrap_or_default())
            .context("in --etcd-url")?;
        let tls = self.client_tls(Listener::PROTOCOLS)?;
        let Some(ClientUrl { address, is_secure }) = &self.etcd else {
            if std::env::var_os("ETCD_LISTEN_CLIENT_URLS").is_some() {
                tracing::warn!(
                    "only `hedgerow etcd` reads etcd's variables, so there is no etcd port; give --etcd"
                );
            }
            return Ok(None);
        };
        match (is_secure, &tls) {
            (Some(true), None) => bail!("--etcd is https://, which needs --tls-cert and --tls-key"),
            (Some(false), Some(_)) => {
                bail!("--etcd is http://, but --tls-cert makes the port https://")
            }
            _ => {}
        }
        let terms = Terms {
            requires_auth: self.requires_auth(),
            serves_stale_reads: self.etcd_stale_reads == Some(true),
            retention: self.etcd_retention.map(|it| it.0),
            ..Terms::default()
        };
        let listener =
            Listener { socket: address.bind("etcd clients").await?, tls, is_for_monitoring: false };
        Ok(Some(Port { listeners: vec![listener], urls, terms }))
    }

    pub(crate) async fn open_redis_ports(&self) -> anyhow::Result<Option<Ports>> {
        self.check_exposure().await?;
        ensure!(self.sentinel.is_none() || self.redis.is_some(), "--sentinel needs --redis");
        ensure!(
            self.redis_socket.is_none() || self.redis.is_some(),
            "--redis-socket needs --redis"
        );
        let tls = self.client_tls(&[])?;
        let redis = ListenAddress::bind_if_given(&self.redis, "Redis clients").await?;
        let sentinel = ListenAddress::bind_if_given(&self.sentinel, "Sentinel clients").await?;
        let unix = match &self.redis_socket {
            Some(path) => Some(
                UnixSocket::bind(path)
                    .await
                    .with_context(|| format!("cannot listen at {}", path.display()))?,
            ),
            None => None,
        };
        Ok(redis.map(|redis| Ports { redis, sentinel, unix, tls }))
    }
}
