use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Context;
use hedgerow_settings::number_or_text;
use serde::{Deserialize, Deserializer};
use tokio::net::{TcpListener, lookup_host};

/// `HOST:PORT`, or only a port, which then is on loopback.
#[derive(Clone, Debug)]
pub(crate) struct ListenAddress(String);

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err("expected PORT or HOST:PORT, and no URL");
        }
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
        let port: u16 =
            port.parse().map_err(|_| "expected PORT or HOST:PORT, with a port up to 65535")?;
        Ok(Self(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host })))
    }
}

const EXPECTED_IN_FILE: &str = "expected PORT or \"HOST:PORT\", with a port up to 65535";

impl<'de> Deserialize<'de> for ListenAddress {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        number_or_text::<u16, _, _>(value, EXPECTED_IN_FILE)
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl ListenAddress {
    pub(crate) fn loopback(port: u16) -> Self {
        Self(format!("127.0.0.1:{port}"))
    }

    pub(crate) fn host_and_port(&self) -> (String, u16) {
        let (host, port) = self.0.rsplit_once(':').expect("it was made with a port");
        (host.trim_matches(['[', ']']).into(), port.parse().expect("it was made with a port"))
    }

    pub(crate) async fn is_loopback(&self) -> anyhow::Result<bool> {
        let mut addresses =
            lookup_host(&self.0).await.with_context(|| format!("cannot resolve {self}"))?;
        Ok(addresses.all(|address| address.ip().to_canonical().is_loopback()))
    }

    pub(crate) async fn bind_if_given(
        address: &Option<Self>,
        whom: &str,
    ) -> anyhow::Result<Option<TcpListener>> {
        match address {
            Some(address) => address.bind(whom).await.map(Some),
            None => Ok(None),
        }
    }

    pub(crate) async fn bind(&self, whom: &str) -> anyhow::Result<TcpListener> {
        let listener = TcpListener::bind(&self.0).await;
        let listener = listener.with_context(|| format!("cannot listen for {whom} on {self}"))?;
        // The default backlog of 128 overflows when a pool of clients connects at once.
        rustix::net::listen(&listener, 4096)?;
        Ok(listener)
    }
}

/// Where etcd's clients are served. They are given URLs, so one is taken here too.
#[derive(Clone, Debug)]
pub(crate) struct ClientUrl {
    pub(crate) address: ListenAddress,
    /// Whether it is `https`, if it has a scheme.
    pub(crate) is_secure: Option<bool>,
}

impl FromStr for ClientUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (is_secure, address) = match text.trim().split_once("://") {
            None => (None, text),
            Some((scheme @ ("http" | "https"), rest)) => {
                (Some(scheme == "https"), rest.trim_end_matches('/'))
            }
            Some(_) => return Err("a URL must start with http:// or https://"),
        };
        Ok(Self { address: address.parse()?, is_secure })
    }
}

impl<'de> Deserialize<'de> for ClientUrl {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        number_or_text::<u16, _, _>(value, EXPECTED_IN_FILE)
    }
}

/// The URLs in a list with commas, which others are told to call.
pub(crate) fn advertised_urls(list: &str) -> anyhow::Result<Vec<String>> {
    let check = |url: &str| {
        let is_sound =
            url.parse::<url::Url>().is_ok_and(|it| matches!(it.scheme(), "http" | "https"));
        anyhow::ensure!(is_sound, "{url:?} must be a URL that starts with http:// or https://");
        Ok(url.to_owned())
    };
    list.split(',').map(str::trim).filter(|url| !url.is_empty()).map(check).collect()
}

/// Consecutive ports on loopback. Holding them keeps them from being chosen for something else.
pub(crate) async fn hold_ports(
    first: u16,
    count: usize,
    whom: &str,
) -> anyhow::Result<(RangeInclusive<u16>, Vec<TcpListener>)> {
    let last = first
        .checked_add(count as u16 - 1)
        .context("the last member's port would be over 65535")?;
    let mut held = Vec::new();
    for port in first..=last {
        held.push(ListenAddress::loopback(port).bind(whom).await?);
    }
    Ok((first..=last, held))
}
