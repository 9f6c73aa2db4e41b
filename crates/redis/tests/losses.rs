//! Keys of the tables that are damaged on every member.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use hedgerow_machine::{LostHashes, StateMachine};

use crate::common::*;

/// Each key, with a command that reads all of it.
const READS: [(&str, &str); 7] = [
    ("short", "GET short"),
    ("long", "GET long"),
    ("list", "LRANGE list 0 -1"),
    ("hash", "HGETALL hash"),
    ("zset", "ZRANGE zset 0 -1 WITHSCORES"),
    ("stream", "XRANGE stream - +"),
    ("brief7", "GET brief7"),
];

/// There are also enough deadlines to fill several pages.
fn filled() -> Server {
    let mut server = Server::new();
    let long = "x".repeat(300);
    server.run("SET short value\nSETRANGE long 20000 end\nSETRANGE long 0 start");
    for n in 1..=60 {
        server.run(&format!("RPUSH list {n}{long}\nHSET hash {n} {long}\nZADD zset {n} {n}{long}"));
        server.run(&format!("XADD stream {n} field {long}"));
    }
    (0..1200).for_each(|n| drop(server.run(&format!("SET brief{n} value EX 100"))));
    server
}

fn hashes_in(server: &mut Server, name: &str) -> Vec<u64> {
    let (_, table) = server.database.tables().into_iter().find(|it| it.0 == name).unwrap();
    table.scan(0..=u64::MAX).map(|pair| table.hash(pair.unwrap().0)).collect()
}

fn lose(server: &mut Server, name: &str, hashes: RangeInclusive<u64>) {
    let (_, table) = server.database.tables().into_iter().find(|it| it.0 == name).unwrap();
    let keys = Vec::from_iter(table.scan(hashes.clone()).map(|it| it.unwrap().0.to_vec()));
    keys.iter().for_each(|key| table.delete(key));
    server.database.on_loss(&[LostHashes { table: name.into(), hashes }]);
    server.restart();
}

fn lose_record(server: &mut Server, key: &str) {
    let hash = server.database.tables()[0].1.hash(key.as_bytes());
    lose(server, "redis.0.keys", hash..=hash);
}

fn is_refused(reply: &str) -> bool {
    reply.contains("LOST the key")
}

/// Returns the keys that are lost. All others must be as they were, and nothing may be left once all are gone.
fn check(mut server: Server, whole: &[String]) -> Vec<&'static str> {
    let mut lost = Vec::new();
    for ((key, read), whole) in READS.iter().zip(whole) {
        let reply = server.run(read);
        assert!(reply == *whole || is_refused(&reply), "{key}");
        lost.extend(is_refused(&reply).then_some(*key));
        assert_eq!(server.run(&format!("DEL {key}\nEXISTS {key}")), ":1 :0");
    }
    server.pass(101_000);
    server.pass(1000);
    assert_eq!((server.run("DBSIZE"), server.records()), (":0".into(), 0));
    assert_eq!(server.database.data_size().unwrap().used_bytes, 0);
    lost
}

fn whole_replies() -> Vec<String> {
    let mut server = filled();
    READS.iter().map(|(_, read)| server.run(read)).collect()
}

#[test]
fn a_key_that_lacks_its_record_is_lost_alone() {
    let whole = whole_replies();
    for (key, _) in READS {
        let mut server = filled();
        lose_record(&mut server, key);
        assert_eq!(check(server, &whole), [key]);
    }
}

#[test]
fn a_key_that_lacks_any_part_is_lost_alone_and_the_deadlines_are_worked_out_again() {
    let (whole, mut outcomes) = (whole_replies(), BTreeSet::new());
    for hash in hashes_in(&mut filled(), "redis.0.parts") {
        let mut server = filled();
        lose(&mut server, "redis.0.parts", hash..=hash);
        outcomes.insert(check(server, &whole).concat());
    }
    assert_eq!(outcomes, ["", "hash", "list", "long", "stream", "zset"].map(String::from).into());
}

#[test]
fn any_key_may_have_been_in_a_lost_part_of_the_index_until_it_is_deleted_or_flushed() {
    let mut server = filled();
    lose(&mut server, "redis.0.keys", 0..=u64::MAX);
    assert!(is_refused(&server.run("GET short")) && is_refused(&server.run("SET new value")));
    assert_eq!(server.run("DEL new\nSET new value\nGET new"), ":1 +OK $5 value");
    assert!(is_refused(&server.restart().run("GET short")));
    assert_eq!(server.run("FLUSHDB\nGET short"), "+OK $-1");
    assert_eq!(server.database.data_size().unwrap().lost_keys, 0);
}

#[test]
fn no_way_of_reaching_a_lost_key_takes_it_for_absent() {
    let mut server = filled();
    server.run("RPUSH names hort\nSELECT 1\nSET short other");
    lose_record(&mut server, "short");
    for commands in [
        "SETNX short new",
        "TYPE short",
        "SUNIONSTORE union short",
        "SORT names BY nosort GET s*",
        "SELECT 1\nMOVE short 0",
        "SELECT 1\nCOPY short short DB 0 REPLACE",
        "MULTI\nGET short\nEXEC",
        "EVAL \"return redis.call('GET', 'short')\" 0",
        "SWAPDB 0 1\nSELECT 1\nGET short\nSWAPDB 0 1",
    ] {
        assert!(is_refused(&server.run(commands)), "{commands}");
    }
    assert_eq!(server.run("PUBLISH short message\nSELECT 1\nGET short"), ":0 +OK $5 other");
    // This script is too long for the thread that votes.
    let script =
        "for i = 1, 1e7 do end redis.call('DEL', KEYS[1]) return redis.call('INCR', KEYS[1])";
    assert_eq!(server.call(&["EVAL", script, "1", "short"]), ":1");
    assert_eq!(server.run("GET short"), "$1 1");
}

#[test]
fn a_loss_fails_the_watches_and_wakes_the_waiters_that_it_may_concern() {
    let mut server = filled();
    let (mut watcher, mut waiter) = (server.connect(), server.connect());
    server.on(&mut watcher, "WATCH new");
    server.run("SET new value");
    assert_eq!(server.on(&mut waiter, "XREAD BLOCK 0 STREAMS stream $"), "");
    let (_, table) = server.database.tables().swap_remove(0);
    let lost = ["new", "stream"].map(|key| {
        table.delete(key.as_bytes());
        let hash = table.hash(key.as_bytes());
        LostHashes { table: "redis.0.keys".into(), hashes: hash..=hash }
    });
    server.database.on_loss(&lost);
    server.pass(1);
    assert!(is_refused(&server.on(&mut waiter, "")));
    assert_eq!(server.on(&mut watcher, "MULTI\nSET other 1\nEXEC"), "+OK +QUEUED *-1");
}
