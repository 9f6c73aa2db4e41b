//! Timed load on a simulated cluster.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{ConnectionId, World};

const OK: &[u8] = b"+OK\r\n";

/// Keys are eight digits, as in the papers.
const KEYS: u32 = 1000;

/// When each member's client sends.
#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// At random, this many bursts a second.
    Poisson(f64),
    /// Whenever fewer than this many bursts are unanswered.
    Closed(usize),
}

/// One burst of writes.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Whose client sent it.
    pub member: usize,
    /// When.
    pub sent: Duration,
    /// How long all of it took to be acknowledged.
    pub latency: Duration,
}

/// One member's client, and when it sent each unanswered burst.
struct Client {
    member: usize,
    next_arrival: Duration,
    unanswered: VecDeque<Duration>,
    replies: usize,
}

/// A client on each of some members, which pipelines SETs. It panics if one is refused.
pub struct Traffic {
    arrivals: Arrivals,
    burst_writes: usize,
    value: Vec<u8>,
    clients: BTreeMap<ConnectionId, Client>,
    rng: ChaCha8Rng,
}

impl Traffic {
    /// Connects to `members`, which must be up.
    pub fn new(
        world: &mut World,
        members: impl IntoIterator<Item = usize>,
        arrivals: Arrivals,
    ) -> Self {
        let (next_arrival, rng) = (world.now(), ChaCha8Rng::seed_from_u64(world.setup().seed));
        let client = |member| {
            let client = Client { member, next_arrival, unanswered: VecDeque::new(), replies: 0 };
            (world.connect(member).expect("the member is up"), client)
        };
        let clients = members.into_iter().map(client).collect();
        Self { arrivals, burst_writes: 1, value: vec![b'v'; 8], clients, rng }
    }

    /// Makes each burst `writes` commands, each of `command_bytes`: one for the operation, eight for
    /// the key and the rest for the value.
    pub fn with_bursts(self, writes: usize, command_bytes: usize) -> Self {
        Self { burst_writes: writes, value: vec![b'v'; command_bytes - 9], ..self }
    }

    /// Runs the world for `span`, and returns the bursts that were answered meanwhile.
    pub fn run(&mut self, world: &mut World, span: Duration) -> Vec<Sample> {
        let (end, mut samples) = (world.now() + span, Vec::new());
        while world.now() < end {
            self.send_due(world);
            let arrivals = self.clients.values().map(|client| client.next_arrival);
            let Some(connection) = world.run_until(arrivals.fold(end, Duration::min)) else {
                continue;
            };
            let Some(client) = self.clients.get_mut(&connection) else { continue };
            let replies = world.receive(connection);
            assert!(replies.chunks(OK.len()).all(|it| it == OK), "{}", replies.escape_ascii());
            client.replies += replies.len() / OK.len();
            for sent in client.unanswered.drain(..client.replies / self.burst_writes) {
                samples.push(Sample { member: client.member, sent, latency: world.now() - sent });
            }
            client.replies %= self.burst_writes;
        }
        samples
    }

    /// How long the oldest burst that is unanswered has waited.
    pub fn longest_wait(&self, world: &World) -> Duration {
        let oldest = self.clients.values().filter_map(|client| client.unanswered.front()).min();
        oldest.map_or(Duration::ZERO, |&sent| world.now() - sent)
    }

    fn send_due(&mut self, world: &mut World) {
        for (&connection, client) in &mut self.clients {
            let due = match self.arrivals {
                Arrivals::Closed(depth) => {
                    client.next_arrival = Duration::MAX;
                    depth - client.unanswered.len()
                }
                Arrivals::Poisson(_) if client.next_arrival > world.now() => 0,
                Arrivals::Poisson(rate) => {
                    let gap = -(1.0 - self.rng.random::<f64>()).ln() / rate;
                    client.next_arrival = world.now() + Duration::from_secs_f64(gap);
                    1
                }
            };
            for _ in 0..due {
                let mut burst = Vec::new();
                for _ in 0..self.burst_writes {
                    let (key, len) = (self.rng.random_range(0..KEYS), self.value.len());
                    let _ = write!(burst, "*3\r\n$3\r\nSET\r\n$8\r\n{key:08}\r\n${len}\r\n");
                    burst.extend([&self.value[..], b"\r\n"].concat());
                }
                world.send(connection, burst);
                client.unanswered.push_back(world.now());
            }
        }
    }
}
