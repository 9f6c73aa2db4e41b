//! Peers' keys from an operator's own authority, as etcd has them.
//!
//! Such a certificate names hosts, and no member. So whoever shows one may speak as any member, or as the administrator.
//! One that is only for clients is refused, since the same authority often issues those.

use std::path::PathBuf;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use serde::{Deserialize, Serialize};
use x509_parser::parse_x509_certificate;

use crate::{KeyFiles, NetError};

/// Where a member's certificate for its host is, and whose certificates it takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostKeys {
    /// Its certificate, for both ends of a connection.
    pub certificate: PathBuf,
    /// Its key.
    pub key: PathBuf,
    /// The authorities that peers must have a certificate from.
    pub authority: PathBuf,
    /// What else a peer's certificate must show.
    pub allowed: AllowedNames,
}

/// Limits on whom a certificate names. A list that is empty sets none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AllowedNames {
    /// Its common name must be one of these.
    pub common_names: Vec<String>,
    /// It must be valid for one of these.
    pub hosts: Vec<String>,
}

/// The common name of a certificate's subject.
pub fn common_name(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = parse_x509_certificate(certificate).ok()?;
    certificate.subject().iter_common_name().next()?.as_str().ok().map(String::from)
}

pub(crate) fn is_valid_for(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let verify = |parsed| rustls::client::verify_server_name(&parsed, name);
    ParsedCertificate::try_from(certificate).and_then(verify).is_ok()
}

/// The host in `HOST:PORT`.
pub(crate) fn host_of(address: &str) -> Result<ServerName<'static>, NetError> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let unfit = |_| NetError::Credentials(format!("no certificate can name the host {host:?}"));
    host.to_owned().try_into().map_err(unfit)
}

impl AllowedNames {
    pub(crate) fn check(&self, certificate: &CertificateDer<'_>) -> Result<(), NetError> {
        let is_for = |host: &String| {
            ServerName::try_from(&**host).is_ok_and(|host| is_valid_for(certificate, &host))
        };
        let has_name = self.common_names.is_empty()
            || common_name(certificate).is_some_and(|name| self.common_names.contains(&name));
        let has_host = self.hosts.is_empty() || self.hosts.iter().any(is_for);
        (has_name && has_host).then_some(()).ok_or(NetError::NameNotAllowed)
    }
}

impl HostKeys {
    pub(crate) fn files(&self) -> KeyFiles {
        let Self { certificate, key, authority, .. } = self.clone();
        KeyFiles { certificate, key, authority: Some(authority) }
    }

    /// Judges a certificate that is known to be from the authority.
    pub(crate) fn check_peer(&self, certificate: &CertificateDer<'_>) -> Result<(), NetError> {
        let is_for_servers = parse_x509_certificate(certificate).is_ok_and(|(_, parsed)| {
            parsed.extended_key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.server_auth))
        });
        is_for_servers.then_some(()).ok_or(NetError::OnlyForClients)?;
        self.allowed.check(certificate)
    }
}
