//! What must hold up nobody else.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use hedgerow_bench::{Process, RedisClient, free_ports, wait_until};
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
    reader.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
    for news in ["the leader has changed", "lost the quorum"] {
        assert!(lines.any(|line| line.contains(news)), "{news}");
    }
}
