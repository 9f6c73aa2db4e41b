//! Members killed, frozen and replaced under load. What the clients saw must be linearizable.

use std::sync::atomic::{AtomicBool, Ordering};

use hedgerow::Engine;
use hedgerow_bench::{Cluster, Turn};
use rustix::process::Signal;

use super::ENGINE;
use crate::conformance::load::{Load, StopOnDrop, start, under_load};

/// Those that bear one fault, and two.
const SMALL: usize = if matches!(ENGINE, Engine::HotStuff) { 4 } else { 3 };
const LARGE: usize = 2 * SMALL - 1;

/// The fewest that `init` takes.
const LEAST: usize = if matches!(ENGINE, Engine::HotStuff) { SMALL } else { 1 };

fn all_but(size: usize, left_out: &[usize]) -> Vec<usize> {
    (0..size).filter(|member| !left_out.contains(member)).collect()
}

#[test]
fn the_leader_and_then_each_member_is_killed_and_restarted() {
    under_load(ENGINE, SMALL, |cluster, load| {
        for victim in [None, Some(0), Some(1), Some(2), None] {
            let victim = victim.unwrap_or_else(|| cluster.leader(0).unwrap());
            cluster.processes[victim] = None;
            load.await_progress(all_but(SMALL, &[victim]));
            cluster.restart(victim).unwrap();
            load.await_progress([victim]);
        }
    });
}

#[test]
fn each_new_leader_is_frozen_and_thawed() {
    under_load(ENGINE, SMALL, |cluster, load| {
        for _ in 0..4 {
            let leader = cluster.leader(0).unwrap();
            cluster.process(leader).signal(Signal::STOP).unwrap();
            load.await_progress(all_but(SMALL, &[leader]));
            cluster.process(leader).signal(Signal::CONT).unwrap();
            load.await_progress([leader]);
        }
    });
}

#[test]
fn all_members_are_killed_at_once() {
    for size in [LEAST, SMALL] {
        under_load(ENGINE, size, |cluster, load| {
            for _ in 0..3 {
                (0..size).for_each(|member| cluster.process(member).signal(Signal::KILL).unwrap());
                (0..size).for_each(|member| cluster.restart(member).unwrap());
                load.await_progress(0..size);
            }
        });
    }
}

#[test]
fn the_others_go_on_with_one_dead_and_one_frozen() {
    under_load(ENGINE, LARGE, |cluster, load| {
        let dead = cluster.leader(0).unwrap();
        let frozen = (dead + 1) % LARGE;
        cluster.process(frozen).signal(Signal::STOP).unwrap();
        cluster.processes[dead] = None;
        load.await_progress(all_but(LARGE, &[dead, frozen]));
        cluster.restart(dead).unwrap();
        cluster.process(frozen).signal(Signal::CONT).unwrap();
    });
}

#[test]
fn the_engine_changes_to_each_other_while_a_member_is_down() {
    under_load(ENGINE, SMALL, |cluster, load| {
        for (victim, &engine) in Engine::ALL.iter().filter(|&&it| it != ENGINE).enumerate() {
            let set = |cluster: &Cluster| cluster.administer(&["engine", "set"], &[&engine.to_string()]);
            if [engine, ENGINE].contains(&Engine::HotStuff) {
                assert!(set(cluster).unwrap_err().to_string().contains("to or from hotstuff"));
                continue;
            }
            cluster.processes[victim] = None;
            set(cluster).unwrap();
            load.await_progress(all_but(SMALL, &[victim]));
            cluster.restart(victim).unwrap();
            load.await_progress([victim]);
            assert_eq!(cluster.status(victim).unwrap().engine, engine.to_string());
        }
    });
}

#[test]
fn a_cluster_grows_shrinks_replaces_and_restarts_every_member_and_no_client_sees_an_error() {
    let mut cluster = start(ENGINE, LEAST);
    let (load, wanted) = (&Load::new(LEAST + 4), &[(); LEAST + 4].map(|()| AtomicBool::new(false)));
    std::thread::scope(|scope| {
        let (_stop, mut clients) = (StopOnDrop(load), [(); LEAST + 4].map(|()| None));
        let on_turn = |cluster: &Cluster, turn| {
            match turn {
                Turn::Serves(member) => {
                    let client = cluster.client(member)?;
                    wanted[member].store(true, Ordering::SeqCst);
                    clients[member] =
                        Some(scope.spawn(move || {
                            load.run_strict_client(member, client, &wanted[member])
                        }));
                    load.await_progress([member]);
                }
                Turn::Leaves(member) => {
                    wanted[member].store(false, Ordering::SeqCst);
                    clients[member].take().unwrap().join().unwrap();
                }
            }
            Ok(())
        };
        cluster.tour(on_turn).unwrap();
    });
    load.check(&cluster);
}
