use std::path::{Path, PathBuf};
use std::process::Command;

use hedgerow_ledger::rpc::Client;
use hedgerow_ledger::{Genesis, GenesisConfig, Grant, Stakeholder, Status};
use tempfile::TempDir;

use crate::{Process, free_ports, http_get, wait_until};

/// A payment network of real processes with default parameters, in a temporary directory.
#[derive(Debug)]
pub struct Validators {
    /// `None` for one that is down; set it to that to kill the validator.
    pub processes: Vec<Option<Process>>,
    /// Each one's JSON-RPC port.
    pub rpc_ports: Vec<u16>,
    /// Each one's HTTP port.
    pub http_ports: Vec<u16>,
    /// What it started from.
    pub genesis: Genesis,
    binary: PathBuf,
    scratch: TempDir,
}

impl Validators {
    /// Starts one validator of the program `binary` for each stake, and waits until all are ready.
    pub fn start(binary: &Path, stakes: &[u64], coins: Vec<Grant>) -> anyhow::Result<Self> {
        let (size, scratch) = (stakes.len(), tempfile::tempdir()?);
        let holder = |(node, (port, &stake))| Stakeholder {
            name: format!("n{node}"),
            address: format!("127.0.0.1:{port}"),
            stake,
        };
        let holders = free_ports(size)?.into_iter().zip(stakes).enumerate().map(holder).collect();
        let genesis =
            Genesis::new(GenesisConfig::new(holders, coins)).map_err(anyhow::Error::msg)?;
        hedgerow_ledger::init(scratch.path(), &genesis)?;
        let (processes, rpc_ports, http_ports) =
            (stakes.iter().map(|_| None).collect(), free_ports(size)?, free_ports(size)?);
        let mut network =
            Self { processes, rpc_ports, http_ports, genesis, binary: binary.into(), scratch };
        (0..size).try_for_each(|node| network.spawn(node))?;
        (0..size).try_for_each(|node| {
            network.wait_for(node, |it| it.standing.ready && it.stake_reached == 1.0)
        })?;
        Ok(network)
    }

    /// A validator's directory.
    pub fn home(&self, node: usize) -> PathBuf {
        self.scratch.path().join(format!("n{node}"))
    }

    /// Starts one that is down.
    pub fn spawn(&mut self, node: usize) -> anyhow::Result<()> {
        let mut serve = Command::new(&self.binary);
        serve.args(["ledger", "serve", "--supervised"]).arg(self.home(node));
        serve.args([
            format!("--rpc={}", self.rpc_ports[node]),
            format!("--http={}", self.http_ports[node]),
        ]);
        self.processes[node] =
            Some(Process::spawn(&mut serve, &self.home(node).with_extension("log"))?);
        Ok(())
    }

    /// `None` if it does not answer.
    pub fn status(&self, node: usize) -> Option<Status> {
        serde_json::from_str(&http_get(self.http_ports[node], "/status").ok()?.1).ok()
    }

    /// Waits until its status is as wanted.
    pub fn wait_for(&self, node: usize, is_wanted: impl Fn(&Status) -> bool) -> anyhow::Result<()> {
        wait_until(&format!("validator {node} is as wanted"), || {
            self.status(node).filter(&is_wanted).map(drop)
        })
    }

    /// A new client of one.
    pub fn client(&self, node: usize) -> Client {
        Client::new(format!("127.0.0.1:{}", self.rpc_ports[node]), None)
    }
}
