//! What applications rely on across members: expiry, blocking pops and messages.

use hedgerow_sim::World;

use super::local;
use crate::common::*;

fn number(world: &mut World, member: usize, command: &str) -> i64 {
    call(world, member, command)[1..].parse().unwrap()
}

#[test]
fn restarting_each_leader_never_gives_a_key_more_time() {
    let mut world = started(local(3));
    call(&mut world, 0, "SET key value EX 60");
    let (end, mut left) = (world.now() + 60 * SECOND, 60_000);
    for round in (0..5).rev() {
        world.run_for(end - world.now() - (10 * round + 10) * SECOND + MS);
        let leader = leader_or_any(&world);
        world.crash(leader, POWER_LOSS);
        world.start(leader).unwrap();
        until(&mut world, |world| is_ready(world, leader));
        let before = std::mem::replace(&mut left, number(&mut world, leader, "PTTL key"));
        assert!((1..before - 9000).contains(&left), "{before} and then {left}");
    }
    world.run_for(end - world.now() - 300 * MS);
    assert_eq!(call(&mut world, 1, "EXISTS key"), ":1");
    world.run_for(end - world.now() + 2 * MS);
    assert_eq!(call(&mut world, 2, "EXISTS key"), ":0");
}

#[test]
fn an_element_that_is_offered_to_a_dead_members_waiters_goes_to_the_next() {
    let mut world = started(local(3));
    let waiters = [1, 1, 1, 2].map(|member| {
        let waiter = send(&mut world, member, "BLPOP queue 0");
        world.run_for(100 * MS);
        waiter
    });
    world.crash(1, POWER_LOSS);
    call(&mut world, 0, "RPUSH queue job");
    let pushed = world.now();
    assert_eq!(reply(&mut world, waiters[3]), "*2 $5 queue $3 job");
    assert!(world.now() < pushed + 1500 * MS);
    world.check().unwrap();
}
