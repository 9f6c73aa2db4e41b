//! Following another server, and RDB files.

use std::io::Cursor;

use hedgerow_database::AdminCommand;
use hedgerow_redis::SimpleUser;
use hedgerow_redis::rdb::{self, Dialect, Record};

use crate::common::*;

/// What a file holds, a line for each record but the properties.
fn records(file: &[u8]) -> anyhow::Result<Vec<String>> {
    let mut lines = Vec::new();
    let length = rdb::check_file(&mut Cursor::new(file), |record| {
        lines.extend((!matches!(record, Record::Property { .. })).then(|| format!("{record:?}")));
        anyhow::Ok(())
    })?;
    anyhow::ensure!(length == file.len() as u64, "more follows");
    Ok(lines)
}

fn export(server: &mut Server, dialect: Dialect) -> Vec<u8> {
    let (now, mut file) = (server.now(), Vec::new());
    server.database.take_redis_dataset(now).write(dialect, &mut file).unwrap();
    file
}

#[test]
fn only_the_latest_connection_of_the_latest_follower_may_write() {
    let mut server = Server::new();
    let [mut first, mut second, mut other] = [(); 3].map(|()| server.connect());
    assert_eq!(
        server.on(&mut first, "IMPORT BEGIN run 0; SET a 1; IMPORT NOTE offset 7"),
        "*0 +OK +OK"
    );
    for write in [
        "SET a 2",
        "FLUSHALL",
        "IMPORT NOTE offset 8",
        "EVAL \"redis.call('del', 'a')\" 0",
        "BLPOP a 0",
    ] {
        assert!(server.on(&mut other, write).contains("READONLY"), "{write}");
    }
    assert_eq!(server.on(&mut second, "IMPORT RESUME run 2; INCR a"), "*2 $6 offset $1 7 :2");
    assert!(server.on(&mut first, "IMPORT RESUME run 1").starts_with("-ERR"));
    assert!(server.on(&mut first, "INCR a").starts_with("-READONLY"));
    assert!(server.on(&mut other, "IMPORT END another").starts_with("-ERR"));
    assert!(server.restart().run("INCR a").starts_with("-READONLY"));
    assert_eq!(server.run("IMPORT END; INCR a; IMPORT NOTES"), ":1 :3 $-1");
}

#[test]
fn a_command_that_fails_takes_the_followers_transaction_back_with_its_notes() {
    let (mut server, follower) = (Server::new(), &mut session());
    server.on(follower, "IMPORT BEGIN run 0; SET a 1");
    let reply = server.on(follower, "MULTI; IMPORT NOTE offset 7; INCR a; LPOP a; INCR a; EXEC");
    assert!(reply.contains("-IMPORTFAILED 2 WRONGTYPE"), "{reply}");
    assert_eq!(server.on(follower, "GET a; IMPORT NOTES"), "$1 1 *0");
}

#[test]
fn nothing_expires_until_the_end_and_the_dates_are_by_the_sources_clock() {
    let (mut server, follower) = (Server::new(), &mut session());
    // The source's clock is a minute ahead, so there it is 1,060,000.
    server.on(follower, "IMPORT BEGIN run 60000");
    server.on(follower, "SET past 1 PXAT 5; SET soon 1 PXAT 1070000; SET rescued 1 PXAT 5");
    server.on(follower, "HSETEX hash PXAT 5 FIELDS 1 a 1; HSET hash b 1 c 1; HPEXPIREAT hash 5 FIELDS 1 b; PEXPIREAT hash 6");
    server.restart().pass(9000);
    assert_eq!(
        server.on(follower, "DBSIZE; HLEN hash; PERSIST rescued; PERSIST hash"),
        ":4 :3 :1 :1"
    );
    assert_eq!(
        server.on(follower, "IMPORT END; EXISTS past rescued; HLEN hash; PTTL soon"),
        ":1 :1 :1 :1000"
    );
}

#[test]
fn an_export_has_the_same_records_in_both_dialects_and_no_damage_to_it_passes() {
    let mut server = Server::new();
    server.run("SET gone 1 PX 1; SET text 1 PX 5000; RPUSH list a b; SADD set a; ZADD sorted -inf a; HSET hash a 1 b 2 c 3");
    server.run("XADD stream 1 a 1; XGROUP CREATE stream g 0; XREADGROUP GROUP g c STREAMS stream >; SELECT 9; SET other 1");
    server.millis += 2;
    assert!(export(&mut server, Dialect::Valkey).starts_with(b"REDIS0011"));
    server.run("HPEXPIRE hash 7000 FIELDS 1 a; HPEXPIRE hash 6000 FIELDS 1 b");
    let [valkey, redis] = [Dialect::Valkey, Dialect::Redis].map(|it| export(&mut server, it));
    assert!(valkey.starts_with(b"VALKEY080") && redis.starts_with(b"REDIS0012"));
    let lines = records(&redis).unwrap();
    assert_eq!(lines, records(&valkey).unwrap());
    assert_eq!(lines.iter().filter(|line| line.starts_with("Key")).count(), 7);
    assert_eq!(lines.iter().filter(|line| line.contains("date: Some")).count(), 3);

    for at in 0..redis.len() {
        let mut flipped = redis.clone();
        flipped[at] ^= 1;
        assert!(records(&redis[..at]).is_err() && records(&flipped).is_err(), "{at}");
    }
}

#[test]
fn a_file_of_redis_2_8_has_dates_in_seconds_and_scores_as_text() {
    let file =
        b"REDIS0006\xfe\x02\xfd\x07\0\0\0\x03\x01z\x02\x01a\x031.5\x01b\xfe\xff\0\0\0\0\0\0\0\0";
    let expected = [
        "Database(2)",
        "Key { name: [122], date: Some(7000) }",
        "Part(Scored { name: [97], score: 1.5 })",
        "Part(Scored { name: [98], score: inf })",
        "EndOfKey",
    ];
    assert_eq!(records(file).unwrap(), expected);
}

#[test]
fn sync_gives_the_data_of_its_moment_and_never_to_a_user_with_prefixes() {
    let mut server = Server::new();
    let mut client = server.connect();
    assert_eq!(server.on(&mut client, "SET a 1; REPLCONF capa eof; SYNC; SET b 1"), "+OK +OK");
    server.run("SET c 1");
    assert!(client.is_closing());
    assert_eq!(client.take_dataset().unwrap().write(Dialect::Valkey, &mut Vec::new()).unwrap(), 1);
    assert!(
        server.on(&mut server.connect(), "REPLCONF listening-port 1; SYNC").contains("no replicas")
    );

    let user = SimpleUser {
        name: "app".into(),
        password_hash: String::new(),
        is_read_only: false,
        prefixes: vec!["a".into()],
    };
    server.administer(AdminCommand::SetUser(user)).unwrap();
    let mut confined = server.log_in("app");
    for command in ["SYNC", "IMPORT BEGIN run 0", "IMPORT END", "IMPORT NOTES"] {
        assert!(server.on(&mut confined, command).starts_with("-NOPERM"), "{command}");
    }
    assert!(confined.take_dataset().is_none());
}
