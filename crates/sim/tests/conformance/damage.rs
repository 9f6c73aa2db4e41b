//! Stores that are damaged, or differ from a quorum's, and heal by themselves.

use std::sync::Arc;

use hedgerow_consensus::EngineKind as Engine;
use hedgerow_replica::{Limits, StoreHealth};
use hedgerow_sim::{Arrivals, DiskFault, Setup, Traffic, World};
use hedgerow_store::{Checkpointer, Options};

use super::local;
use super::stories::with_a_member_far_behind;
use crate::common::*;

/// Changes a value as a bug would, so that every checksum is right.
pub(super) fn alter(world: &mut World, member: usize) {
    let mut store =
        Checkpointer::open(Arc::new(world.disk(member).clone()), &Options::default()).unwrap();
    let saved = store.latest().clone();
    let mut table = saved.table("redis.0.keys");
    let record = table.get(b"key").unwrap().unwrap().to_ascii_uppercase();
    table.put(b"key", &record);
    store
        .save(&saved.freeze([("redis.0.keys", &mut table)]), &mut saved.note(), saved.replay_from())
        .unwrap();
}

pub(super) fn with_a_stopped_member(size: usize) -> World {
    let mut world =
        started(with_frequent_checkpoints(Setup { audits_tables: false, ..local(size) }));
    call(&mut world, 0, "SET key precious");
    (0..150).for_each(|_| drop(call(&mut world, 0, "INCR n")));
    world.run_for(SECOND);
    world.crash(1, POWER_LOSS);
    world
}

pub(super) fn health(world: &World, member: usize) -> Option<StoreHealth> {
    Some(world.status(member)?.members[member].store)
}

pub(super) fn is_whole(world: &World, member: usize) -> bool {
    is_ready(world, member) && health(world, member) == Some(StoreHealth::Sound) && world.verify_store(member)
}

pub(super) fn repairs(world: &World, member: usize) -> u64 {
    world.status(member).map_or(0, |status| status.repairs)
}

/// Every member has the same 300 keys in its checkpoint. No consistency check comes unasked.
pub(super) fn with_saved_keys(seed: u64, scrub_interval: std::time::Duration) -> World {
    let setup = Setup { seed, audits_tables: false, ..local(3) };
    let limits = Limits { checkpoint_interval: SECOND / 2, scrub_interval, ..setup.limits };
    let mut world = started(Setup { limits, ..setup });
    (0..300).for_each(|key| drop(call(&mut world, 0, &format!("SET key{key} value-{key:03}"))));
    world.run_for(2 * SECOND);
    world
}

#[test]
fn logs_that_rot_on_all_idle_members_are_written_anew_before_a_start_needs_them() {
    let mut world = with_saved_keys(1, 5 * SECOND);
    world.run_for(10 * SECOND);
    // Each checkpoint logs the founders again.
    founders(&world).for_each(|member| rot(world.disk(member), ".log", b"host:1"));
    world.run_for(11 * SECOND);
    founders(&world).for_each(|member| world.crash(member, POWER_LOSS));
    founders(&world).for_each(|member| world.start(member).unwrap());
    until(&mut world, |world| founders(world).all(|it| is_ready(world, it)));
    assert_eq!((call(&mut world, 0, "GET key7"), world.epoch()), ("$9 value-007".into(), 1));
}

#[test]
fn a_value_that_has_rotted_is_found_unasked_and_fetched_from_a_peer() {
    let mut world = with_a_stopped_member(3);
    rot(world.disk(1), ".trie", b"precious");
    world.start(1).unwrap();
    let loaded = world.snapshots_loaded();
    until(&mut world, |world| repairs(world, 1) == 1 && world.status(1).unwrap().checked.is_some());
    assert!(is_whole(&world, 1) && world.snapshots_loaded() == loaded);
    assert_eq!(call(&mut world, 1, "GET key"), "$8 precious");
    world.check().unwrap();
}

#[test]
fn a_state_that_differs_from_a_quorums_is_replaced_even_across_a_restart() {
    for restarts in [false, true] {
        let mut world = with_a_stopped_member(3);
        alter(&mut world, 1);
        world.start(1).unwrap();
        until(&mut world, |world| health(world, 1) == Some(StoreHealth::Paused));
        if restarts {
            world.set_links_of(1, hedgerow_sim::Link::CUT);
            world.run_for(50 * MS);
            world.crash(1, POWER_LOSS);
            world.start(1).unwrap();
            assert_eq!(health(&world, 1), Some(StoreHealth::Paused));
            world.set_links_of(1, Default::default());
        }
        until(&mut world, |world| is_whole(world, 1) && world.status(1).unwrap().checked.is_some());
        assert_eq!((call(&mut world, 1, "GET key"), repairs(&world, 1)), ("$8 precious".into(), 1));
        world.check().unwrap();
    }
}

#[test]
fn two_members_that_differ_say_so_and_neither_stops() {
    let mut world = with_a_stopped_member(2);
    alter(&mut world, 1);
    world.start(1).unwrap();
    world.run_for(5 * SECOND);
    assert!([0, 1].iter().all(|&it| world.status(it).unwrap().is_disputed));
}

#[test]
fn a_member_that_meets_damage_gives_no_wrong_reply_and_serves_again_by_itself() {
    for (command, right, after) in [
        ("GET key", "$8 precious", "$8 precious"),
        ("APPEND key x", ":9", "$9 preciousx"),
        ("SET key other NX", "$-1", "$8 precious"),
        ("EVAL \"for i = 1, 1e6 do end return redis.call('GET', 'key')\" 0", "$8 precious", "$8 precious"),
    ] {
        let mut world = with_a_stopped_member(3);
        rot(world.disk(1), ".trie", b"precious");
        world.start(1).unwrap();
        until(&mut world, |world| is_ready(world, 1));
        let connection = send(&mut world, 1, command);
        until(&mut world, |world| repairs(world, 1) > 0 && is_whole(world, 1));
        world.run_for(5 * SECOND);
        let answer = String::from_utf8(world.receive(connection)).unwrap().trim_end().replace("\r\n", " ");
        assert!(answer == right || answer.starts_with('-'), "{command}: {answer}");
        assert_eq!(call(&mut world, 1, "GET key"), after);
        world.check().unwrap();
    }
}

#[test]
fn a_member_goes_on_voting_while_it_waits_for_a_repair() {
    let mut world = with_a_stopped_member(3);
    rot(world.disk(1), ".trie", b"precious");
    world.start(1).unwrap();
    until(&mut world, |world| is_ready(world, 1));
    world.crash(2, POWER_LOSS);
    assert_eq!(call(&mut world, 0, "APPEND key x"), ":9");
    until(&mut world, |world| health(world, 1) == Some(StoreHealth::Paused));
    assert_eq!(call(&mut world, 0, "APPEND key y"), ":10");
    until(&mut world, |world| is_whole(world, 1));
    assert_eq!(call(&mut world, 1, "GET key"), "$10 preciousxy");
}

#[test]
fn damage_on_every_member_is_scrubbed_out_under_load_and_no_client_notices() {
    for seed in 0..4 {
        let mut world = with_saved_keys(seed, SECOND);
        let mut traffic = Traffic::new(&mut world, [0, 1, 2], Arrivals::Poisson(200.0));
        for member in founders(&world) {
            rot(world.disk(member), ".trie", format!("value-{:03}", 7 * member as u64 + seed).as_bytes());
        }
        smoothly(&mut world, &mut traffic, |world| founders(world).all(|it| repairs(world, it) > 0));
        assert!(founders(&world).all(|it| is_whole(&world, it)));
    }
}

#[test]
fn many_faults_of_every_kind_on_all_members_but_one_heal() {
    for seed in 0..6 {
        let mut world = with_saved_keys(seed, SECOND);
        let spared = world.setup().quorums(founders(&world).len()).max_byzantine() + 1;
        for member in founders(&world).skip(spared) {
            DiskFault::ALL.repeat(3).into_iter().for_each(|fault| _ = world.damage(member, fault));
        }
        call(&mut world, 0, "SET key0 new");
        world.run_for(2 * SECOND);
        until(&mut world, |world| founders(world).all(|it| is_whole(world, it)));
        for key in 1..300 {
            assert_eq!(call(&mut world, 2, &format!("GET key{key}")), format!("$9 value-{key:03}"));
        }
        world.check().unwrap();
    }
}

/// No member has a snapshot to give, so each patches its own store and replays its own log.
#[test]
fn a_command_that_meets_other_damage_on_each_member_is_applied_once_all_the_same() {
    let mut world = with_saved_keys(0, 3600 * SECOND);
    for member in founders(&world) {
        world.crash(member, POWER_LOSS);
        rot(world.disk(member), ".trie", format!("value-00{member}").as_bytes());
        world.start(member).unwrap();
    }
    until(&mut world, |world| founders(world).all(|it| is_ready(world, it)));
    send(&mut world, 0, "MULTI\nAPPEND key0 x\nAPPEND key1 x\nAPPEND key2 x\nAPPEND key3 x\nEXEC");
    until(&mut world, |world| founders(world).all(|it| health(world, it) == Some(StoreHealth::Paused)));
    until(&mut world, |world| founders(world).all(|it| is_whole(world, it)));
    for member in founders(&world) {
        assert_eq!(call(&mut world, member, &format!("GET key{member}")), format!("$10 value-00{member}x"));
    }
    world.check().unwrap();
}

#[test]
fn a_sender_whose_store_has_rotted_passes_none_of_it_on() {
    let mut world = with_a_member_far_behind();
    world.crash(0, POWER_LOSS);
    rot(world.disk(0), ".trie", b"precious");
    world.start(0).unwrap();
    world.set_links_of(1, hedgerow_sim::Link::CUT);
    world.start(2).unwrap();
    world.run_for(SECOND);
    assert!(!is_ready(&world, 2) || world.setup().engine == Engine::HotStuff);
    world.set_links_of(1, Default::default());
    until(&mut world, |world| founders(world).all(|it| is_whole(world, it)));
    assert_eq!(call(&mut world, 2, "MGET key n"), "*2 $8 precious $3 150");
}
