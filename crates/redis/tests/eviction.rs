//! Eviction at the quota.

use hedgerow_database::AdminCommand;
use hedgerow_machine::StateMachine;
use hedgerow_redis::Session;

use crate::common::*;

const QUOTA: u64 = 50_000;

fn cache(policy: &str) -> (Server, Session) {
    let mut server = Server::new();
    server.grant("default");
    let mut client = server.connect();
    assert_eq!(
        server.on(&mut client, &format!("CONFIG SET maxmemory 50k maxmemory-policy {policy}")),
        "+OK"
    );
    (server, client)
}

fn used_bytes(server: &mut Server) -> u64 {
    server.administer(AdminCommand::Show(None)).unwrap().used_bytes
}

/// Writes ten times what fits, with a deadline on each key. `between` runs after every tenth.
fn flood(server: &mut Server, client: &mut Session, between: &str) {
    for number in 0..3000 {
        server.millis += 1;
        assert_eq!(
            server
                .on(client, &format!("SET key:{number} {} EX {}", "x".repeat(120), 9000 + number)),
            "+OK"
        );
        if number % 10 == 0 {
            server.on(client, between);
            server.report_reads();
        }
    }
    assert!((QUOTA * 9 / 10..=QUOTA).contains(&used_bytes(server)));
}

#[test]
fn a_key_that_is_often_read_and_never_written_survives() {
    for policy in ["allkeys-lru", "allkeys-lfu", "volatile-lru", "volatile-lfu"] {
        let (mut server, mut client) = cache(policy);
        server.on(
            &mut client,
            "SETEX read 9000 v; SETEX scripted 9000 v; SETEX asked 9000 v; SETEX untouched 9000 v; SETEX source 9000 v",
        );
        let reads = "GET read; EVAL_RO \"return redis.call('get', KEYS[1])\" 1 scripted; EXISTS asked; BITOP NOT copy source; \
            CLIENT NO-TOUCH ON; GET untouched; CLIENT NO-TOUCH OFF";
        flood(&mut server, &mut client, reads);
        assert_eq!(
            server.on(&mut client, "MGET read scripted source asked untouched"),
            "*5 $1 v $1 v $1 v $-1 $-1",
            "{policy}"
        );
    }
}

#[test]
fn a_volatile_policy_takes_only_keys_with_deadlines_and_then_refuses_writes() {
    for policy in ["volatile-lru", "volatile-lfu", "volatile-random", "volatile-ttl"] {
        let (mut server, mut client) = cache(policy);
        server.on(&mut client, "SELECT 3; SET lasting v; SETEX late 99999 v; SELECT 0");
        flood(&mut server, &mut client, "");
        if policy == "volatile-ttl" {
            assert_eq!(
                server.on(&mut client, "EXISTS key:2600; EXISTS key:2750; SELECT 3; EXISTS late"),
                ":0 :1 +OK :1"
            );
        }
        assert_eq!(server.on(&mut client, "SELECT 3; SETRANGE large 60000 x"), "+OK :60001");
        assert!(server.on(&mut client, "SET k v").starts_with("-OOM"));
        assert_eq!(server.on(&mut client, "DBSIZE; SELECT 0; DBSIZE"), ":2 +OK :0");
    }
}

#[test]
fn nothing_is_evicted_unless_that_was_asked_for() {
    let (mut server, mut client) = cache("noeviction");
    server.on(&mut client, "SETEX k 100 v; SETRANGE large 60000 x; GET k");
    assert!(server.on(&mut client, "SET other v; DBSIZE").ends_with("quota. :2"));
    assert!(server.info.registry.reads.take_reports().is_empty());
}

#[test]
fn each_victim_is_announced_counted_and_ends_watches_and_cached_copies() {
    let (mut server, mut client) = cache("allkeys-random");
    let (mut listener, mut caching) = (server.listen_for_events("e"), server.connect_with_resp3());
    server.on(&mut client, "SET k v; WATCH k");
    server.on(&mut caching, "CLIENT TRACKING ON; GET k");
    server.administer(AdminCommand::SetQuota(Some(1))).unwrap();
    assert_eq!(server.events(&mut listener), "0:evicted(k)");
    assert!(server.on(&mut caching, "").contains("invalidate"));
    assert!(server.on(&mut client, "MULTI; EXEC").ends_with("*-1"));
    assert!(server.on(&mut client, "INFO stats").contains("evicted_keys:1 "));
}

#[test]
fn a_large_excess_goes_in_turns_with_no_further_command_and_leaves_nothing_behind() {
    let (mut server, mut client) = cache("allkeys-lru");
    server.on(&mut client, "CONFIG SET maxmemory 0; EVAL \"for n = 1, 9000 do redis.call('sadd', n, n) end\" 0; SCRIPT FLUSH");
    server.administer(AdminCommand::SetQuota(Some(1))).unwrap();
    let mut turns = 0;
    while server.database.next_deadline().is_some() {
        server.pass(1);
        turns += 1;
    }
    assert!((4..20).contains(&turns), "{turns}");
    assert_eq!(server.records(), 0);
}

#[test]
fn a_member_that_restarts_evicts_what_the_others_do() {
    let [steady, restarted] = [false, true].map(|restarts| {
        let (mut server, mut client) = cache("allkeys-lfu");
        flood(&mut server, &mut client, "MGET key:1 key:2");
        if restarts {
            server.restart();
        }
        server.administer(AdminCommand::SetQuota(Some(QUOTA / 10))).unwrap();
        server.run("KEYS *")
    });
    assert!(steady == restarted && steady.contains("key:2 "));
}

#[test]
fn object_shows_what_the_policy_goes_by() {
    let (mut server, mut client) = cache("allkeys-lru");
    server.on(&mut client, "SET k v");
    server.pass(7000);
    assert_eq!(server.on(&mut client, "OBJECT IDLETIME k; TOUCH k"), ":7 :1");
    server.report_reads();
    assert_eq!(server.on(&mut client, "OBJECT IDLETIME k"), ":0");
    server.on(&mut client, "CONFIG SET maxmemory-policy allkeys-lfu lfu-log-factor 0; MGET k k k");
    server.report_reads();
    assert_eq!(server.on(&mut client, "OBJECT FREQ k"), ":8");
    server.pass(120_000);
    assert!(
        server.on(&mut client, "OBJECT FREQ k; OBJECT IDLETIME k").starts_with(":6 -ERR An LFU")
    );
}

#[test]
fn keys_that_are_older_than_the_policy_go_first_and_scripts_do_not_crowd_keys_out() {
    let (mut server, mut client) = cache("noeviction");
    server.on(
        &mut client,
        "SELECT 1; MSET a 1 b 2; SELECT 0; CONFIG SET maxmemory-policy allkeys-lru",
    );
    flood(&mut server, &mut client, "");
    for number in 0..100 {
        server.call_on(
            &mut client,
            &["EVAL", &format!("return {number} --{}", "x".repeat(1000)), "0"],
        );
    }
    assert_eq!(server.on(&mut client, "EXISTS key:2999; SELECT 1; DBSIZE"), ":1 +OK :0");
}
