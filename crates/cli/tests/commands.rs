//! The command line and the listeners, as an operator meets them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hedgerow_bench::{
    Cluster, Frame, Network, Process, RedisClient, Shape, free_ports, http_get, wait_until,
};
use hedgerow_net::is_port_free;
use rustix::process::Signal;

use crate::common::*;

fn bulk(value: &str) -> Frame {
    Frame::BulkString(value.into())
}

#[test]
fn a_member_runs_large_scripts_within_a_small_address_space() {
    let mut cluster = start(1);
    cluster.processes[0] = None;
    let limited =
        ["-c", r#"ulimit -v 3900000; exec "$0" serve "$1" --redis "$2" --threads 2"#, BINARY];
    let mut serve = Command::new("sh");
    serve.args(limited).arg(cluster.home(0)).arg(cluster.redis_ports[0].to_string());
    cluster.processes[0] = Some(Process::spawn(&mut serve, &cluster.log(0)).unwrap());
    let script = ["EVAL", "return #('x'):rep(5e7)", "0"];
    let length = wait_until("it serves", || match cluster.client(0).ok()?.call(&script).ok()? {
        Frame::Integer(length) => Some(length),
        _ => None,
    });
    assert_eq!(length.unwrap(), 50_000_000);
}

#[test]
fn dev_starts_a_cluster_that_outlives_a_member_and_keeps_its_data() {
    let scratch = tempfile::tempdir().unwrap();
    let are_free = |first: u16| (first..first + 3).all(is_port_free);
    let port = (10_000..11_000).step_by(3).find(|&port| are_free(port)).unwrap();
    let start = |run: &str| {
        let (mut dev, log) = (Command::new(BINARY), scratch.path().join(run));
        dev.current_dir(&scratch).args(["dev", "--port", &port.to_string()]);
        let process = Process::spawn(&mut dev, &log).unwrap();
        let ready = || std::fs::read_to_string(&log).ok().filter(|text| text.contains("Ctrl-C"));
        (process, wait_until("dev is ready", ready).unwrap())
    };

    let (mut dev, banner) = start("first");
    assert!(banner.contains(&format!("redis-cli -p {}", port + 2)), "{banner}");
    RedisClient::connect(port).unwrap().set("key", "one").unwrap();
    let first_pid = banner.split("pid ").nth(1).unwrap().split_whitespace().next().unwrap();
    let first_pid = rustix::process::Pid::from_raw(first_pid.parse().unwrap()).unwrap();
    rustix::process::kill_process(first_pid, Signal::KILL).unwrap();
    RedisClient::connect(port + 1).unwrap().set("key", "two").unwrap();
    dev.signal(Signal::INT).unwrap();
    assert!(dev.exit_status().unwrap().success());
    assert!(are_free(port), "a member outlived dev");

    let (dev, _) = start("second");
    assert_eq!(RedisClient::connect(port).unwrap().call(&["GET", "key"]).unwrap(), bulk("two"));
    drop(dev);
    wait_until("the members end with dev", || are_free(port).then_some(())).unwrap();
    let dir = scratch.path().join("hedgerow-dev");
    assert_refused(&["dev", "--dir", text(&dir), "--nodes", "5"], "holds a cluster of 3");
}

#[test]
fn each_mistake_gets_one_line_that_names_it() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, home) = (scratch.path().join("cluster"), scratch.path().join("cluster/a"));
    let (dir, home) = (text(&dir), text(&home));
    let address = format!("127.0.0.1:{}", free_ports(1).unwrap()[0]);
    let member = format!("a={address}");

    assert_refused(
        &["init", dir, "--member", &member, "--member", "A=b:1"],
        "two members are named",
    );
    assert!(hedgerow(&["init", dir, "--member", &member]).status.success());
    assert_refused(&["init", dir, "--member", &member], "is not empty");
    assert_refused(&["serve", dir], "is a whole cluster");
    assert_refused(&["serve", &format!("{dir}/b")], "b/member.toml: No such file");
    assert_refused(&["status", dir], "no quorum");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for flag in ["--redis", "--http", "--peer-listen"] {
        assert_refused(
            &["serve", home, flag, &port],
            &format!("127.0.0.1:{port}: Address already in use"),
        );
    }

    let log = scratch.path().join("log");
    let running = Process::spawn(Command::new(BINARY).args(["serve", home]), &log).unwrap();
    wait_until("it has a quorum", || hedgerow(&["status", dir]).status.success().then_some(()))
        .unwrap();
    assert_refused(&["serve", home], "is locked by another running process");
    drop(running);

    let settings = Path::new(home).join("member.toml");
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap() + "colour = 1\n")
        .unwrap();
    assert_refused(&["serve", home], "member.toml, line 11: unknown setting `colour`");
}

#[test]
fn status_and_readiness_follow_the_quorum() {
    let mut cluster = start(3);
    let (dir, http) = (cluster.directory(), cluster.http_ports[0]);
    cluster.client(0).unwrap().set("key", "value").unwrap();
    let status = cluster.status(0).unwrap();
    assert!(status.name == "m0" && status.applied > 0 && status.leader.is_some(), "{status:?}");
    assert!(status.members.len() == 3 && status.members.iter().all(|member| member.voter));

    cluster.processes[2] = None;
    let output = hedgerow(&["status", text(&dir), "--json"]);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && report["quorum"] == true, "{report}");
    assert!(
        report["members"][1]["reachable"] == true && report["members"][2]["reachable"] == false
    );

    cluster.processes[1] = None;
    wait_until("it is not ready", || (http_get(http, "/readyz").ok()?.0 == 503).then_some(()))
        .unwrap();
    assert_eq!(http_get(http, "/livez").unwrap().0, 200);
    assert_eq!(http_get(http, "/other").unwrap().0, 404);
    assert_refused(&["status", text(&dir)], "no quorum");
    let refusal = cluster.client(0).unwrap().call(&["SET", "key", "never"]).unwrap();
    assert!(matches!(&refusal, Frame::Error(why) if why.contains("not executed")), "{refusal:?}");

    cluster.restart(1).unwrap();
    cluster.wait_until_ready(0).unwrap();
    assert_eq!(cluster.client(0).unwrap().call(&["GET", "key"]).unwrap(), bulk("value"));
}

#[test]
fn check_finds_damage_to_the_store_or_the_log_and_changes_nothing() {
    let mut cluster = start(1);
    let (home, mut client) = (cluster.home(0), cluster.client(0).unwrap());
    client.set("stored", "precious").unwrap();
    client.set("large", vec![1; 40 << 20]).unwrap();
    let is_saved = || cluster.status(0).ok().filter(|it| it.checkpointed > 0 && !it.checkpointing);
    wait_until("there is a checkpoint", is_saved).unwrap();
    ["logged", "later"].into_iter().for_each(|key| client.set(key, format!("{key} only")).unwrap());
    assert_refused(&["check", text(&home)], "locked");
    cluster.processes[0] = None;

    let files = || {
        let paths = std::fs::read_dir(home.join("data")).unwrap().map(|it| it.unwrap().path());
        BTreeMap::from_iter(paths.map(|path| (path.clone(), std::fs::read(path).unwrap())))
    };
    let sound = files();
    let report = String::from_utf8(hedgerow(&["check", text(&home)]).stdout).unwrap();
    assert!(report.contains("redis.0.keys: ") && report.ends_with("is sound\n"), "{report}");
    assert!(files() == sound);
    for (extension, needle) in [("trie", "precious"), ("log", "logged only"), ("trie", "HEDGETRI")]
    {
        let mut candidates =
            sound.iter().filter(|(path, _)| path.extension() == Some(extension.as_ref()));
        let find =
            |bytes: &[u8]| bytes.windows(needle.len()).position(|it| it == needle.as_bytes());
        let (path, bytes, at) =
            candidates.find_map(|(path, bytes)| Some((path, bytes, find(bytes)?))).unwrap();
        std::fs::write(path, [&bytes[..at], b"?", &bytes[at + 1..]].concat()).unwrap();
        if at == 0 {
            let report = String::from_utf8(hedgerow(&["check", text(&home)]).stdout).unwrap();
            assert!(report.contains("store.trie is torn or damaged at byte 0;"), "{report}");
        } else {
            assert_refused(&["check", text(&home)], &format!("{} is damaged", text(path)));
        }
        std::fs::write(path, bytes).unwrap();
    }
}

#[test]
fn the_front_endpoint_takes_large_values_long_pipelines_and_abuse() {
    let cluster = start(3);
    let converse = |request: &[u8]| {
        let (mut stream, mut replies) = (cluster.client(1).unwrap().stream, String::new());
        stream.write_all(request).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_string(&mut replies).unwrap();
        replies
    };
    let oversized = [&b"*2\r\n$3\r\nGET\r\n$999999999\r\n"[..], &[b'x'; 1 << 20]].concat();
    assert_eq!(converse(&oversized), "-ERR Protocol error: invalid bulk length\r\n");
    let replies = converse("INCR n\r\nGET n\r\n".repeat(100_000).as_bytes());
    assert!(replies.ends_with(":100000\r\n$6\r\n100000\r\n") && replies.lines().count() == 300_000);

    let mut client = cluster.client(2).unwrap();
    client.set("large", vec![b'x'; 64 << 20]).unwrap();
    assert_eq!(
        cluster.client(0).unwrap().call(&["STRLEN", "large"]).unwrap(),
        Frame::Integer(64 << 20)
    );
    assert!(matches!(
        client.call(&["SETRANGE", "large", "536870912", "x"]).unwrap(),
        Frame::Error(_)
    ));
}

#[test]
fn the_link_emulator_delays_and_cuts_each_direction_by_itself() {
    let network = Network::start(2).unwrap();
    let cluster = Cluster::start_from(BINARY.as_ref(), 2, Some(&network), &["init"]).unwrap();
    let delay = Duration::from_millis(150);
    network.shape(|from, _| Shape::delayed(delay * from as u32));
    let start = Instant::now();
    cluster.client(0).unwrap().set("key", "value").unwrap();
    assert!(start.elapsed() >= delay);
    for is_cut in [true, false] {
        network.shape(|from, _| Shape { is_cut: is_cut && from == 0, ..Shape::default() });
        let follows = || cluster.status(1).ok().filter(|status| status.quorum != is_cut);
        wait_until("the quorum follows the link", follows).unwrap();
    }
}

#[test]
fn bench_writes_its_table_as_text_json_and_html() {
    let scratch = tempfile::tempdir().unwrap();
    let [json, html] = ["report.json", "report.html"].map(|name| scratch.path().join(name));
    let arguments = "bench curve --systems hedgerow --clients 2 --delay 1 --bandwidth 100 --json";
    let output = hedgerow(
        &[Vec::from_iter(arguments.split(' ')), vec![text(&json), "--html", text(&html)]].concat(),
    );
    assert!(String::from_utf8(output.stdout).unwrap().contains("| Hedgerow | 2 clients |"));
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    assert!(report[0]["table"][1][2].as_str().unwrap().parse::<u32>().unwrap() > 0);
    assert!(std::fs::read_to_string(html).unwrap().contains("<svg"));
    assert_refused(
        &["bench", "idle", "--json", text(&scratch.path().join("no/file"))],
        "cannot write",
    );
}

#[test]
fn sim_exits_1_with_a_command_that_replays_the_violation() {
    assert!(
        hedgerow(&["sim", "--engine", "quepaxa", "--seed", "1", "--runs", "2"]).status.success()
    );
    let found =
        hedgerow(&["sim", "--seed", "0", "--runs", "50", "--plant", "read-without-barrier"]);
    assert_eq!(found.status.code(), Some(1));
    let report = String::from_utf8(found.stdout).unwrap();
    let replay: Vec<_> =
        report.split_once("with: hedgerow ").unwrap().1.split_whitespace().collect();
    assert_eq!(String::from_utf8(hedgerow(&replay).stdout).unwrap(), report);
}

#[test]
fn output_that_is_lost_is_an_error_unless_its_reader_has_gone() {
    let trace_into = |stdout: Stdio| {
        let arguments = ["sim", "--seed", "17", "--trace"];
        let ended = Command::new(BINARY).args(arguments).stdout(stdout).output().unwrap();
        (ended.status.code(), String::from_utf8(ended.stderr).unwrap())
    };
    let (_, unread) = std::io::pipe().unwrap();
    assert_eq!(trace_into(unread.into()), (Some(0), String::new()));
    let full = File::options().write(true).open("/dev/full").unwrap();
    let (code, error) = trace_into(full.into());
    assert_eq!(code, Some(1));
    assert!(error.starts_with("error: cannot write to standard output: No space left"), "{error}");
}
