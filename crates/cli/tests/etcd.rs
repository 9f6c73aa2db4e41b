//! The etcd port of real processes: the quota, partitions, restores and rights.

mod drop_in;
mod maintenance;
mod rights;
mod transport;
mod watches;

use std::sync::LazyLock;

use hedgerow::Engine;
use hedgerow_bench::{Cluster, Network, Shape, etcd_client, http_get, wait_until};
use hedgerow_etcd::Error;
use hedgerow_etcd::proto::*;
use hedgerow_server::etcd::{Connection, Responses};
use prost::Message;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::common::*;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

struct Client(Connection);

impl Client {
    fn of(cluster: &Cluster, member: usize) -> Self {
        Self(RUNTIME.block_on(etcd_client(cluster.etcd_ports[member])).unwrap())
    }

    fn call<T: Message + Default>(&self, method: &str, request: impl Message) -> Result<T, Error> {
        RUNTIME.block_on(self.0.call(&format!("etcdserverpb.{method}"), &request))
    }

    fn put(&self, key: impl ToString, value: impl Into<Vec<u8>>) -> Result<i64, Error> {
        let put = PutRequest {
            key: key.to_string().into(),
            value: value.into().into(),
            ..Default::default()
        };
        self.call("KV/Put", put).map(|it: Done| it.header.unwrap().revision)
    }

    /// As Patroni reads.
    fn get(&self, key: &'static str) -> Result<Vec<u8>, Error> {
        self.call("KV/Range", serializable(key)).map(|it: RangeResponse| it.kvs[0].value.to_vec())
    }

    /// Makes a call that may wait. `method` is its whole name.
    fn begin(&self, method: &'static str, request: impl Message + 'static) -> Call {
        let connection = self.0.clone();
        Call(RUNTIME.spawn(async move { connection.call(method, &request).await }))
    }

    fn grant(&self, id: i64) {
        self.call::<Done>("Lease/LeaseGrant", GrantRequest { ttl: 600, id }).unwrap();
    }

    fn lock(&self, lease: i64) -> Call {
        self.begin(
            "v3lockpb.Lock/Lock",
            LockRequest { name: "lock".into(), lease, value: "".into() },
        )
    }

    /// Waits until the line for the lock has exactly the candidates with these leases.
    fn await_line(&self, leases: &[i64]) {
        let line =
            RangeRequest { key: "lock/".into(), range_end: "lock0".into(), ..Default::default() };
        let is_so = |it: RangeResponse| it.kvs.iter().map(|kv| &kv.lease).eq(leases).then_some(());
        wait_until("the line is so", || is_so(self.call("KV/Range", line.clone()).ok()?)).unwrap();
    }

    fn snapshot(&self) -> Vec<u8> {
        let (mut parts, mut snapshot) = (self.stream("Maintenance/Snapshot", ()), Vec::new());
        while let Some(SnapshotResponse { blob, .. }) = RUNTIME.block_on(parts.next()).unwrap() {
            snapshot.extend(blob);
        }
        snapshot
    }

    fn stream<T>(&self, method: &str, request: impl Message) -> Responses<T> {
        RUNTIME.block_on(self.0.stream(&format!("etcdserverpb.{method}"), [&request])).unwrap()
    }

    fn watch(&self, key: &'static str, start_revision: i64) -> Responses<WatchResponse> {
        let terms = WatchCreate { key: key.into(), start_revision, ..Default::default() };
        let request = WatchRequest { request: Some(watch_request::Request::CreateRequest(terms)) };
        let mut watch = self.stream("Watch/Watch", request);
        assert!(next::<WatchResponse>(&mut watch).unwrap().created);
        watch
    }
}

fn serializable(key: &'static str) -> RangeRequest {
    RangeRequest { key: key.into(), serializable: true, ..Default::default() }
}

/// A call that is under way.
struct Call(JoinHandle<Result<(), Error>>);

impl Call {
    fn outcome(self) -> Result<(), Error> {
        RUNTIME.block_on(self.0).unwrap()
    }
}

fn next<T: Message + Default>(responses: &mut Responses<T>) -> Result<T, Error> {
    RUNTIME.block_on(responses.next()).map(Option::unwrap)
}

#[test]
fn past_the_quota_reads_and_deletes_work_and_writes_come_back_after_a_compaction() {
    let cluster = start(3);
    let client = Client::of(&cluster, 0);
    cluster.administer(&["quota"], &["1MiB"]).unwrap();
    client.put("kept", "value").unwrap();
    assert_eq!(client.put("large", vec![0; 2 << 20]), Err(Error::TOO_LARGE));
    let refusal = (0..99).find_map(|it| client.put(format!("junk{it}"), vec![0; 100_000]).err());
    assert_eq!(refusal, Some(Error::NO_SPACE));
    assert!(call(&mut cluster.client(1).unwrap(), "SET shares quota").starts_with("-OOM"));
    let alarms = || client.call::<AlarmResponse>("Maintenance/Alarm", ()).unwrap().alarms.len();
    assert_eq!((alarms(), client.get("kept")), (1, Ok(b"value".into())));
    let health = |query| http_get(cluster.etcd_ports[0], &format!("/health{query}")).unwrap();
    assert_eq!(health(""), (503, r#"{"health":"false","reason":"ALARM NOSPACE"}"#.into()));
    assert_eq!(health("?exclude=NOSPACE").0, 200);

    let junk = DeleteRequest { key: "junk".into(), range_end: "junl".into(), prev_kv: false };
    let revision = client.call::<Done>("KV/DeleteRange", junk).unwrap().header.unwrap().revision;
    client.call::<Done>("KV/Compact", RevisionRequest { revision }).unwrap();
    wait_until("the alarm ends", || (alarms() == 0).then_some(())).unwrap();
    client.put("more", vec![0; 500_000]).unwrap();
}

#[test]
fn a_member_that_is_cut_off_ends_its_watches_fails_its_health_and_serves_nothing_stale() {
    for &engine in Engine::CRASH_TOLERANT.iter() {
        let network = Network::start(3).unwrap();
        let cluster = Cluster::start_with(BINARY.as_ref(), 3, Some(&network), engine).unwrap();
        let (other, lone, mut strict) =
            (Client::of(&cluster, 0), Client::of(&cluster, 2), Client::of(&cluster, 2));
        strict.0.metadata.insert("hasleader", "true".parse().unwrap());
        other.put("primary", "old").unwrap();
        let (mut patient_watch, mut strict_watch) =
            (lone.watch("primary", 0), strict.watch("primary", 0));

        network.shape(|from, to| Shape { is_cut: from == 2 || to == 2, ..Shape::default() });
        other.put("primary", "new").unwrap();
        assert_eq!(lone.get("primary"), Err(Error::NO_LEADER));
        assert_eq!(next(&mut strict_watch), Err(Error::NO_LEADER));
        assert_eq!(http_get(cluster.etcd_ports[2], "/health").unwrap().0, 503);

        network.shape(|_, _| Shape::default());
        assert_eq!(wait_until("it serves", || lone.get("primary").ok()).unwrap(), b"new");
        assert_eq!(next(&mut patient_watch).unwrap().events[0].kv.as_ref().unwrap().value, "new");
    }
}

#[test]
fn a_call_that_may_have_run_never_says_no_leader_and_its_late_withdrawal_frees_no_lock() {
    let network = Network::start(3).unwrap();
    let cluster = Cluster::start_with(BINARY.as_ref(), 3, Some(&network), Engine::QuePaxa).unwrap();
    let (other, mut strict) = (Client::of(&cluster, 0), Client::of(&cluster, 2));
    strict.0.metadata.insert("hasleader", "true".parse().unwrap());
    (1..=3).for_each(|lease| other.grant(lease));
    other.lock(1).outcome().unwrap();
    let mut calls = vec![strict.lock(2)];
    other.await_line(&[1, 2]);
    calls.push(strict.lock(3));
    other.await_line(&[1, 2, 3]);
    let rev = other.put("election/1", "old").unwrap();
    let leader =
        Some(LeaderKey { name: "election".into(), key: "election/1".into(), rev, lease: 1 });

    network.shape(|from, to| Shape { is_cut: from == 2 || to == 2, ..Shape::default() });
    let proclaim = ProclaimRequest { leader, value: "new".into() };
    let campaign = LockRequest { name: "election".into(), lease: 2, value: "next".into() };
    calls.extend([
        strict.begin("v3electionpb.Election/Proclaim", proclaim.clone()),
        strict.begin("v3electionpb.Election/Resign", proclaim.clone()),
        strict.begin("v3electionpb.Election/Campaign", campaign),
        strict.begin("v3lockpb.Lock/Unlock", UnlockRequest { key: "unheld/1".into() }),
        strict.begin("etcdserverpb.Lease/LeaseKeepAlive", LeaseRequest { id: 1, keys: false }),
    ]);
    for (at, call) in calls.into_iter().enumerate() {
        assert_eq!(call.outcome(), Err(Error::TIMED_OUT), "call {at}");
    }
    let refused = strict.begin("v3electionpb.Election/Proclaim", proclaim);
    assert_eq!(refused.outcome(), Err(Error::NO_LEADER));

    // The second candidate asks another member, and gets the lock.
    other.begin("v3lockpb.Lock/Unlock", UnlockRequest { key: "lock/1".into() }).outcome().unwrap();
    other.lock(2).outcome().unwrap();
    network.shape(|_, _| Shape::default());
    other.await_line(&[2]);
    wait_until("it serves", || strict.put("after", "the withdrawals").ok()).unwrap();
    other.await_line(&[2]);
}

#[test]
fn a_snapshot_restores_far_above_the_old_revisions_so_watchers_list_again() {
    let (old, scratch) = (start(3), tempfile::tempdir().unwrap());
    let (client, file) = (Client::of(&old, 1), scratch.path().join("snapshot.db"));
    client.put("key", "saved").unwrap();
    let snapshot = client.snapshot();
    let seen = (0..20).map(|_| client.put("key", "lost").unwrap()).max().unwrap();

    std::fs::write(&file, &snapshot[..snapshot.len() / 2]).unwrap();
    let target = scratch.path().join("new");
    assert_refused(
        &["restore", text(&file), text(&target), "--member", "a=127.0.0.1:1"],
        "cut short",
    );
    std::fs::write(&file, snapshot).unwrap();
    let new = Cluster::start_from(BINARY.as_ref(), 1, None, &["restore", text(&file)]).unwrap();
    let client = Client::of(&new, 0);
    let restored = next(&mut client.watch("key", seen + 1)).unwrap().compact_revision;
    assert!(restored > seen + 1_000_000 && restored.to_string().len() <= 14, "{restored}");
    assert_eq!(client.get("key").unwrap(), b"saved");

    let refusal = client.call::<Done>("Cluster/MemberAdd", ()).unwrap_err();
    assert!(refusal.message.contains("hedgerow member add"));
}

#[test]
fn hotstuff_refuses_the_port() {
    let mut cluster = Cluster::start_with(BINARY.as_ref(), 4, None, Engine::HotStuff).unwrap();
    cluster.serve_arguments = vec![format!("--etcd={}", cluster.etcd_ports[0])];
    cluster.restart(0).unwrap();
    assert!(last_words(&mut cluster, 0).contains("one member's word"));
}

#[test]
fn a_transaction_that_compares_and_deletes_many_keys_runs_whole() {
    let cluster = start(3);
    let (client, other) = (Client::of(&cluster, 0), Client::of(&cluster, 1));
    let op = |request| RequestOp { request: Some(request) };
    for first in (0..20_000).step_by(125) {
        let put =
            |number| PutRequest { key: format!("many/{number}").into(), ..Default::default() };
        let success =
            (first..first + 125).map(put).map(request_op::Request::RequestPut).map(op).collect();
        client.call::<TxnResponse>("KV/Txn", TxnRequest { success, ..Default::default() }).unwrap();
    }
    let (key, range_end) = ("many/".into(), "many0".into());
    let all = RangeRequest { key, range_end, ..Default::default() };
    let before: RangeResponse = other.call("KV/Range", all.clone()).unwrap();
    assert_eq!(before.kvs.len(), 20_000);

    let (key, range_end) = (all.key.clone(), all.range_end.clone());
    let are_unchanged = Compare {
        key: key.clone(),
        range_end: range_end.clone(),
        version: 1,
        ..Default::default()
    };
    let delete =
        request_op::Request::RequestDeleteRange(DeleteRequest { key, range_end, prev_kv: true });
    let txn = TxnRequest {
        compare: vec![are_unchanged],
        success: vec![op(delete)],
        ..Default::default()
    };
    let done: TxnResponse = client.call("KV/Txn", txn).unwrap();
    let Some(response_op::Response::ResponseDeleteRange(deleted)) = &done.responses[0].response
    else {
        panic!("the comparison holds")
    };
    assert!(deleted.prev_kvs == before.kvs);
    assert_eq!(other.put("many/9999", "again").unwrap(), done.header.unwrap().revision + 1);
    assert_eq!(other.call::<RangeResponse>("KV/Range", all).unwrap().count, 1);
}

#[test]
fn a_put_that_cannot_be_admitted_before_its_deadline_is_refused_and_never_logged() {
    let cluster = start(1);
    let flood = |prefix: &str, timeout: &'static str| {
        let mut client = Client::of(&cluster, 0);
        client.0.metadata.insert("grpc-timeout", timeout.try_into().unwrap());
        let put = |number| {
            let (key, value) = (format!("{prefix}/{number}").into(), vec![0; 16 << 10].into());
            client.begin("etcdserverpb.KV/Put", PutRequest { key, value, ..Default::default() })
        };
        let calls = Vec::from_iter((0..200).map(put));
        let errors = calls.into_iter().filter_map(|call| RUNTIME.block_on(call.0).unwrap().err());
        let refused = errors.inspect(|error| assert_eq!(*error, Error::TOO_MANY_REQUESTS)).count();
        let (key, range_end) = (format!("{prefix}/").into(), format!("{prefix}0").into());
        let all = RangeRequest { key, range_end, count_only: true, ..Default::default() };
        let stored: RangeResponse = Client::of(&cluster, 0).call("KV/Range", all).unwrap();
        assert_eq!(stored.count as usize + refused, 200);
        refused
    };
    assert_eq!(flood("patient", "1H"), 0);
    let mut floods = 0..;
    let is_refused = || (flood(&format!("hasty{}", floods.next()?), "1n") > 0).then_some(());
    wait_until("the member is overloaded", is_refused).unwrap();
}
