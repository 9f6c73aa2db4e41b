//! What could go wrong while a large command runs on one member's worker. Each story ends with the check that all
//! members have had equal states.

use hedgerow_redis::Slices;
use hedgerow_replica::Change;
use hedgerow_sim::{ConnectionId, Setup, World};

use super::{Engine, local};
use crate::common::*;

/// Adds the numbers up to 300 to its key, which takes several allowances and many pieces.
const FILL: &str = "for i = 1, 300 do redis.call('sadd', KEYS[1], i) end";

/// Workers take about a second.
fn world_of(seed: u64) -> World {
    let slices = Slices { allowance: 20_000, changes_per_piece: 1, ..Slices::default() };
    started(with_frequent_checkpoints(Setup { seed, slices, worker_time: Some(SECOND), ..local(3) }))
}

/// Starts a script on member 0, and lets it come to its worker.
fn begin(world: &mut World, script: &str, keys: &str) -> ConnectionId {
    let count = keys.split_whitespace().count();
    let connection = send(world, 0, &format!("EVAL \"{script}\" {count} {keys}"));
    world.run_for(50 * MS);
    assert_eq!(world.receive(connection), b"");
    connection
}

fn assert_everywhere(world: &mut World, command: &str, expected: &str) {
    until(world, |world| founders(world).all(|member| is_ready(world, member)));
    for member in founders(world) {
        assert_eq!(call(world, member, command), expected, "{command} on {member}");
    }
    // States are compared once in this many batches.
    (0..64).for_each(|_| drop(call(world, 0, "DEL nothing")));
    world.check().unwrap();
}

#[test]
fn members_agree_on_what_fits_the_allowance_whatever_they_have_cached_or_reply() {
    let mut world = world_of(0);
    let script = "for i = 1, ARGV[1] do redis.call('get', KEYS[1]) end return redis.call('incr', KEYS[1])";
    let mut have_waited = Vec::new();
    for (count, calls) in (1..).zip((5..200).step_by(15)) {
        world.crash(count % 3, POWER_LOSS);
        world.start(count % 3).unwrap();
        until(&mut world, |world| is_ready(world, count % 3));
        let began = world.now();
        assert_eq!(call(&mut world, 0, &format!("EVAL \"{script}\" 1 n {calls}")), format!(":{count}"));
        have_waited.push(world.now() - began > 100 * MS);
    }
    assert!(have_waited.is_sorted() && !have_waited[0] && have_waited[12], "{have_waited:?}");
    assert_everywhere(&mut world, "GET n", "$2 13");
}

#[test]
fn quick_commands_go_on_beside_a_worker_and_share_no_part_or_count_with_it() {
    let mut world = world_of(0);
    let script = begin(&mut world, &format!("{FILL} return redis.call('expire', KEYS[1], 900)"), "slow");
    for number in 0..300 {
        let began = world.now();
        assert_eq!(call(&mut world, number % 3, &format!("SADD quick {number}")), ":1");
        assert!(world.now() - began < hiccup(&world));
        world.run_for(5 * MS);
    }
    assert_eq!(reply(&mut world, script), ":1");
    assert_everywhere(&mut world, "SCARD slow\nSCARD quick\nDBSIZE", ":300 :300 :2");
}

#[test]
fn a_key_that_is_due_while_it_is_reserved_stays_for_its_command_and_then_expires() {
    let mut world = world_of(0);
    call(&mut world, 1, "SADD set 0\nPEXPIRE set 100");
    let script = begin(&mut world, &format!("{FILL} return redis.call('scard', KEYS[1])"), "set");
    world.run_for(100 * MS);
    assert_eq!(call(&mut world, 2, "SCARD set"), ":1");
    assert_eq!(reply(&mut world, script), ":301");
    assert_everywhere(&mut world, "DBSIZE", ":0");
}

#[test]
fn a_script_that_writes_a_key_it_has_not_declared_loses_no_write_to_that() {
    let mut world = world_of(0);
    let script = begin(&mut world, &format!("{FILL} return redis.call('incr', 'n')"), "set");
    assert_eq!(call(&mut world, 1, "INCR n"), ":1");
    assert_eq!(reply(&mut world, script), ":2");
    assert_everywhere(&mut world, "SCARD set\nGET n", ":300 $1 2");
}

#[test]
fn a_reservation_outlasts_checkpoints_a_restart_and_an_epoch() {
    let mut world = world_of(0);
    let script = begin(&mut world, &format!("{FILL} return 7"), "set");
    let writer = send(&mut world, 1, "SCARD set\nSADD set more");
    let other = Engine::CRASH_TOLERANT.iter().find(|&&it| it != world.setup().engine).unwrap();
    let is_signed = world.setup().engine == Engine::HotStuff;
    world.ask_for(1, if is_signed { Change::HoldVersion } else { Change::Engine(*other) });
    until(&mut world, |world| world.epoch() == 2);
    while world.status(2).unwrap().checkpointed == 0 {
        call(&mut world, 2, &format!("SET padding {}", "x".repeat(20_000)));
    }
    world.crash(2, POWER_LOSS);
    world.start(2).unwrap();
    assert_eq!(world.receive(script), b"");
    assert_eq!(reply(&mut world, script), ":7");
    world.run_for(SECOND);
    assert_eq!(reply(&mut world, writer), ":0 :1");
    assert_everywhere(&mut world, "SCARD set", ":301");
}

#[test]
fn a_kill_or_a_death_that_races_with_the_commit_leaves_all_or_nothing() {
    let run = |harm_after: Option<_>, is_death| {
        let mut world = world_of(0);
        let (script, began) = (begin(&mut world, &format!("{FILL} return 7"), "set"), world.now());
        let Some(delay) = harm_after else {
            reply(&mut world, script);
            return (world.now() - began, true);
        };
        world.run_for(delay);
        let is_committed = if is_death {
            world.crash(0, POWER_LOSS);
            world.start(0).unwrap();
            world.run_for(5 * SECOND);
            call(&mut world, 1, "EXISTS set") == ":1"
        } else {
            call(&mut world, 1, "SCRIPT KILL");
            reply(&mut world, script) == ":7"
        };
        assert_everywhere(&mut world, "SCARD set", if is_committed { ":300" } else { ":0" });
        (delay, is_committed)
    };
    let (usual, _) = run(None, false);
    for is_death in [false, true] {
        let outcomes = [0, 1, 2, 4, 8, 16, 100].map(|early| run(Some(usual - early * MS), is_death).1);
        assert!(outcomes[0] && !outcomes[6], "{outcomes:?}");
    }
}
