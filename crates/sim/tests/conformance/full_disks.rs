//! Disks that fill up, and space that is given back.

use hedgerow_replica::Limits;
use hedgerow_sim::{Setup, World};

use super::local;
use crate::common::*;

const DISK_BYTES: u64 = 6 << 20;

/// Each member has a small disk of the size that `size_of` gives it.
fn on_disks(size_of: impl Fn(usize) -> Option<u64>) -> World {
    let setup = Setup { audits_tables: false, ..local(3) };
    let limits = Limits { checkpoint_interval: SECOND, ..setup.limits.on_disk(DISK_BYTES) };
    let mut world = started(Setup { limits, ..setup });
    for member in founders(&world) {
        world.crash(member, POWER_LOSS);
        size_of(member).into_iter().for_each(|bytes| world.disk(member).set_size(bytes));
        world.start(member).unwrap();
    }
    world.run_for(2 * SECOND);
    world
}

/// Writes until that is refused, and returns how many values it has written.
fn fill(world: &mut World) -> usize {
    let value = "x".repeat(8000);
    let is_refused = |key: &usize| match call(world, 0, &format!("SET key{key} {value}")) {
        reply if reply.starts_with("-OOM") => true,
        reply => {
            assert_eq!(reply, "+OK");
            false
        }
    };
    (0..1000).find(is_refused).expect("the disks are too small for that")
}

fn until_writable(world: &mut World) {
    // HotStuff keeps the checkpoint of a consistency check for a minute, and with it the space of what is deleted.
    let deadline = world.now() + 70 * SECOND;
    while call(world, 0, "SET after 1") != "+OK" {
        world.run_for(100 * MS);
        assert!(world.now() < deadline);
    }
}

fn quota(world: &World) -> Option<u64> {
    world.status(0).unwrap().data_size.unwrap().quota_bytes
}

#[test]
fn the_default_quota_follows_the_smallest_disk_that_more_members_have_than_may_lie() {
    assert_eq!(quota(&on_disks(|_| None)), None);
    let world = on_disks(|member| [Some(DISK_BYTES), Some(2 * DISK_BYTES), None, None][member]);
    let liars = world.setup().quorums(founders(&world).len()).max_byzantine() as u64;
    assert_eq!(quota(&world), Some((1 + liars) * DISK_BYTES / 3));
}

#[test]
fn the_default_quota_keeps_the_disks_from_filling_and_deleting_gives_their_space_back() {
    let mut world = on_disks(|_| Some(DISK_BYTES));
    assert!(fill(&mut world) > 200);
    assert!(world.status(0).unwrap().members.iter().all(|it| !it.is_on_reserve && !it.is_disk_full));
    assert_eq!(call(&mut world, 0, "FLUSHALL"), "+OK");
    until_writable(&mut world);
    // HotStuff keeps the checkpoint of a consistency check for a minute.
    world.run_for(30 * SECOND);
    until(&mut world, |world| founders(world).all(|it| world.status(it).unwrap().file_bytes < DISK_BYTES / 20));
    world.check().unwrap();
}

#[test]
fn on_disks_that_something_else_has_filled_members_start_read_and_delete_and_writes_resume() {
    for is_cleared_out in [false, true] {
        let mut world = on_disks(|_| Some(DISK_BYTES));
        let value = "x".repeat(8000);
        (0..150).for_each(|key| drop(call(&mut world, 0, &format!("SET old{key} {value}"))));
        founders(&world).for_each(|member| world.disk(member).fill_up());
        fill(&mut world);
        assert!(world.status(0).unwrap().is_out_of_space);
        // Refused writes pass through the log too, and must not use the reserve up.
        for _ in 0..300 {
            founders(&world).for_each(|member| world.disk(member).fill_up());
            let reply = call(&mut world, 0, &format!("SET more {value}"));
            assert!(reply.starts_with("-OOM"), "{reply}");
        }
        for member in founders(&world) {
            world.crash(member, POWER_LOSS);
            world.disk(member).fill_up();
            world.start(member).unwrap();
        }
        until(&mut world, |world| founders(world).all(|it| is_ready(world, it)));
        assert_eq!(call(&mut world, 1, "STRLEN old0"), ":8000");
        match is_cleared_out {
            true => founders(&world).for_each(|member| world.disk(member).clear_out()),
            false => (0..140).for_each(|key| assert_eq!(call(&mut world, 1, &format!("DEL old{key}")), ":1")),
        }
        until_writable(&mut world);
        assert_eq!(call(&mut world, 2, "STRLEN old149"), ":8000");
        world.check().unwrap();
    }
}

#[test]
fn one_full_disk_refuses_no_write_until_the_quorum_needs_it() {
    let mut world = on_disks(|_| Some(DISK_BYTES));
    world.disk(1).fill_up();
    let value = "x".repeat(8000);
    for key in 0.. {
        assert_eq!(call(&mut world, 0, &format!("SET key{key} {value}")), "+OK");
        if world.status(0).unwrap().members[1].is_on_reserve {
            break;
        }
    }
    world.run_for(2 * SECOND);
    assert_eq!(call(&mut world, 0, "SET small 1"), "+OK");
    world.crash(2, POWER_LOSS);
    until(&mut world, |world| world.status(0).unwrap().is_out_of_space);
    assert_eq!(call(&mut world, 0, "DEL small"), ":1");
    world.start(2).unwrap();
    until_writable(&mut world);
}
