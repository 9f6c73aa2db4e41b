use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use hedgerow_bench::{Cluster, Frame, RedisClient};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_hedgerow");

pub(crate) fn start(size: usize) -> Cluster {
    Cluster::start(BINARY.as_ref(), size).unwrap()
}

pub(crate) fn hedgerow(arguments: &[&str]) -> Output {
    Command::new(BINARY).args(arguments).output().unwrap()
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub(crate) fn assert_refused(arguments: &[&str], cause: &str) {
    let output = hedgerow(arguments);
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{error}");
    assert!(error.contains(cause) && error.lines().count() == 1, "{error}");
}

/// A reply as text, with `-` before an error.
pub(crate) fn call(client: &mut RedisClient, command: &str) -> String {
    match client.call(&Vec::from_iter(command.split(' '))).unwrap() {
        Frame::SimpleString(text) | Frame::BulkString(text) => String::from_utf8(text).unwrap(),
        Frame::Error(text) => format!("-{text}"),
        Frame::Integer(number) => number.to_string(),
        other => format!("{other:?}"),
    }
}

/// Waits until a member has failed, and returns all that it has said.
pub(crate) fn last_words(cluster: &mut Cluster, member: usize) -> String {
    let exit = cluster.processes[member].take().unwrap().exit_status().unwrap();
    assert_eq!(exit.code(), Some(1));
    std::fs::read_to_string(cluster.log(member)).unwrap()
}

/// Adds a Redis user.
pub(crate) fn add_user(cluster: &Cluster, arguments: &str, password: &str) {
    let mut add = Command::new(BINARY);
    add.args(["user", "add"]).arg(cluster.directory()).args(arguments.split(' '));
    let mut add = add.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    add.stdin.take().unwrap().write_all(password.as_bytes()).unwrap();
    assert!(add.wait().unwrap().success());
}

/// The member's resident memory that is not mapped files.
pub(crate) fn heap_kib(cluster: &Cluster, member: usize) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.process(member).id()));
    status
        .unwrap()
        .split_once("RssAnon:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}
