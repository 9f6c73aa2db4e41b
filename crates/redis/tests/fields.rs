//! Hash fields that expire.

use hedgerow_machine::{Request, StateMachine};

use crate::common::*;

#[test]
fn a_field_lives_through_its_last_millisecond_and_its_hash_goes_with_the_last_field() {
    let mut server = Server::new();
    let mut listener = server.listen_for_events("hg");
    server.run("HSETEX h PX 10 FIELDS 2 a 1 b 2; HPEXPIRE h 20 FIELDS 1 b; HINCRBY h b 1");
    server.events(&mut listener);
    for (millis, contents, events) in [
        (10, "*4 $1 a $1 1 $1 b $1 3 :1", ""),
        (1, "*2 $1 b $1 3 :1", "0:hexpired(h)"),
        (10, "*0 :0", "0:hexpired(h) 0:del(h)"),
    ] {
        server.pass(millis);
        assert_eq!(
            (&*server.run("HGETALL h; DBSIZE"), &*server.events(&mut listener)),
            (contents, events)
        );
    }
    server.on(&mut listener, "PUNSUBSCRIBE");
    assert_eq!((server.database.next_deadline(), server.records()), (None, 0));
}

#[test]
fn deadlines_follow_a_hash_through_renames_copies_restarts_and_a_script_that_is_taken_back() {
    let mut server = Server::new();
    server.run("HSETEX h PX 10 FIELDS 1 a 1; COPY h copy; COPY h far DB 1; RENAME h renamed; HSETEX gone PX 10 FIELDS 1 a 1; SET gone 1");
    server.run("EVAL \"redis.call('hpersist', 'copy', 'fields', 1, 'a') while true do end\" 0");
    server.restart().pass(11);
    assert_eq!(server.run("KEYS *; SELECT 1; DBSIZE"), "*1 $4 gone +OK :0");
    assert_eq!((server.database.next_deadline(), server.records()), (None, 1));
}

#[test]
fn fields_that_expire_together_are_swept_in_slices_and_are_invisible_meanwhile() {
    let mut server = Server::new();
    server.run("HSET h kept 1; EVAL \"for i = 1, 20000 do redis.call('hsetex', 'h', 'px', 10, 'fields', 1, i, i) end\" 0");
    server.pass(1);
    server.pass(10);
    let reads = "HLEN h; HKEYS h; HRANDFIELD h 5; HMGET h 19999 9; HTTL h FIELDS 1 9; HSCAN h 0 COUNT 99999 NOVALUES";
    assert_eq!(server.run(reads), ":1 *1 $4 kept *1 $4 kept *2 $-1 $-1 *1 :-2 *2 $1 0 *1 $4 kept");
    let writes =
        "HSET h 9 x; HSETNX h 99 x; HINCRBY h 999 1; HDEL h 9999; HPERSIST h FIELDS 1 9998";
    assert_eq!(server.run(writes), ":1 :1 :1 :0 *1 :-2");
    let batches = (0..100)
        .take_while(|_| server.database.next_deadline().inspect(|_| server.pass(1)).is_some())
        .count();
    assert!((10..30).contains(&batches), "{batches}");
    assert_eq!(server.run("HLEN h; HTTL h FIELDS 3 9 99 999"), ":4 *3 :-1 :-1 :-1");
}

#[test]
fn a_watch_fails_for_a_field_that_has_expired_before_the_sweep_has_reached_it() {
    let mut server = Server::new();
    let mut session = server.connect();
    server.run(
        "EVAL \"for i = 1, 20000 do redis.call('hsetex', 'a', 'px', 10, 'fields', 1, i, i) end\" 0",
    );
    server.on(&mut session, "HSET b kept 1; HSETEX b PX 12 FIELDS 1 f 1; WATCH b");
    server.pass(20);
    assert_eq!(server.on(&mut session, "MULTI; SET x 1; EXEC"), "+OK +QUEUED *-1");
}

#[test]
fn a_read_waits_for_the_log_if_a_field_of_its_hash_has_expired_since_the_last_batch() {
    let mut server = Server::new();
    server.run("HSETEX h PX 10 FIELDS 1 a 1; HSET other a 1");
    server.millis += 11;
    let is_overdue = |command| match &requests(&mut session(), command)[0] {
        Request::Query(query) => server.database.is_overdue(query, server.now()),
        _ => unreachable!(),
    };
    assert_eq!(["HGET h a\n", "DBSIZE\n", "HGET other a\n"].map(is_overdue), [true, true, false]);
}
