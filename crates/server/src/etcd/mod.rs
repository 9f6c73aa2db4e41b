//! The etcd server: connections on one side, and a node on the other.

mod caller;
mod calls;
mod client;
mod cluster;
mod gateway;
mod grpc;
mod local_view;
mod locks;
mod logins;
mod methods;
mod requests;
mod responses;
mod rights;
mod watching;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hedgerow::memory::Identity;
use hedgerow::{Node, Request, Requester, Status};
use hedgerow_etcd::proto::{Done, Header, Survey};
use hedgerow_etcd::{Command, Error, Op, Revision, open_reply};
use hedgerow_net::{ClientTls, accept};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use x509_parser::prelude::{FromDer, X509Certificate};

use self::caller::Caller;
pub use self::client::{Connection, Responses};
use self::cluster::member_id;
pub use self::local_view::LocalView;
use crate::memory::until_cut_off;

/// How long the calls under way get when the server closes.
const DRAIN: Duration = Duration::from_secs(2);

/// Before the server repeats a command of its own that has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A transaction fails if, this many times, too much is written between its survey and itself.
const SURVEYS_MAX: u32 = 16;

/// Between the tries of a request whose keys are being deleted.
const DELETION_PAUSE: Duration = Duration::from_millis(5);

/// Finds the clients whose machines have gone.
const PING_INTERVAL: Duration = Duration::from_secs(60);

const CALLS_PER_CONNECTION_MAX: u32 = 65_536;
const HEADER_BYTES_MAX: usize = 16 << 10;

/// Clients take a lower term than they have seen for a stale member. No read here is stale.
const TERM: u64 = 1;

/// Where clients come in, and on what terms.
pub struct Port {
    /// For gRPC and JSON alike.
    pub listener: TcpListener,
    /// It must offer HTTP/2.
    pub tls: Option<ClientTls>,
    /// What the list of members gives for this one. Without it, its peers' host and this port.
    pub url: Option<String>,
    /// Whether to serve only loopback until authentication is on.
    pub requires_auth: bool,
}

/// What a port's connections share.
struct Server {
    node: Node,
    view: Arc<LocalView>,
    cluster: u64,
    me: u64,
    signature: Bytes,
    has_quorum: watch::Sender<bool>,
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
    closed: impl Future<Output = ()>,
) {
    let Some(status) = node.status().await else { return };
    let url = port.own_url(&status);
    let Port { listener, tls, requires_auth, .. } = port;
    let (server, tls) = (Arc::new(Server::new(node, view, &status)), Arc::new(tls));
    let mut connections = JoinSet::new();
    let admit = async {
        loop {
            let (socket, from) = accept(&listener).await;
            while connections.try_join_next().is_some() {}
            let is_stranger = requires_auth && !from.ip().to_canonical().is_loopback();
            if connections.len() < clients_max {
                server.spawn(&mut connections, socket, tls.clone(), is_stranger);
            }
        }
    };
    let chores =
        async { tokio::join!(server.announce(url), server.follow_quorum(), server.run_hub()) };
    tokio::select! {
        () = admit => {}
        _ = chores => {}
        () = closed => {}
    }
    drop(listener);
    server.is_closing.send_replace(true);
    _ = tokio::time::timeout(DRAIN, connections.join_all()).await;
}

impl Port {
    fn own_url(&self, status: &Status) -> String {
        let bound = self.listener.local_addr().expect("it is bound");
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        match (&self.url, status.address.rsplit_once(':')) {
            (Some(url), _) => url.clone(),
            (_, Some((host, _))) if bound.ip().is_unspecified() => {
                format!("{scheme}://{host}:{}", bound.port())
            }
            _ => format!("{scheme}://{bound}"),
        }
    }
}

fn common_name(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
    certificate.subject().iter_common_name().next()?.as_str().ok().map(String::from)
}

impl Server {
    fn new(node: Node, view: Arc<LocalView>, status: &Status) -> Self {
        let (cluster, me) = (member_id(&status.cluster), member_id(&status.id));
        let header = Header { cluster_id: cluster, member_id: me, revision: 0, raft_term: TERM };
        Self {
            node,
            view,
            cluster,
            me,
            signature: Done { header: Some(header) }.encode_to_vec().into(),
            has_quorum: watch::Sender::new(true),
            is_closing: watch::Sender::new(false),
            passwords: Default::default(),
        }
    }

    /// It is not generic, so that the connection's code is optimised with this crate, and not with the caller.
    fn spawn(
        self: &Arc<Self>,
        tasks: &mut JoinSet<()>,
        socket: TcpStream,
        tls: Arc<Option<ClientTls>>,
        is_stranger: bool,
    ) {
        let address = socket.peer_addr().map(|it| it.to_string()).unwrap_or_default();
        let identity = Identity { address, ..Identity::default() };
        let account = self.node.client().memory().open(move || identity.clone());
        let credentials = hedgerow_etcd::Caller { is_stranger, ..Default::default() };
        let caller = Caller { credentials, requester: Some(Requester::new(account.clone())) };
        let conversation = Box::pin(self.clone().open(socket, tls, caller));
        tasks.spawn(async move { until_cut_off(&account, conversation).await });
    }

    async fn open(
        self: Arc<Self>,
        socket: TcpStream,
        tls: Arc<Option<ClientTls>>,
        mut caller: Caller,
    ) {
        _ = socket.set_nodelay(true);
        let Some(tls) = &*tls else { return self.converse(socket, caller).await };
        // A handshake and a stream take kilobytes each, for which the connection should not keep room several times.
        let Ok(stream) = Box::pin(tls.accept(socket)).await.map(Box::new) else { return };
        let chain = stream.get_ref().1.peer_certificates();
        caller.credentials.certified = chain.and_then(|chain| common_name(chain.first()?));
        self.converse(stream, caller).await;
    }

    async fn converse(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        caller: Caller,
    ) {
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
        let service = hyper::service::service_fn(|request| {
            // It takes kilobytes, and would be copied several times on its way into a task.
            let response = Box::pin(self.clone().respond(request, caller.clone()));
            async { Ok::<_, Infallible>(response.await) }
        });
        let mut connection =
            std::pin::pin!(protocol.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return,
            () = self.closing() => connection.as_mut().graceful_shutdown(),
        }
        _ = connection.await;
    }

    async fn closing(&self) {
        _ = self.is_closing.subscribe().wait_for(|&is_closing| is_closing).await;
    }

    /// Has the keyspace run a command, and returns its response.
    async fn command(&self, op: Op, caller: &Caller, request: &[u8]) -> Result<Bytes, Error> {
        self.command_by(None, op, caller, request).await
    }

    /// As [`command`](Self::command), but it is refused if it still waits for admission at `admit_by`.
    async fn command_by(
        &self,
        admit_by: Option<Instant>,
        op: Op,
        caller: &Caller,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        let command = Command { cluster: self.cluster, op, caller: caller.credentials.clone() };
        // A lease's refresh must not wait behind its connection's other requests.
        let requester = caller.requester.as_ref().filter(|_| op != Op::LeaseKeepAlive);
        match self.run(requester, command.with(request), admit_by).await {
            // This is rare, and would make every call's future larger.
            Err(error) => Box::pin(self.try_again(error, requester, &command, request)).await,
            reply => reply,
        }
    }

    /// Does what a command's `error` calls for, if anything, until the command has its last outcome.
    async fn try_again(
        &self,
        error: Error,
        requester: Option<&Arc<Requester>>,
        command: &Command,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        let run = async |request| self.run(requester, request, None).await;
        let with = |op, request: &[u8]| Command { op, ..command.clone() }.with(request);
        let mut outcome = Err(error);
        let (mut survey, mut surveys_left) = (None::<Bytes>, SURVEYS_MAX);
        loop {
            outcome = match outcome {
                // Only a command can complete a restore, extend a token or move a deletion on, and any command does.
                Err(error)
                    if [Error::RESTORED, Error::TOKEN_DUE, Error::BEING_DELETED]
                        .contains(&error) =>
                {
                    if error == Error::BEING_DELETED {
                        tokio::time::sleep(DELETION_PAUSE).await;
                    }
                    run(Request::Command(Command { op: Op::Ping, ..command.clone() }.encode(&[])))
                        .await?;
                    run(command.with(request)).await
                }
                Err(error) if error == Error::NEEDS_SURVEY => {
                    surveys_left = surveys_left.checked_sub(1).ok_or(Error::TOO_MANY_REQUESTS)?;
                    let blank =
                        || Survey { txn: Bytes::copy_from_slice(request), ..Survey::default() };
                    let earlier = survey.take().unwrap_or_else(|| blank().encode_to_vec().into());
                    match run(with(Op::Survey, &earlier)).await {
                        Ok(latest) => run(with(Op::SurveyedTxn, survey.insert(latest))).await,
                        refusal => refusal,
                    }
                }
                outcome => return outcome,
            };
        }
    }

    async fn run(
        &self,
        requester: Option<&Arc<Requester>>,
        request: Request,
        admit_by: Option<Instant>,
    ) -> Result<Bytes, Error> {
        let admitted = self.node.client().submit_for(requester.cloned(), request);
        let admitted = std::pin::pin!(admitted);
        let pending = match admit_by {
            Some(at) => timeout_at(at, admitted).await.map_err(|_| Error::TOO_MANY_REQUESTS)?,
            None => admitted.await,
        };
        open_reply(pending.await?)
    }

    async fn ask<T: Message + Default>(
        &self,
        op: Op,
        caller: &Caller,
        request: &impl Message,
    ) -> Result<T, Error> {
        Ok(T::decode(self.command(op, caller, &request.encode_to_vec()).await?)?)
    }

    /// For the commands that answer with nothing else.
    async fn revision(
        &self,
        op: Op,
        caller: &Caller,
        request: &impl Message,
    ) -> Result<Revision, Error> {
        let Done { header } = self.ask(op, caller, request).await?;
        Ok(header.unwrap_or_default().revision)
    }
}
