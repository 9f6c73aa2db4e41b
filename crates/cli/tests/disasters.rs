//! Lost disks, lost quorums and full quotas, with real processes.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use age::secrecy::ExposeSecret;
use hedgerow_bench::{Cluster, Process, RedisClient, free_ports, wait_until};

use crate::common::*;

fn get(cluster: &Cluster, member: usize, key: &str) -> String {
    call(&mut cluster.client(member).unwrap(), &format!("GET {key}"))
}

/// Permissions do not bind root. This path leaves room for the names that exist, and no longer one.
fn as_if_read_only(home: &Path) -> String {
    format!("{:/<4080}", text(home))
}

/// A cluster that `hedgerow COMMAND SOURCE NEWDIR --member ...` has written.
fn start_from(command: &str, source: &Path, size: usize) -> Cluster {
    Cluster::start_from(BINARY.as_ref(), size, None, &[command, text(source)]).unwrap()
}

#[test]
fn a_member_that_is_erased_or_damaged_rejoins_with_no_command() {
    let mut cluster = start(3);
    cluster.client(0).unwrap().set("key", "value").unwrap();
    let data = cluster.home(1).join("data");
    let harms: [(&dyn Fn(), &str); 2] = [
        (&|| fs::remove_dir_all(&data).unwrap(), "its data is gone"),
        (&|| fs::write(data.join("store.trie"), [7; 9000]).unwrap(), "store.trie is damaged"),
    ];
    for (harm, cause) in harms {
        cluster.processes[1] = None;
        harm();
        cluster.restart(1).and_then(|()| cluster.wait_until_ready(1)).unwrap();
        assert!(fs::read_to_string(cluster.log(1)).unwrap().contains(cause));
        assert_eq!(get(&cluster, 1, "key"), "value");
    }
}

#[test]
fn a_member_gives_up_no_damaged_data_that_may_be_anothers() {
    let mut cluster = start(3);
    cluster.processes[1] = None;
    let data = cluster.home(1).join("data");
    fs::write(data.join("store.trie"), [7; 9000]).unwrap();
    fs::copy(cluster.home(0).join("data/owner"), data.join("owner")).unwrap();
    for _ in 0..2 {
        cluster.restart(1).unwrap();
        assert!(last_words(&mut cluster, 1).contains("store.trie is damaged"));
        let _ = fs::remove_file(data.join("owner"));
    }
}

#[test]
fn a_damaged_member_without_peers_stops_and_says_what_to_run() {
    let mut cluster = start(1);
    cluster.processes[0] = None;
    fs::write(cluster.home(0).join("data/store.trie"), [7; 9000]).unwrap();
    cluster.restart(0).unwrap();
    let words = last_words(&mut cluster, 0);
    assert!(words.contains("store.trie is damaged") && words.contains("`restore`"), "{words}");
}

#[test]
fn a_key_that_has_rotted_on_every_member_is_listed_as_lost_until_it_is_deleted() {
    let mut cluster = start(1);
    let value = "sound-value-".repeat(20);
    let mut client = cluster.client(0).unwrap();
    client.set("key", &value).and_then(|_| client.set("other", "kept")).unwrap();
    // A backup saves a checkpoint.
    let backup = cluster.directory().join("backup");
    cluster.administer(&["backup"], &[text(&backup)]).unwrap();
    cluster.processes[0] = None;
    let path = cluster.home(0).join("data/store.trie");
    let mut store = fs::read(&path).unwrap();
    let at = store.windows(value.len()).position(|it| it == value.as_bytes()).unwrap();
    store[at] ^= 1;
    fs::write(&path, store).unwrap();
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();

    let is_refused = || {
        let reply = cluster.client(0).ok()?.call(&["GET", "key"]).ok()?;
        format!("{reply:?}").contains("LOST the key").then_some(())
    };
    wait_until("the key is lost", is_refused).unwrap();
    assert!(cluster.administer(&["status"], &[]).unwrap().contains("see `hedgerow lost`"));
    assert!(
        cluster.administer(&["lost"], &[]).unwrap().starts_with("Redis database 0: the key with")
    );
    cluster.administer(&["lost"], &["--delete"]).unwrap();
    assert_eq!(cluster.administer(&["lost"], &[]).unwrap(), "No key is lost.\n");
    let mut client = cluster.client(0).unwrap();
    assert_eq!([call(&mut client, "EXISTS key"), call(&mut client, "GET other")], ["0", "kept"]);
}

#[test]
fn an_only_founder_that_is_erased_after_the_cluster_grew_starts_no_second_cluster() {
    let mut cluster = start(1);
    (0..2).for_each(|_| _ = cluster.grow().unwrap());
    cluster.processes.fill_with(|| None);
    fs::remove_dir_all(cluster.home(0).join("data")).unwrap();
    cluster.restart(0).unwrap();
    let mut client = wait_until("it listens", || cluster.client(0).ok()).unwrap();
    assert!(call(&mut client, "SET key value").starts_with("-CLUSTERDOWN"));
    cluster.restart(1).unwrap();
    let status =
        wait_until("it knows", || cluster.status(0).ok().filter(|it| it.rejoining)).unwrap();
    assert!(status.troubles.iter().any(|it| it.contains("`hedgerow rebuild`")));
    cluster.restart(2).and_then(|()| cluster.wait_until_ready(0)).unwrap();
}

#[test]
fn a_replaced_member_joins_when_only_its_new_keys_are_copied_over() {
    let mut cluster = start(3);
    cluster.client(0).unwrap().set("key", "value").unwrap();
    let (settings, data) = (cluster.home(1).join("member.toml"), cluster.home(1).join("data"));
    let (old_settings, elsewhere) = (fs::read(&settings).unwrap(), cluster.directory().join("far"));
    for is_like_a_mount_point in [false, true] {
        let id = cluster.status(1).unwrap().id;
        cluster.processes[1] = None;
        if is_like_a_mount_point {
            // With this in the way, the data directory cannot be renamed.
            fs::create_dir_all(cluster.home(1).join(format!("data.replaced-{id}/taken"))).unwrap();
        }
        fs::rename(&data, &elsewhere).unwrap();
        cluster.administer(&["member", "replace"], &["m1"]).unwrap();
        fs::rename(&elsewhere, &data).and_then(|()| fs::write(&settings, &old_settings)).unwrap();
        cluster.restart(1).and_then(|()| cluster.wait_until_ready(1)).unwrap();
        assert_eq!(get(&cluster, 1, "key"), "value");
        assert_eq!(data.join(format!("replaced-{id}/store.trie")).exists(), is_like_a_mount_point);
    }
}

#[test]
fn a_member_with_a_read_only_directory_waits_to_be_founded_and_is_never_founded_twice() {
    const NAME: &str = "ip-10-0-0-1.ec2.internal";
    let scratch = tempfile::tempdir().unwrap();
    let [dir, data, log] = ["cluster", "volume", "log"].map(|name| scratch.path().join(name));
    let [peer, redis] = free_ports(2).unwrap()[..] else { unreachable!() };
    let member = format!("{NAME}=127.0.0.1:{peer}");
    assert!(hedgerow(&["init", text(&dir), "--member", &member]).status.success());
    let home = as_if_read_only(&dir.join(NAME));
    let serve = |state: &str| {
        let mut serve = Command::new(BINARY);
        serve.args(["serve", &home, "--data", text(&data), "--redis", &redis.to_string()]);
        let process = Process::spawn(&mut serve, &log).unwrap();
        let status = || String::from_utf8(hedgerow(&["status", text(&dir)]).stdout).unwrap();
        wait_until(state, || status().contains(state).then_some(())).unwrap();
        process
    };
    let count = || {
        call(&mut wait_until("it listens", || RedisClient::connect(redis).ok()).unwrap(), "INCR n")
    };

    let process = serve("waiting for `hedgerow found`");
    assert!(hedgerow(&["found", text(&dir)]).stdout.starts_with(b"Founded"));
    assert_eq!(count(), "1");
    drop(process);
    let process = serve("ready");
    assert!(hedgerow(&["found", text(&dir)]).stdout.ends_with(b"founded already.\n"));
    assert_eq!(count(), "2");
    drop(process);

    fs::remove_dir_all(&data).unwrap();
    drop(serve("waiting for `hedgerow found`"));
    // A mark that comes from elsewhere forbids the founding, and is no record of this one.
    fs::write(dir.join(NAME).join("founded"), "").unwrap();
    let _process = serve("waiting for `hedgerow found`");
    assert_refused(&["found", text(&dir)], "was founded before");
    assert!(count().starts_with("-CLUSTERDOWN"));
    assert!(fs::read_to_string(&log).unwrap().contains("run `hedgerow found DIR` once"));
}

#[test]
fn members_that_wait_without_their_volumes_are_not_founded_beside_one_that_has_its_own() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, ports) = (scratch.path().join("cluster"), free_ports(2).unwrap());
    let [a, b] = [0, 1].map(|at| format!("--member=m{at}=127.0.0.1:{}", ports[at]));
    assert!(hedgerow(&["init", text(&dir), &a, &b]).status.success());
    let serve = |name: &str, volume: &str| {
        let data = scratch.path().join(format!("{name}-{volume}"));
        let mut serve = Command::new(BINARY);
        serve.args(["serve", &as_if_read_only(&dir.join(name)), "--data", text(&data)]);
        Process::spawn(&mut serve, &scratch.path().join("log")).unwrap()
    };
    let wait_for = |words: &str, rows: usize| {
        let status = || String::from_utf8(hedgerow(&["status", text(&dir)]).stdout).unwrap();
        wait_until(words, || (status().matches(words).count() == rows).then_some(())).unwrap();
    };
    let founders = [serve("m0", "true"), serve("m1", "true")];
    assert!(hedgerow(&["found", text(&dir)]).status.success());
    wait_for("ready", 2);
    drop(founders);
    let [_empty, other] = [serve("m0", "empty"), serve("m1", "empty")];
    wait_for("hedgerow found", 2);
    drop(other);
    let _whole = serve("m1", "true");
    wait_for("no quorum", 1);
    assert!(hedgerow(&["found", text(&dir)]).stdout.ends_with(b"founded already.\n"));
    wait_for("hedgerow found", 1);
}

#[test]
fn members_that_find_a_fork_stop_and_the_history_that_is_chosen_can_be_rebuilt() {
    let mut old = start(3);
    let (data, snapshot) = (old.home(0).join("data"), old.directory().join("snapshot"));
    let run = |cluster: &mut Cluster, members: [usize; 2], command: &str| {
        members.into_iter().for_each(|member| cluster.restart(member).unwrap());
        members.into_iter().for_each(|member| cluster.wait_until_ready(member).unwrap());
        assert_eq!(call(&mut cluster.client(members[1]).unwrap(), command), "OK");
        let is_saved = || cluster.status(members[1]).ok().filter(|it| it.audited.is_some());
        wait_until("it has a checkpoint", is_saved).unwrap();
        cluster.processes.fill_with(|| None);
    };
    old.processes.fill_with(|| None);
    assert!(Command::new("cp").arg("-a").args([&data, &snapshot]).status().unwrap().success());
    run(&mut old, [0, 1], "SET history true");
    fs::remove_dir_all(&data).and_then(|()| fs::rename(&snapshot, &data)).unwrap();
    run(&mut old, [0, 2], "SET history false");

    [1, 2].into_iter().for_each(|member| old.restart(member).unwrap());
    for member in [1, 2] {
        let words = last_words(&mut old, member);
        assert!(words.contains("has forked") && words.contains("serve --salvage"), "{words}");
    }
    old.serve_arguments = vec!["--salvage".into()];
    old.restart(1).unwrap();
    wait_until("it runs", || old.status(1).ok()).unwrap();
    assert_eq!(get(&start_from("rebuild", &old.directory(), 1), 0, "history"), "true");
}

#[test]
fn a_change_that_cannot_work_is_refused_and_a_removed_member_stays_out() {
    let mut cluster = start(3);
    let dir = cluster.directory();
    let dir = text(&dir);
    assert_refused(&["member", "add", dir, "M1=127.0.0.1:1"], "member m1 already has that name");
    assert!(!cluster.directory().join("M1").exists());
    assert_refused(&["member", "remove", dir, "m7"], "there is no member \"m7\", only m0, m1, m2");
    cluster.administer(&["member", "add"], &["late=127.0.0.1:1"]).unwrap();
    assert_refused(&["member", "replace", dir, "m1"], "late has no vote yet");
    fs::remove_dir_all(cluster.directory().join("late")).unwrap();
    cluster.administer(&["member", "add"], &["late=127.0.0.1:1"]).unwrap();
    cluster.administer(&["member", "remove"], &["late"]).unwrap();
    cluster.processes[2] = None;
    wait_until("it is missed", || cluster.status(0).ok().filter(|it| !it.members[2].reachable))
        .unwrap();
    assert_refused(&["member", "remove", dir, "m1"], "would lose the quorum");
    assert!(cluster.administer(&["status"], &[]).unwrap().contains("! m2 is unreachable"));

    cluster.administer(&["member", "remove"], &["m2"]).unwrap();
    cluster.restart(2).unwrap();
    cluster.await_exit(2).unwrap();
    assert!(fs::read_to_string(cluster.log(2)).unwrap().contains("was removed"));
    cluster.processes[1] = None;
    assert_refused(&["member", "add", dir, "m3=127.0.0.1:1"], "quorum");
    assert_refused(&["backup", dir, &format!("{dir}/backup")], "no quorum");
}

#[test]
fn status_shows_a_hold_and_upgrade_fails_without_a_quorum() {
    let mut cluster = start(3);
    let shows_hold = |cluster: &Cluster| {
        let shown = wait_until("there is a quorum", || cluster.administer(&["status"], &[]).ok());
        shown.unwrap().contains("is held at version 2")
    };
    assert!(!shows_hold(&cluster));
    cluster.administer(&["upgrade"], &["--hold"]).unwrap();
    wait_until("the hold shows", || shows_hold(&cluster).then_some(())).unwrap();
    cluster.processes[1] = None;
    cluster.processes[2] = None;
    let dir = cluster.directory();
    assert_refused(&["upgrade", text(&dir)], "no quorum: ");
    // Nothing can be rebuilt from members that do not answer.
    cluster.processes[0] = None;
    let refusal = cluster.administer(&["upgrade"], &["--release"]).unwrap_err().to_string();
    assert!(refusal.contains("0 of 3 members answer") && !refusal.contains("rebuild"), "{refusal}");
}

#[test]
fn a_backup_under_load_is_consistent_and_restores_to_a_cluster_that_no_old_member_can_join() {
    let mut old = start(3);
    let (file, mut client) = (old.directory().join("backup"), old.client(0).unwrap());
    client.set("large", vec![b'x'; 9 << 20]).unwrap();
    assert_eq!(call(&mut client, "SET expiring soon EX 1000"), "OK");
    let (written, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let before = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let next = written.load(SeqCst) + 1;
                assert_eq!(call(&mut client, &format!("MSET left {next} right {next}")), "OK");
                written.store(next, SeqCst);
            }
        });
        let before =
            wait_until("writes go on", || Some(written.load(SeqCst)).filter(|&it| it > 20));
        let taken = old.administer(&["backup"], &[text(&file)]);
        is_done.store(true, SeqCst);
        taken.and(before).unwrap()
    });
    old.client(0).unwrap().set("later", "lost").unwrap();

    let mut new = start_from("restore", &file, 2);
    let client = &mut new.client(1).unwrap();
    assert!(
        get(&new, 0, "left") == get(&new, 1, "right")
            && get(&new, 0, "left").parse::<u64>().unwrap() >= before
    );
    assert_eq!([call(client, "STRLEN large"), call(client, "EXISTS later")], ["9437184", "0"]);
    assert!((900..=1000).contains(&call(client, "TTL expiring").parse().unwrap()));
    assert_eq!([call(client, "PERSIST expiring"), call(client, "DBSIZE")], ["1", "4"]);
    let third = new.grow().unwrap();
    assert_eq!(get(&new, third, "expiring"), "soon");

    // An old member that is pointed at a new one is turned away.
    old.processes.fill_with(|| None);
    let [theirs, ours] =
        [&old, &new].map(|it| hedgerow::members(it.directory()).unwrap()[1].address().to_owned());
    let settings = old.home(0).join("member.toml");
    fs::write(&settings, fs::read_to_string(&settings).unwrap().replace(&theirs, &ours)).unwrap();
    old.serve_arguments = vec!["--log-level=info".into()];
    old.restart(0).unwrap();
    let is_refused =
        |log: &String| log.lines().any(|it| it.contains(&ours) && it.contains("certificate"));
    wait_until("it is refused", || fs::read_to_string(old.log(0)).ok().filter(is_refused)).unwrap();
}

#[test]
fn a_backup_restores_under_each_other_engine() {
    let (mut cluster, scratch) = (start(1), tempfile::tempdir().unwrap());
    let file = scratch.path().join("backup");
    for (count, engine) in (1..).zip(["racs", "rabia", "quepaxa"]) {
        cluster.administer(&["backup"], &[text(&file)]).unwrap();
        let restore = ["restore", "--engine", engine, text(&file)];
        cluster = Cluster::start_from(BINARY.as_ref(), 2, None, &restore).unwrap();
        assert_eq!(call(&mut cluster.client(1).unwrap(), "INCR n"), count.to_string());
        assert_eq!(cluster.status(0).unwrap().engine, engine);
    }
}

#[test]
fn a_backup_that_is_cut_or_altered_is_refused_before_anything_is_written() {
    let cluster = start(1);
    let [file, target, notes] =
        ["backup", "new", "notes"].map(|name| cluster.directory().join(name));
    cluster.client(0).unwrap().set("key", "value").unwrap();
    cluster.administer(&["backup"], &[text(&file)]).unwrap();
    let sound = fs::read(&file).unwrap();
    let cut = (0..sound.len()).step_by(23).map(|length| sound[..length].to_vec());
    let flip = |at: usize| [&sound[..at], &[sound[at] ^ 4], &sound[at + 1..]].concat();
    for bad in
        cut.chain((0..sound.len()).step_by(7).map(flip)).chain([[&sound[..], b"\n"].concat()])
    {
        fs::write(&file, bad).unwrap();
        assert_refused(
            &["restore", text(&file), text(&target), "--member", "a=127.0.0.1:1"],
            "is no sound backup",
        );
        assert!(!target.exists());
    }
    fs::write(&notes, "precious").unwrap();
    assert_refused(
        &["backup", text(&cluster.directory()), text(&notes)],
        "exists, and is no backup",
    );
}

#[test]
fn an_encrypted_backup_goes_through_pipes_and_opens_only_with_its_identity() {
    let cluster = start(1);
    cluster.client(0).unwrap().set("key", "a secret value").unwrap();
    let dir = cluster.directory();
    let [file, identity, stranger] = ["backup", "identity", "stranger"].map(|name| dir.join(name));
    let [recipient, _] = [&identity, &stranger].map(|path| {
        let identity = age::pq::Identity::generate();
        fs::write(path, format!("# a comment\r\n{}\r\n", identity.to_string().expose_secret()))
            .unwrap();
        identity.to_public().to_string()
    });
    let taken = hedgerow(&["backup", text(&dir), "-", "--encrypt-to", &recipient]);
    assert!(taken.status.success() && !taken.stdout.windows(14).any(|it| it == b"a secret value"));
    fs::write(&file, &taken.stdout).unwrap();

    let from_pipe = |arguments: &[&str]| {
        Command::new(BINARY).args(arguments).stdin(fs::File::open(&file).unwrap()).output().unwrap()
    };
    assert!(from_pipe(&["verify", "-", "--identity", text(&identity)]).status.success());
    assert_refused(&["verify", text(&file)], "--identity");
    assert!(!from_pipe(&["verify", "-", "--identity", text(&stranger)]).status.success());
    let restore = ["restore", "--identity", text(&identity), text(&file)];
    let restored = Cluster::start_from(BINARY.as_ref(), 1, None, &restore).unwrap();
    assert_eq!(get(&restored, 0, "key"), "a secret value");

    let target = dir.join("new");
    let restore =
        ["restore", "-", text(&target), "--identity", text(&identity), "--member", "a=127.0.0.1:1"];
    fs::write(&file, &taken.stdout[..taken.stdout.len() - 1]).unwrap();
    assert!(!from_pipe(&restore).status.success() && !target.exists());
    fs::write(&file, &taken.stdout).unwrap();
    assert!(from_pipe(&restore).status.success() && target.join("a/data/store.trie").exists());
}

#[test]
fn the_pinned_backup_of_format_1_restores() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1.backup");
    let cluster = start_from("restore", &fixture, 1);
    let client = &mut cluster.client(0).unwrap();
    assert_eq!([call(client, "AUTH app secret"), call(client, "GET app:key")], ["OK", "value"]);
    assert!(call(client, "GET other").starts_with("-NOPERM"));
    assert!(cluster.administer(&["quota"], &[]).unwrap().contains("of a quota of 1.0 GiB"));
}

#[test]
fn a_restored_member_never_starts_without_the_restored_state() {
    let (scratch, fixture) = (
        tempfile::tempdir().unwrap(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1.backup"),
    );
    let [new, home, elsewhere] =
        ["new", "new/a", "elsewhere"].map(|name| scratch.path().join(name));
    assert!(
        hedgerow(&["restore", fixture, text(&new), "--member", "a=127.0.0.1:1"]).status.success()
    );
    assert_refused(&["serve", text(&home), "--data", text(&elsewhere)], "lacks the restored state");
}

#[test]
fn one_survivor_rebuilds_a_cluster_whose_quorum_is_gone() {
    let mut old = start(3);
    old.client(2).unwrap().set("key", "value").unwrap();
    let (dir, target) = (old.directory(), old.directory().join("new"));
    assert_refused(
        &["rebuild", text(&dir), text(&target), "--member", "a=127.0.0.1:1"],
        "has a quorum",
    );
    (old.processes[0], old.processes[1]) = (None, None);
    fs::remove_dir_all(old.home(0).join("data")).unwrap();
    old.restart(0).unwrap();
    wait_until("it knows", || old.status(0).ok().filter(|it| it.rejoining)).unwrap();
    wait_until("it is alone", || old.status(2).ok().filter(|it| !it.quorum)).unwrap();
    assert_eq!(get(&start_from("rebuild", &dir, 3), 1, "key"), "value");
}

#[test]
fn past_the_quota_reads_and_deletes_work_and_writes_and_space_come_back_unaided() {
    let cluster = start(3);
    cluster.administer(&["quota"], &["40MiB"]).unwrap();
    let (client, value) = (&mut cluster.client(1).unwrap(), "x".repeat(1 << 20));
    let store_bytes = || fs::metadata(cluster.home(1).join("data/store.trie")).unwrap().len();
    for round in 0..6 {
        let keys =
            (0..).take_while(|key| client.set(&format!("{round}:{key}"), &value).is_ok()).count();
        assert!(keys == 40 && call(client, "SET small 1").starts_with("-OOM"), "{keys}");
        for key in 0..keys {
            assert_eq!(call(client, &format!("STRLEN {round}:{key}")), "1048576");
            assert_eq!(call(client, &format!("DEL {round}:{key}")), "1");
        }
    }
    assert!(store_bytes() < 140 << 20, "the store does not reuse its space: {}", store_bytes());
}
