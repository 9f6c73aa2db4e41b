//! Catching up by difference, and repairing damage from another store.

use hedgerow_disk::{BLOCK_BYTES, Caching, Directory, MemoryDirectory};
use hedgerow_store::{Checkpoint, DamageWatch, Excerpt, Export, Patch};
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::checkpoints::{Owner, state_of};

const KEYS: u32 = 20_000;
const VALUE_BYTES: usize = 100;
const PAIR_BYTES: usize = 4 + VALUE_BYTES;
const STORE_BYTES: usize = KEYS as usize * PAIR_BYTES;

fn values(
    keys: impl Iterator<Item = u32>,
    byte: u8,
) -> impl Iterator<Item = (u32, Option<Vec<u8>>)> {
    keys.map(move |key| (key, Some(vec![byte; VALUE_BYTES])))
}

fn filled(disk: &MemoryDirectory, keys: u32, seed: u64) -> Owner {
    let mut owner = Owner::open(disk.clone(), seed).unwrap();
    owner.write(values(0..keys, 0));
    owner
}

fn file_bytes(disk: &MemoryDirectory) -> u64 {
    disk.open("store.trie", Caching::Cached).unwrap().size().unwrap()
}

/// Flips a bit in each of `count` random blocks of the tables, and opens the store again.
fn rot(mut owner: Owner, disk: &MemoryDirectory, count: usize, seed: u64) -> Owner {
    let blocks = owner.latest().table_blocks();
    // Most blocks are records, so the index gets a share of its own.
    let index = Vec::from_iter(
        blocks.iter().filter(|it| it.end - it.start != 4 + PAIR_BYTES as u64).cloned(),
    );
    for round in 0..count {
        let offset =
            [&blocks, &index][(round + seed as usize) % 2].choose(&mut owner.rng).unwrap().start;
        let mut byte = [0];
        disk.open("store.trie", Caching::Cached).unwrap().read_at(offset, &mut byte).unwrap();
        disk.corrupt("store.trie", offset as usize, &[byte[0].wrapping_add(1)]).unwrap();
    }
    reopen(owner, disk, seed)
}

/// Unlike `Owner::open`, this does not read the tables.
fn reopen(mut owner: Owner, disk: &MemoryDirectory, seed: u64) -> Owner {
    let options = crate::checkpoints::options(seed);
    owner.store =
        hedgerow_store::Checkpointer::open(std::sync::Arc::new(disk.clone()), &options).unwrap();
    owner.rebase();
    owner
}

fn scrub(checkpoint: &Checkpoint) -> bool {
    let watch = DamageWatch::begin();
    let _ = checkpoint.inspect("a", 0..=u64::MAX, |_| std::ops::ControlFlow::Continue(()));
    watch.has_met_damage()
}

fn patches(owner: &Owner, donor: &Owner, is_contemporary: bool) -> Vec<Patch> {
    let patch = |damage| {
        let hedgerow_store::Damage { table, span, .. } = &damage;
        let excerpt = donor.latest().excerpt(table, *span, &mut (4 << 20));
        owner.latest().patch(&damage, &excerpt, is_contemporary)
    };
    owner.latest().known_damage().into_iter().filter_map(patch).collect()
}

#[test]
fn catching_up_moves_less_than_three_times_what_has_changed_and_takes_room_for_no_second_copy() {
    for step in [10, 100, 1000] {
        let (disk, mut donor) =
            (MemoryDirectory::default(), filled(&MemoryDirectory::default(), KEYS, 0));
        let mut receiver = filled(&disk, KEYS, 0);
        donor.write(values((0..KEYS).step_by(step), 1));
        donor.write((1..KEYS).step_by(4 * step).map(|key| (key, None)));
        let (before, changed) = (file_bytes(&disk), STORE_BYTES / step);
        let moved = receiver.copy_from(&donor).unwrap();
        assert!(state_of(&receiver.latest()) == donor.state);
        assert!(moved < 3 * changed + 1500, "{moved} bytes for {changed}");
        assert!(file_bytes(&disk) < before * 3 / 2, "{} after {before}", file_bytes(&disk));
    }
}

#[test]
fn an_import_that_a_power_loss_has_interrupted_goes_on_from_where_it_was() {
    let (disk, mut donor) =
        (MemoryDirectory::default(), filled(&MemoryDirectory::default(), KEYS, 0));
    let mut receiver = filled(&disk, KEYS / 10, 0);
    donor.write(values(0..KEYS, 1));
    let (mut export, mut answer, mut moved) =
        (Export::of_difference(donor.latest(), 1), Vec::new(), 0);
    receiver.store.begin_import().unwrap();
    while moved < STORE_BYTES * 3 / 4 {
        moved += receiver.take_chunk(&mut export, &donor.latest(), &mut answer, 20_000).unwrap();
    }
    disk.lose_power(&mut receiver.rng);
    let mut reopened = Owner::open(disk.clone(), 0).unwrap();
    assert!(reopened.state == receiver.state);
    // Its own checkpoints must leave the draft's blocks alone.
    (0..3).for_each(|byte| reopened.write(values(0..KEYS / 10, byte)));
    let rest = reopened.copy_from(&donor).unwrap();
    assert!(rest < STORE_BYTES / 2, "{rest}");
    assert!(state_of(&reopened.latest()) == donor.state);
}

#[test]
fn a_discarded_import_leaves_its_space_to_be_reused_even_after_a_reopening() {
    let (disk, donor) =
        (MemoryDirectory::default(), filled(&MemoryDirectory::default(), KEYS / 10, 0));
    let (mut receiver, mut sizes) = (filled(&disk, 1, 0), Vec::new());
    for round in 0..6 {
        let mut export = Export::new(donor.latest());
        receiver.store.begin_import().unwrap();
        while !export.is_done() {
            receiver.take_chunk(&mut export, &donor.latest(), &mut Vec::new(), 1 << 20).unwrap();
        }
        if round % 2 == 0 {
            receiver = Owner::open(disk.clone(), 0).unwrap();
        }
        receiver.store.discard_import().unwrap();
        sizes.push(file_bytes(&disk));
    }
    assert!(sizes[5] < sizes[0] * 3 / 2, "{sizes:?}");
}

#[test]
fn a_copy_by_difference_replaces_whatever_is_damaged() {
    for seed in 0..30 {
        let (disk, mut donor) =
            (MemoryDirectory::default(), filled(&MemoryDirectory::default(), 2000, seed));
        let mut receiver = rot(filled(&disk, 2000, seed), &disk, 1 + seed as usize % 5, seed);
        donor.write(values(0..20, 1));
        assert!(scrub(&receiver.latest()));
        receiver.copy_from(&donor).unwrap();
        assert!(state_of(&receiver.latest()) == donor.state, "seed {seed}");
        receiver.change_and_save();
        assert!(state_of(&receiver.latest()) == receiver.state, "seed {seed}");
    }
}

#[test]
fn patches_replace_whatever_is_damaged_and_keep_the_counts() {
    for seed in 0..30 {
        let (disk, donor) =
            (MemoryDirectory::default(), filled(&MemoryDirectory::default(), 2000, seed));
        let mut owner = rot(filled(&disk, 2000, seed), &disk, 1 + seed as usize % 5, seed);
        assert!(scrub(&owner.latest()));
        owner.store.patch(&patches(&owner, &donor, true)).unwrap();
        owner.rebase();
        assert!(state_of(&owner.latest()) == donor.state, "seed {seed}");
        assert!(
            owner.latest().known_damage().is_empty()
                && owner.latest().bytes() == donor.latest().bytes()
        );
        owner.change_and_save();
        assert!(state_of(&owner.latest()) == owner.state, "seed {seed}");
    }
}

#[test]
fn from_another_position_only_a_record_with_the_right_checksum_is_taken() {
    let (disk, mut donor) =
        (MemoryDirectory::default(), filled(&MemoryDirectory::default(), 2000, 0));
    let owner = rot(filled(&disk, 2000, 0), &disk, 20, 0);
    scrub(&owner.latest());
    let (all, records) =
        (patches(&owner, &donor, true).len(), patches(&owner, &donor, false).len());
    assert!(0 < records && records < all, "{records} of {all}");
    donor.write(values(0..2000, 1));
    assert_eq!(patches(&owner, &donor, false).len(), 0);
    assert_eq!(patches(&owner, &donor, true).len(), all - records);
}

#[test]
fn a_damaged_store_gives_no_excerpt_and_no_copy_of_what_it_cannot_read() {
    let disk = MemoryDirectory::default();
    let donor = rot(filled(&disk, 2000, 0), &disk, 1, 0);
    scrub(&donor.latest());
    let damage = donor.latest().known_damage().remove(0);
    assert_eq!(donor.latest().excerpt("a", damage.span, &mut (1 << 20)), Excerpt::Damaged);
    let mut receiver = filled(&MemoryDirectory::default(), 2000, 0);
    assert!(receiver.copy_from(&donor).unwrap_err().is_damage());
}

#[test]
fn pages_that_cannot_be_read_are_patched_and_their_space_is_written_again() {
    let (disk, donor) = (MemoryDirectory::default(), filled(&MemoryDirectory::default(), 2000, 0));
    let mut owner = filled(&disk, 2000, 0);
    let pages = [0, 3, owner.rng.random_range(4..40)];
    pages.iter().for_each(|&page| disk.make_unreadable("store.trie", page).unwrap());
    let mut owner = reopen(owner, &disk, 0);
    while scrub(&owner.latest()) {
        owner.store.patch(&patches(&owner, &donor, true)).unwrap();
        owner.rebase();
    }
    (1..8).for_each(|byte| owner.write(values(0..2000, byte)));
    assert!(state_of(&owner.latest()) == owner.state);
    let mut file = disk.open("store.trie", Caching::Cached).unwrap();
    pages
        .iter()
        .for_each(|page| file.read_at((page * BLOCK_BYTES) as u64, &mut [0; BLOCK_BYTES]).unwrap());
}

#[test]
fn a_file_grows_although_its_last_page_cannot_be_read() {
    for seed in 0..8 {
        let disk = MemoryDirectory::default();
        let owner = filled(&disk, 20, seed);
        let (mut owner, donor) =
            (reopen(owner, &disk, seed), filled(&MemoryDirectory::default(), 2000, seed));
        disk.make_unreadable("store.trie", file_bytes(&disk) as usize / BLOCK_BYTES).unwrap();
        owner.copy_from(&donor).unwrap();
        assert!(state_of(&owner.latest()) == donor.state, "seed {seed}");
    }
}

#[test]
fn keys_that_are_discarded_are_gone_at_once_and_the_next_checkpoint_has_no_damage() {
    for seed in 0..8 {
        let disk = MemoryDirectory::default();
        let mut owner = rot(filled(&disk, 2000, seed), &disk, 4, seed);
        let saved = owner.latest().clone();
        let watch = DamageWatch::begin();
        DamageWatch::ignoring(|| assert!(scrub(&saved)));
        assert!(!watch.has_met_damage());
        let spans = Vec::from_iter(saved.known_damage().iter().map(|damage| damage.span));
        let (mut table, watch) = (saved.table("a"), DamageWatch::begin());
        let keys = || (0..2100_u32).map(u32::to_le_bytes);
        keys().skip(2000).for_each(|key| table.put(&key, b"unsaved"));
        table.discard(&spans).unwrap();
        let check = |table: &hedgerow_store::Table| {
            let is_kept =
                |key: &[u8; 4]| !spans.iter().any(|it| it.hashes().contains(&table.hash(key)));
            table.prefetch(Vec::from_iter(keys()).iter().map(|key| &key[..]));
            assert!(
                keys().all(|key| table.get(&key).unwrap().is_some() == is_kept(&key)),
                "seed {seed}"
            );
            assert_eq!(
                table.scan(0..=u64::MAX).map(Result::unwrap).count(),
                keys().filter(is_kept).count()
            );
        };
        check(&table);
        check(&table.cow_clone());
        // A checkpoint that was begun earlier still has the damage.
        let mut unsaved = saved.table("a");
        unsaved.discard(&spans).unwrap();
        saved.rebase([("a", &mut unsaved)]);
        assert!(unsaved.digest().is_ok() && !watch.has_met_damage(), "seed {seed}");
        owner.store.save(&saved.freeze([("a", &mut table)]), &mut saved.note(), 1).unwrap();
        owner.latest().verify().unwrap();
        check(&owner.latest().table("a"));
        // A copy is refused unless the counts are right.
        let blocks: u64 = owner.latest().table_blocks().iter().map(|it| it.end - it.start).sum();
        let keys = owner.latest().table("a").scan(0..=u64::MAX).count() as u64;
        assert_eq!(
            (owner.latest().tables().next(), owner.latest().bytes()),
            (Some(("a", keys)), blocks)
        );
    }
}
