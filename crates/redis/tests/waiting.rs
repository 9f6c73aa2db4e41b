//! Clients that wait or listen, on one member. The simulator's stories have them on several.

use hedgerow_machine::{Context, Request, StateMachine};

use crate::common::*;

#[test]
fn waiters_are_served_in_the_order_in_which_they_came() {
    let mut server = Server::new();
    let mut waiters = [(); 3].map(|()| server.connect());
    waiters.iter_mut().for_each(|it| assert_eq!(server.on(it, "BLPOP other q 0; PING"), ""));
    server.run("RPUSH q a");
    let mut latecomer = server.connect();
    assert_eq!(server.on(&mut latecomer, "BLPOP q 0"), "");
    for (turn, element) in ["a", "b", "c"].into_iter().enumerate() {
        waiters[turn + 1..].iter_mut().for_each(|it| assert_eq!(server.on(it, ""), ""));
        assert_eq!(server.on(&mut waiters[turn], ""), format!("*2 $1 q $1 {element} +PONG"));
        server.run(["RPUSH q b", "RPUSH q c", "RPUSH q d"][turn]);
    }
    assert_eq!(server.on(&mut latecomer, ""), "*2 $1 q $1 d");
    assert_eq!(server.database.next_deadline(), None, "nobody waits, so no lease is kept");
}

#[test]
fn a_newcomer_that_asks_for_many_leaves_a_waiter_its_element() {
    for (wait, write) in [
        ("BLMPOP 0 1 q LEFT COUNT 9", "RPUSH q a b"),
        ("BZMPOP 0 1 q MIN COUNT 9", "ZADD q 1 a 2 b"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS x >", "XADD x 1-1 k a; XADD x 2-1 k b"),
    ] {
        let mut server = Server::new();
        let [mut waiter, mut newcomer] = [(); 2].map(|()| server.connect());
        server.run("XGROUP CREATE x g $ MKSTREAM");
        server.on(&mut waiter, wait);
        server.run(write);
        assert!(!server.on(&mut newcomer, wait).contains("$1 b"), "{wait}");
        assert!(server.on(&mut waiter, "").contains("$1 b"), "{wait}");
    }
}

#[test]
fn whatever_brings_an_element_wakes_a_waiter() {
    for (wait, write, expected) in [
        ("BRPOP q 0", "RPUSH p a; RENAME p q", "$1 a"),
        ("BRPOP q 0", "SELECT 1; RPUSH q a; MOVE q 0", "$1 a"),
        ("BRPOP q 0", "SELECT 1; RPUSH q a; SWAPDB 0 1", "$1 a"),
        ("BRPOP q 0", "SADD s 7; SORT s STORE q", "$1 7"),
        ("BRPOP q 0", "EVAL \"redis.call('rpush', 'q', 'a')\" 0", "$1 a"),
        ("BLMOVE q r LEFT LEFT 0", "SET q v; DEL q; MULTI; RPUSH q a; EXEC", "$1 a"),
        ("BLMPOP 0 1 q LEFT COUNT 9", "RPUSH q a b", "*2 $1 a $1 b"),
        ("BZPOPMIN q 0", "ZADD p 2 a; ZUNIONSTORE q 1 p", "$1 a $1 2"),
        ("XREAD BLOCK 0 STREAMS x $", "XADD x 2-1 c d", "*1 *2 $3 2-1 *2 $1 c $1 d"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS x >", "XADD x 2-1 c d", "$1 c $1 d"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS x >", "XGROUP SETID x g 0", "$1 a $1 b"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS x >", "DEL x", "with GROUP option"),
        ("XREADGROUP GROUP g c BLOCK 0 STREAMS x >", "PEXPIRE x 1", "with GROUP option"),
    ] {
        let mut server = Server::new();
        let mut waiter = server.connect();
        server.run("XADD x 1-1 a b; XGROUP CREATE x g $");
        assert_eq!(server.on(&mut waiter, wait), "");
        server.run(write);
        server.pass(2);
        let reply = server.on(&mut waiter, "");
        assert!(reply.ends_with(expected), "{wait}, {write}: {reply}");
    }
}

#[test]
fn a_wait_ends_on_time_and_never_begins_in_a_transaction() {
    let mut server = Server::new();
    let mut waiter = server.connect();
    assert_eq!(server.on(&mut waiter, "MULTI; BLPOP q 0; EXEC; BLPOP q 0.5"), "+OK +QUEUED *1 *-1");
    server.pass(499);
    assert_eq!(server.on(&mut waiter, ""), "");
    server.pass(1);
    assert_eq!(server.on(&mut waiter, ""), "*-1");
    assert_eq!(server.run("RPUSH q a; BLPOP q 0"), ":1 *2 $1 q $1 a");
}

#[test]
fn a_proxys_client_polls() {
    let (mut server, mut waiter) = (Server::new(), session());
    assert_eq!(server.on(&mut waiter, "BLPOP q 0"), "");
    server.run("RPUSH q a");
    server.pass(5);
    assert_eq!(server.on(&mut waiter, ""), "*2 $1 q $1 a");
}

#[test]
fn a_message_is_sent_once_for_each_subscription_that_it_matches() {
    let mut server = Server::new();
    let mut listener = server.connect();
    server.on(&mut listener, "SUBSCRIBE news; PSUBSCRIBE n*");
    assert_eq!(server.run("PUBLISH news a; PUBLISH other b"), ":2 :0");
    let expected = "*3 $7 message $4 news $1 a *4 $8 pmessage $2 n* $4 news $1 a";
    assert_eq!(server.on(&mut listener, ""), expected);
    server.pass(15_001);
    assert_eq!(server.run("PUBLISH news a"), ":0", "nobody renewed the member's lease");
}

#[test]
fn messages_and_wake_ups_wait_until_the_node_releases_them() {
    let mut server = Server::new();
    let [mut listener, mut waiter] = [(); 2].map(|()| server.connect());
    server.on(&mut listener, "SUBSCRIBE news");
    server.on(&mut waiter, "BLPOP q 0");
    let sent = requests(&mut session(), "PUBLISH news a\nRPUSH q b\n");
    let [Request::Command(command)] = &sent[..] else { panic!("{sent:?}") };
    server.database.apply(command, &mut Context::new(server.now(), [7; 32]));
    assert_eq!(server.on(&mut listener, ""), "");
    assert_eq!(server.on(&mut waiter, ""), "");
    server.database.release_events();
    assert_eq!(server.on(&mut listener, ""), "*3 $7 message $4 news $1 a");
    assert_eq!(server.on(&mut waiter, ""), "*2 $1 q $1 b");
}

#[test]
fn an_element_is_held_for_its_waiter_against_later_commands() {
    for (later, reply) in [
        ("LPOP q", "$-1"),
        ("LLEN q", ":0"),
        ("DEL q", ":0"),
        ("DBSIZE", ":0"),
        ("MULTI; INCR n; LRANGE q 0 -1; EXEC", "*2 :1 *0"),
        ("EVAL \"return redis.call('incr', 'n') + redis.call('llen', 'q')\" 0", ":1"),
    ] {
        let mut server = Server::new();
        let [mut waiter, mut other] = [(); 2].map(|()| server.connect());
        server.on(&mut waiter, "BLPOP q 0");
        assert!(
            !server.on(&mut other, &format!("RPUSH q a; {later}; ECHO end")).contains("end"),
            "{later}"
        );
        assert_eq!(server.on(&mut waiter, ""), "*2 $1 q $1 a");
        assert_eq!(server.on(&mut other, ""), format!("{reply} $3 end"));
    }
}

#[test]
fn an_element_is_released_if_its_waiter_falls_silent_and_a_busy_queue_keeps_nobody_for_ever() {
    let mut server = Server::new();
    let [mut first, mut second, mut other] = [(); 3].map(|()| server.connect());
    server.on(&mut first, "BLPOP q 0");
    server.on(&mut second, "BLPOP q 0");
    assert_eq!(server.on(&mut other, "RPUSH q a; LLEN q"), ":1");
    server.pass(1);
    assert_eq!(server.run("RPUSH q b"), ":2");
    server.on(&mut first, "");
    assert_eq!(server.on(&mut other, "LPOP q"), ":1");
    server.pass(1001);
    assert_eq!(server.on(&mut other, ""), "$1 b");
}

#[test]
fn a_producer_waits_only_if_it_could_change_what_a_waiter_gets() {
    for (wait, first, later, must_wait) in [
        ("BLPOP q 0", "RPUSH q a", "RPUSH q b", false),
        ("BLPOP q 0", "RPUSH q a", "LPUSH q b", true),
        ("BRPOP q 0", "LPUSH q a", "LPUSHX q b", false),
        ("BLMOVE q r RIGHT LEFT 0", "LPUSH q a", "RPUSH q b", true),
        ("BLMPOP 0 1 q RIGHT", "LPUSH q a", "RPUSHX q b", true),
        ("BZPOPMIN q 0", "ZADD q 2 a", "ZADD q 3 b", false),
        ("BZPOPMIN q 0", "ZADD q 2 a", "ZADD q 2 a", false),
        ("BZPOPMIN q 0", "ZADD q 2 a", "ZADD q 1 b", true),
        ("BZPOPMIN q 0", "ZADD q 2 a 3 b", "ZADD q 4 a", true),
        ("BZPOPMAX q 0", "ZADD q 2 a", "ZADD q 1 b", false),
        ("BZPOPMAX q 0", "ZADD q 2 a", "ZADD q 1 b 3 c", true),
    ] {
        let mut server = Server::new();
        let [mut waiter, mut producer] = [(); 2].map(|()| server.connect());
        server.on(&mut waiter, wait);
        let replies = server.on(&mut producer, &format!("{first}; {later}; ECHO end"));
        assert_eq!(!replies.contains("end"), must_wait, "{wait}, {later}");
        assert!(server.on(&mut waiter, "").contains("$1 a"), "{wait}, {later}");
        assert!((replies + &server.on(&mut producer, "")).ends_with("end"));
    }
}

#[test]
fn a_transaction_subscribes_at_its_own_moment_and_only_if_it_runs() {
    let mut server = Server::new();
    let mut client = server.connect();
    server.on(&mut client, "SET k v; WATCH k; SET k w");
    assert!(server.on(&mut client, "MULTI; SUBSCRIBE news; EXEC; GET k").ends_with("*-1 $1 w"));
    assert_eq!(server.run("PUBLISH news lost"), ":0");

    server.on(&mut client, "MULTI; GET k; SUBSCRIBE news; PUBLISH news own; SSUBSCRIBE s");
    assert_eq!(
        server.on(&mut client, "EXEC"),
        "*4 $1 w *3 $9 subscribe $4 news :1 :1 -ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING \
         client *3 $7 message $4 news $3 own"
    );
    assert!(server.on(&mut client, "GET k").starts_with("-ERR Can't execute 'get'"));

    let mut client = server.connect_with_resp3();
    server.on(&mut client, "SUBSCRIBE a; MULTI; UNSUBSCRIBE; PSUBSCRIBE n*; PUNSUBSCRIBE; EXEC");
    assert_eq!(server.run("PUBLISH a m; PUBLISH news m"), ":0 :1");
    assert!(server.on(&mut client, "HELLO 2; GET k").ends_with("$1 w"));
}

#[test]
fn a_message_from_before_a_transaction_comes_before_its_confirmation() {
    let mut server = Server::new();
    let mut client = server.connect_with_resp3();
    server.on(&mut client, "SUBSCRIBE c; MULTI; UNSUBSCRIBE c");
    let sent = requests(&mut client, "EXEC\n");
    let [Request::Command(command)] = &sent[..] else { panic!("{sent:?}") };
    server.run("PUBLISH c early");
    client.on_reply(Ok(server.apply(command)));
    let expected = ">3 $7 message $1 c $5 early *1 >3 $11 unsubscribe $1 c :0";
    assert_eq!(server.on(&mut client, ""), expected);
}
