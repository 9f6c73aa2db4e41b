use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{Lab, timeline};
use crate::load::{Arrivals, Load, Plan, Sample};
use crate::report::{Plot, Table};
use crate::statistics::{medians, millis};
use crate::{Outcome, System};

const WARM_UP: Duration = Duration::from_millis(700);
const WATCH: Duration = Duration::from_secs(1);
const WATCH_ELECTION: Duration = Duration::from_secs(3);

/// The longest gap between acknowledged writes on a survivor, after the leader is killed or frozen.
///
/// Writes come 500 times a second whether or not the last was answered, since etcd drops those
/// that it forwards to a dead leader.
pub fn failover(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["Longest gap between writes", "Leader killed", "Leader frozen"]);
    let mut plot =
        Plot::new("The leader is frozen", "Seconds", "Until the next acknowledgement, ms");
    for system in lab.consensus_systems() {
        let (mut points, mut round) = (Vec::new(), 0);
        let [killed, frozen] = medians(lab.rounds, || {
            round += 1;
            let [killed, frozen] =
                [Signal::KILL, Signal::STOP].map(|it| strike(lab, system, it, 1 + round % 2));
            let (killed, frozen) = (killed?, frozen?);
            points = timeline::slowest(&frozen.1, frozen.0 - WARM_UP, Duration::from_millis(20));
            Ok([killed, frozen].map(|(at, samples)| longest_gap(at, &samples)))
        })?;
        table.push([system.to_string(), format!("{killed:.1} ms"), format!("{frozen:.1} ms")]);
        plot.add(system, points);
    }
    plot.marks.push((WARM_UP.as_secs_f64(), "frozen".into()));
    Ok(Outcome::real("The leader dies", table).and_plot(plot))
}

/// Returns when the signal was sent, and the gaps on the member `offset` after the leader.
fn strike(
    lab: &Lab,
    system: System,
    signal: Signal,
    offset: usize,
) -> anyhow::Result<(Instant, Vec<Sample>)> {
    let cluster = lab.deploy(system, 3, None)?;
    let plan = Plan { arrivals: Arrivals::Poisson(500.0), ..Plan::ONE_AT_A_TIME };
    // The lead may move by itself under load, and the fault must hit whoever has it.
    loop {
        let leader = cluster.leader()?;
        let load = Load::start(&[cluster.endpoint((leader + offset) % 3)], plan)?;
        std::thread::sleep(WARM_UP);
        if cluster.leader()? == leader {
            let struck = Instant::now();
            cluster.process(leader).signal(signal)?;
            std::thread::sleep(if system == System::Hedgerow { WATCH } else { WATCH_ELECTION });
            return Ok((struck, gaps(load.abort())));
        }
        load.stop();
    }
}

/// Ends each write at the first acknowledgement of any write since it was due.
fn gaps(mut samples: Vec<Sample>) -> Vec<Sample> {
    let successes = samples.iter().filter(|sample| sample.has_succeeded);
    let mut acknowledged = Vec::from_iter(successes.map(|sample| sample.ended));
    acknowledged.sort();
    for sample in &mut samples {
        let next = acknowledged.get(acknowledged.partition_point(|&at| at < sample.due));
        sample.ended = next.copied().unwrap_or(sample.ended);
    }
    samples
}

fn longest_gap(struck: Instant, gaps: &[Sample]) -> f64 {
    let since = gaps.iter().filter(|gap| gap.due >= struck);
    millis(since.map(|gap| gap.ended - gap.due).max().unwrap_or_default())
}
