use std::fmt;
use std::str::FromStr;

use hedgerow_consensus::MEMBERS_MAX;
use hedgerow_replica::{Contact, PeerId};

use crate::Error;

/// A member's name, and the address at which its peers dial it. Parses from `NAME=HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    name: String,
    address: String,
}

impl Member {
    /// `name` is 1 to 63 letters, digits, `-` and `_`, with a letter or digit at each end, since
    /// it goes into a path. `address` is `HOST:PORT`.
    pub fn new(name: &str, address: &str) -> Result<Self, Error> {
        let (name, address) = (name.trim(), address.trim());
        let is_plain = |c: char| c.is_ascii_alphanumeric();
        if name.len() > 63
            || !(name.starts_with(is_plain) && name.ends_with(is_plain))
            || !name.chars().all(|c| is_plain(c) || "-_".contains(c))
        {
            return Err(Error::Settings(format!(
                "the member name {name:?} must be 1 to 63 letters, digits, '-' and '_', \
                 with a letter or digit at each end"
            )));
        }
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
            Some(bracketed) => bracketed.parse::<std::net::Ipv6Addr>().is_ok(),
            None => !host.is_empty() && host.chars().all(|c| is_plain(c) || "-_.".contains(c)),
        };
        let is_port = |port: &str| port.parse::<std::num::NonZeroU16>().is_ok();
        if !address.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && is_port(port)) {
            return Err(Error::Settings(format!(
                "the address {address:?} of member {name} must be HOST:PORT, \
                 with a port from 1 to 65535"
            )));
        }
        Ok(Self { name: name.to_owned(), address: address.to_owned() })
    }

    /// The name, which is also that of its directory.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `HOST:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub(crate) fn with_id(&self, id: PeerId) -> Contact {
        Contact { id, name: self.name.clone(), address: self.address.clone() }
    }

    pub(super) fn check_list(members: &[Self]) -> Result<(), String> {
        if !(1..=MEMBERS_MAX).contains(&members.len()) {
            return Err(format!("a cluster has 1 to {MEMBERS_MAX} members, not {}", members.len()));
        }
        for (index, Self { name, address }) in members.iter().enumerate() {
            for earlier in &members[..index] {
                if earlier.name.eq_ignore_ascii_case(name) {
                    return Err(format!("two members are named {name}"));
                }
                if earlier.address.eq_ignore_ascii_case(address) {
                    return Err(format!("{} and {name} have one address, {address}", earlier.name));
                }
            }
        }
        Ok(())
    }
}

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once('=') {
            Some((name, address)) => Self::new(name, address),
            None => Err(Error::Settings(format!("the member {text:?} must be NAME=HOST:PORT"))),
        }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.name, self.address)
    }
}
