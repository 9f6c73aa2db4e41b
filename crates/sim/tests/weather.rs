//! Slow and half-broken networks, disks and leaders, with no setting changed.

use std::time::Duration;

use hedgerow_consensus::EngineKind as Engine;
use hedgerow_sim::{Arrivals, Crash, Link, Sample, Setup, Traffic, World};

use crate::common::{POWER_LOSS, send};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

fn started(setup: Setup) -> World {
    let mut world = World::new(Setup { audits_tables: false, ..setup });
    world.run_for(3 * SECOND);
    world
}

fn late(delay: Duration) -> Link {
    Link { delay, ..Link::default() }
}

fn delay_sends(world: &mut World, from: usize, delay: Duration) {
    (0..world.setup().members).for_each(|to| world.set_link(from, to, late(delay)));
}

fn quantile(samples: &[Sample], share: f64) -> Duration {
    let mut latencies = Vec::from_iter(samples.iter().map(|sample| sample.latency));
    latencies.sort();
    latencies[((latencies.len() - 1) as f64 * share) as usize]
}

/// Returns the samples, and each leader in turn.
fn watch(world: &mut World, traffic: &mut Traffic, span: Duration) -> (Vec<Sample>, Vec<usize>) {
    let (end, mut samples, mut leaders) = (world.now() + span, Vec::new(), Vec::new());
    while world.now() < end {
        leaders.extend(world.leader());
        samples.extend(traffic.run(world, 10 * MS));
    }
    leaders.dedup();
    world.check().unwrap();
    (samples, leaders)
}

#[test]
fn a_disk_that_takes_four_seconds_to_sync_is_named_and_slows_no_other_members_clients() {
    for victim in 0..3 {
        let mut world = started(Setup::local(3));
        let healthy = [(victim + 1) % 3, (victim + 2) % 3];
        let mut traffic = Traffic::new(&mut world, healthy, Arrivals::Poisson(100.0));
        let usual = quantile(&traffic.run(&mut world, 5 * SECOND), 0.99);
        world.set_sync_time(victim, 4 * SECOND);
        let (samples, _) = watch(&mut world, &mut traffic, 60 * SECOND);
        assert!(quantile(&samples, 1.0).max(traffic.longest_wait(&world)) < 200 * MS);
        assert!(
            quantile(&samples, 0.99) < 2 * usual,
            "{:?} after {usual:?}",
            quantile(&samples, 0.99)
        );
        let members = world.status(healthy[0]).unwrap().members;
        assert!((0..3).all(|it| (members[it].sync_time > SECOND) == (it == victim)));
        assert_ne!(world.leader(), Some(victim));
    }
}

#[test]
fn every_member_that_reaches_a_majority_commits_across_a_half_failed_switch() {
    for (members, latency, loss) in [(3, MS / 10, 0.0), (5, 150 * MS, 0.01)] {
        for cuts in [&[(0, 1), (1, 0)][..], &[(0, 1)], &[(1, 0)]] {
            let mut world = started(Setup { latency, ..Setup::local(members) });
            (0..members)
                .for_each(|member| world.set_links_of(member, Link { loss, ..Link::default() }));
            let mut traffic = Traffic::new(&mut world, 0..members, Arrivals::Poisson(20.0));
            cuts.iter().for_each(|&(from, to)| world.set_link(from, to, Link::CUT));
            watch(&mut world, &mut traffic, 10 * SECOND);
            let (samples, leaders) = watch(&mut world, &mut traffic, 20 * SECOND);
            for member in 0..members {
                let own = Vec::from_iter(samples.iter().copied().filter(|it| it.member == member));
                let median = quantile(&own, 0.5);
                assert!(
                    own.len() > 320 && median < 8 * latency + MS,
                    "{cuts:?}, {member}: {median:?}"
                );
            }
            assert!(leaders.len() <= 2, "{members} members, {cuts:?}: {leaders:?}");
        }
    }
}

#[test]
fn a_client_keeps_most_of_its_rate_while_a_delay_follows_the_leader() {
    let mut world = started(Setup::local(3));
    let mut rates = Vec::new();
    for phase in 0..7 {
        let leader = world.leader().unwrap();
        let delay = |member| if phase > 0 && member == leader { 500 * MS } else { Duration::ZERO };
        (0..3).for_each(|member| delay_sends(&mut world, member, delay(member)));
        let mut traffic =
            Traffic::new(&mut world, [(leader + 1 + phase % 2) % 3], Arrivals::Closed(1));
        let samples = traffic.run(&mut world, 3 * SECOND);
        assert!(quantile(&samples, 1.0) < 100 * MS, "phase {phase}: {:?}", quantile(&samples, 1.0));
        rates.push(samples.len());
    }
    assert!(rates.iter().all(|rate| rate * 10 > rates[0] * 7), "{rates:?}");
}

/// Member `far` is far from the others, and the shortest way between any two is through `near`.
fn lay_out(world: &mut World, far: usize, near: usize) {
    for (from, to) in (0..5).flat_map(|from| (0..5).map(move |to| (from, to))) {
        let reach =
            |member| [(far, 90), (near, 2)].iter().find(|it| it.0 == member).map_or(20, |it| it.1);
        let detour = if [from, to].contains(&near) { 0 } else { 30 };
        let delay = MS * (reach(from) + reach(to) + detour);
        world.set_link(from, to, Link { jitter: 2 * MS, ..late(delay) });
    }
}

#[test]
fn the_lead_finds_the_best_member_stays_there_and_moves_when_another_becomes_better() {
    for seed in 0..4 {
        let mut world = started(Setup { seed, ..Setup::local(5) });
        let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(50.0));
        for (far, near, seconds) in [(0, 3, 2), (1, 4, 4)] {
            lay_out(&mut world, far, near);
            watch(&mut world, &mut traffic, seconds * SECOND);
            assert_eq!(world.leader(), Some(near), "seed {seed}");
            watch(&mut world, &mut traffic, 3 * SECOND);
            let before = world.status(near).unwrap().engine;
            assert_eq!(watch(&mut world, &mut traffic, 20 * SECOND).1, [near], "seed {seed}");
            let after = world.status(near).unwrap().engine;
            let fast = after.fast_decisions - before.fast_decisions;
            assert!(
                fast * 100 >= (after.decisions - before.decisions) * 99,
                "{before:?}, {after:?}"
            );
            assert!((0..5).all(|it| world.status(it).unwrap().engine.schedule == after.schedule));
            assert_ne!(after.schedule[1].index(), far);
        }
    }
}

#[test]
fn a_handover_costs_a_client_about_one_round_trip() {
    let mut world = started(Setup { latency: 50 * MS, ..Setup::local(5) });
    let member = (world.leader().unwrap() + 2) % 5;
    let mut traffic = Traffic::new(&mut world, [member], Arrivals::Poisson(200.0));
    let (samples, leaders) = watch(&mut world, &mut traffic, 5 * SECOND);
    assert_eq!(leaders[1..], [member], "the lead goes to where the clients are");
    assert!(quantile(&samples, 1.0) < 330 * MS, "{:?}", quantile(&samples, 1.0));
    assert!(quantile(&samples, 0.5) < 120 * MS, "{:?}", quantile(&samples, 0.5));
}

#[test]
fn on_short_links_the_lead_follows_a_heavy_load_but_neither_a_light_nor_an_even_one() {
    for (rate, offsets, moves) in
        [(3000.0, 1..2, true), (100.0, 1..2, false), (3000.0, 1..3, false)]
    {
        let mut world = started(Setup::local(3));
        let leader = world.leader().unwrap();
        let members = offsets.map(|offset| (leader + offset) % 3);
        let mut traffic = Traffic::new(&mut world, members, Arrivals::Poisson(rate));
        let expected =
            Vec::from_iter([leader].into_iter().chain(moves.then_some((leader + 1) % 3)));
        assert_eq!(watch(&mut world, &mut traffic, 3 * SECOND).1, expected, "{rate} a second");
    }
}

#[test]
fn a_hiccup_of_the_leader_is_hedged_and_does_not_depose_it() {
    let mut world = started(Setup::local(3));
    let leader = world.leader().unwrap();
    let mut traffic = Traffic::new(&mut world, [(leader + 1) % 3], Arrivals::Poisson(500.0));
    for _ in 0..20 {
        world.set_paused(leader, true);
        assert!(!traffic.run(&mut world, 20 * MS).is_empty());
        world.set_paused(leader, false);
        assert_eq!(watch(&mut world, &mut traffic, 200 * MS).1, [leader]);
    }
}

#[test]
fn any_hedging_delay_at_any_distance_carries_the_load_and_outlives_the_leader() {
    for latency in [MS / 40, 5 * MS, 250 * MS] {
        for hedge_delay in [None, Some(Duration::ZERO), Some(3600 * SECOND)] {
            let mut world = started(Setup { latency, hedge_delay, ..Setup::local(3) });
            world.run_for(5 * SECOND);
            let (leader, round) = (world.leader().unwrap(), 2 * latency + MS);
            let members = [(leader + 1) % 3, (leader + 2) % 3];
            let mut traffic = Traffic::new(&mut world, members, Arrivals::Poisson(100.0));
            let (samples, leaders) = watch(&mut world, &mut traffic, 10 * SECOND);
            let rounds = quantile(&samples, 0.5).div_duration_f64(round);
            let most = if hedge_delay == Some(Duration::ZERO) { 6.0 } else { 1.15 };
            assert!(
                samples.len() > 1400 && rounds < most,
                "{latency:?}, {hedge_delay:?}: {} in {rounds} rounds",
                samples.len()
            );
            // Jitter can make another member look better for a moment, but the lead must not go to and fro.
            assert!(leaders.len() <= 2, "{latency:?}, {hedge_delay:?}: {leaders:?}");
            let leader = world.leader().unwrap();
            let mut traffic = Traffic::new(
                &mut world,
                [(leader + 1) % 3, (leader + 2) % 3],
                Arrivals::Poisson(100.0),
            );
            world.set_paused(leader, true);
            traffic.run(&mut world, 20 * round + SECOND);
            assert!(traffic.longest_wait(&world) < 8 * round, "{latency:?}, {hedge_delay:?}");
        }
    }
}

#[test]
fn a_lane_that_reaches_only_the_leader_quickly_slows_no_other_and_does_not_starve() {
    let mut world = started(Setup { latency: 10 * MS, ..Setup::local(5) });
    let leader = world.leader().unwrap();
    let slow = (leader + 2) % 5;
    let mut ours = Traffic::new(&mut world, [leader], Arrivals::Poisson(400.0));
    let usual = quantile(&ours.run(&mut world, 3 * SECOND), 0.5);
    (0..5).filter(|&to| to != leader).for_each(|to| world.set_link(slow, to, late(400 * MS)));
    let mut both =
        Traffic::new(&mut world, [leader, leader, leader, slow], Arrivals::Poisson(100.0));
    both.run(&mut world, 2 * SECOND);
    let (of_slow, others): (Vec<_>, Vec<_>) =
        both.run(&mut world, 5 * SECOND).into_iter().partition(|sample| sample.member == slow);
    assert!(quantile(&others, 0.9) < usual * 3 / 2, "{:?} after {usual:?}", quantile(&others, 0.9));
    assert!(of_slow.len() > 400 && quantile(&of_slow, 1.0) < SECOND);
}

#[test]
fn bulk_data_that_fills_a_members_links_is_sent_about_once_and_delays_no_vote() {
    let bandwidth = 10_000_000;
    let mut world = started(Setup { bandwidth: Some(bandwidth), ..Setup::local(3) });
    let leader = world.leader().unwrap();
    let mut heavy = Traffic::new(&mut world, [leader], Arrivals::Closed(4)).with_bursts(4, 100_000);
    heavy.run(&mut world, 3 * SECOND);
    let (before, bursts) = (world.bytes_sent(), heavy.run(&mut world, 5 * SECOND).len() as u64);
    let needed = bursts * 400_000 * 2;
    assert!(
        needed > 5 * bandwidth * 8 / 10 && world.bytes_sent() - before < needed * 12 / 10,
        "{bursts}"
    );
    let members = world.status((leader + 1) % 3).unwrap().members;
    assert!(members[leader].round_trip < 2 * MS, "{members:?}");
}

#[test]
fn a_slow_machine_hands_the_lead_to_one_of_several_that_are_as_good() {
    let mut world = started(Setup::local(5));
    let leader = world.leader().unwrap();
    world.set_slowness(leader, 8 * MS);
    let others = (0..5).filter(|&member| member != leader);
    let mut traffic = Traffic::new(&mut world, others, Arrivals::Poisson(200.0));
    assert_eq!(watch(&mut world, &mut traffic, 2 * SECOND).1.len(), 2);
    assert!(quantile(&traffic.run(&mut world, SECOND), 0.5) < MS);
}

#[test]
fn the_best_member_is_not_given_the_lead_while_it_catches_up() {
    let mut world = started(Setup::local(5));
    world.crash(3, Crash { disk_steps: 0, loses_power: false });
    let mut traffic = Traffic::new(&mut world, [1, 2, 4], Arrivals::Poisson(300.0));
    traffic.run(&mut world, 20 * SECOND);
    lay_out(&mut world, 0, 3);
    traffic.run(&mut world, 20 * SECOND);
    world.start(3).unwrap();
    while world.leader() != Some(3) {
        traffic.run(&mut world, 10 * MS);
        assert!(world.now() < 90 * SECOND && traffic.longest_wait(&world) < 500 * MS);
    }
    assert!(world.status(3).unwrap().applied + 200 > world.status(1).unwrap().applied);
}

#[test]
fn under_each_crash_tolerant_engine_the_others_go_on_while_a_changing_minority_is_late() {
    for &engine in Engine::CRASH_TOLERANT {
        let mut world = started(Setup { engine, latency: 60 * MS, ..Setup::local(5) });
        for victims in [[0, 1], [2, 4], [1, 3], [0, 2]] {
            let delay = |member| if victims.contains(&member) { 500 * MS } else { Duration::ZERO };
            (0..5).for_each(|member| delay_sends(&mut world, member, delay(member)));
            let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(50.0));
            let (samples, _) = watch(&mut world, &mut traffic, 8 * SECOND);
            let (late, others): (Vec<Sample>, Vec<_>) =
                samples.iter().partition(|it| victims.contains(&it.member));
            let median = quantile(&others, 0.5);
            assert!(others.len() > 1000 && median < SECOND, "{engine}: {median:?}");
            assert!(late.len() > 400, "{engine}: {} of the late members' writes", late.len());
        }
    }
}

#[test]
fn under_each_crash_tolerant_engine_a_member_that_dies_or_freezes_costs_the_others_milliseconds() {
    for (&engine, victim) in
        Engine::CRASH_TOLERANT.iter().flat_map(|it| (0..3).map(move |at| (it, at)))
    {
        for freezes in [false, true] {
            let mut world = started(Setup { engine, ..Setup::local(3) });
            let others = [(victim + 1) % 3, (victim + 2) % 3];
            let mut traffic = Traffic::new(&mut world, others, Arrivals::Poisson(500.0));
            traffic.run(&mut world, SECOND);
            match freezes {
                true => world.set_paused(victim, true),
                false => world.crash(victim, Crash { disk_steps: 0, loses_power: false }),
            }
            let slowest = quantile(&watch(&mut world, &mut traffic, 2 * SECOND).0, 1.0);
            assert!(slowest < 15 * MS, "{engine}, {victim}: {slowest:?}");
        }
    }
}

#[test]
fn racs_commits_by_its_fallback_alone_when_its_timer_is_zero() {
    let setup = Setup { engine: Engine::Racs, latency: 10 * MS, ..Setup::local(5) };
    let mut world = started(Setup { hedge_delay: Some(Duration::ZERO), ..setup });
    let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(200.0));
    let (samples, _) = watch(&mut world, &mut traffic, 10 * SECOND);
    let report = world.status(0).unwrap().engine;
    assert!(samples.len() > 9500 && report.fast_decisions * 2 < report.decisions, "{report:?}");
}

#[test]
fn racs_moves_the_lead_to_the_best_member_and_keeps_it_there() {
    let mut world = started(Setup { engine: Engine::Racs, ..Setup::local(5) });
    let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(50.0));
    lay_out(&mut world, 0, 3);
    watch(&mut world, &mut traffic, 5 * SECOND);
    assert_eq!(watch(&mut world, &mut traffic, 20 * SECOND).1, [3]);
}

#[test]
fn a_member_of_racs_whose_peers_go_for_good_amid_a_fallback_stops_writing() {
    for step in 0..20 {
        let setup =
            Setup { engine: Engine::Racs, hedge_delay: Some(Duration::ZERO), ..Setup::local(3) };
        let mut world = started(setup);
        send(&mut world, 1, "INCR n");
        world.run_for(step * MS / 5);
        [0, 2].into_iter().for_each(|member| world.crash(member, POWER_LOSS));
        world.run_for(world.setup().limits.checkpoint_interval + 15 * SECOND);
        assert!(world.disks_idle_for() > 10 * SECOND, "{step}: {:?}", world.disks_idle_for());
    }
}

/// A write waits for a hop to the leader, the silence, three rounds of 100 ms and a hop back. Hedging only once the
/// decision is overdue takes over 700 ms.
#[test]
fn on_long_links_the_first_in_line_hedges_as_soon_as_the_leader_falls_silent() {
    for seed in 0..3 {
        let mut world = World::new(Setup { seed, audits_tables: false, ..Setup::local(5) });
        (0..5).for_each(|member| world.set_links_of(member, late(50 * MS)));
        world.run_for(5 * SECOND);
        let mut traffic = Traffic::new(&mut world, 0..5, Arrivals::Poisson(50.0));
        traffic.run(&mut world, 2 * SECOND);
        world.set_paused(world.leader().unwrap(), true);
        let longest =
            traffic.run(&mut world, 3 * SECOND).iter().map(|it| it.latency).max().unwrap();
        assert!(longest < 650 * MS, "seed {seed}: {longest:?}");
    }
}
