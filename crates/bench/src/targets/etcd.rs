use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use super::Deployment;
use crate::load::Endpoint;
use crate::{Network, Process, free_ports, http_get, wait_until};

/// The default of 2 GiB would end the largest experiment. It changes nothing else.
const QUOTA_BYTES: u64 = 16 << 30;

/// etcd members without TLS.
pub(crate) struct Etcd {
    pub(crate) client_ports: Vec<u16>,
    processes: Vec<Process>,
    _scratch: TempDir,
}

impl Etcd {
    pub(crate) fn start(
        size: usize,
        network: Option<&Network>,
        election: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let (scratch, client_ports, direct) =
            (tempfile::tempdir()?, free_ports(size)?, free_ports(size)?);
        let (dialled, listening) =
            network.map_or((&direct, &direct), |it| (&it.dialled_ports, &it.listening_ports));
        let url = |port: u16| format!("http://127.0.0.1:{port}");
        let members = Vec::from_iter((0..size).map(|at| format!("e{at}={}", url(dialled[at]))));
        let mut processes = Vec::new();
        for at in 0..size {
            let mut flags = vec![
                ("name", format!("e{at}")),
                ("listen-client-urls", url(client_ports[at])),
                ("advertise-client-urls", url(client_ports[at])),
                ("listen-peer-urls", url(listening[at])),
                ("initial-advertise-peer-urls", url(dialled[at])),
                ("initial-cluster", members.join(",")),
                ("quota-backend-bytes", QUOTA_BYTES.to_string()),
            ];
            if let Some(millis) = election.map(|timeout| timeout.as_millis()) {
                flags.push(("election-timeout", millis.to_string()));
                flags.push(("heartbeat-interval", (millis / 10).to_string()));
            }
            let mut etcd = Command::new("etcd");
            etcd.current_dir(&scratch)
                .args(flags.iter().map(|(flag, to)| format!("--{flag}={to}")));
            processes.push(Process::spawn(&mut etcd, &scratch.path().join(format!("{at}.log")))?);
            network.inspect(|network| network.register(at, processes[at].id()));
        }
        for &port in &client_ports {
            wait_until("etcd is healthy", || {
                http_get(port, "/health").ok().filter(|got| got.0 == 200)
            })?;
        }
        Ok(Self { client_ports, processes, _scratch: scratch })
    }
}

impl Deployment for Etcd {
    fn endpoint(&self, member: usize) -> Endpoint {
        Endpoint::Etcd(self.client_ports[member])
    }

    fn leader(&self) -> anyhow::Result<usize> {
        let leads = |&port: &u16| {
            http_get(port, "/metrics")
                .is_ok_and(|(_, text)| text.contains("\netcd_server_is_leader 1"))
        };
        wait_until("etcd has a leader", || self.client_ports.iter().position(leads))
    }

    fn processes(&self) -> Vec<&Process> {
        self.processes.iter().collect()
    }

    fn process(&self, member: usize) -> &Process {
        &self.processes[member]
    }
}
