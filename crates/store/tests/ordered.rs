//! The ordered map against a plain one.

use std::collections::BTreeMap;
use std::sync::Arc;

use hedgerow_disk::MemoryDirectory;
use hedgerow_store::{Batch, Error, Options, OrderedMap, Store, Table};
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
        let (store, map, mut model) = (store(), OrderedMap::new("map"), BTreeMap::new());
        let longest = [2, 40, 1500][seed as usize % 3];
        let key =
            |number: u16| number.to_be_bytes().repeat(1 + usize::from(number) * 31 % longest / 2);
        for round in 0..40 {
            let mut table = Table::from(store.snapshot());
            for _ in 0..150 {
                let (key, value) =
                    (key(rng.random_range(0..2000)), vec![round; rng.random_range(0..9)]);
                if rng.random_bool(if round < 20 { 0.9 } else { 0.1 }) {
                    let existed = map.insert(&mut table, &key, &value).unwrap();
                    assert_eq!(existed, model.insert(key, value).is_some(), "seed {seed}");
                } else {
                    assert_eq!(map.get(&table, &key).unwrap(), model.get(&key).map(Vec::as_slice));
                    assert_eq!(map.remove(&mut table, &key).unwrap(), model.remove(&key).is_some());
                }
            }
            store.write(&table.into_batch().unwrap()).unwrap();
            let (stored, first) = (store.snapshot().into(), key(rng.random_range(0..2000)));
            let expected = model.range(first.clone()..).map(|(key, value)| (&key[..], &value[..]));
            assert!(
                map.range(&stored, &first).unwrap().map(Result::unwrap).eq(expected),
                "seed {seed}"
            );
        }
        let mut table = Table::from(store.snapshot());
        assert!(model.keys().all(|key| map.remove(&mut table, key).unwrap()));
        store.write(&table.into_batch().unwrap()).unwrap();
        assert_eq!(store.snapshot().scan().count(), 0, "seed {seed} left pages behind");
    }
}

#[test]
fn no_page_grows_with_the_map_and_a_spoilt_one_is_an_error() {
    let (store, map) = (store(), OrderedMap::new("map"));
    let mut table = Table::from(store.snapshot());
    (0..20_000u32)
        .for_each(|number| _ = map.insert(&mut table, &number.to_be_bytes(), b"").unwrap());
    store.write(&table.into_batch().unwrap()).unwrap();
    assert!(store.snapshot().scan().all(|pair| pair.unwrap().1.len() < 1100));

    store.write(Batch::new().delete(b"map\x01\0\0\0\0\0\0\0")).unwrap();
    assert!(matches!(map.get(&store.snapshot().into(), &[0; 4]), Err(Error::BrokenPage)));

    let mut table = Table::from(store.snapshot());
    let root = table.get(b"map\0\0\0\0\0\0\0\0").unwrap().unwrap().to_vec();
    (1..2000u64).for_each(|page| table.put(&[b"map", &page.to_le_bytes()[..]].concat(), &root));
    assert!(matches!(map.get(&table, &[0; 4]), Err(Error::BrokenPage)), "a cycle");
}
