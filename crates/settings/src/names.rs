//! The names and addresses that people give to members, clients and validators.

use std::str::FromStr;

/// With what is added to it, a name still fits into a file's.
const NAME_BYTES_MAX: usize = 240;

/// A member's directory lies beside the files that end so.
const RESERVED_ENDINGS: [&str; 7] = ["toml", "crt", "key", "client", "founded", "backup", "part"];

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

/// Trims a name, and refuses one that could not go into a path. `of` says whose it is.
pub fn check_name<'a>(name: &'a str, of: &str) -> Result<&'a str, String> {
    let name = name.trim();
    let is_fit = name.len() <= NAME_BYTES_MAX
        && (name.starts_with(is_plain) && name.ends_with(is_plain))
        && name.chars().all(|c| is_plain(c) || ".-_".contains(c));
    let is_reserved = |it: &&str| RESERVED_ENDINGS.contains(&&*it.to_ascii_lowercase());
    match name.rsplit_once('.').map(|(_, ending)| ending).filter(is_reserved) {
        _ if !is_fit => Err(format!(
            "the {of} name {name:?} must be 1 to {NAME_BYTES_MAX} letters, digits, '.', '-' and \
             '_', with a letter or digit at each end"
        )),
        Some(ending) => Err(format!(
            "the {of} name {name:?} must not end in .{ending}, as the cluster's own files do"
        )),
        None => Ok(name),
    }
}

/// A member's name, and the address at which its peers dial it. Parses from `NAME=HOST:PORT`.
pub struct NamedAddress {
    /// The name.
    pub name: String,
    /// `HOST:PORT`.
    pub address: String,
}

impl NamedAddress {
    /// Trims and checks both.
    pub fn new(name: &str, address: &str) -> Result<Self, String> {
        let (name, address) = (check_name(name, "member")?, address.trim());
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
            Some(bracketed) => bracketed.parse::<std::net::Ipv6Addr>().is_ok(),
            None => !host.is_empty() && host.chars().all(|c| is_plain(c) || "-_.".contains(c)),
        };
        let is_port = |port: &str| port.parse::<std::num::NonZeroU16>().is_ok();
        if !address.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && is_port(port)) {
            return Err(format!(
                "the address {address:?} of member {name} must be HOST:PORT, with a port from 1 to 65535"
            ));
        }
        Ok(Self { name: name.to_owned(), address: address.to_owned() })
    }
}

impl FromStr for NamedAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text
            .split_once('=')
            .ok_or_else(|| format!("the member {text:?} must be NAME=HOST:PORT"))?;
        Self::new(name, address)
    }
}
