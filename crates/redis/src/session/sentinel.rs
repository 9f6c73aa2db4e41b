//! Every member is its own Sentinel, and names itself as the master. The answer passes a read
//! barrier first, so a member without a quorum names nobody, and its clients ask the next.

use super::client::Client;
use crate::resp::Reply;

impl Client {
    /// The host and port by which this client reaches the member.
    pub(super) fn address(&self) -> (String, String) {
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
        (host, port.to_string())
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
    pub(super) fn switch(&self) -> String {
        let (host, port) = self.address();
        format!("{} 0.0.0.0 0 {host} {port}", self.server.sentinel_name)
    }

    pub(super) fn sentinel(&self, name: &str, args: &[&[u8]], reply: &mut Reply) {
        let (host, port) = self.address();
        match name {
            "sentinel|get-master-addr-by-name" | "sentinel|get-primary-addr-by-name" => {
                return reply.bulks(&[host, port]);
            }
            "sentinel|myid" => return reply.bulk(self.server.run_id()),
            "sentinel|ckquorum" => {
                return reply.status(
                    "OK 1 usable Sentinels. Quorum and failover authorization can be reached",
                );
            }
            "sentinel|masters" | "sentinel|primaries" => reply.array(1),
            "sentinel|master" | "sentinel|primary" => {}
            _ => return reply.array(0),
        }
        reply.map(9);
        reply.field("name").bulk(args.first().unwrap_or(&self.server.sentinel_name.as_bytes()));
        reply.field("ip").bulk(host);
        reply.field("port").bulk(port);
        reply.field("runid").bulk(self.server.run_id());
        for (field, value) in [
            ("flags", "master"),
            ("role-reported", "master"),
            ("num-slaves", "0"),
            ("num-other-sentinels", "0"),
            ("quorum", "1"),
        ] {
            reply.field(field).bulk(value);
        }
    }
}
