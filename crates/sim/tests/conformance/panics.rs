//! A command on which every member's machine panics.

use hedgerow_sim::{Crash, Setup, World};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::local;
use crate::common::*;

fn halted_at(world: &World, member: usize) -> Option<u64> {
    world.status(member)?.halt.map(|halt| halt.position())
}

#[test]
fn a_skip_outlasts_a_power_loss_at_any_step_and_leaves_nothing_of_the_command() {
    for seed in 0..12 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut world = started(with_frequent_checkpoints(Setup { seed, ..local(3) }));
        world.poison("poison");
        (0..3 * seed).for_each(|_| drop(call(&mut world, 0, "INCR n")));
        send(&mut world, 1, "INCR n\nSET poison 1");
        until(&mut world, |world| founders(world).all(|it| halted_at(world, it).is_some()));
        let position = halted_at(&world, 0).unwrap();
        world.run_for(SECOND);
        assert!(world.status(0).unwrap().has_quorum && !is_ready(&world, 0));

        // One promise is missing, so nobody may go on.
        founders(&world).skip(1).for_each(|member| _ = world.skip(member, position));
        world.run_for(SECOND);
        assert!(founders(&world).all(|it| halted_at(&world, it) == Some(position)));
        while halted_at(&world, 0).is_some() {
            world.skip(0, position);
            world.run_for(MS * rng.random_range(0..4) / 2);
            let victim = rng.random_range(founders(&world));
            world.crash(victim, Crash { disk_steps: rng.random_range(0..6), loses_power: true });
            world.start(victim).unwrap();
            world.run_for(SECOND);
        }
        until(&mut world, |world| founders(world).all(|it| is_ready(world, it)));
        for member in founders(&world) {
            assert_eq!(call(&mut world, member, "EXISTS poison"), ":0");
            assert_eq!(call(&mut world, member, "INCRBY n 0"), format!(":{}", 3 * seed));
        }
        world.check().unwrap();
    }
}
