//! A link emulator in user space: a relay in front of each member's peer port.
//!
//! It relays TCP streams, so it loses nothing. A cut holds bytes back until it is mended, as
//! retransmission would.

mod caller;

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::free_ports;

/// Small, so that a slow link holds back its sender as a real one does.
const READ_BYTES: usize = 32 << 10;

/// The most that one connection has in flight.
const IN_FLIGHT_BYTES_MAX: usize = 32 << 20;

/// One direction between two members. The default passes everything at once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    /// Added to every byte's time. A change applies to those under way too.
    pub delay: Duration,
    /// Up to this much more is added at random.
    pub jitter: Duration,
    /// The bandwidth, if it is limited.
    pub bytes_per_second: Option<u64>,
    /// Whether nothing passes.
    pub is_cut: bool,
}

impl Shape {
    /// A link that only delays.
    pub fn delayed(delay: Duration) -> Self {
        Self { delay, ..Self::default() }
    }
}

/// One direction of the link between two members.
struct Direction {
    shape: watch::Sender<Shape>,
    /// All its connections share its bandwidth.
    free_at: Mutex<Instant>,
}

/// What all the relays of a network share.
struct Shared {
    /// By sender, and then by receiver.
    directions: Vec<Vec<Direction>>,
    processes: Mutex<Vec<u32>>,
    admits_strangers: AtomicBool,
}

/// The links between some members. It stops when it is dropped.
pub struct Network {
    /// Where each member is dialled.
    pub(crate) dialled_ports: Vec<u16>,
    /// Where each member must listen.
    pub(crate) listening_ports: Vec<u16>,
    shared: Arc<Shared>,
    _runtime: Runtime,
}

impl Network {
    /// Starts the relays for `size` members.
    pub fn start(size: usize) -> io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let direction =
            |_| Direction { shape: watch::Sender::default(), free_at: Instant::now().into() };
        let directions = (0..size).map(|_| (0..size).map(direction).collect()).collect();
        let shared = Arc::new(Shared {
            directions,
            processes: vec![0; size].into(),
            admits_strangers: false.into(),
        });
        let (dialled_ports, listening_ports) = (free_ports(size)?, free_ports(size)?);
        for (member, (&dialled, &port)) in dialled_ports.iter().zip(&listening_ports).enumerate() {
            let _within = runtime.enter();
            runtime.spawn(accept(listen(dialled)?, member, port, shared.clone()));
        }
        Ok(Self { dialled_ports, listening_ports, shared, _runtime: runtime })
    }

    /// Says which process a member is. Connections from any other are closed.
    pub fn register(&self, member: usize, process: u32) {
        self.shared.processes.lock().expect("no relay panics")[member] = process;
    }

    /// From now on, those connections count as the member's own. An administrator needs that.
    pub fn admit_strangers(&self) {
        self.shared.admits_strangers.store(true, Ordering::Relaxed);
    }

    /// Gives each direction, by sender and receiver, its shape.
    pub fn shape(&self, shape_of: impl Fn(usize, usize) -> Shape) {
        for (from, directions) in self.shared.directions.iter().enumerate() {
            for (to, direction) in directions.iter().enumerate() {
                direction.shape.send_replace(shape_of(from, to));
            }
        }
    }
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // A port counts as free while the closed connections of its last owner linger.
    socket.set_reuseaddr(true)?;
    socket.set_recv_buffer_size(2 * READ_BYTES as u32)?;
    socket.bind(loopback(port))?;
    socket.listen(128)
}

async fn accept(listener: TcpListener, to: usize, port: u16, shared: Arc<Shared>) {
    while let Ok((near, _)) = listener.accept().await {
        tokio::spawn(join(near, to, port, shared.clone()));
    }
}

async fn join(near: TcpStream, to: usize, port: u16, shared: Arc<Shared>) -> io::Result<()> {
    let processes = shared.processes.lock().expect("no relay panics").clone();
    let ports = (near.peer_addr()?.port(), near.local_addr()?.port());
    let from = tokio::task::spawn_blocking(move || caller::caller(ports.0, ports.1, &processes));
    let from = from.await?.or(shared.admits_strangers.load(Ordering::Relaxed).then_some(to));
    let from = from.ok_or(io::ErrorKind::NotFound)?;
    let far = TcpStream::connect(loopback(port)).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let ((near_reader, near_writer), (far_reader, far_writer)) =
        (near.into_split(), far.into_split());
    let there = relay(near_reader, far_writer, &shared.directions[from][to]);
    let back = relay(far_reader, near_writer, &shared.directions[to][from]);
    tokio::try_join!(there, back).map(drop)
}

async fn relay(
    mut reader: OwnedReadHalf,
    mut writer: OwnedWriteHalf,
    direction: &Direction,
) -> io::Result<()> {
    // Each piece with the time that it left, jitter included. An empty one is the end.
    let (mut in_flight, mut in_flight_bytes) = (VecDeque::<(Instant, Bytes)>::new(), 0);
    let (mut changes, mut buffer) = (direction.shape.subscribe(), BytesMut::new());
    let (mut read_at, mut is_open) = (Instant::now(), true);
    loop {
        let (shape, now) = (*changes.borrow_and_update(), Instant::now());
        let due = in_flight.front().filter(|_| !shape.is_cut).map(|(left, _)| *left + shape.delay);
        if let Some((_, piece)) = in_flight.pop_front_if(|_| due.is_some_and(|due| due <= now)) {
            if piece.is_empty() {
                return writer.shutdown().await;
            }
            writer.write_all(&piece).await?;
            in_flight_bytes -= piece.len();
            continue;
        }
        buffer.reserve(READ_BYTES);
        let wake_at = due.into_iter().chain((read_at > now).then_some(read_at)).min();
        let reads = is_open && read_at <= now && in_flight_bytes < IN_FLIGHT_BYTES_MAX;
        let mut limited = (&mut reader).take(READ_BYTES as u64);
        tokio::select! {
            count = limited.read_buf(&mut buffer), if reads => {
                let count = count.unwrap_or(0);
                read_at = direction.transmit(count, shape);
                let left = read_at + shape.jitter.mul_f64(rand::random());
                in_flight.push_back((left, buffer.split().freeze()));
                (in_flight_bytes, is_open) = (in_flight_bytes + count, count > 0);
            }
            () = sleep_until(wake_at.unwrap_or(now)), if wake_at.is_some() => {}
            _ = changes.changed() => {}
        }
    }
}

impl Direction {
    /// When the last of `bytes` has left.
    fn transmit(&self, bytes: usize, shape: Shape) -> Instant {
        let Some(rate) = shape.bytes_per_second else { return Instant::now() };
        let mut free_at = self.free_at.lock().expect("no relay panics");
        // Timers ring up to a millisecond late, which must not count as idle time.
        let start = (*free_at).max(Instant::now() - Duration::from_millis(2));
        *free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        *free_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_relay_takes_a_port_whose_last_owner_closed_a_connection() {
        let port = free_ports(1).unwrap()[0];
        let owner = TcpListener::bind(loopback(port)).await.unwrap();
        let _client = TcpStream::connect(loopback(port)).await.unwrap();
        drop(owner.accept().await.unwrap());
        drop(owner);
        listen(port).unwrap();
    }
}
