use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{bail, ensure};
use hedgerow::Engine;
use hedgerow_sim::{Report, Scenario, Tracer, Violation};

use crate::arguments::sim::{Seeds, Sim};
use crate::output::{print_line, progress_bar, say};
use crate::settings::NO_ETCD_UNDER_HOTSTUFF;

const RUNS_DEFAULT: u64 = 100;

pub(crate) fn run(sim: &Sim) -> anyhow::Result<()> {
    let is_signed = sim.engine == Engine::HotStuff;
    ensure!(!(is_signed && sim.switch_engines), "no cluster changes to or from hotstuff");
    ensure!(
        is_signed || (sim.commit_rule.is_none() && sim.liars.is_none()),
        "--commit-rule and --liars are only for --engine hotstuff"
    );
    ensure!(!(is_signed && sim.etcd), NO_ETCD_UNDER_HOTSTUFF);
    let scenario = Scenario {
        engine: sim.engine,
        switches_engines: sim.switch_engines,
        members: sim.members.map(usize::from),
        commit_rule: sim.commit_rule,
        liars: sim.liars.map(usize::from),
        has_etcd_clients: sim.etcd,
        bug: sim.plant,
        tracer: sim.trace.then_some(Tracer(print_line)),
    };
    let add_up = |reports: &[Report]| {
        // The sum of the traces' digests does not depend on the order of finishing.
        let sum = |of: fn(&Report) -> u64| reports.iter().map(of).fold(0, u64::wrapping_add);
        format!(
            "{} operations, {} snapshots loaded, {} changes of epoch, {} upgrades, {} rollbacks, {} disk faults, {} losses of keys, {} beyond repair, {} rejoins, trace {:016x}",
            sum(|it| it.operations as u64),
            sum(|it| it.snapshots_loaded),
            sum(|it| it.changes.into()),
            sum(|it| it.has_upgraded.into()),
            sum(|it| it.rollbacks.into()),
            sum(|it| it.disk_faults),
            sum(|it| it.has_lost_keys.into()),
            sum(|it| it.is_beyond_repair.into()),
            sum(|it| it.rejoins),
            sum(|it| it.trace),
        )
    };
    let replay = |seed| format!("sim {}", scenario.flags_for(seed));
    play(&sim.seeds, sim.trace, |seed| hedgerow_sim::run(seed, scenario), replay, add_up)
}

/// Plays seeds on all cores, or on one if they print, until the first violation.
pub(super) fn play<R: Send>(
    seeds: &Seeds,
    do_print: bool,
    run: impl Fn(u64) -> Result<R, Violation> + Sync,
    replay: impl Fn(u64) -> String,
    add_up: impl Fn(&[R]) -> String,
) -> anyhow::Result<()> {
    let runs = seeds.runs.unwrap_or(if seeds.seed.is_some() { 1 } else { RUNS_DEFAULT });
    let first = seeds.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let (next_run, outcomes) = (AtomicU64::new(0), Mutex::new((Vec::new(), Vec::new())));
    let progress = Mutex::new((!do_print).then(|| progress_bar("Simulating")));
    let work = || {
        while let Some(number) =
            Some(next_run.fetch_add(1, Ordering::Relaxed)).filter(|&it| it < runs)
        {
            let outcome = run(first.wrapping_add(number));
            let (reports, failures) =
                &mut *outcomes.lock().expect("no run panics outside the simulator");
            match outcome {
                Ok(report) => reports.push(report),
                Err(violation) => failures.push((number, violation)),
            }
            if !failures.is_empty() {
                break;
            } else if let Some(show) = &mut *progress.lock().expect("the bar does not panic") {
                show(reports.len() as u64, runs);
            }
        }
    };
    let threads =
        if do_print { 1 } else { std::thread::available_parallelism().map_or(1, NonZero::get) };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    drop(progress);

    let (reports, failures) = outcomes.into_inner().expect("no run panics outside the simulator");
    if let Some((number, violation)) = failures.into_iter().min_by_key(|failure| failure.0) {
        let seed = first.wrapping_add(number);
        say!("Seed {seed} violates {violation}");
        say!("Replay it with: hedgerow {}", replay(seed));
        bail!("the simulation found a violation");
    }
    say!("Passed {} of {runs} from seed {first}: {}", reports.len(), add_up(&reports));
    Ok(())
}
