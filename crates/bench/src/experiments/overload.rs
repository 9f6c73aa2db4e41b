use std::time::{Duration, Instant};

use super::{Lab, timeline};
use crate::load::{Arrivals, Load, Plan, Sample, successes};
use crate::report::{Plot, Table};
use crate::statistics::{median, quantile};
use crate::targets::Deployment;
use crate::usage::Usage;
use crate::{Cluster, Outcome};

const CONNECTIONS: usize = 16;

/// Saturation is the best of closed loops with this many bursts in flight on each connection.
const DEPTHS: [usize; 3] = [8, 64, 512];

const CALM: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(10);
const WINDOWS: usize = 4;
const STEP: Duration = Duration::from_millis(100);

/// Pipelined SETs at twice the rate that the cluster can take, for 40 s, and a light client beside
/// them. The heavy clients then hang up.
pub fn overload(lab: &Lab) -> anyhow::Result<Outcome> {
    let cluster = lab.start(3)?;
    Load::fill(cluster.door(0), Plan::FLAT_OUT.keys)?;
    let (mut closed, mut floods) = (DEPTHS.map(|_| Vec::new()), Vec::new());
    // In turns, since a machine's speed drifts.
    for _ in 0..lab.rounds {
        let mut peak = 0.0_f64;
        for (depth, rates) in DEPTHS.into_iter().zip(&mut closed) {
            let rate = closed_loop(&cluster, depth)?;
            peak = peak.max(rate);
            rates.push(rate);
        }
        floods.push(Flood::run(&cluster, 2.0 * peak)?);
    }

    let typical = |figure: &dyn Fn(&Flood) -> f64| median(floods.iter().map(figure));
    let (closed, kept) = (closed.map(median), typical(&|flood| flood.kept));
    let share = kept / closed.into_iter().fold(0.0, f64::max) * 100.0;
    let closed = closed.map(|rate| format!("{:.0}k", rate / 1e3)).join(", ");
    let memory = (0..WINDOWS).map(|window| typical(&|flood| flood.memory_mib[window]));
    let memory = Vec::from_iter(memory.map(|mib| format!("{mib:.0}"))).join(", ");
    let [p50, p99] = [0.5, 0.99].map(|share| typical(&|flood| flood.meanwhile(share)));
    let mut table = Table::new(["At twice saturation", "Hedgerow"]);
    for (name, figure) in [
        ("Closed loops, from the shallowest", format!("{closed} a second")),
        ("Under overload", format!("{:.0}k a second, {share:.0}% of the best", kept / 1e3)),
        ("Most memory in each 10 s", format!("{memory} MiB")),
        ("The light client's p50 before", format!("{:.1} ms", typical(&Flood::before))),
        ("Its p50 and p99 meanwhile", format!("{p50:.0} and {p99:.0} ms")),
        ("Its p50 is within twice the usual after", format!("{:.1} s", typical(&Flood::recovery))),
    ] {
        table.push([name.to_owned(), figure]);
    }
    let last = floods.last().expect("there is a round at least");
    Ok(Outcome::real("Overload", table).and_plot(last.plot()))
}

fn rate(samples: &[Sample], span: Duration) -> f64 {
    (successes(samples) * Plan::FLAT_OUT.burst) as f64 / span.as_secs_f64()
}

fn closed_loop(cluster: &Cluster, depth: usize) -> anyhow::Result<f64> {
    let plan = Plan { arrivals: Arrivals::Closed(depth), ..Plan::FLAT_OUT };
    let start = Instant::now();
    Ok(rate(&Load::run(&[cluster.door(0); CONNECTIONS], plan, WINDOW)?, start.elapsed()))
}

/// One spell of overload, with calm before and after.
struct Flood {
    light: Vec<Sample>,
    start: Instant,
    began: Instant,
    ended: Instant,
    kept: f64,
    memory_mib: Vec<f64>,
}

impl Flood {
    fn run(cluster: &Cluster, offered: f64) -> anyhow::Result<Self> {
        let doors = [cluster.door(0); CONNECTIONS];
        std::thread::sleep(CALM);
        let (start, light) =
            (Instant::now(), Load::start(&doors[..1], Plan::ONE_AT_A_TIME.at(200.0))?);
        std::thread::sleep(CALM);
        let (began, heavy) =
            (Instant::now(), Load::start(&doors, Plan::FLAT_OUT.at(offered / CONNECTIONS as f64))?);
        let memory_mib =
            (0..WINDOWS).map(|_| peak_memory_mib(cluster)).collect::<Result<_, _>>()?;
        let (ended, heavy) = (Instant::now(), heavy.abort());
        std::thread::sleep(2 * CALM);
        let kept = rate(&heavy, ended - began);
        Ok(Self { light: light.stop(), start, began, ended, kept, memory_mib })
    }

    fn within(&self, from: Instant, to: Instant) -> impl Iterator<Item = f64> {
        self.light.iter().filter(move |it| (from..to).contains(&it.due)).map(Sample::millis)
    }

    fn before(&self) -> f64 {
        median(self.within(self.start, self.began))
    }

    fn meanwhile(&self, share: f64) -> f64 {
        quantile(self.within(self.began, self.ended), share)
    }

    fn recovery(&self) -> f64 {
        let is_usual = |&after: &Duration| {
            let from = self.ended + after;
            median(self.within(from, from + 2 * STEP)) <= 2.0 * self.before()
        };
        let after = (0..50).map(|steps| STEP * steps).find(is_usual);
        after.map_or(f64::INFINITY, |after| after.as_secs_f64())
    }

    fn plot(&self) -> Plot {
        let mut plot =
            timeline::plot("A light client beside twice the load that the cluster can take");
        plot.add("Hedgerow", timeline::slowest(&self.light, self.start, STEP));
        plot.marks = [(self.began, "overload"), (self.ended, "ends")]
            .map(|(at, name)| ((at - self.start).as_secs_f64(), name.into()))
            .into();
        plot
    }
}

/// Of the member with the clients, without the page cache, over the next while.
fn peak_memory_mib(cluster: &Cluster) -> anyhow::Result<f64> {
    let (start, mut peak) = (Instant::now(), 0.0_f64);
    while start.elapsed() < WINDOW {
        peak = peak.max(Usage::of(cluster.process(0))?.heap_mib);
        std::thread::sleep(STEP);
    }
    Ok(peak)
}
