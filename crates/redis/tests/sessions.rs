//! Sessions on one keyspace, with a clock that the test moves. `scripts/check_replies.py`
//! compares far more replies with a real Redis.

use std::collections::BTreeSet;

use hedgerow_database::Database;
use hedgerow_machine::{Context, Request, RequestError, StateMachine};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::*;

#[test]
fn replies_are_those_of_redis() {
    for (commands, expected) in [
        ("SET k v NX GET; SET k w NX; SET k w XX GET; GET k", "$-1 $-1 $1 v $1 w"),
        ("SET k v NX XX; SET k v EX 1 PX 1; SET k v EX", &["-ERR syntax error"; 3].join(" ")),
        ("SET k v EX 0", "-ERR invalid expire time in 'set' command"),
        ("SET k 1 EX 9; INCR k; SET k 3 KEEPTTL; TTL k; SET k 4; TTL k", "+OK :2 +OK :9 +OK :-1"),
        ("SET k 9223372036854775807; INCR k", "+OK -ERR increment or decrement would overflow"),
        ("SET k 01; INCR k", "+OK -ERR value is not an integer or out of range"),
        (
            "INCRBYFLOAT k 0.1; INCRBYFLOAT k 0.2; INCRBYFLOAT k 5e3",
            "$3 0.1 $3 0.3 $22 5000.29999999999999982",
        ),
        ("SETRANGE k 2 ab; APPEND k c; GETRANGE k -3 -1; GETRANGE k 9 1", ":4 :5 $3 abc $0"),
        (
            "MSET a ohmytext b mynewtext; LCS a b; MSETNX a 1 c 2; EXISTS a c a",
            "+OK $6 mytext :0 :2",
        ),
        (
            "SET k v; EXPIRE k 5 GT; EXPIRE k 5 LT; PERSIST k; EXPIRE k 0; TTL k",
            "+OK :0 :1 :1 :1 :-2",
        ),
        ("MSET hello 1 hallo 2 hxllo 3; KEYS h[^a-f]l*", "+OK *1 $5 hxllo"),
        (r#"SET "a b" "\x41\n"; STRLEN 'a b'"#, "+OK :2"),
        ("get", "-ERR wrong number of arguments for 'get' command"),
        (r#"NOPE "a\r\nb""#, "-ERR unknown command 'NOPE', with args beginning with: 'a  b'"),
        (
            "MULTI; INCR n; PING; SET n x y; EXEC",
            "+OK +QUEUED +QUEUED +QUEUED *3 :1 +PONG -ERR syntax error",
        ),
        ("MULTI; INCR n; DISCARD; GET n; QUIT; PING", "+OK +QUEUED +OK $-1 +OK"),
    ] {
        assert_eq!(Server::new().run(commands), expected, "{commands}");
    }
    let refused = Server::new().run("MULTI; INCR n; GET; EXEC; GET n");
    assert!(refused.ends_with("-EXECABORT Transaction discarded because of previous errors. $-1"));
    let switched = Server::new().run("GET k; HELLO 3; GET k");
    assert!(switched.starts_with("$-1 %7 $6 server") && switched.ends_with("*0 _"), "{switched}");
}

#[test]
fn a_request_may_be_cut_at_any_byte() {
    let input = b"*3\r\n$3\r\nSET\r\n$0\r\n\r\n$4\r\n\r\n\r\n\r\n*0\r\n\r\nSTRLEN ''\r\n";
    for piece in 1..input.len() {
        let (mut server, mut session) = (Server::new(), session());
        input.chunks(piece).for_each(|chunk| server.feed(&mut session, chunk));
        assert_eq!(output(&mut session), "+OK :4");
    }
}

#[test]
fn a_malformed_or_oversized_request_is_refused_before_its_bytes_arrive() {
    for (input, cause) in [
        ("*1\r\n$536870913\r\n", "invalid bulk length"),
        ("*1\r\n$68000000\r\n", "request is larger than 64 MiB"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*2000000000\r\n", "invalid multibulk length"),
        ("*x\r\n", "invalid multibulk length"),
        ("*1\r\n:1\r\n", "expected '$', got ':'"),
        ("*1\r\n$1\r\nabc", "invalid CRLF in request"),
        ("GET \"open\r\n", "unbalanced quotes in request"),
        (&"x".repeat(70_000), "too big inline request"),
    ] {
        let mut session = session();
        Server::new().feed(&mut session, format!("PING\r\n{input}").as_bytes());
        assert_eq!(output(&mut session), format!("+PONG -ERR Protocol error: {cause}"));
        assert!(session.is_closing());
    }
}

#[test]
fn a_browsers_request_runs_no_command() {
    let mut server = Server::new();
    server.run("POST / HTTP/1.1; Host: localhost; ; SET k v");
    assert_eq!(server.run("EXISTS k"), ":0");
}

#[test]
fn mangled_requests_never_panic_and_always_get_valid_replies() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let valid = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\n1\r\nMULTI\nINCRBYFLOAT k 0x1.8p1\nEXEC\nKEYS [a-\\\n";
    let mut server = Server::new();
    for _ in 0..5000 {
        let (mut input, mut session) = (valid.to_vec(), session());
        for _ in 0..rng.random_range(1..4) {
            input[rng.random_range(0..valid.len())] = valid[rng.random_range(0..valid.len())];
        }
        server.feed(&mut session, &input);
        let output = session.output().take_all();
        let mut replies = &output[..];
        while !replies.is_empty() {
            replies =
                &replies[redis_protocol::resp2::decode::decode(replies).unwrap().unwrap().1..];
        }
        server.database.apply(
            &[&[1, 2, 0, 0, 0, 0], &input[..]].concat(),
            &mut Context::new(server.now(), [0; 32]),
        );
    }
}

#[test]
fn a_read_behind_a_write_travels_in_the_lane_and_a_write_waits_for_reads() {
    let mut session = session();
    assert!(matches!(requests(&mut session, "GET k\n")[..], [Request::Query(_)]));
    assert_eq!(requests(&mut session, "SET k v\n"), []);
    session.on_reply(Ok(b"$-1\r\n".to_vec()));
    assert!(matches!(requests(&mut session, "")[..], [Request::Command(_)]));
    assert!(matches!(requests(&mut session, "GET k\nPING\n")[..], [Request::Command(_)]));
    (0..2).for_each(|_| session.on_reply(Err(RequestError::OutcomeUnknown)));
    let replies = output(&mut session);
    let codes: Vec<_> = replies.split(' ').filter(|word| word.starts_with(['-', '+'])).collect();
    assert_eq!(codes, ["-UNKNOWN", "-CLUSTERDOWN", "+PONG"]);
}

#[test]
fn exec_fails_exactly_when_a_watched_key_was_touched() {
    for (before, meanwhile, millis, runs) in [
        ("SET k v", "GET k; SET other v; DEL other", 0, true),
        ("SET k v", "SET k v", 0, false),
        ("SET k v", "EXPIRE k 100", 0, false),
        ("SET k v", "DEL k", 0, false),
        ("SET k v", "FLUSHALL", 0, false),
        ("SET k v PX 10", "PING", 11, false),
        ("SET k v; DEL k", "DEL k; FLUSHALL", 0, true),
        ("PING", "SET k v; DEL k", 0, false),
        ("PING", "SET k v; FLUSHALL", 0, false),
        ("PING", "SET k v PX 10", 11, false),
    ] {
        let (mut server, mut watcher) = (Server::new(), session());
        server.run(before);
        assert_eq!(server.on(&mut watcher, "WATCH k"), "+OK");
        server.run(meanwhile);
        server.millis += millis;
        let expected = if runs { "+OK +QUEUED *1 :1" } else { "+OK +QUEUED *-1" };
        assert_eq!(
            server.restart().on(&mut watcher, "MULTI; INCR n; EXEC"),
            expected,
            "{before}, {meanwhile}"
        );
    }
}

#[test]
fn a_watch_that_failed_fails_its_transaction() {
    let mut session = session();
    assert_eq!(requests(&mut session, "WATCH k\nMULTI\nINCR k\nEXEC\n").len(), 1);
    session.on_reply(Err(RequestError::NotExecuted));
    assert_eq!(requests(&mut session, ""), []);
    assert!(output(&mut session).ends_with("+OK +QUEUED *-1"));
}

#[test]
fn expired_keys_are_invisible_at_once_and_only_reads_of_them_are_overdue() {
    let mut server = Server::new();
    (0..3000).for_each(|number| drop(server.run(&format!("SET k{number} v PX 10"))));
    server.run("SET kept v");
    server.millis += 11;
    assert_eq!(server.database.next_deadline(), Some(server.now()));
    let is_overdue = |commands| match &requests(&mut session(), commands)[..] {
        [Request::Query(query)] => server.database.is_overdue(query, server.now()),
        other => panic!("{other:?}"),
    };
    assert_eq!(["GET kept\n", "MGET kept k7\n", "DBSIZE\n"].map(is_overdue), [false, true, true]);
    assert_eq!(server.run("DEL k2999; DBSIZE; KEYS *"), ":0 :1 *1 $4 kept");
    (0..2).for_each(|_| server.database.advance(server.now()));
    assert_eq!(server.database.next_deadline(), None);
}

#[test]
fn a_scan_that_moves_between_members_returns_each_lasting_key_once() {
    let mut server = Server::new();
    (0..2000).for_each(|number| drop(server.run(&format!("SET lasting{number} v"))));
    let (mut cursor, mut seen) = ("0".to_owned(), Vec::new());
    for round in 0.. {
        let reply = server.run(&format!("SCAN {cursor} COUNT 100 MATCH lasting*"));
        seen.extend(reply.split(' ').filter(|word| word.starts_with("lasting")).map(String::from));
        cursor = reply.split(' ').nth(2).unwrap().to_owned();
        if cursor == "0" {
            break;
        }
        (0..50).for_each(|number| drop(server.run(&format!("SET passing{round}:{number} v"))));
        server.restart();
    }
    assert_eq!((seen.len(), BTreeSet::from_iter(&seen).len()), (2000, 2000));
}

#[test]
fn the_logged_form_of_commands_is_pinned_and_that_of_version_1_still_runs() {
    for (commands, items, reply) in [
        ("SET k v\nget k\n", &b"\x03\x03SET\x01k\x01v\x02\x03get\x01k"[..], "+OK\r\n$1\r\nv\r\n"),
        ("MULTI\nINCR n\nEXEC\n", b"\x03\x04EXEC\x00\x08\x02\x04INCR\x01n", "*1\r\n:1\r\n"),
    ] {
        let logged = requests(&mut session(), commands);
        assert_eq!(logged, [Request::Command([HEADER, b"\0", items].concat())]);
        let of_version_1 = [b"\x01\x02\0\x01\x80\0", items].concat();
        assert_eq!(Server::new().apply(&of_version_1), reply.as_bytes());
    }
}

#[test]
fn the_stored_form_of_format_1_is_pinned() {
    let mut server = Server::new();
    let mut environment = hedgerow_machine::Environment::default();
    environment.version = hedgerow_machine::Version::V1;
    server.database.set_environment(environment);
    server.run("SET k value PX 5000; SETRANGE long 70000 x; SET gone v; DEL gone");
    server.run("SELECT 1; RPUSH l a; SADD s a; HSET h a b; ZADD z 1.5 a; SCRIPT LOAD return");
    server.run("SELECT 2; XADD x 1-2 a b; XGROUP CREATE x g 0; XREADGROUP GROUP g c STREAMS x >");
    server.run(&format!(r#"SELECT 3; HSET hashed a b "{0}" "{0}""#, r"\x00".repeat(600)));
    server.call(&[
        "FUNCTION",
        "LOAD",
        "#!lua name=a\nredis.register_function('f', function() end)",
    ]);
    let (mut waiter, mut listener) = (server.connect(), server.connect());
    server.version = environment.version;
    server.on(&mut waiter, "BLPOP w 0");
    server.on(&mut listener, "SUBSCRIBE c");
    let (mut reader, mut consumer) = (server.connect(), server.connect());
    server.on(&mut reader, "XREAD BLOCK 0 STREAMS y 3-4");
    server.on(&mut consumer, "SELECT 2; XREADGROUP GROUP g c BLOCK 0 STREAMS x >");
    let (pinned_snapshot, pinned_tables) =
        include_str!("keyspace-1.sparse").split_once('\n').unwrap();
    let mut listing = String::new();
    // Much of it is zeros, so the fixture lists the other bytes by their offsets.
    let mut list = |name: &str, bytes: &[u8]| {
        let set = bytes.iter().enumerate().filter(|&(_, &byte)| byte != 0);
        let set: String = set.map(|(offset, byte)| format!(" {offset}:{byte}")).collect();
        listing += &format!("{name}, {} bytes{set}\n", bytes.len());
    };
    for (name, table) in server.database.tables() {
        for (key, value) in table.scan(0..=u64::MAX).map(Result::unwrap) {
            list(&format!("{name} key"), key);
            list(&format!("{name} value"), value);
        }
    }
    assert_eq!(listing, pinned_tables);

    // The snapshot has another format now, so the pinned one must restore to the same state.
    let (size, set_bytes) =
        pinned_snapshot.strip_prefix("snapshot, ").unwrap().split_once(" bytes").unwrap();
    let mut redis_snapshot = vec![0; size.parse().unwrap()];
    for (offset, byte) in set_bytes.split_whitespace().filter_map(|it| it.split_once(':')) {
        redis_snapshot[offset.parse::<usize>().unwrap()] = byte.parse().unwrap();
    }
    let etcd_snapshot = server.database.etcd().digest();
    let snapshot =
        [&(etcd_snapshot.len() as u64).to_le_bytes()[..], &etcd_snapshot, &redis_snapshot].concat();
    let mut restored = Database::default();
    restored.restore(&mut &snapshot[..]).unwrap();
    assert_eq!(restored.digest(), server.database.digest());
    assert_eq!(server.restart().run("GET k; PTTL k; DBSIZE"), "$5 value :5000 :2");
}

#[test]
fn the_commands_behind_one_that_timed_out_fail_with_it() {
    let mut session = session();
    assert_eq!(requests(&mut session, "GET a\nPING\nSET a 1\nWATCH a\nWATCH b\n").len(), 1);
    session.on_reply(Err(RequestError::NotExecuted));
    assert_eq!(requests(&mut session, ""), []);
    assert_eq!(output(&mut session).matches("-CLUSTERDOWN").count(), 4);
    assert_eq!(requests(&mut session, "SET a 2\n").len(), 1, "a new command gets its own chance");
}

#[test]
fn a_transaction_that_did_not_run_leaves_its_connection_as_it_was() {
    let (mut server, mut session) = (Server::new(), session());
    let transaction = "MULTI; SELECT 1; CLIENT SETNAME new; SET k one; EXEC";
    let check = "CLIENT GETNAME; GET k";
    server.run("SET k zero");
    assert_eq!(requests(&mut session, &(transaction.replace(';', "\n") + "\n")).len(), 1);
    session.on_reply(Err(RequestError::NotExecuted));
    assert_eq!(requests(&mut session, ""), []);
    assert!(output(&mut session).contains("-CLUSTERDOWN"));
    assert_eq!(server.on(&mut session, check), "$-1 $4 zero");

    let replies = server.on(&mut session, &format!("WATCH w; SET w 1; {transaction}; {check}"));
    assert!(replies.ends_with("*-1 $-1 $4 zero"), "{replies}");
    let replies = server.on(&mut session, &format!("{transaction}; {check}"));
    assert!(replies.ends_with("$3 new $3 one"), "{replies}");
}

#[test]
fn small_requests_cannot_take_unbounded_time() {
    let mut server = Server::new();
    let long = "a".repeat(40_000);
    server.run(&format!("SET {long} v; SETRANGE text 3000 x"));
    assert!(server.run(&format!("KEYS *{}b", &long[..20_000])).ends_with("would take too long"));
    assert_eq!(server.run(&format!("KEYS *{}b", &long[..20])), "*0");
    let replies = server.run(&"LCS text text LEN;".repeat(1000));
    assert!(replies.starts_with(":3001 ") && replies.ends_with("would take too long"));

    // Each of these would copy 60 MB if it did not work in place.
    server.run("SETRANGE large 60000000 x");
    let replies =
        server.run(&"APPEND large y; EXPIRE large 100; SETRANGE large 0 z;".repeat(10_000));
    assert!(replies.ends_with(":60010001 :1 :60010001"));
    assert_eq!(server.run("GETRANGE large 0 0; TTL large; PERSIST large"), "$1 z :100 :1");
    assert_eq!(server.database.next_deadline(), None);
}

#[test]
fn a_transaction_of_small_commands_rewrites_only_so_much() {
    let (mut server, mut session) = (Server::new(), session());
    server.run("SETRANGE k 8000 x");
    let replies =
        server.on(&mut session, &format!("MULTI; {} EXEC", "SETRANGE k 0 y;".repeat(70_000)));
    assert!(replies.contains(":8001") && replies.ends_with("has rewritten over 512 MiB"));
    assert_eq!(server.run("APPEND k z"), ":8002");
}

#[test]
fn a_pipeline_that_is_longer_than_may_be_in_flight_goes_on_in_full_requests() {
    let mut session = session();
    let first = requests(&mut session, &"INCR k\r\n".repeat(140_000));
    assert_eq!(first.len(), 256);
    for _ in 0..10 {
        session.on_reply(Ok(b":1\r\n".repeat(512)));
        let [Request::Command(next)] = &requests(&mut session, "")[..] else { panic!() };
        assert!(matches!(&first[1], Request::Command(full) if full.len() == next.len()));
    }
}

#[test]
fn a_pipeline_cannot_walk_the_keys_over_and_over() {
    let mut server = Server::new();
    server.run(&(0..8000).map(|key| format!("SET {key} v PX 1;")).collect::<String>());
    server.millis += 5;
    for (command, answer) in [("KEYS *;", "*0 "), ("SCAN 0 COUNT 9999;", "*2 ")] {
        let replies = server.run(&command.repeat(500));
        assert!(replies.starts_with(answer) && replies.ends_with("would take too long"));
    }
}

#[test]
fn padding_takes_no_space_and_no_way_of_removing_a_key_leaves_any_of_it() {
    for removal in ["DEL k", "SET k v; DEL k", "PEXPIRE k 0", "FLUSHALL", "GETEX k PX 1"] {
        let mut server = Server::new();
        server.run("SET k short EX 100; SETRANGE k 1000000 x");
        assert_eq!(server.records(), 3, "the key and two pieces");
        server.run(removal);
        server.millis += 2;
        server.database.advance(server.now());
        assert_eq!(server.records(), 0, "{removal}");
    }
}

#[test]
fn a_string_in_pieces_reads_like_a_whole_one() {
    let (rng, mut server) = (&mut ChaCha8Rng::seed_from_u64(3), Server::new());
    let mut model = String::new();
    for round in 0..400 {
        let mut near_a_boundary =
            || (rng.random_range(0..4) * 8192 + rng.random_range(0..5usize)).saturating_sub(2);
        let [offset, len, first, last] = [(); 4].map(|()| near_a_boundary());
        let text = char::from(b'a' + (round % 26) as u8).to_string().repeat(len + 1);
        let (command, offset) = match rng.random_range(0..4) {
            0 => {
                model.clear();
                ("SET k".to_owned(), 0)
            }
            1 => ("APPEND k".to_owned(), model.len()),
            _ => (format!("SETRANGE k {offset}"), offset),
        };
        server.run(&format!("{command} {text}"));
        model += &"\0".repeat((offset + text.len()).saturating_sub(model.len()));
        model.replace_range(offset..offset + text.len(), &text);
        if round % 7 == 0 {
            server.restart();
        }
        let bulk = |text: &str| format!("${} {text}", text.len()).trim_end().to_owned();
        let part = model.get(first..model.len().min(last + 1)).unwrap_or_default();
        assert!(server.run("GET k") == bulk(&model), "round {round}");
        assert!(server.run(&format!("GETRANGE k {first} {last}")) == bulk(part), "round {round}");
    }
}

#[test]
fn a_large_message_is_held_once_for_all_its_subscribers_whatever_their_patterns_and_protocols() {
    use bytes::Buf;
    use hedgerow_redis::Output;

    let (mut server, message) = (Server::new(), "x".repeat(20_000));
    let subscriptions = [
        ("SUBSCRIBE news", "*3 $7 message"),
        ("HELLO 3; SUBSCRIBE news", ">3 $7 message"),
        ("PSUBSCRIBE n*", "*4 $8 pmessage $2 n*"),
        ("HELLO 3; PSUBSCRIBE *s", ">4 $8 pmessage $2 *s"),
    ];
    let mut subscribers = subscriptions.map(|(subscription, _)| {
        let mut session = server.connect();
        server.on(&mut session, subscription);
        session
    });
    let publisher = &mut server.connect();
    assert_eq!(server.on(publisher, &format!("PUBLISH news {message}")), ":4");
    let mut addresses = Vec::new();
    for (session, (_, heading)) in subscribers.iter_mut().zip(subscriptions) {
        assert!(session.next_request().is_none());
        let mut slices = [std::io::IoSlice::new(&[]); 8];
        Output::chunks_vectored(session.output(), &mut slices);
        addresses.push(slices.iter().find(|slice| slice.len() == message.len()).unwrap().as_ptr());
        assert!(output(session) == format!("{heading} $4 news $20000 {message}"));
    }
    assert_eq!(addresses, [addresses[0]; 4]);
}
