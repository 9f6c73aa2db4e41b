//! The ordered map against a plain map and a plain list.

use std::collections::BTreeMap;
use std::sync::Arc;

use hedgerow_disk::MemoryDirectory;
use hedgerow_store::{Error, Options, OrderedMap, Store, Table};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn store() -> Store {
    let mut options = Options::default();
    options.threads = false;
    Store::open_in(Arc::new(MemoryDirectory::default()), options).unwrap()
}

#[test]
fn it_agrees_with_a_plain_map_while_it_grows_and_shrinks_to_nothing() {
    for seed in 0..12 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let (store, mut map, mut model) = (store(), OrderedMap::new(7), BTreeMap::new());
        let shared = vec![0; [0, 40, 300, 1500][seed as usize % 4]];
        let key = |number: u16| [&shared[..], &number.to_be_bytes()].concat();
        for round in 0..40 {
            let mut table = Table::from(store.snapshot());
            for _ in 0..300 {
                let key = key(rng.random_range(0..1500));
                if rng.random_bool([0.9, 0.03][usize::from(round) / 10 % 2]) {
                    let value = vec![round; rng.random_range(0..9)];
                    let existed = map.insert(&mut table, &key, &value).unwrap();
                    assert_eq!(existed, model.insert(key, value).is_some(), "seed {seed}");
                } else {
                    assert_eq!(map.get(&table, &key).unwrap(), model.get(&key).map(Vec::as_slice));
                    assert_eq!(map.remove(&mut table, &key).unwrap(), model.remove(&key).is_some());
                }
            }
            store.write(&table.into_batch().unwrap()).unwrap();
            let (stored, first) = (store.snapshot().into(), key(rng.random_range(0..1500)));
            let expected = model.range(first.clone()..).map(|(key, value)| (&key[..], &value[..]));
            let found = || map.range(&stored, map.rank(&stored, &first).unwrap()..usize::MAX);
            assert!(found().map(Result::unwrap).eq(expected.clone()), "seed {seed}");
            assert!(found().rev().map(Result::unwrap).eq(expected.rev()), "seed {seed}");
        }
        let mut table = Table::from(store.snapshot());
        assert!(model.keys().all(|key| map.remove(&mut table, key).unwrap()));
        store.write(&table.into_batch().unwrap()).unwrap();
        assert_eq!(store.snapshot().scan().count(), 0, "seed {seed} left pages behind");
    }
}

#[test]
fn sorted_changes_that_are_applied_together_do_what_each_would_alone() {
    for seed in 0..8 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let (mut table, mut map, mut model) =
            (Table::default(), OrderedMap::new(7), BTreeMap::new());
        let shared = vec![0; [0, 14, 300, 1500][seed as usize % 4]];
        for round in 0..60u8 {
            let first = rng.random_range(0..3000u16);
            let numbers = first..first + rng.random_range(1..2000);
            let (density, adds) = (rng.random::<f64>(), [0.9, 0.0][usize::from(round) / 10 % 2]);
            let mut changes = Vec::new();
            for number in numbers {
                let key = [&shared[..], &number.to_be_bytes()].concat();
                let value = rng.random_bool(adds).then(|| vec![round; usize::from(round % 3)]);
                changes.extend(rng.random_bool(density).then_some((key, value)));
            }
            let borrowed = Vec::from_iter(changes.iter().map(|it| (&it.0[..], it.1.as_deref())));
            map.apply(&mut table, &borrowed).unwrap();
            for (key, value) in changes {
                assert_eq!(map.get(&table, &key).unwrap(), value.as_deref(), "seed {seed}");
                match value {
                    Some(value) => model.insert(key, value),
                    None => model.remove(&key),
                };
            }
            let expected = model.iter().map(|(key, value)| (&key[..], &value[..]));
            assert!(
                map.range(&table, 0..usize::MAX).map(Result::unwrap).eq(expected),
                "seed {seed}"
            );
            let largest = table.scan(0..=u64::MAX).map(|it| it.unwrap().1.len()).max();
            assert!(shared.len() > 100 || largest <= Some(1100), "a page has {largest:?} bytes");
        }
        let all = Vec::from_iter(model.keys().map(|key| (&key[..], None)));
        map.apply(&mut table, &all).unwrap();
        assert_eq!((map.len(), map.bytes(), table.scan(0..=u64::MAX).count()), (0, 0, 0));
    }
}

#[test]
fn spliced_by_rank_it_agrees_with_a_plain_list() {
    for seed in 0..6 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let (mut table, mut list, mut model) = (Table::default(), OrderedMap::new(0), Vec::new());
        for step in 0..30_000u32 {
            let start =
                [0, model.len(), rng.random_range(0..=model.len())][step as usize / 900 % 3];
            let removed = if rng.random_ratio(1, 2000) { 2000 } else { rng.random_range(0..5) / 4 };
            let ranks = start..model.len().min(start + removed);
            let copies = rng.random_range(0..[2, 30, 400][seed as usize % 3]);
            let new = rng.random_bool(0.8).then(|| step.to_le_bytes().repeat(copies));
            list.splice(&mut table, ranks.clone(), new.as_deref().map(|it| (&[][..], it))).unwrap();
            model.splice(ranks, new);
        }
        assert!(
            list.range(&table, 0..usize::MAX).map(|it| it.unwrap().1).eq(&model),
            "seed {seed}"
        );
        list.splice(&mut table, 0..model.len(), None).unwrap();
        assert_eq!(table.scan(0..=u64::MAX).count(), 0, "seed {seed} left pages behind");
    }
}

#[test]
fn pages_stay_small_and_full_and_a_lost_one_is_an_error() {
    let (mut table, mut map) = (Table::default(), OrderedMap::new(1));
    let key = u32::to_be_bytes;
    (0..64_000).for_each(|number| _ = map.insert(&mut table, &key(number), b"").unwrap());
    let sizes =
        |table: &Table| Vec::from_iter(table.scan(0..=u64::MAX).map(|it| it.unwrap().1.len()));
    assert!(sizes(&table).len() < 1030 && sizes(&table).iter().all(|&size| size <= 1024));
    for number in (0..64_000).filter(|number| number % 64 != 0) {
        map.remove(&mut table, &key(number)).unwrap();
    }
    assert!(sizes(&table).len() < 100, "{} pages for 1,000 entries", sizes(&table).len());

    table.delete(&[1, 1]);
    assert!(matches!(map.get(&table, &key(0)), Err(Error::BrokenPage)));
}
