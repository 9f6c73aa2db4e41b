//! From a socket to its HTTP requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_all;
use hedgerow::Requester;
use hedgerow::memory::Identity;
use hedgerow_net::{ClientTls, accept, common_name};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, JoinSet};

use super::authority::MendedAuthority;
use super::caller::Caller;
use super::{Listener, Server, grpc, websocket};
use crate::memory::until_cut_off;

/// Finds the clients whose machines have gone.
const PING_INTERVAL: Duration = Duration::from_secs(60);

const CALLS_PER_CONNECTION_MAX: u32 = 65_536;
pub(super) const HEADER_BYTES_MAX: usize = 16 << 10;

/// Probes have places of their own, and the oldest gives way, so that they always get in.
const MONITORS_MAX: usize = 32;

/// What one connection may ask for.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    All,
    Monitoring,
}

fn protocol() -> Builder<TokioExecutor> {
    let mut protocol = Builder::new(TokioExecutor::new());
    protocol
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(None)
        .max_buf_size(16 * HEADER_BYTES_MAX);
    protocol
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .initial_connection_window_size(grpc::CONNECTION_WINDOW_BYTES)
        .initial_stream_window_size(grpc::STREAM_WINDOW_BYTES)
        .max_header_list_size(HEADER_BYTES_MAX as u32)
        .max_concurrent_streams(CALLS_PER_CONNECTION_MAX)
        // Clients cancel all their calls together when a deadline passes.
        .max_pending_accept_reset_streams(CALLS_PER_CONNECTION_MAX as usize);
    protocol
}

/// Logs why a connection has failed, unless its client has only gone away.
fn report(client: &str, error: &(dyn Error + 'static)) {
    let causes = || std::iter::successors(Some(error), |&error| error.source());
    let is_breach = |cause: &(dyn Error + 'static)| {
        cause.downcast_ref().is_some_and(hyper::Error::is_parse)
            || cause.downcast_ref().is_some_and(h2::Error::is_library)
    };
    if causes().any(is_breach) {
        let error = Vec::from_iter(causes().map(ToString::to_string)).join(": ");
        tracing::info!(
            client,
            error,
            "closed an etcd connection that does not speak HTTP; is TLS on at only one end?"
        );
    }
}

impl Server {
    /// It is not generic, so that the connections' code is optimised with this crate, and not with the caller.
    pub(super) async fn admit(
        self: &Arc<Self>,
        listeners: &[Listener],
        clients_max: usize,
        connections: &mut JoinSet<()>,
    ) -> Infallible {
        let (mut monitors, mut monitors_by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        let mut first = 0;
        loop {
            // They take turns to be asked first, so that a busy one starves no other.
            first = (first + 1) % listeners.len();
            let in_turn = listeners.iter().cycle().skip(first).take(listeners.len());
            let arrivals =
                in_turn.map(|it| Box::pin(async move { (accept(&it.socket).await, it) }));
            let (((socket, from), listener), ..) = select_all(arrivals).await;
            while connections.try_join_next().is_some() {}
            let scope = if listener.is_for_monitoring { Scope::Monitoring } else { Scope::All };
            if scope == Scope::All && connections.len() >= clients_max {
                tracing::warn!(client = %from, clients_max, "refused an etcd connection, since there are too many");
                continue;
            }
            let identity = Identity { address: from.to_string(), ..Identity::default() };
            let account = self.node.client().memory().open(move || identity.clone());
            let is_stranger = self.terms.requires_auth && !from.ip().to_canonical().is_loopback();
            let credentials = hedgerow_etcd::Caller { is_stranger, ..Default::default() };
            let caller = Caller { credentials, requester: Some(Requester::new(account.clone())) };
            let conversation =
                Box::pin(self.clone().open(socket, listener.tls.clone(), caller, scope));
            let conversation = async move { until_cut_off(&account, conversation).await };
            if scope == Scope::All {
                connections.spawn(conversation);
                continue;
            }
            while monitors.try_join_next().is_some() {}
            monitors_by_age.retain(|monitor| !monitor.is_finished());
            if monitors_by_age.len() == MONITORS_MAX
                && let Some(oldest) = monitors_by_age.pop_front()
            {
                oldest.abort();
            }
            monitors_by_age.push_back(monitors.spawn(conversation));
        }
    }

    async fn open(
        self: Arc<Self>,
        socket: TcpStream,
        tls: Option<ClientTls>,
        mut caller: Caller,
        scope: Scope,
    ) {
        _ = socket.set_nodelay(true);
        let Some(tls) = tls else { return self.converse(socket, caller, scope).await };
        // A handshake and a stream take kilobytes each, for which the connection should not keep room several times.
        let Ok(stream) = Box::pin(tls.accept(socket)).await.map(Box::new) else { return };
        let chain =
            stream.get_ref().1.peer_certificates().filter(|_| self.terms.certificates_name_users);
        caller.credentials.certified = chain.and_then(|chain| common_name(chain.first()?));
        self.converse(stream, caller, scope).await;
    }

    async fn converse(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        caller: Caller,
        scope: Scope,
    ) {
        // A WebSocket goes on in this task, where it keeps the connection's place and can be cut off.
        let upgrade = Arc::new(Mutex::new(None));
        let service = hyper::service::service_fn(|request| {
            let (server, caller) = (self.clone(), caller.clone());
            let upgrade = websocket::is_asked_for(&request).then(|| upgrade.clone());
            // It takes kilobytes, and would be copied several times on its way into a task.
            Box::pin(async move {
                Ok::<_, Infallible>(match upgrade {
                    _ if scope == Scope::Monitoring => {
                        Box::pin(server.page(&request.into_parts().0, &caller.account())).await
                    }
                    Some(upgrade) => {
                        let (response, socket) = server.accept_websocket(request);
                        *upgrade.lock().expect("no holder of an upgrade panics") = socket;
                        response
                    }
                    None => server.respond(request, caller).await,
                })
            })
        });
        let (protocol, stream) = (protocol(), TokioIo::new(MendedAuthority::new(stream)));
        let mut connection =
            std::pin::pin!(protocol.serve_connection_with_upgrades(stream, service));
        let outcome = tokio::select! {
            outcome = &mut connection => outcome,
            () = self.closing() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = outcome {
            report(&caller.account().identity().address, &*error);
        }
        let socket = upgrade.lock().expect("no holder of an upgrade panics").take();
        if let Some(socket) = socket {
            Box::pin(self.clone().serve_websocket(socket, caller.clone())).await;
        }
    }
}
