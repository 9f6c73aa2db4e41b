//! Where Redis clients come in.

use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hedgerow_net::{ClientTls, accept, retry_accepting};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

/// A member's listeners.
pub struct Ports {
    /// The port in the [`ServerInfo`](hedgerow_redis::ServerInfo).
    pub redis: TcpListener,
    /// One more like it, for the clients that insist on a `ROLE` of sentinel.
    pub sentinel: Option<TcpListener>,
    /// For clients on this machine. It never has TLS.
    pub unix: Option<UnixSocket>,
    /// TLS for both ports.
    pub tls: Option<ClientTls>,
}

/// A listening Unix socket, whose file goes when it is dropped.
pub struct UnixSocket {
    listener: UnixListener,
    path: PathBuf,
    shown_path: Arc<str>,
}

/// A client's connection.
pub(super) enum Socket {
    Tcp(TcpStream),
    /// With the path that it came in by.
    Unix(UnixStream, Arc<str>),
}

impl UnixSocket {
    /// It replaces a socket that a dead server has left there, and no other file.
    pub async fn bind(path: &Path) -> io::Result<Self> {
        let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path)
                .await
                .is_err_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
        {
            std::fs::remove_file(path)?;
        }
        Ok(Self {
            listener: UnixListener::bind(path)?,
            path: path.into(),
            shown_path: path.to_string_lossy().into(),
        })
    }

    async fn accept(&self) -> Socket {
        Socket::Unix(retry_accepting(|| self.listener.accept()).await.0, self.shown_path.clone())
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.path);
    }
}

impl Ports {
    pub(super) async fn accept(&self) -> Socket {
        tokio::select! {
            (socket, _) = accept(&self.redis) => Socket::Tcp(socket),
            Some((socket, _)) = async { Some(accept(self.sentinel.as_ref()?).await) } => Socket::Tcp(socket),
            Some(socket) = async { Some(self.unix.as_ref()?.accept().await) } => socket,
        }
    }
}

impl Socket {
    /// Closes it, after telling a client that can read plain text why.
    pub(super) fn turn_away(self, has_tls: bool) {
        const REFUSAL: &[u8] = b"-ERR max number of clients reached\r\n";
        _ = match self {
            Self::Tcp(_) if has_tls => Ok(0),
            Self::Tcp(socket) => socket.into_std().and_then(|mut it| it.write(REFUSAL)),
            Self::Unix(socket, _) => socket.into_std().and_then(|mut it| it.write(REFUSAL)),
        };
    }
}
