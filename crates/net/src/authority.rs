//! The cluster's own certificate authority.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

use crate::error::bad_credentials;
use crate::keys::read_pem;
use crate::signing_key::PublicHalf;
use crate::{KeyFiles, NetError, Provenance};

/// Whom a certificate names. Addresses are not part of it, so a member can move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Principal {
    /// The member with this id.
    Member(u64),
    /// The holder of the administrator's key.
    Administrator,
    /// Under HotStuff, the client with this id.
    Client(u64),
}

impl Principal {
    fn dns_name(self) -> String {
        match self {
            Self::Member(id) => format!("{id:016x}.member.hedgerow.invalid"),
            Self::Client(id) => format!("{id:016x}.client.hedgerow.invalid"),
            Self::Administrator => "administrator.hedgerow.invalid".to_owned(),
        }
    }

    pub(crate) fn server_name(self) -> ServerName<'static> {
        self.dns_name().try_into().expect("it is a DNS name")
    }
}

/// A certificate and its private key, as PEM.
pub struct KeyPair {
    /// The certificate.
    pub certificate: String,
    /// The key.
    pub key: String,
}

/// An Ed25519 key in PKCS #8 is these bytes, and then its secret.
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Signs the certificates of one cluster.
pub struct Authority {
    issuer: Issuer<'static, rcgen::KeyPair>,
    certificate: String,
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Hedgerow cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

impl Authority {
    /// Makes a new authority with a new key.
    pub fn generate() -> Result<Self, NetError> {
        let authority = rcgen::KeyPair::generate().and_then(Self::with_key);
        authority.map_err(bad_credentials("cannot make the authority"))
    }

    /// The authority whose key everybody knows, so that its certificates prove nothing. It is for peers on loopback
    /// that have been asked to trust all, since the mesh has no way to talk but TLS.
    pub fn public() -> Self {
        let key = rcgen::KeyPair::try_from([ED25519_PREFIX, &[0; 32]].concat());
        key.and_then(Self::with_key).expect("any 32 bytes are a key")
    }

    fn with_key(key: rcgen::KeyPair) -> Result<Self, rcgen::Error> {
        let certificate = authority_params().self_signed(&key)?.pem();
        Ok(Self { issuer: Issuer::new(authority_params(), key), certificate })
    }

    /// Reads back the [`key_pair`](Self::key_pair) of one.
    pub fn read(files: &KeyFiles) -> Result<Self, NetError> {
        let key = rcgen::KeyPair::from_pem(&read_pem(&files.key, true)?);
        let key = key.map_err(bad_credentials(&format!("{} holds no key", files.key.display())))?;
        let (certificate, public) = (read_pem(&files.certificate, false)?, key.public_key_raw());
        let der = CertificateDer::from_pem_slice(certificate.as_bytes());
        if !der.is_ok_and(|der| der.windows(public.len()).any(|it| it == public)) {
            let (key, certificate) = (files.key.display(), files.certificate.display());
            return Err(NetError::Credentials(format!("{key} is not the key of {certificate}")));
        }
        Ok(Self { issuer: Issuer::new(authority_params(), key), certificate })
    }

    /// The authority's own certificate and key.
    pub fn key_pair(&self) -> KeyPair {
        KeyPair { certificate: self.certificate.clone(), key: self.issuer.key().serialize_pem() }
    }

    /// Makes a key for `principal`, and certifies it for both ends of a connection.
    pub fn issue(&self, principal: Principal) -> Result<KeyPair, NetError> {
        self.issue_after(principal, &Provenance::default())
    }

    /// Makes and certifies a key that follows earlier ones.
    pub fn issue_after(
        &self,
        principal: Principal,
        provenance: &Provenance,
    ) -> Result<KeyPair, NetError> {
        let key = rcgen::KeyPair::generate().map_err(bad_credentials("cannot make a key"))?;
        Ok(KeyPair {
            certificate: self.sign(vec![principal.dns_name()], provenance, &key)?,
            key: key.serialize_pem(),
        })
    }

    /// Makes a key for a machine with these names or addresses.
    pub fn issue_for_hosts(&self, hosts: Vec<String>) -> Result<KeyPair, NetError> {
        let key = rcgen::KeyPair::generate().map_err(bad_credentials("cannot make a key"))?;
        let certificate = self.sign(hosts, &Provenance::default(), &key)?;
        Ok(KeyPair { certificate, key: key.serialize_pem() })
    }

    /// Certifies an Ed25519 key that somebody else may have made.
    pub fn certify(&self, principal: Principal, key: [u8; 32]) -> Result<String, NetError> {
        self.sign(vec![principal.dns_name()], &Provenance::default(), &PublicHalf(key))
    }

    fn sign(
        &self,
        names: Vec<String>,
        provenance: &Provenance,
        key: &impl rcgen::PublicKeyData,
    ) -> Result<String, NetError> {
        let sign = || {
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, "Hedgerow");
            params.distinguished_name.push(DnType::OrganizationalUnitName, provenance.to_unit());
            params.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            Ok(params.signed_by(key, &self.issuer)?.pem())
        };
        sign().map_err(bad_credentials::<rcgen::Error>("cannot make a certificate"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_in_issued_certificates_are_pinned() {
        let all = [Principal::Member(10), Principal::Client(11), Principal::Administrator];
        let names = ["000000000000000a.member", "000000000000000b.client", "administrator"];
        assert_eq!(all.map(Principal::dns_name), names.map(|it| format!("{it}.hedgerow.invalid")));
    }
}
