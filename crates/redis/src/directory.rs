//! What sentinels must agree on: where each member serves Redis, and which of them some clients' hosts are sent to.
//!
//! Any member serves any request, so a member usually names itself as the master. But a client that asks all the
//! sentinels in turn would take that for one failover after another. Its host is therefore *pinned* to one member.
//!
//! ```text
//! command:  3 | 2 | a DirectoryChange, encoded with postcard
//! ```

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const HEADER: [u8; 2] = [3, 2];

const CHANGE_BYTES_MAX: usize = 1024;
const MEMBERS_MAX: usize = 1024;

/// Beyond this many, the pin that was renewed longest ago goes.
const PINS_MAX: usize = 4096;

/// Where clients reach one member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The id of the member. A backup brings the endpoints of another cluster, whose members may have the same names.
    pub member_id: String,
    /// A name or an IP address.
    pub host: String,
    /// Its Redis port.
    pub port: u16,
    /// The port that calls itself a sentinel, if it has one.
    pub sentinel_port: Option<u16>,
}

impl Endpoint {
    /// Whether only clients on the member's own machine can reach it.
    pub fn is_loopback(host: &str) -> bool {
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

/// The member that one host is sent to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub(crate) member: String,
    /// The date at which a client that needs it last asked.
    pub(crate) renewed: Duration,
}

/// The replicated part of what sentinels say.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// By the members' names.
    pub(crate) endpoints: BTreeMap<String, Endpoint>,
    pub(crate) pins: BTreeMap<IpAddr, Pin>,
}

/// A command that changes it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum DirectoryChange {
    Endpoint { member: String, endpoint: Option<Endpoint> },
    Pin { host: IpAddr, pin: Pin },
}

impl DirectoryChange {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, HEADER.to_vec()).expect("it is plain data")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&HEADER).filter(|it| it.len() <= CHANGE_BYTES_MAX)?)
            .ok()
    }
}

impl Directory {
    pub(crate) fn apply(&mut self, change: DirectoryChange) {
        match change {
            DirectoryChange::Endpoint { member, endpoint } => {
                self.endpoints.remove(&member);
                if let Some(endpoint) = endpoint.filter(|_| self.endpoints.len() < MEMBERS_MAX) {
                    self.endpoints.insert(member, endpoint);
                }
            }
            DirectoryChange::Pin { host, pin } => {
                self.pins.insert(host, pin);
                if self.pins.len() > PINS_MAX {
                    let oldest =
                        self.pins.iter().min_by_key(|(_, pin)| pin.renewed).map(|it| *it.0);
                    self.pins.retain(|host, _| Some(*host) != oldest);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logged_forms_of_changes_are_pinned() {
        let removal = DirectoryChange::Endpoint { member: "a".into(), endpoint: None };
        assert_eq!(removal.encode(), [3, 2, 0, 1, b'a', 0]);
        let pin = Pin { member: "b".into(), renewed: Duration::from_secs(9) };
        let change = DirectoryChange::Pin { host: [5, 6, 7, 8].into(), pin };
        assert_eq!(change.encode(), [3, 2, 1, 0, 5, 6, 7, 8, 1, b'b', 9, 0]);
    }
}
