//! The store against a plain map.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hedgerow_disk::{Caching, Directory, MemoryDirectory};
use hedgerow_store::{Batch, Durability, Error, Options, Snapshot, Store, Table, VALUE_BYTES_MAX};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::{Model, contents, options, random_batch};

fn in_memory(options: Options) -> (MemoryDirectory, Store) {
    let disk = MemoryDirectory::default();
    (disk.clone(), Store::open_in(Arc::new(disk), options).unwrap())
}

fn key(number: u32) -> [u8; 4] {
    number.to_be_bytes()
}

fn assert_shows(snapshot: &Snapshot, model: &Model, seed: u64) {
    assert_eq!(&contents(snapshot).unwrap(), model, "seed {seed}");
    for key in crate::common::keys() {
        assert_eq!(snapshot.get(&key).unwrap(), model.get(&key).map(Vec::as_slice), "seed {seed}");
    }
}

/// Old snapshots are read from the real map, so they would show any space reused too soon.
#[test]
fn every_shape_agrees_with_a_map_through_snapshots_and_reopenings() {
    for seed in 0..48 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut options = options(Durability::Background);
        options.branching = [2, 8, 16, 256][rng.random_range(0..4)];
        options.sluggishness = [1, 3, 16][rng.random_range(0..3)];
        // All keys collide; many share a hash; long paths before the first difference; no limit.
        options.hash_mask = [0, 0b111 << 61, 0xff, u64::MAX][seed as usize / 2 % 4];
        options.threads = rng.random();
        let (directory, mut model) = (tempfile::tempdir().unwrap(), Model::new());
        for _ in 0..3 {
            let store = Store::open(&directory, options.clone()).unwrap();
            let mut snapshots = vec![(store.snapshot(), model.clone())];
            let deletes = [0.1, 0.5, 0.95][rng.random_range(0..3)];
            for _ in 0..60 {
                store.write(&random_batch(&mut model, deletes, rng)).unwrap();
                if rng.random_bool(0.1) {
                    snapshots.push((store.snapshot(), model.clone()));
                } else if rng.random_bool(0.1) && !snapshots.is_empty() {
                    let (snapshot, then) = snapshots.remove(rng.random_range(0..snapshots.len()));
                    assert_shows(&snapshot, &then, seed);
                }
            }
            store.flush().unwrap();
            store.snapshot().verify().unwrap();
            assert_shows(&store.snapshot(), &model, seed);
        }
    }
}

#[test]
fn the_digest_and_the_order_depend_on_the_contents_alone() {
    let fill = |sluggishness, numbers: Vec<u32>, gone: Option<u32>, checkpoints: bool| {
        let mut options = options(Durability::Background);
        (options.sluggishness, options.memory_bytes) = (sluggishness, 1 << 20);
        let (_, store) = in_memory(options);
        for number in numbers {
            store.write(Batch::new().put(&key(number), b"value")).unwrap();
            checkpoints.then(|| store.checkpoint().unwrap());
        }
        gone.inspect(|&number| store.write(Batch::new().delete(&key(number))).unwrap());
        checkpoints.then(|| store.checkpoint().unwrap());
        let snapshot = store.snapshot();
        (
            snapshot.digest().unwrap(),
            Vec::from_iter(snapshot.scan().map(|pair| pair.unwrap().0.to_vec())),
        )
    };
    let sixteen = fill(16, (0..16).collect(), None, true);
    assert_eq!(fill(16, (0..17).rev().collect(), Some(16), true), sixteen);
    assert_eq!(fill(1, (0..17).collect(), Some(16), false), sixteen);
    assert_ne!(fill(16, (0..17).collect(), Some(0), true).0, sixteen.0);
}

#[test]
fn a_scan_goes_on_through_splits_merges_and_reopenings() {
    let (disk, mut store) = in_memory(options(Durability::Background));
    (0..500).for_each(|number| store.write(Batch::new().put(&key(number), b"lasting")).unwrap());
    let (mut last, mut seen) = (None::<Vec<u8>>, Vec::new());
    for round in 0.. {
        let snapshot = store.snapshot();
        let scan = last.map_or(snapshot.scan(), |last| snapshot.scan_after(&last));
        let page: Vec<_> = scan.take(40).map(Result::unwrap).collect();
        seen.extend(page.iter().filter(|pair| pair.1 == b"lasting").map(|pair| pair.0.to_vec()));
        let Some(end) = page.last() else { break };
        last = Some(end.0.to_vec());

        let mut batch = Batch::new();
        for number in 1000..1600 {
            _ = if round % 2 == 0 {
                batch.put(&key(number), b"")
            } else {
                batch.delete(&key(number))
            };
        }
        store.write(&batch).unwrap();
        drop(store);
        store = Store::open_in(Arc::new(disk.clone()), options(Durability::Background)).unwrap();
    }
    assert_eq!((seen.len(), BTreeSet::from_iter(&seen).len()), (500, 500));
}

#[test]
fn overwriting_every_key_ten_times_reuses_the_space() {
    let mut options = options(Durability::Background);
    options.memory_bytes = 1 << 20;
    let (disk, store) = in_memory(options);
    let write_all = |round: u8| {
        (0..20_000)
            .for_each(|number| store.write(Batch::new().put(&key(number), &[round; 128])).unwrap());
        store.checkpoint().unwrap();
        disk.open("store.trie", Caching::Cached).unwrap().size().unwrap()
    };
    let loaded = write_all(0);
    let overwritten = (1..=10).map(write_all).max().unwrap();
    assert!(overwritten < loaded * 3 / 2, "from {loaded} to {overwritten}");
}

/// Without it, a slow reader would make the file grow with every checkpoint.
#[test]
fn an_old_snapshot_holds_back_only_the_space_of_what_it_shows() {
    let directory = tempfile::tempdir().unwrap();
    let mut options = options(Durability::Background);
    options.memory_bytes = 256 << 10;
    let store = Store::open(&directory, options).unwrap();
    let write_all = |round: u8| {
        let mut batch = Batch::new();
        for number in 0..5000 {
            store.write(batch.clear().put(&key(number), &[round; 128])).unwrap();
        }
        store.checkpoint().unwrap();
        std::fs::metadata(directory.path().join("store.trie")).unwrap().len()
    };
    let (loaded, old) = (write_all(0), store.snapshot());
    let pinned = (1..=10).map(write_all).max().unwrap();
    assert!(pinned < 3 * loaded, "from {loaded} to {pinned}");
    assert!(old.scan().map(Result::unwrap).filter(|pair| pair.1 == [0; 128]).count() == 5000);
    drop(old);
    let later = store.snapshot();
    assert!((11..=15).map(write_all).max().unwrap() < pinned * 11 / 10);
    later.verify().unwrap();
}

/// Keys in hash order would pile up in one place of a plain hash table, and this would not end.
#[test]
fn keys_may_be_written_in_the_order_of_a_scan() {
    let (mut table, mut copy) = (Table::default(), Table::default());
    (0..400_000).for_each(|number| table.put(&key(number), b""));
    table.scan(0..=u64::MAX).for_each(|pair| copy.put(pair.unwrap().0, b""));
    assert_eq!(copy.digest().unwrap(), table.digest().unwrap());
}

#[test]
fn readers_see_only_whole_batches_while_writers_and_checkpoints_run() {
    let directory = tempfile::tempdir().unwrap();
    let mut options = options(Durability::Background);
    options.threads = true;
    let (store, done) = (&Store::open(&directory, options).unwrap(), &AtomicBool::new(false));
    let write = |writer: u8| {
        for round in 0..400u32 {
            let mut batch = Batch::new();
            (0..20).for_each(|number| _ = batch.put(&[writer, number], &key(round)));
            store.write(&batch).unwrap();
            assert_eq!(store.snapshot().get(&[writer, 0]).unwrap(), Some(&key(round)[..]));
        }
    };
    let read = || {
        while !done.load(Ordering::Relaxed) {
            let mut rounds = BTreeMap::<u8, Vec<_>>::new();
            for (key, value) in contents(&store.snapshot()).unwrap() {
                rounds.entry(key[0]).or_default().push(value);
            }
            assert!(rounds.values().all(|values| *values == vec![values[0].clone(); 20]));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(read);
        let outcomes =
            [0, 1].map(|writer| scope.spawn(move || write(writer))).map(|writer| writer.join());
        done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

#[test]
fn the_largest_value_is_kept_and_a_larger_one_refused_with_its_batch() {
    let directory = tempfile::tempdir().unwrap();
    let mut value = vec![0; VALUE_BYTES_MAX + 1];
    value[VALUE_BYTES_MAX - 1] = 7;
    let store = Store::open(&directory, options(Durability::Background)).unwrap();
    let refused = store.write(Batch::new().put(b"small", b"").put(b"large", &value));
    assert!(matches!(refused, Err(Error::Invalid(_))));
    store.write(Batch::new().put(b"large", &value[..VALUE_BYTES_MAX]).put(b"", b"")).unwrap();
    store.checkpoint().unwrap();
    drop(store);

    let snapshot = Store::open(&directory, options(Durability::Background)).unwrap().snapshot();
    assert!(snapshot.get(b"large").unwrap() == Some(&value[..VALUE_BYTES_MAX]));
    assert_eq!(
        (snapshot.get(b"").unwrap(), snapshot.get(b"small").unwrap()),
        (Some(&[][..]), None)
    );
}

#[test]
fn small_synced_writes_keep_the_log_short_even_with_no_memory_to_speak_of() {
    for memory_bytes in [0, 64 << 10] {
        let mut options = options(Durability::Synced);
        options.memory_bytes = memory_bytes;
        let (disk, store) = in_memory(options);
        (0..1000).for_each(|_| store.write(&Batch::new()).unwrap());
        store.write(Batch::new().put(b"key", b"")).unwrap();
        assert!(disk.list().unwrap().len() < 30);
        assert_eq!(store.snapshot().scan_after(b"key").count(), 0);
    }
}
