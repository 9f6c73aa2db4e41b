//! `hedgerow etcd`: founding, joining and losing volumes, and what operators ask of such a cluster.

use std::io::Read;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use hedgerow_bench::{Process, free_ports};
use tempfile::TempDir;

use super::*;

/// Members on loopback that are started with etcd's flags. Member `n` is called `mn`.
struct Members {
    scratch: TempDir,
    peer_ports: Vec<u16>,
    client_ports: Vec<u16>,
    processes: [Option<Process>; 3],
}

impl Members {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(BINARY, scratch.path().join("etcd")).unwrap();
        let [peer_ports, client_ports] = [(); 2].map(|()| free_ports(3).unwrap());
        Self { scratch, peer_ports, client_ports, processes: Default::default() }
    }

    fn founded(size: usize, flags: &str) -> Self {
        let mut members = Self::new();
        (0..size).for_each(|member| members.start(member, 0..size, flags));
        (0..size).for_each(|member| members.await_page(member, "/readyz", 200));
        members
    }

    /// It has one key, from when it had one member.
    fn grown_to_three() -> Self {
        let mut members = Self::founded(1, "");
        members.client(0).put("key", "value").unwrap();
        for member in 1..3 {
            members.add(0, member, false).unwrap();
            members.start(member, 0..=member, "--initial-cluster-state=existing");
            members.await_page(member, "/readyz", 200);
        }
        members
    }

    fn peer_url(&self, member: usize) -> String {
        format!("http://127.0.0.1:{}", self.peer_ports[member])
    }

    fn data(&self, member: usize) -> PathBuf {
        self.scratch.path().join(format!("m{member}.etcd"))
    }

    fn log(&self, member: usize) -> String {
        std::fs::read_to_string(self.data(member).with_extension("log")).unwrap()
    }

    fn start(&mut self, member: usize, listed: impl IntoIterator<Item = usize>, flags: &str) {
        self.processes[member] = None;
        let listed =
            Vec::from_iter(listed.into_iter().map(|it| format!("m{it}={}", self.peer_url(it))));
        let mut etcd = Command::new(self.scratch.path().join("etcd"));
        etcd.current_dir(&self.scratch)
            .env("ETCD_NAME", format!("m{member}"))
            .args([
                "--listen-client-urls",
                &format!("http://127.0.0.1:{}", self.client_ports[member]),
            ])
            .args(["--listen-peer-urls", &self.peer_url(member)])
            .args(["--initial-advertise-peer-urls", &self.peer_url(member)])
            .args(["--initial-cluster", &listed.join(",")])
            .args(flags.split_whitespace());
        self.processes[member] =
            Some(Process::spawn(&mut etcd, &self.data(member).with_extension("log")).unwrap());
    }

    fn wipe(&mut self, member: usize) {
        self.processes[member] = None;
        std::fs::remove_dir_all(self.data(member)).unwrap();
    }

    fn exit_code(&mut self, member: usize) -> i32 {
        self.processes[member].take().unwrap().exit_status().unwrap().code().unwrap()
    }

    fn page(&self, member: usize, path: &str) -> (u16, String) {
        http_get(self.client_ports[member], path).unwrap_or_default()
    }

    fn await_page(&self, member: usize, path: &str, status: u16) {
        let has_come = wait_until(path, || (self.page(member, path).0 == status).then_some(()));
        has_come.unwrap_or_else(|error| panic!("{error}: {}", self.log(member)));
    }

    fn client(&self, member: usize) -> Client {
        Client(RUNTIME.block_on(etcd_client(self.client_ports[member])).unwrap())
    }

    fn status(&self, member: usize) -> StatusResponse {
        self.client(member).call("Maintenance/Status", ()).unwrap()
    }

    fn header(&self, member: usize) -> Header {
        self.status(member).header.unwrap()
    }

    fn add(&self, through: usize, member: usize, is_learner: bool) -> Result<Member, Error> {
        let request = MemberAddRequest { peer_ur_ls: vec![self.peer_url(member)], is_learner };
        self.client(through)
            .call("Cluster/MemberAdd", request)
            .map(|it: MemberAddResponse| it.member.unwrap())
    }

    fn change(&self, method: &str, id: u64, url: Option<String>) -> Result<Vec<Member>, Error> {
        let request = MemberRequest { id, peer_ur_ls: Vec::from_iter(url) };
        self.client(0).call(&format!("Cluster/{method}"), request).map(|it: MemberList| it.members)
    }
}

#[test]
fn each_founding_draws_a_cluster_and_a_founder_that_has_lost_its_volume_finds_it_again() {
    let mut members = Members::founded(3, "--heartbeat-interval=250 --election-timeout 2500");
    let needless = Vec::from_iter(
        members.log(0).lines().filter(|line| line.contains("not needed")).map(String::from),
    );
    assert!(
        needless.len() == 1 && needless[0].contains("--election-timeout --heartbeat-interval"),
        "{needless:?}"
    );
    members.client(1).put("key", "kept").unwrap();
    // A status has the member's own revision, so it first reads what the others have.
    members.client(0).get("key").unwrap();
    let first = members.header(0);

    // This is the one that has drawn the cluster.
    members.wipe(0);
    members.start(0, 0..3, "");
    members.await_page(0, "/readyz", 200);
    assert_eq!(members.client(0).get("key"), Ok("kept".into()));
    assert_eq!(members.header(0), first);
    assert!(hedgerow(&["status", text(&members.data(0))]).status.success());
    assert_refused(
        &["member", "add", text(&members.data(0)), "d=localhost:1"],
        "use `etcdctl member`",
    );

    (0..3).for_each(|member| members.wipe(member));
    (0..2).for_each(|member| members.start(member, 0..3, ""));
    wait_until("it waits", || {
        members.log(0).rsplit("running").next()?.contains("waits for its peers").then_some(())
    })
    .unwrap();
    assert!(!members.data(0).join("member.toml").exists());
    members.start(2, 0..3, "");
    members.await_page(0, "/readyz", 200);
    assert_ne!(members.header(0).cluster_id, first.cluster_id);
}

#[test]
fn members_are_added_promoted_moved_and_removed_through_the_api() {
    let mut members = Members::founded(1, "");
    members.client(0).put("key", "value").unwrap();
    members.start(1, 0..2, "--initial-cluster-state=existing");
    assert!(
        members.exit_code(1) == 1
            && members.log(1).contains("add it with `etcdctl member add` first")
    );

    let learner = members.add(0, 1, true).unwrap();
    assert_eq!(
        (&*learner.name, learner.is_learner, &learner.peer_ur_ls),
        ("", true, &vec![members.peer_url(1)])
    );
    assert_eq!(members.add(0, 1, false), Err(Error::PEER_URL_EXISTS));
    assert_eq!(members.change("MemberPromote", learner.id, None), Err(Error::LEARNER_NOT_READY));
    members.start(1, 0..2, "--initial-cluster-state=existing");
    wait_until("it has caught up", || {
        (members.page(1, "/livez").0 == 200 && members.header(1).revision == 2).then_some(())
    })
    .unwrap();
    wait_until("it refuses", || {
        (members.client(1).put("key", "other") == Err(Error::IS_LEARNER)).then_some(())
    })
    .unwrap();
    assert_eq!(members.page(1, "/readyz/non_learner").0, 503);
    assert_eq!(members.client(1).get("key"), Err(Error::IS_LEARNER));
    let listed =
        wait_until("it is promoted", || members.change("MemberPromote", learner.id, None).ok())
            .unwrap();
    assert!(listed.iter().any(|it| it.name == "m1") && listed.iter().all(|it| !it.is_learner));
    assert_eq!(members.change("MemberPromote", learner.id, None), Err(Error::NOT_LEARNER));

    let third = members.add(0, 2, false).unwrap().id;
    members.start(2, 0..3, "--initial-cluster-state=existing");
    members.await_page(2, "/readyz", 200);
    let remote = members.change("MemberUpdate", third, Some("http://192.0.2.1:2380".into()));
    assert!(remote.unwrap_err().message.contains("--peer-cert-file"));
    members.peer_ports[2] = free_ports(1).unwrap()[0];
    wait_until("it is moved", || {
        members.change("MemberUpdate", third, Some(members.peer_url(2))).ok()
    })
    .unwrap();
    members.start(2, 0..3, "");
    members.await_page(2, "/readyz", 200);
    assert_eq!(members.client(2).get("key"), Ok("value".into()));

    let left =
        wait_until("it is removed", || members.change("MemberRemove", learner.id, None).ok())
            .unwrap();
    assert_eq!((left.len(), members.exit_code(1)), (2, 0));
    assert_eq!(members.change("MemberRemove", learner.id, None), Err(Error::NO_MEMBER));

    members.client(0).enable_auth().add_user("ann");
    assert_eq!(members.add(0, 1, false), Err(Error::EMPTY_USER));
    let reader = members.client(0).logged_in("ann");
    assert_eq!(
        reader.call::<Done>(
            "Cluster/MemberRemove",
            MemberRequest { id: third, ..Default::default() }
        ),
        Err(Error::DENIED)
    );
}

#[test]
fn a_lone_founder_that_has_lost_its_volume_stops_once_an_old_peer_reaches_it() {
    let mut members = Members::grown_to_three();
    members.wipe(0);
    for starts in 1..3 {
        members.start(0, [0], "");
        assert_eq!(members.exit_code(0), 1);
        assert!(members.log(0).matches("probably lost its volume").count() >= starts);
    }
    members.wipe(0);
    members.start(0, 0..3, "--initial-cluster-state=existing");
    members.await_page(0, "/readyz", 200);
    assert_eq!(members.client(0).get("key"), Ok("value".into()));
}

#[test]
fn a_founder_that_has_had_peers_goes_on_when_a_member_of_another_cluster_calls() {
    let mut members = Members::founded(1, "");
    let visitor = members.add(0, 1, true).unwrap();
    members.change("MemberRemove", visitor.id, None).unwrap();
    wait_until("it is noted", || members.data(0).join("grown").exists().then_some(())).unwrap();

    let mut others = Members::founded(1, "");
    let mistyped = others.add(0, 1, true).unwrap();
    others.start(1, 0..2, "--initial-cluster-state=existing");
    others.await_page(1, "/livez", 200);
    members.start(0, [0], "");
    others.change("MemberUpdate", mistyped.id, Some(members.peer_url(0))).unwrap();
    let is_refused = || members.log(0).contains("refused a member of another cluster");
    wait_until("it is called", || is_refused().then_some(())).unwrap();
    members.await_page(0, "/readyz", 200);
}

#[test]
fn a_founder_whose_cluster_has_grown_rejoins_when_its_store_is_unreadable() {
    let mut members = Members::grown_to_three();
    members.processes[0] = None;
    std::fs::write(members.data(0).join("data/store.trie"), [7; 9000]).unwrap();
    members.start(0, [0], "");
    members.await_page(0, "/readyz", 200);
    assert_eq!(members.client(0).get("key"), Ok("value".into()));
}

#[test]
fn a_dead_members_directory_leads_to_peers_that_have_been_replaced() {
    let mut members = Members::founded(3, "");
    for member in 1..3 {
        let id = members.header(member).member_id;
        wait_until("it is removed", || members.change("MemberRemove", id, None).ok()).unwrap();
        members.wipe(member);
        wait_until("it is added", || members.add(0, member, false).ok()).unwrap();
        members.start(member, 0..3, "--initial-cluster-state=existing");
        members.await_page(member, "/readyz", 200);
    }
    members.processes[0] = None;
    let file = members.scratch.path().join("backup");
    let backup = hedgerow(&["backup", text(&members.data(0)), text(&file)]);
    assert!(backup.status.success(), "{backup:?}");
}

#[test]
fn idle_connections_to_the_metrics_port_keep_no_probe_out() {
    let port = free_ports(1).unwrap()[0];
    let members = Members::founded(1, &format!("--listen-metrics-urls=http://127.0.0.1:{port}"));
    let mut idle =
        Vec::from_iter((0..40).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()));
    assert_eq!(http_get(port, "/readyz").unwrap().0, 200);
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    members.client(0).put("key", "value").unwrap();
}

#[test]
fn a_start_that_would_be_unsafe_is_refused_with_the_way_out() {
    let mut members = Members::new();
    let mut refusal = |flags| {
        members.start(0, [0], flags);
        assert_eq!(members.exit_code(0), 1);
        members.log(0).lines().last().unwrap().to_owned()
    };
    assert!(refusal("--listen-peer-urls=http://0.0.0.0:1").contains("--peer-cert-file"));
    assert!(refusal("--initial-cluster=m0=http://192.0.2.1:2380").contains("--peer-cert-file"));
    assert!(refusal("--listen-peer-urls=https://0.0.0.0:1 --peer-auto-tls").contains("mutual TLS"));
    assert!(refusal("--name=other").contains("--initial-cluster lacks other="));
    assert!(refusal("--wal-dir=m0.log").contains("cannot tell whether m0.log holds etcd's data"));
    assert!(!members.data(0).exists());

    let database = members.data(0).join("member/snap/db");
    std::fs::create_dir_all(database.parent().unwrap()).unwrap();
    std::fs::write(database, "etcd's").unwrap();
    members.start(0, [0], "");
    assert!(members.exit_code(0) == 1 && members.log(0).contains("hedgerow import"));
    assert_eq!(members.data(0).read_dir().unwrap().count(), 1);
}

#[test]
fn the_lead_moves_to_whom_the_leader_is_told_and_back() {
    let members = Members::founded(3, "");
    let ids = [0, 1, 2].map(|member| members.header(member).member_id);
    let hand_over = |from: usize, target_id| {
        members.client(from).call::<Done>("Maintenance/MoveLeader", MoveLeaderRequest { target_id })
    };
    // A wait that doubled with each handover would outlast the patience.
    for heir in [2, 1].repeat(8) {
        let leader = || ids.iter().position(|&id| id == members.status(0).leader);
        wait_until("the lead has moved", || hand_over(leader()?, ids[heir]).ok()).unwrap();
        wait_until("all know", || {
            (0..3).all(|it| members.status(it).leader == ids[heir]).then_some(())
        })
        .unwrap();
    }
    assert_eq!(hand_over(0, ids[2]), Err(Error::NOT_LEADER));
    assert_eq!(hand_over(1, 7), Err(Error::BAD_TRANSFEREE));
}

#[test]
fn limits_and_compaction_follow_their_flags() {
    let flags = "--auto-compaction-retention=200ms --max-txn-ops=200 --max-request-bytes=3000000 --quota-backend-bytes=9000000";
    let members = Members::founded(1, flags);
    let client = members.client(0);
    let first = client.put("key", vec![0; 2 << 20]).unwrap();
    assert_eq!(client.put("key", vec![0; 3 << 20]), Err(Error::TOO_LARGE));
    let txn = |count| {
        let compare = vec![Compare { key: "key".into(), ..Default::default() }; count];
        client.call::<Done>("KV/Txn", TxnRequest { compare, ..Default::default() }).map(drop)
    };
    assert_eq!([txn(200), txn(201)], [Ok(()), Err(Error::TOO_MANY_OPS)]);

    client.put("key", "latest").unwrap();
    let old =
        RangeRequest { key: "key".into(), revision: first, keys_only: true, ..Default::default() };
    wait_until("it is compacted", || {
        (client.call::<Done>("KV/Range", old.clone()) == Err(Error::COMPACTED)).then_some(())
    })
    .unwrap();
    assert_eq!(client.get("key"), Ok("latest".into()));
    wait_until("the quota is set", || (members.status(0).db_size_quota == 9_000_000).then_some(()))
        .unwrap();
}

#[test]
fn a_member_without_a_quorum_is_live_and_serves_serializable_reads() {
    let mut members = Members::founded(2, "");
    members.client(0).put("key", "value").unwrap();
    assert_eq!(members.page(0, "/health"), (200, r#"{"health":"true","reason":""}"#.into()));
    members.processes[1] = None;
    members.await_page(0, "/readyz", 503);
    assert_eq!(members.client(0).get("key"), Ok("value".into()));
    assert_eq!(
        members.page(0, "/health"),
        (503, r#"{"health":"false","reason":"RAFT NO LEADER"}"#.into())
    );
    assert_eq!(members.page(0, "/health?serializable=true").0, 200);
    assert_eq!(members.page(0, "/livez?verbose"), (200, "[+]serializable_read ok\nok\n".into()));
    assert_eq!(members.page(0, "/readyz?exclude=linearizable_read"), (200, "ok\n".into()));
    assert!(
        members
            .page(0, "/readyz")
            .1
            .contains("[-]linearizable_read failed: etcdserver: no leader\n")
    );
    assert!(members.page(0, "/metrics").1.contains("\netcd_server_has_leader 0\n"));

    // It may have forgotten a decision that it had shown, so it must hear a quorum first.
    members.start(0, 0..2, "");
    members.await_page(0, "/livez", 200);
    assert_eq!(members.client(0).get("key"), Err(Error::NO_LEADER));
}
