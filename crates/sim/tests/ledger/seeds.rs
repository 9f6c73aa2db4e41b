//! Random runs, and that their checkers can fail.

use hedgerow_consensus::snow::Parameters;
use hedgerow_sim::Violation;
use hedgerow_sim::ledger::{Scenario, run, survey};

use super::*;

fn usual() -> Scenario {
    Scenario { parameters: Parameters::default(), faulty: 0.1 }
}

#[test]
fn a_seed_passes_and_plays_the_same_again() {
    let report = run(0, usual()).unwrap();
    assert!(report.payments > 0 && report.contests_won > 0);
    assert_eq!(run(0, usual()), Ok(report));
}

/// Each once stalled: on a shelved parent, a contest that kept leaning, a rival that only others
/// knew, absent voters, and a liar that claimed to be ahead.
#[test]
fn seeds_that_once_failed_pass() {
    for seed in [1, 679, 1403, 331, 1109] {
        assert_eq!(run(seed, usual()).err(), None, "seed {seed}");
    }
}

#[test]
fn weak_parameters_let_honest_nodes_accept_rivals() {
    let parameters = Parameters {
        k: 3,
        alpha_preference: 2,
        alpha_confidence: 2,
        beta_virtuous: 1,
        beta_rogue: 2,
        ..usual().parameters
    };
    let violation = (0..10).find_map(|seed| run(seed, Scenario { parameters, ..usual() }).err());
    assert!(matches!(violation, Some(Violation::Agreement(_))), "{violation:?}");
}

#[test]
fn a_payment_that_the_checker_was_not_told_of_counts_as_forged() {
    let (mut world, mut payer, coins) = start();
    world.submit(0, &payer.pay(&[&coins[0]]));
    world.run_for(SECOND);
    assert!(matches!(world.check(), Err(Violation::Invariant(_))));
}

#[test]
fn double_spends_do_not_slow_honest_payments_among_cities() {
    let median = |double_spends| {
        let mut latencies = survey(20, double_spends, 0).unwrap().latencies;
        latencies.sort();
        latencies[latencies.len() / 2]
    };
    let (calm, beset) = (median(0.0), median(0.25));
    assert!(calm < 1350 * MILLISECOND && beset < calm.mul_f64(1.2), "{calm:?} and {beset:?}");
}
