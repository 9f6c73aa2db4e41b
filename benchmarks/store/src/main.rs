//! Hedgerow's store beside LMDB and RocksDB, on the workloads of YCSB.
//!
//! All three return from a write before it is synced, and take one operation per transaction.
//! They take turns at each workload, since a machine's speed drifts.

mod child;
mod hedgerow;
mod lmdb;
mod rocksdb;
mod workload;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use hedgerow_store::Store;
use tempfile::TempDir;

use self::workload::*;

/// Each figure is the median of this many turns.
const TURNS: usize = 3;

#[derive(Parser)]
struct Arguments {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "speed,memory,mixed")]
    parts: Vec<Part>,
    /// How many keys to load
    #[arg(long, default_value_t = 10_000_000)]
    keys: u64,
    /// How long each of a workload's three turns runs
    #[arg(long, default_value_t = 2)]
    seconds: u64,
    /// Leave out LMDB and RocksDB
    #[arg(long)]
    alone: bool,
    /// An empty memory cgroup that may be changed, for the runs with less memory than data
    #[arg(long)]
    cgroup: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<child::Task>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Inserts, A, B and C, and recovery
    Speed,
    /// Inserts on two threads, less memory than data, and the reuse of space
    Memory,
    /// A tenth of the keys, with values from 16 bytes to 4 KiB
    Mixed,
}

trait Subject: Sync + Sized {
    /// `memory_bytes` is all that the process and its page cache may take, if that is limited.
    fn open(directory: &Path, memory_bytes: Option<usize>) -> Self;
    fn put(&self, key: &[u8], value: &[u8]);
    /// The value's last byte, so that every subject reaches its end.
    fn get(&self, key: &[u8]) -> Option<u8>;
    /// Finishes the work that was put off, and syncs.
    fn settle(&self);
}

#[derive(Clone, Copy, Debug, ValueEnum)]
#[value(rename_all = "verbatim")]
enum Name {
    Hedgerow,
    Lmdb,
    RocksDb,
}

enum Any {
    Hedgerow(Store),
    Lmdb(lmdb::Lmdb),
    RocksDb(rocksdb::RocksDb),
}

/// Evaluates `$body` with `$subject` as whichever store `$any` is.
macro_rules! with {
    ($any:expr, |$subject:ident| $body:expr) => {
        match $any {
            Any::Hedgerow($subject) => $body,
            Any::Lmdb($subject) => $body,
            Any::RocksDb($subject) => $body,
        }
    };
}
use with;

impl Name {
    fn open(self, directory: &Path, memory_bytes: Option<usize>) -> Any {
        match self {
            Self::Hedgerow => Any::Hedgerow(Subject::open(directory, memory_bytes)),
            Self::Lmdb => Any::Lmdb(Subject::open(directory, memory_bytes)),
            Self::RocksDb => Any::RocksDb(Subject::open(directory, memory_bytes)),
        }
    }
}

struct Contender {
    name: Name,
    store: Option<Any>,
    directory: TempDir,
}

impl Contender {
    fn new(name: Name) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { name, store: Some(name.open(directory.path(), None)), directory }
    }

    fn store(&self) -> &Any {
        self.store.as_ref().unwrap()
    }

    fn disk_mib(&self) -> f64 {
        let files = std::fs::read_dir(&self.directory).unwrap().flatten();
        let bytes: u64 = files.flat_map(|file| file.metadata()).map(|it| it.blocks() * 512).sum();
        bytes as f64 / f64::from(1 << 20)
    }
}

fn print_row(name: &str, figures: &[f64]) {
    let cells: String = figures.iter().map(|figure| format!(" {figure:.0} |")).collect();
    let ratios: String =
        figures[1..].iter().map(|it| format!(" {:.2} |", figures[0] / it)).collect();
    println!("| {name} |{cells}{ratios}");
}

fn row(name: &str, all: &[Contender], turns: usize, figure: impl Fn(&Contender) -> f64) {
    let turns: Vec<Vec<f64>> = (0..turns).map(|_| all.iter().map(&figure).collect()).collect();
    let median = |at: usize| {
        let mut figures = Vec::from_iter(turns.iter().map(|turn| turn[at]));
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    print_row(name, &Vec::from_iter((0..all.len()).map(median)));
}

fn load(names: &[Name], data: Data, threads: u64, label: &str) -> Vec<Contender> {
    let all = Vec::from_iter(names.iter().copied().map(Contender::new));
    row(label, &all, 1, |it| with!(it.store(), |store| data.write_all(store, threads)));
    all
}

/// A turn that writes also waits until that work is done, or it would slow the next store's.
fn run(it: &Contender, data: Data, mix: Mix, threads: u64, span: Duration) -> f64 {
    let rate = with!(it.store(), |store| data.run(store, mix, threads, span));
    child::wait_until_quiet();
    rate
}

fn main() {
    let Arguments { parts, keys, seconds, alone, cgroup, child } = Arguments::parse();
    let (data, span) = (Data { keys, is_mixed: false }, Duration::from_secs(seconds));
    if let Some(task) = child {
        return task.carry_out(data, span);
    }
    let names = if alone { &[Name::Hedgerow] } else { Name::value_variants() };
    println!(
        "| Thousands of operations a second | Hedgerow | LMDB | RocksDB | To LMDB | To RocksDB |"
    );
    println!("|---|---|---|---|---|---|");
    for part in parts {
        match part {
            Part::Speed => speed(names, data, span),
            Part::Memory => memory(names, data, span, cgroup.as_deref()),
            Part::Mixed => mixed(names, Data { keys: keys / 10, is_mixed: true }, span),
        }
    }
}

fn speed(names: &[Name], data: Data, span: Duration) {
    let mut all = load(names, data, 1, "Inserts, 1 thread");
    row("MiB on disk after loading", &all, 1, Contender::disk_mib);
    all.iter().for_each(|to_warm| _ = run(to_warm, data, C_UNIFORM, 2, 5 * span));
    for mix in [C_UNIFORM, C_ZIPFIAN, B_UNIFORM, B_ZIPFIAN, A_UNIFORM, A_ZIPFIAN] {
        for (threads, label) in [(1, "1 thread"), (2, "2 threads")] {
            row(&format!("{}, {label}", mix.name), &all, TURNS, |it| {
                run(it, data, mix, threads, span)
            });
        }
    }
    all.iter_mut().for_each(|it| it.store = None);
    row("Milliseconds to open and read after kill -9", &all, TURNS, |it| {
        child::write_and_die(it.name, it.directory.path(), data.keys, span.as_secs());
        let start = Instant::now();
        let store = it.name.open(it.directory.path(), None);
        assert!(with!(&store, |store| store.get(&key(0)).is_some()));
        start.elapsed().as_secs_f64() * 1e3
    });
}

fn memory(names: &[Name], data: Data, span: Duration, cgroup: Option<&Path>) {
    let (Data { keys, .. }, seconds) = (data, span.as_secs());
    let mut all = load(names, data, 2, "Inserts, 2 threads");
    let loaded_mib = all[0].disk_mib();
    all.iter_mut().for_each(|it| it.store = None);
    for (cgroup, factor) in cgroup.iter().flat_map(|cgroup| [(cgroup, 1.25), (cgroup, 4.0)]) {
        let bytes = (keys as f64 * (KEY_BYTES + VALUE_BYTES) as f64 / factor) as usize;
        let measure = |it: &Contender| {
            child::run_cramped(it.name, it.directory.path(), (keys, seconds), cgroup, bytes)
        };
        let figures = Vec::from_iter(all.iter().map(measure));
        for (at, mix) in child::CRAMPED_MIXES.iter().enumerate() {
            let name = format!("{}, data {factor} times the memory", mix.name);
            print_row(&name, &Vec::from_iter(figures.iter().map(|of_one| of_one[at])));
        }
    }
    all.truncate(1);
    let store = Name::Hedgerow.open(all[0].directory.path(), None);
    (0..10).for_each(|_| _ = with!(&store, |store| data.write_all(store, 1)));
    print_row("MiB on disk before overwriting every key ten times", &[loaded_mib]);
    print_row("MiB on disk after that", &[all[0].disk_mib()]);
}

fn mixed(names: &[Name], mixed: Data, span: Duration) {
    let all = load(names, mixed, 1, "Mixed sizes: inserts");
    for mix in [C_ZIPFIAN, A_ZIPFIAN] {
        row(&format!("Mixed sizes: {}", mix.name), &all, TURNS, |it| run(it, mixed, mix, 1, span));
    }
    row("Mixed sizes: MiB on disk after that", &all, 1, Contender::disk_mib);
}
