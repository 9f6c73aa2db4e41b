//! Open and closed loops of requests, with latency counted from when each was due.

pub(crate) mod etcd;
pub(crate) mod kubernetes;
mod redis;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::statistics::millis;

const VALUE: &str = "12345678";

/// A request that takes longer than this has failed.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Where a client connects, on loopback.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Endpoint {
    Redis(u16),
    Etcd(u16),
}

/// When a load sends its operations.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arrivals {
    /// At random, this many operations a second on each connection.
    Poisson(f64),
    /// Whenever fewer than this many of a connection's bursts are unanswered.
    Closed(usize),
}

/// What a load sends, and how fast.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    pub(crate) arrivals: Arrivals,
    /// How many operations are sent together.
    pub(crate) burst: usize,
    pub(crate) keys: u64,
    pub(crate) reads: bool,
}

impl Plan {
    pub(crate) const ONE_AT_A_TIME: Self =
        Self { arrivals: Arrivals::Closed(1), burst: 1, keys: 1000, reads: false };

    /// As many writes are in flight as with `valkey-benchmark -c 50 -P 64`.
    pub(crate) const FLAT_OUT: Self =
        Self { arrivals: Arrivals::Closed(50), burst: 64, keys: 1_000_000, reads: false };

    pub(crate) fn at(self, per_second: f64) -> Self {
        Self { arrivals: Arrivals::Poisson(per_second), ..self }
    }
}

/// One burst.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    /// Its connection's index.
    pub(crate) endpoint: usize,
    pub(crate) due: Instant,
    /// When it was answered, or failed.
    pub(crate) ended: Instant,
    pub(crate) has_succeeded: bool,
}

impl Sample {
    /// Infinite if it failed.
    pub(crate) fn millis(&self) -> f64 {
        if self.has_succeeded { millis(self.ended - self.due) } else { f64::INFINITY }
    }
}

pub(crate) fn successes(samples: &[Sample]) -> usize {
    samples.iter().filter(|sample| sample.has_succeeded).count()
}

/// Reports a burst when it is dropped: as failed, unless told otherwise.
struct Receipt {
    sample: Sample,
    samples: mpsc::Sender<Sample>,
}

impl Receipt {
    fn sign(mut self, has_succeeded: bool) {
        self.sample.has_succeeded = has_succeeded;
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let _ = self.samples.send(Sample { ended: Instant::now(), ..self.sample });
    }
}

/// A load's connection, in either protocol.
trait Connection: Send {
    /// Waits only while the connection is full.
    fn send(&mut self, keys: &[u64], reads: bool, receipt: Receipt) -> io::Result<()>;

    /// Something that closes the connection, from any thread.
    fn closer(&self) -> io::Result<Closer>;
}

type Closer = Box<dyn FnOnce() + Send>;

/// The same keys as `valkey-benchmark` has.
fn push_key(bytes: &mut Vec<u8>, mut number: u64) {
    let mut key = *b"key:000000000000";
    for digit in key[4..].iter_mut().rev() {
        (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
    }
    bytes.extend(key);
}

/// A connection to each of some endpoints, which runs until it is stopped or out of keys.
#[derive(Default)]
pub(crate) struct Load {
    is_stopped: Arc<AtomicBool>,
    closers: Vec<Closer>,
    senders: Vec<JoinHandle<Vec<Sample>>>,
}

impl Load {
    pub(crate) fn start(endpoints: &[Endpoint], plan: Plan) -> anyhow::Result<Self> {
        let mut load = Self::default();
        let keys = move || std::iter::repeat_with(move || rand::random_range(0..plan.keys));
        endpoints.iter().try_for_each(|&endpoint| load.add(endpoint, plan, keys()))?;
        Ok(load)
    }

    pub(crate) fn run(
        endpoints: &[Endpoint],
        plan: Plan,
        span: Duration,
    ) -> anyhow::Result<Vec<Sample>> {
        let load = Self::start(endpoints, plan)?;
        std::thread::sleep(span);
        Ok(load.stop())
    }

    /// Sets each of the first `keys` once.
    pub(crate) fn fill(endpoint: Endpoint, keys: u64) -> anyhow::Result<()> {
        let mut load = Self::default();
        load.add(endpoint, Plan::FLAT_OUT, 0..keys)?;
        let written = successes(&load.finish());
        ensure!(written as u64 == keys.div_ceil(Plan::FLAT_OUT.burst as u64), "a write failed");
        Ok(())
    }

    fn add(
        &mut self,
        endpoint: Endpoint,
        plan: Plan,
        keys: impl Iterator<Item = u64> + Send + 'static,
    ) -> anyhow::Result<()> {
        let connection: Box<dyn Connection> = match endpoint {
            Endpoint::Redis(port) => Box::new(redis::Pipeline::connect(port)?),
            Endpoint::Etcd(port) => Box::new(etcd::Channel::connect(port)?),
        };
        self.closers.push(connection.closer()?);
        let (index, is_stopped) = (self.senders.len(), self.is_stopped.clone());
        let keys = keys.take_while(move |_| !is_stopped.load(Ordering::Relaxed));
        self.senders.push(std::thread::spawn(move || drive(index, connection, plan, keys)));
        Ok(())
    }

    /// Sends no more, not even what is overdue, and waits for the answers.
    pub(crate) fn stop(self) -> Vec<Sample> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.finish()
    }

    /// Hangs up.
    pub(crate) fn abort(mut self) -> Vec<Sample> {
        self.closers.drain(..).for_each(|close| close());
        self.stop()
    }

    fn finish(self) -> Vec<Sample> {
        self.senders.into_iter().flat_map(|it| it.join().expect("no sender panics")).collect()
    }
}

fn drive(
    endpoint: usize,
    mut connection: Box<dyn Connection>,
    plan: Plan,
    mut keys: impl Iterator<Item = u64>,
) -> Vec<Sample> {
    let ((sender, answers), mut samples, mut due) = (mpsc::channel(), Vec::new(), Instant::now());
    for sent in 0.. {
        match plan.arrivals {
            Arrivals::Closed(depth) => {
                samples.extend(answers.iter().take(usize::from(sent >= depth)));
                due = Instant::now();
            }
            Arrivals::Poisson(rate) => {
                let gap = -(1.0 - rand::random::<f64>()).ln() * plan.burst as f64 / rate;
                due += Duration::from_secs_f64(gap);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        }
        let burst = Vec::from_iter(keys.by_ref().take(plan.burst));
        let sample = Sample { endpoint, due, ended: due, has_succeeded: false };
        let receipt = || Receipt { sample, samples: sender.clone() };
        if burst.is_empty() || connection.send(&burst, plan.reads, receipt()).is_err() {
            break;
        }
    }
    drop(sender);
    samples.extend(answers);
    samples
}
