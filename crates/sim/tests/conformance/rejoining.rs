//! Members that have lost their data, and come back by themselves.

use hedgerow_disk::Directory;
use hedgerow_replica::{Change, Fault, MemberId};
use hedgerow_sim::{Link, World};

use super::local;
use crate::common::*;

fn erase(world: &mut World, member: usize) {
    world.crash(member, POWER_LOSS);
    world.wipe(member);
    world.start(member).unwrap();
}

fn until_rejoined(world: &mut World, member: usize) {
    until(world, |world| world.has_rejoined(member) && is_ready(world, member));
}

fn is_rejoining(world: &World, member: usize) -> bool {
    world.status(member).unwrap().is_rejoining
}

#[test]
fn every_member_in_turn_loses_its_data_in_every_way_and_comes_back() {
    let mut world = started(local(3));
    for turn in 0..12 {
        let (member, other) = (turn % 3, (turn + 1) % 3);
        let snapshot = world.copy_of_disk(member);
        assert_eq!(call(&mut world, member, "INCR n"), format!(":{}", turn + 1));
        world.run_for(SECOND);
        call(&mut world, other, "SET marks logged");
        world.crash(member, POWER_LOSS);
        match turn % 4 {
            0 => world.wipe(member),
            1 => world.roll_back(member, snapshot),
            way => world.ruin(member, way == 2),
        }
        world.start(member).unwrap();
        until_rejoined(&mut world, member);
    }
    world.check().unwrap();
}

#[test]
fn two_erased_members_of_three_never_make_a_quorum_and_those_of_five_come_back() {
    let mut world = started(local(3));
    [0, 1].into_iter().for_each(|member| erase(&mut world, member));
    world.run_for(30 * SECOND);
    assert!(is_rejoining(&world, 0) && is_rejoining(&world, 1) && world.epoch() == 1);
    assert!(founders(&world).all(|it| call(&mut world, it, "INCR n").starts_with("-CLUSTERDOWN")));

    let mut world = started(local(5));
    call(&mut world, 0, "INCR n");
    [0, 1].into_iter().for_each(|member| erase(&mut world, member));
    [0, 1].into_iter().for_each(|member| until_rejoined(&mut world, member));
    [2, 3].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
    assert_eq!(call(&mut world, 0, "INCR n"), ":2");
    world.check().unwrap();
}

#[test]
fn a_member_that_was_removed_never_rejoins() {
    let mut world = started(local(3));
    world.crash(2, POWER_LOSS);
    world.ask_for(0, Change::Remove(MemberId(2)));
    until(&mut world, |world| world.epoch() == 2);
    world.run_for(SECOND);
    erase(&mut world, 2);
    world.run_for(10 * SECOND);
    assert!(!is_ready(&world, 2) && world.members() == [0, 1] && world.epoch() == 2);
}

#[test]
fn a_member_with_a_damaged_log_keeps_its_files_until_it_is_admitted_and_fetches_only_what_it_lacks() {
    let mut world = started(local(3));
    let value = "x".repeat(1000);
    (0..1000).for_each(|key| drop(call(&mut world, 0, &format!("SET key{key} {value}"))));
    world.run_for(world.setup().limits.checkpoint_interval + SECOND);
    call(&mut world, 0, "SET needle in-a-frame");
    call(&mut world, 0, "SET later frame");
    world.run_for(SECOND);
    [0, 1].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
    rot(world.disk(0), ".log", b"in-a-frame");
    let before = world.disk(0).list().unwrap();
    world.start(0).unwrap();
    world.run_for(10 * SECOND);
    assert!(is_rejoining(&world, 0) && world.disk(0).list().unwrap() == before);

    let sent = world.bytes_sent();
    world.start(1).unwrap();
    until(&mut world, |world| is_ready(world, 0));
    assert!(world.bytes_sent() - sent < 200_000, "{}", world.bytes_sent() - sent);
    assert_eq!(call(&mut world, 0, "GET needle"), "$10 in-a-frame");
    world.check().unwrap();
}

#[test]
fn a_member_that_has_missed_the_rejoining_of_all_its_peers_catches_up_from_them() {
    let mut world = started(local(5));
    call(&mut world, 4, "INCR n");
    world.set_links_of(4, Link::CUT);
    for member in 0..4 {
        erase(&mut world, member);
        until_rejoined(&mut world, member);
    }
    call(&mut world, 0, "INCR n");
    world.set_links_of(4, Link::default());
    until(&mut world, |world| is_ready(world, 4) && world.status(4).unwrap().epoch == 9);
    assert_eq!(call(&mut world, 4, "INCR n"), ":3");
    world.check().unwrap();
}

#[test]
fn a_start_that_is_cut_short_at_any_step_of_giving_up_the_old_files_is_finished_by_the_next() {
    for steps in 0..40 {
        let mut world = started(local(3));
        call(&mut world, 0, "INCR n");
        world.crash(0, POWER_LOSS);
        world.ruin(0, true);
        world.start(0).unwrap();
        world.disk(0).fail_after(Some(steps));
        world.run_for(3 * SECOND);
        world.crash(0, POWER_LOSS);
        world.start(0).unwrap();
        until_rejoined(&mut world, 0);
        assert_eq!(call(&mut world, 0, "INCR n"), ":2");
    }
}

#[test]
fn a_member_that_was_rolled_back_and_has_gone_on_in_a_fork_keeps_its_data() {
    let mut world = started(local(3));
    world.run_for(5 * SECOND);
    let (snapshot, unaware) = (world.copy_of_disk(0), world.copy_of_disk(2));
    world.crash(2, POWER_LOSS);
    call(&mut world, 0, "SET history true");
    world.run_for(SECOND);
    [0, 1].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
    *world.disk(0) = snapshot;
    [0, 2].into_iter().for_each(|member| world.start(member).unwrap());
    (0..20).for_each(|_| drop(call(&mut world, 0, "INCR only-here")));
    // The others could now make a quorum that knows of no fork.
    world.crash(2, POWER_LOSS);
    *world.disk(2) = unaware;
    world.set_link(0, 2, Link::CUT);
    world.set_link(2, 0, Link::CUT);
    [1, 2].into_iter().for_each(|member| world.start(member).unwrap());
    world.run_for(10 * SECOND);
    assert!(!world.is_up(0) && matches!(world.start(0), Err(Fault::Forked(_))));
    world.ruin(0, true);
    assert!(matches!(world.start(0), Err(Fault::Forked(_))));
}
