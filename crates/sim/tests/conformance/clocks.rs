//! Wall clocks that are wrong or step, and links that are very slow.

use std::time::Duration;

use hedgerow_replica::{Change};
use hedgerow_sim::{Arrivals, Crash, Link, Traffic, World};

use super::local;
use crate::common::*;

const MINUTE: i64 = 60_000_000;
const DAY: i64 = 86_400_000_000;
const KILL: Crash = Crash { disk_steps: 0, loses_power: false };

fn set_all_clocks(world: &mut World, skew: i64) {
    founders(world).for_each(|member| world.set_clock_skew(member, skew));
}

/// Takes a lock for ten seconds, lets `harm` happen, and returns for how long the lock was held.
fn life_of_a_lock(world: &mut World, harm: impl FnOnce(&mut World)) -> Duration {
    let asked = world.now();
    assert_eq!(call(world, 0, "SET lock holder NX PX 10000"), "+OK");
    harm(world);
    while call(world, 0, "EXISTS lock") != ":0" {
        world.run_for(20 * MS);
        assert!(world.now() - asked < 100 * SECOND, "it never expires");
    }
    world.check().unwrap();
    world.now() - asked
}

fn assert_about(life: Duration, expected: Duration) {
    assert!((expected..expected + 100 * MS).contains(&life), "{life:?}");
}

/// In seconds.
fn date(world: &mut World) -> i64 {
    call(world, 0, "TIME").split(' ').nth(2).unwrap().parse().unwrap()
}

#[test]
fn a_slow_clock_is_named_and_ends_no_lock_early_when_another_member_returns() {
    let mut world = started(local(3));
    world.set_clock_skew(2, -MINUTE);
    world.crash(1, KILL);
    world.run_for(12 * SECOND);
    let skew = world.status(0).unwrap().members[2].clock_skew_micros;
    assert!(skew.abs_diff(-MINUTE) < 1000, "{skew}");
    assert_about(life_of_a_lock(&mut world, |world| world.start(1).unwrap()), 10 * SECOND);
}

#[test]
fn clocks_that_all_jump_and_return_move_neither_a_deadline_nor_the_date() {
    let mut world = started(local(3));
    let before = date(&mut world);
    for skew in [DAY, -DAY] {
        let life = life_of_a_lock(&mut world, |world| {
            set_all_clocks(world, skew);
            world.run_for(3 * SECOND);
            set_all_clocks(world, 0);
        });
        assert_about(life, 10 * SECOND);
    }
    assert_eq!(date(&mut world), before + 20);
}

#[test]
fn the_date_follows_clocks_that_stay_stepped_and_durations_do_not() {
    let mut world = started(local(3));
    let before = date(&mut world);
    call(&mut world, 0, "SET session value EX 3600");
    set_all_clocks(&mut world, DAY);
    world.run_for(11 * SECOND + 100 * MS);
    let now = date(&mut world);
    assert_eq!(now, before + 86_400 + 11);
    assert_eq!(call(&mut world, 0, "TTL session"), ":3589");
    assert!(world.status(0).unwrap().members.iter().all(|it| it.clock_skew_micros.abs() < 2000));

    call(&mut world, 0, &format!("SET dated value EXAT {}", now + 100));
    assert_eq!(call(&mut world, 0, "EXPIRETIME dated"), format!(":{}", now + 100));
    assert_eq!(call(&mut world, 0, "TTL dated"), ":100");
    call(&mut world, 0, "SET ancient value PXAT 1");
    world.run_for(SECOND);
    let applied = world.status(0).unwrap().applied;
    world.run_for(SECOND);
    assert_eq!(world.status(0).unwrap().applied, applied, "it keeps trying to expire a key");
    let now = date(&mut world);
    assert!(call(&mut world, 0, "XADD stream * field value").contains(&format!(" {now}")));
}

#[test]
fn time_while_all_are_down_is_counted_by_machines_that_have_stayed_up() {
    for rebooted in [0, 1] {
        let mut world = started(local(3));
        let life = life_of_a_lock(&mut world, |world| {
            founders(world).for_each(|it| world.crash(it, if it < rebooted { POWER_LOSS } else { KILL }));
            set_all_clocks(world, DAY);
            world.run_for(4 * SECOND);
            founders(world).for_each(|member| world.start(member).unwrap());
        });
        assert_about(life, 10 * SECOND);
    }
}

#[test]
fn after_all_machines_have_rebooted_one_wrong_clock_ends_no_lock_and_a_steady_error_is_no_advance() {
    let mut world = started(local(3));
    set_all_clocks(&mut world, MINUTE);
    world.run_for(SECOND);
    let life = life_of_a_lock(&mut world, |world| {
        founders(world).for_each(|member| world.crash(member, POWER_LOSS));
        world.set_clock_skew(0, DAY);
        world.run_for(4 * SECOND);
        founders(world).for_each(|member| world.start(member).unwrap());
    });
    assert_about(life, 10 * SECOND);
}

#[test]
fn expiry_goes_on_after_all_machines_have_rebooted_into_the_past() {
    let mut world = started(local(3));
    founders(&world).for_each(|member| world.crash(member, POWER_LOSS));
    set_all_clocks(&mut world, -DAY);
    founders(&world).for_each(|member| world.start(member).unwrap());
    world.run_for(SECOND);
    assert_about(life_of_a_lock(&mut world, |_| {}), 10 * SECOND);
}

#[test]
fn a_cluster_whose_links_take_four_seconds_each_way_answers() {
    let mut world = started(local(3));
    let slow = Link { delay: 4 * SECOND, ..Link::default() };
    founders(&world).for_each(|member| world.set_links_of(member, slow));
    founders(&world).for_each(|member| world.crash(member, KILL));
    founders(&world).for_each(|member| world.start(member).unwrap());
    world.run_for(60 * SECOND);
    assert!((0..4).any(|_| call(&mut world, 0, "SET key value") == "+OK"));
}

#[test]
fn a_slow_link_that_pauses_for_a_round_trip_costs_no_quorum() {
    let mut world = started(local(3));
    let slow = Link { delay: 1300 * MS, ..Link::default() };
    founders(&world).for_each(|member| world.set_links_of(member, slow));
    world.run_for(20 * SECOND);
    world.set_links_of(0, Link { delay: 3900 * MS, ..slow });
    for _ in 0..100 {
        world.run_for(100 * MS);
        assert!(world.status(0).unwrap().has_quorum);
    }
}

#[test]
fn a_learner_gets_its_vote_over_slow_links_while_writes_go_on() {
    let mut world = started(local(3));
    let new = world.add_host();
    world.ask_for(0, Change::Add(World::contact(new)));
    world.set_links_of(new, Link { delay: 1300 * MS, ..Link::default() });
    world.start(new).unwrap();
    let mut traffic = Traffic::new(&mut world, [0], Arrivals::Poisson(20.0));
    while !world.status(0).unwrap().members.get(new).is_some_and(|it| it.is_voter) {
        traffic.run(&mut world, 100 * MS);
        assert!(world.now() < 100 * SECOND, "it never gets its vote");
    }
}
