//! Laps of every kind of fault, under both kinds of client. It is one lap unless
//! `HEDGEROW_SOAK_MINUTES` asks for more.

use std::path::Path;
use std::time::{Duration, Instant};

use hedgerow::Engine;
use hedgerow_bench::{Cluster, Network, RedisClient, Shape};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;

use crate::conformance::etcd_load::EtcdLoad;
use crate::conformance::load::{Load, StopOnDrop, binary};

const SIZE: usize = 3;

/// It is never restarted, so that a leak has time to show.
const ELDER: usize = 0;

/// Each lap rewrites these keys of another database, so that checkpoints and copies have work.
const BALLAST_KEYS: usize = 2000;
const BALLAST_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Freeze,
    Partition,
    OneWayPartition,
    Replace,
    Backup,
}

impl Fault {
    fn strike(self, cluster: &mut Cluster, network: &Network, load: &Load, rng: &mut ChaCha8Rng) {
        let may_be_elder = !matches!(self, Self::Kill | Self::Replace);
        let victim = rng.random_range(usize::from(!may_be_elder)..SIZE);
        let others_go_on = || load.await_progress((0..SIZE).filter(|&member| member != victim));
        let cut = |is_cut: &dyn Fn(usize, usize) -> bool| {
            network.shape(|from, to| Shape { is_cut: is_cut(from, to), ..Shape::default() });
            others_go_on();
            network.shape(|_, _| Shape::default());
        };
        match self {
            Self::Kill => {
                cluster.processes[victim] = None;
                others_go_on();
                cluster.restart(victim).unwrap();
            }
            Self::Freeze => {
                cluster.process(victim).signal(Signal::STOP).unwrap();
                others_go_on();
                cluster.process(victim).signal(Signal::CONT).unwrap();
            }
            Self::Partition => cut(&|from, to| from == victim || to == victim),
            Self::OneWayPartition => cut(&|from, _| from == victim),
            Self::Replace => {
                cluster.administer(&["member", "replace"], &[&format!("m{victim}")]).unwrap();
                cluster.restart(victim).unwrap();
            }
            Self::Backup => {
                let file = cluster.directory().with_file_name("backup");
                cluster.administer(&["backup"], &[file.to_str().unwrap()]).unwrap();
            }
        }
        network.register(victim, cluster.process(victim).id());
        cluster.wait_until_ready(victim).unwrap();
        load.await_progress(0..SIZE);
    }
}

fn rewrite_ballast(mut client: RedisClient, lap: usize) {
    client.call(&["SELECT", "1"]).unwrap();
    for first in (0..BALLAST_KEYS).step_by(100) {
        let pairs = (first..first + 100)
            .map(|key| [key.to_string().into(), vec![lap as u8; BALLAST_BYTES]]);
        client
            .call(&Vec::from_iter([b"MSET".to_vec()].into_iter().chain(pairs.flatten())))
            .unwrap();
    }
}

fn run_lap(cluster: &mut Cluster, network: &Network, lap: usize) {
    use Fault::*;
    let rng = &mut ChaCha8Rng::seed_from_u64(lap as u64);
    let mut faults = [Kill, Freeze, Partition, OneWayPartition, Replace, Backup];
    faults.shuffle(rng);
    rewrite_ballast(cluster.client(ELDER).unwrap(), lap);
    let (load, etcd_load) = (&Load::new(SIZE), EtcdLoad::start(&cluster.etcd_ports));
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(load);
        for (member, &port) in cluster.redis_ports.iter().enumerate() {
            scope.spawn(move || load.run_client(member, port, (lap * SIZE + member) as u64));
        }
        faults.into_iter().for_each(|fault| fault.strike(cluster, network, load, rng));
    });
    let counts = (load.check(cluster), etcd_load.check());
    cluster.client(ELDER).unwrap().call(&["FLUSHDB"]).unwrap();
    println!("lap {lap}: {} Redis and {} etcd operations, {faults:?}", counts.0, counts.1);
}

/// The elder's MiB of memory and of disk, and its descriptors.
fn usage(cluster: &Cluster) -> [u64; 3] {
    let process = Path::new("/proc").join(cluster.process(ELDER).id().to_string());
    let files = std::fs::read_dir(cluster.home(ELDER).join("data")).unwrap().flatten();
    let disk: u64 = files.flat_map(|file| file.metadata()).map(|it| it.len()).sum();
    let descriptors = std::fs::read_dir(process.join("fd")).unwrap().count();
    [crate::common::heap_kib(cluster, ELDER) >> 10, disk >> 20, descriptors as u64]
}

fn start() -> (Network, Cluster) {
    let network = Network::start(SIZE).unwrap();
    let cluster = Cluster::start_with(&binary(), SIZE, Some(&network), Engine::default()).unwrap();
    network.admit_strangers();
    (network, cluster)
}

/// Whether the last third of three or more samples peaks over a quarter higher than the second. The first
/// fills the log and the store.
fn grows(samples: &[u64]) -> bool {
    let mut peaks =
        samples.rchunks_exact(samples.len() / 3).map(|third| *third.iter().max().unwrap());
    let (last, before) = (peaks.next().unwrap(), peaks.next().unwrap());
    4 * last > 5 * before
}

#[test]
fn nothing_is_lost() {
    let (network, mut cluster) = start();
    run_lap(&mut cluster, &network, 0);
}

#[test]
#[ignore = "it takes three laps, or HEDGEROW_SOAK_MINUTES if that is longer"]
fn nothing_leaks() {
    let minutes = std::env::var("HEDGEROW_SOAK_MINUTES").map_or(0, |it| it.parse().unwrap());
    let end = Instant::now() + Duration::from_mins(minutes);
    let (network, mut cluster) = start();
    let mut usages = Vec::new();
    while usages.len() < 3 || Instant::now() < end {
        run_lap(&mut cluster, &network, usages.len());
        usages.push(usage(&cluster));
    }
    for (at, what) in ["MiB of memory", "MiB of disk", "descriptors"].into_iter().enumerate() {
        let samples = Vec::from_iter(usages.iter().map(|usage| usage[at]));
        println!("{what}, after each lap: {samples:?}");
        assert!(!grows(&samples), "{what} grow");
    }
}

#[test]
fn a_steady_leak_would_be_found_and_a_store_that_fills_at_first_would_not() {
    assert!(grows(&[10, 20, 30]) && grows(&[10, 20, 30, 40, 50, 60, 70]));
    assert!(!grows(&[10, 30, 31]) && !grows(&[10, 20, 30, 40, 30, 41, 30]));
}
