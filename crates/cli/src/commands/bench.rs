use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use hedgerow::Engine;
use hedgerow_bench::experiments::{self, Lab};
use hedgerow_bench::{Outcome, Report, Shape};

use crate::arguments::bench::{Bench, Curve, Experiment};
use crate::output::say;

/// The others are laid out for majorities.
const FOR_HOTSTUFF: [Experiment; 5] = [
    Experiment::Throughput,
    Experiment::Latency,
    Experiment::Failover,
    Experiment::Idle,
    Experiment::Hotstuff,
];

pub(crate) fn run(bench: &Bench) -> anyhow::Result<()> {
    let all = Experiment::value_variants();
    let chosen = if bench.experiments.is_empty() { all } else { &bench.experiments };
    ensure!(
        bench.engine != Engine::HotStuff || chosen.iter().all(|it| FOR_HOTSTUFF.contains(it)),
        "--engine hotstuff is for throughput, latency, failover and idle; see also `hedgerow bench hotstuff`"
    );
    // Saving at once finds a wrong path before the wait, and each time keeps what has been found.
    let mut report = Report::default();
    save(bench, &report)?;
    let lab = Lab::new(
        std::env::current_exe()?,
        bench.engine,
        bench.rounds.into(),
        bench.systems.clone(),
        chosen.len(),
    );
    for &experiment in chosen {
        let name = experiment.to_possible_value().expect("none is hidden").get_name().to_owned();
        let print = |outcome: &Outcome| say!("{outcome}");
        let outcome = lab.run(name.clone(), |lab| measure(experiment, lab, bench), print)?;
        for (directory, svg) in bench.plots.iter().zip(outcome.svgs()?) {
            write(&directory.join(&name).with_extension("svg"), svg)?;
        }
        report.0.push(outcome);
        save(bench, &report)?;
    }
    Ok(())
}

fn measure(experiment: Experiment, lab: &Lab, bench: &Bench) -> anyhow::Result<Outcome> {
    match experiment {
        Experiment::Everyday => experiments::everyday(lab),
        Experiment::Throughput => experiments::throughput(lab),
        Experiment::Writes => experiments::writes(lab),
        Experiment::Growth => experiments::growth(lab),
        Experiment::Tenfold => experiments::tenfold(lab),
        Experiment::Collections => experiments::collections(lab),
        Experiment::Neighbours => experiments::neighbours(lab),
        Experiment::Latency => experiments::latency(lab),
        Experiment::Etcd => experiments::etcd(lab),
        Experiment::Kubernetes => experiments::kubernetes(lab, bench.objects),
        Experiment::Engines => experiments::engines(lab),
        Experiment::Hotstuff => experiments::hotstuff(lab),
        Experiment::Certificates => experiments::certificates(lab),
        Experiment::Authenticators => experiments::authenticators(lab),
        Experiment::Curve => experiments::curve(lab, &(&bench.curve).into()),
        Experiment::Failover => experiments::failover(lab),
        Experiment::Distance => experiments::distance(lab),
        Experiment::SlowLeader => experiments::slow_leader(lab),
        Experiment::Attack => experiments::attack(lab),
        Experiment::Tuning => experiments::tuning(lab),
        Experiment::Overload => experiments::overload(lab),
        Experiment::Membership => experiments::membership(lab),
        Experiment::Hedging => experiments::hedging(lab),
        Experiment::Unequal => experiments::unequal(lab),
        Experiment::Scale => experiments::scale(lab),
        Experiment::Checkpoints => experiments::checkpoints(lab),
        Experiment::Healing => experiments::healing(lab),
        Experiment::Restart => experiments::restart(lab),
        Experiment::Files => experiments::files(lab),
        Experiment::Following => experiments::following(lab),
        Experiment::Idle => experiments::idle(lab),
        Experiment::Payments => experiments::payments(lab),
        Experiment::Thousands => experiments::thousands(lab),
        Experiment::DoubleSpends => experiments::double_spends(lab),
    }
}

impl From<&Curve> for experiments::Curve {
    fn from(curve: &Curve) -> Self {
        let [delay, jitter] =
            [curve.delay, curve.jitter].map(|it| Duration::from_millis(it.into()));
        let bytes_per_second = curve.bandwidth.map(|megabits| u64::from(megabits) * 125_000);
        let link = Shape { delay, jitter, bytes_per_second, is_cut: false };
        Self { rates: curve.rates.clone(), clients: curve.clients.clone(), link }
    }
}

fn save(bench: &Bench, report: &Report) -> anyhow::Result<()> {
    if let Some(directory) = &bench.plots {
        let cannot = || format!("cannot create {}", directory.display());
        std::fs::create_dir_all(directory).with_context(cannot)?;
    }
    bench.json.iter().try_for_each(|path| write(path, report.json()))?;
    bench.html.iter().try_for_each(|path| write(path, report.html()?))
}

fn write(path: &Path, contents: String) -> anyhow::Result<()> {
    std::fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}
