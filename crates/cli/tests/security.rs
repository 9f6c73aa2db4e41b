//! Who gets in, and how a member is told to serve.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use hedgerow_bench::{Cluster, Process, RedisClient, free_ports, http_get, wait_until};
use hedgerow_net::{Authority, KeyPair, Principal};
use rustix::process::Signal;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::common::*;

fn files_within(directory: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_within(&path) } else { vec![path] }).collect()
}

#[test]
fn users_count_on_every_member_at_once_and_no_file_holds_a_password() {
    let mut cluster = start(3);
    let mut early = cluster.client(1).unwrap();
    assert!(call(&mut early, "AUTH any").contains("without any password configured"));
    add_user(&cluster, "default", "\u{feff}hunter-two\r\n");
    add_user(&cluster, "reader --read-only --prefix app:", "swordfish");
    assert!(call(&mut early, "GET app:key").starts_with("-NOAUTH"));
    for (login, reply) in
        [("wrong", "-WRONGPASS"), ("nobody hunter-two", "-WRONGPASS"), ("hunter-two", "OK")]
    {
        assert!(call(&mut early, &format!("AUTH {login}")).starts_with(reply), "{login}");
    }
    early.set("app:key", "value").unwrap();

    cluster.restart(2).and_then(|()| cluster.wait_until_ready(2)).unwrap();
    let reader = &mut cluster.client(2).unwrap();
    assert!(call(reader, "PING").starts_with("-NOAUTH"));
    assert!(call(reader, "HELLO 2 AUTH reader swordfish").starts_with("Array"));
    assert_eq!(call(reader, "GET app:key"), "value");
    assert!(["GET other", "DEL app:key"].iter().all(|it| call(reader, it).starts_with("-NOPERM")));
    let listed = cluster.administer(&["user", "list"], &[]).unwrap();
    assert!(listed.contains("reader reads keys that start with one of [\"app:\"]"), "{listed}");
    cluster.administer(&["user", "remove"], &["reader"]).unwrap();
    assert!(call(reader, "GET app:key").starts_with("-NOAUTH"));

    cluster.processes.fill_with(|| None);
    let holds = |path: &Path, needle: &[u8]| {
        fs::read(path).unwrap().windows(needle.len()).any(|it| it == needle)
    };
    let (files, authority) = (
        files_within(&cluster.home(0)),
        fs::read(cluster.directory().join("authority.key")).unwrap(),
    );
    assert!(files.iter().any(|path| holds(path, b"$argon2id$")));
    assert!(!files.iter().any(|path| holds(path, b"swordfish") || holds(path, &authority)));
    assert!(
        files_within(&cluster.directory()).iter().all(|it| it
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o077
            == 0)
    );
}

#[test]
fn a_subscriber_on_any_member_is_cut_off_when_it_loses_its_rights() {
    let cluster = start(3);
    let subscribe = |login: Option<&str>| {
        let mut client = cluster.client(1).unwrap();
        login.inspect(|name| assert_eq!(call(&mut client, &format!("AUTH {name} secret")), "OK"));
        assert!(call(&mut client, "SUBSCRIBE news").starts_with("Array"));
        client
    };
    let anonymous = subscribe(None);
    ["kept", "removed", "narrowed"].iter().for_each(|name| add_user(&cluster, name, "secret"));
    let [mut kept, removed, narrowed] = ["kept", "removed", "narrowed"].map(Some).map(subscribe);
    cluster.administer(&["user", "remove"], &["removed"]).unwrap();
    add_user(&cluster, "narrowed --replace --prefix other:", "secret");

    let publisher = &mut cluster.client(0).unwrap();
    call(publisher, "AUTH kept secret");
    call(publisher, "PUBLISH news private");
    kept.reply().unwrap();
    for mut client in [anonymous, removed, narrowed] {
        assert_eq!(client.stream.read(&mut [0; 64]).unwrap(), 0);
    }
}

#[test]
fn a_script_that_reads_a_damaged_block_publishes_nothing() {
    let mut cluster = start(1);
    let value = "sound-value-".repeat(20);
    cluster.client(0).unwrap().set("key", &value).unwrap();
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

    let mut subscriber = cluster.client(0).unwrap();
    call(&mut subscriber, "SUBSCRIBE news");
    let script = "redis.call('PUBLISH', 'news', tostring(redis.call('GET', 'key')))";
    _ = cluster.client(0).unwrap().call(&["EVAL", script, "0"]);
    // It starts again to give the key up, which ends the subscription.
    let heard = subscriber.reply();
    assert!(heard.is_err(), "{heard:?}");
}

#[test]
fn a_mistake_that_would_let_anyone_in_is_refused() {
    let mut cluster = start(1);
    cluster.processes[0] = None;
    let (home, key) = (cluster.home(0), cluster.home(0).join("member.key"));
    assert_refused(&["serve", text(&home), "--redis", "0.0.0.0:0"], "is not on loopback");
    assert_refused(
        &["serve", text(&home), "--client-ca", "file"],
        "needs both --tls-cert and --tls-key",
    );
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    assert_refused(&["serve", text(&home)], "member.key is open to every user");
    fs::set_permissions(&key, Permissions::from_mode(0o600)).unwrap();

    cluster.serve_arguments = vec!["--require-auth".into()];
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let client = &mut cluster.client(0).unwrap();
    assert!(
        call(client, "AUTH default any").starts_with("-WRONGPASS")
            && call(client, "GET key").starts_with("-NOAUTH")
    );

    for extension in ["crt", "key"] {
        let [from, to] = [home.join("member"), cluster.directory().join("administrator")];
        fs::copy(from.with_extension(extension), to.with_extension(extension)).unwrap();
    }
    assert_refused(&["quota", text(&cluster.directory()), "1MB"], "issued to someone else");
}

fn ping(port: u16, trusted: &Authority, own: Option<KeyPair>) -> std::io::Result<String> {
    let (mut roots, pem) = (rustls::RootCertStore::empty(), |text: String| {
        CertificateDer::from_pem_slice(text.as_bytes()).unwrap()
    });
    roots.add(pem(trusted.key_pair().certificate)).unwrap();
    #[allow(deprecated, reason = "only one provider is built in")]
    let config = rustls::ClientConfig::builder().with_root_certificates(roots);
    let config = match own {
        Some(KeyPair { certificate, key }) => config
            .with_client_auth_cert(
                vec![pem(certificate)],
                PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
            )
            .unwrap(),
        None => config.with_no_client_auth(),
    };
    let tls = rustls::ClientConnection::new(
        Arc::new(config),
        "administrator.hedgerow.invalid".try_into().unwrap(),
    );
    let mut stream =
        rustls::StreamOwned::new(tls.unwrap(), TcpStream::connect(("127.0.0.1", port))?);
    stream.write_all(b"SETRANGE key 3000000 x\r\nGET key\r\nPING\r\nQUIT\r\n")?;
    let mut replies = String::new();
    stream.read_to_string(&mut replies)?;
    Ok(replies.split_off(3_000_021))
}

#[test]
fn the_client_port_takes_tls_and_client_certificates_and_a_new_certificate_as_it_runs() {
    let mut cluster = start(1);
    let [first, second, clients] = [(); 3].map(|()| Authority::generate().unwrap());
    let (home, port) = (cluster.home(0), cluster.redis_ports[0]);
    let install = |authority: &Authority| {
        let KeyPair { certificate, key } = authority.issue(Principal::Administrator).unwrap();
        fs::write(home.join("tls.crt"), certificate)
            .and(fs::write(home.join("tls.key"), key))
            .unwrap();
        fs::set_permissions(home.join("tls.key"), Permissions::from_mode(0o600)).unwrap();
    };
    install(&first);
    fs::write(home.join("clients.crt"), clients.key_pair().certificate).unwrap();
    fs::write(
        home.join("serve.toml"),
        "tls_cert = 'tls.crt'\ntls_key = 'tls.key'\nclient_ca = 'clients.crt'",
    )
    .unwrap();
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();

    let keys_from = |authority: &Authority| authority.issue(Principal::Member(1)).ok();
    assert_eq!(ping(port, &first, keys_from(&clients)).unwrap(), "\r\n+PONG\r\n+OK\r\n");
    assert!(ping(port, &first, None).is_err() && ping(port, &first, keys_from(&first)).is_err());
    assert!(cluster.client(0).unwrap().call(&["PING"]).is_err());
    install(&second);
    assert!(
        ping(port, &second, keys_from(&clients)).is_ok()
            && ping(port, &first, keys_from(&clients)).is_err()
    );

    let damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    fs::write(home.join("clients.crt"), damaged).unwrap();
    assert_refused(&["serve", text(&home), "--redis", &port.to_string()], "cannot use");
}

#[test]
fn a_unix_socket_replaces_only_a_dead_one_and_needs_a_login_like_the_port() {
    let mut cluster = start(1);
    let path = cluster.home(0).join("redis.sock");
    drop(UnixListener::bind(&path).unwrap());
    fs::write(cluster.home(0).join("serve.toml"), "redis_socket = 'redis.sock'").unwrap();
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let ask = |commands: &str| {
        let (mut socket, mut replies) = (UnixStream::connect(&path).unwrap(), String::new());
        write!(socket, "{commands}\r\nQUIT\r\n").and(socket.read_to_string(&mut replies)).unwrap();
        replies
    };
    assert_eq!(ask("SET k 1\r\nGET k"), "+OK\r\n$1\r\n1\r\n+OK\r\n");
    assert!(ask("CLIENT INFO").contains("redis.sock:0 laddr="));

    let (home, [port]) = (cluster.home(0), free_ports(1).unwrap().try_into().unwrap());
    let port = u16::to_string(&port);
    for taken in [&path, &home.join("serve.toml")] {
        assert_refused(
            &["serve", text(&home), "--redis", &port, "--redis-socket", text(taken)],
            "cannot listen at",
        );
        assert!(taken.exists());
    }
    fs::write(home.join("serve.toml"), "redis_socket = 'redis.sock'\nrequire_auth = true").unwrap();
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    assert!(ask("GET k").starts_with("-NOAUTH"));
}

#[test]
fn members_take_up_renewed_keys_without_a_restart() {
    let mut cluster = start(3);
    cluster.serve_arguments = vec!["--log-level=info".into()];
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let key = || fs::read(cluster.home(0).join("member.key")).unwrap();
    let old = key();
    assert!(cluster.administer(&["renew"], &[]).unwrap().contains("m0, m1, m2") && key() != old);
    cluster.administer(&["status"], &[]).unwrap();
    let has_taken_it_up = |log: &String| log.contains("took up a new certificate");
    wait_until("it says so", || fs::read_to_string(cluster.log(0)).ok().filter(has_taken_it_up))
        .unwrap();
    cluster.processes[2] = None;
    cluster.restart(1).and_then(|()| cluster.wait_until_ready(1)).unwrap();
    cluster.client(1).unwrap().set("key", "value").unwrap();
}

#[test]
fn renewing_revokes_the_old_keys_for_good_and_says_so_if_it_cannot() {
    let (mut cluster, scratch) = (start(3), tempfile::tempdir().unwrap());
    let (dir, old) = (cluster.directory(), scratch.path().join("old"));
    assert!(Command::new("cp").arg("-a").args([&dir, &old]).status().unwrap().success());
    let backup = scratch.path().join("backup");
    let assert_revoked =
        || assert_refused(&["backup", text(&old), text(&backup)], "refuses this key");
    cluster.administer(&["renew"], &[]).unwrap();
    assert_revoked();
    let has_said = |cluster: &Cluster, words: &str| {
        let log = || fs::read_to_string(cluster.log(0)).ok().filter(|log| log.contains(words));
        wait_until(words, log).unwrap();
    };
    cluster.serve_arguments = vec!["--log-level=info".into()];
    // Its key is renewed once more, so that it says so at this level.
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    cluster.administer(&["renew"], &[]).unwrap();
    has_said(&cluster, "old key is now refused");
    (1..3).for_each(|member| _ = cluster.client(member).unwrap().set("key", "value"));

    cluster.processes.fill_with(|| None);
    for file in ["member.crt", "member.key"] {
        fs::copy(old.join("m0").join(file), cluster.home(0).join(file)).unwrap();
    }
    (1..3).for_each(|member| cluster.restart(member).unwrap());
    (1..3).for_each(|member| cluster.wait_until_ready(member).unwrap());
    cluster.restart(0).unwrap();
    has_said(&cluster, "refuses this key");
    cluster.processes[0] = None;
    assert!(!hedgerow(&["backup", text(&old), text(&backup)]).status.success() && !backup.exists());

    cluster.processes.fill_with(|| None);
    assert_refused(&["renew", text(&dir)], "nothing is revoked yet");
}

#[test]
fn flags_count_before_the_environment_and_that_before_the_file() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, home, log) = (
        scratch.path().join("cluster"),
        scratch.path().join("cluster/a"),
        scratch.path().join("log"),
    );
    let [peer, redis, http, unused] = free_ports(4).unwrap()[..] else { unreachable!() };
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let member = format!("a={}:{peer}", if has_ipv6 { "[::1]" } else { "localhost" });
    assert!(hedgerow(&["init", text(&dir), "--member", &member]).status.success());

    fs::write(home.join("serve.toml"), "# ports\nreddis = 1").unwrap();
    assert_refused(
        &["serve", text(&home)],
        "serve.toml, line 2: unknown setting `reddis`; the nearest valid one is `redis`",
    );
    let file = format!(
        "\u{feff}redis = {unused} \r\nhttp = \" localhost:{unused} \"\r\nlog_format = \"json\"\r\ndata = \"../disk\"\r\n"
    );
    fs::write(home.join("serve.toml"), file).unwrap();
    let mut serve = Command::new(BINARY);
    serve.args(["serve", text(&home), "--redis", &redis.to_string()]);
    serve.env("HEDGEROW_REDIS", unused.to_string()).env("HEDGEROW_HTTP", http.to_string());
    let mut serve = Process::spawn(&mut serve, &log).unwrap();
    wait_until("it is ready", || http_get(http, "/readyz").ok().filter(|got| got.0 == 200))
        .unwrap();
    RedisClient::connect(redis).unwrap().set("key", "value").unwrap();
    assert!(
        hedgerow(&["status", text(&dir)]).status.success() && dir.join("disk/store.trie").exists()
    );

    let metrics = http_get(http, "/metrics").unwrap().1;
    for line in [
        "hedgerow_ready 1",
        "hedgerow_client_commands_total 1",
        "hedgerow_member_voter{member=\"a\"} 1.0",
    ] {
        assert!(metrics.lines().any(|it| it == line), "{metrics}");
    }
    assert!(
        metrics.contains("hedgerow_request_seconds_bucket{le=\"+Inf\",kind=\"write\"} 1"),
        "{metrics}"
    );

    serve.signal(Signal::TERM).unwrap();
    assert!(serve.exit_status().unwrap().success());
    let events = fs::read_to_string(log).unwrap();
    let events: Vec<serde_json::Value> =
        events.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert!(events.iter().any(|event| event["message"] == "running" && event["member"] == "a"));
    assert!(hedgerow(&["check", text(&home)]).status.success());
}
