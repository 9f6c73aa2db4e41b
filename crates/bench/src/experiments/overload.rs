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
    Load::fill(cluster.endpoint(0), Plan::FLAT_OUT.keys)?;
    let mut floods = Vec::new();
    // In turns, since a machine's speed drifts.
    for _ in 0..lab.rounds {
        let mut peak = 0.0_f64;
        for depth in DEPTHS {
            peak = peak.max(closed_loop(&cluster, depth)?);
        }
        floods.push(Flood::run(&cluster, peak)?);
    }

    let mut table = Table::new(["At twice the best closed loop", "Median", "Least", "Most"]);
    let mut row = |name: &str, decimals: usize, figures: &[f64]| {
        let spread = [0.5, 0.0, 1.0].map(|share| quantile(figures.iter().copied(), share));
        let [median, least, most] = spread.map(|figure| format!("{figure:.decimals$}"));
        table.push([name.to_owned(), median, least, most]);
    };
    let each = |figure: &dyn Fn(&Flood) -> f64| Vec::from_iter(floods.iter().map(figure));
    row("The best closed loop, thousands a second", 0, &each(&|it| it.peak / 1e3));
    row("Under overload", 0, &each(&|it| it.kept / 1e3));
    row("Per cent kept", 0, &each(&|it| it.kept / it.peak * 100.0));
    for window in 0..WINDOWS {
        let name =
            format!("Peak MiB, in the 10 s from second {}", WINDOW.as_secs() * window as u64);
        row(&name, 0, &each(&|it| it.memory_mib[window]));
    }
    row("The light client's p50 before, ms", 1, &each(&Flood::before));
    row("Its p50 meanwhile", 1, &each(&|it| it.meanwhile(0.5)));
    row("Its p99 meanwhile", 0, &each(&|it| it.meanwhile(0.99)));
    row("Its errors", 0, &each(&|it| (it.light.len() - successes(&it.light)) as f64));
    row("Seconds until it has recovered", 1, &each(&Flood::recovery));
    let last = floods.last().expect("there is a round at least");
    Ok(Outcome::real("Overload", table).and_plot(last.plot()))
}

fn rate(samples: &[Sample], span: Duration) -> f64 {
    (successes(samples) * Plan::FLAT_OUT.burst) as f64 / span.as_secs_f64()
}

fn closed_loop(cluster: &Cluster, depth: usize) -> anyhow::Result<f64> {
    let plan = Plan { arrivals: Arrivals::Closed(depth), ..Plan::FLAT_OUT };
    let start = Instant::now();
    Ok(rate(&Load::run(&[cluster.endpoint(0); CONNECTIONS], plan, WINDOW)?, start.elapsed()))
}

/// One spell of overload, with calm before and after.
struct Flood {
    light: Vec<Sample>,
    start: Instant,
    began: Instant,
    ended: Instant,
    peak: f64,
    kept: f64,
    memory_mib: Vec<f64>,
}

impl Flood {
    fn run(cluster: &Cluster, peak: f64) -> anyhow::Result<Self> {
        let endpoints = [cluster.endpoint(0); CONNECTIONS];
        std::thread::sleep(CALM);
        let (start, light) =
            (Instant::now(), Load::start(&endpoints[..1], Plan::ONE_AT_A_TIME.at(200.0))?);
        std::thread::sleep(CALM);
        let (began, heavy) = (
            Instant::now(),
            Load::start(&endpoints, Plan::FLAT_OUT.at(2.0 * peak / CONNECTIONS as f64))?,
        );
        let memory_mib =
            (0..WINDOWS).map(|_| peak_memory_mib(cluster)).collect::<Result<_, _>>()?;
        let (ended, heavy) = (Instant::now(), heavy.abort());
        std::thread::sleep(2 * CALM);
        let kept = rate(&heavy, ended - began);
        Ok(Self { light: light.stop(), start, began, ended, peak, kept, memory_mib })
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

    /// Until the light client's p50 stays within twice the usual for a second.
    fn recovery(&self) -> f64 {
        let is_usual = |steps: u32| {
            let from = self.ended + STEP * steps;
            median(self.within(from, from + 2 * STEP)) <= 2.0 * self.before()
        };
        let steps = (0..50).find(|&steps| (steps..steps + 9).all(is_usual));
        steps.map_or(f64::INFINITY, |steps| (STEP * steps).as_secs_f64())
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
