//! The index of deadlines, against a plain map.

use std::collections::BTreeMap;

use hedgerow_machine::{LogTime, StateMachine};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::*;

#[test]
fn counts_and_sweeps_agree_with_a_plain_map_and_do_not_depend_on_restarts() {
    for seed in 0..4 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let [mut steady, mut restarting] = [Server::new(), Server::new()];
        let mut model: BTreeMap<u32, Option<u64>> = BTreeMap::new();
        // With long lives only a full list of changes reaches the tree.
        let shortest_life = [1, 5000][seed as usize % 2];
        for _ in 0..60 {
            let mut commands = Vec::new();
            for _ in 0..rng.random_range(1..400) {
                let (key, life) =
                    (rng.random_range(0..3000), shortest_life + rng.random_range(0..300));
                commands.push(match rng.random_range(0..10) {
                    0 => {
                        model.remove(&key);
                        format!("DEL {key}")
                    }
                    1 => {
                        model.entry(key).and_modify(|deadline| *deadline = None);
                        format!("PERSIST {key}")
                    }
                    _ => {
                        model.insert(key, Some(steady.millis + life));
                        format!("SET {key} v PX {life}")
                    }
                });
            }
            let (commands, pause) = (commands.join(";"), rng.random_range(0..20));
            model.retain(|_, deadline| deadline.is_none_or(|it| it >= steady.millis + pause));
            for server in [&mut steady, restarting.restart()] {
                server.run(&commands);
                server.millis += pause;
                assert_eq!(server.run("DBSIZE"), format!(":{}", model.len()), "seed {seed}");
                if let Some(first) = model.values().flatten().min() {
                    let due = server.database.next_deadline().unwrap();
                    assert!(due <= LogTime::from_micros((first + 1) * 1000), "seed {seed}");
                }
            }
            assert_eq!(steady.database.digest(), restarting.database.digest(), "seed {seed}");
        }
        (0..4).for_each(|_| steady.pass(10_000));
        let lasting = model.values().filter(|it| it.is_none()).count();
        assert_eq!((steady.database.next_deadline(), steady.records()), (None, lasting as u64));
    }
}
