use std::process::Command;

use anyhow::{Context, bail, ensure};

use super::Lab;
use super::figures::{Comparison, Counted, Figures, Pair};
use crate::Outcome;
use crate::report::Table;
use crate::statistics::medians;
use crate::targets::{Deployment, ValkeyTrio};

/// What `valkey-benchmark` sends.
#[derive(Clone, Copy)]
pub(super) enum Commands {
    /// One of its own tests.
    Test(&'static str),
    Words(&'static [&'static str]),
}

/// One run of `valkey-benchmark`.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) name: &'static str,
    pub(super) commands: Commands,
    pub(super) clients: u32,
    pub(super) depth: u32,
    pub(super) requests: u32,
    pub(super) value_bytes: u32,
    pub(super) keys: u32,
    /// Whether it takes the keys in turn, instead of at random.
    pub(super) is_sequential: bool,
}

pub(super) const PIPELINED_SET: Run = Run {
    name: "SET, -P 64",
    commands: Commands::Test("set"),
    clients: 50,
    depth: 64,
    requests: 4_000_000,
    value_bytes: 8,
    keys: 1_000_000,
    is_sequential: false,
};

/// The first fills the keys.
const LOADS: [Run; 4] = [
    PIPELINED_SET,
    Run {
        name: "SET",
        commands: Commands::Test("set"),
        depth: 1,
        requests: 200_000,
        ..PIPELINED_SET
    },
    Run { name: "GET, -P 64", commands: Commands::Test("get"), ..PIPELINED_SET },
    Run { name: "SET of 1 KiB, -P 64", requests: 500_000, value_bytes: 1024, ..PIPELINED_SET },
];

/// The benchmark's default tests that write, in its order, so that the pops have their elements.
const WRITES: [Run; 13] = [
    write("SET"),
    write("INCR"),
    write("LPUSH"),
    write("RPUSH"),
    write("LPOP"),
    write("RPOP"),
    write("SADD"),
    write("HSET"),
    write("SPOP"),
    write("ZADD"),
    write("ZPOPMIN"),
    Run { requests: 200_000, ..write("MSET") },
    write("XADD"),
];

const fn write(test: &'static str) -> Run {
    Run { name: test, commands: Commands::Test(test), requests: 1_000_000, ..PIPELINED_SET }
}

/// `valkey-benchmark` with 50 clients, 1M keys and 8-byte values, on Hedgerow and on Valkey.
/// Each round starts each anew, and only one runs at a time.
pub fn throughput(lab: &Lab) -> anyhow::Result<Outcome> {
    compare(lab, "Throughput", &LOADS)
}

/// As [`throughput`], for the writes of every type, with pipelines of 64.
pub fn writes(lab: &Lab) -> anyhow::Result<Outcome> {
    compare(lab, "Pipelined writes", &WRITES)
}

/// Pipelined SETs and GETs of random keys, once there are 1M and once there are 10M.
pub fn growth(lab: &Lab) -> anyhow::Result<Outcome> {
    let figures: [f64; 6] = medians(lab.rounds, || {
        let sizes = [1_000_000, 10_000_000].into_iter().map(|keys| {
            let set = Run { keys, ..PIPELINED_SET };
            let runs = [
                Run { requests: keys, is_sequential: true, ..set },
                Run { commands: Commands::Test("get"), ..set },
                set,
            ];
            let cluster = lab.start(3)?;
            runs.iter().map(|run| run.rate(cluster.redis_ports[0])).collect()
        });
        Ok(sizes.collect::<anyhow::Result<Vec<Vec<_>>>>()?.concat()[..].try_into()?)
    })?;
    let mut table = Table::new(["Operations a second", "10M keys", "1M keys", "Ratio"]);
    for (at, name) in ["Filling", "GET, -P 64", "SET, -P 64"].into_iter().enumerate() {
        let (large, small) = (figures[3 + at], figures[at]);
        let thousands = |rate: f64| format!("{:.0}k", rate / 1000.0);
        let ratio = format!("{:.2}", large / small);
        table.push([name.into(), thousands(large), thousands(small), ratio]);
    }
    Ok(Outcome::real("More keys", table))
}

fn compare(lab: &Lab, title: &'static str, runs: &[Run]) -> anyhow::Result<Outcome> {
    let measure = |target: &dyn Deployment, port| -> anyhow::Result<Vec<Figures>> {
        runs.iter().map(|run| Figures::of(target, || run.on(port))).collect()
    };
    let mut rows = vec![Vec::new(); runs.len()];
    for _ in 0..lab.rounds {
        let ours = lab.start(3).and_then(|cluster| measure(&cluster, cluster.redis_ports[0]))?;
        let theirs = ValkeyTrio::start().and_then(|trio| measure(&trio, trio.port))?;
        for (row, (ours, theirs)) in rows.iter_mut().zip(ours.into_iter().zip(theirs)) {
            row.push(Pair { ours, theirs });
        }
    }
    let mut table = Comparison::new("Valkey trio");
    runs.iter().zip(rows).for_each(|(run, rounds)| table.push(run.name, &rounds));
    Ok(Outcome::real(title, table.0))
}

impl Run {
    pub(super) fn shortened(self, factor: u32) -> Self {
        Self { requests: self.requests / factor, ..self }
    }

    pub(super) fn rate(&self, port: u16) -> anyhow::Result<f64> {
        Ok(self.on(port)?.figures.per_second)
    }

    pub(super) fn on(&self, port: u16) -> anyhow::Result<Counted> {
        let Self { clients, depth, requests, value_bytes, keys, .. } = self;
        let options = format!(
            "-p {port} -c {clients} -P {depth} -n {requests} -d {value_bytes} -r {keys} --csv"
        );
        let mut benchmark = Command::new("valkey-benchmark");
        benchmark.args(options.split(' ')).args(self.is_sequential.then_some("--sequential"));
        match self.commands {
            Commands::Test(test) => benchmark.args(["-t", test]),
            Commands::Words(words) => benchmark.arg("--").args(words),
        };
        let output = benchmark.output().context("cannot run valkey-benchmark")?;
        ensure!(
            output.status.success(),
            "valkey-benchmark: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let table = String::from_utf8(output.stdout)?;
        // The first field is the command, which may have commas of its own.
        let row = table.lines().last().unwrap_or_default();
        let fields = Vec::from_iter(row.rsplit(',').map(|field| field.trim_matches('"')));
        let [_most, p99, _p95, p50, _least, _mean, rate, _, ..] = fields[..] else {
            bail!("valkey-benchmark printed no figures");
        };
        let figures = Figures {
            per_second: rate.parse()?,
            p50_millis: p50.parse()?,
            p99_millis: p99.parse()?,
            ..Figures::default()
        };
        Ok(Counted { figures, operations: self.requests.into() })
    }
}
