//! The cluster's own certificate authority.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyUsagePurpose,
};
use rustls::pki_types::ServerName;

use crate::NetError;
use crate::error::bad_credentials;

/// Whom a certificate names. Addresses are not part of it, so a member can move.
#[derive(Clone, Copy, Debug)]
pub enum Principal<'a> {
    /// A member, whose name must be a DNS label.
    Member(&'a str),
    /// The holder of the administrator's key.
    Administrator,
}

impl Principal<'_> {
    fn dns_name(self) -> String {
        match self {
            Self::Member(name) => format!("{name}.member.hedgerow.invalid"),
            Self::Administrator => "administrator.hedgerow.invalid".to_owned(),
        }
    }

    pub(crate) fn server_name(self) -> Result<ServerName<'static>, NetError> {
        self.dns_name().try_into().map_err(bad_credentials("a member's name is no DNS label"))
    }
}

/// A certificate and its private key, as PEM.
pub struct KeyPair {
    /// The certificate.
    pub certificate: String,
    /// The key.
    pub key: String,
}

/// Signs the certificates of one cluster.
pub struct Authority(CertifiedIssuer<'static, rcgen::KeyPair>);

impl Authority {
    /// Makes a new authority with a new key.
    pub fn generate() -> Result<Self, NetError> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Hedgerow cluster authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer =
            rcgen::KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        issuer.map(Self).map_err(bad_credentials("cannot make the authority"))
    }

    /// The authority's own certificate and key.
    pub fn key_pair(&self) -> KeyPair {
        KeyPair { certificate: self.0.pem(), key: self.0.key().serialize_pem() }
    }

    /// Makes a key for `principal`, and certifies it for both ends of a connection.
    pub fn issue(&self, principal: Principal<'_>) -> Result<KeyPair, NetError> {
        let issue = || {
            let mut params = CertificateParams::new([principal.dns_name()])?;
            params.distinguished_name.push(DnType::CommonName, "Hedgerow");
            params.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let key = rcgen::KeyPair::generate()?;
            let certificate = params.signed_by(&key, &self.0)?.pem();
            Ok(KeyPair { certificate, key: key.serialize_pem() })
        };
        issue().map_err(bad_credentials::<rcgen::Error>("cannot make a certificate"))
    }
}
