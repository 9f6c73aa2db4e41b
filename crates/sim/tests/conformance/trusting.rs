//! What holds only where members believe each other.

use hedgerow_consensus::{EngineKind as Engine};
use hedgerow_machine::{Request};
use hedgerow_etcd::Op;
use hedgerow_etcd::proto::{GrantRequest, LeaseRequest, LeaseResponse};
use hedgerow_replica::{Change, Limits};
use hedgerow_sim::etcd::{order, response};
use hedgerow_sim::{Arrivals, Crash, Link, Setup, Traffic, World};

use super::local;
use crate::common::*;

#[test]
fn a_cluster_changes_to_any_engine_and_back_and_a_member_that_missed_it_follows() {
    for &other in Engine::CRASH_TOLERANT {
        let mut world = started(local(3));
        let mut traffic = Traffic::new(&mut world, [0, 1], Arrivals::Poisson(1000.0));
        for engine in [other, world.setup().engine] {
            let runs_it = |world: &World, it| world.status(it).unwrap().engine_kind == engine;
            world.crash(2, Crash { disk_steps: 0, loses_power: false });
            world.ask_for(1, Change::Engine(engine));
            smoothly(&mut world, &mut traffic, |world| runs_it(world, 0));
            world.start(2).unwrap();
            under_load(&mut world, &mut traffic, |world| is_ready(world, 2) && runs_it(world, 2));
        }
        assert_eq!(world.epoch(), if other == world.setup().engine { 1 } else { 3 });
    }
}

#[test]
fn a_write_or_a_read_takes_one_round_trip_from_any_of_three_members() {
    let mut world = started(Setup { latency: 50 * MS, ..local(3) });
    world.run_for(2 * SECOND);
    for (member, commands) in (0..3).flat_map(|member| [(member, "INCR n"), (member, "GET n")]) {
        let asked = world.now();
        call(&mut world, member, commands);
        assert!(
            world.now() - asked < 122 * MS,
            "{commands} on {member}: {:?}",
            world.now() - asked
        );
        world.run_for(SECOND);
    }
}


#[test]
fn a_member_whose_disk_is_stuck_takes_its_clients_writes_only_up_to_its_backlog() {
    let setup = local(3);
    let mut world =
        started(Setup { limits: Limits { backlog_bytes: 20_000, ..setup.limits }, ..setup });
    world.set_sync_time(0, 3600 * SECOND);
    let write = format!("SET key {}", "x".repeat(1000));
    let acknowledged = (0..100).take_while(|_| call(&mut world, 0, &write) == "+OK").count();
    assert!((10..20).contains(&acknowledged), "{acknowledged}");
    assert_eq!(call(&mut world, 1, &write), "+OK");
}


fn seconds_left(world: &mut World, member: usize, request: Request) -> i64 {
    let ticket = world.submit(member, request);
    world.run_for(100 * MS);
    response::<LeaseResponse>(world.take_reply(ticket).unwrap()).unwrap().ttl
}

fn ask() -> Request {
    order(Op::LeaseTimeToLive, &LeaseRequest { id: 7, keys: false })
}

#[test]
fn a_lease_outlasts_time_without_a_quorum_and_then_runs_out_what_it_had_left() {
    for down in [1..3, 0..3] {
        let mut world = started(local(3));
        seconds_left(&mut world, 0, order(Op::LeaseGrant, &GrantRequest { id: 7, ttl: 5 }));
        world.run_for(SECOND);
        down.clone().for_each(|member| world.crash(member, POWER_LOSS));
        world.run_for(80 * SECOND);
        down.for_each(|member| world.start(member).unwrap());
        until(&mut world, |world| is_ready(world, 0));
        assert!((2..=3).contains(&seconds_left(&mut world, 0, ask())));
        world.run_for(4 * SECOND);
        assert_eq!(seconds_left(&mut world, 0, ask()), -1);
    }
}

#[test]
fn a_lease_outlasts_stalled_disks_although_heartbeats_pass_and_writers_go_on() {
    let mut world = started(local(3));
    seconds_left(&mut world, 0, order(Op::LeaseGrant, &GrantRequest { id: 7, ttl: 10 }));
    (1..3).for_each(|member| world.set_sync_time(member, 30 * SECOND));
    for _ in 0..100 {
        send(&mut world, 0, "INCR n");
        world.run_for(200 * MS);
    }
    (1..3).for_each(|member| world.set_sync_time(member, MS));
    world.run_for(SECOND);
    while call(&mut world, 0, "INCR n").starts_with('-') {}
    assert!(seconds_left(&mut world, 0, ask()) >= 3);
}

#[test]
fn a_copy_of_several_megabytes_arrives_over_a_link_of_one_megabit() {
    let setup = Setup { bandwidth: Some(125_000), audits_tables: false, ..local(3) };
    let mut world = started(Setup { limits: Limits { checkpoint_bytes: 1 << 20, ..setup.limits }, ..setup });
    world.crash(2, POWER_LOSS);
    for key in 0..200 {
        assert_eq!(call(&mut world, 0, &format!("SET {key} {}", "x".repeat(40_000))), "+OK");
    }
    let loaded = world.snapshots_loaded();
    world.start(2).unwrap();
    world.run_for(400 * SECOND);
    assert!(is_ready(&world, 2) && world.snapshots_loaded() > loaded);
}

#[test]
fn restarting_each_leader_never_renews_a_lease_and_an_idle_cluster_ends_it() {
    let mut world = started(local(3));
    let end = world.now() + 60 * SECOND;
    assert_eq!(seconds_left(&mut world, 0, order(Op::LeaseGrant, &GrantRequest { id: 7, ttl: 60 })), 60);
    for left in [50, 40, 30, 20, 10] {
        world.run_for(end - world.now() - left * SECOND);
        let leader = leader_or_any(&world);
        world.crash(leader, POWER_LOSS);
        world.start(leader).unwrap();
        until(&mut world, |world| is_ready(world, leader));
        assert!((left - 3..=left).contains(&(seconds_left(&mut world, leader, ask()) as u32)));
    }
    world.run_for(end - world.now());
    assert_eq!(seconds_left(&mut world, 1, ask()), 0);
    let before = world.log_time();
    world.run_for(400 * MS);
    assert!(world.log_time() > before, "nobody has asked");
    assert_eq!(seconds_left(&mut world, 2, ask()), -1);
}

#[test]
fn a_member_that_has_restarted_since_a_dispute_began_settles_it() {
    let mut world = super::damage::with_a_stopped_member(3);
    super::damage::alter(&mut world, 1);
    world.set_link(2, 1, Link::CUT);
    world.start(1).unwrap();
    until(&mut world, |world| world.status(1).is_some_and(|it| it.is_disputed));
    world.run_for(SECOND);
    world.crash(2, POWER_LOSS);
    world.set_link(2, 1, Link::default());
    world.start(2).unwrap();
    until(&mut world, |world| super::damage::repairs(world, 1) == 1 && super::damage::is_whole(world, 1));
    assert_eq!(call(&mut world, 1, "GET key"), "$8 precious");
    world.check().unwrap();
}

