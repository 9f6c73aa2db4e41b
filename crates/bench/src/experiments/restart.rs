use std::time::Instant;

use super::Lab;
use crate::load::{Load, Plan};
use crate::report::Table;
use crate::statistics::{median, millis, quantile};
use crate::targets::Deployment;
use crate::{Cluster, Outcome, wait_until};

const VICTIM: usize = 2;

/// The time from starting a member that was killed under load until it is ready. The kills are
/// spread evenly over the time between two checkpoints.
pub fn restart(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["Ready after kill -9", "Median", "Longest", "Median to 1M's"]);
    let mut first_medians = [None; 2];
    for millions in [1, 10] {
        let mut cluster = lab.start(3)?;
        let flat_out = Plan { keys: millions * 1_000_000, ..Plan::FLAT_OUT };
        Load::fill(cluster.endpoint(0), flat_out.keys)?;
        let loads = [("100k a second", flat_out.at(1e5)), ("flat out", flat_out)];
        for ((name, plan), first_median) in loads.into_iter().zip(&mut first_medians) {
            let phases = (0..lab.rounds).map(|at| (at as f64 + 0.5) / lab.rounds as f64);
            let round = |phase| millis_until_ready(&mut cluster, plan, phase);
            let times = phases.map(round).collect::<anyhow::Result<Vec<_>>>()?;
            let (median, longest) = (median(times.clone()), quantile(times, 1.0));
            table.push([
                format!("{millions}M keys, {name}"),
                format!("{median:.0} ms"),
                format!("{longest:.0} ms"),
                format!("{:.2}", median / *first_median.get_or_insert(median)),
            ]);
        }
    }
    Ok(Outcome::real("Restart", table))
}

fn millis_until_ready(cluster: &mut Cluster, plan: Plan, phase: f64) -> anyhow::Result<f64> {
    let load = Load::start(&[cluster.endpoint(0)], plan)?;
    let next_checkpoint = || {
        let last = cluster.status(VICTIM)?.checkpointed;
        let is_new = || cluster.status(VICTIM).ok().filter(|it| it.checkpointed > last);
        wait_until("a checkpoint is saved", is_new).map(|_| Instant::now())
    };
    let (earlier, later) = (next_checkpoint()?, next_checkpoint()?);
    std::thread::sleep((later - earlier).mul_f64(phase));
    cluster.processes[VICTIM] = None;
    load.stop();
    // On machines of their own, the others' checkpoints would not compete with the restart.
    let is_calm = |member| cluster.status(member).is_ok_and(|status| !status.checkpointing);
    wait_until("the others are calm", || (0..VICTIM).all(is_calm).then_some(()))?;
    let start = Instant::now();
    cluster.restart(VICTIM)?;
    cluster.wait_until_ready(VICTIM)?;
    Ok(millis(start.elapsed()))
}
