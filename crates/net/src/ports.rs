//! Ports for the members of a local cluster.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpListener;
use std::sync::Mutex;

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
