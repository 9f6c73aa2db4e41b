//! The etcd server: connections on one side, and a node on the other.

mod authority;
mod caller;
mod calls;
mod client;
mod commands;
mod compaction;
mod connections;
mod figures;
mod gateway;
mod grpc;
mod health;
mod local_view;
mod locks;
mod logins;
mod maintenance;
mod members;
mod methods;
mod pages;
mod port;
mod ranges;
mod reflection;
mod requests;
mod responses;
mod rights;
mod watching;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow::{Node, Status};
use hedgerow_etcd::proto::Header;
use prost::Message;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::client::{Connection, Requests, Responses};
pub use self::compaction::Retention;
pub use self::figures::{CallFigures, Figures, Sizes};
use self::health::Standing;
pub use self::local_view::LocalView;
pub use self::maintenance::passwords_unfit_for_etcd;
pub use self::members::PeerUrls;
pub use self::port::{Listener, MetricsPage, Port, Terms};

/// The version of etcd whose API this is. Kubernetes asks for progress only of a recent one.
pub const VERSION: &str = "3.7.0";

/// How long the calls under way get when the server closes.
const DRAIN: Duration = Duration::from_secs(2);

/// Before the server repeats a command of its own that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Clients take a lower term than they have seen for a stale member, so it never changes.
const TERM: u64 = 1;

/// What a port's connections share.
struct Server {
    node: Node,
    view: Arc<LocalView>,
    terms: Terms,
    metrics: MetricsPage,
    cluster: u64,
    me: u64,
    /// This member's part of each response's header, encoded.
    signature: Bytes,
    standing: watch::Sender<Standing>,
    is_closing: watch::Sender<bool>,
    passwords: hedgerow_net::Passwords,
}

/// Serves up to `clients_max` etcd clients until `closed`, and then ends the calls under way. `view` must listen to the
/// node's database.
pub async fn serve(
    port: Port,
    clients_max: usize,
    node: Node,
    view: Arc<LocalView>,
    metrics: MetricsPage,
    closed: impl Future<Output = ()>,
) {
    let Some(status) = node.status().await else { return };
    let urls = port.own_urls(&status);
    let Port { listeners, terms, .. } = port;
    let server = Arc::new(Server::new(node, view, terms, metrics, &status));
    let mut connections = JoinSet::new();
    let chores = async {
        tokio::join!(
            server.announce(urls),
            server.follow_standing(),
            server.run_hub(),
            server.compact_automatically()
        )
    };
    tokio::select! {
        never = server.admit(&listeners, clients_max, &mut connections) => match never {},
        _ = chores => {}
        () = closed => {}
    }
    drop(listeners);
    server.is_closing.send_replace(true);
    _ = tokio::time::timeout(DRAIN, connections.join_all()).await;
}

/// What etcd's API has of an id in hexadecimal.
pub fn short_id(hex: &str) -> u64 {
    u128::from_str_radix(hex, 16).unwrap_or_default() as u64
}

impl Server {
    fn new(
        node: Node,
        view: Arc<LocalView>,
        terms: Terms,
        metrics: MetricsPage,
        status: &Status,
    ) -> Self {
        let (cluster, me) = (short_id(&status.cluster), short_id(&status.id));
        let header = Header { cluster_id: cluster, member_id: me, revision: 0, raft_term: TERM };
        Self {
            node,
            view,
            terms,
            metrics,
            cluster,
            me,
            signature: header.encode_to_vec().into(),
            standing: watch::Sender::default(),
            is_closing: watch::Sender::new(false),
            passwords: Default::default(),
        }
    }

    async fn closing(&self) {
        _ = self.is_closing.subscribe().wait_for(|&is_closing| is_closing).await;
    }
}
