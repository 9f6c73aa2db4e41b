use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use hedgerow::{Engine, Member, Status};
use tempfile::TempDir;

use super::Deployment;
use crate::load::Endpoint;
use crate::{Network, Process, RedisClient, free_ports, http_get, wait_until};

/// A Hedgerow cluster of real processes with default settings, in a temporary directory.
#[derive(Debug)]
pub struct Cluster {
    /// `None` for a member that is down; set it to that to kill the member.
    pub processes: Vec<Option<Process>>,
    /// Each member's Redis port, or under HotStuff that of a proxy, which outlives the member.
    pub redis_ports: Vec<u16>,
    /// Each member's etcd port, which under HotStuff stays closed.
    pub etcd_ports: Vec<u16>,
    /// Each member's HTTP port.
    pub http_ports: Vec<u16>,
    /// More flags for each member that is started from now on.
    pub serve_arguments: Vec<String>,
    peer_ports: Vec<u16>,
    /// `None` unless it runs HotStuff.
    proxies: Option<Vec<Process>>,
    binary: PathBuf,
    scratch: TempDir,
}

fn on_loopback(member: usize, port: u16) -> anyhow::Result<Member> {
    Ok(Member::new(&format!("m{member}"), &format!("127.0.0.1:{port}"))?)
}

impl Cluster {
    /// Starts `size` members of the program `binary`, and waits until all are ready.
    pub fn start(binary: &Path, size: usize) -> anyhow::Result<Self> {
        Self::start_from(binary, size, None, &["init"])
    }

    /// Starts a cluster with any `engine`, and with the members' links emulated by `network`.
    pub fn start_with(
        binary: &Path,
        size: usize,
        network: Option<&Network>,
        engine: Engine,
    ) -> anyhow::Result<Self> {
        Self::start_from(binary, size, network, &["init", &format!("--engine={engine}")])
    }

    /// Starts a cluster that is written by a `command` that takes what `init` does.
    pub fn start_from(
        binary: &Path,
        size: usize,
        network: Option<&Network>,
        command: &[&str],
    ) -> anyhow::Result<Self> {
        let mut cluster = Self::without_members(binary, tempfile::tempdir()?);
        let mut flags = Vec::new();
        for _ in 0..size {
            let (member, mut contact) = cluster.make_room()?;
            if let Some(network) = network {
                cluster.peer_ports[member] = network.listening_ports[member];
                contact = on_loopback(member, network.dialled_ports[member])?;
            }
            flags.push(format!("--member={contact}"));
        }
        cluster.administer(command, &Vec::from_iter(flags.iter().map(String::as_str)))?;
        cluster.start_members(network)?;
        Ok(cluster)
    }

    /// Starts the stopped cluster in `scratch/cluster`, whose members are `m0`, `m1` and so on.
    /// They are first moved to free ports, by editing the settings as an operator would.
    pub fn resume(binary: &Path, scratch: TempDir) -> anyhow::Result<Self> {
        let mut cluster = Self::without_members(binary, scratch);
        let mut members = hedgerow::members(cluster.directory())?;
        members.sort_by(|a, b| a.name().cmp(b.name()));
        let mut files = vec![cluster.directory().join("cluster.toml")];
        files.push(cluster.directory().join("default.client/cluster.toml"));
        files.extend((0..members.len()).map(|member| cluster.home(member).join("member.toml")));
        files.retain(|file| file.exists());
        let latest = std::fs::read_to_string(&files[0])?;
        for member in members {
            let (_, moved) = cluster.make_room()?;
            // A file from before a member was replaced has its old id, so the whole line is copied.
            let is_its_line =
                |line: &&str| line.contains(&format!("{{ name = {:?}", member.name()));
            let line = latest.lines().find(is_its_line).context("a member has no line")?;
            let line = line.replace(member.address(), moved.address());
            for file in &files {
                let settings = std::fs::read_to_string(file)?;
                let old = settings.lines().find(is_its_line).context("a member has no line")?;
                std::fs::write(file, settings.replace(old, &line))?;
            }
        }
        cluster.start_members(None)?;
        Ok(cluster)
    }

    fn without_members(binary: &Path, scratch: TempDir) -> Self {
        Self {
            processes: Vec::new(),
            redis_ports: Vec::new(),
            etcd_ports: Vec::new(),
            http_ports: Vec::new(),
            serve_arguments: Vec::new(),
            peer_ports: Vec::new(),
            proxies: None,
            binary: binary.to_owned(),
            scratch,
        }
    }

    fn start_members(&mut self, network: Option<&Network>) -> anyhow::Result<()> {
        self.proxies = hedgerow::members(self.directory())?[0].key().map(|_| Vec::new());
        for member in 0..self.processes.len() {
            self.restart(member)?;
            network.inspect(|network| network.register(member, self.process(member).id()));
        }
        (0..self.processes.len()).try_for_each(|member| self.wait_until_ready(member))
    }

    /// Finds ports for one more member.
    pub(super) fn make_room(&mut self) -> anyhow::Result<(usize, Member)> {
        let member = self.processes.len();
        self.processes.push(None);
        for ports in [
            &mut self.redis_ports,
            &mut self.etcd_ports,
            &mut self.http_ports,
            &mut self.peer_ports,
        ] {
            ports.extend(free_ports(1)?);
        }
        Ok((member, on_loopback(member, self.peer_ports[member])?))
    }

    /// Runs `hedgerow COMMAND... DIR ARGUMENTS...`, and returns what it prints.
    pub fn administer(&self, command: &[&str], arguments: &[&str]) -> anyhow::Result<String> {
        let output = Command::new(&self.binary)
            .args(command)
            .arg(self.directory())
            .args(arguments)
            .output()?;
        ensure!(
            output.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The directory that `init` wrote.
    pub fn directory(&self) -> PathBuf {
        self.scratch.path().join("cluster")
    }

    /// A member's directory.
    pub fn home(&self, member: usize) -> PathBuf {
        self.directory().join(format!("m{member}"))
    }

    /// The file with a member's output.
    pub fn log(&self, member: usize) -> PathBuf {
        self.scratch.path().join(format!("m{member}.log"))
    }

    /// Kills a member if it is running, and starts it.
    pub fn restart(&mut self, member: usize) -> anyhow::Result<()> {
        self.processes[member] = None;
        let mut serve = Command::new(&self.binary);
        serve.arg("serve").arg(self.home(member)).arg("--supervised").args(&self.serve_arguments);
        let (endpoint, directory) =
            (["--redis", &self.redis_ports[member].to_string()], self.directory());
        match &mut self.proxies {
            None => _ = serve.args(endpoint).args(["--etcd", &self.etcd_ports[member].to_string()]),
            Some(proxies) if member < proxies.len() => {}
            Some(proxies) => {
                let mut proxy = Command::new(&self.binary);
                proxy.arg("proxy").arg(directory).arg("--supervised").args(endpoint);
                let log = self.scratch.path().join(format!("proxy{member}.log"));
                proxies.push(Process::spawn(&mut proxy, &log)?);
                wait_until("the proxy listens", || {
                    RedisClient::connect(self.redis_ports[member]).ok()
                })?;
            }
        }
        serve.args(["--peer-listen", &self.peer_ports[member].to_string()]);
        serve.args(["--http", &self.http_ports[member].to_string()]);
        self.processes[member] = Some(Process::spawn(&mut serve, &self.log(member))?);
        Ok(())
    }

    /// A running member's process.
    pub fn process(&self, member: usize) -> &Process {
        self.processes[member].as_ref().expect("the member is running")
    }

    /// Waits for `/readyz`.
    pub fn wait_until_ready(&self, member: usize) -> anyhow::Result<()> {
        let is_ready =
            || http_get(self.http_ports[member], "/readyz").ok().filter(|got| got.0 == 200);
        wait_until(&format!("member {member} is ready"), is_ready).map(drop).map_err(|error| {
            error.context(std::fs::read_to_string(self.log(member)).unwrap_or_default())
        })
    }

    /// A member's `/status`.
    pub fn status(&self, member: usize) -> anyhow::Result<Status> {
        Ok(serde_json::from_str(&http_get(self.http_ports[member], "/status")?.1)?)
    }

    /// The leader, according to `witness`. Under Rabia, which has none, the witness stands in.
    pub fn leader(&self, witness: usize) -> anyhow::Result<usize> {
        wait_until("there is a leader", || match self.status(witness).ok()? {
            status if status.engine.parse() == Ok(Engine::Rabia) => Some(witness),
            status => status.leader?[1..].parse().ok(),
        })
    }

    /// Connects to a member.
    pub fn client(&self, member: usize) -> std::io::Result<RedisClient> {
        RedisClient::connect(self.redis_ports[member])
    }
}

impl Deployment for Cluster {
    fn endpoint(&self, member: usize) -> Endpoint {
        Endpoint::Redis(self.redis_ports[member])
    }

    fn leader(&self) -> anyhow::Result<usize> {
        self.leader(0)
    }

    fn processes(&self) -> Vec<&Process> {
        self.processes.iter().flatten().collect()
    }

    fn process(&self, member: usize) -> &Process {
        self.process(member)
    }
}
