//! The files of Redis and etcd, which an import reads.

use std::io::Cursor;

use hedgerow_etcd::proto::{Empty, LogEntry, LogRecord, LoggedRequest};
use hedgerow_etcd::snapshot::{self, SnapshotFile};
use hedgerow_redis::client::Commands;
use hedgerow_redis::rdb::{self, FileError, Record};
use prost::Message;

use crate::{Target, keyspaces, payloads};

pub(crate) const RDB: Target = Target { name: "rdb", seeds: rdb_seeds, run: read_rdb };

/// One file of Valkey's for each value that RESTORE is tried with, and one of Redis's with its own records.
fn rdb_seeds() -> Vec<Vec<u8>> {
    let file = |value: Vec<u8>| {
        [b"VALKEY080\xfe\0", &value[..1], b"\x01k", &value[1..], b"\xff\0\0\0\0\0\0\0\0"].concat()
    };
    let own: [&[u8]; 7] = [
        b"REDIS0014\xfa\x01a\xc0\x01\xf7\x05\x02\x02\x05\x01x\0\xf4\x01\x01\x01\xf5\x01f",
        b"\xfc\x01\0\0\0\0\0\0\0\xf8\x01\xf9\x01\xf3\x01abcd\x03abcd\0\x07\x01m\x05\x01\x01\0",
        b"\x18\x01h\x05\0\0\0\0\0\0\0\x01\x02\x01f\x01v",
        b"\x19\x01i\x05\0\0\0\0\0\0\0\x0f\x0f\0\0\0\x03\0\x81a\x02\x81b\x02\x05\x01\xff",
        b"\x1c\x01a\x01\x01\0\0\x03\x01x",
        b"\x1b\x01s\0\0\0\0\0\0\0\0\0\x01\x01g\0\0\0\0\0\0\x01\x01\x01\x01p\x01\x01i\x01\x01\0\0",
        b"\xff\0\0\0\0\0\0\0\0",
    ];
    payloads::restore_seeds().into_iter().map(file).chain([own.concat()]).collect()
}

/// Parts come only within a key, and a file that is whole ends outside of one.
fn read_rdb(input: &[u8]) {
    let mut is_in_key = false;
    let outcome = rdb::read_file(&mut &*input, input.len() as u64, |record| {
        assert_eq!(is_in_key, matches!(record, Record::Part(_) | Record::EndOfKey));
        is_in_key = matches!(record, Record::Key { .. } | Record::Part(_));
        Ok::<_, FileError>(())
    });
    match outcome {
        Ok(()) => assert!(!is_in_key),
        Err(error) => assert!(error.offset <= input.len() as u64),
    }
}

pub(crate) const AOF: Target = Target {
    name: "aof",
    seeds: || {
        vec![b"#TS:1\r\n*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$0\r\n\r\n*1\r\n$4\r\nEXEC\r\n".into()]
    },
    run: read_commands,
};

/// Every command has a name, and the offset accounts for every byte.
fn read_commands(input: &[u8]) {
    let (mut commands, mut rest) = (Commands::at(0), input);
    while let Ok(command) = commands.next(&mut rest) {
        let Some(words) = command else { return assert_eq!(commands.offset, input.len() as u64) };
        assert!(!words.is_empty());
    }
}

pub(crate) const SNAPSHOT: Target =
    Target { name: "snapshot", seeds: snapshot_seeds, run: read_snapshot };

/// They lack their hashes, which no mutant would have right.
fn snapshot_seeds() -> Vec<Vec<u8>> {
    let write = |calls: &Vec<u8>| {
        let mut file = Vec::new();
        keyspaces::after_calls(calls)
            .origin
            .take_etcd_dataset()
            .write(&mut file)
            .expect("a vector grows");
        file.truncate(file.len() - 32);
        file
    };
    keyspaces::etcd_seeds().iter().map(write).collect()
}

/// A file that is taken gives as many keys as it has said, in order.
fn read_snapshot(input: &[u8]) {
    if let Ok(mut file) = SnapshotFile::open(Cursor::new(input)) {
        let kvs = file.read_from(&[], usize::MAX).expect("it has been read before");
        assert!(kvs.len() == file.keys() && kvs.is_sorted_by(|a, b| a.key < b.key));
    }
}

pub(crate) const WAL: Target = Target { name: "wal", seeds: wal_seeds, run: read_wal };

fn wal_seeds() -> Vec<Vec<u8>> {
    let put = LoggedRequest { put: Some(Empty {}), ..Default::default() };
    let entry = LogEntry { r#type: 0, index: 9, data: put.encode_to_vec().into() };
    let record = LogRecord { r#type: 2, data: entry.encode_to_vec().into() }.encode_to_vec();
    vec![[&(record.len() as u64).to_le_bytes()[..], &record].concat().repeat(2)]
}

/// The further a file has been applied, the fewer writes come later.
fn read_wal(input: &[u8]) {
    let [all, later] = [0, 9]
        .map(|index| snapshot::count_later_writes(input, index).expect("a slice can be read"));
    assert!(later <= all);
}

#[test]
fn the_seeds_are_whole_files() {
    for seed in rdb_seeds() {
        rdb::read_file(&mut &seed[..], seed.len() as u64, |_| Ok::<_, FileError>(())).unwrap();
    }
    assert_eq!(SnapshotFile::open(Cursor::new(&snapshot_seeds()[0])).unwrap().keys(), 1);
    assert_eq!(
        [8, 9].map(|index| snapshot::count_later_writes(&wal_seeds()[0][..], index).unwrap()),
        [2, 0]
    );
}
