//! What must hold up nobody else.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use hedgerow_bench::{Cluster, Frame, Process, RedisClient, free_ports, wait_until};
use hedgerow_redis::client::push_command;
use rustix::process::Signal;

use crate::common::*;

/// Both ends of a stream that takes no more until its first end is read.
fn full_stream() -> (UnixStream, OwnedFd) {
    let (reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(b"\n").is_ok() {}
    writer.set_nonblocking(false).unwrap();
    (reader, writer.into())
}

#[test]
fn a_member_whose_log_nobody_reads_serves_logs_a_lost_quorum_and_stops_when_told() {
    let mut cluster = start(2);
    let port = free_ports(1).unwrap()[0];
    let home = cluster.home(0);
    let serve_with_full_log = || {
        let (reader, writer) = full_stream();
        let mut serve = Command::new(BINARY);
        serve.arg("serve").arg(&home).arg(format!("--redis={port}")).stderr(writer);
        let member = Process::from(serve.spawn().unwrap());
        let write =
            || (call(&mut RedisClient::connect(port).ok()?, "SET k v") == "OK").then_some(());
        wait_until("it serves", write).unwrap();
        (member, reader)
    };
    cluster.processes[0] = None;
    let (mut member, _unread) = serve_with_full_log();
    member.signal(Signal::TERM).unwrap();
    assert!(member.exit_status().unwrap().success());

    let (_member, reader) = serve_with_full_log();
    cluster.processes[1] = None;
    reader.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
    for news in ["the leader has changed", "lost the quorum"] {
        assert!(lines.any(|line| line.contains(news)), "{news}");
    }
}

/// Sends a command, whose reply is left for later.
fn begin(cluster: &Cluster, member: usize, words: &[&str]) -> RedisClient {
    let (mut client, mut request) = (cluster.client(member).unwrap(), Vec::new());
    push_command(&mut request, words);
    client.stream.write_all(&request).unwrap();
    client
}

fn every_member_serves(cluster: &Cluster) {
    for member in (0..3).filter(|&member| cluster.processes[member].is_some()) {
        let client = &mut cluster.client(member).unwrap();
        assert_eq!(call(client, &format!("SET other {member}")), "OK");
        assert_eq!(call(client, "GET other"), member.to_string());
    }
}

/// Kills scripts from the member `killer`, until the victim's has ended so.
fn kill(cluster: &Cluster, killer: usize, mut victim: RedisClient) {
    let killer = &mut cluster.client(killer).unwrap();
    victim.stream.set_read_timeout(Some(Duration::from_millis(600))).unwrap();
    let ending = wait_until("the script ends", || {
        victim.reply().inspect_err(|_| _ = call(killer, "SCRIPT KILL")).ok()
    });
    assert!(matches!(ending.unwrap(), Frame::Error(text) if text.contains("killed")));
}

#[test]
fn a_script_whose_instructions_take_long_holds_up_nobody_and_is_killed_from_another_member() {
    let cluster = start(3);
    let drain = "local t = {} for i = 1, 1e6 do t['job:' .. i] = true end
        while true do t[next(t) or 1] = nil end";
    for command in ["EVAL_RO", "EVAL"] {
        cluster.client(0).unwrap().call(&["SCRIPT", "LOAD", drain]).unwrap();
        let victim = begin(&cluster, 0, &[command, drain, "0"]);
        every_member_serves(&cluster);
        kill(&cluster, 1, victim);
    }
}

/// Starts a script on member 0 that has written the key `held` and never ends, and a write that waits for it.
fn hold_a_key(cluster: &Cluster) -> [RedisClient; 2] {
    let endless = "redis.call('append', KEYS[1], 'half') while true do end";
    let script = begin(cluster, 0, &["EVAL", endless, "1", "held"]);
    let writer = wait_until("a write waits", || {
        let mut writer = begin(cluster, 1, &["SET", "held", "mine"]);
        writer.stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        writer.reply().is_err().then_some(writer)
    });
    let writer = writer.unwrap();
    writer.stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    every_member_serves(cluster);
    assert!(!call(&mut cluster.client(2).unwrap(), "GET held").contains("half"));
    [script, writer]
}

#[test]
fn a_script_that_has_written_leaves_nothing_when_it_is_killed_or_its_member_dies() {
    let mut cluster = start(3);
    let [script, mut writer] = hold_a_key(&cluster);
    kill(&cluster, 2, script);
    assert_eq!(writer.reply().unwrap(), Frame::SimpleString("OK".into()));

    let [_script, mut writer] = hold_a_key(&cluster);
    cluster.processes[0] = None;
    assert_eq!(writer.reply().unwrap(), Frame::SimpleString("OK".into()));
    assert_eq!(call(&mut cluster.client(2).unwrap(), "GET held"), "mine");
}

#[test]
fn under_hotstuff_every_member_has_a_worker_run_a_large_command_which_ends_with_a_kill_or_its_client()
 {
    let init = ["init", "--engine=hotstuff"];
    let mut cluster = Cluster::start_from(BINARY.as_ref(), 4, None, &init).unwrap();
    let status = || String::from_utf8(hedgerow(&["status", text(&cluster.directory())]).stdout);
    let wait_for_workers = |count| {
        let is_so = || (status().unwrap().matches("has run EVAL").count() == count).then_some(());
        wait_until("that many members run it", is_so).unwrap();
    };
    let [script, mut writer] = hold_a_key(&cluster);
    wait_for_workers(4);
    kill(&cluster, 2, script);
    assert_eq!(writer.reply().unwrap(), Frame::SimpleString("OK".into()));
    wait_for_workers(0);
    assert_eq!(call(&mut cluster.client(0).unwrap(), "SLOWLOG LEN"), "1");

    let endless = ["EVAL_RO", "while true do end", "0"];
    kill(&cluster, 2, begin(&cluster, 0, &endless));
    let reader = begin(&cluster, 0, &endless);
    wait_for_workers(4);
    drop(reader);
    wait_for_workers(0);

    cluster.processes[3] = None;
    let client = &mut cluster.client(0).unwrap();
    client
        .call(&["EVAL", "for i = 1, 4e4 do redis.call('sadd', KEYS[1], i) end", "1", "set"])
        .unwrap();
    assert_eq!(call(client, "ZUNIONSTORE ranked 1 set"), "40000");
    assert_eq!(call(&mut cluster.client(1).unwrap(), "ZCOUNT ranked 1 1"), "40000");
}

#[test]
fn an_endless_read_ends_when_its_client_goes_and_frees_its_worker() {
    let mut cluster = start(1);
    cluster.serve_arguments.push("--threads=1".into());
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let (client, endless) = (&mut cluster.client(0).unwrap(), "while true do end");
    client.call(&["SCRIPT", "LOAD", endless]).unwrap();
    drop(begin(&cluster, 0, &["EVAL_RO", endless, "0"]));
    for _ in 0..2 {
        let long = ["EVAL_RO", "for i = 1, 1e7 do end return 7", "0"];
        assert_eq!(client.call(&long).unwrap(), Frame::Integer(7));
    }
}

#[test]
fn large_writes_take_effect_whole_on_every_member_and_outlast_a_restart() {
    let mut cluster = start(3);
    let client = &mut cluster.client(0).unwrap();
    let fill = "for i = 1, 4e4 do redis.call('sadd', 'set', i) redis.call('set', 'site' .. i % 2 .. i, 1) end";
    let flush = "local cursor, gone = '0', 0
        repeat
          local page = redis.call('scan', cursor, 'match', 'site1*')
          cursor = page[1]
          for _, key in ipairs(page[2]) do gone = gone + redis.call('del', key) end
        until cursor == '0'
        return gone";
    client.call(&["EVAL", fill, "0"]).unwrap();
    assert_eq!(client.call(&["EVAL", flush, "0"]).unwrap(), Frame::Integer(20_000));
    assert_eq!(call(client, "ZUNIONSTORE ranked 1 set"), "40000");
    for member in 0..3 {
        cluster.restart(member).and_then(|()| cluster.wait_until_ready(member)).unwrap();
        let client = &mut cluster.client(member).unwrap();
        let counts = ["DBSIZE", "ZCOUNT ranked 1 1"].map(|command| call(client, command));
        assert_eq!(counts, ["20002", "40000"]);
    }
}

#[test]
fn the_status_shows_a_running_reservation_and_the_slow_log_names_it_once_it_has_ended() {
    let cluster = start(3);
    let status = || String::from_utf8(hedgerow(&["status", text(&cluster.directory())]).stdout);
    let [script, _writer] = hold_a_key(&cluster);
    let address = script.stream.local_addr().unwrap().to_string();
    let running = status().unwrap();
    assert!(running.contains("has run EVAL for") && running.contains("keys wait"), "{running}");
    kill(&cluster, 2, script);
    assert!(!status().unwrap().contains("EVAL"));

    let client = &mut cluster.client(0).unwrap();
    let Frame::Array(entries) = client.call(&["SLOWLOG", "GET"]).unwrap() else { panic!() };
    let [Frame::Array(entry)] = &entries[..] else { panic!("{entries:?}") };
    let [_, _, Frame::Integer(micros), Frame::Array(words), from, _] = &entry[..] else {
        panic!("{entry:?}")
    };
    assert!(*micros > 500_000);
    let expected = ["EVAL", "held", &address].map(|it| Frame::BulkString(it.into()));
    assert_eq!([&words[0], &words[3], from], expected.each_ref());
    let has_line = |line: &str| {
        ["a slow command", "EVAL", "held", &address].iter().all(|it| line.contains(it))
    };
    let is_logged = || std::fs::read_to_string(cluster.log(0)).unwrap().lines().any(has_line);
    wait_until("it is logged", || is_logged().then_some(())).unwrap();
    assert_eq!(call(&mut cluster.client(1).unwrap(), "SLOWLOG LEN"), "0");
    let answers = ["LEN", "RESET", "LEN"].map(|it| call(client, &format!("SLOWLOG {it}")));
    assert_eq!(answers, ["1", "OK", "0"]);
}

#[test]
fn a_reply_too_large_to_build_whole_is_streamed_and_what_does_not_fit_harms_only_its_sender() {
    let mut cluster = start(1);
    cluster.serve_arguments.push("--memory=128MiB".into());
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let client = &mut cluster.client(0).unwrap();
    let value = "v".repeat(1 << 20);
    client.call(&["SET", "k", &value]).unwrap();
    let read = |count| [vec!["MGET"], vec!["k"; count]].concat();
    let Frame::Array(values) = client.call(&read(30)).unwrap() else { panic!() };
    assert!(values == vec![Frame::BulkString(value.into()); 30]);

    let unread = begin(&cluster, 0, &read(100_000));
    let line = format!("held the most client=\"{}\"", unread.stream.local_addr().unwrap());
    let is_cut_off = || std::fs::read_to_string(cluster.log(0)).unwrap().contains(&line);
    wait_until("it is cut off", || is_cut_off().then_some(())).unwrap();
    let hoard = "local t = {} for i = 1, 1e9 do t[i] = {i} end";
    let refusal = client.call(&["EVAL", hoard, "0"]).unwrap();
    assert!(matches!(refusal, Frame::Error(text) if text.contains("more memory")));
    assert_eq!(call(client, "STRLEN k"), "1048576");
    let mut oversized = cluster.client(0).unwrap();
    oversized.stream.write_all(b"*2\r\n$4\r\nECHO\r\n$5000000\r\n").unwrap();
    assert!(
        matches!(oversized.reply().unwrap(), Frame::Error(text) if text.contains("than 4 MiB"))
    );
}

#[test]
fn an_idle_connection_takes_a_few_kilobytes() {
    const CONNECTIONS: u64 = 400;
    let cluster = start(1);
    let connect = |_| {
        let mut client = cluster.client(0).unwrap();
        call(&mut client, "GET k");
        client
    };
    // The first ones also fill memory that the member had spare.
    let _first = Vec::from_iter((0..CONNECTIONS / 4).map(connect));
    let before = heap_kib(&cluster, 0);
    let _others = Vec::from_iter((0..CONNECTIONS).map(connect));
    let each = heap_kib(&cluster, 0).saturating_sub(before) / CONNECTIONS;
    assert!(each < 12, "{each} KiB");
}
