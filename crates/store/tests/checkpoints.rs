//! Tables under a checkpointer, and copies of them, against plain maps.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use hedgerow_disk::{Caching, Directory, MemoryDirectory, OsDirectory};
use hedgerow_store::{Changes, Checkpoint, Checkpointer, Error, Export, Imported, Options, Table};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const NAMES: [&str; 2] = ["a", "b"];

/// Each table's contents, and the metadata.
pub(crate) type State = ([BTreeMap<Vec<u8>, Vec<u8>>; 2], Vec<u8>);

pub(crate) fn options(seed: u64) -> Options {
    let mut options = Options::default();
    (options.sluggishness, options.hash_key) = (4, Some([7; 16]));
    options.hash_mask = [u64::MAX, 0b111 << 61, 0xff][seed as usize % 3];
    options
}

fn contents(table: &Table) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let pairs = table.scan(0..=u64::MAX).map(Result::unwrap);
    let pairs = pairs.inspect(|&(key, value)| assert_eq!(table.get(key).unwrap(), Some(value)));
    pairs.map(|(key, value)| (key.to_vec(), value.to_vec())).collect()
}

pub(crate) fn state_of(checkpoint: &Checkpoint) -> State {
    checkpoint.verify().unwrap();
    let (tables, mut metadata) = (NAMES.map(|name| contents(&checkpoint.table(name))), Vec::new());
    assert!(checkpoint.tables().zip(&tables).all(|((_, keys), table)| keys == table.len() as u64));
    checkpoint.note().read_to_end(&mut metadata).unwrap();
    (tables, metadata)
}

pub(crate) struct Owner {
    pub(crate) store: Checkpointer,
    pub(crate) tables: [Table; 2],
    pub(crate) state: State,
    pub(crate) rng: ChaCha8Rng,
}

impl Owner {
    pub(crate) fn open(directory: impl Directory + 'static, seed: u64) -> Result<Self, Error> {
        let store = Checkpointer::open(Arc::new(directory), &options(seed))?;
        let (tables, state) = (NAMES.map(|it| store.latest().table(it)), state_of(store.latest()));
        Ok(Self { store, tables, state, rng: ChaCha8Rng::seed_from_u64(seed) })
    }

    fn change(&mut self) {
        for (table, model) in self.tables.iter_mut().zip(&mut self.state.0) {
            for _ in 0..self.rng.random_range(0..60) {
                let key = vec![self.rng.random_range(0..40); self.rng.random_range(0..4)];
                let value = vec![self.rng.random(); self.rng.random_range(0..80)];
                table.prefetch([&key[..], b"absent"]);
                match self.rng.random_range(0..300) {
                    0 => (table.clear(), model.clear()).0,
                    1..100 => (table.delete(&key), model.remove(&key)).0,
                    _ => (table.put(&key, &value), model.insert(key, value)).0,
                }
            }
            assert_eq!(&contents(table), model);
        }
        let longest = if self.rng.random_bool(0.05) { 600_000 } else { 50 };
        self.state.1 = vec![self.rng.random(); self.rng.random_range(1..longest)];
    }

    pub(crate) fn freeze(&mut self) -> (Changes, State) {
        let tables = NAMES.into_iter().zip(&mut self.tables);
        (self.store.latest().freeze(tables), self.state.clone())
    }

    pub(crate) fn save(&mut self, (changes, state): &(Changes, State)) -> Result<(), Error> {
        let replay_from = self.store.latest().replay_from() + 1;
        self.store.save(changes, &mut &state.1[..], replay_from)?;
        self.rebase();
        Ok(())
    }

    pub(crate) fn change_and_save(&mut self) {
        self.change();
        let frozen = self.freeze();
        self.save(&frozen).unwrap();
    }

    /// Takes the next chunk of `export`, and returns its size with that of the answer.
    pub(crate) fn take_chunk(
        &mut self,
        export: &mut Export,
        latest: &Checkpoint,
        answer: &mut Vec<u8>,
        bytes_max: usize,
    ) -> Result<usize, Error> {
        let chunk = export.next_chunk(latest, answer, bytes_max)?;
        assert!(chunk.len() <= bytes_max);
        match self.store.import(&chunk)? {
            Imported::Partly(next) => *answer = next,
            Imported::Wholly(_) => answer.clear(),
        }
        assert_eq!(self.store.imported().is_some(), export.is_done());
        Ok(chunk.len() + answer.len())
    }

    /// Returns how many bytes have passed.
    pub(crate) fn copy_from(&mut self, donor: &Self) -> Result<usize, Error> {
        let (mut export, mut answer, mut bytes) =
            (Export::of_difference(donor.latest(), self.rng.random()), Vec::new(), 0);
        self.store.begin_import()?;
        while !export.is_done() {
            bytes += self.take_chunk(&mut export, &donor.latest(), &mut answer, 20_000)?;
        }
        self.store.install(9)?;
        self.tables = NAMES.map(|name| self.store.latest().table(name));
        self.state = donor.state.clone();
        Ok(bytes)
    }

    pub(crate) fn rebase(&mut self) {
        self.store.latest().rebase(NAMES.into_iter().zip(&mut self.tables));
    }

    /// Sets or deletes keys of the first table, and saves that.
    pub(crate) fn write(&mut self, changes: impl IntoIterator<Item = (u32, Option<Vec<u8>>)>) {
        for (key, value) in changes.into_iter().map(|(key, value)| (key.to_le_bytes(), value)) {
            match value {
                Some(value) => {
                    (self.tables[0].put(&key, &value), self.state.0[0].insert(key.into(), value)).0
                }
                None => (self.tables[0].delete(&key), self.state.0[0].remove(&key[..])).0,
            }
        }
        let frozen = self.freeze();
        self.save(&frozen).unwrap();
    }

    pub(crate) fn latest(&self) -> Checkpoint {
        self.store.latest().clone()
    }
}

pub(crate) fn in_memory(seed: u64) -> Owner {
    let mut owner = Owner::open(MemoryDirectory::default(), seed).unwrap();
    (0..3).for_each(|_| owner.change_and_save());
    owner
}

/// Old checkpoints are read from the real map, so they would show any space reused too soon.
#[test]
fn tables_change_while_they_are_saved_and_old_checkpoints_stay_as_they_were() {
    for seed in 0..9 {
        let (directory, mut last) = (tempfile::tempdir().unwrap(), State::default());
        for _ in 0..2 {
            let mut owner =
                Owner::open(OsDirectory::lock(directory.path()).unwrap(), seed).unwrap();
            assert!(owner.state == last, "seed {seed}");
            let mut old = Vec::new();
            for _ in 0..30 {
                owner.change();
                let frozen = owner.freeze();
                owner.change();
                owner.save(&frozen).unwrap();
                last = frozen.1;
                old.push((owner.latest(), last.clone()));
                old.retain(|(checkpoint, then)| {
                    assert!(state_of(checkpoint) == *then, "seed {seed}");
                    owner.rng.random_bool(0.7)
                });
            }
        }
    }
}

#[test]
fn the_power_may_fail_at_any_step_of_saving_or_installing() {
    for seed in 0..6 {
        let (donor, rng) = (in_memory(seed + 3), &mut ChaCha8Rng::seed_from_u64(seed));
        for steps in 0.. {
            let (disk, mut allowed) = (MemoryDirectory::default(), vec![(State::default(), 1)]);
            disk.fail_after(Some(steps));
            let outcome = Owner::open(disk.clone(), seed).and_then(|mut owner| {
                for replay_from in [2, 3, 9, 10] {
                    owner.change();
                    let frozen = owner.freeze();
                    let copies = replay_from == 9;
                    allowed
                        .push((if copies { &donor.state } else { &frozen.1 }.clone(), replay_from));
                    if copies {
                        owner.copy_from(&donor).map(drop)?
                    } else {
                        owner.save(&frozen)?
                    }
                    allowed.remove(0);
                }
                Ok(())
            });
            disk.lose_power(rng);
            disk.fail_after(None);
            let found = Owner::open(disk.clone(), seed).unwrap();
            let found = (found.state, found.store.latest().replay_from());
            assert!(allowed.contains(&found), "seed {seed}, step {steps}");
            assert_eq!(disk.list().unwrap(), ["store.trie"]);
            if outcome.is_ok() {
                break;
            }
        }
    }
}

#[test]
fn a_checkpoint_that_met_a_full_disk_may_be_saved_again_and_takes_no_more_room_for_it() {
    let final_size = |tries: usize| {
        let disk = MemoryDirectory::default();
        let mut owner = Owner::open(disk.clone(), 0).unwrap();
        for round in 0..20 {
            owner.change();
            owner.tables[0].put(&[round; 9], &[0; 30_000]);
            owner.state.0[0].insert(vec![round; 9], vec![0; 30_000]);
            let frozen = owner.freeze();
            disk.set_full(true);
            let is_refused = |_| owner.save(&frozen).inspect_err(|it| assert!(it.is_disk_full()));
            let is_saved = (0..tries).map(is_refused).any(|outcome| outcome.is_ok());
            assert!(!is_saved || round > 0);
            disk.set_full(false);
            if !is_saved {
                owner.save(&frozen).unwrap();
            }
            assert!(state_of(&owner.latest()) == frozen.1);
        }
        disk.open("store.trie", Caching::Cached).unwrap().size().unwrap()
    };
    assert_eq!(final_size(20), final_size(2));
}

#[test]
fn the_space_of_a_cleared_table_is_reused() {
    let disk = MemoryDirectory::default();
    let mut owner = Owner::open(disk.clone(), 0).unwrap();
    let mut refill = |round: u8| {
        owner.tables[0].clear();
        (0..=255).for_each(|key| owner.tables[0].put(&[round, key], &[0; 1000]));
        let frozen = owner.freeze();
        owner.save(&frozen).unwrap();
        disk.open("store.trie", Caching::Cached).unwrap().size().unwrap()
    };
    let first = refill(0);
    assert!((1..30).map(refill).all(|size| size < 3 * first));
}

/// With index and records mixed, each of these checkpoints dirties a third of the file.
#[test]
fn a_checkpoint_dirties_few_pages_and_the_file_stops_growing() {
    let (directory, rng) = (tempfile::tempdir().unwrap(), &mut ChaCha8Rng::seed_from_u64(0));
    let (locked, mut options) = (OsDirectory::lock(directory.path()).unwrap(), options(0));
    options.sluggishness = Options::default().sluggishness;
    let mut store = Checkpointer::open(Arc::new(locked), &options).unwrap();
    let mut table = store.latest().table("a");
    let mut write = |keys: &mut dyn Iterator<Item = u32>| {
        keys.for_each(|key| table.put(&key.to_le_bytes(), &[key as u8 | 1; 120]));
        let changes = store.latest().freeze([("a", &mut table)]);
        store.save(&changes, &mut std::io::empty(), 1).unwrap();
        store.latest().rebase([("a", &mut table)]);
    };
    let file = || std::fs::read(directory.path().join("store.trie")).unwrap();
    write(&mut (0..100_000));
    let loaded = file().len();
    let mut update = || write(&mut (0..3000).map(|_| rng.random_range(0..100_000)));
    (0..60).for_each(|_| update());
    let before = file();
    update();
    let after = file();
    let dirty = before.chunks(4096).zip(after.chunks(4096)).filter(|(old, new)| old != new).count();
    assert!(dirty * 4096 < after.len() / 4 && after.len() < loaded * 3 / 2, "{dirty} pages");
    store.latest().verify().unwrap();
}

#[test]
fn a_copy_ends_at_the_latest_checkpoint_however_the_donor_changes_meanwhile() {
    for seed in 0..30 {
        let directory = tempfile::tempdir().unwrap();
        let mut donor = Owner::open(OsDirectory::lock(directory.path()).unwrap(), seed).unwrap();
        (0..3).for_each(|_| donor.change_and_save());
        let mut export = match seed % 2 {
            0 => Export::new(donor.latest()),
            _ => Export::of_difference(donor.latest(), seed),
        };
        let (mut receiver, mut answer) = (in_memory(seed + 3), Vec::new());
        receiver.store.begin_import().unwrap();
        let (mut states, mut chunks) = (vec![donor.state.clone()], 0);
        while !export.is_done() {
            receiver.take_chunk(&mut export, &donor.latest(), &mut answer, 300).unwrap();
            // The receiver's own checkpoints go on beside the draft.
            if !export.is_done() && chunks < 60 && receiver.rng.random_bool(0.3) {
                receiver.change_and_save();
                assert!(state_of(&receiver.latest()) == receiver.state, "seed {seed}");
            }
            chunks += 1;
            if chunks < 60 && donor.rng.random_bool(0.3) {
                match donor.rng.random_bool(0.1) {
                    true => _ = donor.copy_from(&in_memory(seed + 3 * chunks)).unwrap(),
                    false => donor.change_and_save(),
                }
                states.push(donor.state.clone());
            }
        }
        receiver.store.install(5).unwrap();
        // Only a short copy, or one that has got as far as the metadata, misses a checkpoint.
        let copied = states.iter().rposition(|state| *state == state_of(&receiver.latest()));
        assert!(copied.is_some_and(|at| at > 0 || chunks < 20), "seed {seed}");
    }
}

/// A round that read the whole index would never end between two of a busy donor's checkpoints.
#[test]
fn a_copy_of_a_large_table_ends_although_a_few_keys_keep_changing() {
    let (mut donor, mut chunks) = (in_memory(0), 0u32);
    (0..20_000u32).for_each(|key| donor.tables[0].put(&key.to_le_bytes(), b""));
    let mut export = None;
    while !export.as_ref().is_some_and(Export::is_done) {
        donor.tables[0].put(b"hot", &chunks.to_le_bytes());
        let frozen = donor.freeze();
        donor.save(&frozen).unwrap();
        let export = export.get_or_insert_with(|| Export::new(donor.latest()));
        export.next_chunk(&donor.latest(), &[], 8 << 10).unwrap();
        chunks += 1;
        assert!(chunks < 200);
    }
}

#[test]
fn an_import_that_met_a_full_disk_cannot_be_installed() {
    let disk = MemoryDirectory::default();
    let mut store = Owner::open(disk.clone(), 0).unwrap().store;
    store.begin_import().unwrap();
    disk.set_full(true);
    assert!(store.import(&small_stream()).is_err_and(|error| error.is_disk_full()));
    disk.set_full(false);
    assert!(matches!(store.install(1), Err(Error::Invalid(_))));
    assert_eq!(disk.list().unwrap(), ["store.trie"]);
}

fn small_stream() -> Vec<u8> {
    let mut donor = Owner::open(MemoryDirectory::default(), 0).unwrap();
    donor.tables[1].put(b"key", b"value");
    donor.state.1 = b"note".into();
    let frozen = donor.freeze();
    donor.save(&frozen).unwrap();
    Export::new(donor.latest()).next_chunk(&donor.latest(), &[], 1 << 20).unwrap()
}

#[test]
fn the_stream_of_format_1_is_pinned() {
    let hex: String = small_stream().iter().map(|byte| format!("{byte:02x}")).collect();
    let items = "040000000001610004000000000162000c00000001036b6579010576616c7565\
                 0600000002046e6f74650600000003c0a4b2c109";
    assert_eq!(hex, format!("484544474558465201000000a5f52cd3{items}"));
}

#[test]
fn a_stream_that_is_cut_or_has_a_flipped_bit_is_never_installed() {
    let (stream, mut receiver) = (small_stream(), in_memory(0));
    for at in 0..stream.len() {
        let mut flipped = stream.clone();
        flipped[at] ^= 1 << (at % 8);
        for bad in [&stream[..at], &flipped] {
            receiver.store.begin_import().unwrap();
            let outcome = receiver.store.import(bad).map(drop);
            let outcome = outcome.and_then(|()| receiver.store.install(1));
            assert!(matches!(outcome, Err(Error::BadTransfer(_))), "byte {at}");
        }
    }
    receiver.change_and_save();
    assert!(state_of(&receiver.latest()) == receiver.state);
}
