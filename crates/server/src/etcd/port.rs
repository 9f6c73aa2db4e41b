//! Where etcd's clients come in, and on what terms.

use std::time::Duration;

use hedgerow::Status;
use hedgerow_etcd::REQUEST_BYTES_MAX;
use hedgerow_net::ClientTls;
use tokio::net::TcpListener;

use super::{PeerUrls, Retention};

/// Makes the text of `/metrics`.
pub type MetricsPage = Box<dyn Fn(Status) -> String + Send + Sync>;

/// A member's etcd port, which may be at several addresses.
pub struct Port {
    /// There must be at least one.
    pub listeners: Vec<Listener>,
    /// What the list of members gives for this one. Without any, its peers' host and the first listener's port.
    pub urls: Vec<String>,
    /// What its clients get.
    pub terms: Terms,
}

/// One address, for gRPC and JSON alike.
pub struct Listener {
    /// Its socket.
    pub socket: TcpListener,
    /// It must offer [`PROTOCOLS`](Self::PROTOCOLS).
    pub tls: Option<ClientTls>,
    /// Whether it serves only metrics and health.
    pub is_for_monitoring: bool,
}

impl Listener {
    /// By their names in TLS.
    pub const PROTOCOLS: &[&str] = &["h2", "http/1.1"];
}

/// What an operator can choose. The default is what `hedgerow serve` does.
#[derive(Clone, Debug)]
pub struct Terms {
    /// Whether to serve only loopback until authentication is on.
    pub requires_auth: bool,
    /// Whether the common name in a client's certificate is a user's.
    pub certificates_name_users: bool,
    /// Whether a read that asks only to be serializable is answered without a quorum.
    pub serves_stale_reads: bool,
    /// Whether calls can be made in JSON.
    pub has_gateway: bool,
    /// The sites whose pages may make those, or `*`.
    pub origins: Vec<String>,
    /// How much history automatic compaction keeps, if there is any.
    pub retention: Option<Retention>,
    /// The longest request.
    pub request_bytes_max: usize,
    /// The most operations in a transaction, if that is not the usual number.
    pub txn_ops_max: Option<u32>,
    /// How often a quiet watcher that asks for it is told of progress.
    pub notice_interval: Duration,
    /// What peers' URLs are like. `None` if members cannot be changed through this port.
    pub peer_urls: Option<PeerUrls>,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            requires_auth: false,
            certificates_name_users: true,
            serves_stale_reads: false,
            has_gateway: true,
            origins: Vec::new(),
            retention: None,
            request_bytes_max: REQUEST_BYTES_MAX,
            txn_ops_max: None,
            notice_interval: Duration::from_secs(5),
            peer_urls: None,
        }
    }
}

impl Port {
    pub(super) fn own_urls(&self, status: &Status) -> Vec<String> {
        let Listener { socket, tls, .. } = &self.listeners[0];
        let bound = socket.local_addr().expect("it is bound");
        let scheme = if tls.is_some() { "https" } else { "http" };
        match status.address.rsplit_once(':') {
            _ if !self.urls.is_empty() => self.urls.clone(),
            Some((host, _)) if bound.ip().is_unspecified() => {
                vec![format!("{scheme}://{host}:{}", bound.port())]
            }
            _ => vec![format!("{scheme}://{bound}")],
        }
    }
}
