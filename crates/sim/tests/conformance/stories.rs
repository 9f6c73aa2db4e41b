//! Failures that users of other systems have reported, played on the simulator.

use std::time::Duration;

use hedgerow_consensus::{EngineKind as Engine};
use hedgerow_disk::{Directory, DiskError};
use hedgerow_replica::{Fault, NO_QUORUM_TIMEOUT};
use hedgerow_sim::{Crash, History, Link, Setup, Workload, World};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::local;
use crate::common::*;

/// Member 2 is down, and has missed so much that only a copy of a store can bring it back.
pub(super) fn with_a_member_far_behind() -> World {
    let mut world = started(with_frequent_checkpoints(local(3)));
    world.crash(2, POWER_LOSS);
    call(&mut world, 0, "SET key precious");
    (0..150).for_each(|key| drop(call(&mut world, 0, &format!("INCR n\nSET {key} value"))));
    world.run_for(SECOND);
    world
}

#[test]
fn every_acknowledged_write_survives_the_power_failing_everywhere() {
    for (members, seed) in
        [1, 3].into_iter().flat_map(|members| (0..20).map(move |seed| (members, seed)))
    {
        let mut world = started(Setup { seed, ..local(members) });
        let mut floor = 0;
        for round in 0..10 {
            let count: u32 = call(&mut world, round % members, "INCR n")[1..].parse().unwrap();
            assert!(count == floor + 1 || count == floor + 2, "{count} after {floor}");
            floor = count;
            // The next write is somewhere on its way to the disks.
            send(&mut world, 0, "INCR n");
            world.run_for(Duration::from_micros(30 * seed) * syncs_per_write(&world));
            founders(&world).for_each(|member| world.crash(member, POWER_LOSS));
            founders(&world).for_each(|member| world.start(member).unwrap());
            world.run_for(SECOND);
        }
        world.check().unwrap();
    }
}

#[test]
fn damage_to_the_last_acknowledged_write_is_reported_and_not_truncated() {
    let mut world = started(local(1));
    assert_eq!(call(&mut world, 0, "SET key precious"), "+OK");
    world.run_for(50 * MS);
    world.crash(0, POWER_LOSS);
    rot(world.disk(0), ".log", b"precious");
    assert!(matches!(world.start(0), Err(Fault::Disk(DiskError::Damaged { .. }))));
    rot(world.disk(0), ".log", b"qrecious");
    world.start(0).unwrap();
    assert_eq!(call(&mut world, 0, "GET key"), "$8 precious");
}

#[test]
fn a_member_that_has_lost_its_store_or_its_log_never_votes_as_its_old_self() {
    for (suffix, cause) in [(".trie", "store.trie is missing"), (".log", "the log is missing")] {
        let mut world = with_a_member_far_behind();
        world.crash(0, POWER_LOSS);
        files(world.disk(0), suffix).iter().for_each(|name| world.disk(0).remove(name).unwrap());
        // Otherwise the next loss of power could bring them back.
        world.disk(0).sync().unwrap();
        for _ in 0..2 {
            match world.start(0) {
                Ok(()) => {
                    world.run_for(SECOND);
                    assert!(has_stepped_down(&mut world, 0));
                }
                Err(fault) => assert!(fault.to_string().ends_with(cause)),
            }
            world.crash(0, POWER_LOSS);
        }
    }
}

#[test]
fn a_leader_that_thaws_serves_no_stale_read() {
    let mut world = started(local(3));
    let leader = leader_or_any(&world);
    call(&mut world, leader, "SET key old");
    let in_flight = send(&mut world, leader, "GET key");
    world.run_for(Duration::from_micros(100));
    world.set_paused(leader, true);
    // It must not even hear of the new write, so only the barrier can save it.
    world.set_links_of(leader, Link::CUT);
    assert_eq!(call(&mut world, (leader + 1) % 3, "SET key new"), "+OK");
    let later = send(&mut world, leader, "GET key");
    world.run_for(MS);
    world.set_paused(leader, false);
    world.run_for(500 * MS);
    world.set_links_of(leader, Link::default());
    assert_eq!(reply(&mut world, later), "$3 new");
    assert!(["$3 old", "$3 new"].contains(&&*reply(&mut world, in_flight)));
}

#[test]
fn a_hundred_pipelines_through_flapping_links_repeat_and_mix_up_nothing() {
    let (mut world, rng) = (started(local(3)), &mut ChaCha8Rng::seed_from_u64(16));
    let leader = leader_or_any(&world);
    let connections: Vec<_> =
        (0..100).map(|at| world.connect((leader + 1 + at % 2) % 3).unwrap()).collect();
    let (mut history, mut workload) = (History::default(), Workload::default());
    let pass = |world: &mut World, history: &mut History, span| {
        let deadline = world.now() + span;
        while let Some(connection) = world.run_until(deadline) {
            let index = connections.iter().position(|&known| known == connection).unwrap();
            history.receive(index, &world.receive(connection), world.now());
        }
    };
    for step in 0..2000 {
        let index = step % connections.len();
        let bytes = history.call(index, workload.burst(rng), world.now());
        world.send(connections[index], bytes);
        if step % 5 == 0 {
            let link = if rng.random_bool(0.3) { Link::CUT } else { Link::default() };
            let [from, to] = [(); 2].map(|()| rng.random_range(founders(&world)));
            world.set_link(from, to, link);
        }
        pass(&mut world, &mut history, 20 * MS);
    }
    founders(&world).for_each(|member| world.set_links_of(member, Link::default()));
    pass(&mut world, &mut history, 20 * SECOND);
    let bytes = history.call(0, history.final_reads(), world.now());
    world.send(connections[0], bytes);
    pass(&mut world, &mut history, SECOND);
    // HotStuff needs a timely network.
    let least = if world.setup().engine == Engine::HotStuff { 1500 } else { 2500 };
    assert!(history.successes() > least, "{}", history.successes());
    assert_eq!(world.check().and(history.check()), Ok(()));
}

#[test]
fn only_a_command_that_can_never_commit_gets_an_error_that_invites_a_retry() {
    let mut world = started(local(3));
    world.set_links_of(1, Link::CUT);
    for (commands, expected) in
        [("INCR sent", "-UNKNOWN "), ("INCR held", "-CLUSTERDOWN "), ("GET sent", "-CLUSTERDOWN ")]
    {
        let asked = world.now();
        let error = call(&mut world, 1, commands);
        assert!(error.starts_with(expected), "{commands}: {error}");
        assert!(world.now() - asked < NO_QUORUM_TIMEOUT + 10 * MS);
    }
    world.set_links_of(1, Link::default());
    world.run_for(5 * SECOND);
    assert_eq!(call(&mut world, 0, "MGET sent held"), "*2 $1 1 $-1");
}

#[test]
fn a_write_that_is_slow_is_not_failed_when_the_quorum_is_lost_for_a_moment() {
    let mut world = started(local(3));
    founders(&world).for_each(|member| world.set_sync_time(member, 4 * SECOND));
    let write = send(&mut world, 0, "INCR n");
    world.run_for(2 * SECOND);
    founders(&world).for_each(|member| world.set_sync_time(member, MS));
    [1, 2].into_iter().for_each(|member| world.set_paused(member, true));
    world.run_for(1500 * MS);
    [1, 2].into_iter().for_each(|member| world.set_paused(member, false));
    assert_eq!(reply(&mut world, write), ":1");
}

/// The agreement checker's digest is in the snapshots, so it sees any step skipped or repeated.
#[test]
fn a_member_killed_at_any_step_of_taking_or_installing_a_snapshot_restarts() {
    for (installs, job) in [false, true].into_iter().flat_map(|i| (0..6).map(move |job| (i, job))) {
        for disk_steps in 0..8 {
            let setup = Setup { seed: disk_steps.into(), ..local(3) };
            let (mut world, mut writes) = (started(with_frequent_checkpoints(setup)), 0);
            if installs {
                world.crash(2, POWER_LOSS);
                writes = (0..150).map(|_| call(&mut world, 0, "INCR n")).count();
                world.start(2).unwrap();
            }
            // Lets `job` sync times of snapshot work pass, and stops amid more.
            let (step, mut worked) = (world.setup().sync_time / 10, 0);
            for tick in 0.. {
                worked += usize::from(world.has_snapshot_work(2));
                if worked > 10 * job {
                    break;
                }
                if tick % 20 == 0 {
                    send(&mut world, 0, "INCR n");
                    writes += 1;
                }
                world.run_for(step);
            }
            world.crash(2, Crash { disk_steps, loses_power: true });
            world.start(2).unwrap();
            world.run_for(SECOND);
            assert_eq!(call(&mut world, 2, "INCR n"), format!(":{}", writes + 1));
            world.check().unwrap();
        }
    }
}

/// If the batch's only copy died with its origin, no recorder may have taken its name.
#[test]
fn a_cut_whose_batch_was_lost_is_never_decided() {
    let mut world = started(local(5));
    let leader = leader_or_any(&world);
    let (origin, witness) = ((leader + 3) % 5, (leader + 1) % 5);
    founders(&world).filter(|&to| to != leader).for_each(|to| world.set_link(origin, to, Link::CUT));
    send(&mut world, origin, "SET lost 1");
    world.run_for(Duration::from_micros(250));
    [origin, leader].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
    assert_eq!(call(&mut world, witness, "INCR n\nGET lost"), ":1 $-1");
}

#[test]
fn a_key_expires_on_time_through_restarts_and_past_a_clock_that_is_an_hour_fast() {
    let mut world = started(local(3));
    world.set_clock_skew(1, 3_600_000_000);
    world.run_for(SECOND);
    call(&mut world, 1, "SET key value PX 6000");
    let deadline = world.now() + 6 * SECOND;
    for _ in 0..5 {
        let leader = leader_or_any(&world);
        world.crash(leader, POWER_LOSS);
        world.run_for(100 * MS);
        world.start(leader).unwrap();
        world.run_for(SECOND);
    }
    world.run_for(deadline - world.now() - 10 * MS);
    assert_eq!(call(&mut world, 1, "GET key"), "$5 value");
    world.run_for(12 * MS);
    assert_eq!(call(&mut world, 1, "GET key"), "$-1");
}

#[test]
fn a_member_that_was_rolled_back_never_votes_as_its_old_self_however_often_it_restarts() {
    let mut world = started(local(3));
    world.crash(1, POWER_LOSS);
    let copy = world.copy_of_disk(1);
    world.start(1).unwrap();
    assert_eq!(call(&mut world, 1, "SET key value"), "+OK");
    world.run_for(SECOND);
    world.crash(1, POWER_LOSS);
    *world.disk(1) = copy;
    world.start(1).unwrap();
    world.run_for(SECOND);
    for _ in 0..5 {
        assert!(has_stepped_down(&mut world, 1));
        world.crash(1, POWER_LOSS);
        let _ = world.start(1);
    }
}

#[test]
fn a_copy_arrives_from_a_sender_whose_disk_is_slow() {
    let mut world = with_a_member_far_behind();
    world.crash(1, POWER_LOSS);
    world.set_sync_time(0, 2 * SECOND);
    world.start(2).unwrap();
    world.run_for(900 * SECOND);
    assert_eq!(call(&mut world, 2, "MGET key n"), "*2 $8 precious $3 150");
}

/// Messages to the third member are held back only while the other two are quick.
#[test]
fn writes_stay_quick_whichever_member_has_a_stuck_disk_or_is_dead() {
    for (victim, dies) in (0..3).flat_map(|victim| [(victim, false), (victim, true)]) {
        let mut world = started(local(3));
        match dies {
            true => world.crash(victim, Crash { disk_steps: 0, loses_power: false }),
            false => world.set_sync_time(victim, 4 * SECOND),
        }
        for member in (0..3).filter(|&member| member != victim) {
            let mut timed = || {
                let asked = world.now();
                call(&mut world, member, "INCR n");
                world.now() - asked
            };
            let times: Vec<_> = (0..300).map(|_| timed()).collect();
            let usual = syncs_per_write(&world) * MS;
            let slowest = hiccup(&world) * 2 / 3;
            assert!(times.iter().all(|&time| time < slowest) && times[299] < usual, "{times:?}");
        }
    }
}

/// The sender trims its log many times meanwhile, so one checkpoint would be of no use by the end.
#[test]
fn one_copy_over_a_slow_link_is_enough_while_writes_go_on() {
    let mut world = with_a_member_far_behind();
    world.set_links_of(2, Link { delay: 19 * MS, ..Link::default() });
    world.start(2).unwrap();
    let (loaded, before) = (world.snapshots_loaded(), world.status(0).unwrap().checkpointed);
    let mut writes = 150;
    while !world.status(2).unwrap().ready {
        call(&mut world, 0, "INCR n");
        world.run_for(50 * MS * syncs_per_write(&world));
        writes += 1;
        assert!(writes < 1000, "the member never catches up");
    }
    assert!(world.status(0).unwrap().checkpointed > before + 30);
    assert_eq!(world.snapshots_loaded(), loaded + 1);
    assert_eq!(call(&mut world, 2, "INCR n"), format!(":{}", writes + 1));
    assert_eq!(files(world.disk(2), ".tmp"), [""; 0]);
}

#[test]
fn a_download_starts_over_when_its_sender_restarts() {
    let mut world = with_a_member_far_behind();
    world.crash(1, POWER_LOSS);
    world.start(2).unwrap();
    while !world.has_snapshot_work(2) {
        world.run_for(MS / 10);
    }
    world.crash(0, POWER_LOSS);
    world.start(0).unwrap();
    world.run_for(3 * SECOND);
    assert_eq!(call(&mut world, 2, "MGET key n"), "*2 $8 precious $3 150");
}

#[test]
fn a_download_outlasts_a_short_cut_in_its_link() {
    let mut world = with_a_member_far_behind();
    world.crash(1, POWER_LOSS);
    world.set_links_of(2, Link { delay: 10 * MS, ..Link::default() });
    world.start(2).unwrap();
    // No spell between the cuts is long enough for a whole copy.
    for link in [Link { delay: 10 * MS, ..Link::default() }, Link::CUT].iter().cycle().take(60) {
        world.set_links_of(2, *link);
        world.run_for(1500 * MS);
    }
    assert!(world.status(2).unwrap().checkpointed > 0);
}
