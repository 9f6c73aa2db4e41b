//! Damaged files. Each gives an error or what was written, and never anything else.

use std::sync::Arc;

use hedgerow::{Engine, Member, StateMachine};
use hedgerow_database::Database;
use hedgerow_disk::{Caching, Directory, Log, LogOptions, MemoryDirectory};
use hedgerow_store::{Batch, Checkpointer, Options, Store};

use crate::Target;

const BACKUP_FILE: &[u8] = include_bytes!("../../cli/tests/format-1.backup");
const ITEMS: u8 = 12;

/// Each eight bytes of the input name a file, a kind of damage and two places.
fn damage(disk: &MemoryDirectory, input: &[u8]) {
    for &[file, kind, a, b, c, d, e, byte] in input.as_chunks().0 {
        let names = disk.list().expect("it is in memory");
        let Some(name) = names.get(usize::from(file) % names.len().max(1)) else { return };
        let mut file = disk.open(name, Caching::Cached).expect("it is listed");
        let mut bytes = vec![0; file.size().expect("it is in memory") as usize];
        file.read_at(0, &mut bytes).expect("it is in memory");
        let [at, from] = [[a, b, c, 0], [0, d, e, 0]]
            .map(|it| u32::from_le_bytes(it) as usize % bytes.len().max(1));
        let len = (16 * usize::from(byte)).min(bytes.len() - at.max(from));
        match kind % 8 {
            0 => {
                disk.remove(name).expect("it is listed");
                continue;
            }
            1 => bytes.truncate(at),
            2 => bytes[at..at + len].fill(0),
            3 => bytes.copy_within(from..from + len, at),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|it| *it ^= byte),
        }
        let written = disk.create(name, Caching::Cached).and_then(|mut it| it.write_at(0, &bytes));
        written.expect("it is in memory");
    }
}

fn damage_seeds() -> Vec<Vec<u8>> {
    (0..8).map(|kind| vec![kind, kind, 8, 16, 0, 32, 0, 1]).collect()
}

fn item(number: u8) -> Vec<u8> {
    vec![number; usize::from(number).pow(3) * 3]
}

pub(crate) const LOG: Target = Target { name: "log", seeds: damage_seeds, run: replay_log };

/// Damage that wipes out the newest frames whole cannot be told from their never being written.
fn replay_log(input: &[u8]) {
    let (disk, options) =
        (MemoryDirectory::default(), LogOptions { segment_bytes: 16 << 10, salt: 7 });
    let mut log = Log::open(Arc::new(disk.clone()), options, 1, |_, _| Ok(())).expect("it is new");
    (1..=ITEMS).for_each(|number| _ = log.append(&item(number)).expect("it is in memory"));
    drop(log);
    damage(&disk, input);
    let mut expected = 1..;
    let opened = Log::open(Arc::new(disk), options, 1, |number, payload| {
        assert!(Some(number) == expected.next() && payload == item(number as u8), "frame {number}");
        Ok(())
    });
    if let Ok(mut log) = opened {
        assert_eq!(log.append(b"more").ok(), expected.next());
    }
}

fn options() -> Options {
    let mut options = Options::default();
    (options.threads, options.memory_bytes) = (false, 16 << 10);
    (options.sluggishness, options.hash_key) = (2, Some([7; 16]));
    options
}

pub(crate) const STORE: Target = Target { name: "store", seeds: damage_seeds, run: read_store };

/// What opens is the store as it was after some batch.
fn read_store(input: &[u8]) {
    let disk = MemoryDirectory::default();
    let store = Store::open_in(Arc::new(disk.clone()), options()).expect("it is new");
    for number in 1..=ITEMS {
        store.write(Batch::new().put(&[number], &item(number))).expect("it is in memory");
        (number % 5 == 0).then(|| store.checkpoint().expect("it is in memory"));
    }
    drop(store);
    damage(&disk, input);
    let Ok(store) = Store::open_in(Arc::new(disk), options()) else { return };
    let (snapshot, mut has_gap) = (store.snapshot(), false);
    for number in 1..=ITEMS {
        match snapshot.get(&[number]) {
            Ok(Some(value)) => assert!(!has_gap && value == item(number), "key {number}"),
            Ok(None) => has_gap = true,
            Err(_) => assert!(snapshot.verify().is_err(), "key {number}"),
        }
    }
    assert!(snapshot.scan().flatten().all(|(key, value)| value == item(key[0])));
    _ = store.write(Batch::new().delete(&[1])).and_then(|()| store.checkpoint());
}

pub(crate) const COPY: Target = Target { name: "copy", seeds: copy_seeds, run: import_copy };

/// The stream within the backup, behind its stamp and its header.
fn copy_seeds() -> Vec<Vec<u8>> {
    let (mut rest, mut parts) = (&BACKUP_FILE[16..], Vec::new());
    while let Some((length, more)) = rest.split_first_chunk().filter(|it| *it.0 != [0; 4]) {
        let part;
        (part, rest) = more.split_at(u32::from_le_bytes(*length) as usize);
        parts.push(part);
    }
    vec![parts[1..].concat()]
}

fn import_copy(input: &[u8]) {
    let disk = Arc::new(MemoryDirectory::default());
    let mut store = Checkpointer::open(disk, &options()).expect("it is new");
    store.begin_import().expect("it is in memory");
    if input.chunks(100).all(|chunk| store.import(chunk).is_ok()) && store.install(1).is_ok() {
        store.latest().verify().expect("a copy that installs is sound");
    }
    // A checksum keeps all but a forger from this.
    _ = Database::default().restore(&mut &input[..]);
}

pub(crate) const BACKUP: Target =
    Target { name: "backup", seeds: || vec![BACKUP_FILE.into()], run: restore_backup };

fn restore_backup(input: &[u8]) {
    let scratch = tempfile::tempdir().expect("there is room for files");
    let (file, target) = (scratch.path().join("backup"), scratch.path().join("new"));
    std::fs::write(&file, input).expect("there is room for files");
    let members = [Member::new("m", "127.0.0.1:1").expect("it is well formed")];
    match hedgerow::restore(file, &target, &members, Engine::default(), |_, _| {}) {
        Ok(()) => assert!(input.starts_with(BACKUP_FILE), "an altered backup was restored"),
        Err(_) => assert!(input != BACKUP_FILE && !target.join("m").exists()),
    }
}
