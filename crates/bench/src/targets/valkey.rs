use std::process::Command;

use tempfile::TempDir;

use super::Deployment;
use crate::load::Endpoint;
use crate::{Frame, Process, RedisClient, free_ports, wait_until};

/// A primary and two replicas, each syncing every write. Replication is asynchronous, so unlike
/// Hedgerow it can lose acknowledged writes in a failover.
pub(crate) struct ValkeyTrio {
    pub(crate) port: u16,
    processes: Vec<Process>,
    _scratch: TempDir,
}

impl ValkeyTrio {
    pub(crate) fn start() -> anyhow::Result<Self> {
        let (scratch, ports) = (tempfile::tempdir()?, free_ports(3)?);
        let mut processes = Vec::new();
        for &port in &ports {
            let home = scratch.path().join(port.to_string());
            std::fs::create_dir(&home)?;
            let mut server = Command::new("valkey-server");
            server.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--dir"]).arg(&home);
            server.args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""]);
            server.args(["--repl-diskless-sync-delay", "0"]);
            if port != ports[0] {
                server.args(["--replicaof", "127.0.0.1", &ports[0].to_string()]);
            }
            processes.push(Process::spawn(&mut server, &home.join("log"))?);
        }
        wait_until("both Valkey replicas follow", || {
            let mut primary = RedisClient::connect(ports[0]).ok()?;
            primary.set("ready", "yes").ok()?;
            (primary.call(&["WAIT", "2", "100"]).ok()? == Frame::Integer(2)).then_some(())
        })?;
        Ok(Self { port: ports[0], processes, _scratch: scratch })
    }
}

impl Deployment for ValkeyTrio {
    /// Only the primary takes writes.
    fn endpoint(&self, _: usize) -> Endpoint {
        Endpoint::Redis(self.port)
    }

    fn leader(&self) -> anyhow::Result<usize> {
        Ok(0)
    }

    fn processes(&self) -> Vec<&Process> {
        self.processes.iter().collect()
    }

    fn process(&self, member: usize) -> &Process {
        &self.processes[member]
    }
}
