//! Every member is a sentinel too. It names itself as the master, unless the client's host is
//! [pinned](crate::directory) to another. The answer waits for a read barrier, so a member without a quorum names
//! nobody, and its clients ask the next.

use std::net::IpAddr;
use std::time::Duration;

use super::client::Client;
use crate::directory::Endpoint;
use crate::error::{CommandError, Outcome};
use crate::registry::Peer;
use crate::resp::Reply;

/// Which lists a connection has asked for. A client that wants both keeps a map of all, and compares sentinels' answers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Listed {
    replicas: bool,
    sentinels: bool,
}

/// The fields that a master, a replica and a sentinel all have, and then `others`.
fn describe(
    name: &[u8],
    Peer { name: member, endpoint }: &Peer,
    flags: &str,
    others: &[(&str, String)],
    reply: &mut Reply,
) {
    reply.map(5 + others.len());
    reply.field("name").bulk(name);
    reply.field("ip").bulk(&endpoint.host);
    reply.field("port").bulk(endpoint.port.to_string());
    reply.field("runid").bulk(crate::lua::sha1(member.as_bytes()));
    reply.field("flags").bulk(flags);
    others.iter().for_each(|(field, value)| reply.field(field).bulk(value));
}

impl Client {
    /// This member, at the host and port by which this client reaches it.
    fn own_peer(&self) -> Peer {
        let dialled = self
            .mailbox
            .profile()
            .local
            .tcp()
            .map(|it| (it.ip().to_canonical().to_string(), self.server.port));
        let (host, port) = self
            .server
            .sentinel_address
            .clone()
            .or(dialled)
            .unwrap_or_else(|| ("localhost".into(), self.server.port));
        Peer {
            name: self.server.member.clone(),
            endpoint: Endpoint { member_id: String::new(), host, port, sentinel_port: None },
        }
    }

    fn host(&self) -> Option<IpAddr> {
        self.mailbox.profile().peer.tcp().map(|it| it.ip().to_canonical())
    }

    fn pinned_member(&self, now: Duration) -> Option<String> {
        self.server.registry.pinned_member(self.host()?, self.server.date(now))
    }

    /// The member that this client is told to use.
    pub(super) fn master(&self, now: Duration) -> Peer {
        let pinned =
            self.pinned_member(now).and_then(|name| self.peers().find(|peer| peer.name == name));
        pinned.unwrap_or_else(|| self.own_peer())
    }

    /// The healthy members that this client may be able to reach.
    fn peers(&self) -> impl Iterator<Item = Peer> {
        let is_near = self.host().is_none_or(|host| host.is_loopback());
        self.server
            .registry
            .peers()
            .into_iter()
            .filter(move |peer| is_near || !Endpoint::is_loopback(&peer.endpoint.host))
    }

    pub(super) fn peers_but(&self, name: &str) -> Vec<Peer> {
        self.peers().filter(|peer| peer.name != name).collect()
    }

    pub(super) fn is_on_sentinel_port(&self) -> bool {
        self.mailbox.profile().local.tcp().is_some_and(|it| it.port() != self.server.port)
    }

    pub(super) fn mode(&self) -> &'static str {
        if self.is_on_sentinel_port() { "sentinel" } else { "standalone" }
    }

    pub(super) fn role(&self, reply: &mut Reply) {
        if self.is_on_sentinel_port() {
            reply.array(2);
            reply.bulk("sentinel");
            return reply.bulks(&[&self.server.sentinel_name]);
        }
        reply.array(3);
        reply.bulk("master");
        reply.count(0);
        reply.array(0);
    }

    /// The message on `+switch-master`. Clients read only the new address.
    pub(super) fn switch(&self, now: Duration) -> String {
        let Endpoint { host, port, .. } = self.master(now).endpoint;
        format!("{} 0.0.0.0 0 {host} {port}", self.server.sentinel_name)
    }

    pub(super) fn sentinel(
        &mut self,
        name: &str,
        args: &[&[u8]],
        now: Duration,
        reply: &mut Reply,
    ) -> Outcome {
        let (master, own_name) = (self.master(now), self.server.sentinel_name.clone());
        let master_name = args.first().copied().unwrap_or(own_name.as_bytes());
        match name.trim_start_matches("sentinel|") {
            "get-master-addr-by-name" | "get-primary-addr-by-name" => {
                reply.bulks(&[master.endpoint.host.clone(), master.endpoint.port.to_string()])
            }
            "master" | "primary" => self.describe_master(master_name, &master, reply),
            "masters" | "primaries" => {
                reply.array(1);
                self.describe_master(master_name, &master, reply);
            }
            "replicas" | "slaves" => {
                self.listed.replicas = true;
                self.list_replicas(&master, reply);
            }
            "sentinels" => {
                self.listed.sentinels = true;
                self.list_sentinels(reply);
            }
            "myid" => reply.bulk(crate::lua::sha1(self.server.member.as_bytes())),
            "ckquorum" => {
                let count = 1 + self.peers_but(&self.server.member).len();
                reply.status(&format!(
                    "OK {count} usable Sentinels. Quorum and failover authorization can be reached"
                ))
            }
            "flushconfig" => reply.ok(),
            "reset" => reply.count(1),
            "pending-scripts" => reply.array(0),
            _ => {
                return Err(CommandError::new(
                    "ERR every member takes writes, so there is nothing to fail over or to set; `hedgerow member` changes the members",
                ));
            }
        }
        // A host's pin moves as soon as its member has failed, but only those who list the sentinels keep it alive.
        let needs_pin = match self.pinned_member(now) {
            Some(pinned) => self.listed.sentinels || pinned != master.name,
            None => self.listed.replicas && self.listed.sentinels,
        };
        // Other members would not honour a pin to one that is unfit, or that this client cannot reach.
        if let Some(host) =
            self.host().filter(|_| needs_pin && self.peers().any(|it| it.name == master.name))
        {
            self.server.registry.pin(host, &master.name, self.server.date(now));
        }
        Ok(())
    }

    fn describe_master(&self, name: &[u8], master: &Peer, reply: &mut Reply) {
        let fields = [
            ("role-reported", "master".into()),
            ("config-epoch", "0".into()),
            ("num-slaves", self.peers_but(&master.name).len().to_string()),
            ("num-other-sentinels", self.peers_but(&self.server.member).len().to_string()),
            ("quorum", "1".into()),
        ];
        describe(name, master, "master", &fields, reply);
    }

    fn list_replicas(&self, master: &Peer, reply: &mut Reply) {
        let fields = [
            ("role-reported", "slave".into()),
            ("master-link-status", "ok".into()),
            ("master-host", master.endpoint.host.clone()),
            ("master-port", master.endpoint.port.to_string()),
            ("slave-priority", "100".into()),
            ("slave-repl-offset", "0".into()),
        ];
        let replicas = self.peers_but(&master.name);
        reply.array(replicas.len());
        for replica in replicas {
            let name = format!("{}:{}", replica.endpoint.host, replica.endpoint.port);
            describe(name.as_bytes(), &replica, "slave", &fields, reply);
        }
    }

    /// A client is given the kind of port that it has asked.
    fn list_sentinels(&self, reply: &mut Reply) {
        let mut sentinels = self.peers_but(&self.server.member);
        if self.is_on_sentinel_port() {
            sentinels.retain_mut(|Peer { endpoint, .. }| {
                endpoint.sentinel_port.inspect(|&port| endpoint.port = port).is_some()
            });
        }
        reply.array(sentinels.len());
        for sentinel in sentinels {
            describe(sentinel.name.as_bytes(), &sentinel, "sentinel", &[], reply);
        }
    }
}
