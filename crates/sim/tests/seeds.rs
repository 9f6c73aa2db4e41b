//! A quick share of the seeds, and proof that the simulator can fail.

use hedgerow_sim::{Bug, Violation, run};

fn passes(seeds: impl Iterator<Item = u64>) {
    let (mut operations, mut snapshots_loaded, mut changes) = (0, 0, 0);
    for seed in seeds {
        let report = run(seed, None, false).unwrap_or_else(|violation| {
            panic!("{violation}\nreplay with: hedgerow sim --seed {seed}");
        });
        operations += report.operations;
        snapshots_loaded += report.snapshots_loaded;
        changes += report.changes;
    }
    assert!(
        operations > 5_000 && snapshots_loaded > 100 && changes > 50,
        "the runs did too little"
    );
}

#[test]
fn even_seeds_pass() {
    passes((0..120).step_by(2));
}

#[test]
fn odd_seeds_pass() {
    passes((1..120).step_by(2));
}

/// Members kept asking for audits, each of which wiped out the findings of the one before.
#[test]
fn a_seed_that_once_failed_passes() {
    run(26, None, false).unwrap();
}

#[test]
fn a_seed_decides_the_whole_trace() {
    let traces = || Vec::from_iter((0..5).map(|seed| run(seed, None, false).unwrap().trace));
    let mut first = traces();
    assert_eq!(first, traces());
    first.dedup();
    assert_eq!(first.len(), 5);
}

fn first_violation(bug: Bug) -> Violation {
    (0..2000).find_map(|seed| run(seed, Some(bug), false).err()).expect("the bug goes unnoticed")
}

#[test]
fn a_reply_before_its_sync_is_caught() {
    assert!(!matches!(first_violation(Bug::ReplyBeforeSync), Violation::Progress(_)));
}

#[test]
fn a_reused_top_priority_is_caught() {
    assert!(!matches!(first_violation(Bug::ReusedTopPriority), Violation::Progress(_)));
}

#[test]
fn a_read_without_a_barrier_is_caught() {
    assert!(matches!(first_violation(Bug::ReadWithoutBarrier), Violation::Linearizability(_)));
}
