//! Founding, and volumes that go back to a snapshot.

use hedgerow_consensus::{EngineKind as Engine};
use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{Change, Fault};
use hedgerow_sim::World;

use super::local;
use crate::common::*;

/// Member 0 forgets 50 acknowledged writes, which member 2 has missed too. Returns its snapshot.
fn write_beyond_a_snapshot(world: &mut World, is_seen_by_member_2: bool) -> MemoryDirectory {
    call(world, 0, "SET balance 100");
    world.run_for(SECOND);
    let snapshot = world.copy_of_disk(0);
    if is_seen_by_member_2 {
        (0..3).for_each(|_| _ = call(world, 0, "INCR seen"));
        world.run_for(SECOND);
    }
    world.crash(2, POWER_LOSS);
    assert_eq!((0..50).map(|_| call(world, 0, "INCR balance")).last().unwrap(), ":150");
    world.run_for(SECOND);
    founders(world).for_each(|member| world.crash(member, POWER_LOSS));
    snapshot
}

#[test]
fn a_member_that_went_back_to_a_snapshot_of_its_running_self_helps_to_forget_nothing() {
    let mut world = started(local(3));
    let snapshot = write_beyond_a_snapshot(&mut world, true);
    world.roll_back(0, snapshot);
    // It writes more frames alone than it has lost.
    for _ in 0..200 {
        world.start(0).unwrap();
        world.crash(0, POWER_LOSS);
    }
    founders(&world).filter(|&member| member != 1).for_each(|it| world.start(it).unwrap());
    assert!(call(&mut world, 2, "GET balance").starts_with('-'));
    assert!(has_stepped_down(&mut world, 0));
    world.start(1).unwrap();
    until(&mut world, |world| is_ready(world, 2));
    assert_eq!(call(&mut world, 2, "GET balance"), "$3 150");
    world.check().unwrap();
}

#[test]
fn a_rollback_that_no_member_of_the_quorum_has_seen_is_found_as_a_fork_or_borne_as_a_lie() {
    for writes_since in [1, 400] {
        let mut world = started(with_frequent_checkpoints(local(3)));
        *world.disk(0) = write_beyond_a_snapshot(&mut world, false);
        founders(&world).filter(|&member| member != 1).for_each(|it| world.start(it).unwrap());
        world.run_for(2 * SECOND);
        if world.setup().engine == Engine::HotStuff {
            world.start(1).unwrap();
            until(&mut world, |world| is_ready(world, 2));
            assert_eq!(call(&mut world, 2, "GET balance"), "$3 150");
            continue;
        }
        (0..writes_since).for_each(|_| _ = call(&mut world, 2, "INCR other"));
        world.run_for(SECOND);
        // A restart leaves only the landmarks to compare.
        [0, 2].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
        [1, 2].into_iter().for_each(|member| world.start(member).unwrap());
        world.run_for(5 * SECOND);
        for member in [1, 2] {
            assert!(!world.is_up(member), "member {member}, after {writes_since}");
            assert!(matches!(world.start(member), Err(Fault::Forked(_))));
        }
    }
}

/// The learner has never heard the true disk, so the empty one is the first that it meets.
#[test]
fn a_member_that_was_once_started_without_its_volume_is_well_again_with_it() {
    let mut world = World::new(local(5));
    // Its directory is read-only, so it stays a founder.
    world.withhold_founding(0, true);
    world.run_for(SECOND);
    world.crash(0, POWER_LOSS);
    let new = world.add_host();
    world.run_for(2 * SECOND);
    world.ask_for(1, Change::Add(World::contact(new)));
    world.start(new).unwrap();
    until(&mut world, |world| is_ready(world, new));
    let volume = std::mem::take(world.disk(0));
    world.start(0).unwrap();
    world.run_for(SECOND);
    world.crash(0, POWER_LOSS);
    *world.disk(0) = volume;
    world.start(0).unwrap();
    until(&mut world, |world| is_ready(world, 0));
}

#[test]
fn founders_that_cannot_record_it_start_no_cluster_and_one_with_data_needs_no_permission() {
    let mut world = World::new(local(3));
    let restart_all = |world: &mut World, is_withheld| {
        for member in founders(world) {
            world.crash(member, POWER_LOSS);
            world.withhold_founding(member, is_withheld);
            world.start(member).unwrap();
        }
        world.run_for(2 * SECOND);
    };
    restart_all(&mut world, true);
    assert!(call(&mut world, 0, "INCR n").starts_with('-'));
    assert!(founders(&world).all(|member| world.status(member).unwrap().awaits_founding));
    restart_all(&mut world, false);
    assert_eq!(call(&mut world, 0, "INCR n"), ":1");
    restart_all(&mut world, true);
    assert_eq!(call(&mut world, 0, "INCR n"), ":2");
}
