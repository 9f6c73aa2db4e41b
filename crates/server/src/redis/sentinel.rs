//! A member's work as a sentinel: telling the others where it serves Redis, and its sessions who is healthy.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hedgerow::{Node, Status};
use hedgerow_redis::{ConnectionRegistry, Endpoint, ServerInfo};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::Ports;

/// How often the members' health is looked at for clients that only listen, such as Jedis's pool.
const INTERVAL: Duration = Duration::from_millis(250);

const ANNOUNCEMENT_PAUSE: Duration = Duration::from_secs(1);

/// Where a member's ports are, as far as it knows by itself.
pub struct OwnAddress {
    bound: SocketAddr,
    sentinel_port: Option<u16>,
    /// What the operator has said instead.
    given: Option<(String, u16)>,
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl OwnAddress {
    /// That of a member with these ports.
    pub fn of(ports: &Ports, info: &ServerInfo) -> Self {
        let address = |listener: &TcpListener| listener.local_addr().expect("it is bound");
        Self {
            bound: address(&ports.redis),
            sentinel_port: ports.sentinel.as_ref().map(|it| address(it).port()),
            given: info.sentinel_address.clone(),
        }
    }

    /// Where other members should send clients, given where they dial this one. A port on loopback is of use only
    /// if they are on the same machine.
    fn endpoint(&self, peer_address: &str) -> Option<Endpoint> {
        if let Some((host, port)) = self.given.clone() {
            return Some(Endpoint { host, port, sentinel_port: None });
        }
        let peer_host = peer_address.rsplit_once(':')?.0.trim_matches(['[', ']']);
        let host = match self.bound.ip() {
            ip if ip.is_unspecified() => peer_host.into(),
            ip if ip.is_loopback() && !is_loopback(peer_host) => return None,
            ip => ip.to_string(),
        };
        Some(Endpoint { host, port: self.bound.port(), sentinel_port: self.sentinel_port })
    }
}

/// Returns once the cluster knows where this member serves Redis, or that it does not.
pub async fn announce(node: &Node, registry: &ConnectionRegistry, address: Option<OwnAddress>) {
    while try_to_announce(node, registry, address.as_ref()).await.is_none() {
        sleep(ANNOUNCEMENT_PAUSE).await;
    }
}

async fn try_to_announce(
    node: &Node,
    registry: &ConnectionRegistry,
    address: Option<&OwnAddress>,
) -> Option<()> {
    // The query brings the registry's directory up to date, so that a plain restart writes nothing.
    node.client().query(ConnectionRegistry::settings_query()).await.ok()?;
    let Status { name, members, .. } = node.status().await?;
    let own = members.iter().find(|member| member.name == name)?;
    let endpoint = address.and_then(|it| it.endpoint(&own.address));
    let names = BTreeSet::from_iter(members.into_iter().map(|member| member.name));
    for correction in registry.directory_corrections(&name, endpoint.as_ref(), &names) {
        node.client().propose(correction).await.ok()?;
    }
    Some(())
}

pub(super) async fn look_at_health(node: &Node, registry: &ConnectionRegistry) {
    if let Some(status) = node.status().await.filter(|it| it.quorum) {
        let healthy =
            status.members.into_iter().filter(|it| it.reachable && !it.lagging && !it.repairing);
        registry.follow_health(healthy.map(|member| member.name).collect());
    }
}

pub(super) async fn watch_health(node: &Node, registry: &ConnectionRegistry) {
    loop {
        sleep(INTERVAL).await;
        if registry.has_subscribers() {
            look_at_health(node, registry).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_announces_only_an_address_that_clients_of_other_members_can_reach() {
        for (bound, peer_address, host) in [
            ("0.0.0.0:6379", "a.example:7000", Some("a.example")),
            ("[::]:6379", "[fd00::1]:7000", Some("fd00::1")),
            ("10.0.0.1:6379", "a.example:7000", Some("10.0.0.1")),
            ("127.0.0.1:6379", "localhost:7000", Some("127.0.0.1")),
            ("127.0.0.1:6379", "a.example:7000", None),
        ] {
            let address =
                OwnAddress { bound: bound.parse().unwrap(), sentinel_port: None, given: None };
            assert_eq!(address.endpoint(peer_address).map(|it| it.host).as_deref(), host);
        }
    }
}
