use std::time::{Duration, Instant};

use hedgerow::{Engine, Status};

use super::{Lab, throughput};
use crate::load::{Load, Plan, successes};
use crate::report::Table;
use crate::statistics::median;
use crate::targets::Deployment;
use crate::{Cluster, Outcome};

const SPAN: Duration = Duration::from_secs(4);

/// Returns writes a second.
type Work = fn(&Cluster) -> anyhow::Result<f64>;

const WORK: [(&str, Work); 4] = [
    ("Pipelined, on one member", |it| throughput::PIPELINED_SET.rate(it.redis_ports[0])),
    ("Pipelined, on all three", |it| closed_loop(it, 3, Plan::FLAT_OUT)),
    ("One client", |it| closed_loop(it, 1, Plan::ONE_AT_A_TIME)),
    ("One client on each", |it| closed_loop(it, 3, Plan::ONE_AT_A_TIME)),
];

fn closed_loop(cluster: &Cluster, members: usize, plan: Plan) -> anyhow::Result<f64> {
    let (endpoints, start) =
        (Vec::from_iter((0..members).map(|it| cluster.endpoint(it))), Instant::now());
    let samples = Load::run(&endpoints, plan, SPAN)?;
    Ok((successes(&samples) * plan.burst) as f64 / start.elapsed().as_secs_f64())
}

/// SETs on three members under each engine in turn, and how the slots went on the first member.
pub fn engines(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new([
        "SET",
        "Engine",
        "A second",
        "To QuePaxa",
        "Fast path",
        "Forfeited",
        "Rounds a slot",
    ]);
    for (name, work) in WORK {
        lab.note(name);
        let round =
            |_| Result::from_iter(Engine::CRASH_TOLERANT.iter().map(|&it| measure(lab, it, work)));
        let rounds: Vec<Vec<_>> = (0..lab.rounds).map(round).collect::<anyhow::Result<_>>()?;
        for (at, &engine) in Engine::CRASH_TOLERANT.iter().enumerate() {
            let of =
                |figure: fn(&(f64, Status)) -> f64| median(rounds.iter().map(|it| figure(&it[at])));
            let if_rabia = |cell| if engine == Engine::Rabia { cell } else { String::new() };
            table.push([
                name.into(),
                engine.to_string(),
                format!("{:.1}k", of(|it| it.0) / 1e3),
                format!("{:.2}", median(rounds.iter().map(|it| it[at].0 / it[0].0))),
                format!("{:.1}%", 100.0 * of(|(_, it)| per_slot(it.fast_decisions, it))),
                if_rabia(format!("{:.1}%", 100.0 * of(|(_, it)| per_slot(it.forfeited, it)))),
                if_rabia(format!("{:.2}", of(|(_, it)| per_slot(it.rounds, it)))),
            ]);
        }
    }
    Ok(Outcome::real("The engines", table))
}

fn per_slot(count: u64, status: &Status) -> f64 {
    count as f64 / status.decisions as f64
}

fn measure(lab: &Lab, engine: Engine, work: Work) -> anyhow::Result<(f64, Status)> {
    let cluster = Cluster::start_with(&lab.binary, 3, None, engine)?;
    Ok((work(&cluster)?, cluster.status(0)?))
}
