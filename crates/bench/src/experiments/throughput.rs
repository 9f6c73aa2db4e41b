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
}

pub(super) const PIPELINED_SET: Run =
    Run { name: "SET, -P 64", test: "set", depth: 64, requests: 4_000_000 };

/// The first fills the keys.
const LOADS: [Run; 3] = [
    PIPELINED_SET,
    Run { name: "SET", test: "set", depth: 1, requests: 200_000 },
    Run { name: "GET, -P 64", test: "get", ..PIPELINED_SET },
];

/// `valkey-benchmark` with 50 clients, 1M keys and 8-byte values, on Hedgerow and on Valkey.
/// Each round starts each anew, and only one runs at a time.
pub fn throughput(lab: &Lab) -> anyhow::Result<Outcome> {
    let figures: [f64; 2 * LOADS.len()] = medians(lab.rounds, || {
        let mut figures = [[0.0; LOADS.len()]; 2];
        figures[0] = measure(lab.start(3)?, |cluster| cluster.redis_ports[0])?;
        figures[1] = measure(ValkeyTrio::start()?, |trio| trio.port)?;
        Ok(figures.as_flattened().try_into()?)
    })?;
    let (ours, theirs) = figures.split_at(LOADS.len());
    let mut table = Table::new(["Operations a second", "Hedgerow", "Valkey trio", "Ratio"]);
    for ((Run { name, .. }, ours), theirs) in LOADS.iter().zip(ours).zip(theirs) {
        let thousands = |rate: &f64| format!("{:.0}k", rate / 1000.0);
        table.push([
            name.to_string(),
            thousands(ours),
            thousands(theirs),
            format!("{:.2}", ours / theirs),
        ]);
    }
    Ok(Outcome::real("Throughput", table))
}

fn measure<T>(target: T, port: fn(&T) -> u16) -> anyhow::Result<[f64; LOADS.len()]> {
    let mut rates = [0.0; LOADS.len()];
    for (rate, run) in rates.iter_mut().zip(LOADS) {
        *rate = run.rate(port(&target))?;
    }
    Ok(rates)
}

impl Run {
    pub(super) fn shortened(self, factor: u32) -> Self {
        Self { requests: self.requests / factor, ..self }
    }

    pub(super) fn rate(&self, port: u16) -> anyhow::Result<f64> {
        let Self { test, depth, requests, .. } = self;
        let arguments =
            format!("-p {port} -t {test} -P {depth} -n {requests} -c 50 -d 8 -r 1000000 --csv");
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
