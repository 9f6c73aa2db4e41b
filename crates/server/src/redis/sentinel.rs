//! A member's work as a sentinel: telling the others where it serves Redis, and its sessions who is healthy.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use hedgerow::{MemberStatus, Node, Status};
use hedgerow_redis::{ConnectionRegistry, Endpoint, ServerInfo};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::Ports;

/// How often the members' health is looked at for clients that only listen, such as Jedis's pool.
const INTERVAL: Duration = Duration::from_millis(250);

/// How often a member looks whether the directory is right.
const ANNOUNCEMENT_PAUSE: Duration = Duration::from_secs(1);

/// Where a member's ports are, as far as it knows by itself.
pub struct OwnAddress {
    bound: SocketAddr,
    sentinel_port: Option<u16>,
    /// What the operator has said instead.
    given: Option<(String, u16)>,
}

impl OwnAddress {
    /// That of a member with these ports.
    pub fn of(ports: &Ports, info: &ServerInfo) -> Self {
        let address = |listener: &TcpListener| listener.local_addr().expect("it is bound");
        let bound = address(&ports.redis);
        let is_beside = |it: &SocketAddr| it.ip() == bound.ip() || it.ip().is_unspecified();
        Self {
            bound,
            sentinel_port: ports
                .sentinel
                .as_ref()
                .map(address)
                .filter(is_beside)
                .map(|it| it.port()),
            given: info.sentinel_address.clone(),
        }
    }

    /// Where other members should send clients, given where they dial this one. A port on loopback is of use only
    /// if they are on the same machine.
    fn endpoint(&self, member_id: &str, peer_address: &str) -> Option<Endpoint> {
        let at = |host, port| {
            Some(Endpoint {
                member_id: member_id.into(),
                host,
                port,
                sentinel_port: self.sentinel_port,
            })
        };
        if let Some((host, port)) = self.given.clone() {
            return at(host, port);
        }
        let peer_host = peer_address.rsplit_once(':')?.0.trim_matches(['[', ']']);
        let host = match self.bound.ip() {
            ip if ip.is_unspecified() => peer_host.into(),
            ip if ip.is_loopback() && !Endpoint::is_loopback(peer_host) => return None,
            ip => ip.to_string(),
        };
        at(host, self.bound.port())
    }
}

/// Keeps the cluster informed of where this member serves Redis, or that it does not. It never returns.
pub async fn announce(node: &Node, registry: &ConnectionRegistry, address: Option<OwnAddress>) {
    let corrections = async || {
        let Some(status) = node.status().await.filter(|it| it.quorum) else { return Vec::new() };
        follow_health(&status, registry);
        // A lone member has nobody to tell.
        let own =
            status.members.iter().find(|it| it.name == status.name && status.members.len() > 1);
        let endpoint =
            own.zip(address.as_ref()).and_then(|(own, it)| it.endpoint(&own.id, &own.address));
        let names = BTreeSet::from_iter(status.members.iter().map(|member| member.name.clone()));
        registry.directory_corrections(&status.name, endpoint.as_ref(), &names)
    };
    loop {
        // A query waits until the member is up to date, so that nothing is corrected that is right.
        let is_current =
            async || node.client().query(ConnectionRegistry::settings_query()).await.is_ok();
        let has_no_quorum = node.status().await.is_none_or(|it| !it.quorum);
        if (has_no_quorum || !corrections().await.is_empty()) && is_current().await {
            for correction in corrections().await {
                _ = node.client().propose(correction).await;
            }
        }
        sleep(ANNOUNCEMENT_PAUSE).await;
    }
}

fn is_healthy(member: &MemberStatus) -> bool {
    member.reachable
        && !member.lagging
        && !member.repairing
        && (member.on_reserve || !member.disk_full)
}

fn follow_health(status: &Status, registry: &ConnectionRegistry) {
    let is_fit = |member: &&MemberStatus| {
        is_healthy(member) && (member.name != status.name || status.halt.is_none())
    };
    let healthy = Vec::from_iter(status.members.iter().filter(is_fit));
    if status.quorum {
        let is_fit_itself = healthy.iter().any(|member| member.name == status.name);
        registry
            .follow_health(healthy.iter().map(|member| member.id.clone()).collect(), is_fit_itself);
    }
}

pub(super) async fn look_at_health(node: &Node, registry: &ConnectionRegistry) {
    node.status().await.inspect(|status| follow_health(status, registry));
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
            assert_eq!(address.endpoint("id", peer_address).map(|it| it.host).as_deref(), host);
        }
    }
}
