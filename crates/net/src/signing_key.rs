//! Ed25519 keys in files. Under HotStuff one such key serves a holder for TLS and for signing.

use std::path::Path;

use crate::NetError;
use crate::error::bad_credentials;
use crate::keys::read_pem;

/// What precedes the secret in both versions of PKCS #8, after the length and the version.
const SECRET_PREFIX: &[u8] = b"\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// A private key.
pub struct SigningKey {
    /// As it is kept in a file.
    pub pem: String,
    /// What it is made from.
    pub secret: [u8; 32],
}

impl SigningKey {
    /// A new one.
    pub fn generate() -> Result<Self, NetError> {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519);
        let key = key.map_err(bad_credentials("cannot make a key"))?;
        Ok(Self::of(&key).expect("it is an Ed25519 key"))
    }

    /// Reads a file that no other user may be able to read.
    pub fn read(path: &Path) -> Result<Self, NetError> {
        let key = rcgen::KeyPair::from_pem(&read_pem(path, true)?).ok();
        let missing = || NetError::Credentials(format!("{} holds no Ed25519 key", path.display()));
        key.as_ref().and_then(Self::of).ok_or_else(missing)
    }

    fn of(key: &rcgen::KeyPair) -> Option<Self> {
        let secret = key.serialized_der().get(5..)?.strip_prefix(SECRET_PREFIX)?.first_chunk()?;
        Some(Self { pem: key.serialize_pem(), secret: *secret })
    }
}

/// An Ed25519 public key, in the form that a certificate is made from.
pub(crate) struct PublicHalf(pub(crate) [u8; 32]);

impl rcgen::PublicKeyData for PublicHalf {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}
