//! What clients see of a member and of each other: CLIENT, INFO, MONITOR and the command logs.

use std::time::Duration;

use crate::common::*;

#[test]
fn client_info_has_every_field_of_valkeys_with_true_values() {
    let mut server = Server::new();
    let (mut session, mut other) = (server.connect_with_resp3(), server.connect());
    server.on(
        &mut session,
        "SELECT 2; SUBSCRIBE a b; PSUBSCRIBE c; WATCH k; CLIENT NO-TOUCH ON; MULTI; GET k",
    );
    server.on(&mut other, "PING");
    server.pass(3000);
    let line = server.on(&mut other, "CLIENT LIST NOT-ID 2 FLAGS xT DB 2 IDLE 3 TYPE pubsub");
    let names =
        Vec::from_iter(line.split_whitespace().filter_map(|pair| Some(pair.split_once('=')?.0)))
            .join(" ");
    let expected = "id addr laddr fd name age idle flags capa db sub psub ssub multi watch qbuf qbuf-free argv-mem multi-mem rbs rbp \
        obl oll omem tot-mem events cmd user redir resp lib-name lib-ver tot-net-in tot-net-out tot-cmds";
    assert_eq!(names, expected);
    for part in [
        "age=3 idle=3 flags=PxT capa= db=2 sub=2 psub=1 ssub=0 multi=1 watch=1",
        "cmd=get",
        "resp=3",
        "tot-cmds=8",
    ] {
        assert!(line.contains(part), "{part} in {line}");
    }
    assert_eq!(
        server.on(&mut other, "CLIENT KILL MAXAGE 4; CLIENT KILL ID 2; CLIENT KILL ID 2 SKIPME NO"),
        ":0 :0 :1"
    );
    assert!(other.is_closing());
}

#[test]
fn replies_can_be_turned_off_or_skipped_while_the_commands_still_run() {
    let commands = "INCR k; CLIENT REPLY SKIP; INCR k; INCR k; CLIENT REPLY OFF; INCR k; PING; NOSUCH; CLIENT REPLY SKIP; \
        CLIENT REPLY ON; GET k";
    assert_eq!(Server::new().run(commands), ":1 :3 +OK $1 4");
}

#[test]
fn a_wait_can_be_ended_by_another_client_as_a_timeout_or_an_error() {
    let mut server = Server::new();
    let (mut waiter, mut other) = (server.connect(), server.connect());
    for (how, expected) in
        [("", "*-1 +PONG"), ("ERROR", "-UNBLOCKED client unblocked via CLIENT UNBLOCK +PONG")]
    {
        server.on(&mut waiter, "BLPOP q 0; PING");
        assert_eq!(server.on(&mut other, &format!("CLIENT UNBLOCK 1 {how}")), ":1");
        assert_eq!(server.on(&mut waiter, ""), expected);
    }
    assert_eq!(server.on(&mut other, "CLIENT UNBLOCK 1; RPUSH q a; LLEN q"), ":0 :1 :1");
}

#[test]
fn a_pause_holds_writes_or_all_commands_until_it_ends() {
    let mut server = Server::new();
    let (mut session, mut other) = (server.connect(), server.connect());
    server.on(&mut other, "CLIENT PAUSE 100 WRITE");
    assert_eq!(server.on(&mut session, "GET k; MULTI; SET k 1; EXEC; GET k"), "$-1 +OK +QUEUED");
    server.on(&mut other, "CLIENT UNPAUSE");
    assert_eq!(server.on(&mut session, ""), "*1 +OK $1 1");
    server.on(&mut other, "CLIENT PAUSE 100");
    assert!(server.on(&mut session, "HELLO 2").contains("9.1.0"));
    assert_eq!(server.on(&mut session, "PING"), "");
    assert_eq!(session.alarm(), Some(Duration::from_millis(server.millis + 100)));
    server.pass(100);
    assert_eq!(server.on(&mut session, ""), "+PONG");
}

#[test]
fn a_monitor_sees_commands_quoted_and_without_passwords() {
    let mut server = Server::new();
    let (mut monitor, mut session) = (server.connect(), server.connect());
    assert_eq!(server.on(&mut monitor, "MONITOR"), "+OK");
    server.on(
        &mut session,
        "SELECT 1; SET k \"a'\\\"\\r\\n\\xff\"; CONFIG GET port; MULTI; AUTH user secret",
    );
    session.on_verdict(hedgerow_redis::Verdict::Denied);
    let expected = r#"+1000.000000 [0 ] "SELECT" "1" +1000.000000 [1 ] "SET" "k" "a'\"\r\n\xff" +1000.000000 [1 ] "MULTI" "#;
    assert_eq!(
        server.on(&mut monitor, ""),
        format!(r#"{expected}+1000.000000 [1 ] "AUTH" "(redacted)" "(redacted)""#)
    );
    assert_eq!(server.on(&mut monitor, "RESET"), "+RESET");
    server.on(&mut session, "PING");
    assert_eq!(server.on(&mut monitor, ""), "");
}

#[test]
fn info_counts_calls_errors_and_lookups_until_they_are_reset() {
    let mut server = Server::new();
    let mut session = server.connect();
    server
        .on(&mut session, "SET k \"a\\n-b\"; GET k; INCR k; GET none; MGET k k none; INCR; LPOP k");
    let info = server.on(&mut session, "INFO all");
    for part in [
        "cmdstat_get:calls=2,usec=0,usec_per_call=0.00,rejected_calls=0,failed_calls=0",
        "cmdstat_incr:calls=1,usec=0,usec_per_call=0.00,rejected_calls=1,failed_calls=1",
        "errorstat_ERR:count=2 errorstat_WRONGTYPE:count=1",
        "keyspace_hits:3 keyspace_misses:2",
        "total_commands_processed:7",
        "total_error_replies:3",
    ] {
        assert!(info.contains(part), "{part} in {info}");
    }
    assert!(info.contains(" os:") && !server.on(&mut session, "INFO").contains("cmdstat"));
    let info = server.on(&mut session, "CONFIG RESETSTAT; INFO stats commandstats");
    assert!(info.contains("keyspace_hits:0") && !info.contains("cmdstat_get"), "{info}");
}

#[test]
fn the_command_logs_keep_what_passes_their_thresholds() {
    let mut server = Server::new();
    let mut session = server.connect();
    let limits = "commandlog-request-larger-than 20 commandlog-reply-larger-than 20 commandlog-large-reply-max-len 1";
    server.on(
        &mut session,
        &format!("CONFIG SET {limits}; SET k {}; PING; GET k; MGET k; STRLEN k", "x".repeat(20)),
    );
    let lengths = "COMMANDLOG LEN large-request; COMMANDLOG LEN large-reply; SLOWLOG LEN";
    assert_eq!(server.on(&mut session, lengths), ":1 :1 :0");
    assert_eq!(
        server.on(&mut session, "COMMANDLOG GET -1 large-reply"),
        "*1 *6 :1 :1000 :31 *2 $4 MGET $1 k $0  $0"
    );
    server.on(
        &mut session,
        "CONFIG SET slowlog-log-slower-than 0; COMMANDLOG RESET large-reply; DEL k; EXISTS k",
    );
    assert_eq!(server.on(&mut session, lengths), ":1 :0 :2");
}

#[test]
fn a_command_that_waits_long_for_its_quorum_shows_as_a_delay() {
    let mut server = Server::new();
    let mut session = server.connect();
    assert_eq!(
        server.on(&mut session, "CONFIG SET latency-monitor-threshold 50; GET k; LATENCY LATEST"),
        "+OK $-1 *0"
    );
    requests(&mut session, "GET k\n");
    session.set_time(Duration::from_millis(server.millis + 70));
    session.on_reply(Ok(Vec::new()));
    let expected = "*1 *6 $7 command :1000 :70 :70 :70 :1 *2 $3 get *4 $5 calls :2 $14 histogram_usec *4 :1 :1 :131072 :2 :1 *0";
    assert_eq!(
        server.on(
            &mut session,
            "LATENCY LATEST; LATENCY HISTOGRAM get; LATENCY RESET; LATENCY HISTORY command"
        ),
        expected
    );
}

#[test]
fn every_command_is_documented_and_the_tools_first_commands_are_taken() {
    let mut server = Server::new();
    let documents = server.run("COMMAND DOCS");
    let names = server.run("COMMAND LIST");
    assert_eq!(documents.matches("$7 summary").count(), names.matches('$').count());
    assert!(server.run("COMMAND").contains("+@hyperloglog"));
    assert_eq!(
        server.run("READONLY; SAVE; BGSAVE; LASTSAVE"),
        "+OK +OK +Background saving started :1000"
    );
}
