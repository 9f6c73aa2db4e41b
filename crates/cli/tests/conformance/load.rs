//! Clients whose every operation is recorded, and checked at the end.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hedgerow::Engine;
use hedgerow_bench::{Cluster, RedisClient, wait_until};
use hedgerow_sim::{Action, History, Workload};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// How many bursts each running member must answer between two faults.
const BURSTS_PER_STEP: usize = 40;

/// A client leaves a connection that is silent this long, and its operations stay unknown.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct Load {
    start: Instant,
    record: Mutex<(History, Workload)>,
    connections: AtomicUsize,
    /// For each member, how many bursts succeeded there.
    answered: Vec<AtomicUsize>,
    done: AtomicBool,
}

/// Ends the clients even if the test panics.
pub(crate) struct StopOnDrop<'a>(pub(crate) &'a Load);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.done.store(true, Ordering::SeqCst);
    }
}

impl Load {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            start: Instant::now(),
            record: Mutex::default(),
            connections: AtomicUsize::new(0),
            answered: (0..size).map(|_| AtomicUsize::new(0)).collect(),
            done: AtomicBool::new(false),
        }
    }

    /// Returns how many operations succeeded.
    pub(crate) fn check(&self, cluster: &Cluster) -> usize {
        let running = || (0..cluster.processes.len()).filter(|&it| cluster.processes[it].is_some());
        // A write here comes after every write that its own member still had in hand.
        running().for_each(|member| cluster.client(member).unwrap().set("fence", "").unwrap());
        let (reads, reader) =
            (self.record.lock().unwrap().0.final_reads(), running().next().unwrap());
        self.exchange(&mut cluster.client(reader).unwrap(), usize::MAX, reads).unwrap();
        let history = &self.record.lock().unwrap().0;
        assert_eq!(history.check(), Ok(()));
        history.successes()
    }

    /// A client that takes no error, and runs until `is_wanted` is cleared.
    pub(crate) fn run_strict_client(
        &self,
        member: usize,
        mut client: RedisClient,
        is_wanted: &AtomicBool,
    ) {
        let id = self.connections.fetch_add(1, Ordering::SeqCst);
        let rng = &mut ChaCha8Rng::seed_from_u64(id as u64);
        while is_wanted.load(Ordering::SeqCst) && !self.done.load(Ordering::SeqCst) {
            let burst = self.record.lock().unwrap().1.burst(rng);
            self.exchange(&mut client, id, burst).expect("a member that stays gives no error");
            self.answered[member].fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Sends one burst. It fails unless the connection has had nothing but successes.
    fn exchange(
        &self,
        client: &mut RedisClient,
        id: usize,
        actions: Vec<Action>,
    ) -> anyhow::Result<()> {
        let bytes = self.record.lock().unwrap().0.call(id, actions, self.start.elapsed());
        client.stream.write_all(&bytes)?;
        let mut replies = Vec::new();
        loop {
            let mut buffer = [0; 4096];
            let count = client.stream.read(&mut buffer)?;
            anyhow::ensure!(count > 0, "the connection has closed");
            replies.extend(&buffer[..count]);
            let history = &mut self.record.lock().unwrap().0;
            if history.receive(id, &buffer[..count], self.start.elapsed()) {
                anyhow::ensure!(history.all_succeeded_on(id), "{}", replies.escape_ascii());
                return Ok(());
            }
        }
    }

    pub(crate) fn run_client(&self, member: usize, port: u16, seed: u64) {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let is_done = || self.done.load(Ordering::SeqCst);
        let connect =
            || if is_done() { Some(None) } else { RedisClient::connect(port).ok().map(Some) };
        while let Some(mut client) = wait_until("the member listens", connect).unwrap() {
            client.stream.set_read_timeout(Some(CLIENT_TIMEOUT)).unwrap();
            let id = self.connections.fetch_add(1, Ordering::SeqCst);
            while !is_done() {
                let burst = self.record.lock().unwrap().1.burst(rng);
                if self.exchange(&mut client, id, burst).is_err() {
                    break;
                }
                self.answered[member].fetch_add(1, Ordering::SeqCst);
            }
        }
    }

    pub(crate) fn await_progress(&self, members: impl IntoIterator<Item = usize>) {
        for member in members {
            let answered = || self.answered[member].load(Ordering::SeqCst);
            let target = answered() + BURSTS_PER_STEP;
            wait_until(&format!("member {member} answers"), || {
                (answered() >= target).then_some(())
            })
            .unwrap();
        }
    }
}

pub(crate) fn under_load(engine: Engine, size: usize, faults: impl FnOnce(&mut Cluster, &Load)) {
    let mut cluster = start(engine, size);
    let load = &Load::new(size);
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(load);
        for client in 0..2 * size {
            let (member, port) = (client % size, cluster.redis_ports[client % size]);
            scope.spawn(move || load.run_client(member, port, client as u64));
        }
        load.await_progress(0..size);
        faults(&mut cluster, load);
        load.await_progress(0..size);
    });
    load.check(&cluster);
}

/// `HEDGEROW` may name another, such as a release build.
pub(crate) fn binary() -> PathBuf {
    std::env::var_os("HEDGEROW").unwrap_or(env!("CARGO_BIN_EXE_hedgerow").into()).into()
}

pub(crate) fn start(engine: Engine, size: usize) -> Cluster {
    Cluster::start_with(&binary(), size, None, engine).unwrap()
}
