//! HotStuff among members that lie, each in one way and at the worst moment.

use hedgerow_consensus::{CommitRule, EngineKind as Engine, Scheme};
use hedgerow_replica::{Lie, Limits};
use hedgerow_sim::{Link, Setup, Violation, World};

use crate::common::*;

const RULES: [CommitRule; 2] = [CommitRule::TwoChain, CommitRule::ThreeChain];

fn quartet() -> Setup {
    Setup { engine: Engine::HotStuff, ..Setup::local(4) }
}

/// The Byzantine member leads.
fn with_liar(setup: Setup, lies: &[Lie]) -> World {
    let mut world = started(setup);
    assert_eq!(world.leader(), Some(0));
    world.corrupt(0, lies);
    world
}

/// Through each host's proxy in turn, the Byzantine member's too, which begins by sending to the Byzantine member.
fn count_to(world: &mut World, counts: std::ops::RangeInclusive<usize>) {
    for count in counts {
        assert_eq!(call(world, count % 4, "INCR n"), format!(":{count}"));
    }
    world.check().unwrap();
}

#[test]
fn no_lie_makes_a_wrong_answer_or_holds_up_writes_for_long() {
    for (&lie, commit_rule) in Lie::ALL.iter().flat_map(|lie| RULES.map(|rule| (lie, rule))) {
        for seed in 0..4 {
            let mut world = with_liar(Setup { seed, commit_rule, ..quartet() }, &[lie]);
            world.run_for(SECOND);
            let start = world.now();
            count_to(&mut world, 1..=100);
            assert!(world.now() - start < 3 * SECOND, "{lie:?}, {seed}: {:?}", world.now() - start);
        }
    }
}

#[test]
fn real_signatures_of_both_kinds_bear_every_lie_at_once() {
    for scheme in [Scheme::Ed25519, Scheme::Bls] {
        count_to(&mut with_liar(Setup { scheme, ..quartet() }, Lie::ALL), 1..=6);
    }
}

#[test]
fn a_member_that_hides_its_certificates_from_the_leader_does_not_get_it_deposed() {
    let mut world = started(quartet());
    world.corrupt(1, &[Lie::Frame]);
    (0..50).for_each(|_| drop(call(&mut world, 1, "INCR n")));
    assert_eq!(world.leader(), Some(0));
}

/// So the checks above can fail.
#[test]
fn two_of_four_that_forge_the_same_reply_are_believed() {
    let mut world = with_liar(quartet(), &[Lie::ForgeReplies]);
    world.corrupt(1, &[Lie::ForgeReplies]);
    assert!((1..20).any(|count| call(&mut world, 0, "INCR n") != format!(":{count}")));
}

/// Each side has one honest member, a twin of each Byzantine member and so, with two Byzantine members, a quorum.
fn split_among_twins(commit_rule: CommitRule, liars: usize) -> Result<(), Violation> {
    let mut world = started(Setup { commit_rule, ..quartet() });
    let mut far_side = Vec::from_iter((0..liars).map(|liar| world.add_twin(liar)));
    far_side.push(3);
    for (one, other) in (0..world.hosts()).flat_map(|one| (0..one).map(move |other| (one, other))) {
        if far_side.contains(&one) != far_side.contains(&other) {
            world.set_link(one, other, Link::CUT);
            world.set_link(other, one, Link::CUT);
        }
    }
    world.run_for(2 * SECOND);
    assert_eq!(call(&mut world, 2, "SET key near"), "+OK");
    assert_eq!(call(&mut world, 3, "SET key far") == "+OK", liars > 1);
    world.check()
}

#[test]
fn one_pair_of_twins_cannot_fork_four_members_and_the_checker_reports_that_two_can() {
    for rule in RULES {
        assert_eq!(split_among_twins(rule, 1), Ok(()));
        assert!(matches!(split_among_twins(rule, 2), Err(Violation::Agreement(_))), "{rule}");
    }
}

/// Member 3 logs the twin's batches under the numbers for which the others then certify their own.
#[test]
fn a_member_that_was_given_other_batches_replaces_them_for_good() {
    let mut world = started(quartet());
    let twin = world.add_twin(0);
    for (one, other) in [(0, 3), (twin, 1), (twin, 2), (twin, 0)] {
        world.set_link(one, other, Link::CUT);
    }
    world.set_links_of(3, Link::default());
    world.set_link(0, 3, Link::CUT);
    send(&mut world, 3, "APPEND key twin");
    send(&mut world, 0, "APPEND key first");
    world.run_for(5 * SECOND);
    for _ in 0..2 {
        let applied = [1, 2, 3].map(|member| world.status(member).unwrap().applied);
        assert!(applied == [applied[0]; 3] && world.check().is_ok(), "{applied:?}");
        world.crash(3, POWER_LOSS);
        world.start(3).unwrap();
        assert_eq!(call(&mut world, 3, "STRLEN key"), ":9");
        world.run_for(SECOND);
    }
}

#[test]
fn two_conflicting_messages_are_kept_across_checkpoints_and_restarts() {
    let mut world = with_liar(with_frequent_checkpoints(quartet()), &[Lie::Equivocate]);
    let witness =
        |world: &World| (1..4).find(|&it| !world.status(it).unwrap().equivocations.is_empty());
    let mut count = 0;
    while witness(&world).is_none() {
        count += 1;
        assert!(call(&mut world, 0, "INCR n") == format!(":{count}") && count < 2000);
        world.crash(0, POWER_LOSS);
        world.start(0).unwrap();
    }
    let witness = witness(&world).unwrap();
    count_to(&mut world, count + 1..=count + 100);
    world.crash(witness, POWER_LOSS);
    world.start(witness).unwrap();
    let culprits = world.status(witness).unwrap().equivocations.into_iter().map(|it| it.culprit.0);
    assert_eq!(Vec::from_iter(culprits), [0]);
}

#[test]
fn a_leader_that_forges_the_time_expires_no_key_early_or_late() {
    for seed in 0..6 {
        let mut world = with_liar(Setup { seed, ..quartet() }, &[Lie::ForgeTime]);
        world.run_for(5 * SECOND);
        call(&mut world, 1, "SET key value PX 4000");
        assert_ne!(world.leader(), Some(0));
        world.run_for(3900 * MS);
        assert_eq!(call(&mut world, 1, "GET key"), "$5 value");
        world.run_for(200 * MS);
        assert_eq!(call(&mut world, 1, "GET key"), "$-1");
    }
}

#[test]
fn a_forged_copy_is_thrown_away_and_a_true_one_taken() {
    let setup = with_frequent_checkpoints(quartet());
    let mut world =
        started(Setup { limits: Limits { chunk_bytes: 1 << 20, ..setup.limits }, ..setup });
    world.crash(3, POWER_LOSS);
    call(&mut world, 1, "SET key precious");
    (0..150).for_each(|_| drop(call(&mut world, 1, "INCR n")));
    world.corrupt(0, &[Lie::ForgeHistory]);
    [1, 2].into_iter().for_each(|honest| world.set_link(honest, 3, Link::CUT));
    world.start(3).unwrap();
    let (loaded, end, mut has_copied) =
        (world.snapshots_loaded(), world.now() + 20 * SECOND, false);
    while world.now() < end {
        world.run_for(MS / 5);
        has_copied |= world.has_snapshot_work(3);
    }
    assert!(has_copied && world.snapshots_loaded() == loaded);

    world.set_links_of(3, Link::default());
    world.run_for(20 * SECOND);
    world.crash(0, POWER_LOSS);
    world.crash(1, POWER_LOSS);
    world.start(1).unwrap();
    assert_eq!(call(&mut world, 3, "MGET key n"), "*2 $8 precious $3 150");
    assert!(world.status(3).unwrap().ready && world.check().is_ok());
}

#[test]
fn damaged_and_replayed_messages_are_counted() {
    let mut world = with_liar(quartet(), &[Lie::Garble]);
    count_to(&mut world, 1..=100);
    world.run_for(10 * SECOND);
    assert!((1..4).all(|member| world.status(member).unwrap().dropped > 0));
}

/// A timer that went on doubling through the outage would take as long again to run out.
#[test]
fn commits_resume_at_once_after_half_an_hour_without_a_quorum_and_large_values_pass_slow_links() {
    for commit_rule in RULES {
        let (latency, bandwidth) = (40 * MS, Some(1_250_000));
        let mut world = started(Setup { commit_rule, latency, bandwidth, ..quartet() });
        world.run_for(2 * SECOND);
        count_to(&mut world, 1..=4);
        send(&mut world, 2, "SET key pending");
        world.run_for(200 * MS);
        [0, 1].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
        world.run_for(1800 * SECOND);
        [0, 1].into_iter().for_each(|member| world.start(member).unwrap());
        let back = world.now();
        count_to(&mut world, 5..=5);
        assert!(world.now() - back < 3 * SECOND, "{:?}", world.now() - back);

        let write = format!("*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n$500000\r\n{}\r", "x".repeat(500_000));
        let began = world.now();
        (0..8).for_each(|at| assert_eq!(call(&mut world, at % 4, &write), "+OK"));
        assert!(world.now() - began < 45 * SECOND, "repeated answers clog the links");
        assert!((0..4).all(|member| world.status(member).unwrap().equivocations.is_empty()));
        world.check().unwrap();
    }
}

/// Its peers would report that lane, and each member would take that for proof that it has lost data.
#[test]
fn another_engines_message_about_lanes_that_do_not_exist_stops_nobody() {
    const HEAD_OF_RABIAS_OFFER: [u8; 4] = [1, 0, 2, 0];
    let mut world = started(quartet());
    let (incarnation, height, is_certified) = (2, 1, 0);
    let entries = (0..4).flat_map(|member| [member, incarnation, height, is_certified]);
    let offer = Vec::from_iter(HEAD_OF_RABIAS_OFFER.into_iter().chain([4]).chain(entries));
    (0..3).for_each(|member| world.forge(3, member, offer.clone()));
    world.run_for(3 * SECOND);
    world.check().unwrap();
    assert_eq!(call(&mut world, 0, "INCR n"), ":1");
}

/// It may be alone in holding that proof, and its peers could then never follow it.
#[test]
fn no_checkpoint_is_saved_before_the_log_has_the_proof_of_its_last_decision() {
    let limits = Limits { check_interval: 2 * SECOND, ..quartet().limits };
    let mut world = started(Setup { limits, ..quartet() });
    world.set_log_stuck(3, true);
    let stuck_at = world.status(3).unwrap().applied;
    assert_eq!(call(&mut world, 0, "INCR n"), ":1");
    world.run_for(3 * SECOND);
    let status = world.status(3).unwrap();
    assert!(status.applied > stuck_at && status.is_checkpointing, "{status:?}");
    assert!(status.checkpointed <= stuck_at, "{status:?}");
}

/// A check's own blocks outweigh so small a window, and must not make members drop what they have just signed.
#[test]
fn a_member_gets_its_snapshot_and_the_cluster_comes_to_rest_however_small_the_lanes_window() {
    let setup = Setup { members: 7, commit_rule: CommitRule::ThreeChain, ..quartet() };
    let limits = Limits { lane_window_bytes: 30, checkpoint_bytes: 40 << 10, ..setup.limits };
    let mut world = started(Setup { limits, ..setup });
    world.crash(6, POWER_LOSS);
    count_to(&mut world, 1..=100);
    let loaded = world.snapshots_loaded();
    world.start(6).unwrap();
    until(&mut world, |world| is_ready(world, 6) && world.disks_idle_for() > 10 * SECOND);
    assert!(world.snapshots_loaded() > loaded);
}
