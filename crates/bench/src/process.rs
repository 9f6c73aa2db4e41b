//! Child processes, their ports, and waiting for them.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Below the range that systems give to outgoing connections, so that none takes a member's port
/// while the member is down.
const PORTS: std::ops::Range<u16> = 12_000..32_000;

/// Ports on loopback that are free now, and that this process has not handed out before.
pub fn free_ports(count: usize) -> io::Result<Vec<u16>> {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut taken = TAKEN.lock().expect("no holder of the set panics");
    let candidates = std::iter::repeat_with(|| rand::random_range(PORTS)).take(PORTS.len());
    let is_free =
        |&port: &u16| taken.insert(port) && TcpListener::bind(("127.0.0.1", port)).is_ok();
    let ports: Vec<u16> = candidates.filter(is_free).take(count).collect();
    if ports.len() == count { Ok(ports) } else { Err(io::Error::other("no free port on loopback")) }
}

/// Polls until `probe` gives something, for a minute at most.
pub fn wait_until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(found) = probe() {
            return Ok(found);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    bail!("gave up waiting until {what}")
}

/// A child that is killed when this is dropped.
#[derive(Debug)]
pub struct Process(Child);

impl Process {
    /// Starts `command`, with its output appended to the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> anyhow::Result<Self> {
        let log = std::fs::File::options().create(true).append(true).open(log)?;
        let child = command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(rustix::process::kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// Waits until it has ended by itself.
    pub fn exit_status(&mut self) -> anyhow::Result<ExitStatus> {
        wait_until("the process has ended", || self.0.try_wait().ok().flatten())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
