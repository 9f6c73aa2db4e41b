use std::fmt;
use std::str::FromStr;

use hedgerow_consensus::{MEMBERS_MAX, Scheme};
use hedgerow_net::SigningKey;
use hedgerow_replica::{Contact, MemberId};
use hedgerow_settings::names::NamedAddress;

use super::keys::{PublicKey, given_or_new};
use crate::Error;

/// What the name of a member starts with that was added by its address alone, until it has started.
const UNSTARTED: &str = "unstarted-";

/// Nobody dials such a member, since its address may be a mistake, and some other cluster's.
pub(crate) fn is_unstarted(name: &str, id: MemberId) -> bool {
    name == unstarted_name(id)
}

pub(crate) fn unstarted_name(id: MemberId) -> String {
    format!("{UNSTARTED}{:x}", id.0)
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
        let NamedAddress { name, address } =
            NamedAddress::new(name, address).map_err(Error::settings)?;
        Ok(Self { name, address, key: None })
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
        id: MemberId,
        scheme: Option<Scheme>,
    ) -> Result<(Contact, Option<SigningKey>), Error> {
        let (key, secret) = match scheme {
            Some(scheme) => {
                given_or_new(self.key(), scheme).map(|(key, secret)| (Some(key), secret))?
            }
            None if self.key.is_some() => {
                return Err(Error::settings("a key can be given only for hotstuff"));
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

    pub(crate) fn with_id(&self, id: MemberId) -> Contact {
        Contact {
            id,
            name: self.name.clone(),
            address: self.address.clone(),
            key: self.key.clone().map(|it| it.0),
        }
    }

    pub(crate) fn check_list(members: &[Self]) -> Result<(), String> {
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
        let NamedAddress { name, address } =
            text.parse::<NamedAddress>().map_err(Error::settings)?;
        Ok(Self { name, address, key: None })
    }
}

impl fmt::Display for Member {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.name, self.address)
    }
}
