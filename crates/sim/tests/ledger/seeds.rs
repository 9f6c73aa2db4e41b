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

#[test]
fn a_child_does_not_keep_fetching_its_shelved_parent() {
    run(1, usual()).unwrap();
}

#[test]
fn a_contest_that_keeps_leaning_is_shelved_in_the_end() {
    run(679, usual()).unwrap();
}

#[test]
fn a_payment_whose_rival_only_others_know_is_shelved_in_the_end() {
    run(1403, usual()).unwrap();
}

#[test]
fn a_payment_that_only_lacks_absent_voters_is_not_shelved() {
    run(331, usual()).unwrap();
}

#[test]
fn a_liar_that_keeps_claiming_to_be_ahead_is_not_the_only_source() {
    run(1109, usual()).unwrap();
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
