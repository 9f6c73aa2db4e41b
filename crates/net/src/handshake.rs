//! Opening a connection: mutual TLS 1.3, then one greeting each way.
//!
//! ```text
//! greeting:  protocol version u32 | cluster id u128 | rest        most significant byte first
//! ```
//!
//! The rest of the caller's is its id, which its certificate must name; a client's has a
//! byte before it, and the administrator has none. The rest of the answer is nothing, or one byte if the caller was removed.

use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::version::TLS13;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::frame::{FrameReader, write_message};
use crate::keys::{Keys, Renewable, provider};
use crate::{KeyFiles, NetError, Principal};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const GREETING_BYTES_MAX: usize = 4096;
const REMOVED: &[u8] = &[1];
const CLIENT: u8 = 1;
const GREETING_HEAD_BYTES: usize = size_of::<u32>() + size_of::<u128>();

pub(crate) type Connection = FrameReader<TlsStream<TcpStream>>;

/// A member, and where its peers dial it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// What its certificate names.
    pub id: u64,
    /// For messages.
    pub name: String,
    /// `HOST:PORT`, resolved anew at each dial.
    pub address: String,
}

/// What both ends of every connection must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The version of the messages.
    pub version: u32,
    /// Stands for the cluster, and for the settings that its members must share.
    pub cluster: u128,
    /// The same for settings that clients are not told.
    pub private: u128,
    /// The longest message.
    pub message_bytes_max: usize,
}

impl Terms {
    fn between(self, caller: Principal) -> Self {
        let private = if matches!(caller, Principal::Client(_)) { 0 } else { self.private };
        Self { cluster: self.cluster ^ private, ..self }
    }

    fn greeting(self, rest: &[u8]) -> Vec<u8> {
        [&self.version.to_be_bytes()[..], &self.cluster.to_be_bytes(), rest].concat()
    }

    fn rest_of(self, greeting: &[u8]) -> Result<&[u8], NetError> {
        match greeting.first_chunk().map(|version| u32::from_be_bytes(*version)) {
            Some(theirs) if theirs != self.version => {
                Err(NetError::Version { ours: self.version, theirs })
            }
            _ => greeting.strip_prefix(&self.greeting(&[])[..]).ok_or(NetError::OtherCluster),
        }
    }
}

/// One holder of a cluster's key: a member, a client or the administrator.
pub struct Endpoint {
    pub(crate) terms: Terms,
    pub(crate) principal: Principal,
    tls: Renewable<(TlsAcceptor, TlsConnector)>,
}

fn names(certificate: &CertificateDer<'_>, principal: Principal) -> bool {
    let verify = |parsed| rustls::client::verify_server_name(&parsed, &principal.server_name());
    ParsedCertificate::try_from(certificate).and_then(verify).is_ok()
}

fn configure(
    keys: &Keys,
    principal: Principal,
) -> Result<(TlsAcceptor, TlsConnector), rustls::Error> {
    let refuse = |why: &str| Err(rustls::Error::General(why.to_owned()));
    if keys.verifier()?.verify_client_cert(&keys.chain[0], &[], UnixTime::now()).is_err() {
        return refuse("the certificate is not from this cluster's authority");
    }
    if !names(&keys.chain[0], principal) {
        return refuse("the certificate was issued to someone else");
    }
    let client = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(keys.roots()?)
        .with_client_auth_cert(keys.chain.clone(), keys.key.clone_key())?;
    Ok((keys.server_config(&[&TLS13])?.into(), Arc::new(client).into()))
}

impl Endpoint {
    /// Trusts the authority in `files`, and nothing else. Each connection gets the certificate
    /// that is there at that time.
    pub fn new(terms: Terms, principal: Principal, files: KeyFiles) -> Result<Self, NetError> {
        let tls = Renewable::new(files, Box::new(move |keys| configure(keys, principal)))?;
        Ok(Self { terms, principal, tls })
    }

    pub(crate) async fn dial(&self, member: &Member) -> Result<Connection, NetError> {
        timeout(HANDSHAKE_TIMEOUT, async {
            let socket = TcpStream::connect(&member.address).await?;
            tune(&socket)?;
            let stream =
                self.tls.get().1.connect(Principal::Member(member.id).server_name(), socket);
            let mut connection = FrameReader::new(TlsStream::from(stream.await?));
            let id = match self.principal {
                Principal::Member(id) => id.to_be_bytes().into(),
                Principal::Client(id) => [&[CLIENT][..], &id.to_be_bytes()].concat(),
                Principal::Administrator => Vec::new(),
            };
            let terms = self.terms.between(self.principal);
            write_message(&mut connection.stream, &terms.greeting(&id)).await?;
            let is_removed = terms.rest_of(&connection.next(GREETING_BYTES_MAX).await?)? == REMOVED;
            if is_removed { Err(NetError::Removed) } else { Ok(connection) }
        })
        .await?
    }

    pub(crate) async fn accept(
        &self,
        socket: TcpStream,
        is_refused: impl Fn(u64) -> bool,
    ) -> Result<(Principal, Connection), NetError> {
        timeout(HANDSHAKE_TIMEOUT, async {
            tune(&socket)?;
            let mut connection =
                FrameReader::new(TlsStream::from(self.tls.get().0.accept(socket).await?));
            let greeting = connection.next(GREETING_BYTES_MAX).await?;
            let claimed = claimed_in(&greeting);
            let terms = self.terms.between(claimed);
            let caller = self
                .identify(&connection, claimed)
                .and_then(|it| terms.rest_of(&greeting).map(|_| it));
            // One that has another version or cluster learns so from the answer.
            let answer = match caller {
                Err(NetError::UnknownName) => return Err(NetError::UnknownName),
                Ok(Principal::Member(id)) if is_refused(id) => REMOVED,
                _ => &[],
            };
            write_message(&mut connection.stream, &terms.greeting(answer)).await?;
            if answer == REMOVED { Err(NetError::Removed) } else { Ok((caller?, connection)) }
        })
        .await?
    }

    fn identify(&self, connection: &Connection, caller: Principal) -> Result<Principal, NetError> {
        let certificate = connection.stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let is_named = certificate.is_some_and(|it| names(it, caller)) && caller != self.principal;
        is_named.then_some(caller).ok_or(NetError::UnknownName)
    }
}

fn claimed_in(greeting: &[u8]) -> Principal {
    match greeting.get(GREETING_HEAD_BYTES..).and_then(<[u8]>::split_last_chunk) {
        Some(([], id)) => Principal::Member(u64::from_be_bytes(*id)),
        Some(([CLIENT], id)) => Principal::Client(u64::from_be_bytes(*id)),
        _ => Principal::Administrator,
    }
}

fn tune(socket: &TcpStream) -> std::io::Result<()> {
    // After a partition TCP may have backed off for minutes; a new connection is quicker.
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(HANDSHAKE_TIMEOUT))?;
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_notsent_lowat(crate::queue::BULK_STEP_BYTES as u32)?;
    socket.set_nodelay(true)
}
