use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::Lab;
use crate::load::{Load, Plan, Sample};
use crate::report::Table;
use crate::statistics::{medians, quantile};
use crate::targets::Deployment;
use crate::{Cluster, Outcome};

const WATCH_INTERVAL: Duration = Duration::from_millis(20);

/// After this many, a member that is down has missed what the others still keep.
const CHECKPOINTS: usize = 3;

/// The p99 of pipelined SETs over 1M keys: while no member saves a checkpoint, while one does, and
/// while one copies another's store.
pub fn checkpoints(lab: &Lab) -> anyhow::Result<Outcome> {
    let header = [
        "p99 of SET",
        "Time in checkpoints",
        "Otherwise",
        "In a checkpoint",
        "Ratio",
        "In a transfer",
        "Ratio",
    ];
    let mut table = Table::new(header);
    for (name, plan) in [("Flat out", Plan::FLAT_OUT), ("100k a second", Plan::FLAT_OUT.at(1e5))] {
        let [share, usual, saving, copying] = medians(lab.rounds, || round(lab, plan))?;
        let (millis, ratio) = (|p99| format!("{p99:.1} ms"), |p99| format!("{:.2}", p99 / usual));
        table.push([
            name.into(),
            format!("{:.0}%", share * 100.0),
            millis(usual),
            millis(saving),
            ratio(saving),
            millis(copying),
            ratio(copying),
        ]);
    }
    Ok(Outcome::real("Checkpoints and copies", table))
}

fn round(lab: &Lab, plan: Plan) -> anyhow::Result<[f64; 4]> {
    let mut cluster = lab.start(3)?;
    Load::fill(cluster.endpoint(0), plan.keys)?;
    let load = Load::start(&[cluster.endpoint(0)], plan)?;
    let (calm, saving) = watch(&cluster)?;
    let samples = load.stop();

    cluster.processes[2] = None;
    let missed = Load::start(&[cluster.endpoint(0)], Plan::FLAT_OUT)?;
    watch(&cluster)?;
    missed.stop();
    let load = Load::start(&[cluster.endpoint(0)], plan)?;
    let start = Instant::now();
    cluster.restart(2)?;
    cluster.wait_until_ready(2)?;
    let (copying, later_samples) = (start..Instant::now(), load.stop());
    ensure!(std::fs::read_to_string(cluster.log(2))?.is_empty(), "member 2 had trouble");
    let share = saving.len() as f64 / (saving.len() + calm.len()) as f64;
    Ok([share, p99(&samples, &calm), p99(&samples, &saving), p99(&later_samples, &[copying])])
}

type Spans = Vec<Range<Instant>>;

/// Waits for some checkpoints. Returns when no member was saving one, and when any was.
fn watch(cluster: &Cluster) -> anyhow::Result<(Spans, Spans)> {
    let (mut calm, mut saving, mut positions) = (Spans::new(), Spans::new(), Vec::new());
    let (mut since, mut was_saving) = (Instant::now(), true);
    while positions.len() <= CHECKPOINTS {
        std::thread::sleep(WATCH_INTERVAL);
        let running = (0..3).filter(|&member| cluster.processes[member].is_some());
        let statuses = running.map(|it| cluster.status(it)).collect::<anyhow::Result<Vec<_>>>()?;
        let (now, is_saving) = (Instant::now(), statuses.iter().any(|it| it.checkpointing));
        if is_saving || was_saving { &mut saving } else { &mut calm }.push(since..now);
        (since, was_saving) = (now, is_saving);
        positions.push(statuses[0].checkpointed);
        positions.dedup();
    }
    Ok((calm, saving))
}

/// Of the bursts that were due within `spans`, which are in order.
fn p99(samples: &[Sample], spans: &[Range<Instant>]) -> f64 {
    let is_within = |due: &Instant| {
        spans.get(spans.partition_point(|span| span.end <= *due)).is_some_and(|it| it.contains(due))
    };
    let within = samples.iter().filter(|sample| is_within(&sample.due));
    quantile(within.map(Sample::millis), 0.99)
}
