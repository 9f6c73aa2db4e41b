//! Five members in five regions.

use std::time::{Duration, Instant};

use hedgerow::Engine;

use super::{Lab, timeline};
use crate::geography::{self, MEAN_ROUND_TRIP, REGIONS};
use crate::load::{Load, Plan, Sample, successes};
use crate::report::Table;
use crate::statistics::{median, medians, millis, quantile};
use crate::targets::Deployment;
use crate::{Cluster, Network, Outcome, Shape, wait_until};

const TUNING: &str = "Finding the best leader";
const ALL: [usize; 5] = [0, 1, 2, 3, 4];
const WRITES_PER_SECOND: f64 = 100.0;
const DELAY: Duration = Duration::from_millis(500);
const PHASE: Duration = Duration::from_secs(5);
const SETTLE: Duration = Duration::from_secs(3);

/// Every minority that there is, after a calm phase.
const VICTIMS: [&[usize]; 11] =
    [&[], &[3, 4], &[0, 1], &[2, 4], &[1, 3], &[0, 2], &[1, 4], &[0, 3], &[1, 2], &[0, 4], &[2, 3]];

fn shape(network: &Network, victims: &[usize]) {
    let extra = |from| if victims.contains(&from) { DELAY } else { Duration::ZERO };
    network.shape(|from, to| Shape::delayed(geography::one_way(from, to) + extra(from)));
}

fn start_load(cluster: &dyn Deployment) -> anyhow::Result<Load> {
    Load::start(
        &ALL.map(|member| cluster.endpoint(member)),
        Plan::ONE_AT_A_TIME.at(WRITES_PER_SECOND),
    )
}

/// A client in each region, while all that two members send is 500 ms late; a new two every 5 s.
/// The figures are for the clients of the other three.
pub fn attack(lab: &Lab) -> anyhow::Result<Outcome> {
    let header = [
        "Five regions",
        "Calm median",
        "Answered under attack",
        "Median",
        "p99",
        "To the best leader's",
        "To a quorum's round trip",
    ];
    let (mut table, mut plot) =
        (Table::new(header), timeline::plot("Two of five members are 500 ms late"));
    for system in lab.consensus_systems() {
        let network = Network::start(ALL.len())?;
        shape(&network, &[]);
        let cluster = lab.deploy(system, ALL.len(), Some((&network, MEAN_ROUND_TRIP)))?;
        let load = start_load(&*cluster)?;
        std::thread::sleep(SETTLE);
        let start = Instant::now();
        for (phase, victims) in (1..).zip(VICTIMS) {
            shape(&network, victims);
            std::thread::sleep((start + PHASE * phase).saturating_duration_since(Instant::now()));
        }
        shape(&network, &[]);
        let victims_at = |due: Instant| {
            VICTIMS
                .get(due.checked_duration_since(start)?.div_duration_f64(PHASE) as usize)
                .copied()
        };
        let mut samples = load.stop();
        samples
            .retain(|it| victims_at(it.due).is_some_and(|victims| !victims.contains(&it.endpoint)));
        plot.add(system, timeline::slowest(&samples, start, PHASE / 20));

        let (calm, attacked): (Vec<Sample>, Vec<_>) =
            samples.iter().partition(|it| it.due < start + PHASE);
        let ratio = |leader: fn(usize, &[usize]) -> usize| {
            median(attacked.iter().map(|sample| {
                let victims = victims_at(sample.due).unwrap_or_default();
                let rest = Vec::from_iter(ALL.into_iter().filter(|it| !victims.contains(it)));
                sample.millis()
                    / millis(geography::write_time(
                        sample.endpoint,
                        leader(sample.endpoint, &rest),
                        &rest,
                    ))
            }))
        };
        let answered = successes(&attacked);
        table.push([
            system.to_string(),
            format!("{:.0} ms", median(calm.iter().map(Sample::millis))),
            format!("{:.1}%", answered as f64 / attacked.len() as f64 * 100.0),
            format!("{:.0} ms", median(attacked.iter().map(Sample::millis))),
            format!("{:.0} ms", quantile(attacked.iter().map(Sample::millis), 0.99)),
            format!("{:.2}", ratio(|_, rest| geography::best_leader(rest))),
            format!("{:.2}", ratio(|origin, _| origin)),
        ]);
    }
    let mark =
        |(at, victims): (u32, &[usize])| ((PHASE * at).as_secs_f64(), format!("{victims:?}"));
    plot.marks = (0..).zip(VICTIMS).skip(1).map(mark).collect();
    Ok(Outcome::real("An attacker delays a changing minority", table).and_plot(plot))
}

/// São Paulo leads, because the links that avoid it are slow. They heal, which makes it the worst
/// leader. The time until one within 5% of the best has the lead, and then the share of decisions
/// that take one round trip.
pub fn tuning(lab: &Lab) -> anyhow::Result<Outcome> {
    if lab.engine == Engine::Rabia {
        return Ok(Outcome::real(TUNING, Table::new(["Rabia has no leader to find"])));
    }
    let best = geography::mean_write_time(geography::best_leader(&ALL), &ALL);
    let is_good = |leader| geography::mean_write_time(leader, &ALL) <= best.mul_f64(1.05);
    let [seconds, fast_share, changes] = medians(lab.rounds, || {
        let network = Network::start(ALL.len())?;
        let detour = |from, to| geography::one_way(from, 0) + geography::one_way(0, to) + DELAY / 5;
        network.shape(|from, to| {
            Shape::delayed(if from.min(to) == 0 {
                geography::one_way(from, to)
            } else {
                detour(from, to)
            })
        });
        let cluster = Cluster::start_with(&lab.binary, ALL.len(), Some(&network), lab.engine)?;
        let load = start_load(&cluster)?;
        std::thread::sleep(SETTLE);
        wait_until("the first member leads", || (cluster.leader(0).ok()? == 0).then_some(()))?;
        let start = Instant::now();
        shape(&network, &[]);
        let leader = wait_until("a good member leads", || {
            ALL.into_iter().find(|&it| is_good(it) && cluster.leader(it).ok() == Some(it))
        })?;
        let seconds = start.elapsed().as_secs_f64();
        std::thread::sleep(SETTLE);
        let (before, mut leaders) = (cluster.status(leader)?, Vec::new());
        for _ in 0..50 {
            leaders.push(cluster.leader(leader)?);
            std::thread::sleep(PHASE / 50);
        }
        let after = cluster.status(leader)?;
        load.stop();
        leaders.dedup();
        let fast = (after.fast_decisions - before.fast_decisions) as f64;
        Ok([
            seconds,
            fast / (after.decisions - before.decisions) as f64,
            leaders.len() as f64 - 1.0,
        ])
    })?;
    let mut table = Table::new([
        "First leader",
        "Until the best leads",
        "Fast path afterwards",
        "Changes of leader",
    ]);
    table.push([
        REGIONS[0].into(),
        format!("{seconds:.2} s"),
        format!("{:.1}%", fast_share * 100.0),
        changes.to_string(),
    ]);
    Ok(Outcome::real(TUNING, table))
}
