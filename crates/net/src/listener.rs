//! What every listening port needs, and TLS for those of clients.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::keys::Renewable;
use crate::socket::give_up_after;
use crate::{AllowedNames, KeyFiles, NetError, TlsPolicy};

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A client that has not finished its handshake by then gives up its place.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// A connection that has been silent this long is probed, at that interval.
const PROBE_AFTER: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// A connection fails once its other end has acknowledged neither probes nor data for this long.
/// The kernel also counts the time during which a full receive window keeps data from being sent.
const SILENCE_MAX: Duration = Duration::from_secs(60);

/// The next connection, which will fail if the machine at its other end vanishes.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let (socket, address) = retry_accepting(|| listener.accept()).await;
    if let Err(error) = limit_silence(&socket) {
        tracing::debug!(%error, %address, "cannot probe a connection");
    }
    (socket, address)
}

/// Waits while the process is out of descriptors.
pub async fn retry_accepting<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub(crate) fn limit_silence(socket: &TcpStream) -> io::Result<()> {
    let probes = (SILENCE_MAX - PROBE_AFTER).as_secs() / PROBE_INTERVAL.as_secs();
    let keepalive = TcpKeepalive::new().with_time(PROBE_AFTER).with_interval(PROBE_INTERVAL);
    SockRef::from(socket).set_tcp_keepalive(&keepalive.with_retries(probes as u32))?;
    // No probe is sent while data is unacknowledged, and TCP would resend that for 15 minutes.
    give_up_after(socket, SILENCE_MAX)
}

/// TLS 1.2 and 1.3 for clients, which must show a certificate if an authority is given.
#[derive(Clone)]
pub struct ClientTls {
    acceptor: Arc<Renewable<TlsAcceptor>>,
    allowed: Arc<AllowedNames>,
}

impl ClientTls {
    /// Each connection gets what the files hold at that time. `protocols` are offered by ALPN.
    pub fn new(
        files: KeyFiles,
        protocols: &'static [&str],
        policy: TlsPolicy,
    ) -> Result<Self, NetError> {
        let allowed = Arc::new(policy.allowed.clone());
        let build = move |keys: &crate::keys::Keys| {
            let mut config = crate::certificates::serving(keys, &policy)?;
            config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            Ok(Arc::new(config).into())
        };
        Ok(Self { acceptor: Renewable::new(files, Box::new(build))?, allowed })
    }

    /// Shakes hands, and logs why if that fails.
    pub async fn accept(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>, NetError> {
        let client = socket.peer_addr()?;
        let handshake = async {
            let handshake = self.acceptor.get().await.accept(socket);
            let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await??;
            let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            shown.into_iter().try_for_each(|certificate| self.allowed.check(certificate))?;
            Ok(stream)
        };
        handshake
            .await
            .inspect_err(|error| tracing::info!(%client, %error, "a TLS handshake has failed"))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// Otherwise a worker whose machine has vanished stays in line, and swallows a later job.
    #[tokio::test]
    async fn an_accepted_connection_is_probed_and_fails_after_a_minute_of_silence() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (socket, _) = accept(&listener).await;
        let socket = SockRef::from(&socket);
        assert!(socket.keepalive().unwrap());
        let probing =
            socket.tcp_keepalive_interval().unwrap() * socket.tcp_keepalive_retries().unwrap();
        assert_eq!(socket.tcp_keepalive_time().unwrap() + probing, Duration::from_secs(60));
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(Duration::from_secs(60)));
    }
}
