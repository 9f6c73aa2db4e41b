//! Rolling upgrades, and execution that lags behind ordering.

use hedgerow_machine::Version;
use hedgerow_replica::{Change, Fault, MemberId};
use hedgerow_sim::{Arrivals, Traffic, World};

use super::local;
use crate::common::*;

fn restart_with(world: &mut World, member: usize, release: Version) {
    world.install(member, release);
    world.start(member).unwrap();
    until(world, |world| founders(world).all(|it| is_ready(world, it)));
}

fn roll(world: &mut World, release: Version) {
    founders(world).for_each(|member| restart_with(world, member, release));
}

#[test]
fn the_version_rises_with_the_last_members_release_and_then_an_earlier_one_stops_and_says_so() {
    let mut world = started(local(3));
    founders(&world).skip(1).for_each(|it| restart_with(&mut world, it, World::NEXT_VERSION));
    world.run_for(5 * SECOND);
    assert_eq!(world.version(), Version::LATEST);
    restart_with(&mut world, 0, World::NEXT_VERSION);
    until(&mut world, |world| world.version() == World::NEXT_VERSION);
    assert_eq!(call(&mut world, 0, "INCR n"), ":1");

    world.install(0, Version::LATEST);
    let fault = world.start(0).unwrap_err();
    assert!(matches!(fault, Fault::UnknownVersion { .. }), "{fault}");
    assert!(fault.to_string().contains(&World::NEXT_VERSION.first_release()), "{fault}");
    restart_with(&mut world, 0, World::NEXT_VERSION);
    assert_eq!(call(&mut world, 0, "INCR n"), ":2");
    world.check().unwrap();
}

#[test]
fn a_hold_lets_members_go_back_and_its_release_waits_for_one_that_did_so_unseen() {
    let mut world = started(local(3));
    world.ask_for(0, Change::HoldVersion);
    until(&mut world, |world| world.epoch() == 2);
    for release in [World::NEXT_VERSION, Version::LATEST, World::NEXT_VERSION] {
        roll(&mut world, release);
        world.run_for(5 * SECOND);
        assert_eq!(world.version(), Version::LATEST);
    }

    // Its peers have last heard that it supports the next version.
    world.install(2, Version::LATEST);
    world.ask_for(0, Change::ReleaseVersion);
    world.run_for(5 * SECOND);
    assert_eq!((world.epoch(), world.version()), (3, Version::LATEST));
    restart_with(&mut world, 2, World::NEXT_VERSION);
    until(&mut world, |world| world.version() == World::NEXT_VERSION);
    world.check().unwrap();
}

#[test]
fn a_member_whose_execution_stalls_goes_on_voting() {
    let mut world = started(local(3));
    let last = founders(&world).end - 1;
    world.crash(last, POWER_LOSS);
    // Every quorum now needs its vote.
    let (stalled, start) = (1, world.now());
    world.run_for(2 * SECOND);
    world.stall_execution(stalled, 2 * SECOND);
    let mut traffic = Traffic::new(&mut world, [0], Arrivals::Poisson(100.0));
    smoothly(&mut world, &mut traffic, |world| world.now() > start + 3 * SECOND);
    let applied = |member| world.status(member).unwrap().applied;
    assert!(applied(0) > applied(stalled) + 50);
}

#[test]
fn a_member_that_is_removed_while_its_execution_lags_answers_what_it_has_delivered() {
    let mut world = started(local(5));
    world.stall_execution(4, SECOND);
    let write = send(&mut world, 4, "INCR n");
    world.run_for(100 * MS);
    world.ask_for(0, Change::Remove(MemberId(4)));
    assert_eq!(reply(&mut world, write), ":1");
    until(&mut world, |world| !world.is_up(4));
}
