//! Real processes, killed, frozen and replaced under load. What the clients saw must be linearizable.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hedgerow_bench::{Cluster, RedisClient, Turn, wait_until};
use hedgerow_sim::{Action, History, Workload};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;

/// How many bursts each running member must answer between two faults.
const BURSTS_PER_STEP: usize = 40;

/// A client leaves a connection that is silent this long, and its operations stay unknown.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(1500);

struct Load {
    start: Instant,
    record: Mutex<(History, Workload)>,
    connections: AtomicUsize,
    /// For each member, how many bursts succeeded there.
    answered: Vec<AtomicUsize>,
    done: AtomicBool,
}

/// Ends the clients even if the test panics.
struct StopOnDrop<'a>(&'a Load);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.done.store(true, Ordering::SeqCst);
    }
}

impl Load {
    fn new(size: usize) -> Self {
        Self {
            start: Instant::now(),
            record: Mutex::default(),
            connections: AtomicUsize::new(0),
            answered: (0..size).map(|_| AtomicUsize::new(0)).collect(),
            done: AtomicBool::new(false),
        }
    }

    fn check(&self, cluster: &Cluster) {
        let running = || (0..cluster.processes.len()).filter(|&it| cluster.processes[it].is_some());
        // A write here comes after every write that its own member still had in hand.
        running().for_each(|member| cluster.client(member).unwrap().set("fence", "").unwrap());
        let (reads, reader) =
            (self.record.lock().unwrap().0.final_reads(), running().next().unwrap());
        self.exchange(&mut cluster.client(reader).unwrap(), usize::MAX, reads).unwrap();
        assert_eq!(self.record.lock().unwrap().0.check(), Ok(()));
    }

    /// A client that takes no error, and runs until `is_wanted` is cleared.
    fn run_strict_client(&self, member: usize, mut client: RedisClient, is_wanted: &AtomicBool) {
        let id = self.connections.fetch_add(1, Ordering::SeqCst);
        let rng = &mut ChaCha8Rng::seed_from_u64(id as u64);
        while is_wanted.load(Ordering::SeqCst) && !self.done.load(Ordering::SeqCst) {
            let burst = self.record.lock().unwrap().1.burst(rng);
            self.exchange(&mut client, id, burst).expect("a member that stays gives no error");
            self.answered[member].fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Sends one burst, and returns whether the connection has had nothing but successes.
    fn exchange(&self, client: &mut RedisClient, id: usize, actions: Vec<Action>) -> Option<()> {
        let bytes = self.record.lock().unwrap().0.call(id, actions, self.start.elapsed());
        client.stream.write_all(&bytes).ok()?;
        loop {
            let mut buffer = [0; 4096];
            let count = client.stream.read(&mut buffer).ok().filter(|&count| count > 0)?;
            let history = &mut self.record.lock().unwrap().0;
            if history.receive(id, &buffer[..count], self.start.elapsed()) {
                return history.all_succeeded_on(id).then_some(());
            }
        }
    }

    fn run_client(&self, member: usize, port: u16, seed: u64) {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let is_done = || self.done.load(Ordering::SeqCst);
        let connect =
            || if is_done() { Some(None) } else { RedisClient::connect(port).ok().map(Some) };
        while let Some(mut client) = wait_until("the member listens", connect).unwrap() {
            client.stream.set_read_timeout(Some(CLIENT_TIMEOUT)).unwrap();
            let id = self.connections.fetch_add(1, Ordering::SeqCst);
            while !is_done() {
                let burst = self.record.lock().unwrap().1.burst(rng);
                if self.exchange(&mut client, id, burst).is_none() {
                    break;
                }
                self.answered[member].fetch_add(1, Ordering::SeqCst);
            }
        }
    }

    fn await_progress(&self, members: impl IntoIterator<Item = usize>) {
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

fn under_load(size: usize, faults: impl FnOnce(&mut Cluster, &Load)) {
    let mut cluster = Cluster::start(Path::new(env!("CARGO_BIN_EXE_hedgerow")), size).unwrap();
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

fn all_but(size: usize, left_out: &[usize]) -> Vec<usize> {
    (0..size).filter(|member| !left_out.contains(member)).collect()
}

#[test]
fn the_leader_and_then_each_member_is_killed_and_restarted() {
    under_load(3, |cluster, load| {
        for victim in [None, Some(0), Some(1), Some(2), None] {
            let victim = victim.unwrap_or_else(|| cluster.leader(0).unwrap());
            cluster.processes[victim] = None;
            load.await_progress(all_but(3, &[victim]));
            cluster.restart(victim).unwrap();
            load.await_progress([victim]);
        }
    });
}

#[test]
fn each_new_leader_is_frozen_and_thawed() {
    under_load(3, |cluster, load| {
        for _ in 0..4 {
            let leader = cluster.leader(0).unwrap();
            cluster.process(leader).signal(Signal::STOP).unwrap();
            load.await_progress(all_but(3, &[leader]));
            cluster.process(leader).signal(Signal::CONT).unwrap();
            load.await_progress([leader]);
        }
    });
}

#[test]
fn all_members_are_killed_at_once() {
    for size in [1, 3] {
        under_load(size, |cluster, load| {
            for _ in 0..3 {
                (0..size).for_each(|member| cluster.process(member).signal(Signal::KILL).unwrap());
                (0..size).for_each(|member| cluster.restart(member).unwrap());
                load.await_progress(0..size);
            }
        });
    }
}

#[test]
fn five_members_go_on_with_one_dead_and_one_frozen() {
    under_load(5, |cluster, load| {
        let dead = cluster.leader(0).unwrap();
        let frozen = (dead + 1) % 5;
        cluster.process(frozen).signal(Signal::STOP).unwrap();
        cluster.processes[dead] = None;
        load.await_progress(all_but(5, &[dead, frozen]));
        cluster.restart(dead).unwrap();
        cluster.process(frozen).signal(Signal::CONT).unwrap();
    });
}

#[test]
fn a_cluster_grows_shrinks_replaces_and_restarts_every_member_and_no_client_sees_an_error() {
    let mut cluster = Cluster::start(Path::new(env!("CARGO_BIN_EXE_hedgerow")), 1).unwrap();
    let (load, wanted) = (&Load::new(5), &[(); 5].map(|()| AtomicBool::new(false)));
    std::thread::scope(|scope| {
        let (_stop, mut clients) = (StopOnDrop(load), [(); 5].map(|()| None));
        let on_turn = |cluster: &Cluster, turn| {
            match turn {
                Turn::Serves(member) => {
                    let client = cluster.client(member)?;
                    wanted[member].store(true, Ordering::SeqCst);
                    clients[member] =
                        Some(scope.spawn(move || {
                            load.run_strict_client(member, client, &wanted[member])
                        }));
                    load.await_progress([member]);
                }
                Turn::Leaves(member) => {
                    wanted[member].store(false, Ordering::SeqCst);
                    clients[member].take().unwrap().join().unwrap();
                }
            }
            Ok(())
        };
        cluster.tour(on_turn).unwrap();
    });
    load.check(&cluster);
}
