//! Hedgerow's store beside LMDB and RocksDB, on the workloads of YCSB.
//!
//! All three return from a write before it is synced, and take one operation per transaction.

mod hedgerow;
mod lmdb;
mod rocksdb;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use rand_distr::Zipf;

const VALUE_BYTES: usize = 128;
const ZIPF_EXPONENT: f64 = 0.99;

/// A name, the share of updates, and whether the keys are Zipfian.
const WORKLOADS: [(&str, f64, bool); 6] = [
    ("C, uniform", 0.0, false),
    ("C, Zipfian", 0.0, true),
    ("B, uniform", 0.05, false),
    ("B, Zipfian", 0.05, true),
    ("A, uniform", 0.5, false),
    ("A, Zipfian", 0.5, true),
];

#[derive(Parser)]
struct Arguments {
    /// How many keys to load
    #[arg(long, default_value_t = 10_000_000)]
    keys: u64,
    /// How long each workload runs
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Leave out LMDB and RocksDB
    #[arg(long)]
    alone: bool,
}

trait Subject: Sync + Sized {
    fn open(directory: &Path) -> Self;
    fn put(&self, key: &[u8], value: &[u8]);
    /// The value's last byte, so that every subject reaches its end.
    fn get(&self, key: &[u8]) -> Option<u8>;
    /// Finishes the work that was put off, and syncs.
    fn settle(&self);
}

/// 23 bytes, scattered as YCSB scatters them.
fn key(number: u64) -> [u8; 23] {
    let (mut key, mut rest) =
        (*b"user0000000000000000000", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for digit in key[4..].iter_mut().rev() {
        (*digit, rest) = (b'0' + (rest % 10) as u8, rest / 10);
    }
    key
}

fn put(subject: &impl Subject, number: u64, rng: &mut SmallRng) {
    let mut value = [0; VALUE_BYTES];
    rng.fill_bytes(&mut value);
    subject.put(&key(number), &value);
}

/// Thousands of operations a second.
fn run(
    subject: &impl Subject,
    keys: u64,
    workload: (f64, bool),
    threads: u64,
    span: Duration,
) -> f64 {
    let ((updates, is_zipfian), zipf) = (workload, Zipf::new(keys as f64, ZIPF_EXPONENT).unwrap());
    let (start, operations) = (Instant::now(), AtomicU64::new(0));
    let work = || {
        let rng = &mut SmallRng::from_rng(&mut rand::rng());
        while start.elapsed() < span {
            for _ in 0..100 {
                let number = if is_zipfian {
                    rng.sample(zipf) as u64 - 1
                } else {
                    rng.random_range(0..keys)
                };
                if rng.random_bool(updates) {
                    put(subject, number, rng);
                } else {
                    assert!(subject.get(&key(number)).is_some(), "a key is missing");
                }
            }
            operations.fetch_add(100, Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    operations.into_inner() as f64 / start.elapsed().as_secs_f64() / 1e3
}

fn disk_mib(directory: &Path) -> f64 {
    let files = std::fs::read_dir(directory).unwrap().flatten().flat_map(|file| file.metadata());
    files.map(|file| file.blocks() * 512).sum::<u64>() as f64 / f64::from(1 << 20)
}

fn measure<S: Subject>(&Arguments { keys, seconds, .. }: &Arguments) -> Vec<(String, f64)> {
    let (directory, span) = (tempfile::tempdir().unwrap(), Duration::from_secs(seconds));
    let mut rows = Vec::new();
    let mut report = |name: String, figure: f64| {
        eprintln!("{}: {name}: {figure:.0}", std::any::type_name::<S>());
        rows.push((name, figure));
    };
    let (subject, rng) = (S::open(directory.path()), &mut SmallRng::seed_from_u64(0));
    let start = Instant::now();
    (0..keys).for_each(|number| put(&subject, number, rng));
    subject.settle();
    report("Inserts, 1 thread".into(), keys as f64 / start.elapsed().as_secs_f64() / 1e3);
    report("MiB on disk after loading".into(), disk_mib(directory.path()));

    run(&subject, keys, (0.0, false), 2, span);
    for (name, updates, is_zipfian) in WORKLOADS {
        for (threads, label) in [(1, "1 thread"), (2, "2 threads")] {
            report(
                format!("{name}, {label}"),
                run(&subject, keys, (updates, is_zipfian), threads, span),
            );
        }
    }
    drop(subject);
    report("MiB on disk at the end".into(), disk_mib(directory.path()));
    let start = Instant::now();
    let subject = S::open(directory.path());
    assert!(subject.get(&key(0)).is_some());
    report("Milliseconds to reopen and read".into(), start.elapsed().as_secs_f64() * 1e3);
    rows
}

fn main() {
    let arguments = Arguments::parse();
    let ours = measure::<hedgerow_store::Store>(&arguments);
    if arguments.alone {
        return;
    }
    let (lmdb, rocksdb) =
        (measure::<lmdb::Lmdb>(&arguments), measure::<rocksdb::RocksDb>(&arguments));
    println!(
        "| Thousands of operations a second | Hedgerow | LMDB | RocksDB | To LMDB | To RocksDB |"
    );
    println!("|---|---|---|---|---|---|");
    for (((name, ours), (_, lmdb)), (_, rocksdb)) in ours.iter().zip(lmdb).zip(rocksdb) {
        let (to_lmdb, to_rocksdb) = (ours / lmdb, ours / rocksdb);
        println!(
            "| {name} | {ours:.0} | {lmdb:.0} | {rocksdb:.0} | {to_lmdb:.2} | {to_rocksdb:.2} |"
        );
    }
}
