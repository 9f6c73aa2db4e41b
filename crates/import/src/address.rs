use std::fmt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};

use crate::Tls;

/// What a server speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Redis,
    Etcd,
}

impl Protocol {
    /// Any URL that is not etcd's is taken for Redis's, and refused later if it is not.
    pub(super) fn of(url: &str) -> Self {
        let is_etcds =
            Self::Etcd.schemes().iter().any(|scheme| url.trim_start().starts_with(scheme));
        if is_etcds { Self::Etcd } else { Self::Redis }
    }

    /// Each stands for TLS with an `s` after it. The second is the one that Valkey's or etcd's own tools have.
    fn schemes(self) -> [&'static str; 2] {
        match self {
            Self::Redis => ["redis", "valkey"],
            Self::Etcd => ["etcd", "http"],
        }
    }

    pub(super) fn scheme(self) -> &'static str {
        self.schemes()[0]
    }

    fn usual_port(self) -> u16 {
        match self {
            Self::Redis => 6379,
            Self::Etcd => 2379,
        }
    }
}

/// A server's URL, taken apart.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address {
    pub(super) has_tls: bool,
    /// A password, after a user if there is one.
    pub(super) login: Vec<Vec<u8>>,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) db: Option<usize>,
}

/// Parts URLs at the commas before their schemes, since a password may have others.
fn split_urls(mut urls: &str) -> Vec<&str> {
    let starts_url =
        |rest: &str| rest.trim_start().trim_start_matches(char::is_alphabetic).starts_with("://");
    let mut all = Vec::new();
    while let Some((at, _)) = urls.match_indices(',').find(|&(at, _)| starts_url(&urls[at + 1..])) {
        all.push(&urls[..at]);
        urls = &urls[at + 1..];
    }
    [all, vec![urls]].concat()
}

/// `USER:PASSWORD` or `PASSWORD`, as in a URL.
pub(super) fn parse_login(login: &str) -> Vec<Vec<u8>> {
    login
        .splitn(2, ':')
        .filter(|it| !it.is_empty())
        .map(|it| percent_decode_str(it).collect())
        .collect()
}

impl Address {
    /// URLs, or hosts within one, with commas between them. All have the first's login unless they have their own.
    /// Errors never quote an address, which may hold a password.
    pub(super) fn parse_all(urls: &str, protocol: Protocol) -> anyhow::Result<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        for url in split_urls(urls) {
            all.extend(Self::parse(url, protocol)?);
        }
        let login = all[0].login.clone();
        all.iter_mut().filter(|it| it.login.is_empty()).for_each(|it| it.login.clone_from(&login));
        Ok(all)
    }

    fn parse(url: &str, protocol: Protocol) -> anyhow::Result<Vec<Self>> {
        let name = protocol.scheme();
        let expected =
            || format!("expected {name}://[USER:PASSWORD@]HOST[:PORT], or {name}s:// for TLS");
        let (scheme, rest) = url.trim().split_once("://").with_context(expected)?;
        let suffix = protocol.schemes().iter().find_map(|name| scheme.strip_prefix(name));
        ensure!(matches!(suffix, Some("" | "s")), expected());
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (places, db) = rest.split_once('/').unwrap_or((rest, ""));
        let db = (!db.is_empty()).then(|| db.parse()).transpose();
        let common = Self {
            has_tls: suffix == Some("s"),
            login: parse_login(login),
            host: String::new(),
            port: protocol.usual_port(),
            db: db.context("what follows the port must be a database's number")?,
        };
        places.split(',').map(|place| common.at(place.trim()).with_context(expected)).collect()
    }

    /// Another server that is reached in the same way, at `HOST` or `HOST:PORT`.
    pub(super) fn at(&self, place: &str) -> Option<Self> {
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (place, self.port),
        };
        (!host.is_empty()).then(|| Self {
            host: host.trim_matches(['[', ']']).into(),
            port,
            ..self.clone()
        })
    }

    pub(super) fn tls(
        &self,
        Tls { cacert, cert, key }: &Tls,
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

/// For an error about a connection. A server that wants TLS or a certificate only hangs up.
pub(super) fn tls_hint(has_answered: bool) -> &'static str {
    if has_answered { "" } else { ", which has never answered and may need TLS or --cert" }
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

    fn only(url: &str, protocol: Protocol) -> anyhow::Result<Address> {
        Address::parse_all(url, protocol).map(|mut all| all.remove(0))
    }

    #[test]
    fn several_addresses_share_a_login_whose_password_may_have_commas() {
        let all =
            Address::parse_all("valkeys://app:a,b@one:1,two, valkey://three:3", Protocol::Redis)
                .unwrap();
        assert_eq!(
            Vec::from_iter(all.iter().map(Address::to_string)),
            ["one:1", "two:6379", "three:3"]
        );
        assert!(all.iter().all(|it| it.login == [&b"app"[..], b"a,b"]));
        assert_eq!(Vec::from_iter(all.iter().map(|it| it.has_tls)), [true, true, false]);
    }

    #[test]
    fn addresses_read_as_clients_write_them() {
        let parse = |url| {
            only(url, Protocol::Redis).map(|it| (it.has_tls, it.login, it.host, it.port, it.db))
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
                only(url, Protocol::Etcd).map(|it| (it.has_tls, it.port)).unwrap(),
                (has_tls, 2379)
            );
        }
        for url in ["db:6379", "http://:secret@db", "redis://:secret@db:port", "redis://db/x"] {
            assert!(!format!("{:#}", parse(url).unwrap_err()).contains("secret"));
        }
    }
}
