use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const SMALL: Parameters = Parameters {
    k: 10,
    alpha_preference: 6,
    alpha_confidence: 8,
    beta_virtuous: 3,
    beta_rogue: 3,
    concurrent_polls: 1,
};

/// One voter for each of `votes`, and the rest of ten silent.
fn poll(votes: &str) -> Poll<char> {
    let mut poll = Poll::new(Stakes::new([1; 10]).unwrap().census());
    (0..).zip(votes.chars()).for_each(|(voter, value)| poll.answer(Voter(voter), value));
    poll
}

fn after(variant: Variant, polls: &[&str]) -> (char, bool) {
    let mut snow = Snow::new(variant, SMALL, 'a');
    polls.iter().for_each(|votes| snow.record(poll(votes)));
    (*snow.preference(), snow.decision().is_some())
}

/// What the honest nodes decide. Each Byzantine member tells every node what it wants to hear.
fn decisions(
    snow: (Variant, Parameters),
    values: u32,
    (honest, liars): (u32, u32),
    seed: u64,
) -> BTreeSet<u32> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let stakes = Stakes::new((0..honest + liars).map(|_| 1)).unwrap();
    let mut nodes = Vec::from_iter((0..honest).map(|it| Snow::new(snow.0, snow.1, it % values)));
    while nodes.iter().any(|node| node.decision().is_none()) {
        let (asker, sample) = (rng.random_range(0..nodes.len()), stakes.sample(snow.1.k, rng));
        let mut poll = Poll::new(sample.clone());
        for voter in sample.awaited() {
            if !poll.is_settled(&snow.1) {
                let node = nodes.get(voter.0 as usize).unwrap_or(&nodes[asker]);
                poll.answer(voter, *node.preference());
            }
        }
        nodes[asker].record(poll);
    }
    nodes.iter().map(|node| *node.preference()).collect()
}

#[test]
fn every_variant_brings_an_even_split_of_many_values_to_one() {
    let parameters = Parameters { beta_rogue: 20, ..SMALL };
    for variant in [Variant::Slush(100), Variant::Snowflake, Variant::Snowball] {
        for seed in 0..10 {
            let decided = decisions((variant, parameters), 2 + seed as u32 % 3, (60, 0), seed);
            assert_eq!(decided.len(), 1, "{variant:?}, seed {seed}");
        }
    }
}

#[test]
fn the_bound_is_small_only_where_liars_cannot_split_the_network() {
    let splits = |parameters| {
        let is_split =
            |&seed: &u64| decisions((Variant::Snowflake, parameters), 2, (45, 5), seed).len() > 1;
        (0..20).filter(is_split).count()
    };
    let weak = Parameters { beta_virtuous: 1, beta_rogue: 1, ..SMALL };
    assert!(splits(weak) > 0 && Risk::of(&weak, 50, 0.1).contested == 1.0);
    let strong = Parameters::default();
    assert!(splits(strong) == 0 && Risk::of(&strong, 50, 0.1).contested < 1e-6);
}

#[test]
fn a_majority_moves_the_preference_but_only_a_larger_one_extends_the_streak() {
    assert_eq!(after(Variant::Snowflake, &["bbbbb"]), ('a', false));
    assert_eq!(after(Variant::Snowflake, &["bbbbbbb"; 9]), ('b', false));
    assert_eq!(after(Variant::Snowflake, &["bbbbbbbb"; 3]), ('b', true));
}

#[test]
fn every_other_poll_ends_a_streak() {
    let win = "aaaaaaaa";
    for other in ["", "aaaaaaa", "aaaabbbbcc", "bbbbbbbb"] {
        assert_eq!(after(Variant::Snowball, &[win, win, other, win, win]), ('a', false));
    }
}

#[test]
fn snowball_keeps_its_preference_until_a_rival_has_won_more_or_is_decided() {
    let (a, b, clear_b) = ("aaaaaa", "bbbbbb", "bbbbbbbb");
    assert_eq!(after(Variant::Snowflake, &[a, a, b]), ('b', false));
    assert_eq!(after(Variant::Snowball, &[a, a, b, b]), ('a', false));
    assert_eq!(after(Variant::Snowball, &[a, a, b, b, b]), ('b', false));
    let polls = [&[a; 5][..], &[clear_b; 3], &["aaaaaaaa"; 9]].concat();
    assert_eq!(after(Variant::Snowball, &polls), ('b', true));
}

#[test]
fn a_poll_ends_once_the_rest_cannot_change_it() {
    for (votes, is_settled) in [
        ("", false),
        ("aaaaaaa", false),
        ("aaaaaaaa", true),
        ("aaaaaabbc", true),
        ("aabbccd", true),
    ] {
        assert_eq!(poll(votes).is_settled(&SMALL), is_settled, "{votes}");
    }
}

#[test]
fn votes_go_by_stake_and_count_once() {
    let (stakes, rng) = (Stakes::new([1, 90, 9]).unwrap(), &mut ChaCha8Rng::seed_from_u64(0));
    let mut votes = [0; 4];
    for _ in 0..1000 {
        let mut sample = stakes.sample(100, rng);
        for voter in [0, 1, 2, 3, 1] {
            votes[voter] += sample.take(Voter(voter as u32)).unwrap_or(0);
        }
        assert_eq!(sample.outstanding(), 0);
    }
    assert_eq!(votes.map(|votes| (votes + 500) / 1000), [1, 90, 9, 0]);
    assert!([&[][..], &[1, 0], &[u64::MAX, 1]].iter().all(|it| Stakes::new(it.to_vec()).is_none()));
}

#[test]
fn parameters_are_checked() {
    assert!([SMALL, Parameters::THESIS, Parameters::default()].iter().all(|it| it.check().is_ok()));
    for wrong in [
        Parameters { alpha_preference: 5, ..SMALL },
        Parameters { alpha_preference: 9, ..SMALL },
        Parameters { alpha_confidence: 11, ..SMALL },
        Parameters { k: 0, alpha_preference: 0, alpha_confidence: 0, ..SMALL },
        Parameters { beta_virtuous: 0, ..SMALL },
        Parameters { beta_virtuous: 4, ..SMALL },
        Parameters { concurrent_polls: 0, ..SMALL },
    ] {
        assert!(wrong.check().is_err(), "{wrong:?}");
    }
}

#[test]
fn a_silent_fifth_costs_the_polls_that_the_binomial_gives() {
    let risk = Risk::of(&Parameters::THESIS, 2000, 0.2);
    assert_eq!(risk.polls_uncontested.round(), 221.0);
    assert_eq!(risk.polls_contested.log10().round(), 26.0);
    assert_eq!(Risk::of(&Parameters::THESIS, 2000, 0.0).polls_uncontested, 11.0);
}

#[test]
fn risk_is_a_chance_that_grows_with_the_faulty_share() {
    for nodes in [1, 2, 3, 12, 125, 2000] {
        for parameters in [SMALL, Parameters::THESIS, Parameters::default()] {
            let risks = [0.0, 0.1, 0.2, 0.3, 0.49].map(|it| Risk::of(&parameters, nodes, it));
            assert!(risks.is_sorted_by_key(|risk| risk.contested), "{nodes}: {risks:?}");
            assert!(
                risks
                    .iter()
                    .all(|it| 0.0 <= it.contested && it.contested <= it.early && it.early <= 1.0)
            );
        }
    }
}
