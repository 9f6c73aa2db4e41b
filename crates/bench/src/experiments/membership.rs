use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Lab, timeline};
use crate::load::{Load, Plan, Sample, successes};
use crate::report::Table;
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::{Cluster, Outcome, Turn};

const KEYS: u64 = 200_000;
const PAUSE: Duration = Duration::from_millis(500);

/// Every routine of an operator's, while each member that stays takes 2,000 writes a second.
pub fn membership(lab: &Lab) -> anyhow::Result<Outcome> {
    let (mut slowest, mut all) = (Vec::new(), Vec::new());
    let mut plot = timeline::plot("The slowest writes while members come and go");
    for round in 0..lab.rounds {
        let (start, samples) = tour(lab)?;
        if round == 0 {
            plot.add("Hedgerow", timeline::slowest(&samples, start, Duration::from_millis(100)));
        }
        slowest.push(quantile(samples.iter().map(Sample::millis), 1.0));
        all.extend(samples);
    }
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

fn tour(lab: &Lab) -> anyhow::Result<(Instant, Vec<Sample>)> {
    let mut cluster = Cluster::start(&lab.binary, 1)?;
    Load::fill(cluster.door(0), KEYS)?;
    let plan = Plan { keys: KEYS, ..Plan::ONE_AT_A_TIME.at(2000.0) };
    let (start, mut loads, mut samples) = (Instant::now(), BTreeMap::new(), Vec::new());
    cluster.tour(|cluster, turn| {
        match turn {
            Turn::Serves(member) => {
                loads.insert(member, Load::start(&[cluster.door(member)], plan)?);
                std::thread::sleep(PAUSE);
            }
            Turn::Leaves(member) => {
                samples.extend(loads.remove(&member).into_iter().flat_map(Load::stop))
            }
        }
        Ok(())
    })?;
    samples.extend(loads.into_values().flat_map(Load::stop));
    Ok((start, samples))
}
