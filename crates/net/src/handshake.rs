//! Opening a connection: mutual TLS 1.3, then one greeting each way.
//!
//! ```text
//! greeting:  newest version u32 | oldest version u32 | cluster id u128 | rest
//! ```
//!
//! Numbers have their most significant byte first. The two ends agree on the highest version that both
//! have. A greeting of version 1 has no oldest version.
//!
//! The rest of the caller's greeting is its id, which its certificate must name; a client's has a byte
//! before it, and the administrator has none. The rest of the answer is nothing, or one byte if the caller
//! was removed or its key is revoked.
//!
//! Where peers have [keys for their hosts](crate::HostKeys), no certificate shows who has answered. So a member puts
//! the id of the one that it dials before its own, and any other refuses it. A member that does not know its cluster
//! yet calls as the administrator of [`ConnectionConfig::ANY_CLUSTER`], and any cluster answers so.
//!
//! Only the caller limits how long this takes, since only it knows how often it has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::certificates::serving;
use crate::frame::{FrameReader, write_message};
use crate::host_keys::{host_of, is_valid_for};
use crate::keys::{Keys, Renewable, provider};
use crate::listener::limit_silence;
use crate::revocation::PeerKey;
use crate::socket::{connect, give_up_after, tune};
use crate::{
    Generations, HostKeys, KeyFiles, NetError, Principal, Provenance, TlsPolicy, VersionRange,
    trusting,
};

/// A link that is quick counts as dead after this long without an answer.
const PATIENCE_MIN: Duration = Duration::from_secs(5);
const PATIENCE_ROUND_TRIPS: u32 = 6;

/// The cluster's own certificates never expire. They are checked as of this date, in 2001, so that a
/// wall clock that is wrong by decades cuts no member off.
const FIXED_DATE: UnixTime = UnixTime::since_unix_epoch(Duration::from_secs(1_000_000_000));

const GREETING_BYTES_MAX: usize = 4096;
const REMOVED: &[u8] = &[1];
const REVOKED: &[u8] = &[2];
const OTHER_MEMBER: &[u8] = &[3];
const CLIENT: u8 = 1;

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
pub struct ConnectionConfig {
    /// The versions that this end can talk in. The other end must have one of them.
    pub versions: VersionRange,
    /// Stands for the cluster, and for the settings that its members must share.
    pub cluster: u128,
    /// Stands for the shared settings that clients are not told.
    pub private: u128,
    /// The longest message.
    pub message_bytes_max: usize,
}

impl ConnectionConfig {
    /// The [`cluster`](Self::cluster) of a member that has none yet.
    pub const ANY_CLUSTER: u128 = 0;

    fn between(self, caller: Principal) -> Self {
        let private = if matches!(caller, Principal::Client(_)) { 0 } else { self.private };
        Self { cluster: self.cluster ^ private, ..self }
    }

    fn greeting(self, rest: &[u8]) -> Vec<u8> {
        let VersionRange { oldest, newest } = self.versions;
        [&newest.to_be_bytes()[..], &oldest.to_be_bytes(), &self.cluster.to_be_bytes(), rest]
            .concat()
    }

    /// Reads the other end's greeting, unless the two have no version in common.
    fn negotiate(self, mut bytes: Bytes) -> Result<Greeting, NetError> {
        let malformed = |_| NetError::OtherCluster;
        let newest = bytes.try_get_u32().map_err(malformed)?;
        let oldest = if newest == 1 { 1 } else { bytes.try_get_u32().map_err(malformed)? };
        let (ours, theirs) = (self.versions, VersionRange { oldest, newest });
        let version = ours.negotiate(theirs).ok_or(NetError::Version { ours, theirs })?;
        Ok(Greeting { version, cluster: bytes.try_get_u128().map_err(malformed)?, rest: bytes })
    }
}

/// What the other end of a connection has said first.
struct Greeting {
    /// The version that the two ends have agreed on.
    version: u32,
    cluster: u128,
    rest: Bytes,
}

impl Greeting {
    /// Who a caller says that it is.
    fn claimed_principal(&self) -> Principal {
        match self.rest.split_last_chunk() {
            Some(([], id)) => Principal::Member(u64::from_be_bytes(*id)),
            Some(([CLIENT], id)) => Principal::Client(u64::from_be_bytes(*id)),
            Some((_, id)) if self.callee().is_some() => Principal::Member(u64::from_be_bytes(*id)),
            _ => Principal::Administrator,
        }
    }

    /// Whom a caller with a key for its host has dialled.
    fn callee(&self) -> Option<Principal> {
        let (callee, caller) = self.rest.split_first_chunk()?;
        (caller.len() == callee.len()).then_some(Principal::Member(u64::from_be_bytes(*callee)))
    }
}

/// A connection whose handshake has succeeded.
pub(crate) struct Established {
    pub(crate) key: PeerKey,
    pub(crate) connection: Connection,
    /// The highest version that both ends have.
    pub(crate) version: u32,
}

/// One holder of a cluster's key: a member, a client or the administrator.
pub struct Endpoint {
    pub(crate) config: ConnectionConfig,
    pub(crate) principal: Principal,
    tls: Arc<Renewable<Tls>>,
    /// `None` if the keys are from the cluster's own authority, and so name their holders.
    host_keys: Option<HostKeys>,
    pub(crate) accepted: watch::Sender<Generations>,
}

/// Both sides of TLS, made from one key.
#[derive(Clone)]
struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    generation: u64,
}

/// The clock by which the cluster's own certificates are checked.
#[derive(Debug)]
struct FixedDate;

impl TimeProvider for FixedDate {
    fn current_time(&self) -> Option<UnixTime> {
        Some(FIXED_DATE)
    }
}

fn names(certificate: &CertificateDer<'_>, principal: Principal) -> bool {
    is_valid_for(certificate, &principal.server_name())
}

fn configure_for_host(keys: &Keys) -> Result<Tls, rustls::Error> {
    let policy = TlsPolicy { allows_version_1_2: false, ..TlsPolicy::default() };
    let own = (keys.chain.clone(), keys.key.clone_key());
    Ok(Tls {
        acceptor: Arc::new(serving(keys, &policy)?).into(),
        connector: Arc::new(trusting(keys.authorities.clone(), Some(own))?).into(),
        generation: 0,
    })
}

fn configure(keys: &Keys, principal: Principal) -> Result<Tls, rustls::Error> {
    let refuse = |why: &str| Err(rustls::Error::General(why.to_owned()));
    if keys.verifier()?.verify_client_cert(&keys.chain[0], &[], FIXED_DATE).is_err() {
        return refuse("the certificate is not from this cluster's authority");
    }
    if !names(&keys.chain[0], principal) {
        return refuse(
            "the certificate was issued to someone else; copy the settings that came with it too",
        );
    }
    let client = ClientConfig::builder_with_details(provider(), Arc::new(FixedDate))
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(keys.roots()?)
        .with_client_auth_cert(keys.chain.clone(), keys.key.clone_key())?;
    Ok(Tls {
        acceptor: keys.server_config(Arc::new(FixedDate))?.into(),
        connector: Arc::new(client).into(),
        generation: Provenance::of(&keys.chain[0]).generation,
    })
}

impl Endpoint {
    /// Trusts the authority in `files`, and nothing else. Each connection gets the certificate
    /// that is there at that time.
    pub fn new(
        config: ConnectionConfig,
        principal: Principal,
        files: KeyFiles,
    ) -> Result<Self, NetError> {
        let latest = AtomicU64::new(0);
        let build = move |keys: &Keys| {
            let tls = configure(keys, principal)?;
            match tls.generation < latest.fetch_max(tls.generation, Ordering::Relaxed) {
                true => Err(rustls::Error::General("it is older than the one in use".into())),
                false => Ok(tls),
            }
        };
        let tls = Renewable::new(files, Box::new(build))?;
        Ok(Self { config, principal, tls, host_keys: None, accepted: watch::Sender::default() })
    }

    /// As [`new`](Self::new), for keys that name hosts.
    pub fn with_host_keys(
        config: ConnectionConfig,
        principal: Principal,
        keys: HostKeys,
    ) -> Result<Self, NetError> {
        let tls = Renewable::new(keys.files(), Box::new(configure_for_host))?;
        Ok(Self {
            config,
            principal,
            tls,
            host_keys: Some(keys),
            accepted: watch::Sender::default(),
        })
    }

    /// Reads the key's files, and returns its generation if older ones are still accepted.
    pub fn unannounced_generation(&self) -> Option<u64> {
        let generation = self.tls.read_again().generation;
        let oldest = self.accepted.borrow().get(&self.principal).copied().unwrap_or(0);
        (generation > oldest).then_some(generation)
    }

    pub(crate) async fn dial(&self, member: &Member) -> Result<Established, NetError> {
        let callee = Principal::Member(member.id);
        let socket = connect(&member.address).await?;
        tune(&socket).and_then(|()| limit_silence(&socket))?;
        let name = match self.host_keys {
            Some(_) => host_of(&member.address)?,
            None => callee.server_name(),
        };
        let stream = self.tls.get().await.connector.connect(name, socket).await?;
        let mut connection = FrameReader::new(TlsStream::from(stream));
        let key = self.identify(&connection, callee)?;
        if key.is_revoked() {
            return Err(NetError::PeerRevoked);
        }
        let id = match self.principal {
            Principal::Member(id) if self.host_keys.is_some() => {
                [member.id, id].map(u64::to_be_bytes).concat()
            }
            Principal::Member(id) => id.to_be_bytes().into(),
            Principal::Client(id) => [&[CLIENT][..], &id.to_be_bytes()].concat(),
            Principal::Administrator => Vec::new(),
        };
        let (config, greeted_at) = (self.config.between(self.principal), Instant::now());
        write_message(&mut connection.stream, &config.greeting(&id)).await?;
        let answer = config.negotiate(connection.next(GREETING_BYTES_MAX).await?)?;
        match &answer.rest[..] {
            _ if answer.cluster != config.cluster => return Err(NetError::OtherCluster),
            REMOVED => return Err(NetError::Removed),
            REVOKED => return Err(NetError::Revoked),
            OTHER_MEMBER => return Err(NetError::OtherMember),
            _ => {}
        }
        let patience = PATIENCE_MIN.max(PATIENCE_ROUND_TRIPS * greeted_at.elapsed());
        give_up_after(connection.stream.get_ref().0, patience)?;
        Ok(Established { key, connection, version: answer.version })
    }

    pub(crate) async fn accept(
        &self,
        socket: TcpStream,
        is_removed: impl Fn(u64) -> bool,
    ) -> Result<Established, NetError> {
        tune(&socket)?;
        let stream = self.tls.get().await.acceptor.accept(socket).await?;
        let mut connection = FrameReader::new(TlsStream::from(stream));
        let greeting = match self.config.negotiate(connection.next(GREETING_BYTES_MAX).await?) {
            Ok(greeting) => greeting,
            Err(mismatch) => {
                // The caller learns this end's versions, and nothing else, since it is not known yet.
                let versions_only = ConnectionConfig { cluster: 0, ..self.config };
                write_message(&mut connection.stream, &versions_only.greeting(&[])).await?;
                return Err(mismatch);
            }
        };
        let key = self.identify(&connection, greeting.claimed_principal())?;
        let is_newcomer = self.host_keys.is_some()
            && key.holder == Principal::Administrator
            && greeting.cluster == ConnectionConfig::ANY_CLUSTER;
        let config = match is_newcomer {
            true => ConnectionConfig { cluster: greeting.cluster, ..self.config },
            false => self.config.between(key.holder),
        };
        let (answer, refusal) = match key.holder {
            // It learns so from the answer's own cluster id.
            Principal::Member(_) if greeting.cluster != config.cluster => {
                (&[][..], Some(NetError::MemberOfOtherCluster))
            }
            _ if greeting.cluster != config.cluster => (&[][..], Some(NetError::OtherCluster)),
            Principal::Member(id) if is_removed(id) => (REMOVED, Some(NetError::Removed)),
            _ if greeting.callee().is_some_and(|callee| callee != self.principal) => {
                (OTHER_MEMBER, Some(NetError::OtherMember))
            }
            _ if key.is_revoked() => (REVOKED, Some(NetError::PeerRevoked)),
            _ => (&[][..], None),
        };
        write_message(&mut connection.stream, &config.greeting(answer)).await?;
        refusal.map_or(Ok(Established { key, connection, version: greeting.version }), Err)
    }

    fn identify(&self, connection: &Connection, peer: Principal) -> Result<PeerKey, NetError> {
        let certificate = connection.stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate = certificate.ok_or(NetError::UnknownName)?;
        let generation = match (&self.host_keys, peer) {
            (Some(_), Principal::Client(_)) => return Err(NetError::UnknownName),
            (_, Principal::Member(_)) if peer == self.principal => {
                return Err(NetError::UnknownName);
            }
            // The cluster has not issued the key, and cannot revoke it.
            (Some(keys), _) => keys.check_peer(certificate).map(|()| u64::MAX)?,
            (None, _) if names(certificate, peer) && peer != self.principal => {
                Provenance::of(certificate).generation
            }
            (None, _) => return Err(NetError::UnknownName),
        };
        Ok(PeerKey::new(peer, generation, self.accepted.subscribe()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(oldest: u32, newest: u32) -> ConnectionConfig {
        let versions = VersionRange { oldest, newest };
        ConnectionConfig { versions, cluster: 7, private: 0, message_bytes_max: 0 }
    }

    fn negotiated(ours: ConnectionConfig, greeting: Vec<u8>) -> Result<u32, String> {
        ours.negotiate(greeting.into()).map(|it| it.version).map_err(|error| error.to_string())
    }

    #[test]
    fn both_ends_choose_the_highest_version_that_they_share() {
        let (older, newer) = (config(2, 3), config(3, 5));
        assert_eq!(negotiated(older, newer.greeting(&[])), Ok(3));
        assert_eq!(negotiated(newer, older.greeting(&[])), Ok(3));
    }

    #[test]
    fn ends_that_share_no_version_say_what_each_has() {
        let refusal = "it speaks protocol versions 3 to 5, and this release speaks version 2";
        assert_eq!(negotiated(config(2, 2), config(3, 5).greeting(&[])).unwrap_err(), refusal);
        let of_version_1 = [&1_u32.to_be_bytes()[..], &u128::MAX.to_be_bytes()].concat();
        let refusal = "it speaks protocol version 1, and this release speaks version 2";
        assert_eq!(negotiated(config(2, 2), of_version_1).unwrap_err(), refusal);
    }
}
