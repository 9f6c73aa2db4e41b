//! The Redis server: sockets on one side, a cluster on the other, and a session between.

mod buffers;
mod login;
mod ports;
mod sentinel;
mod sync;
mod system;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Buf;
use hedgerow::{Client, Node, Pending, Request, Requester};
use hedgerow_net::ClientTls;
use hedgerow_redis::{Address, ConnectionRegistry, LEASE, Output, ServerInfo, Session};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout, timeout_at};

use self::buffers::Buffers;
use self::login::Authenticator;
use self::ports::Socket;
pub use self::ports::{Ports, UnixSocket};
pub use self::sentinel::{OwnAddress, announce};
pub use self::system::ThisMachine;
use crate::bell::Bell;
use crate::exports::Exports;
use crate::memory::until_cut_off;

/// How long to discard a refused client's bytes. Closing on them would reset the connection, and
/// could take the error with it.
const LINGER: Duration = Duration::from_secs(2);

/// How long the commands that have been read get to be answered when the server closes.
const DRAIN: Duration = Duration::from_secs(2);

/// Of that, how long each connection lingers.
const LINGER_WHEN_CLOSING: Duration = Duration::from_millis(50);

/// A client that must log in is cut off if it has not after this long.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that has closed its side may still read. If it has only reads left after this long, they are cancelled.
const HALF_CLOSED_READS: Duration = Duration::from_secs(2);

const RENEWAL: Duration = Duration::from_secs(LEASE.as_secs() / 3);

/// Reads are gathered for this long before eviction hears of them.
const REPORT_PAUSE: Duration = Duration::from_millis(10);

/// A proxy asks for the settings this often.
const SETTINGS_PAUSE: Duration = Duration::from_secs(5);

/// What a port's connections share.
struct Server {
    opened: Instant,
    cluster: Client,
    /// A proxy has none.
    node: Option<Node>,
    registry: Arc<ConnectionRegistry>,
    tls: Option<ClientTls>,
    authenticator: Authenticator,
    exports: Exports,
    is_closing: watch::Sender<bool>,
}

/// Serves Redis clients until `closed`, and then answers what it has read. Dropping the future
/// closes their connections at once.
pub async fn serve(
    mut ports: Ports,
    cluster: Client,
    node: Option<Node>,
    info: ServerInfo,
    closed: impl Future<Output = ()>,
) {
    let authenticator = Authenticator::new(cluster.clone());
    let server = Arc::new(Server {
        opened: Instant::now(),
        cluster,
        node,
        registry: info.registry.clone(),
        tls: ports.tls.take(),
        authenticator,
        exports: Exports::default(),
        is_closing: watch::Sender::new(false),
    });
    let (info, mut connections) =
        (Arc::new(ServerInfo { system: Some(Box::new(ThisMachine)), ..info }), JoinSet::new());
    let admit = async {
        for id in 1.. {
            let socket = ports.accept().await;
            while connections.try_join_next().is_some() {}
            if connections.len() < info.clients_max {
                server.spawn(&mut connections, socket, Session::new(id, info.clone()).into());
                continue;
            }
            info.count_rejected_connection();
            socket.turn_away(server.tls.is_some());
        }
    };
    tokio::select! {
        () = admit => {}
        () = server.keep_lease() => {}
        () = server.keep_reservations() => {}
        () = server.report_reads() => {}
        () = server.send_pins() => {}
        () = server.follow_cluster() => {}
        () = closed => {}
    }
    drop(ports);
    server.is_closing.send_replace(true);
    let drain = async {
        while connections.join_next().await.is_some() {}
        server.renew_lease().await;
    };
    let _ = timeout(DRAIN, drain).await;
}

impl Server {
    async fn keep_lease(&self) {
        let registry = &self.registry;
        let departure = Arc::new(Bell::default());
        registry.wake_on_departure(departure.waker());
        loop {
            let _ = timeout(RENEWAL, departure.rung()).await;
            self.renew_lease().await;
        }
    }

    /// A renewal that fails needs no care. Its reservations lapse, and their sessions hear of that.
    async fn keep_reservations(&self) {
        let registry = &self.registry;
        let change = Arc::new(Bell::default());
        registry.slow_commands().wake_on_change(change.waker());
        loop {
            if let Some(renewal) = registry.slow_renewal(self.opened.elapsed()) {
                drop(self.cluster.submit(Request::Command(renewal)).await);
            }
            match registry.slow_commands().alarm() {
                Some(due) => _ = timeout_at(self.opened + due, change.rung()).await,
                None => change.rung().await,
            }
        }
    }

    async fn report_reads(&self) {
        let registry = &self.registry;
        let first_read = Arc::new(Bell::default());
        registry.reads.wake_on_first_read(first_read.waker());
        loop {
            for report in registry.reads.take_reports() {
                if self.cluster.propose(report).await.is_err() {
                    break;
                }
            }
            tokio::join!(sleep(REPORT_PAUSE), first_read.rung());
        }
    }

    async fn send_pins(&self) {
        let request = Arc::new(Bell::default());
        self.registry.wake_on_pin(request.waker());
        loop {
            request.rung().await;
            for pin in self.registry.take_pins() {
                drop(self.cluster.submit(Request::Command(pin)).await);
            }
        }
    }

    /// A member watches the health of the others. A proxy asks for the settings, since no event tells it of them.
    async fn follow_cluster(&self) {
        if let Some(node) = &self.node {
            return sentinel::watch_health(node, &self.registry).await;
        }
        loop {
            sleep(SETTINGS_PAUSE).await;
            if self.registry.has_connections()
                && let Ok(reply) = self.cluster.query(ConnectionRegistry::settings_query()).await
            {
                self.registry.on_settings(&reply);
            }
        }
    }

    async fn renew_lease(&self) {
        let registry = &self.registry;
        if let Some(renewal) = registry.renewal()
            && self.cluster.propose(renewal.clone()).await.is_err()
        {
            registry.on_renewal_failed(&renewal);
        }
    }

    /// It is not generic, so that the connection's code is optimised with this crate, and not with the caller.
    fn spawn(self: &Arc<Self>, tasks: &mut JoinSet<()>, socket: Socket, session: Box<Session>) {
        let (server, requester) = (self.clone(), Requester::new(session.open_account()));
        let account = requester.account().clone();
        let conversation = Box::pin(async move { server.open(socket, session, &requester).await });
        tasks.spawn(async move { until_cut_off(&account, conversation).await });
    }

    async fn open(
        &self,
        socket: Socket,
        mut session: Box<Session>,
        requester: &Arc<Requester>,
    ) -> io::Result<()> {
        let mut socket = match socket {
            Socket::Tcp(socket) => socket,
            Socket::Unix(mut socket, path) => {
                let client = Address::Unix(path);
                session.set_addresses(client.clone(), client.clone());
                return self.converse(socket.split(), client, session, requester).await;
            }
        };
        let client = Address::Tcp(socket.peer_addr()?);
        session.set_addresses(Address::Tcp(socket.local_addr()?), client.clone());
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return self.converse(socket.split(), client, session, requester).await;
        };
        // A handshake takes kilobytes, for which the connection should not keep room.
        let stream =
            Box::pin(tls.accept(socket)).await.map(tokio::io::split).map_err(io::Error::other)?;
        self.converse(stream, client, session, requester).await
    }

    async fn converse(
        &self,
        (mut reader, mut writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
        client: Address,
        mut session: Box<Session>,
        requester: &Arc<Requester>,
    ) -> io::Result<()> {
        let (mut in_flight, mut is_closing) =
            (VecDeque::<Pending>::new(), self.is_closing.subscribe());
        let mut closing = std::pin::pin!(async { _ = is_closing.wait_for(|&it| it).await });
        let mut login_timer: Option<Pin<Box<Sleep>>> = None;
        let mut buffers = Buffers::new(requester.account());
        let (mut is_done_reading, mut writes) = (false, false);
        let mut done_reading_at = None;
        let bell = Arc::new(Bell::default());
        let ring = bell.waker();
        session.wake_on_events(ring.clone());
        // All connections share that channel, so it is looked at only after a ring.
        let mut poll_closing = || closing.as_mut().poll(&mut Context::from_waker(&ring)).is_ready();
        let mut is_server_closing = poll_closing();
        let mut has_events = std::pin::pin!(bell.rung());
        // A request that waits for admission. Replies are sent meanwhile, since it may wait for those.
        let mut submitting = std::pin::pin!(None);
        loop {
            session.set_time(self.opened.elapsed());
            session.collect_streamed();
            if is_done_reading {
                session.abandon_wait();
                done_reading_at.get_or_insert_with(Instant::now);
            }
            while submitting.is_none()
                && let Some(request) = session.next_request()
            {
                buffers.charge_for(&session);
                submitting.set(Some(self.cluster.submit_for(Some(requester.clone()), request)));
                if let Poll::Ready(Some(pending)) =
                    poll_fn(|it| Poll::Ready(poll_once(submitting.as_mut(), it))).await
                {
                    in_flight.push_back(pending);
                }
            }
            if let Some(node) = self.node.as_ref().filter(|_| session.take_need_for_health()) {
                Box::pin(sentinel::look_at_health(node, &self.registry)).await;
            }
            // A request that waits for admission may hold a turn that the login needs.
            if let Some(login) = session.login().filter(|_| submitting.is_none()) {
                session.on_verdict(Box::pin(self.authenticator.judge(login)).await);
                continue;
            }
            if session.is_stranger() {
                login_timer.get_or_insert_with(|| Box::pin(sleep(LOGIN_TIMEOUT)));
            } else {
                login_timer = None;
            }
            let reads = session.wants_input() && !is_done_reading && submitting.is_none();
            if let Some(cause) = session.cut_off() {
                tracing::warn!(%client, "closed a connection: {cause}");
                return Ok(());
            }
            let is_alive = reads
                || session.is_blocked()
                || !in_flight.is_empty()
                || !session.output().is_empty();
            let alarm = session
                .alarm()
                .filter(|_| submitting.is_none())
                .and_then(|at| self.opened.checked_add(at));
            let cancel_at = done_reading_at
                .filter(|_| session.only_reads() && session.output().is_empty())
                .map(|at| at + HALF_CLOSED_READS);
            let room = buffers.prepare(&mut session);
            let (input, output) = session.buffers();
            writes |= !output.is_empty();
            tokio::select! {
                biased;
                Some(reply) = async { Some(in_flight.front_mut()?.await) } => {
                    in_flight.pop_front();
                    session.set_time(self.opened.elapsed());
                    session.on_reply(reply);
                }
                written = write_some(&mut writer, output), if writes => {
                    written?;
                    writes = !output.is_empty();
                    if !writes {
                        buffers.on_sent(output);
                    }
                }
                Some(pending) = poll_fn(|it| poll_once(submitting.as_mut(), it)) => in_flight.push_back(pending),
                Some(()) = async { login_timer.as_mut()?.await; Some(()) }, if reads || writes => {
                    tracing::info!(%client, "closed a connection: it did not log in");
                    return Ok(());
                }
                () = std::future::ready(()), if reads && is_server_closing => is_done_reading = true,
                count = reader.read_buf(input), if reads => match count {
                    // Many clients close a TLS connection without saying so.
                    Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                    Ok(0) | Err(_) => is_done_reading = true,
                    Ok(count) if count == room => {
                        buffers.on_full_read();
                        // A client that never pauses keeps the next branch from being reached.
                        is_server_closing = is_server_closing || poll_closing();
                    }
                    Ok(_) => {}
                },
                () = &mut has_events, if is_alive => {
                    has_events.set(bell.rung());
                    is_server_closing = is_server_closing || poll_closing();
                }
                Some(()) = buffers.trim_due(), if is_alive => buffers.trim(&mut session),
                Some(()) = async { sleep_until(alarm?).await; Some(()) } => {}
                Some(()) = async { sleep_until(cancel_at?).await; Some(()) } => return Ok(()),
                else => break,
            }
        }
        if let Some(dataset) = session.take_dataset() {
            Box::pin(sync::send(dataset, &self.exports, &mut writer)).await?;
        }
        drop((session, buffers));
        writer.shutdown().await?;
        let linger = if *self.is_closing.borrow() { LINGER_WHEN_CLOSING } else { LINGER };
        let _ = timeout(linger, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
        Ok(())
    }
}

/// Polls the future in `slot`, and empties that once it is done. It is `None` at once if the slot is empty.
fn poll_once<F: Future>(
    mut slot: Pin<&mut Option<F>>,
    context: &mut Context<'_>,
) -> Poll<Option<F::Output>> {
    let Some(future) = slot.as_mut().as_pin_mut() else { return Poll::Ready(None) };
    let output = std::task::ready!(future.poll(context));
    slot.set(None);
    Poll::Ready(Some(output))
}

/// TLS may hold back the last of the output until it is flushed.
async fn write_some(writer: &mut (impl AsyncWrite + Unpin), output: &mut Output) -> io::Result<()> {
    if output.chunk().len() == output.len() {
        // A plain write costs the kernel less than a vectored one.
        let count = writer.write(output.chunk()).await?;
        output.advance(count);
    } else {
        writer.write_buf(output).await?;
    }
    if output.is_empty() { writer.flush().await } else { Ok(()) }
}
