//! Bad files and full disks give typed errors, and never a wrong value.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hedgerow_disk::{
    BLOCK_BYTES, Caching, Directory, DiskError, Format, MemoryDirectory, OsDirectory,
};
use hedgerow_store::{Batch, Checkpointer, Durability, Error, Store};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use crate::common::{Model, contents, options, random_batch};

/// A store that has reused its space, with its last batch only in the log.
fn used_store(directory: &Path, durability: Durability) -> Model {
    let (mut model, rng) = (Model::new(), &mut ChaCha8Rng::seed_from_u64(1));
    let store = Store::open(directory, options(durability)).unwrap();
    (0..40).for_each(|_| store.write(&random_batch(&mut model, 0.3, rng)).unwrap());
    store.checkpoint().unwrap();
    store.write(Batch::new().put(b"last", b"precious")).unwrap();
    model.insert(b"last".into(), b"precious".into());
    store.flush().unwrap();
    model
}

fn copy_of(directory: &Path, change: impl Fn(&str, &mut Vec<u8>)) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(file.path()).unwrap();
        change(file.file_name().to_str().unwrap(), &mut bytes);
        std::fs::write(copy.path().join(file.file_name()), bytes).unwrap();
    }
    copy
}

fn in_trie(change: impl Fn(&mut Vec<u8>)) -> impl Fn(&str, &mut Vec<u8>) {
    move |name, bytes| _ = (name == "store.trie").then(|| change(bytes))
}

fn read(directory: &TempDir, durability: Durability) -> Result<Model, Error> {
    contents(&Store::open(directory, options(durability))?.snapshot())
}

fn is_damage_to<T>(outcome: &Result<T, Error>, suffix: &str) -> bool {
    matches!(outcome, Err(Error::Disk(DiskError::Damaged { path, .. })) if path.ends_with(suffix))
}

#[test]
fn a_flipped_bit_anywhere_in_the_trie_is_an_error_or_harmless() {
    let (directory, durability) = (tempfile::tempdir().unwrap(), Durability::Background);
    let model = used_store(directory.path(), durability);
    let size = std::fs::metadata(directory.path().join("store.trie")).unwrap().len() as usize;
    let mut noticed = 0;
    for at in (0..size).step_by(size / 300) {
        let copy = copy_of(directory.path(), in_trie(|bytes| bytes[at] ^= 1 << (at % 8)));
        let opened = Store::open(&copy, options(durability));
        if is_damage_to(&opened, "store.trie") {
            continue;
        }
        let snapshot = opened.unwrap().snapshot();
        for (key, value) in &model {
            let got = snapshot.get(key);
            assert!(is_damage_to(&got, "store.trie") || got.unwrap() == Some(value), "byte {at}");
        }
        match contents(&snapshot) {
            Ok(found) => assert!(found == model, "byte {at}"),
            Err(_) => noticed += usize::from(is_damage_to(&snapshot.verify(), "store.trie")),
        }
    }
    assert!(noticed > 50, "{noticed}");
}

#[test]
fn either_superblock_is_enough_but_not_neither() {
    let directory = tempfile::tempdir().unwrap();
    let model = used_store(directory.path(), Durability::Synced);
    let without = |copies: &'static [usize]| {
        let spoil =
            in_trie(|bytes| copies.iter().for_each(|copy| bytes[copy * BLOCK_BYTES + 30] ^= 1));
        read(&copy_of(directory.path(), spoil), Durability::Synced)
    };
    assert!(without(&[0]).unwrap() == model && without(&[1]).unwrap() == model);
    assert!(is_damage_to(&without(&[0, 1]), "store.trie"));
}

#[test]
fn rot_in_the_log_fails_the_opening_instead_of_truncating() {
    let directory = tempfile::tempdir().unwrap();
    used_store(directory.path(), Durability::Synced);
    let copy = copy_of(directory.path(), |_, bytes| {
        bytes.windows(8).position(|window| window == b"precious").inspect(|&at| bytes[at] ^= 1);
    });
    assert!(is_damage_to(&read(&copy, Durability::Synced), ".log"));
}

#[test]
fn a_cut_file_a_newer_format_a_second_opener_and_bad_options_are_refused() {
    let (directory, durability) = (tempfile::tempdir().unwrap(), Durability::Background);
    used_store(directory.path(), durability);
    for cut in [1, 5000, usize::MAX] {
        let copy = copy_of(
            directory.path(),
            in_trie(|bytes| bytes.truncate(bytes.len().saturating_sub(cut))),
        );
        assert!(is_damage_to(&read(&copy, durability), "store.trie"));
    }
    let stamp = Format { magic: *b"HEDGETRI", version: 2 }.stamp();
    let newer =
        copy_of(directory.path(), in_trie(|bytes| bytes[..stamp.len()].copy_from_slice(&stamp)));
    assert!(matches!(
        read(&newer, durability),
        Err(Error::Disk(DiskError::UnknownVersion { found: 2, .. }))
    ));
    let locked = Arc::new(OsDirectory::lock(directory.path()).unwrap());
    assert!(matches!(Checkpointer::open(locked, &options(durability)), Err(Error::Invalid(_))));
    let mut odd = options(durability);
    odd.branching = 3;
    assert!(matches!(Store::open(&directory, odd), Err(Error::Invalid(_))));

    let snapshot = Store::open(&directory, options(durability)).unwrap().snapshot();
    assert!(matches!(read(&directory, durability), Err(Error::Disk(DiskError::Locked { .. }))));
    drop(snapshot);
    read(&directory, durability).unwrap();
}

#[test]
fn a_full_disk_refuses_writes_loses_nothing_and_is_left_behind() {
    for durability in [Durability::Synced, Durability::Background] {
        let (disk, rng) = (MemoryDirectory::default(), &mut ChaCha8Rng::seed_from_u64(2));
        let open = || Store::open_in(Arc::new(disk.clone()), options(durability)).unwrap();
        let (store, mut model, mut refusals) = (open(), Model::new(), 0);
        for round in 0..300 {
            let is_full = round % 60 < 40;
            disk.set_full(is_full);
            let mut next = model.clone();
            let mut batch = random_batch(&mut next, 0.1, rng);
            next.insert(format!("grows {round}").into(), vec![1; 500]);
            match store.write(batch.put(format!("grows {round}").as_bytes(), &[1; 500])) {
                Ok(()) => model = next,
                Err(error) => {
                    assert!(is_full && error.is_disk_full(), "{error}");
                    refusals += 1;
                }
            }
            assert!(contents(&store.snapshot()).unwrap() == model);
        }
        store.flush().unwrap();
        disk.lose_power(rng);
        let snapshot = open().snapshot();
        assert!(
            refusals > 50 && snapshot.verify().is_ok() && contents(&snapshot).unwrap() == model
        );
    }
}

#[test]
fn after_any_other_failure_the_store_reads_but_does_not_write() {
    let disk = MemoryDirectory::default();
    let store = Store::open_in(Arc::new(disk.clone()), options(Durability::Synced)).unwrap();
    store.write(Batch::new().put(b"key", b"old")).unwrap();
    disk.fail_after(Some(1));
    assert!(matches!(store.write(Batch::new().put(b"key", b"new")), Err(Error::Disk(_))));
    disk.fail_after(None);
    assert!(matches!(store.write(Batch::new().put(b"key", b"new")), Err(Error::Stopped(_))));
    assert_eq!(store.snapshot().get(b"key").unwrap(), Some(&b"old"[..]));
}

#[test]
fn the_pinned_store_of_format_1_opens_whole() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let pair = |number: u8| (vec![number], vec![number; number.into()]);
    if !fixture.exists() {
        let (store, mut batch) =
            (Store::open(&fixture, options(Durability::Synced)).unwrap(), Batch::new());
        (0..30).map(pair).for_each(|(key, value)| _ = batch.put(&key, &value));
        store.write(&batch).and_then(|()| store.checkpoint()).unwrap();
        store.write(Batch::new().delete(&[0]).put(&[30], &[30; 30])).unwrap();
        panic!("wrote the missing fixture");
    }
    let found = read(&copy_of(&fixture, |_, _| {}), Durability::Synced).unwrap();
    assert_eq!(found, (1..=30).map(pair).collect());

    // Members of two releases compare digests.
    let copy = copy_of(&fixture, |_, _| {});
    let digest = Store::open(&copy, options(Durability::Synced)).unwrap().snapshot().digest();
    assert_eq!(digest.unwrap()[..8], [33, 177, 9, 217, 28, 159, 179, 250]);
}

#[test]
fn a_store_that_has_lost_its_log_does_not_open_as_if_it_were_new() {
    let disk = MemoryDirectory::default();
    let open = || Store::open_in(Arc::new(disk.clone()), options(Durability::Synced));
    open().unwrap().write(Batch::new().put(b"key", b"value")).unwrap();
    let logs = disk.list().unwrap().into_iter().filter(|name| name.ends_with(".log"));
    logs.for_each(|name| disk.remove(&name).unwrap());
    assert!(is_damage_to(&open(), ""));
}

#[test]
fn a_background_sync_that_met_a_full_disk_is_tried_again_unasked() {
    let (disk, mut options) = (MemoryDirectory::default(), options(Durability::Background));
    options.threads = true;
    let store = Store::open_in(Arc::new(disk.clone()), options).unwrap();
    disk.set_full(true);
    store.write(Batch::new().put(b"key", &[9; 20_000])).unwrap();
    let logged = |bytes: usize| {
        let mut found = 0;
        for name in disk.list().unwrap().iter().filter(|name| name.ends_with(".log")) {
            let map = disk.open(name, Caching::Cached).unwrap().map().unwrap();
            found += (0..).map_while(|at| map.bytes(at, 1)).filter(|byte| byte[0] == 9).count();
        }
        found >= bytes
    };
    let wait_for = |bytes| {
        let start = Instant::now();
        while !logged(bytes) {
            assert!(start.elapsed() < Duration::from_secs(60), "{bytes} bytes were never logged");
            std::thread::yield_now();
        }
    };
    wait_for(5_000);
    disk.set_full(false);
    wait_for(20_000);
}
