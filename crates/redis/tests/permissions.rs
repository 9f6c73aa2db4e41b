//! Users and the quota, on one keyspace.

use std::sync::Arc;

use hedgerow_database::AdminCommand;
use hedgerow_machine::{Context, Request, StateMachine, Version};
use hedgerow_redis::{ServerInfo, Session, SimpleUser};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::*;

fn user(name: &str, is_read_only: bool, prefixes: &[&str]) -> AdminCommand {
    let prefixes = prefixes.iter().map(|&prefix| prefix.into()).collect();
    AdminCommand::SetUser(SimpleUser {
        name: name.into(),
        password_hash: "hash".into(),
        is_read_only,
        prefixes,
    })
}

/// Users get their ids in turn, from 1.
fn logged_in(server: &mut Server, id: u32) -> Session {
    let mut session = session();
    assert_eq!(server.on(&mut session, "AUTH app secret; PING"), "");
    assert!(
        session.login().is_some_and(|login| login.user == "app" && login.password == b"secret")
    );
    session.on_verdict(granted(id));
    assert_eq!(server.on(&mut session, ""), "+OK +PONG");
    session
}

#[test]
fn a_user_with_prefixes_touches_no_other_key_in_any_way() {
    let mut server = Server::new();
    server.run("SET secret 1");
    server.administer(user("app", false, &["a:", "b:"])).unwrap();
    let app = &mut logged_in(server.restart(), 1);
    assert_eq!(
        server.on(app, "MSET a:1 secret b:1 2; WATCH a:1; MULTI; PING; INCR b:1; EXEC"),
        "+OK +OK +OK +QUEUED +QUEUED *2 +PONG :3"
    );
    for command in [
        "GET secret",
        "MGET a:1 secret",
        "MSET a:1 1 secret 2",
        "LCS a:1 secret",
        "KEYS a:*",
        "SCAN 0",
        "DBSIZE",
        "FLUSHALL",
        "WATCH a:1 secret",
    ] {
        assert!(server.on(app, command).starts_with("-NOPERM"), "{command}");
    }
    assert!(
        server.on(app, "MULTI; EXEC").ends_with("*-1"),
        "a watch that was refused holds nothing"
    );
    assert!(
        server
            .on(app, "MULTI; DEL a:1; DEL secret; EXEC; GET a:1")
            .ends_with("-NOPERM No permissions to access a key $6 secret")
    );
}

#[test]
fn a_user_that_only_reads_changes_nothing_and_one_that_is_replaced_is_logged_out() {
    let mut server = Server::new();
    server.administer(user("app", true, &[])).unwrap();
    let app = &mut logged_in(&mut server, 1);
    for command in ["SET k v", "GETEX k", "EXPIRE k 1", "FLUSHDB", "MULTI; INCR k; EXEC"] {
        assert!(
            server.on(app, command).contains("-NOPERM User app has no permissions"),
            "{command}"
        );
    }
    assert_eq!(server.on(app, "DBSIZE"), ":0");
    server.administer(user("app", false, &[])).unwrap();
    assert!(server.on(app, "DBSIZE").starts_with("-NOAUTH"));
    let app = &mut logged_in(&mut server, 2);
    assert_eq!(
        server.on(app, "SET k v; FLUSHALL; RESET; GET k"),
        "+OK +OK +RESET -NOAUTH Authentication required."
    );
}

/// A session that can wait and listen, as the user with that id.
fn connected_as(server: &mut Server, id: u32) -> Session {
    let mut session = server.connect();
    log_in(server, &mut session, id);
    session
}

fn log_in(server: &mut Server, session: &mut Session, id: u32) {
    server.on(session, "AUTH app secret");
    session.on_verdict(granted(id));
    assert_eq!(server.on(session, ""), "+OK");
}

#[test]
fn a_subscriber_hears_nothing_once_the_user_that_it_subscribed_as_is_gone() {
    let mut server = Server::new();
    let mut anonymous = server.connect();
    server.on(&mut anonymous, "SUBSCRIBE news");
    for name in ["admin", "removed", "narrowed"] {
        server.administer(user(name, false, &[])).unwrap();
    }
    let [mut kept, mut removed, mut narrowed, mut switched] =
        [1, 2, 3, 2].map(|id| connected_as(&mut server, id));
    for session in [&mut kept, &mut removed, &mut narrowed, &mut switched] {
        assert!(server.on(session, "HELLO 3; PSUBSCRIBE n*").ends_with("n* :1"));
    }
    log_in(&mut server, &mut switched, 1);
    server.administer(AdminCommand::RemoveUser("removed".into())).unwrap();
    server.administer(user("narrowed", false, &["other:"])).unwrap();

    let admin = &mut connected_as(&mut server, 1);
    server.on(admin, "PUBLISH news secret");
    assert!(server.on(&mut kept, "").ends_with("secret"));
    for session in [&mut anonymous, &mut removed, &mut narrowed, &mut switched] {
        assert_eq!(server.on(session, ""), "");
    }
}

#[test]
fn a_user_that_is_gone_stops_waiting_and_gets_no_answer_from_its_member() {
    let mut server = Server::new();
    server.administer(user("app", false, &[])).unwrap();
    let [mut waiter, mut idle, mut queuing] = [1; 3].map(|id| connected_as(&mut server, id));
    assert_eq!(server.on(&mut waiter, "BLPOP jobs 0"), "");
    server.on(&mut queuing, "MULTI; SET k v");
    let mut late = server.connect();
    server.on(&mut late, "AUTH app secret");
    server.administer(user("app", false, &[])).unwrap();

    assert!(server.on(&mut waiter, "").starts_with("-NOAUTH"));
    for command in ["INFO", "CLIENT LIST", "CLIENT KILL USER app", "CONFIG GET *", "PING"] {
        assert!(server.on(&mut idle, command).starts_with("-NOAUTH"), "{command}");
    }
    late.on_verdict(granted(1));
    assert!(server.on(&mut late, "").starts_with("-WRONGPASS"));
    assert!(server.on(&mut queuing, "EXEC").starts_with("-NOAUTH"));
    log_in(&mut server, &mut queuing, 2);
    assert_eq!(server.on(&mut queuing, "GET k"), "$-1");
    assert_eq!(server.on(&mut queuing, "CLIENT LIST").matches("id=").count(), 1);
}

/// As at a proxy, no keyspace tells these sessions that their user has gone.
#[test]
fn a_proxy_logs_a_connection_out_once_a_reply_shows_that_its_user_is_gone() {
    let mut server = Server::new();
    let mut anonymous = session();
    server.administer(user("app", false, &[])).unwrap();
    let [reading, waiting, mut returning] = [1; 3].map(|id| logged_in(&mut server, id));
    server.administer(user("app", false, &[])).unwrap();

    assert!(server.on(&mut anonymous, "GET k").starts_with("-NOAUTH"));
    assert!(server.on(&mut anonymous, "INFO").starts_with("-NOAUTH"));
    for (mut session, first) in [(reading, "GET k"), (waiting, "BLPOP jobs 0")] {
        for command in [first, "INFO", "CLIENT LIST", "PING"] {
            assert!(server.on(&mut session, command).starts_with("-NOAUTH"), "{command}");
        }
        log_in(&mut server, &mut session, 2);
        assert_eq!(server.on(&mut session, "PING; GET k"), "+PONG $-1");
    }

    // The refusal of the old user comes after the new one has logged in.
    returning.input().extend_from_slice(b"GET k\nAUTH app secret\n");
    let Some(Request::Query(read)) = returning.next_request() else { panic!("GET is a query") };
    returning.on_verdict(granted(2));
    returning.on_reply(Ok(server.database.query(&read, server.now())));
    assert_eq!(server.on(&mut returning, "PING"), "-NOAUTH Authentication required. +OK +PONG");
}

/// A writer and a reader.
fn writer_and_reader(server: &mut Server) -> [Session; 2] {
    server.administer(user("writer", false, &[])).unwrap();
    server.administer(user("reader", true, &[])).unwrap();
    [1, 2].map(|id| connected_as(server, id))
}

#[test]
fn a_readers_scripts_take_neither_the_quota_nor_the_place_of_a_writers() {
    let mut server = Server::new();
    let [writer, reader] = &mut writer_and_reader(&mut server);
    server.administer(AdminCommand::SetQuota(Some(1 << 20))).unwrap();
    let digest = |reply: String| reply["$40 ".len()..].to_owned();
    let own = digest(server.call_on(reader, &["SCRIPT", "LOAD", "return 1"]));
    let shared = digest(server.call_on(reader, &["SCRIPT", "LOAD", "return 2"]));
    server.call_on(writer, &["SCRIPT", "LOAD", "return 2"]);
    assert_eq!(server.restart().on(reader, &format!("EVALSHA {own} 0")), ":1");
    let exists = &format!("SCRIPT EXISTS {own} {shared}");
    assert_eq!(server.on(reader, exists), "*2 :1 :1");
    assert_eq!(server.on(writer, exists), "*2 :0 :1", "a writer must load its own copy");
    assert!(server.on(writer, &format!("EVALSHA {own} 0")).starts_with("-NOSCRIPT"));
    for number in 0..17 {
        let script = format!("return {number} --{}", "x".repeat(1 << 20));
        assert_eq!(server.call_on(reader, &["EVAL", &script, "0"]), format!(":{number}"));
    }
    assert_eq!(server.on(reader, exists), "*2 :0 :1");
    assert_eq!(server.on(writer, &format!("SET k v; EVALSHA {shared} 0")), "+OK :2");
    server.on(writer, "SCRIPT FLUSH; DEL k");
    assert_eq!(server.records(), 0);
}

#[test]
fn under_version_1_a_readers_scripts_count_against_the_quota() {
    let mut server = Server::new();
    server.version = Version::V1;
    let [writer, reader] = &mut writer_and_reader(&mut server);
    server.administer(AdminCommand::SetQuota(Some(50))).unwrap();
    server.on(reader, "SCRIPT LOAD return");
    assert!(server.on(writer, "SET k v").starts_with("-OOM"));
}

#[test]
fn a_reader_leaves_writers_room_to_wait_subscribe_and_publish() {
    let mut server = Server::new();
    let [writer, reader] = &mut writer_and_reader(&mut server);
    let long = &"x".repeat(33 << 20);
    assert!(server.call_on(reader, &["SUBSCRIBE", long]).ends_with("over 32 MiB"));
    let wait = ["XREAD", "BLOCK", "0", "STREAMS", long, "$"];
    assert!(server.call_on(reader, &wait).ends_with("over 32 MiB"));
    assert_eq!(server.call_on(writer, &wait), "");

    let mut server = Server::new();
    let [writer, reader] = &mut writer_and_reader(&mut server);
    let pattern = &long[..300 << 10];
    assert!(server.call_on(reader, &["PSUBSCRIBE", pattern]).ends_with("over 256 KiB"));
    for session in [writer, reader] {
        assert!(server.call_on(session, &["PSUBSCRIBE", pattern]).ends_with(":1"));
    }
}

#[test]
fn a_stranger_gets_no_answer_and_little_memory() {
    let mut server = Server::new();
    let stranger =
        &mut Session::new(1, Arc::new(ServerInfo { requires_auth: true, ..ServerInfo::default() }));
    assert_eq!(
        server.on(stranger, "PING; INFO; HELLO 3; MULTI; GET k").matches("-NOAUTH").count(),
        5
    );
    server.feed(stranger, &[&b"*2\r\n$4\r\nAUTH\r\n$60000000\r\n"[..], &[b'x'; 20_000]].concat());
    assert!(output(stranger).contains("unauthenticated") && stranger.is_closing());
}

#[test]
fn a_bad_order_is_refused_and_a_query_changes_no_rule() {
    let mut server = Server::new();
    for (bad, cause) in [
        (user("a b", false, &[]), "without spaces"),
        (user("a", false, &["prefix"; 400]), "longer than"),
        (AdminCommand::RemoveUser("a".into()), "no user"),
    ] {
        assert!(server.administer(bad).unwrap_err().contains(cause));
    }
    assert!(
        server.database.query(&user("a", false, &[]).encode(), server.now()).starts_with(b"-ERR")
    );
    assert_eq!(server.run("GET k"), "$-1");
}

#[test]
fn the_logged_form_of_the_administrators_commands_and_of_a_users_commands_is_pinned() {
    let commands = [
        user("a", true, &["p"]),
        AdminCommand::RemoveUser("a".into()),
        AdminCommand::SetQuota(Some(9)),
    ];
    let expected: [&[u8]; 3] =
        [b"\x01\0\0\x01a\x04hash\x01\x01\x01p", b"\x01\0\x01\x01a", b"\x01\0\x02\x01\x09"];
    assert_eq!(commands.map(|command| command.encode()), expected);
    let logged = requests(&mut logged_in(&mut Server::new(), 300), "DEL k\n");
    assert_eq!(logged, [Request::Command([HEADER, b"\xac\x02\x02\x03DEL\x01k"].concat())]);
}

#[test]
fn past_the_quota_only_what_adds_nothing_runs() {
    let mut server = Server::new();
    server.administer(AdminCommand::SetQuota(Some(100))).unwrap();
    assert_eq!(server.run("SETRANGE big 99 x; EXPIRE big 9; STRLEN big"), ":100 :1 :100");
    for command in ["SET k v", "INCR n", "APPEND big x", "MULTI; DEL big; SET k v; EXEC"] {
        assert!(server.run(command).contains("-OOM"), "{command}");
    }
    server.millis += 10_000;
    assert_eq!(server.run("SET k v"), "+OK");
}

#[test]
fn the_size_that_is_held_against_the_quota_is_that_of_the_data() {
    let (mut server, rng) = (Server::new(), &mut ChaCha8Rng::seed_from_u64(4));
    for _ in 0..3000 {
        let (key, number) = (rng.random_range(0..6), [1, 7, 9000, 40_000].choose(rng).unwrap());
        let commands = [
            format!("SET {key} {}", "x".repeat(*number)),
            format!("SETRANGE {key} {number} x"),
            format!("APPEND {key} {number}"),
            format!("INCRBY {key} {number}"),
            format!("PEXPIRE {key} {}", number - 1),
            format!("GETEX {key} PERSIST"),
            format!("GETDEL {key}"),
            if key == 0 { "FLUSHALL".into() } else { format!("MSET {key} a {key} bc") },
        ];
        server.millis += 3;
        server.run(commands.choose(rng).unwrap());
        let mut ask =
            |command, key| server.run(&format!("{command} {key}"))[1..].parse::<u64>().unwrap();
        let expected: u64 = (0..6).map(|key| ask("EXISTS", key) * 41 + ask("STRLEN", key)).sum();
        assert_eq!(server.administer(AdminCommand::Show(None)).unwrap().used_bytes, expected);
    }
}

#[test]
fn a_subscriber_that_has_not_logged_in_misses_what_a_user_published_even_if_that_user_is_gone_at_once()
 {
    let mut server = Server::new();
    let mut anonymous = server.connect();
    server.on(&mut anonymous, "SUBSCRIBE news");
    let sent = requests(&mut logged_in(&mut server, 1), "PUBLISH news secret\n");
    let [Request::Command(publish)] = &sent[..] else { panic!("{sent:?}") };
    let removal = AdminCommand::RemoveUser("app".into());
    for command in [&user("app", false, &[]).encode(), publish, &removal.encode()] {
        server.database.apply(command, &mut Context::new(server.now(), [7; 32]));
    }
    server.database.release_events();
    assert_eq!(server.on(&mut anonymous, ""), "");
}

#[test]
fn a_limited_user_kills_no_script_but_under_version_1_its_transaction_with_a_kill_still_writes() {
    for (version, expected) in [(Version::V1, "+QUEUED *2 :1 -"), (Version::V2, "+QUEUED -NOPERM")]
    {
        let mut server = Server { version, ..Server::new() };
        server.administer(user("a", false, &["p"])).unwrap();
        let session = &mut logged_in(&mut server, 1);
        let replies = server.on(session, "MULTI; INCR p; SCRIPT KILL; EXEC");
        assert!(replies.contains(expected), "{replies}");
    }
}

#[test]
fn a_script_of_a_user_that_only_reads_is_not_logged_once_it_is_cached() {
    let mut server = Server::new();
    server.administer(user("app", true, &[])).unwrap();
    let mut reader = session();
    server.on(&mut reader, "AUTH app secret");
    reader.on_verdict(server.verdict_for("app"));
    assert_eq!(server.on(&mut reader, "EVAL 'return 7' 0"), "+OK :7");
    assert!(
        server.on(&mut reader, "EVAL \"return redis.call('del', 'k')\" 0").starts_with("-ERR ACL")
    );
    reader.input().extend_from_slice(b"EVAL 'return 7' 0\n");
    let Some(hedgerow_machine::Request::Query(query)) = reader.next_request() else { panic!() };
    assert_eq!(
        hedgerow_machine::StateMachine::query(&server.database, &query, server.now()),
        b":7\r\n"
    );
}
