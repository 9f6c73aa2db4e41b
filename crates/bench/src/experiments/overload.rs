use std::time::{Duration, Instant};

use super::{Lab, timeline};
use crate::load::{Arrivals, Load, Plan, Sample, successes};
use crate::report::Table;
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::usage::Usage;
use crate::{Cluster, Outcome};

const CONNECTIONS: usize = 16;

/// Saturation is the best of closed loops with this many bursts in flight on each connection.
const DEPTHS: [usize; 3] = [8, 64, 512];

const CALM: Duration = Duration::from_secs(3);
const HALF: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_millis(100);

/// Pipelined SETs at twice the rate that the cluster can take, for 20 s, and a light client beside
/// them. The heavy clients then hang up.
pub fn overload(lab: &Lab) -> anyhow::Result<Outcome> {
    let cluster = lab.start(3)?;
    let doors = [cluster.door(0); CONNECTIONS];
    let rate = |samples: &[Sample], span: Duration| {
        let answered = successes(samples);
        (answered * Plan::FLAT_OUT.burst) as f64 / span.as_secs_f64()
    };
    Load::fill(doors[0], Plan::FLAT_OUT.keys)?;
    let mut peak = 0.0_f64;
    for depth in DEPTHS {
        let (start, plan) =
            (Instant::now(), Plan { arrivals: Arrivals::Closed(depth), ..Plan::FLAT_OUT });
        peak = peak.max(rate(&Load::run(&doors, plan, HALF)?, start.elapsed()));
    }

    std::thread::sleep(CALM);
    let (start, light) = (Instant::now(), Load::start(&doors[..1], Plan::ONE_AT_A_TIME.at(200.0))?);
    std::thread::sleep(CALM);
    let (began, heavy) =
        (Instant::now(), Load::start(&doors, Plan::FLAT_OUT.at(2.0 * peak / CONNECTIONS as f64))?);
    let memory = [peak_memory_mib(&cluster)?, peak_memory_mib(&cluster)?];
    let (ended, heavy) = (Instant::now(), heavy.abort());
    std::thread::sleep(2 * CALM);
    let light = light.stop();

    let within = |from: Instant, to| {
        light.iter().filter(move |it| (from..to).contains(&it.due)).map(Sample::millis)
    };
    let usual = median(within(start, began));
    let is_usual = |&steps: &u32| {
        median(within(ended + STEP * steps, ended + STEP * (steps + 2))) <= 2.0 * usual
    };
    let recovery = (0..50).find(is_usual).map_or(f64::INFINITY, |it| (STEP * it).as_secs_f64());
    let kept = rate(&heavy, ended - began);

    let mut table = Table::new(["At twice saturation", "Hedgerow"]);
    for (name, figure) in [
        ("Peak of any closed loop", format!("{:.0}k a second", peak / 1e3)),
        ("Under overload", format!("{:.0}k a second, {:.0}%", kept / 1e3, kept / peak * 100.0)),
        (
            "Most memory, first and second 10 s",
            format!("{:.0} and {:.0} MiB", memory[0], memory[1]),
        ),
        ("The light client's p50 before", format!("{usual:.1} ms")),
        (
            "Its p50 and p99 meanwhile",
            format!(
                "{:.0} and {:.0} ms",
                median(within(began, ended)),
                quantile(within(began, ended), 0.99)
            ),
        ),
        ("Its p50 is within twice the usual after", format!("{recovery:.1} s")),
    ] {
        table.push([name.to_owned(), figure]);
    }
    let mut plot = timeline::plot("A light client beside twice the load that the cluster can take");
    plot.add("Hedgerow", timeline::slowest(&light, start, STEP));
    plot.marks = [(began, "overload"), (ended, "ends")]
        .map(|(at, name)| ((at - start).as_secs_f64(), name.into()))
        .into();
    Ok(Outcome::real("Overload", table).and_plot(plot))
}

/// Of the member with the clients, without the page cache, over the next while.
fn peak_memory_mib(cluster: &Cluster) -> anyhow::Result<f64> {
    let (start, mut peak) = (Instant::now(), 0.0_f64);
    while start.elapsed() < HALF {
        peak = peak.max(Usage::of(cluster.process(0))?.heap_mib);
        std::thread::sleep(STEP);
    }
    Ok(peak)
}
