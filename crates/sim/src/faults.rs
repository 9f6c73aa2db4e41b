//! Random faults, and their repair.

use std::time::Duration;

use hedgerow_disk::DiskError;
use hedgerow_replica::Fault;
use rand::RngExt;

use crate::{Crash, Link, Violation, World};

/// Wall clocks step by multiples of this. A member does not log a much smaller step, which would
/// blur the time checker's bounds.
const CLOCK_STEP_MICROS: i64 = 50_000;

/// How far a wall clock may be set off, in those steps: a second, an hour and a year.
const CLOCK_REACHES: [i64; 3] = [20, 72_000, 630_000_000];

/// Does one thing to the world: mostly harm, and often enough repair that work gets done.
pub(crate) fn strike(world: &mut World, rng: &mut impl RngExt) -> Result<(), Violation> {
    let (members, round) = (world.hosts(), world.setup().round());
    // The leader, and whoever is busy with a snapshot, have the most to lose.
    let busy = (0..members).find(|&member| world.has_snapshot_work(member));
    let favourite = busy.or(world.leader()).filter(|_| rng.random_bool(0.5));
    let victim = favourite.unwrap_or_else(|| rng.random_range(0..members));
    let other = rng.random_range(0..members);

    match rng.random_range(0..26) {
        0 | 1 => world.crash(victim, crash(rng)),
        2..=5 => {
            world.crash(victim, crash(rng));
            restart(world, victim, rng)?;
        }
        6 | 7 => {
            (0..members).for_each(|member| world.crash(member, crash(rng)));
            (0..members).try_for_each(|member| restart(world, member, rng))?;
        }
        8 => world.set_paused(victim, true),
        9 => world.set_link(victim, other, Link::CUT),
        10 => {
            world.set_link(victim, other, Link::CUT);
            world.set_link(other, victim, Link::CUT);
        }
        11 => world.set_links_of(victim, Link::CUT),
        12 => {
            let sides: Vec<bool> = (0..members).map(|_| rng.random()).collect();
            let one_way = rng.random_bool(0.3);
            for (from, to) in pairs(members) {
                if sides[from] != sides[to] && (sides[from] || !one_way) {
                    world.set_link(from, to, Link::CUT);
                }
            }
        }
        13 => world.set_links_of(victim, bad_link(round, rng)),
        14 => pairs(members).for_each(|(from, to)| world.set_link(from, to, bad_link(round, rng))),
        15 | 16 => world.set_sync_time(victim, round * rng.random_range(2..40)),
        17 => {
            let reach = CLOCK_REACHES[rng.random_range(0..3)];
            let shared = rng.random_bool(0.5).then(|| rng.random_range(-reach..=reach));
            for member in 0..members {
                if member == victim || rng.random() {
                    let steps = shared.unwrap_or_else(|| rng.random_range(-reach..=reach));
                    world.set_clock_skew(member, steps * CLOCK_STEP_MICROS);
                }
            }
        }
        18 if world.setup().disk_bytes.is_some() && rng.random() => {
            (0..members).for_each(|member| world.disk(member).fill_up())
        }
        18 => world.disk(victim).set_full(true),
        19 => world.stall_execution(victim, round * rng.random_range(1..100)),
        20 | 21 => heal(world, &[victim, other], rng)?,
        _ => heal(world, &Vec::from_iter(0..members), rng)?,
    }
    Ok(())
}

fn pairs(members: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..members)
        .flat_map(move |from| (0..members).map(move |to| (from, to)))
        .filter(|(a, b)| a != b)
}

fn crash(rng: &mut impl RngExt) -> Crash {
    let disk_steps = if rng.random() { rng.random_range(0..2) } else { rng.random_range(0..10) };
    Crash { disk_steps, loses_power: rng.random_bool(0.7) }
}

fn bad_link(round: Duration, rng: &mut impl RngExt) -> Link {
    Link {
        loss: [0.0, 0.05, 0.3][rng.random_range(0..3)],
        repeats: [0.0, 0.2][rng.random_range(0..2)],
        delay: round * [0, 0, 1, 10][rng.random_range(0..4)],
        jitter: round * [0, 2, 30][rng.random_range(0..3)],
    }
}

/// Starts a member that is down, sometimes after letting it die during recovery too.
pub(crate) fn restart(
    world: &mut World,
    member: usize,
    rng: &mut impl RngExt,
) -> Result<(), Violation> {
    while !world.is_up(member) {
        let dies = rng.random_bool(0.15);
        world.disk(member).fail_after(dies.then(|| rng.random_range(0..8)));
        let outcome = world.start(member);
        world.disk(member).fail_after(None);
        match outcome {
            Ok(()) => {}
            Err(Fault::UnknownVersion { needed, .. }) if needed > world.release(member) => {
                world.install(member, needed)
            }
            Err(fault) if fault.is_disk_full() || world.excuses(member, &fault) => break,
            Err(Fault::Disk(DiskError::Io { .. })) if dies => world.crash(member, crash(rng)),
            Err(fault) => {
                return Err(Violation::Invariant(format!(
                    "member {member} cannot recover: {fault}"
                )));
            }
        }
    }
    Ok(())
}

/// Repairs `members` and the links among them. Their wall clocks stay as wrong as they were.
pub(crate) fn heal(
    world: &mut World,
    members: &[usize],
    rng: &mut impl RngExt,
) -> Result<(), Violation> {
    for &member in members {
        world.disk(member).set_full(false);
        world.disk(member).clear_out();
        restart(world, member, rng)?;
        world.set_paused(member, false);
        world.set_sync_time(member, world.setup().sync_time);
        members.iter().for_each(|&other| world.set_link(member, other, Link::default()));
    }
    Ok(())
}
