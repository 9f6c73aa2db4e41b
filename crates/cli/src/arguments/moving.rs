//! The commands that move data in and out.

use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};

#[derive(Args)]
pub(crate) struct Import {
    /// A server, as redis://USER:PASSWORD@HOST:PORT/DATABASE or etcd://USER:PASSWORD@HOST:PORT, with rediss:// or etcds:// for TLS, or with valkey://, http:// or https://; only HOST is needed, and several go with commas. Or an RDB file, an append-only file or its directory, or etcd's snapshot or data directory
    #[arg(env = "HEDGEROW_IMPORT_FROM", hide_env_values = true, required_unless_present = "end")]
    pub(crate) source: Option<String>,
    /// Members' or proxies' ports for that protocol, in the same form [default: its usual port on loopback]
    #[arg(long, value_name = "URL", env = "HEDGEROW_IMPORT_INTO", hide_env_values = true)]
    pub(crate) into: Option<String>,
    /// Leave exactly the source's keys, and delete all others; for one database or one primary of a Cluster, only within it
    #[arg(long)]
    pub(crate) replace: bool,
    /// Go on copying the source's writes, and refuse all others, until Ctrl-C or SIGTERM cuts over
    #[arg(long)]
    pub(crate) follow: bool,
    /// Change nothing, and list what differs between the source and the cluster
    #[arg(long, conflicts_with_all = ["follow", "replace"])]
    pub(crate) verify: bool,
    /// Let clients write again after a follower that has died or cannot reach its source; needs only --into
    #[arg(long, requires = "into", conflicts_with_all = ["follow", "replace", "verify"])]
    pub(crate) end: bool,
    /// The primary to take, if the source is a sentinel that watches several
    #[arg(long, value_name = "NAME")]
    pub(crate) sentinel_name: Option<String>,
    /// The sentinels' login, if it differs from their primary's, which is the one in the URL
    #[arg(
        long,
        value_name = "[USER:]PASSWORD",
        env = "HEDGEROW_IMPORT_SENTINEL_LOGIN",
        hide_env_values = true
    )]
    pub(crate) sentinel_login: Option<String>,
    #[command(flatten)]
    pub(crate) tls: ClientTls,
}

#[derive(Args)]
pub(crate) struct ClientTls {
    /// The authorities that TLS trusts
    #[arg(long, value_name = "FILE", default_value = "/etc/ssl/certs/ca-certificates.crt")]
    cacert: PathBuf,
    /// A certificate to show, to a server that asks for one
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl From<ClientTls> for hedgerow_import::Tls {
    fn from(ClientTls { cacert, cert, key }: ClientTls) -> Self {
        Self { cacert, cert, key }
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("files").required(true).multiple(true)))]
pub(crate) struct Export {
    /// The cluster's directory, with the administrator's key
    pub(crate) dir: PathBuf,
    /// The RDB file to write, with the Redis port's keys and functions
    #[arg(long, value_name = "FILE", group = "files")]
    pub(crate) redis: Option<PathBuf>,
    /// The snapshot to write, with the etcd port's keys, leases and users
    #[arg(long, value_name = "FILE", group = "files")]
    pub(crate) etcd: Option<PathBuf>,
    /// The server that will load the RDB file; needed only if fields of hashes expire
    #[arg(long = "for", value_name = "SERVER", requires = "redis")]
    pub(crate) server: Option<Server>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Server {
    /// Redis 7.4 or later
    Redis,
    /// Valkey 9 or later
    Valkey,
}

impl From<Server> for hedgerow_redis::rdb::Dialect {
    fn from(server: Server) -> Self {
        match server {
            Server::Redis => Self::Redis,
            Server::Valkey => Self::Valkey,
        }
    }
}
