//! Changes of members and engine, full disks and kills, played on the simulator.

use std::time::Duration;

use hedgerow_consensus::{EngineKind as Engine};
use hedgerow_machine::{RequestError};
use hedgerow_replica::{Change, HOTSTUFF_MEMBERS_MIN, Limits, MemberId, Refusal};
use hedgerow_sim::{Arrivals, Crash, Link, Setup, Traffic, World};

use super::local;
use crate::common::*;

fn remove(member: usize) -> Change {
    Change::Remove(MemberId(member as u64))
}

fn change(
    world: &mut World,
    through: usize,
    change: Change,
) -> Result<Result<(), Refusal>, RequestError> {
    let (epoch, ticket) = (world.status(through).unwrap().epoch, world.ask_for(through, change));
    until(world, |world| world.verdict(ticket).is_some());
    let verdict = world.verdict(ticket).unwrap();
    // Under HotStuff the voters have yet to sign the next validator set.
    until(world, |world| verdict != Ok(Ok(())) || world.status(through).is_none_or(|it| it.epoch > epoch));
    verdict
}

/// Returns the learner, which is down.
fn add(world: &mut World, through: usize) -> usize {
    let new = world.add_host();
    assert_eq!(change(world, through, Change::Add(World::contact(new))), Ok(Ok(())));
    new
}

fn join(world: &mut World, new: usize) {
    world.start(new).unwrap();
    until(world, |world| is_ready(world, new));
}

#[test]
fn a_cluster_grows_and_loses_every_leader_in_turn_and_no_write_waits_long() {
    let mut world = started(local(1));
    let first = add(&mut world, 0);
    join(&mut world, first);
    let mut traffic = Traffic::new(&mut world, [first], Arrivals::Poisson(2000.0));
    for _ in 0..3 {
        let new = world.add_host();
        world.ask_for(0, Change::Add(World::contact(new)));
        world.start(new).unwrap();
        smoothly(&mut world, &mut traffic, |world| is_ready(world, new));
    }
    let floor = if world.setup().engine == Engine::HotStuff { HOTSTUFF_MEMBERS_MIN } else { 1 };
    while world.members().len() > floor {
        traffic.run(&mut world, 300 * MS);
        let others = world.members().into_iter().find(|&member| member != first);
        let victim = world.leader().filter(|&leader| leader != first).or(others).unwrap();
        world.ask_for(victim, remove(victim));
        smoothly(&mut world, &mut traffic, |world| !world.is_up(victim));
    }
}

#[test]
fn a_mistyped_address_costs_nothing_and_can_be_taken_back() {
    for size in [1, 3] {
        let mut world = started(local(size));
        if size == 3 {
            world.crash(2, POWER_LOSS);
        }
        let mistyped = add(&mut world, 0);
        let mut traffic = Traffic::new(&mut world, [0], Arrivals::Poisson(100.0));
        let end = world.now() + 10 * SECOND;
        smoothly(&mut world, &mut traffic, |world| world.now() > end);
        assert!(!world.status(0).unwrap().members[mistyped].is_voter);
        assert_eq!(change(&mut world, 0, remove(mistyped)), Ok(Ok(())));
        assert_eq!(call(&mut world, 0, "INCR n"), ":1");
        assert_eq!(world.members().len(), world.setup().members);
    }
}

#[test]
fn a_removal_that_would_lose_the_quorum_is_refused_with_who_is_down() {
    let mut world = started(local(5));
    let down = Vec::from_iter(founders(&world).rev().take(2));
    down.iter().for_each(|&member| world.crash(member, POWER_LOSS));
    world.run_for(2 * SECOND);
    let voters = world.setup().members - 1;
    let unwell = down.iter().rev().map(|member| format!("m{member}")).collect();
    let refusal = Refusal::NoQuorum { voters, needed: voters - 1, unwell };
    assert_eq!(change(&mut world, 0, remove(1)), Ok(Err(refusal)));
    assert_eq!(change(&mut world, 0, remove(down[0])), Ok(Ok(())));
}

#[test]
fn two_removals_at_once_never_pass_the_floor_even_when_they_are_repeated() {
    let is_signed = local(3).engine == Engine::HotStuff;
    let floor = if is_signed { HOTSTUFF_MEMBERS_MIN } else { 1 };
    let mut world = started(Setup { members: floor + 1, ..local(3) });
    for _ in 0..2 {
        for through in world.members() {
            world.ask_for(through, remove(floor - through % 2));
        }
        world.run_for(2 * SECOND);
    }
    assert_eq!(world.members().len(), floor);
    let last = world.members()[0];
    let refusal = if is_signed { Refusal::TooFewVoters } else { Refusal::LastVoter };
    assert_eq!(change(&mut world, last, remove(last)), Ok(Err(refusal)));
}

#[test]
fn a_member_that_is_cut_off_removes_nobody_and_writes_nothing() {
    for pause in [Duration::ZERO, 2 * SECOND] {
        let mut world = started(local(5));
        world.set_links_of(0, Link::CUT);
        world.run_for(pause);
        let petitions = [1, 2, 3, 4].map(|other| world.ask_for(0, remove(other)));
        assert_eq!(call(&mut world, 1, "APPEND key majority"), ":8");
        assert!(call(&mut world, 0, "APPEND key minority").starts_with('-'));
        assert!(petitions.iter().all(|&it| !matches!(world.verdict(it), Some(Ok(Ok(()))) | None)));
        assert_eq!(world.epoch(), 1);

        world.set_links_of(0, Link::default());
        world.run_for(2 * SECOND);
        // One whose outcome was unknown may yet take effect, as a majority's decision.
        assert!(world.members().len() + 1 >= world.setup().members);
        let values =
            Vec::from_iter(world.members().into_iter().map(|it| call(&mut world, it, "GET key")));
        assert!(values.iter().all(|value| *value == values[0] && value.contains(" majority")));
        world.check().unwrap();
    }
}

#[test]
fn a_member_that_was_erased_helps_to_forget_nothing_and_is_rebuilt_once_a_quorum_is_back() {
    let mut world = started(local(3));
    world.set_links_of(2, Link::CUT);
    assert_eq!(call(&mut world, 0, "SET key kept"), "+OK");
    world.set_links_of(2, Link::default());
    world.set_links_of(1, Link::CUT);
    world.crash(0, POWER_LOSS);
    world.wipe(0);
    world.start(0).unwrap();
    assert!(call(&mut world, 2, "GET key").starts_with("-CLUSTERDOWN "));
    assert!(has_stepped_down(&mut world, 0));
    let new = world.add_host();
    let replace = Change::Replace(MemberId(0), World::contact(new));
    assert!(matches!(change(&mut world, 2, replace.clone()), Ok(Err(Refusal::NoQuorum { .. }))));

    world.set_links_of(1, Link::default());
    world.run_for(SECOND);
    assert_eq!(change(&mut world, 2, replace), Ok(Ok(())));
    join(&mut world, new);
    world.crash(1, POWER_LOSS);
    assert_eq!(call(&mut world, new, "GET key"), "$4 kept");
    world.check().unwrap();
}

#[test]
fn an_only_founder_or_a_learner_that_was_erased_never_starts_anew() {
    for victim in [0, 1] {
        let mut world = started(local(1));
        for _ in 0..2 {
            let new = add(&mut world, 0);
            join(&mut world, new);
        }
        world.crash(victim, POWER_LOSS);
        world.wipe(victim);
        world.set_links_of(victim, Link::CUT);
        world.start(victim).unwrap();
        assert!(call(&mut world, victim, "SET key value").starts_with("-CLUSTERDOWN "));
        world.set_links_of(victim, Link::default());
        world.run_for(SECOND);
        assert!(has_stepped_down(&mut world, victim));
        world.check().unwrap();
    }
}

#[test]
fn a_member_returns_to_peers_that_it_has_never_heard_of() {
    let mut world = started(local(3));
    world.crash(2, POWER_LOSS);
    for old in [0, 1] {
        let new = add(&mut world, 1);
        join(&mut world, new);
        world.run_for(SECOND);
        assert_eq!(change(&mut world, new, remove(old)), Ok(Ok(())));
        until(&mut world, |world| !world.is_up(old));
    }
    call(&mut world, 4, "SET key new");
    until(&mut world, |world| !world.is_up(0) && !world.is_up(1));
    join(&mut world, 2);
    world.crash(3, POWER_LOSS);
    assert_eq!(call(&mut world, 2, "GET key"), "$3 new");
}

/// The old quorum that it asks has a removed member in it, which knows of no later write.
#[test]
fn a_read_on_a_member_that_has_missed_a_change_is_not_stale() {
    let mut world = started(local(3));
    call(&mut world, 0, "SET key old");
    world.set_links_of(2, Link::CUT);
    let new = add(&mut world, 0);
    world.set_links_of(2, Link::CUT);
    join(&mut world, new);
    call(&mut world, new, "SET key new");
    let read = send(&mut world, 2, "GET key");
    world.run_for(10 * MS);
    world.set_links_of(2, Link::default());
    assert_eq!(reply(&mut world, read), "$3 new");
}

#[test]
fn writes_that_are_ordered_behind_a_change_run_once_and_in_order_or_fail_for_certain() {
    let mut world = started(Setup { latency: 20 * MS, members: 5, ..local(3) });
    world.run_for(2 * SECOND);
    let (stayer, leaver) = (world.connect(0).unwrap(), world.connect(2).unwrap());
    for step in 0..200 {
        if step == 100 {
            world.ask_for(1, remove(2));
        }
        world.send(stayer, "INCR stayer\n");
        if step < 130 {
            world.send(leaver, "INCR leaver\n");
        }
        world.run_for(MS);
    }
    world.run_for(2 * SECOND);
    let expected: String = (1..=200).map(|count| format!(":{count}\r\n")).collect();
    assert_eq!(String::from_utf8(world.receive(stayer)).unwrap(), expected);
    let replies = String::from_utf8(world.receive(leaver)).unwrap();
    let (done, refused) = (replies.matches(':').count(), replies.matches("-CLUSTERDOWN").count());
    // A proxy goes on with another member.
    assert_eq!(refused == 0, world.setup().engine == Engine::HotStuff);
    assert!(done + refused == 130, "{replies}");
    assert_eq!(call(&mut world, 0, "INCR leaver"), format!(":{}", done + 1));
}

#[test]
fn a_learner_catches_up_over_a_slow_link_while_writes_go_on() {
    let setup = local(3);
    let limits = Limits { checkpoint_bytes: 400 << 10, chunk_bytes: 4 << 10, ..setup.limits };
    let mut world = started(Setup { limits, audits_tables: false, ..setup });
    let mut traffic = Traffic::new(&mut world, [0, 1], Arrivals::Poisson(50.0));
    traffic.run(&mut world, 20 * SECOND);
    let new = add(&mut world, 0);
    world.set_links_of(new, Link { delay: 40 * MS, loss: 0.01, ..Link::default() });
    world.start(new).unwrap();
    let before = world.status(0).unwrap().checkpointed;
    smoothly(&mut world, &mut traffic, |world| is_ready(world, new));
    assert!(world.status(0).unwrap().checkpointed > before + 50);
}

#[test]
fn a_leader_whose_disk_fills_steps_aside_says_why_and_returns() {
    let mut world = started(with_frequent_checkpoints(local(3)));
    let full = leader_or_any(&world);
    let [other, third] = [(full + 1) % 3, (full + 2) % 3];
    let mut traffic = Traffic::new(&mut world, [other, third], Arrivals::Poisson(200.0));
    world.disk(full).set_full(true);
    let end = world.now() + 10 * SECOND;
    smoothly(&mut world, &mut traffic, |world| world.now() > end);
    assert!(world.status(other).unwrap().members[full].is_disk_full);
    assert!(world.leader() != Some(full) && !is_ready(&world, full));

    // It has no room for a vote, so it makes no quorum.
    world.run_for(SECOND);
    world.set_links_of(third, Link::CUT);
    assert!(call(&mut world, other, "INCR n").starts_with("-UNKNOWN "));
    world.disk(full).set_full(false);
    until(&mut world, |world| is_ready(world, full));
    world.run_for(SECOND);
    world.crash(full, POWER_LOSS);
    world.start(full).unwrap();
    assert_eq!(call(&mut world, full, "INCR n"), ":2");
    world.check().unwrap();
}

#[test]
fn two_hundred_kills_under_load_leave_members_that_audit_alike() {
    let mut world = started(with_frequent_checkpoints(local(3)));
    for kill in 0..200 {
        (0..30).for_each(|at| _ = send(&mut world, at % 3, &format!("APPEND {at} {kill}")));
        world.run_for(Duration::from_micros(137 * (kill % 23)));
        let victim = (kill * kill / 7 % 3) as usize;
        world.crash(victim, POWER_LOSS);
        world.start(victim).unwrap();
        // A member that has fallen behind cannot catch up in the few milliseconds that it otherwise lives.
        world.run_for(if kill % 10 == 9 { 200 * MS } else { 5 * MS });
    }
    world.run_for(20 * SECOND);
    let audited = [0, 1, 2].map(|member| world.status(member).unwrap().checked.unwrap());
    assert!(audited[0] > 200 && audited == [audited[0]; 3] && world.check().is_ok(), "{audited:?}");
}

#[test]
fn a_leader_that_is_told_to_stop_hands_over_at_once() {
    let mut world = started(local(3));
    let leader = leader_or_any(&world);
    world.retire(leader);
    world.run_for(2 * MS);
    assert_ne!(world.leader(), Some(leader));
    assert_eq!(world.leader().is_none(), world.setup().engine == Engine::Rabia);
}

#[test]
fn a_learner_that_returns_far_behind_gets_no_vote_until_it_has_caught_up() {
    let mut world = started(local(3));
    let new = add(&mut world, 0);
    world.start(new).unwrap();
    while !world.has_snapshot_work(new) {
        world.run_for(MS / 20);
    }
    world.set_links_of(new, Link::CUT);
    until(&mut world, |world| world.status(new).unwrap().epoch == 2);
    world.crash(new, POWER_LOSS);
    Traffic::new(&mut world, [0], Arrivals::Poisson(500.0)).run(&mut world, 2 * SECOND);
    founders(&world).for_each(|voter| world.set_link(new, voter, Link::default()));
    world.start(new).unwrap();
    world.run_for(15 * SECOND);
    assert_eq!(world.epoch(), 2);
    world.set_links_of(new, Link::default());
    until(&mut world, |world| is_ready(world, new));
}

#[test]
fn a_founder_whose_checkpoint_is_ahead_of_its_log_at_the_founding_restarts() {
    for stuck_after in 0..30 {
        let setup = local(3);
        let mut world =
            World::new(Setup { limits: Limits { unsaved_bytes: 100, ..setup.limits }, ..setup });
        world.run_for(MS / 20 * stuck_after);
        world.set_log_stuck(2, true);
        (0..20).for_each(|key| {
            _ = (send(&mut world, 0, &format!("SET {key} value")), world.run_for(MS))
        });
        world.crash(2, Crash { disk_steps: 0, loses_power: true });
        world.set_log_stuck(2, false);
        join(&mut world, 2);
        assert_eq!(call(&mut world, 2, "INCR n"), ":1");
    }
}

#[test]
fn a_member_that_was_rolled_back_across_a_change_is_recognised_after_all_have_restarted() {
    let mut world = started(local(3));
    world.crash(1, POWER_LOSS);
    let copy = world.copy_of_disk(1);
    join(&mut world, 1);
    add(&mut world, 0);
    assert_eq!(call(&mut world, 1, "SET key value"), "+OK");
    world.run_for(SECOND);
    founders(&world).for_each(|member| world.crash(member, POWER_LOSS));
    *world.disk(1) = copy;
    founders(&world).for_each(|member| world.start(member).unwrap());
    world.run_for(SECOND);
    assert!(has_stepped_down(&mut world, 1));
}
