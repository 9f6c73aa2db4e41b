//! A member as a sentinel.

use std::collections::BTreeSet;

use hedgerow_redis::{Address, Endpoint, ServerInfo, Session};

use crate::common::*;

const MEMBERS: [&str; 3] = ["a", "b", "c"];

fn names(members: &[&str]) -> BTreeSet<String> {
    members.iter().map(|&name| name.into()).collect()
}

/// One keyspace that knows three healthy members, each on the host of its name.
fn cluster() -> Server {
    let mut server = Server::new();
    for member in MEMBERS {
        let endpoint = Endpoint {
            member_id: member.into(),
            host: member.into(),
            port: 6379,
            sentinel_port: Some(26379),
        };
        for command in
            server.info.registry.directory_corrections(member, Some(&endpoint), &names(&MEMBERS))
        {
            server.apply(&command);
        }
    }
    server.info.registry.follow_health(names(&MEMBERS), true);
    server
}

/// A connection to a port of `member`, from the host 10.0.0.`client`.
fn connect(server: &Server, member: &str, port: u16, client: u8) -> Session {
    let info = ServerInfo {
        member: member.into(),
        port: 6379,
        sentinel_address: Some((member.into(), 6379)),
        registry: server.info.registry.clone(),
        ..ServerInfo::default()
    };
    server.connections.set(server.connections.get() + 1);
    let mut session = Session::new(server.connections.get(), info.into());
    session.set_addresses(
        Address::Tcp(([10, 0, 0, 0], port).into()),
        Address::Tcp(([10, 0, 0, client], 1).into()),
    );
    session
}

fn ask(server: &mut Server, member: &str, client: u8, commands: &str) -> String {
    let replies = server.on(&mut connect(server, member, 6379, client), commands);
    server.info.registry.take_pins().iter().for_each(|pin| _ = server.apply(pin));
    replies
}

fn master(server: &mut Server, member: &str, client: u8) -> String {
    ask(server, member, client, "SENTINEL GET-MASTER-ADDR-BY-NAME mymaster")
        .split(' ')
        .nth(2)
        .unwrap()
        .into()
}

#[test]
fn a_member_names_itself_and_lists_the_other_healthy_ones() {
    let server = &mut cluster();
    let listed = |server: &mut Server, port, list| {
        let reply =
            server.on(&mut connect(server, "b", port, 1), &format!("SENTINEL {list} mymaster"));
        Vec::from_iter(
            reply
                .split("ip $1 ")
                .skip(1)
                .map(|it| it.split(" $5 runid").next().unwrap().replace("$4 port ", "")),
        )
        .join(", ")
    };
    assert_eq!(listed(server, 6379, "SENTINELS"), "a $4 6379, c $4 6379");
    assert_eq!(listed(server, 26379, "SENTINELS"), "a $5 26379, c $5 26379");
    server.info.registry.follow_health(names(&["b", "c"]), true);
    assert_eq!(listed(server, 26379, "REPLICAS"), "c $4 6379");
    assert_eq!(MEMBERS.map(|member| master(server, member, 1)), MEMBERS);
}

#[test]
fn all_sentinels_agree_for_a_host_that_maps_them_and_it_stays_where_a_failure_has_sent_it() {
    let server = &mut cluster();
    ask(server, "a", 1, "SENTINEL SLAVES mymaster; SENTINEL SENTINELS mymaster");
    assert_eq!(MEMBERS.map(|member| master(server, member, 1)), ["a"; 3]);
    assert_eq!(MEMBERS.map(|member| master(server, member, 2)), MEMBERS);
    server.info.registry.follow_health(names(&["b", "c"]), true);
    assert_eq!(["c", "b"].map(|member| master(server, member, 1)), ["c"; 2]);
    server.info.registry.follow_health(names(&MEMBERS), true);
    assert_eq!(MEMBERS.map(|member| master(server, member, 1)), ["c"; 3]);
    server.pass(300_000);
    assert_eq!(
        MEMBERS.map(|member| master(server, member, 1)),
        MEMBERS,
        "nobody has renewed the pin"
    );
}

#[test]
fn a_member_that_has_gone_or_serves_no_redis_is_forgotten() {
    let mut server = cluster();
    let corrections = |server: &Server| {
        server.info.registry.directory_corrections("b", None, &names(&["a", "b"]))
    };
    corrections(&server).iter().for_each(|command| _ = server.apply(command));
    assert!(corrections(&server).is_empty());
    assert_eq!(ask(&mut server, "a", 1, "SENTINEL SENTINELS mymaster"), "*0");
}

#[test]
fn the_sentinel_port_says_what_it_is_and_a_pattern_there_hears_only_of_switches() {
    let mut server = cluster();
    assert!(ask(&mut server, "a", 1, "INFO").contains("redis_mode:standalone"));
    let mut session = connect(&server, "a", 26379, 1);
    let replies = server.on(&mut session, "INFO; HELLO");
    for part in ["redis_mode:sentinel", "slaves=2,sentinels=3", "$4 mode $8 sentinel"] {
        assert!(replies.contains(part), "{part}");
    }
    for (command, hears) in [
        ("PSUBSCRIBE *", true),
        ("SUBSCRIBE news; UNSUBSCRIBE; PSUBSCRIBE * +*", true),
        ("PUNSUBSCRIBE * +*", false),
    ] {
        server.on(&mut session, command);
        assert_eq!(server.run("PUBLISH news secret"), ":0");
        server.info.registry.follow_health(names(&MEMBERS), true);
        server.info.registry.follow_health(names(&["a"]), true);
        assert_eq!(server.on(&mut session, "").contains("$14 +switch-master"), hears, "{command}");
    }
}

#[test]
fn a_failure_that_an_unfit_member_has_seen_is_told_once_when_it_is_fit_again() {
    let mut server = cluster();
    let mut session = connect(&server, "b", 26379, 1);
    server.on(&mut session, "SUBSCRIBE +switch-master");
    for (healthy, is_fit, hears) in
        [(&["c"][..], false, false), (&["b", "c"], true, true), (&["b", "c"], true, false)]
    {
        server.info.registry.follow_health(names(healthy), is_fit);
        assert_eq!(server.on(&mut session, "").contains("$14 +switch-master"), hears);
    }
}
