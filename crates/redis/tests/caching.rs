//! Client-side caching. The check against Valkey has each mode's messages.

use hedgerow_database::AdminCommand;
use hedgerow_machine::{Request, StateMachine};
use hedgerow_redis::SimpleUser;

use crate::common::*;

const OF_K: &str = ">2 $10 invalidate *1 $1 k";

#[test]
fn a_change_while_a_read_is_under_way_is_told_after_the_reply() {
    for is_read_first in [true, false] {
        let mut server = Server::new();
        let mut client = server.connect_with_resp3();
        server.on(&mut client, "CLIENT TRACKING ON");
        let [Request::Query(query)] = &requests(&mut client, "GET k\n")[..] else { unreachable!() };
        let early = server.database.query(query, server.now());
        server.run("SET k 1");
        assert_eq!(server.on(&mut client, ""), "");
        client.on_reply(Ok(if is_read_first {
            early
        } else {
            server.database.query(query, server.now())
        }));
        assert_eq!(
            output(&mut client),
            format!("{} {OF_K}", if is_read_first { "_" } else { "$1 1" })
        );
        // A client may keep what it has read after the change, so it hears of the next one too, and then of no more.
        server.on(&mut client, "");
        server.run("SET k 2; SET k 3");
        assert_eq!(server.on(&mut client, ""), OF_K);
    }
}

#[test]
fn every_way_to_read_a_key_has_it_tracked_and_every_way_to_change_it_is_told() {
    for (mode, read, write) in [
        ("", "GET k", "PEXPIRE k 50000"),
        ("", "GET k", "MOVE k 1"),
        ("", "GET k", "RENAME other k"),
        ("", "EVAL_RO \"return redis.call('get', KEYS[1])\" 1 k", "APPEND k x"),
        ("NOLOOP", "SET k 2; GET k", "DEL k"),
        ("OPTIN", "CLIENT CACHING YES; MULTI; PTTL k; GET k; EXEC", "DEL k"),
        ("OPTOUT", "CLIENT CACHING NO; GET other; GET k", "DEL other k"),
        ("OPTOUT", "CLIENT CACHING NO; GET; GET k", "DEL k"),
        ("", "MULTI; CLIENT TRACKING OFF; CLIENT TRACKING ON; GET k; EXEC", "DEL k"),
        ("BCAST PREFIX k", "PING", "DEL other k"),
        ("", "GET k", "PING"),
    ] {
        let mut server = Server::new();
        let mut client = server.connect_with_resp3();
        server.run("SET k 1 PX 10; SET other 1");
        server.on(&mut client, &format!("CLIENT TRACKING ON {mode}; {read}"));
        server.run(write);
        server.pass(11);
        assert_eq!(server.on(&mut client, ""), OF_K, "{mode} {read} {write}");
    }
}

#[test]
fn a_read_that_has_waited_is_tracked() {
    let mut server = Server::new();
    let mut client = server.connect_with_resp3();
    server
        .on(&mut client, "CLIENT TRACKING ON OPTIN; CLIENT CACHING YES; XREAD BLOCK 0 STREAMS k 0");
    server.run("XADD k 1 a 1");
    assert!(server.on(&mut client, "").ends_with("$1 a $1 1"));
    server.run("XDEL k 1");
    assert_eq!(server.on(&mut client, ""), OF_K);
}

#[test]
fn a_key_that_changes_while_its_read_is_queued_is_tracked_again_by_exec() {
    let mut server = Server::new();
    let mut client = server.connect_with_resp3();
    server.on(&mut client, "CLIENT TRACKING ON; GET k; MULTI; GET k");
    server.run("SET k 1");
    assert_eq!(server.on(&mut client, "EXEC"), format!("{OF_K} *1 $1 1"));
    server.run("SET k 2; SWAPDB 0 1");
    assert_eq!(server.on(&mut client, ""), format!("{OF_K} >2 $10 invalidate _"));
}

#[test]
fn invalidations_go_to_the_connection_that_is_named_until_it_has_gone() {
    let mut server = Server::new();
    let (mut listener, mut client) = (server.connect(), server.connect_with_resp3());
    server.on(&mut listener, "SUBSCRIBE __redis__:invalidate");
    server.on(&mut client, "CLIENT TRACKING ON REDIRECT 1; MGET k j");
    server.run("SET k 1");
    assert_eq!(server.on(&mut listener, ""), "*3 $7 message $20 __redis__:invalidate *1 $1 k");
    drop(listener);
    server.run("SET j 1");
    assert_eq!(server.on(&mut client, ""), ">2 $21 tracking-redir-broken :1");
}

#[test]
fn no_invalidation_follows_the_last_unsubscription_in_resp2() {
    let mut server = Server::new();
    let (mut listener, mut client) = (server.connect(), server.connect());
    server.on(&mut listener, "SUBSCRIBE __redis__:invalidate");
    server.on(&mut client, "CLIENT TRACKING ON REDIRECT 1; GET k");
    let [Request::Command(leaving)] = &requests(&mut listener, "UNSUBSCRIBE\n")[..] else {
        unreachable!()
    };
    server.run("SET k 1");
    listener.on_reply(Ok(server.apply(leaving)));
    assert_eq!(
        server.on(&mut listener, "PING"),
        "*3 $11 unsubscribe $20 __redis__:invalidate :0 +PONG"
    );
}

#[test]
fn a_full_table_makes_clients_drop_keys() {
    let mut server = Server::new();
    let mut client = server.connect_with_resp3();
    server.on(&mut client, "CONFIG SET tracking-table-max-keys 2; CLIENT TRACKING ON; MGET k l");
    let heard = server.on(&mut client, "GET m") + " " + &server.on(&mut client, "");
    assert_eq!(heard.trim_end(), format!("_ {OF_K}"));
}

#[test]
fn a_key_that_is_too_long_to_list_is_invalidated_behind_its_reply() {
    let mut server = Server::new();
    let mut client = server.connect_with_resp3();
    server.on(&mut client, "CLIENT TRACKING ON");
    let key = "k".repeat(65 << 10);
    client
        .input()
        .extend_from_slice(format!("*2\r\n$3\r\nGET\r\n${}\r\n{key}\r\n", key.len()).as_bytes());
    let heard = server.on(&mut client, "") + " " + &server.on(&mut client, "");
    assert!(heard.starts_with("_ >2 $10 invalidate *1 $66560 kk"));
    assert!(server.run("INFO stats").contains("tracking_total_keys:0"));
}

#[test]
fn a_member_that_may_have_missed_a_change_closes_the_connection() {
    for has_lost_quorum in [true, false] {
        let mut server = Server::new();
        let mut client = server.connect_with_resp3();
        server.on(&mut client, "CLIENT TRACKING ON; GET k");
        if has_lost_quorum {
            server.info.registry.on_renewal_failed(&server.info.registry.renewal().unwrap());
        } else {
            server.database.restore(&mut server.database.snapshot()).unwrap();
            server.database.release_events();
        }
        server.on(&mut client, "");
        assert!(client.cut_off().is_some());
    }
}

#[test]
fn a_user_with_prefixes_hears_of_no_other_key() {
    let mut server = Server::new();
    let mut sessions = [("admin", vec![]), ("app", vec!["k".into()])].map(|(name, prefixes)| {
        let user = SimpleUser {
            name: name.into(),
            password_hash: String::new(),
            is_read_only: false,
            prefixes,
        };
        server.apply(&AdminCommand::SetUser(user).encode());
        server.connect()
    });
    for (id, session) in (1..).zip(&mut sessions) {
        server.on(session, "HELLO 3 AUTH user password");
        session.on_verdict(granted(id));
        output(session);
    }
    let [admin, app] = &mut sessions;
    let refusals = server.on(app, "CLIENT TRACKING ON BCAST; CLIENT TRACKING ON BCAST PREFIX s; CLIENT TRACKING ON REDIRECT 1");
    assert_eq!(
        (refusals.matches("-NOPERM").count(), refusals.matches("does not exist").count()),
        (2, 1)
    );
    let refusals = server.on(app, "CONFIG SET maxmemory 1; CONFIG RESETSTAT; LATENCY RESET");
    assert_eq!(refusals.matches("-NOPERM").count(), 3);
    server.on(app, "CLIENT TRACKING ON; GET secret; GET k");
    server.on(admin, "MSET secret 1 k 1");
    assert_eq!(server.on(app, ""), OF_K);
    assert!(server.on(app, "SUBSCRIBE +switch-master __redis__:invalidate").ends_with(":2"));
    assert!(server.on(app, "PUBLISH +switch-master x").starts_with("-NOPERM"));
    server.apply(&AdminCommand::RemoveUser("app".into()).encode());
    server.on(app, "");
    assert!(app.cut_off().is_some());
}

#[test]
fn a_redirect_breaks_when_its_connection_logs_in_as_another() {
    let mut server = Server::new();
    let (mut listener, mut client) = (server.connect_with_resp3(), server.connect_with_resp3());
    server.on(&mut client, "CLIENT TRACKING ON BCAST REDIRECT 1");
    server.on(&mut listener, "AUTH user password");
    listener.on_verdict(granted(1));
    output(&mut listener);
    server.run("SET k 1");
    assert_eq!(server.on(&mut listener, ""), "");
    assert_eq!(server.on(&mut client, ""), ">2 $21 tracking-redir-broken :1");
}
