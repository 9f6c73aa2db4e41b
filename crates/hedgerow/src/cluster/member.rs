use std::fmt;
use std::str::FromStr;

use hedgerow_consensus::{MEMBERS_MAX, Scheme};
use hedgerow_net::SigningKey;
use hedgerow_replica::{Contact, PeerId};

use super::keys::{PublicKey, given_or_new};
use crate::Error;

/// With what is added to it, a name still fits into a file's.
const NAME_BYTES_MAX: usize = 240;

/// A member's directory lies beside the files that end so.
const RESERVED_ENDINGS: [&str; 7] = ["toml", "crt", "key", "client", "founded", "backup", "part"];

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

/// A member's name, and the address at which its peers dial it. Parses from `NAME=HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    name: String,
    address: String,
    key: Option<PublicKey>,
}

impl Member {
    /// `name` is 1 to 240 letters, digits, `.`, `-` and `_`, with a letter or digit at each end, since
    /// it goes into a path. `address` is `HOST:PORT`.
    pub fn new(name: &str, address: &str) -> Result<Self, Error> {
        let (name, address) = (Self::check_name(name, "member")?, address.trim());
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
        Ok(Self { name: name.to_owned(), address: address.to_owned(), key: None })
    }

    pub(crate) fn check_name<'a>(name: &'a str, of: &str) -> Result<&'a str, Error> {
        let name = name.trim();
        let is_fit = name.len() <= NAME_BYTES_MAX
            && (name.starts_with(is_plain) && name.ends_with(is_plain))
            && name.chars().all(|c| is_plain(c) || ".-_".contains(c));
        let is_reserved = |it: &&str| RESERVED_ENDINGS.contains(&&*it.to_ascii_lowercase());
        match name.rsplit_once('.').map(|(_, ending)| ending).filter(is_reserved) {
            _ if !is_fit => Err(Error::Settings(format!(
                "the {of} name {name:?} must be 1 to {NAME_BYTES_MAX} letters, digits, '.', '-' and \
                 '_', with a letter or digit at each end"
            ))),
            Some(ending) => Err(Error::Settings(format!(
                "the {of} name {name:?} must not end in .{ending}, as the cluster's own files do"
            ))),
            None => Ok(name),
        }
    }

    /// Under HotStuff: the member has made its own key, and puts it into its directory as
    /// `member.key`.
    pub fn with_key(self, key: PublicKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Its public key, if that is known.
    pub fn key(&self) -> Option<&PublicKey> {
        self.key.as_ref()
    }

    /// With a key if the cluster has a `scheme`, and the secret if that is made here.
    pub(crate) fn enrol(
        &self,
        id: PeerId,
        scheme: Option<Scheme>,
    ) -> Result<(Contact, Option<SigningKey>), Error> {
        let (key, secret) = match scheme {
            Some(scheme) => {
                given_or_new(self.key(), scheme).map(|(key, secret)| (Some(key), secret))?
            }
            None if self.key.is_some() => {
                return Err(Error::Settings("a key can be given only for hotstuff".into()));
            }
            None => (None, None),
        };
        Ok((Contact { key, ..self.with_id(id) }, secret))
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
        Contact {
            id,
            name: self.name.clone(),
            address: self.address.clone(),
            key: self.key.clone().map(|it| it.0),
        }
    }

    pub(super) fn check_list(members: &[Self]) -> Result<(), String> {
        if !(1..=MEMBERS_MAX).contains(&members.len()) {
            return Err(format!("a cluster has 1 to {MEMBERS_MAX} members, not {}", members.len()));
        }
        for (index, Self { name, address, key }) in members.iter().enumerate() {
            for earlier in &members[..index] {
                if earlier.name.eq_ignore_ascii_case(name) {
                    return Err(format!("two members are named {name}"));
                }
                let holder = |key: &Option<PublicKey>| key.as_ref().map(|it| it.0.ed25519());
                if key.is_some() && holder(key) == holder(&earlier.key) {
                    return Err(format!("{} and {name} have one key", earlier.name));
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
