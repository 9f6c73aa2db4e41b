//! Keys that are damaged on every member, which all give up at the same place in the log.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_replica::StoreHealth;
use hedgerow_sim::{Arrivals, DiskFault, Link, Setup, Traffic, World};
use hedgerow_store::{Checkpointer, Options};

use super::damage::{alter, health, is_whole, with_saved_keys};
use super::local;
use crate::common::*;

const SEEDS: u64 = 8;
const NEVER: Duration = Duration::from_secs(3600);

fn rot_everywhere(world: &mut World, value: &str) {
    founders(world).for_each(|member| rot(world.disk(member), ".trie", value.as_bytes()));
}

fn restart_all(world: &mut World) {
    founders(world).for_each(|member| world.crash(member, POWER_LOSS));
    founders(world).for_each(|member| world.start(member).unwrap());
    until(world, |world| founders(world).all(|it| is_ready(world, it)));
}

fn lost_keys(world: &World, member: usize) -> Option<u64> {
    Some(world.status(member)?.data_size?.lost_keys)
}

fn have_all_lost(world: &World, keys: u64) -> bool {
    founders(world).all(|it| lost_keys(world, it) == Some(keys) && is_whole(world, it))
}

fn are_all_paused(world: &World) -> bool {
    founders(world).all(|it| health(world, it) == Some(StoreHealth::Paused))
}

/// `key7` fails alike on every member until it is deleted, and no other key does.
fn check_only_key7_is_lost(world: &mut World) {
    for member in founders(world) {
        for command in ["GET key7", "SET key7 new", "EXISTS key7", "MGET key8 key7", "RENAME key8 key7"] {
            assert!(call(world, member, command).starts_with("-LOST the key 'key7' "), "{command}");
        }
        assert_eq!(call(world, member, "GET key8"), "$9 value-008");
    }
    assert_eq!(call(world, 0, "DEL key7"), ":1");
    assert_eq!(call(world, 0, "APPEND key7 new"), ":3");
    world.run_for(2 * SECOND);
    restart_all(world);
    until(world, |world| have_all_lost(world, 0));
    assert_eq!(call(world, 0, "GET key7"), "$3 new");
    world.check().unwrap();
}

#[test]
fn a_key_that_has_rotted_everywhere_is_given_up_under_load_and_no_other_client_notices() {
    for seed in 0..3 {
        let mut world = with_saved_keys(seed, SECOND);
        let mut traffic = Traffic::new(&mut world, [0, 1, 2], Arrivals::Poisson(200.0));
        rot_everywhere(&mut world, "value-007");
        smoothly(&mut world, &mut traffic, |world| have_all_lost(world, 1));
        check_only_key7_is_lost(&mut world);
    }
}

#[test]
fn a_write_that_has_paused_every_member_fails_and_those_around_it_run_once() {
    for seed in 0..6 {
        let mut world = with_saved_keys(seed, NEVER);
        rot_everywhere(&mut world, "value-007");
        restart_all(&mut world);
        send(&mut world, 0, "INCR before\nAPPEND key7 x\nINCR after");
        until(&mut world, are_all_paused);
        // A crash at any step must not lead to another outcome.
        world.run_for(seed as u32 * 30 * MS);
        if seed > 0 {
            world.crash(seed as usize % 3, POWER_LOSS);
            world.start(seed as usize % 3).unwrap();
        }
        until(&mut world, |world| have_all_lost(world, 1));
        assert_eq!(call(&mut world, 1, "MGET before after"), "*2 $1 1 $1 1");
        check_only_key7_is_lost(&mut world);
    }
}

#[test]
fn members_that_meet_other_damage_as_they_replay_a_loss_mend_it_and_replay_again() {
    let mut world = with_saved_keys(0, NEVER);
    rot_everywhere(&mut world, "value-007");
    restart_all(&mut world);
    // A member sees this only after its next start.
    for member in founders(&world) {
        rot(world.disk(member), ".trie", format!("value-10{member}").as_bytes());
    }
    send(&mut world, 0, "APPEND key7 x");
    until(&mut world, |world| have_all_lost(world, 1));
    assert_eq!(call(&mut world, 0, "GET key100"), "$9 value-100");
    check_only_key7_is_lost(&mut world);
}

#[test]
fn nothing_is_given_up_while_a_member_that_may_have_a_good_copy_is_away() {
    let mut world = with_saved_keys(0, SECOND);
    let away = founders(&world).len() - 1;
    world.set_links_of(away, Link::CUT);
    (0..away).for_each(|member| rot(world.disk(member), ".trie", b"value-007"));
    // The checkpoint that follows shows the damage.
    call(&mut world, 0, "INCR n");
    world.run_for(20 * SECOND);
    assert_eq!((health(&world, 0), lost_keys(&world, 0)), (Some(StoreHealth::Damaged), Some(0)));
    if !has_liars(&world) {
        world.set_links_of(away, Link::default());
        until(&mut world, |world| have_all_lost(world, 0));
        assert_eq!(call(&mut world, 0, "GET key7"), "$9 value-007");
    }
}

fn has_liars(world: &World) -> bool {
    world.setup().quorums(founders(world).len()).max_byzantine() > 0
}

/// The members before `behind` write `key7` anew, and drop the log that the others would need.
fn leave_behind(world: &mut World, behind: usize) {
    (behind..founders(world).len()).for_each(|member| world.crash(member, POWER_LOSS));
    call(world, 0, "SET key7 newer-007");
    for _ in 0..3 {
        (0..behind).for_each(|member| world.crash(member, POWER_LOSS));
        (0..behind).for_each(|member| world.start(member).unwrap());
        until(world, |world| is_ready(world, 0));
        call(world, 0, "INCR n");
        world.run_for(2 * SECOND);
    }
}

/// The last member's only way to a later position is a snapshot, which neither of its damaged peers can send.
#[test]
fn a_member_that_cannot_catch_up_mends_the_key_that_it_has_and_only_a_newer_one_is_lost() {
    let mut world = with_saved_keys(0, SECOND);
    let behind = founders(&world).len() - 1;
    if has_liars(&world) {
        return;
    }
    leave_behind(&mut world, behind);
    for member in 0..behind {
        rot(world.disk(member), ".trie", b"newer-007");
        rot(world.disk(member), ".trie", b"value-008");
    }
    call(&mut world, 0, "INCR n");
    until(&mut world, |world| (0..behind).all(|it| health(world, it) == Some(StoreHealth::Damaged)));
    world.start(behind).unwrap();
    world.run_for(10 * SECOND);
    assert_eq!(lost_keys(&world, 0), Some(0), "it is given time");
    until(&mut world, |world| have_all_lost(world, 1));
    check_only_key7_is_lost(&mut world);
}

/// Member 1 is down, member 2 is behind all logs, and member 0 has `key7` damaged, so it can send no snapshot.
fn without_a_quorum_that_can_vote() -> Option<World> {
    let mut world = with_saved_keys(0, SECOND);
    if has_liars(&world) {
        return None;
    }
    leave_behind(&mut world, 2);
    [0, 1].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
    rot(world.disk(0), ".trie", b"newer-007");
    [0, 2].into_iter().for_each(|member| world.start(member).unwrap());
    world.run_for(40 * SECOND);
    assert!(world.status(2).unwrap().delivered < world.status(0).unwrap().history_floor);
    Some(world)
}

#[test]
fn no_voter_skips_ahead_while_one_that_could_bring_it_up_to_date_is_away() {
    let Some(mut world) = without_a_quorum_that_can_vote() else { return };
    world.crash(0, POWER_LOSS);
    world.start(1).unwrap();
    until(&mut world, |world| is_ready(world, 2));
    assert_eq!(call(&mut world, 2, "MGET key7 n"), "*2 $9 newer-007 $1 3");
    world.check().unwrap();
}

#[test]
fn a_voter_skips_ahead_to_take_back_one_that_has_lost_its_disk_and_to_give_the_key_up() {
    for crashes in [false, true] {
        let Some(mut world) = without_a_quorum_that_can_vote() else { return };
        let applied = world.status(2).unwrap().applied;
        world.wipe(1);
        world.start(1).unwrap();
        until(&mut world, |world| health(world, 2) == Some(StoreHealth::Paused));
        if crashes {
            world.set_links_of(2, Link::CUT);
            world.run_for(100 * MS);
            world.crash(2, POWER_LOSS);
            world.start(2).unwrap();
            let status = world.status(2).unwrap();
            assert!(status.delivered > applied, "the gap is in its log");
            assert!(status.applied <= applied, "a rebuild would prefer it");
            assert_eq!(health(&world, 2), Some(StoreHealth::Paused));
            world.set_links_of(2, Link::default());
        }
        until(&mut world, |world| have_all_lost(world, 1) && world.has_rejoined(1));
        assert_eq!(call(&mut world, 2, "GET n"), "$1 3");
        check_only_key7_is_lost(&mut world);
    }
}

#[test]
fn a_member_whose_state_is_wrong_gives_the_records_that_are_right_and_holds_up_no_loss() {
    let mut world = with_saved_keys(0, SECOND);
    if has_liars(&world) {
        return;
    }
    call(&mut world, 0, "MSET key precious key7 newer-007");
    world.run_for(2 * SECOND);
    world.crash(1, POWER_LOSS);
    alter(&mut world, 1);
    world.start(1).unwrap();
    until(&mut world, |world| health(world, 1) == Some(StoreHealth::Paused));
    world.set_links_of(1, Link::CUT);
    call(&mut world, 0, "SET key7 latest-007");
    world.run_for(2 * SECOND);
    for member in [0, 2] {
        rot(world.disk(member), ".trie", b"latest-007");
        rot(world.disk(member), ".trie", b"value-008");
    }
    call(&mut world, 0, "INCR n");
    until(&mut world, |world| [0, 2].iter().all(|&it| health(world, it) == Some(StoreHealth::Damaged)));
    world.run_for(2 * SECOND);
    world.set_links_of(1, Link::default());
    until(&mut world, |world| have_all_lost(world, 1));
    assert_eq!(call(&mut world, 1, "GET key"), "$8 precious");
    check_only_key7_is_lost(&mut world);
}

#[test]
fn members_that_have_each_lost_another_large_value_mend_each_other() {
    let mut world = started(with_frequent_checkpoints(Setup { audits_tables: false, ..local(3) }));
    if has_liars(&world) {
        return;
    }
    let value = |member: usize| format!("large-{member}-{}", "x".repeat(2000));
    founders(&world).for_each(|it| drop(call(&mut world, 0, &format!("SET key{it} {}", value(it)))));
    (0..150).for_each(|_| drop(call(&mut world, 0, "INCR n")));
    founders(&world).for_each(|it| rot(world.disk(it), ".trie", format!("large-{it}").as_bytes()));
    restart_all(&mut world);
    founders(&world).for_each(|it| _ = send(&mut world, it, &format!("GET key{it}")));
    until(&mut world, |world| have_all_lost(world, 0));
    for member in founders(&world) {
        assert_eq!(call(&mut world, member, &format!("GET key{member}")), format!("$2008 {}", value(member)));
    }
}

#[test]
fn a_newer_value_in_memory_is_kept_when_the_saved_one_rots_everywhere() {
    let mut unnoticed_by_any_command = 0;
    // The damage shows with the end of the next checkpoint, so only a write during that one does not meet it.
    for delay in (420..580).step_by(12) {
        let mut world = with_saved_keys(0, SECOND / 10);
        founders(&world).for_each(|member| world.set_sync_time(member, 50 * MS));
        rot_everywhere(&mut world, "value-007");
        send(&mut world, 0, "INCR n");
        world.run_for(delay * MS);
        let connection = send(&mut world, 0, "SET key7 newer");
        let mut were_all_damaged = false;
        for _ in 0..600 {
            world.run_for(5 * MS);
            were_all_damaged |= founders(&world).all(|it| health(&world, it) == Some(StoreHealth::Damaged));
        }
        if world.receive(connection) == b"+OK\r\n" {
            until(&mut world, |world| founders(world).all(|it| is_whole(world, it)));
            assert_eq!(call(&mut world, 1, "GET key7"), "$5 newer", "{delay}");
            unnoticed_by_any_command += usize::from(were_all_damaged);
        }
    }
    assert!(unnoticed_by_any_command > 0);
}

/// Which of the 300 keys a member that is down can read.
fn readable_keys(world: &mut World, member: usize) -> Vec<usize> {
    let store = Checkpointer::open(Arc::new(world.disk(member).clone()), &Options::default()).unwrap();
    let table = store.latest().table("redis.0.keys");
    (0..300).filter(|key| table.get(format!("key{key}").as_bytes()).is_ok()).collect()
}

#[test]
fn after_many_faults_on_every_member_exactly_the_keys_without_a_good_copy_are_lost() {
    for seed in 0..SEEDS {
        let mut world = with_saved_keys(seed, SECOND);
        (seed..seed + 3).for_each(|key| rot_everywhere(&mut world, &format!("value-{key:03}")));
        let mut readable = BTreeSet::new();
        // Where members may lie, it takes more than one to mend another.
        let liars = world.setup().quorums(founders(&world).len()).max_byzantine();
        for member in founders(&world) {
            let faults = if member < 2 * liars { 0 } else { 4 };
            (0..faults).for_each(|_| _ = world.damage(member, DiskFault::Rot));
            world.crash(member, POWER_LOSS);
            readable.extend(readable_keys(&mut world, member));
        }
        founders(&world).for_each(|member| world.start(member).unwrap());
        until(&mut world, |world| is_ready(world, 0));
        send(&mut world, 0, &if seed % 2 == 0 { "INCR n".into() } else { format!("APPEND key{seed} x") });
        until(&mut world, |world| founders(world).all(|it| is_whole(world, it)));
        for key in 0..300 {
            let answer = call(&mut world, key % 3, &format!("GET key{key}"));
            let right = if readable.contains(&key) { format!("$9 value-{key:03}") } else { "-LOST".into() };
            assert!(answer.starts_with(&right), "seed {seed}: {answer}");
        }
        world.check().unwrap();
    }
}

#[test]
fn an_only_member_gives_up_what_is_damaged_and_goes_on() {
    let mut world = started(with_frequent_checkpoints(Setup { audits_tables: false, ..local(1) }));
    call(&mut world, 0, "MSET key7 value-007 key8 value-008");
    (0..150).for_each(|_| drop(call(&mut world, 0, "INCR n")));
    rot_everywhere(&mut world, "value-007");
    restart_all(&mut world);
    send(&mut world, 0, "APPEND key7 x");
    until(&mut world, |world| have_all_lost(world, 1));
    assert_eq!(call(&mut world, 0, "INCR n"), ":151");
    check_only_key7_is_lost(&mut world);
}
