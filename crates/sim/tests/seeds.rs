//! A quick share of the seeds, and proof that the simulator can fail.

use hedgerow_consensus::EngineKind as Engine;
use hedgerow_sim::{Bug, Report, Scenario, Violation, run};

fn under(engine: Engine) -> Scenario {
    Scenario { engine, ..Scenario::default() }
}

fn passes(scenario: Scenario, seeds: impl IntoIterator<Item = u64>) -> Vec<Report> {
    let play = |seed| {
        run(seed, scenario).unwrap_or_else(|violation| {
            panic!("{violation}\nreplay with: hedgerow sim {}", scenario.flags_for(seed));
        })
    };
    seeds.into_iter().map(play).collect()
}

fn passes_and_does_enough(scenario: Scenario) {
    let reports = passes(scenario, 0..40);
    let exceeds = |what, least, of: fn(&Report) -> u64| {
        let sum: u64 = reports.iter().map(of).sum();
        assert!(sum > least, "only {sum} {what}");
    };
    exceeds("operations", 3_000, |it| it.operations as u64);
    exceeds("snapshots", 60, |it| it.snapshots_loaded);
    exceeds("changes", 30, |it| it.changes.into());
    exceeds("slow replies", 300, |it| it.slow_replies);
    exceeds("disk faults", 30, |it| it.disk_faults);
    if scenario.engine != Engine::HotStuff {
        exceeds("rejoins", 3, |it| it.rejoins);
    }
    exceeds("upgrades", 0, |it| it.has_upgraded.into());
    exceeds("rollbacks", 0, |it| it.rollbacks.into());
}

#[test]
fn quepaxa_passes() {
    passes_and_does_enough(under(Engine::QuePaxa));
}

#[test]
fn racs_passes() {
    passes_and_does_enough(under(Engine::Racs));
}

#[test]
fn rabia_passes() {
    passes_and_does_enough(under(Engine::Rabia));
}

#[test]
fn hotstuff_passes_among_liars() {
    passes_and_does_enough(under(Engine::HotStuff));
}

#[test]
fn runs_that_switch_engines_pass() {
    passes_and_does_enough(Scenario { switches_engines: true, ..Scenario::default() });
}

#[test]
fn etcd_clients_pass_under_every_crash_tolerant_engine() {
    passes(
        Scenario { switches_engines: true, has_etcd_clients: true, ..Scenario::default() },
        0..20,
    );
}

#[test]
fn a_seed_decides_the_whole_trace() {
    let scenario = Scenario { switches_engines: true, ..Scenario::default() };
    let traces = || Vec::from_iter((0..5).map(|seed| run(seed, scenario).unwrap().trace));
    let mut first = traces();
    assert_eq!(first, traces());
    first.dedup();
    assert_eq!(first.len(), 5);
}

fn first_violation(engine: Engine, bug: Bug) -> Violation {
    let scenario = Scenario { bug: Some(bug), ..under(engine) };
    (0..2000).find_map(|seed| run(seed, scenario).err()).expect("the bug goes unnoticed")
}

#[test]
fn a_reply_before_its_sync_is_caught() {
    for &engine in Engine::CRASH_TOLERANT {
        // A forgotten vote can also stall a cluster, which would not show that wrong results are noticed.
        let planted = Scenario { bug: Some(Bug::ReplyBeforeSync), ..under(engine) };
        let is_caught = |seed| match run(seed, planted) {
            Err(Violation::Progress(_)) => {
                passes(under(engine), [seed]);
                false
            }
            outcome => outcome.is_err(),
        };
        assert!((0..2000).any(is_caught), "{engine}: the bug goes unnoticed");
    }
}

#[test]
fn a_reused_top_priority_is_caught() {
    let violation = first_violation(Engine::QuePaxa, Bug::ReusedTopPriority);
    assert!(!matches!(violation, Violation::Progress(_)));
}

#[test]
fn a_half_commit_is_caught() {
    let violation = first_violation(Engine::QuePaxa, Bug::HalfCommit);
    assert!(!matches!(violation, Violation::Progress(_)), "{violation}");
}

#[test]
fn a_repair_that_mixes_two_positions_is_caught() {
    let violation = first_violation(Engine::QuePaxa, Bug::MixedRepair);
    assert!(!matches!(violation, Violation::Progress(_)), "{violation}");
}

#[test]
fn a_read_without_a_barrier_is_caught() {
    for &engine in Engine::CRASH_TOLERANT {
        let violation = first_violation(engine, Bug::ReadWithoutBarrier);
        assert!(matches!(violation, Violation::Linearizability(_)), "{engine}: {violation}");
    }
}

#[test]
fn a_steady_clock_that_follows_the_wall_clock_or_misses_a_reboot_is_caught() {
    for bug in [Bug::WallClockAsUptime, Bug::UnnoticedReboot] {
        for engine in [Engine::QuePaxa, Engine::HotStuff] {
            let violation = first_violation(engine, bug);
            assert!(matches!(violation, Violation::Time(_)), "{bug}, {engine}: {violation}");
        }
    }
}

#[test]
fn a_version_that_rises_beyond_a_members_release_is_caught() {
    for engine in [Engine::QuePaxa, Engine::HotStuff] {
        let violation = first_violation(engine, Bug::OverstatedVersion);
        assert!(matches!(violation, Violation::Version(_)), "{engine}: {violation}");
    }
}
