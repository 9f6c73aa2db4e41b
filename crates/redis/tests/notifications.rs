//! Keyspace notifications, and the settings that clients change. The check against Valkey has each command's events.

use crate::common::*;

#[test]
fn a_key_is_new_only_where_there_was_none_and_a_collection_goes_after_its_last_member() {
    let mut server = Server::new();
    let mut listener = server.listen_for_events("An");
    for (commands, expected) in [
        ("SET k 1; SET k 2 EX 9", "0:new(k) 0:set(k) 0:set(k) 0:expire(k)"),
        ("SADD s a; SADD s a; SUNIONSTORE k s", "0:new(s) 0:sadd(s) 0:sunionstore(k)"),
        ("SPOP s; SUNIONSTORE k s; SUNIONSTORE k s", "0:spop(s) 0:del(s) 0:del(k)"),
        (
            "SET k 1; MOVE k 2; SWAPDB 2 5; SELECT 5; DEL k",
            "0:new(k) 0:set(k) 0:move_from(k) 2:new(k) 2:move_to(k) 5:del(k)",
        ),
        ("LPUSH; INCRBY k x; LPOP none", ""),
    ] {
        server.run(commands);
        assert_eq!(server.events(&mut listener), expected, "{commands}");
    }
}

#[test]
fn each_key_expires_once_whether_it_is_swept_or_written_first() {
    let mut server = Server::new();
    server.run("EVAL \"for i = 1, 5000 do redis.call('set', i, 1, 'px', 10) end\" 0");
    let mut listener = server.listen_for_events("x");
    server.pass(5);
    assert_eq!(server.events(&mut listener), "");
    server.millis += 10;
    server.run(
        "EVAL \"for i = 1, 2500 do redis.call(i % 2 == 0 and 'append' or 'rpush', i, 1) end\" 0",
    );
    (0..5).for_each(|_| server.pass(1));
    let heard = server.events(&mut listener);
    let mut heard = Vec::from_iter(heard.split(' '));
    assert_eq!(heard.len(), 5000);
    heard.sort_unstable();
    heard.dedup();
    assert!(heard.len() == 5000 && heard.iter().all(|it| it.starts_with("0:expired(")));
}

#[test]
fn a_read_that_misses_is_logged_only_while_subscribers_want_to_hear_of_that() {
    let mut server = Server::new();
    let mut listener = server.listen_for_events("m");
    assert_eq!(server.run("SET a 1"), "+OK");
    assert_eq!(
        server.run("MGET a b; EVAL_RO \"return redis.call('exists', 'c')\" 0"),
        "*2 $1 1 $-1 :0"
    );
    assert_eq!(server.events(&mut listener), "0:keymiss(b) 0:keymiss(c)");
    // So many are left to a worker.
    server.run(&format!("PFCOUNT{}", " absent".repeat(300)));
    assert_eq!(server.events(&mut listener).matches("keymiss").count(), 300);
    server.run("CONFIG SET notify-keyspace-events EA; GET b");
    assert_eq!(server.events(&mut listener), "");
}

#[test]
fn patterns_that_would_take_too_long_cut_their_subscribers_off_and_never_fail_a_write() {
    let mut server = Server::new();
    let mut ordinary = server.connect();
    server.on(
        &mut ordinary,
        &format!("PSUBSCRIBE {}", String::from_iter((0..5000).map(|it| format!("a{it}* ")))),
    );
    let mut listener = server.listen_for_events("A");
    let writes = "EVAL \"for i = 1, 3000 do redis.call('set', 'k', i) end\" 0; GET k";
    assert_eq!(server.run(writes), "$-1 $4 3000");
    assert_eq!(server.events(&mut listener).matches("0:set(k)").count(), 3000);
    server.on(
        &mut listener,
        &format!("PSUBSCRIBE {}", String::from_iter((0..5000).map(|it| format!("*{it}x ")))),
    );
    assert_eq!(server.run(writes), "$-1 $4 3000");
    [&mut listener, &mut ordinary].into_iter().for_each(|session| _ = server.on(session, ""));
    assert_eq!([listener.cut_off().is_some(), ordinary.cut_off().is_some()], [true, false]);
}

#[test]
fn settings_change_together_or_not_at_all_and_outlast_a_restart() {
    let mut server = Server::new();
    let mut session = server.connect();
    for (command, expected) in [
        ("CONFIG SET slowlog-max-len 7 appendonly YES notify-keyspace-events Ex", "+OK"),
        (
            "CONFIG SET slowlog-max-len 8 timeout -1",
            "argument 'timeout') - argument must be between 0 and 2147483647 inclusive",
        ),
        (
            "CONFIG SET slowlog-max-len 8 appendonly no",
            "argument 'appendonly') - can't set immutable config",
        ),
        ("CONFIG SET slowlog-max-len 8 commandlog-slow-execution-max-len 9", "duplicate parameter"),
        ("CONFIG SET maxmemory 1", "`hedgerow user grant` gives"),
        ("CONFIG SET slowlog-max-len 8 hz 5", "CONFIG SET - 'hz'"),
        ("MULTI; CONFIG SET hz 5; CONFIG SET databases 16; EXEC", "'hz' +OK"),
        ("EVAL \"return redis.pcall('config', 'set', 'timeout', 1)\" 0", "not allowed from script"),
        ("CONFIG GET *slow*len", "$1 7 $15 slowlog-max-len $1 7"),
    ] {
        let reply = server.on(&mut session, command);
        assert!(reply.ends_with(expected), "{command}: {reply}");
    }
    assert_eq!(server.restart().run("CONFIG GET notify*"), "*2 $22 notify-keyspace-events $2 xE");
}

#[test]
fn the_timeout_closes_only_connections_that_wait_for_nothing() {
    let mut server = Server::new();
    let mut sessions =
        ["CONFIG SET timeout 5", "BLPOP q 0", "SUBSCRIBE c", "MONITOR"].map(|command| {
            let mut session = server.connect();
            server.on(&mut session, command);
            session
        });
    for (millis, expected) in [(4999, [false; 4]), (1, [true, false, false, false])] {
        server.pass(millis);
        sessions.iter_mut().for_each(|session| server.feed(session, b""));
        assert_eq!(sessions.each_ref().map(|it| it.is_closing()), expected);
    }
}
