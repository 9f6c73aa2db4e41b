//! What every listening port needs, and TLS for those of clients.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::handshake::HANDSHAKE_TIMEOUT;
use crate::keys::Renewable;
use crate::{KeyFiles, NetError};

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The next connection. It waits while the process is out of descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// TLS 1.2 and 1.3 for clients, which must show a certificate if an authority is given.
pub struct ClientTls(Renewable<TlsAcceptor>);

impl ClientTls {
    /// Each connection gets what the files hold at that time. `protocols` are offered by ALPN.
    pub fn new(files: KeyFiles, protocols: &'static [&str]) -> Result<Self, NetError> {
        let build = |keys: &crate::keys::Keys| {
            let mut config = Arc::unwrap_or_clone(keys.server_config(rustls::ALL_VERSIONS)?);
            config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            Ok(Arc::new(config).into())
        };
        Renewable::new(files, Box::new(build)).map(Self)
    }

    /// Shakes hands.
    pub async fn accept(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>, NetError> {
        Ok(tokio::time::timeout(HANDSHAKE_TIMEOUT, self.0.get().accept(socket)).await??)
    }
}
