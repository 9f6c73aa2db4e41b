use std::process::Command;

use anyhow::{Context, ensure};

use super::Lab;
use crate::Outcome;
use crate::report::Table;
use crate::statistics::medians;
use crate::targets::ValkeyTrio;

/// One run of `valkey-benchmark`.
pub(super) struct Run {
    name: &'static str,
    test: &'static str,
    depth: u32,
    requests: u32,
    value_bytes: u32,
    keys: u32,
    /// Whether it takes the keys in turn, instead of at random.
    is_sequential: bool,
}

pub(super) const PIPELINED_SET: Run = Run {
    name: "SET, -P 64",
    test: "set",
    depth: 64,
    requests: 4_000_000,
    value_bytes: 8,
    keys: 1_000_000,
    is_sequential: false,
};

/// The first fills the keys.
const LOADS: [Run; 4] = [
    PIPELINED_SET,
    Run { name: "SET", test: "set", depth: 1, requests: 200_000, ..PIPELINED_SET },
    Run { name: "GET, -P 64", test: "get", ..PIPELINED_SET },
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
    Run { name: test, test, requests: 1_000_000, ..PIPELINED_SET }
}

/// `valkey-benchmark` with 50 clients, 1M keys and 8-byte values, on Hedgerow and on Valkey.
/// Each round starts each anew, and only one runs at a time.
pub fn throughput(lab: &Lab) -> anyhow::Result<Outcome> {
    compare::<{ 2 * LOADS.len() }>(lab, "Throughput", &LOADS)
}

/// As [`throughput`], for the writes of every type, with pipelines of 64.
pub fn writes(lab: &Lab) -> anyhow::Result<Outcome> {
    compare::<{ 2 * WRITES.len() }>(lab, "Pipelined writes", &WRITES)
}

/// Pipelined SETs and GETs of random keys, once there are 1M and once there are 10M.
pub fn growth(lab: &Lab) -> anyhow::Result<Outcome> {
    let figures: [f64; 6] = medians(lab.rounds, || {
        let sizes = [1_000_000, 10_000_000].into_iter().map(|keys| {
            let set = Run { keys, ..PIPELINED_SET };
            let runs = [
                Run { requests: keys, is_sequential: true, ..set },
                Run { test: "get", ..set },
                set,
            ];
            measure(&runs, lab.start(3)?, |cluster| cluster.redis_ports[0])
        });
        Ok(sizes.collect::<anyhow::Result<Vec<_>>>()?.concat()[..].try_into()?)
    })?;
    let rates = ["Filling", "GET, -P 64", "SET, -P 64"].into_iter().enumerate();
    let rows = rates.map(|(at, name)| (name, figures[3 + at], figures[at]));
    Ok(Outcome::real("More keys", ratios(["10M keys", "1M keys"], rows)))
}

fn ratios<'a>(
    [ours, theirs]: [&'static str; 2],
    rows: impl Iterator<Item = (&'a str, f64, f64)>,
) -> Table {
    let mut table = Table::new(["Operations a second", ours, theirs, "Ratio"]);
    for (name, ours, theirs) in rows {
        let thousands = |rate: f64| format!("{:.0}k", rate / 1000.0);
        table.push([
            name.into(),
            thousands(ours),
            thousands(theirs),
            format!("{:.2}", ours / theirs),
        ]);
    }
    table
}

fn compare<const FIGURES: usize>(
    lab: &Lab,
    title: &'static str,
    runs: &[Run],
) -> anyhow::Result<Outcome> {
    let figures: [f64; FIGURES] = medians(lab.rounds, || {
        let ours = measure(runs, lab.start(3)?, |cluster| cluster.redis_ports[0])?;
        let theirs = measure(runs, ValkeyTrio::start()?, |trio| trio.port)?;
        Ok([ours, theirs].concat()[..].try_into()?)
    })?;
    let rows =
        runs.iter().enumerate().map(|(at, it)| (it.name, figures[at], figures[runs.len() + at]));
    Ok(Outcome::real(title, ratios(["Hedgerow", "Valkey trio"], rows)))
}

fn measure<T>(runs: &[Run], target: T, port: fn(&T) -> u16) -> anyhow::Result<Vec<f64>> {
    runs.iter().map(|run| run.rate(port(&target))).collect()
}

impl Run {
    pub(super) fn shortened(self, factor: u32) -> Self {
        Self { requests: self.requests / factor, ..self }
    }

    pub(super) fn rate(&self, port: u16) -> anyhow::Result<f64> {
        let Self { test, depth, requests, value_bytes, keys, .. } = self;
        let arguments = format!(
            "-p {port} -t {test} -P {depth} -n {requests} -c 50 -d {value_bytes} -r {keys} --csv"
        );
        let arguments = arguments + if self.is_sequential { " --sequential" } else { "" };
        let output = Command::new("valkey-benchmark").args(arguments.split(' ')).output();
        let output = output.context("cannot run valkey-benchmark")?;
        ensure!(
            output.status.success(),
            "valkey-benchmark: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let table = String::from_utf8(output.stdout)?;
        let field = table.lines().last().and_then(|row| row.split(',').nth(1));
        Ok(field.context("valkey-benchmark printed no rate")?.trim_matches('"').parse()?)
    }
}
