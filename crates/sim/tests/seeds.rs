//! A quick share of the seeds, and proof that the simulator can fail.

use hedgerow::{CommitRule, Engine};
use hedgerow_sim::{Bug, Scenario, Violation, run};

fn under(engine: Engine) -> Scenario {
    Scenario { engine, ..Scenario::default() }
}

fn passes(scenario: Scenario, seeds: impl IntoIterator<Item = u64>) -> (usize, u64, u32) {
    let (mut operations, mut snapshots_loaded, mut changes) = (0, 0, 0);
    for seed in seeds {
        let report = run(seed, scenario).unwrap_or_else(|violation| {
            panic!("{violation}\nreplay with: hedgerow sim {}", scenario.flags_for(seed));
        });
        operations += report.operations;
        snapshots_loaded += report.snapshots_loaded;
        changes += report.changes;
    }
    (operations, snapshots_loaded, changes)
}

fn passes_and_does_enough(scenario: Scenario) {
    let done @ (operations, snapshots_loaded, changes) = passes(scenario, 0..40);
    assert!(operations > 3_000 && snapshots_loaded > 60 && changes > 30, "{done:?}");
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
fn seeds_that_once_failed_pass() {
    // A motion for an audit that came too late for one called for the next, without end.
    passes(Scenario { liars: Some(0), ..under(Engine::HotStuff) }, [38]);
    // A liar showed the next lineup to a member that needed a copy from the epoch before.
    passes(under(Engine::HotStuff), [28]);
    // A member whose peers were gone for good synced each time that it repeated its fallback.
    passes(under(Engine::Racs), [97]);
    // A fetch waited for a round that had been measured across a pause.
    passes(Scenario { members: Some(3), ..under(Engine::Racs) }, [9137]);
    // The one member that had ended an epoch saved a checkpoint before its log had the proof.
    passes(Scenario { members: Some(5), ..under(Engine::HotStuff) }, [20131]);
    let signed = |members, rule| Scenario {
        members: Some(members),
        commit_rule: Some(rule),
        ..under(Engine::HotStuff)
    };
    // An audit's own blocks outweighed what was kept for a copy, so each called for the next.
    passes(signed(7, CommitRule::ThreeChain), [5519]);
    // The checker blamed a member that had just been removed, a liar's own writes, and two faults among five.
    passes(signed(5, CommitRule::ThreeChain), [6631]);
    passes(signed(5, CommitRule::TwoChain), [6841, 7721]);
    // It healed a majority of the members that there were before a late change.
    passes(signed(5, CommitRule::TwoChain), [303]);
    passes(signed(7, CommitRule::ThreeChain), [429]);
    // So many reads overlapped that the search for an order never ended.
    passes(Scenario { switches_engines: true, ..Scenario::default() }, [58]);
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
        let violation = first_violation(engine, Bug::ReplyBeforeSync);
        assert!(!matches!(violation, Violation::Progress(_)), "{engine}: {violation}");
    }
}

#[test]
fn a_reused_top_priority_is_caught() {
    let violation = first_violation(Engine::QuePaxa, Bug::ReusedTopPriority);
    assert!(!matches!(violation, Violation::Progress(_)));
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
