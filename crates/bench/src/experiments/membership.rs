use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Lab, timeline};
use crate::load::{Load, Plan, Sample, successes};
use crate::report::Table;
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::{Outcome, Turn};

const KEYS: u64 = 200_000;
const PAUSE: Duration = Duration::from_millis(500);

/// The writes of one round of the experiment, and when each change came.
struct Round {
    start: Instant,
    samples: Vec<Sample>,
    marks: Vec<(f64, String)>,
}

/// Every routine of an operator's, while each member that stays takes 2,000 writes a second.
pub fn membership(lab: &Lab) -> anyhow::Result<Outcome> {
    let rounds = (0..lab.rounds).map(|_| tour(lab)).collect::<anyhow::Result<Vec<_>>>()?;
    let slowest_of = |round: &Round| quantile(round.samples.iter().map(Sample::millis), 1.0);
    let slowest = Vec::from_iter(rounds.iter().map(slowest_of));
    let all = Vec::from_iter(rounds.iter().flat_map(|round| round.samples.iter().copied()));
    let worst = rounds
        .into_iter()
        .max_by(|a, b| slowest_of(a).total_cmp(&slowest_of(b)))
        .expect("there is a round");
    let mut plot = timeline::plot("The worst round, while members come (+) and go (-)");
    plot.add(
        "Hedgerow",
        timeline::slowest(&worst.samples, worst.start, Duration::from_millis(100)),
    );
    plot.marks = worst.marks;
    let mut table =
        Table::new(["Writes", "Errors", "p99", "Slowest, median of rounds", "Slowest of all"]);
    let millis = |time: f64| format!("{time:.1} ms");
    table.push([
        all.len().to_string(),
        (all.len() - successes(&all)).to_string(),
        millis(quantile(all.iter().map(Sample::millis), 0.99)),
        millis(median(slowest.clone())),
        millis(quantile(slowest, 1.0)),
    ]);
    Ok(Outcome::real("Changing the members", table).and_plot(plot))
}

fn tour(lab: &Lab) -> anyhow::Result<Round> {
    let mut cluster = lab.start(1)?;
    Load::fill(cluster.endpoint(0), KEYS)?;
    let plan = Plan { keys: KEYS, ..Plan::ONE_AT_A_TIME.at(2000.0) };
    let (start, mut loads, mut samples) = (Instant::now(), BTreeMap::new(), Vec::new());
    let mut marks = Vec::new();
    cluster.tour(|cluster, turn| {
        let mark = match turn {
            Turn::Serves(member) => format!("+{member}"),
            Turn::Leaves(member) => format!("-{member}"),
        };
        marks.push((start.elapsed().as_secs_f64(), mark));
        match turn {
            Turn::Serves(member) => {
                loads.insert(member, Load::start(&[cluster.endpoint(member)], plan)?);
                std::thread::sleep(PAUSE);
            }
            Turn::Leaves(member) => {
                samples.extend(loads.remove(&member).into_iter().flat_map(Load::stop))
            }
        }
        Ok(())
    })?;
    samples.extend(loads.into_values().flat_map(Load::stop));
    Ok(Round { start, samples, marks })
}
