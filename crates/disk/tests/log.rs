//! The log's promises: nothing synced is lost, a torn tail needs no operator, damage is reported.

use std::path::Path;
use std::sync::Arc;

use hedgerow_disk::{
    BLOCK_BYTES, Caching, Checksum, Directory, DiskError, Format, Log, LogOptions, MemoryDirectory,
    OsDirectory,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const OPTIONS: LogOptions = LogOptions { segment_bytes: 5 * BLOCK_BYTES, salt: 0x5a17 };

fn open(directory: Arc<dyn Directory>, from: u64) -> Result<(Log, Vec<Vec<u8>>), DiskError> {
    let mut frames = Vec::new();
    let log = Log::open(directory, OPTIONS, from, |sequence, payload| {
        assert_eq!(sequence, from + frames.len() as u64);
        frames.push(payload.to_vec());
        Ok(())
    })?;
    Ok((log, frames))
}

fn open_at(root: &Path) -> Result<(Log, Vec<Vec<u8>>), DiskError> {
    open(Arc::new(OsDirectory::lock(root)?), 1)
}

/// Ten frames of one block each: four in each of two segments, two in a third, and a fourth
/// segment written ahead.
fn ten_frames() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let (mut log, _) = open_at(root.path()).unwrap();
    for number in 1..=10 {
        assert_eq!(log.append(&[number; 100]).unwrap(), u64::from(number));
    }
    root
}

fn edit(root: &Path, index: u64, change: impl FnOnce(&mut Vec<u8>)) {
    let path = root.join(format!("{index:012}.log"));
    let mut bytes = std::fs::read(&path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

fn assert_damaged(root: &Path) {
    let error = open_at(root).err().expect("the damage is noticed");
    assert!(matches!(&error, DiskError::Damaged { path, .. } if path.ends_with(".log")), "{error}");
}

#[test]
fn synced_frames_survive_a_crash_at_any_step() {
    for seed in 0..300 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let disk = MemoryDirectory::default();
        let (mut synced, mut keep_from) = (Vec::<Vec<u8>>::new(), 1);
        // Any append that failed may have reached the disk, until its number is used again.
        let mut attempted = Vec::new();
        for _ in 0..30 {
            disk.fail_after(Some(rng.random_range(0..40)));
            match open(Arc::new(disk.clone()), keep_from) {
                Err(DiskError::Io { .. }) => {}
                Err(error) => panic!("seed {seed}: {error}"),
                Ok((mut log, frames)) => {
                    let expected = &synced[keep_from as usize - 1..];
                    assert!(frames.starts_with(expected), "seed {seed}");
                    if let [survivor] = &frames[expected.len()..] {
                        assert!(attempted.contains(survivor), "seed {seed}");
                        synced.push(survivor.clone());
                    }
                    assert_eq!(log.next_sequence(), synced.len() as u64 + 1, "seed {seed}");
                    loop {
                        let longest = [0, 100, 9_000, 30_000][rng.random_range(0..4)];
                        let payload = vec![rng.random(); rng.random_range(0..=longest)];
                        let Ok(sequence) = log.append(&payload) else {
                            attempted.push(payload);
                            break;
                        };
                        attempted.clear();
                        synced.push(payload);
                        if rng.random_bool(0.2) {
                            keep_from = rng.random_range(keep_from..=sequence);
                            if log.trim(keep_from).is_err() {
                                break;
                            }
                        }
                    }
                }
            }
            if rng.random_bool(0.7) {
                disk.lose_power(rng);
            }
        }
        assert!(synced.len() > 20, "seed {seed} exercised too little");
    }
}

#[test]
fn the_model_disk_loses_what_was_not_synced() {
    let survived = (0..50).filter(|&seed| {
        let disk = MemoryDirectory::default();
        let mut file = disk.create("file", Caching::Cached).unwrap();
        disk.sync().unwrap();
        file.write_at(0, &[7; 2000]).unwrap();
        disk.lose_power(&mut ChaCha8Rng::seed_from_u64(seed));
        let mut bytes = [0; 2000];
        file.read_at(0, &mut bytes).is_ok() && bytes == [7; 2000]
    });
    assert!((5..45).contains(&survived.count()));
}

#[test]
fn a_torn_tail_is_dropped_and_overwritten() {
    let root = ten_frames();
    edit(root.path(), 3, |bytes| bytes[2 * BLOCK_BYTES + 50] ^= 1);
    let (mut log, frames) = open_at(root.path()).unwrap();
    assert_eq!(frames.len(), 9);
    assert_eq!(log.append(b"again").unwrap(), 10);
    drop(log);
    assert_eq!(open_at(root.path()).unwrap().1[9], b"again");
}

#[test]
fn a_flipped_bit_in_any_earlier_frame_is_reported_and_left_alone() {
    for frame in 0..9 {
        for byte in [0, 8, 12, 16, 20, 119] {
            let root = ten_frames();
            let (index, at) = (frame / 4 + 1, (frame as usize % 4 + 1) * BLOCK_BYTES + byte);
            edit(root.path(), index, |bytes| bytes[at] ^= 4);
            assert_damaged(root.path());
            edit(root.path(), index, |bytes| bytes[at] ^= 4);
            assert_eq!(open_at(root.path()).unwrap().1.len(), 10);
        }
    }
}

#[test]
fn damage_counts_only_in_the_frames_that_are_asked_for() {
    for (frame, byte) in (1..=10).flat_map(|frame| [(frame, 0), (frame, 119)]) {
        let root = ten_frames();
        let (log, _) = open_at(root.path()).unwrap();
        let (index, at) =
            ((frame - 1) / 4 + 1, ((frame as usize - 1) % 4 + 1) * BLOCK_BYTES + byte);
        edit(root.path(), index, |bytes| bytes[at] ^= 4);
        assert!((1..=10).all(|from| log.is_whole(from).unwrap() == (from > frame)), "{frame}");
    }
}

#[test]
fn a_trimmed_segment_whose_header_is_damaged_is_neither_needed_nor_reused() {
    let root = ten_frames();
    edit(root.path(), 1, |bytes| bytes[20] ^= 4);
    assert_damaged(root.path());
    let (mut log, _) = open(Arc::new(OsDirectory::lock(root.path()).unwrap()), 9).unwrap();
    log.trim(9).unwrap();
    (0..20).for_each(|_| _ = log.append(&[1; 100]).unwrap());
    assert!(log.is_whole(9).unwrap());
}

#[test]
fn a_missing_cut_or_mislabelled_segment_is_reported() {
    for index in 1..=4 {
        let root = ten_frames();
        std::fs::remove_file(root.path().join(format!("{index:012}.log"))).unwrap();
        assert_damaged(root.path());
        for length in [0, 2 * BLOCK_BYTES] {
            let root = ten_frames();
            edit(root.path(), index, |bytes| bytes.truncate(length));
            assert_damaged(root.path());
        }
        for byte in [0, 8, 16, 24] {
            let root = ten_frames();
            edit(root.path(), index, |bytes| bytes[byte] ^= 2);
            assert_damaged(root.path());
        }
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let root = ten_frames();
    let stamp = Format { magic: *b"HEDGELOG", version: 2 }.stamp();
    edit(root.path(), 1, |bytes| bytes[..stamp.len()].copy_from_slice(&stamp));
    let error = open_at(root.path()).err().unwrap();
    assert!(matches!(error, DiskError::UnknownVersion { found: 2, supported: 1, .. }));
}

#[test]
fn trimmed_segments_are_reused_and_surplus_ones_deleted() {
    let disk = MemoryDirectory::default();
    let (mut log, _) = open(Arc::new(disk.clone()), 1).unwrap();
    for _ in 0..400 {
        let sequence = log.append(b"frame").unwrap();
        log.trim(sequence.saturating_sub(4)).unwrap();
    }
    assert_eq!(disk.list().unwrap().len(), 4);
    let newest = (0..400).map(|_| log.append(b"frame").unwrap()).last().unwrap();
    log.trim(newest).unwrap();
    assert_eq!(disk.list().unwrap().len(), 32 + 2);
    assert_eq!(open(Arc::new(disk.clone()), newest).unwrap().1.len(), 1);
    assert!(matches!(open(Arc::new(disk), 1), Err(DiskError::Damaged { .. })));
}

#[test]
fn a_second_opener_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let first = OsDirectory::lock(root.path()).unwrap();
    assert!(matches!(OsDirectory::lock(root.path()), Err(DiskError::Locked { .. })));
    drop(first);
    OsDirectory::lock(root.path()).unwrap();
}

#[test]
fn the_bytes_of_format_version_1_are_pinned() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert_eq!(Checksum::of(b"123456789"), 0xe306_9283);
    let root = ten_frames();
    let bytes = std::fs::read(root.path().join("000000000001.log")).unwrap();
    assert_eq!(
        hex(&bytes[..32]),
        "48454447454c4f47010000001b09d7320050000000000000175a0000ba3cd35c"
    );
    assert_eq!(hex(&bytes[BLOCK_BYTES..][..22]), "010000000000000064000000672bdba8947059030101");
}

#[test]
fn a_young_log_without_its_only_written_segment_is_reported() {
    let root = tempfile::tempdir().unwrap();
    open_at(root.path()).unwrap().0.append(b"frame").unwrap();
    std::fs::remove_file(root.path().join("000000000001.log")).unwrap();
    assert_damaged(root.path());
}

#[test]
fn a_segment_that_a_large_frame_stretched_is_not_reused() {
    let disk = MemoryDirectory::default();
    let (mut log, _) = open(Arc::new(disk.clone()), 1).unwrap();
    for length in [100_000].into_iter().chain([10; 40]) {
        let sequence = log.append(&vec![1; length]).unwrap();
        log.trim(sequence).unwrap();
    }
    let size = |name: &String| disk.open(name, Caching::Cached).unwrap().size().unwrap() as usize;
    assert!(disk.list().unwrap().iter().all(|name| size(name) <= OPTIONS.segment_bytes));
}
