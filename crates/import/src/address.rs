use std::fmt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};

use crate::{ETCD, ETCD_ALIAS, Import};

/// Its name, which with an `s` stands for TLS, and its usual port.
pub(super) type Scheme = (&'static str, u16);

/// A server's URL, taken apart.
#[derive(Debug, PartialEq)]
pub(super) struct Address {
    has_tls: bool,
    /// A password, after a user if there is one.
    pub(super) login: Vec<Vec<u8>>,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) db: Option<usize>,
}

impl Address {
    /// Errors never quote the address, which may hold a password.
    pub(super) fn parse(url: &str, (name, port_default): Scheme) -> anyhow::Result<Self> {
        let expected =
            || format!("expected {name}://[USER:PASSWORD@]HOST[:PORT], or {name}s:// for TLS");
        let (scheme, rest) = url.trim().split_once("://").with_context(expected)?;
        let is_etcds_own = name == ETCD.0 && scheme.starts_with(ETCD_ALIAS);
        let suffix = scheme.strip_prefix(if is_etcds_own { ETCD_ALIAS } else { name });
        ensure!(matches!(suffix, Some("" | "s")), expected());
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (place, db) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().with_context(expected)?),
            None => (place, port_default),
        };
        let login = login.splitn(2, ':').filter(|it| !it.is_empty());
        let db = (!db.is_empty()).then(|| db.parse()).transpose();
        Ok(Self {
            has_tls: suffix == Some("s"),
            login: login.map(|it| percent_decode_str(it).collect()).collect(),
            host: host.trim_matches(['[', ']']).into(),
            port,
            db: db.context("what follows the port must be a database's number")?,
        })
    }

    pub(super) fn tls(
        &self,
        Import { cacert, cert, key, .. }: &Import,
        protocols: &[&str],
    ) -> anyhow::Result<Option<(Arc<ClientConfig>, ServerName<'static>)>> {
        if !self.has_tls {
            return Ok(None);
        }
        let unreadable = |path: &std::path::Path| format!("cannot read {}", path.display());
        let read = |path| CertificateDer::pem_file_iter(path).with_context(|| unreadable(path));
        let own = match cert.as_ref().zip(key.as_ref()) {
            Some((cert, key)) => {
                let key = PrivateKeyDer::from_pem_file(key).with_context(|| unreadable(key))?;
                Some((read(cert)?.flatten().collect(), key))
            }
            None => None,
        };
        let mut config = hedgerow_net::trusting(read(cacert)?.flatten().collect(), own)?;
        config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        Ok(Some((config.into(), self.host.clone().try_into()?)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(out, "[{}]:{}", self.host, self.port),
            false => write!(out, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::REDIS;

    #[test]
    fn addresses_read_as_clients_write_them() {
        let parse = |url| {
            Address::parse(url, REDIS).map(|it| (it.has_tls, it.login, it.host, it.port, it.db))
        };
        assert_eq!(parse("redis://db").unwrap(), (false, vec![], "db".into(), 6379, None));
        assert_eq!(
            parse(" rediss://:p%40:w@[::1]:7/3\n").unwrap(),
            (true, vec!["p@:w".into()], "::1".into(), 7, Some(3))
        );
        assert_eq!(
            parse("redis://app:a/b@[::1]/").unwrap(),
            (false, vec!["app".into(), "a/b".into()], "::1".into(), 6379, None)
        );
        for (url, has_tls) in
            [("http://db:2379/", false), ("https://db", true), ("etcds://db", true)]
        {
            assert_eq!(
                Address::parse(url, ETCD).map(|it| (it.has_tls, it.port)).unwrap(),
                (has_tls, 2379)
            );
        }
        for url in ["db:6379", "http://:secret@db", "redis://:secret@db:port", "redis://db/x"] {
            assert!(!format!("{:#}", parse(url).unwrap_err()).contains("secret"));
        }
    }
}
