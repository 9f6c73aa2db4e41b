//! RESTORE's payloads, and the strings of HyperLogLogs. The check against Valkey exchanges good ones with it.

use hedgerow_machine::{Request, StateMachine};
use hedgerow_redis::client::push_command;

use crate::common::*;

fn restore(server: &mut Server, value: &[u8], version: u16) -> String {
    let mut payload = [value, &version.to_le_bytes()].concat();
    payload.extend(crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Redis, &payload).to_le_bytes());
    let (mut session, mut request) = (session(), Vec::new());
    push_command(&mut request, &[&b"RESTORE"[..], b"k", b"0", &payload, b"REPLACE"]);
    server.feed(&mut session, &request);
    output(&mut session)
}

/// A compressed string of about 264 bytes for each of the `runs`.
fn compressed(runs: usize) -> Vec<u8> {
    let body = [&b"\x00a"[..], &b"\xe0\xff\x00".repeat(runs)].concat();
    let length = |it: usize| [&[0x80][..], &(it as u32).to_be_bytes()].concat();
    [vec![0xc3], length(body.len()), length(1 + 264 * runs), body].concat()
}

#[test]
fn the_encodings_of_older_releases_are_read() {
    for (value, read, expected) in [
        (&b"\x09\x09\x01\x01a\x01\x02bxx\xff"[..], "HGETALL k", "*2 $1 a $1 b"),
        (
            b"\x0a\x14\x14\0\0\0\x10\0\0\0\x03\0\0\x01a\x03\xfe\xf9\x03\xf3\0\xff",
            "PING",
            "Bad data format",
        ),
        (
            b"\x0a\x13\x13\0\0\0\x10\0\0\0\x03\0\0\x01a\x03\xfe\xf9\x03\xf3\xff",
            "LRANGE k 0 -1",
            "*3 $1 a $2 -7 $1 2",
        ),
        (
            b"\x03\x02\x01a\x031.5\x01b\xff",
            "ZRANGE k 0 -1 WITHSCORES",
            "*4 $1 b $4 -inf $1 a $3 1.5",
        ),
        (&[&[0][..], &compressed(2)].concat(), "STRLEN k", ":529"),
    ] {
        let mut server = Server::new();
        let reply = restore(&mut server, value, 6);
        assert!(
            (if reply == "+OK" { server.run(read) } else { reply }).ends_with(expected),
            "{value:?}"
        );
    }
}

#[test]
fn a_payload_that_is_damaged_or_claims_too_much_changes_nothing() {
    let mut server = Server::new();
    server.run("SET k old");
    let before = server.database.digest();
    let many_large = [&[1, 40][..], &compressed(60_000).repeat(40)].concat();
    for (value, version, expected) in [
        (&b"\x00\x01a"[..], 12, "version or checksum are wrong"),
        (b"\x00\x02a", 11, "Bad data format"),
        (b"\x01\x00", 11, "Bad data format"),
        (b"\x01\x81\xff\xff\xff\xff\xff\xff\xff\xff\x01a", 11, "Bad data format"),
        (b"\x02\x02\x01a\x01a", 11, "Bad data format"),
        (b"\x03\x01\x01a\xfd", 11, "Bad data format"),
        (b"\x00\xc3\x02\x80\x00\x10\x00\x00\x00a", 11, "Bad data format"),
        (b"\x07\x00", 11, "Bad data format"),
        (&[&[0][..], &compressed(2_040_000)].concat(), 11, "(proto-max-bulk-len)"),
        (&[&[1, 1][..], &compressed(70_000)].concat(), 11, "longer than 16 MiB"),
        (&many_large, 11, "would copy over 512 MiB"),
    ] {
        let reply = restore(&mut server, value, version);
        assert!(reply.starts_with('-') && reply.ends_with(expected), "{reply}, not {expected}");
    }
    assert!(server.database.digest() == before);
}

#[test]
fn a_count_is_logged_only_to_keep_it_and_a_corrupted_sketch_is_left_as_it_is() {
    let mut server = Server::new();
    let is_logged = |server: &mut Server| {
        let mut session = session();
        let [Request::Query(query)] = &requests(&mut session, "PFCOUNT p\n")[..] else {
            unreachable!()
        };
        session.on_reply(Ok(server.database.query(query, server.now())));
        session.next_request().is_some()
    };
    server.run("PFADD p a b");
    assert!(is_logged(&mut server));
    assert_eq!(server.run("PFCOUNT p; GETRANGE p 8 8"), ":2 $1 \x02");
    assert!(!is_logged(&mut server));
    let replies = server.run("PFADD p c; APPEND p x; PFCOUNT p; PFMERGE q p; EXISTS q");
    assert_eq!(replies.matches("-INVALIDOBJ").count(), 2);
    assert!(replies.ends_with(":0"), "{replies}");
}
