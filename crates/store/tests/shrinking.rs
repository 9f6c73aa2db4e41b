//! Giving space back to the disk.

use hedgerow_disk::{MemoryDirectory, OsDirectory};
use hedgerow_store::{Batch, Error, Options, ShrinkProgress, Slack, Store};
use rand::RngExt;

use crate::checkpoints::{Owner, state_of};

const SLACK: Slack = Slack { percent: Slack::USUAL_PERCENT, bytes: 32 << 10 };

/// Leaves a tenth of `keys`, all over the file.
fn thin_out(owner: &mut Owner, keys: u32) {
    owner.write((0..keys).map(|key| (key, Some(vec![key as u8; 100 + key as usize % 400]))));
    owner.write((0..keys).filter(|key| key % 10 != 0).map(|key| (key, None)));
}

fn step(owner: &mut Owner) -> Result<ShrinkProgress, Error> {
    let progress = owner.store.shrink(SLACK, 64 << 10)?;
    owner.rebase();
    Ok(progress)
}

fn is_small(owner: &Owner) -> bool {
    let data_bytes: usize =
        owner.state.0.iter().flatten().map(|(key, value)| key.len() + value.len()).sum();
    owner.latest().file_bytes() <= (2 * data_bytes + owner.state.1.len()) as u64 + SLACK.bytes
}

/// The old checkpoint is read from the real map, so it would show any space that was reused or cut off too soon.
#[test]
fn the_file_shrinks_amid_changes_once_no_old_checkpoint_holds_its_end() {
    let directory = tempfile::tempdir().unwrap();
    let mut owner = Owner::open(OsDirectory::lock(directory.path()).unwrap(), 0).unwrap();
    thin_out(&mut owner, 30_000);
    let (old, then) = (owner.latest(), owner.state.clone());
    let progress = loop {
        match step(&mut owner).unwrap() {
            ShrinkProgress::Advanced => {
                let key = owner.rng.random_range(0..30_000);
                owner.write([(key, Some(vec![1; 300]))]);
            }
            other => break other,
        }
    };
    assert!(progress == ShrinkProgress::Waiting && state_of(&old) == then);
    drop(old);
    while step(&mut owner).unwrap() == ShrinkProgress::Advanced {}
    assert!(is_small(&owner), "{}", owner.latest().file_bytes());
    assert_eq!(
        directory.path().join("store.trie").metadata().unwrap().len(),
        owner.latest().file_bytes()
    );
    assert!(state_of(&owner.latest()) == owner.state);
}

#[test]
fn what_is_deleted_during_a_pass_is_given_back_by_another() {
    let mut owner = Owner::open(MemoryDirectory::default(), 0).unwrap();
    owner.write((0..10_000).map(|key| (key, Some(vec![1; 300]))));
    owner.write((0..10_000).filter(|key| key % 2 != 0).map(|key| (key, None)));
    (0..5).for_each(|_| assert_eq!(step(&mut owner).unwrap(), ShrinkProgress::Advanced));
    owner.write((0..10_000).filter(|key| key % 20 != 0).map(|key| (key, None)));
    while step(&mut owner).unwrap() == ShrinkProgress::Advanced {}
    assert!(is_small(&owner), "{}", owner.latest().file_bytes());
}

#[test]
fn the_power_may_fail_at_any_step_of_shrinking() {
    for steps in 0.. {
        let disk = MemoryDirectory::default();
        let mut owner = Owner::open(disk.clone(), 0).unwrap();
        thin_out(&mut owner, 1500);
        disk.fail_after(Some(steps));
        let outcome = std::iter::repeat_with(|| step(&mut owner))
            .find(|it| !matches!(it, Ok(ShrinkProgress::Advanced)));
        disk.lose_power(&mut owner.rng);
        disk.fail_after(None);
        let found = Owner::open(disk, 0).unwrap();
        assert!(found.state == owner.state, "step {steps}");
        if let Some(Ok(progress)) = outcome {
            assert!(progress == ShrinkProgress::Finished && is_small(&found));
            break;
        }
    }
}

#[test]
fn a_store_of_its_own_shrinks_with_its_checkpoints() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(&directory, Options::default()).unwrap();
    let file_bytes = || directory.path().join("store.trie").metadata().unwrap().len();
    for key in 0..80 {
        store.write(Batch::new().put(&[key], &vec![key; 1 << 20])).unwrap();
    }
    store.checkpoint().unwrap();
    (0..79).for_each(|key| store.write(Batch::new().delete(&[key])).unwrap());
    (0..12).for_each(|_| store.checkpoint().unwrap());
    assert!(file_bytes() < 20 << 20, "{}", file_bytes());
    assert_eq!(store.snapshot().get(&[79]).unwrap(), Some(&vec![79; 1 << 20][..]));
}
