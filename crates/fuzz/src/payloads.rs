//! What RESTORE is given.

use std::sync::Arc;

use hedgerow::StateMachine;
use hedgerow_redis::Session;

use crate::Target;
use crate::keyspaces::Members;

pub(crate) const RESTORE: Target = Target { name: "restore", seeds: restore_seeds, run: restore };

/// The reply to one command.
fn ask(members: &mut Members, words: &[&[u8]]) -> Vec<u8> {
    let (mut session, mut request) = (Session::new(1, Arc::default()), Vec::new());
    hedgerow_redis::client::push_command(&mut request, words);
    session.input().extend_from_slice(&request);
    while let Some(request) = session.next_request() {
        session.on_reply(Ok(members.answer(request)));
    }
    session.output().take_all().to_vec()
}

/// The payload of the key `k`.
fn dump(members: &mut Members) -> Vec<u8> {
    let reply = ask(members, &[b"DUMP", b"k"]);
    let start = reply.iter().position(|&byte| byte == b'\n').expect("it has a header") + 1;
    reply.get(start..reply.len() - 2).unwrap_or_default().to_vec()
}

/// Values without their version and checksum, which no mutant would have right.
pub(crate) fn restore_seeds() -> Vec<Vec<u8>> {
    const FOOTER_BYTES: usize = 10;
    let builders = [
        "RPUSH k a 1",
        "SADD k a b",
        "ZADD k 1 a inf b",
        "HSETEX k EX 99 FIELDS 2 a 1 b 2",
        "XADD k 1 a 1;XADD k 2 a 2;XADD k 3 b 3 c 4;XGROUP CREATE k g 0;XREADGROUP GROUP g c COUNT 2 STREAMS k >",
    ];
    let dumped = builders.map(|commands| {
        let mut members = Members::default();
        for command in commands.split(';') {
            ask(&mut members, &Vec::from_iter(command.split(' ').map(str::as_bytes)));
        }
        let payload = dump(&mut members);
        payload[..payload.len() - FOOTER_BYTES].to_vec()
    });
    // A compressed string, an intset, a listpack, a ziplist and a zipmap, which Hedgerow never writes.
    let packed: [&[u8]; 5] = [
        b"\x00\xc3\x05\x14\x00a\xe0\x0a\x00",
        b"\x0b\x0c\x02\0\0\0\x02\0\0\0\x01\0\x02\0",
        b"\x11\x0d\x0d\0\0\0\x02\0\x81a\x02\xdf\xff\x02\xff",
        b"\x0d\x10\x10\0\0\0\x0d\0\0\0\x02\0\0\x01a\x03\xf2\xff",
        b"\x09\x07\x01\x01a\x01\0b\xff",
    ];
    dumped.into_iter().chain(packed.map(Vec::from)).collect()
}

/// A value that is refused must change nothing, and one that is taken must survive another round.
fn restore(value: &[u8]) {
    let mut members = Members::default();
    ask(&mut members, &[b"SET", b"k", b"old"]);
    let before = members.origin.digest();
    if ask(&mut members, &[b"RESTORE", b"k", b"0", &sealed(value), b"REPLACE"]) != b"+OK\r\n" {
        assert!(
            members.origin.digest() == before,
            "a payload that was refused has changed something"
        );
    } else if let again @ [_, ..] = &dump(&mut members)[..] {
        assert_eq!(ask(&mut members, &[b"RESTORE", b"copy", b"0", again]), b"+OK\r\n");
        ask(&mut members, &[b"XINFO", b"STREAM", b"k", b"FULL"]);
    }
    members.compare();
}

fn sealed(value: &[u8]) -> Vec<u8> {
    let mut payload = [value, &80_u16.to_le_bytes()].concat();
    payload.extend(crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Redis, &payload).to_le_bytes());
    payload
}

#[test]
fn every_seed_of_restore_is_a_value() {
    for value in restore_seeds() {
        let mut members = Members::default();
        assert_eq!(
            ask(&mut members, &[b"RESTORE", b"k", b"0", &sealed(&value)]),
            b"+OK\r\n",
            "{value:?}"
        );
    }
}
