use std::time::{Duration, Instant};

use super::{Lab, timeline};
use crate::load::{Load, Plan, Sample, successes};
use crate::report::Table;
use crate::statistics::{millis, quantile};
use crate::{Network, Outcome, Shape};

const DELAY: Duration = Duration::from_millis(500);
const PHASE: Duration = Duration::from_secs(3);
const PHASES: u32 = 6;

/// One client's writes while all that the leader sends is 500 ms late. Every 3 s the delay moves to
/// whoever leads then, and the client to the member after that one.
pub fn slow_leader(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table =
        Table::new(["Writes a second", "Calm", "Under attack", "Kept", "Slowest write"]);
    let mut plot = timeline::plot("The leader's messages are 500 ms late");
    for system in lab.consensus_systems() {
        let network = Network::start(3)?;
        let cluster = lab.deploy(system, 3, Some((&network, Duration::ZERO)))?;
        let (start, mut marks) = (Instant::now(), Vec::new());
        let mut phase = |attacks: bool| {
            let leader = cluster.leader()?;
            let delay = |from| if attacks && from == leader { DELAY } else { Duration::ZERO };
            network.shape(|from, _| Shape::delayed(delay(from)));
            marks.extend(attacks.then(|| (start.elapsed().as_secs_f64(), String::new())));
            Load::run(
                &[cluster.endpoint((leader + 1 + marks.len() % 2) % 3)],
                Plan::ONE_AT_A_TIME,
                PHASE,
            )
        };
        let (calm, calm_span) = (phase(false)?, start.elapsed());
        let attacked =
            (0..PHASES).map(|_| phase(true)).collect::<anyhow::Result<Vec<_>>>()?.concat();
        let rate =
            |samples: &[Sample], span: Duration| successes(samples) as f64 / span.as_secs_f64();
        let (before, during) =
            (rate(&calm, calm_span), rate(&attacked, start.elapsed() - calm_span));
        let slowest = quantile(attacked.iter().map(|it| millis(it.ended - it.due)), 1.0);
        table.push([
            system.to_string(),
            format!("{before:.0}"),
            format!("{during:.0}"),
            format!("{:.1}%", during / before * 100.0),
            format!("{slowest:.0} ms"),
        ]);
        plot.add(system, timeline::slowest(calm.iter().chain(&attacked), start, PHASE / 30));
        if plot.marks.is_empty() {
            plot.marks = marks;
        }
    }
    plot.marks.iter_mut().take(1).for_each(|first| first.1 = "delay".into());
    Ok(Outcome::real("A slow leader", table).and_plot(plot))
}
