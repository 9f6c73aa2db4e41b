use std::io::IsTerminal;
use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{bail, ensure};
use hedgerow::Engine;
use hedgerow_sim::{Report, Scenario, Violation};

use super::say;
use crate::arguments::Sim;

const RUNS_DEFAULT: u64 = 100;

#[derive(Default)]
struct Tally {
    passed: u64,
    operations: usize,
    snapshots_loaded: u64,
    changes: u32,
    /// The traces' digests, added up so that the order of finishing does not matter.
    trace: u64,
    /// The failure of the earliest run, and that run's number.
    failure: Option<(u64, Violation)>,
}

impl Tally {
    fn add(&mut self, run: u64, outcome: Result<Report, Violation>) {
        match outcome {
            Ok(report) => {
                self.passed += 1;
                self.operations += report.operations;
                self.snapshots_loaded += report.snapshots_loaded;
                self.changes += report.changes;
                self.trace = self.trace.wrapping_add(report.trace);
            }
            Err(_) if self.failure.as_ref().is_some_and(|(earlier, _)| *earlier < run) => {}
            Err(violation) => self.failure = Some((run, violation)),
        }
    }
}

pub(crate) fn run(sim: &Sim) -> anyhow::Result<()> {
    let runs = sim.runs.unwrap_or(if sim.seed.is_some() { 1 } else { RUNS_DEFAULT });
    let first = sim.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let is_signed = sim.engine == Engine::HotStuff;
    ensure!(!(is_signed && sim.switch_engines), "no cluster changes to or from hotstuff");
    ensure!(
        is_signed || (sim.commit_rule.is_none() && sim.liars.is_none()),
        "--commit-rule and --liars are only for --engine hotstuff"
    );
    let (next_run, tally) = (AtomicU64::new(0), Mutex::new(Tally::default()));
    let shows_progress = std::io::stderr().is_terminal() && !sim.trace;
    let scenario = Scenario {
        engine: sim.engine,
        switches_engines: sim.switch_engines,
        members: sim.members.map(usize::from),
        commit_rule: sim.commit_rule,
        liars: sim.liars.map(usize::from),
        bug: sim.plant,
        prints_trace: sim.trace,
    };
    let work = || loop {
        let run = next_run.fetch_add(1, Ordering::Relaxed);
        if run >= runs {
            break;
        }
        let outcome = hedgerow_sim::run(first.wrapping_add(run), scenario);
        let mut tally = tally.lock().expect("no run panics outside the simulator");
        tally.add(run, outcome);
        if tally.failure.is_some() {
            break;
        }
        if shows_progress {
            eprint!("{} of {runs}\r", tally.passed);
        }
    };
    let threads =
        if sim.trace { 1 } else { std::thread::available_parallelism().map_or(1, NonZero::get) };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));

    let Tally { passed, operations, snapshots_loaded, changes, trace, failure } =
        tally.into_inner()?;
    if let Some((run, violation)) = failure {
        let seed = first.wrapping_add(run);
        say!("Seed {seed} violates {violation}");
        say!("Replay it with: hedgerow sim {}", scenario.flags_for(seed));
        bail!("the simulation found a violation");
    }
    say!(
        "Passed {passed} of {runs} from seed {first}: {operations} operations, \
         {snapshots_loaded} snapshots loaded, {changes} changes of epoch, trace {trace:016x}"
    );
    Ok(())
}
