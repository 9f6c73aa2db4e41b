//! From a member's address to a socket, on hosts where a name has several addresses, changes them,
//! or means something else to the host itself.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

use crate::lookup;

/// TCP backs off for up to a minute, so fresh attempts notice sooner that a link is back.
const ATTEMPT_INTERVAL: Duration = Duration::from_secs(2);

/// The earlier ones go on meanwhile, since the link may only be slow.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

const BACKLOG: u32 = 1024;

/// Connects to whichever of the name's addresses answers first.
pub(crate) async fn connect(address: &str) -> io::Result<TcpStream> {
    let (mut attempts, mut ticks) = (JoinSet::new(), interval(ATTEMPT_INTERVAL));
    let first_outcome = async {
        loop {
            tokio::select! {
                _ = ticks.tick() => drop(attempts.spawn(connect_to_any(address.to_owned()))),
                Some(attempt) = attempts.join_next() => return attempt?,
            }
        }
    };
    timeout(CONNECT_TIMEOUT, first_outcome).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()))
}

async fn connect_to_any(address: String) -> io::Result<TcpStream> {
    let mut attempts =
        JoinSet::from_iter(lookup::resolve(address).await?.into_iter().map(TcpStream::connect));
    let mut failure = io::Error::other("its name has no address");
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Listens where peers that dial `address` will arrive. Debian and others map a machine's own name
/// to a loopback address, which no other machine can reach, so such a name stands for all addresses.
pub async fn listen_as(address: &str) -> io::Result<TcpListener> {
    let resolved = Vec::from_iter(lookup_host(address).await?);
    let Some(loopback) =
        resolved.iter().find(|it| it.ip().is_loopback() && names_a_machine(address))
    else {
        return TcpListener::bind(&resolved[..]).await;
    };
    tracing::info!(
        address,
        %loopback,
        "this machine maps the member's own name to loopback, so it listens for peers on every \
         address; --peer-listen chooses one"
    );
    match listen_on_both_families(loopback.port()) {
        Ok(listener) => Ok(listener),
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, loopback.port())).await,
    }
}

/// Whether the host of `HOST:PORT` is a name, and not one that asks for loopback.
fn names_a_machine(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).to_ascii_lowercase();
    let is_number = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    !is_number && !host.split(['.', '-']).any(|label| label == "localhost")
}

fn listen_on_both_families(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v6()?;
    SockRef::from(&socket).set_only_v6(false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(BACKLOG)
}

/// Has small messages leave at once, and keeps bulk data from queueing ahead of them in the kernel.
pub(crate) fn tune(socket: &TcpStream) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_notsent_lowat(crate::queue::BULK_STEP_BYTES as u32)?;
    socket.set_nodelay(true)
}

/// Fails the connection once data has gone unacknowledged for `patience`. After a partition TCP may
/// have backed off for minutes, and a new connection is quicker.
pub(crate) fn give_up_after(socket: &TcpStream, patience: Duration) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_user_timeout(Some(patience))?;
    #[cfg(not(target_os = "linux"))]
    let _ = (socket, patience);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machines_name_may_stand_for_every_address() {
        assert!(["db-a:1", "ip-10-0-0-1.ec2.internal:1"].into_iter().all(names_a_machine));
        let loopback =
            ["127.0.1.1:1", "[::1]:1", "LocalHost:1", "a.localhost:1", "ip6-localhost:1"];
        assert!(!loopback.into_iter().any(names_a_machine));
    }

    /// The resolver takes `127.1` for loopback too, so it stands in for a line in the hosts file.
    #[tokio::test]
    async fn a_name_that_its_own_machine_maps_to_loopback_can_be_reached_at_other_addresses() {
        let listener = listen_as("127.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        assert!(connect(&format!("127.0.0.2:{port}")).await.is_ok());
        assert!(listen_as("localhost:0").await.unwrap().local_addr().unwrap().ip().is_loopback());
    }
}
