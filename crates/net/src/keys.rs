//! Certificates and keys in files, which may be replaced while they are in use.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{RootCertStore, ServerConfig};

use crate::NetError;
use crate::error::bad_credentials;

const PEM_BYTES_MAX: u64 = 4 << 20;

/// How long a new connection waits for the files.
const READ_TIMEOUT: Duration = Duration::from_millis(200);

/// Where one holder's PEM files are.
#[derive(Clone, Debug)]
pub struct KeyFiles {
    /// Its certificate, and any that lead from there to an authority.
    pub certificate: PathBuf,
    /// Its key, which no other user may be able to read.
    pub key: PathBuf,
    /// The authorities that the other side must have a certificate from.
    pub authority: Option<PathBuf>,
}

/// What those files hold.
#[derive(PartialEq)]
pub(crate) struct Keys {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) key: PrivateKeyDer<'static>,
    pub(crate) authorities: Vec<CertificateDer<'static>>,
}

/// Reads a file that a person may have saved with a byte-order mark or stray spaces.
pub(crate) fn read_pem(path: &Path, is_secret: bool) -> Result<String, NetError> {
    let (mut text, shown) = (String::new(), path.display());
    let mode = std::fs::File::open(path).and_then(|file| {
        let mode = file.metadata()?.permissions().mode();
        file.take(PEM_BYTES_MAX).read_to_string(&mut text).map(|_| mode)
    });
    let mode = mode.map_err(bad_credentials(&format!("cannot read {shown}")))?;
    if is_secret && mode & 0o006 != 0 {
        let advice = format!("{shown} is open to every user; run chmod 600 on it");
        return Err(NetError::Credentials(advice));
    }
    Ok(text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, NetError> {
    let all = Result::from_iter(CertificateDer::pem_slice_iter(read_pem(path, false)?.as_bytes()));
    let missing = || NetError::Credentials(format!("{} holds no certificate", path.display()));
    all.ok().filter(|all: &Vec<_>| !all.is_empty()).ok_or_else(missing)
}

impl KeyFiles {
    /// The stem of the authority's files.
    pub const AUTHORITY: &str = "authority";

    /// `STEM.crt` and `STEM.key`, beside `authority.crt`.
    pub fn within(directory: &Path, stem: &str) -> Self {
        let path = |stem, extension| directory.join(stem).with_extension(extension);
        let authority = Some(path(Self::AUTHORITY, "crt"));
        Self { certificate: path(stem, "crt"), key: path(stem, "key"), authority }
    }

    fn read(&self) -> Result<Keys, NetError> {
        let key = PrivateKeyDer::from_pem_slice(read_pem(&self.key, true)?.as_bytes());
        Ok(Keys {
            chain: read_certificates(&self.certificate)?,
            key: key.map_err(bad_credentials(&format!("{} holds no key", self.key.display())))?,
            authorities: self.authority.as_deref().map_or(Ok(Vec::new()), read_certificates)?,
        })
    }
}

/// The ciphers of every TLS connection.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Keys {
    pub(crate) fn roots(&self) -> Result<Arc<RootCertStore>, rustls::Error> {
        let mut roots = RootCertStore::empty();
        self.authorities.iter().try_for_each(|authority| roots.add(authority.clone()))?;
        Ok(roots.into())
    }

    pub(crate) fn verifier(&self) -> Result<Arc<dyn ClientCertVerifier>, rustls::Error> {
        if self.authorities.is_empty() {
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots()?, provider());
        verifier.build().map_err(|cause| rustls::Error::General(cause.to_string()))
    }

    /// For the port of peers.
    pub(crate) fn server_config(
        &self,
        date: Arc<dyn TimeProvider>,
    ) -> Result<Arc<ServerConfig>, rustls::Error> {
        let mut server = ServerConfig::builder_with_details(provider(), date)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self.verifier()?)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        server.send_tls13_tickets = 0;
        Ok(server.into())
    }
}

type Build<T> = Box<dyn Fn(&Keys) -> Result<T, rustls::Error> + Send + Sync>;

/// Something made from keys, and made again when their files change.
pub(crate) struct Renewable<T> {
    files: KeyFiles,
    build: Build<T>,
    current: Mutex<Current<T>>,
    /// Held by the one thread that reads the files for a connection.
    is_reading: Arc<tokio::sync::Mutex<()>>,
}

/// What has last been made from the files.
struct Current<T> {
    built: T,
    /// What the files held when they were last read, which may have been useless.
    seen: Result<Keys, String>,
}

impl<T: Clone + Send + 'static> Renewable<T> {
    pub(crate) fn new(files: KeyFiles, build: Build<T>) -> Result<Arc<Self>, NetError> {
        let keys = files.read()?;
        let (certificate, key) = (files.certificate.display(), files.key.display());
        let built = build(&keys)
            .map_err(bad_credentials(&format!("cannot use {certificate} with {key}")))?;
        let current = Mutex::new(Current { built, seen: Ok(keys) });
        Ok(Arc::new(Self { files, build, current, is_reading: Arc::default() }))
    }

    /// What a new connection should use. Another thread reads the files, and if their volume hangs, the old keys do.
    pub(crate) async fn get(self: &Arc<Self>) -> T {
        let read = async {
            let (turn, renewable) = (self.is_reading.clone().lock_owned().await, self.clone());
            let read = move || {
                renewable.read_again();
                drop(turn);
            };
            tokio::task::spawn_blocking(read).await
        };
        _ = tokio::time::timeout(READ_TIMEOUT, read).await;
        self.current.lock().expect("no holder of the keys panics").built.clone()
    }

    /// Reads the files, which costs far less than a handshake. While they do not fit together, as when only one has
    /// been copied yet, the old keys stay.
    pub(crate) fn read_again(&self) -> T {
        let keys = self.files.read().map_err(|error| error.to_string());
        let mut current = self.current.lock().expect("no holder of the keys panics");
        if keys != current.seen {
            let build = |keys| (self.build)(keys).map_err(|error| error.to_string());
            let path = self.files.certificate.display();
            match keys.as_ref().map_err(String::clone).and_then(build) {
                Ok(built) => {
                    tracing::info!(%path, "took up a new certificate");
                    current.built = built;
                }
                Err(error) => tracing::warn!(%path, error, "kept the old certificate"),
            }
            current.seen = keys;
        }
        current.built.clone()
    }
}
