//! Opening a connection: mutual TLS 1.3, then one greeting each way.
//!
//! A greeting is the protocol version as four bytes, most significant first; the cluster's id as
//! sixteen; and the members' names with commas between. The two must be equal.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::error::bad_credentials;
use crate::frame::{FrameReader, write_message};
use crate::{KeyPair, NetError, Principal};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const GREETING_BYTES_MAX: usize = 4096;

pub(crate) type Connection = FrameReader<TlsStream<TcpStream>>;

/// A member, and where its peers dial it.
#[derive(Clone, Debug)]
pub struct Member {
    /// The name in its certificate.
    pub name: String,
    /// `HOST:PORT`, resolved anew at each dial.
    pub address: String,
}

/// What both ends of every connection must agree on.
#[derive(Clone, Debug)]
pub struct Terms {
    /// The version of the messages.
    pub version: u32,
    /// The cluster's id.
    pub cluster: u128,
    /// The members, in the cluster's order.
    pub members: Vec<Member>,
    /// The longest message.
    pub message_bytes_max: usize,
}

/// One holder of a cluster's key: a member or the administrator.
pub struct Endpoint {
    pub(crate) terms: Terms,
    greeting: Bytes,
    certificate: CertificateDer<'static>,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

/// Who dialled.
pub(crate) enum Caller {
    Member(usize),
    Administrator,
}

fn names(certificate: &CertificateDer<'_>, principal: Principal<'_>) -> bool {
    let parsed = ParsedCertificate::try_from(certificate).ok().zip(principal.server_name().ok());
    parsed.is_some_and(|(parsed, name)| rustls::client::verify_server_name(&parsed, &name).is_ok())
}

impl Endpoint {
    /// Trusts the certificate `authority`, given as PEM, and nothing else.
    pub fn new(terms: Terms, authority: &str, own: &KeyPair) -> Result<Self, NetError> {
        let mut roots = RootCertStore::empty();
        let authority = CertificateDer::from_pem_slice(authority.as_bytes())
            .map_err(bad_credentials("the authority's certificate is unreadable"))?;
        roots.add(authority).map_err(bad_credentials("the authority's certificate is invalid"))?;
        let certificate = CertificateDer::from_pem_slice(own.certificate.as_bytes())
            .map_err(bad_credentials("the certificate is unreadable"))?;
        let key = PrivateKeyDer::from_pem_slice(own.key.as_bytes())
            .map_err(bad_credentials("the key is unreadable"))?;

        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let roots = Arc::new(roots);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
            .build()
            .map_err(bad_credentials("the authority's certificate is invalid"))?;
        verifier
            .verify_client_cert(&certificate, &[], rustls::pki_types::UnixTime::now())
            .map_err(bad_credentials("the certificate is not from this cluster's authority"))?;
        let configure = || {
            let mut server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_client_cert_verifier(verifier)
                .with_single_cert(vec![certificate.clone()], key.clone_key())?;
            server.send_tls13_tickets = 0;
            let client = ClientConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_root_certificates(roots)
                .with_client_auth_cert(vec![certificate.clone()], key)?;
            Ok((Arc::new(server).into(), Arc::new(client).into()))
        };
        let (acceptor, connector) =
            configure().map_err(bad_credentials::<rustls::Error>("the key is unusable"))?;

        let names: Vec<&str> = terms.members.iter().map(|member| &*member.name).collect();
        let (version, cluster) = (terms.version.to_be_bytes(), terms.cluster.to_be_bytes());
        let greeting = [&version[..], &cluster, names.join(",").as_bytes()].concat().into();
        Ok(Self { terms, greeting, certificate, connector, acceptor })
    }

    /// Whether this endpoint's certificate names `principal`.
    pub fn is(&self, principal: Principal<'_>) -> bool {
        names(&self.certificate, principal)
    }

    pub(crate) async fn dial(&self, member: usize) -> Result<Connection, NetError> {
        let Member { name, address } = &self.terms.members[member];
        timeout(HANDSHAKE_TIMEOUT, async {
            let socket = TcpStream::connect(address).await?;
            tune(&socket)?;
            let stream = self.connector.connect(Principal::Member(name).server_name()?, socket);
            self.greet(stream.await?.into()).await
        })
        .await?
    }

    pub(crate) async fn accept(&self, socket: TcpStream) -> Result<(Caller, Connection), NetError> {
        timeout(HANDSHAKE_TIMEOUT, async {
            tune(&socket)?;
            let stream = self.acceptor.accept(socket).await?;
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
            let caller = chain.first().and_then(|certificate| self.identify(certificate));
            Ok((caller.ok_or(NetError::UnknownName)?, self.greet(stream.into()).await?))
        })
        .await?
    }

    fn identify(&self, certificate: &CertificateDer<'_>) -> Option<Caller> {
        if names(certificate, Principal::Administrator) {
            return Some(Caller::Administrator);
        }
        let is_peer = |member: &Member| {
            let member = Principal::Member(&member.name);
            names(certificate, member) && !self.is(member)
        };
        self.terms.members.iter().position(is_peer).map(Caller::Member)
    }

    async fn greet(&self, stream: TlsStream<TcpStream>) -> Result<Connection, NetError> {
        let mut connection = FrameReader::new(stream);
        write_message(&mut connection.stream, &self.greeting).await?;
        let theirs = connection.next(GREETING_BYTES_MAX).await?;
        match theirs.first_chunk().map(|version| u32::from_be_bytes(*version)) {
            Some(theirs) if theirs != self.terms.version => {
                Err(NetError::Version { ours: self.terms.version, theirs })
            }
            _ if theirs != self.greeting => Err(NetError::OtherCluster),
            _ => Ok(connection),
        }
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
