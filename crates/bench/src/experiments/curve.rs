use std::time::{Duration, Instant};

use super::Lab;
use crate::load::{Arrivals, Load, Plan, Sample, successes};
use crate::report::{Plot, Table};
use crate::statistics::quantile;
use crate::{Network, Outcome, Shape, System};

const SPAN: Duration = Duration::from_secs(3);

/// Beyond this rate, writes come in bursts, or the generator would take a core for itself.
const BURSTS_PER_SECOND_MAX: f64 = 5000.0;

/// The loads and the links of [`curve()`].
#[derive(Clone, Debug)]
pub struct Curve {
    /// Open loops: writes a second, at random times. A system's rise ends once it falls behind.
    pub rates: Vec<u32>,
    /// Closed loops, in their place if there are any: how many writes are in flight.
    pub clients: Vec<u32>,
    /// Each direction between the members.
    pub link: Shape,
}

/// Latency against throughput, on the leader of three members.
pub fn curve(lab: &Lab, Curve { rates, clients, link }: &Curve) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["System", "Offered", "Writes a second", "p50", "p99"]);
    let mut plot =
        Plot::new("Latency against throughput", "Thousands of writes a second", "p50, ms");
    let open = rates.iter().map(|&rate| {
        let burst = (f64::from(rate) / BURSTS_PER_SECOND_MAX).ceil() as usize;
        (format!("{rate} a second"), Plan { burst, ..Plan::FLAT_OUT }.at(rate.into()))
    });
    let closed = clients.iter().map(|&count| {
        let arrivals = Arrivals::Closed(count as usize);
        (format!("{count} clients"), Plan { arrivals, burst: 1, ..Plan::FLAT_OUT })
    });
    let loads: Vec<_> = if clients.is_empty() { open.collect() } else { closed.collect() };
    for system in lab.systems().filter(|&system| system != System::TunedEtcd) {
        let network = (*link != Shape::default()).then(|| Network::start(3)).transpose()?;
        let network = network.as_ref().inspect(|network| network.shape(|_, _| *link));
        let cluster = lab.deploy(system, 3, network.map(|it| (it, 2 * link.delay)))?;
        let mut points = Vec::new();
        for (name, plan) in &loads {
            let (endpoint, start) = (cluster.endpoint(cluster.leader()?), Instant::now());
            let samples = Load::run(&[endpoint], *plan, SPAN)?;
            let answered = successes(&samples) * plan.burst;
            let rate =
                answered as f64 / (start.elapsed().saturating_sub(2 * link.delay)).as_secs_f64();
            let [p50, p99] =
                [0.5, 0.99].map(|share| quantile(samples.iter().map(Sample::millis), share));
            table.push([
                system.to_string(),
                name.clone(),
                format!("{rate:.0}"),
                format!("{p50:.1} ms"),
                format!("{p99:.1} ms"),
            ]);
            points.push((rate / 1e3, p50));
            if matches!(plan.arrivals, Arrivals::Poisson(offered) if rate < 0.85 * offered) {
                break;
            }
        }
        plot.add(system, points);
    }
    Ok(Outcome::real("Latency against throughput", table).and_plot(plot))
}
