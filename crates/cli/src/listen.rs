use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Context;
use serde::{Deserialize, Deserializer};
use tokio::net::{TcpListener, lookup_host};

/// `HOST:PORT`, or only a port, which then is on loopback.
#[derive(Clone, Debug)]
pub(crate) struct ListenAddress(String);

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
        let port: u16 =
            port.parse().map_err(|_| "expected PORT or HOST:PORT, with a port up to 65535")?;
        Ok(Self(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host })))
    }
}

impl<'de> Deserialize<'de> for ListenAddress {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected PORT or \"HOST:PORT\", with a port up to 65535")]
        enum Written {
            Port(u16),
            Text(String),
        }

        match Written::deserialize(value)? {
            Written::Port(port) => Ok(Self::loopback(port)),
            Written::Text(text) => text.parse().map_err(serde::de::Error::custom),
        }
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
