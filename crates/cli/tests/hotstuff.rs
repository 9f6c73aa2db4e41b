//! Members that do not trust each other, with real processes, keys and a proxy.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use hedgerow_bench::{Cluster, Process, RedisClient, free_ports, wait_until};
use hedgerow_store::{Checkpointer, Options};

use crate::common::*;

fn quartet(flags: &[&str]) -> Cluster {
    let command = [&["init", "--engine=hotstuff"], flags].concat();
    Cluster::start_from(BINARY.as_ref(), 4, None, &command).unwrap()
}

fn succeed(arguments: &[&str]) -> String {
    let output = hedgerow(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `serve` or `proxy` with a Redis port, and connects to it.
fn open_endpoint(command: &str, home: &Path) -> (Process, RedisClient) {
    let (port, mut endpoint) = (free_ports(1).unwrap()[0], Command::new(BINARY));
    endpoint.args([command, text(home), "--supervised", "--redis", &port.to_string()]);
    let process = Process::spawn(&mut endpoint, &home.with_added_extension("log")).unwrap();
    (process, wait_until("it listens", || RedisClient::connect(port).ok()).unwrap())
}

#[test]
fn dev_starts_four_members_and_a_proxy_and_knows_them_again() {
    let (scratch, port) = (tempfile::tempdir().unwrap(), free_ports(1).unwrap()[0]);
    for (flags, count) in [(&["--engine=hotstuff"][..], "1"), (&[], "2")] {
        let (mut dev, log) = (Command::new(BINARY), scratch.path().join(count));
        dev.current_dir(&scratch).args(["dev", "--port", &port.to_string()]).args(flags);
        let mut dev = Process::spawn(&mut dev, &log).unwrap();
        let ready = || fs::read_to_string(&log).ok().filter(|text| text.contains("Ctrl-C"));
        assert_eq!(wait_until("dev is ready", ready).unwrap().matches(" pid ").count(), 5);
        let mut client = wait_until("it listens", || RedisClient::connect(port).ok()).unwrap();
        assert_eq!(call(&mut client, "INCR n"), count);
        dev.signal(rustix::process::Signal::INT).unwrap();
        assert!(dev.exit_status().unwrap().success());
    }
}

/// Changes a value in a stopped member's store, so that every checksum is right.
fn alter(home: &Path) {
    let directory = Arc::new(hedgerow_disk::OsDirectory::lock(&home.join("data")).unwrap());
    let mut store = Checkpointer::open(directory, &Options::default()).unwrap();
    let (saved, name) = (store.latest().clone(), "redis.0.keys");
    let mut table = saved.table(name);
    let record = table.get(b"key").unwrap().expect("a checkpoint has it").to_ascii_uppercase();
    table.put(b"key", &record);
    store
        .save(&saved.freeze([(name, &mut table)]), &mut saved.note(), saved.replay_from())
        .unwrap();
}

#[test]
fn one_member_with_altered_data_never_makes_the_proxy_give_a_wrong_answer() {
    let (mut cluster, scratch) = (quartet(&[]), tempfile::tempdir().unwrap());
    let client = &mut cluster.client(0).unwrap();
    assert_eq!(call(client, "SET key precious"), "OK");
    let applied = cluster.status(0).unwrap().applied;
    cluster.administer(&["backup"], &[text(&scratch.path().join("backup"))]).unwrap();
    wait_until("it is saved", || (cluster.status(1).ok()?.checkpointed > applied).then_some(()))
        .unwrap();
    cluster.processes[1] = None;
    alter(&cluster.home(1));
    cluster.restart(1).unwrap();

    // It answers every read wrongly, until an audit finds that and it takes its peers' state.
    let is_repaired = || cluster.status(1).is_ok_and(|it| it.repairs > 0);
    let read = || {
        assert_eq!(call(client, "GET key"), "precious");
        is_repaired().then_some(())
    };
    wait_until("the audit finds it", read).unwrap();
    assert!(cluster.status(0).unwrap().members[1].applied > applied + 20);
}

#[test]
fn members_and_clients_can_keep_their_keys_to_themselves() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let (root, names) = (path("cluster"), ["a", "b", "c", "d"]);
    let mut init = Vec::from_iter(
        ["init", text(&root), "--engine=hotstuff", "--certificates=bls"].map(String::from),
    );
    for (name, port) in names.iter().zip(free_ports(4).unwrap()) {
        succeed(&["keygen", text(&path(&format!("{name}.key")))]);
        init.push(format!("--member={name}=127.0.0.1:{port}"));
        init.push(format!("--key={name}={}.pub", text(&path(name))));
    }
    succeed(&Vec::from_iter(init.iter().map(String::as_str)));
    assert_refused(&["serve", text(&root.join("a"))], "member.key");
    let serve = |name: &str| {
        fs::rename(path(&format!("{name}.key")), root.join(name).join("member.key")).unwrap();
        open_endpoint("serve", &root.join(name))
    };
    let mut members = names.map(serve);
    for command in ["SET key value", "GET key"] {
        assert!(call(&mut members[0].1, command).contains("runs only commands that are signed"));
    }

    succeed(&["status", text(&root), "--wait", "60"]);
    succeed(&["keygen", text(&path("app.key"))]);
    succeed(&["client", "add", text(&root), "app", "--key", text(&path("app.pub"))]);
    fs::rename(root.join("app.client"), path("far")).unwrap();
    fs::rename(path("app.key"), path("far/client.key")).unwrap();
    assert!(!fs::read_to_string(path("far/cluster.toml")).unwrap().contains("hash_key"));
    let (_proxy, mut client) = open_endpoint("proxy", &path("far"));
    assert_eq!(call(&mut client, "INCR n"), "1");
    assert_eq!(succeed(&["client", "list", text(&root)]), "default\napp\n");

    succeed(&["client", "remove", text(&root), "app"]);
    assert!(call(&mut client, "INCR n").starts_with('-'));
    assert!(call(&mut client, "INCR n").contains("signed with one of its client keys"));
    assert_eq!(call(&mut open_endpoint("proxy", &root).1, "GET n"), "1");
}

#[test]
fn users_and_a_checked_backup_pass_from_hotstuff_to_another_engine_and_back() {
    let (cluster, scratch) =
        (quartet(&["--commit-rule=three-chain"]), tempfile::tempdir().unwrap());
    let file = scratch.path().join("backup");
    assert_eq!(call(&mut cluster.client(0).unwrap(), "SET key value"), "OK");
    cluster.administer(&["quota"], &["1GiB"]).unwrap();
    cluster.administer(&["backup"], &[text(&file)]).unwrap();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 1);
    for (size, engine) in [(1, "--engine=racs"), (4, "--engine=hotstuff")] {
        let restore = ["restore", engine, text(&file)];
        let restored = Cluster::start_from(BINARY.as_ref(), size, None, &restore).unwrap();
        assert_eq!(call(&mut restored.client(0).unwrap(), "GET key"), "value");
        assert!(restored.administer(&["quota"], &[]).unwrap().contains("1.0 GiB"));
        restored.administer(&["backup"], &[text(&file)]).unwrap();
    }
}

#[test]
fn what_would_leave_no_room_for_a_liar_or_makes_no_sense_is_refused() {
    let (cluster, scratch) = (quartet(&[]), tempfile::tempdir().unwrap());
    let (root, [new, key, public]) =
        (cluster.directory(), ["new", "a.key", "a.pub"].map(|it| scratch.path().join(it)));
    assert_refused(&["member", "remove", text(&root), "m0"], "needs 4 members");
    assert_refused(&["renew", text(&root)], "use `hedgerow member replace`");
    assert_refused(&["client", "add", text(&root), "../up"], "the client name");
    assert_refused(&["client", "add", text(&root), "default"], "client default already has");
    assert_refused(&["client", "remove", text(&root), "nobody"], "there is no client");
    assert_refused(&["proxy", text(&cluster.home(0)), "--redis", "0"], "cluster.toml");

    succeed(&["keygen", text(&key)]);
    assert_refused(&["keygen", text(&key)], "exists");
    let init = |members: usize, flags: &[&str], cause| {
        let members = Vec::from_iter((1..=members).map(|at| format!("--member=m{at}=host:{at}")));
        let members = Vec::from_iter(members.iter().map(String::as_str));
        assert_refused(&[&["init", text(&new)], &members[..], flags].concat(), cause);
        assert!(!new.exists());
    };
    let [one, two, private] = [(1, &public), (2, &public), (1, &key)]
        .map(|(at, file)| format!("--key=m{at}={}", text(file)));
    init(3, &["--engine=hotstuff"], "needs 4 members");
    init(4, &["--engine=hotstuff", &one, &two], "have one key");
    init(4, &["--engine=hotstuff", &private], "expected a public key");
    init(4, &[&one], "only for hotstuff");
    init(4, &["--commit-rule=two-chain"], "only for hotstuff");
}
