//! Ports for the members of a local cluster.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;

use socket2::{Domain, Socket, Type};

/// Below the range that systems give to outgoing connections, so that none takes a member's port
/// while the member is down.
const PORTS: std::ops::Range<u16> = 12_000..32_000;

/// Ports on loopback that are free now, and that this process has not handed out before.
pub fn free_ports(count: usize) -> io::Result<Vec<u16>> {
    static TAKEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut taken = TAKEN.lock().expect("no holder of the set panics");
    let candidates = std::iter::repeat_with(|| rand::random_range(PORTS)).take(PORTS.len());
    let free = candidates.filter(|&port| taken.insert(port) && is_port_free(port));
    let ports: Vec<u16> = free.take(count).collect();
    if ports.len() == count { Ok(ports) } else { Err(io::Error::other("no free port on loopback")) }
}

/// Whether a listener could take `port` on loopback.
pub fn is_port_free(port: u16) -> bool {
    probe(port).is_ok()
}

/// Binds without listening. A child that another thread is starting holds a copy of the socket for
/// a moment, and a listening one would keep the port from its owner.
fn probe(port: u16) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
    Ok(socket)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_probe_sees_a_listener_and_keeps_none_out() {
        let port = free_ports(1).unwrap()[0];
        let _lingering = probe(port).unwrap();
        let _owner = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).unwrap();
        assert_eq!(probe(port).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
