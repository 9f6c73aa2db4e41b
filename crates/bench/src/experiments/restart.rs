use std::time::Instant;

use super::Lab;
use crate::Outcome;
use crate::load::{Load, Plan};
use crate::report::Table;
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::{Cluster, wait_until};

const VICTIM: usize = 2;

/// The time from starting a member that was killed under full load until it is ready. The kills
/// are spread evenly over the time between two checkpoints.
pub fn restart(lab: &Lab) -> anyhow::Result<Outcome> {
    let (binary, rounds) = (&lab.binary, lab.rounds);
    let mut table = Table::new(["Ready after kill -9", "Median", "Longest", "Median to 1M's"]);
    let mut first_median = None;
    for millions in [1, 10] {
        let mut cluster = Cluster::start(binary, 3)?;
        let keys = millions * 1_000_000;
        Load::fill(cluster.door(0), keys)?;
        let round = |at| millis_until_ready(&mut cluster, keys, (at as f64 + 0.5) / rounds as f64);
        let millis = (0..rounds).map(round).collect::<anyhow::Result<Vec<_>>>()?;
        let (median, longest) = (median(millis.clone()), quantile(millis, 1.0));
        table.push([
            format!("{millions}M keys"),
            format!("{median:.0} ms"),
            format!("{longest:.0} ms"),
            format!("{:.2}", median / *first_median.get_or_insert(median)),
        ]);
    }
    Ok(Outcome::real("Restart", table))
}

fn millis_until_ready(cluster: &mut Cluster, keys: u64, phase: f64) -> anyhow::Result<f64> {
    let load = Load::start(&[cluster.door(0)], Plan { keys, ..Plan::FLAT_OUT })?;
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
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
