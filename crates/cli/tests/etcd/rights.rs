//! Who may do what on the etcd port, and what becomes of long calls when that changes.

use std::io::{Read, Write};
use std::net::TcpStream;

use hedgerow_bench::http_post;
use hedgerow_etcd::Code;
use hedgerow_etcd::proto::permission::Kind;
use serde_json::{Value, json};

use super::*;

impl Client {
    fn administer(&self, method: &str, request: impl Message) {
        self.call::<Done>(&format!("Auth/{method}"), request).unwrap();
    }

    /// Its password is its name, and so is the name of its one role.
    pub(super) fn add_user(&self, name: &str) {
        self.administer("UserAdd", Login { name: name.into(), password: name.into() });
        self.administer("RoleAdd", Named { name: name.into() });
        self.administer("UserGrantRole", RoleGrant { user: name.into(), role: name.into() });
    }

    /// Sets what the role may do with the keys from `key` on.
    fn permit(&self, role: &str, kind: Kind, key: &'static str) {
        let perm =
            Permission { perm_type: kind.into(), key: key.into(), range_end: vec![0].into() };
        self.administer(
            "RoleGrantPermission",
            PermissionGrant { name: role.into(), perm: Some(perm) },
        );
    }

    pub(super) fn logged_in(mut self, name: &str) -> Self {
        RUNTIME.block_on(self.0.log_in(name.into(), name.into())).unwrap();
        self
    }

    pub(super) fn enable_auth(self) -> Self {
        self.add_user("root");
        self.administer("AuthEnable", ());
        self.logged_in("root")
    }
}

/// The end of a watch stream that has lost its rights, after which clients watch again.
fn cut_off(cause: Error) -> Result<WatchResponse, Error> {
    Err(Error { code: Code(14), ..cause })
}

#[test]
fn neither_port_gives_away_the_others_data() {
    let (cluster, scratch) = (start(1), tempfile::tempdir().unwrap());
    add_user(&cluster, "default", "password");
    let redis = &mut cluster.client(0).unwrap();
    call(redis, "AUTH password");
    call(redis, "SET redis-secret redis-secret");
    call(redis, "EVAL return'redis-secret' 0");
    let client = Client::of(&cluster, 0);
    client.put("etcd-secret", "etcd-secret").unwrap();
    let snapshot = client.snapshot();
    let holds = |text: &str| snapshot.windows(text.len()).any(|it| it == text.as_bytes());
    assert_eq!(["etcd-secret", "redis-secret", "argon2"].map(holds), [true, false, false]);
    let log = || std::fs::read_to_string(cluster.log(0)).unwrap();
    wait_until("it warns", || log().contains("leaves out Redis's keys").then_some(())).unwrap();

    assert_eq!([call(redis, "DBSIZE"), call(redis, "EXISTS etcd-secret")], ["1", "0"]);
    for command in ["PSYNC ? -1", "DEBUG OBJECT etcd-secret"] {
        assert!(call(redis, command).starts_with("-ERR"), "{command}");
    }
    let mut replica = TcpStream::connect(("127.0.0.1", cluster.redis_ports[0])).unwrap();
    replica.write_all(b"AUTH password\r\nSYNC\r\n").unwrap();
    let mut dump = Vec::new();
    replica.read_to_end(&mut dump).unwrap();
    let holds = |text: &str| dump.windows(text.len()).any(|it| it == text.as_bytes());
    assert_eq!(["etcd-secret", "redis-secret", "argon2"].map(holds), [false, true, false]);
    call(redis, "FLUSHALL");
    assert_eq!(client.get("etcd-secret").unwrap(), b"etcd-secret");

    let file = scratch.path().join("snapshot.db");
    std::fs::write(&file, &snapshot).unwrap();
    let new = Cluster::start_from(BINARY.as_ref(), 1, None, &["restore", text(&file)]).unwrap();
    assert_eq!(Client::of(&new, 0).get("etcd-secret").unwrap(), b"etcd-secret");
    let redis = &mut new.client(0).unwrap();
    assert_eq!([call(redis, "DBSIZE"), call(redis, "INCR new")], ["0", "1"]);
}

#[test]
fn maintenance_cluster_and_lease_calls_take_the_rights_that_they_take_in_etcd() {
    let mut cluster = start(2);
    let root = Client::of(&cluster, 0).enable_auth();
    root.add_user("ann");
    let (ann, anonymous) = (Client::of(&cluster, 0).logged_in("ann"), Client::of(&cluster, 0));
    let outcomes = |method: &str, request: RevisionRequest| {
        [&anonymous, &ann, &root].map(|client| client.call::<()>(method, request))
    };
    // An empty request, and one whose first field is 2: a revision, or the action that disarms.
    let [empty, two] = [0, 2].map(|revision| RevisionRequest { revision });
    let views = ["Maintenance/Status", "Cluster/MemberList"];
    let leases = ["Lease/LeaseGrant", "Lease/LeaseKeepAlive", "Lease/LeaseTimeToLive"];
    for method in [&views[..], &leases, &["Lease/LeaseLeases", "Maintenance/Alarm"]].concat() {
        assert_eq!(outcomes(method, empty), [Err(Error::EMPTY_USER), Ok(()), Ok(())], "{method}");
    }
    root.put("key", "value").unwrap();
    for method in ["Alarm", "Defragment", "Hash", "HashKV"].map(|it| format!("Maintenance/{it}")) {
        let expected = [Err(Error::EMPTY_USER), Err(Error::DENIED), Ok(())];
        assert_eq!(outcomes(&method, two), expected, "{method}");
    }
    assert_eq!(outcomes("KV/Compact", two), [Err(Error::EMPTY_USER), Err(Error::DENIED), Ok(())]);
    for method in ["Maintenance/Snapshot", "Maintenance/MoveLeader", "Cluster/MemberRemove"] {
        let refusals = [&anonymous, &ann].map(|client| client.call::<()>(method, ()));
        assert_eq!(refusals, [Err(Error::EMPTY_USER), Err(Error::DENIED)], "{method}");
    }

    cluster.processes[1] = None;
    let is_unhealthy = || (http_get(cluster.etcd_ports[0], "/health").ok()?.0 == 503).then_some(());
    wait_until("there is no quorum", is_unhealthy).unwrap();
    for method in views {
        assert_eq!(outcomes(method, empty), [Err(Error::EMPTY_USER), Ok(()), Ok(())], "{method}");
    }
}

#[test]
fn a_hashed_password_is_taken_and_one_that_cannot_work_is_refused() {
    // bcrypt's hash of "hashed secret", in base64.
    const HASH: &str =
        "JDJhJDA0JFhaczdCaHpFbDJmaUJ0SzJTMHlSck9XNzJnSE9sOGNFQUhuSS8uZE04RGwuaUtIRHNxU21X";
    let cluster = start(1);
    let root = Client::of(&cluster, 0).enable_auth();
    root.add_user("ann");
    let headers = format!("Authorization: {}\r\n", root.0.metadata["token"].to_str().unwrap());
    let status = |route: &str, request: Value| {
        let path = format!("/v3/auth/{route}");
        http_post(cluster.etcd_ports[0], &path, &headers, &request.to_string()).unwrap().0
    };
    let works = |name: &str, password: &str| {
        status("authenticate", json!({ "name": name, "password": password })) == 200
    };
    let cost_31 = HASH.replace("JDA0", "JDMx");
    for useless in ["not base64", "bm8gaGFzaA==", &cost_31] {
        assert_eq!(status("user/changepw", json!({"name": "ann", "hashedPassword": useless})), 400);
    }
    assert!(works("ann", "ann"));
    for (route, name) in [("user/changepw", "ann"), ("user/add", "bob")] {
        assert_eq!(status(route, json!({ "name": name, "hashedPassword": HASH })), 200);
        assert_eq!(
            ["hashed secret", name, "", HASH].map(|it| works(name, it)),
            [true, false, false, false]
        );
    }
    status("user/changepw", json!({ "name": "ann", "password": "plain", "hashedPassword": HASH }));
    assert_eq!(["plain", "hashed secret"].map(|it| works("ann", it)), [true, false]);
}

#[test]
fn a_watch_ends_with_its_rights_and_gets_no_later_event() {
    let cluster = start(3);
    let mut anonymous = Client::of(&cluster, 1).watch("key", 0);
    let root = Client::of(&cluster, 0).enable_auth();
    root.put("key", "secret").unwrap();
    assert_eq!(next(&mut anonymous), cut_off(Error::EMPTY_USER));

    let [mut kept, mut narrowed, mut renewed, mut removed] =
        ["kept", "narrowed", "renewed", "removed"].map(|name| {
            root.add_user(name);
            root.permit(name, Kind::Read, "k");
            Client::of(&cluster, 1).logged_in(name).watch("key", 0)
        });
    root.permit("narrowed", Kind::Write, "k");
    root.administer("UserChangePassword", Login { name: "renewed".into(), password: "new".into() });
    root.administer("UserDelete", Named { name: "removed".into() });
    assert_eq!(next(&mut removed), cut_off(Error::BAD_TOKEN), "it takes no event");
    root.put("key", "secret").unwrap();
    assert_eq!(next(&mut narrowed), cut_off(Error::DENIED));
    assert_eq!(next(&mut renewed), cut_off(Error::BAD_TOKEN));
    assert_eq!(next(&mut kept).unwrap().events.len(), 1);
}

#[test]
fn candidates_and_observers_leave_with_their_rights_and_the_line_moves_on() {
    let cluster = start(3);
    let root = Client::of(&cluster, 0).enable_auth();
    (1..=4).for_each(|lease| root.grant(lease));
    root.lock(1).outcome().unwrap();
    let [narrowed, removed, kept] = ["narrowed", "removed", "kept"].map(|name| {
        root.add_user(name);
        root.permit(name, Kind::Readwrite, "lock");
        Client::of(&cluster, 1).logged_in(name)
    });
    let election = LockRequest { name: "lock".into(), ..Default::default() };
    let observe = removed.0.stream("v3electionpb.Election/Observe", [&election]);
    let mut observer = RUNTIME.block_on(observe).unwrap();
    assert_eq!(next::<LeaderResponse>(&mut observer).unwrap().kv.unwrap().lease, 1);
    let waits = [narrowed.lock(2), removed.lock(3), kept.lock(4)];
    root.await_line(&[1, 2, 3, 4]);

    root.permit("narrowed", Kind::Read, "lock");
    root.administer("UserDelete", Named { name: "removed".into() });
    let [narrowed, removed, kept] = waits;
    assert_eq!(narrowed.outcome().unwrap_err().message, Error::DENIED.message);
    assert_eq!(removed.outcome().unwrap_err().message, Error::BAD_TOKEN.message);
    assert!(next(&mut observer).unwrap_err().message.contains(&*Error::BAD_TOKEN.message));
    root.await_line(&[1, 4]);
    root.begin("v3lockpb.Lock/Unlock", UnlockRequest { key: "lock/1".into() }).outcome().unwrap();
    kept.outcome().unwrap();
}

#[test]
fn a_snapshot_that_is_under_way_ends_with_its_rights() {
    let cluster = start(1);
    let client = Client::of(&cluster, 0);
    // This is more than the connection holds while the snapshot is not read.
    (0..12).for_each(|key| _ = client.put(key, vec![7; 1 << 20]).unwrap());
    let mut parts = client.stream::<SnapshotResponse>("Maintenance/Snapshot", ());
    next(&mut parts).unwrap();
    Client::of(&cluster, 0).enable_auth();
    let end = std::iter::repeat_with(|| next(&mut parts)).find_map(Result::err);
    assert_eq!(end, Some(Error::EMPTY_USER));
}

#[test]
fn a_member_that_is_cut_off_shows_a_revoked_user_nothing_from_after_the_revocation() {
    let network = Network::start(3).unwrap();
    let mut cluster =
        Cluster::start_with(BINARY.as_ref(), 3, Some(&network), Engine::default()).unwrap();
    cluster.serve_arguments = vec!["--etcd-stale-reads".into()];
    cluster.restart(2).unwrap();
    network.register(2, cluster.process(2).id());
    cluster.wait_until_ready(2).unwrap();
    let root = Client::of(&cluster, 0).enable_auth();
    let [early, late] = ["early", "late"].map(|name| {
        root.add_user(name);
        root.permit(name, Kind::Read, "key");
        Client::of(&cluster, 2).logged_in(name)
    });
    let revoke = |name: &str| {
        root.administer("UserRevokeRole", RoleRevocation { name: name.into(), role: name.into() })
    };
    revoke("early");
    root.put("key", "public").unwrap();
    wait_until("it has the key", || {
        late.call::<RangeResponse>("KV/Range", serializable("key")).ok()?.kvs.pop()
    })
    .unwrap();

    network.shape(|from, to| Shape { is_cut: from == 2 || to == 2, ..Shape::default() });
    revoke("late");
    root.put("key", "secret").unwrap();
    let linearizable = RangeRequest { serializable: false, ..serializable("key") };
    assert_eq!(late.call::<Done>("KV/Range", linearizable), Err(Error::NO_LEADER));
    assert_eq!((early.get("key"), late.get("key")), (Err(Error::DENIED), Ok("public".into())));

    network.shape(|_, _| Shape::default());
    let has_changed = || {
        Some(late.get("key"))
            .filter(|it| *it != Ok("public".into()) && *it != Err(Error::NO_LEADER))
    };
    assert_eq!(wait_until("it has caught up", has_changed).unwrap(), Err(Error::DENIED));
}
