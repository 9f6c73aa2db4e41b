//! WATCH on keys that do not exist, of which the keyspace keeps nothing.

use hedgerow_machine::StateMachine;

use crate::common::*;

/// Leaves a removal beside every key.
const CHURN: &str =
    "EVAL \"for n = 1, 50000 do redis.call('set', n, n) redis.call('del', n) end\" 0";

#[test]
fn a_watch_on_an_absent_key_fails_only_if_that_key_has_come() {
    for (meanwhile, holds) in [
        (CHURN, true),
        ("SET other v; FLUSHALL", true),
        ("SELECT 1; SET k v; FLUSHALL", true),
        ("SWAPDB 0 1", true),
        ("SWAPDB 0 1; SET other v; FLUSHDB; SWAPDB 1 0", true),
        ("SELECT 1; SET k v; SWAPDB 1 2", true),
        ("SELECT 1; SET k v; SWAPDB 0 1; SWAPDB 0 1", false),
        ("SELECT 1; SET k v; SWAPDB 0 1; FLUSHALL", false),
        ("SET k v; DEL k", false),
        ("SET k v; SWAPDB 0 1", false),
        ("SELECT 1; SET k v; SWAPDB 0 1; SELECT 0; DEL k", false),
        ("SET k v; FLUSHALL", false),
        ("SET other v; RENAME other k; RENAME k other", false),
    ] {
        for (transaction, reply) in
            [("INCR n", "*1 :1"), ("EXISTS n", "*1 :0"), ("SELECT 2; INCR n", "*2 +OK :1")]
        {
            let mut server = Server::new();
            let mut client = server.connect();
            server.on(&mut client, "SET k v; DEL k; WATCH k");
            server.run(&format!("SET filler v; {meanwhile}"));
            let replies = server.on(&mut client, &format!("MULTI; {transaction}; EXEC; PING"));
            assert!(
                replies.ends_with(&format!("{} +PONG", if holds { reply } else { "*-1" })),
                "{meanwhile}: {replies}"
            );
        }
    }
}

#[test]
fn a_watch_in_doubt_fails_where_its_server_has_not_seen_every_change() {
    let mut server = Server::new();
    let (mut proxy, mut member) = (session(), server.connect());
    for client in [&mut proxy, &mut member] {
        server.on(client, "WATCH k");
    }
    server.run("SET other v; FLUSHALL");
    let mut snapshot = server.database.snapshot();
    server.database.restore(&mut snapshot).unwrap();
    for client in [&mut proxy, &mut member] {
        assert_eq!(server.on(client, "MULTI; INCR n; EXEC; GET n"), "+OK +QUEUED *-1 $-1");
    }
}
