//! The calls that Kubernetes' API servers make, with their keys.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use hedgerow_etcd::proto::request_op::Request;
use hedgerow_etcd::proto::{
    Compare, DeleteRequest, Done, Empty, PutRequest, RangeRequest, RangeResponse, RequestOp,
    RevisionRequest, TxnRequest, TxnResponse, WatchCreate, WatchRequest, WatchResponse, compare,
    response_op, watch_request,
};
use hedgerow_etcd::{Code, Error, end_of_prefix};
use hedgerow_server::etcd::Connection;
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};

use super::etcd::etcd_client;
use crate::statistics::millis;

const PODS: &str = "/registry/pods/";
const LEASES: &str = "/registry/leases/";
const OBJECT: Bytes = Bytes::from_static(&[b'x'; 1024]);
const PODS_PER_NAMESPACE: u64 = 1000;

const LOADERS: u64 = 12;
const PUTS_PER_LOAD: u64 = 100;
const KUBELETS_AT_ONCE: u64 = 999;
const LISTERS: usize = 3;
const PAGE_OBJECTS: i64 = 500;

/// A watch cache asks this often while a consistent list waits for it.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The time between two calls, which do not wait for each other.
#[derive(Clone, Copy)]
pub(crate) struct Pace(pub(crate) Duration);

/// A connection to each member, which calls take in turn, as the Go client has them do.
#[derive(Clone)]
pub(crate) struct ApiServers {
    connections: Arc<[Connection]>,
    pods: u64,
    /// The revision of each node's lease, as far as it is known.
    leases: Arc<[AtomicI64]>,
}

/// The watches of all pods and all leases, on each member.
pub(crate) struct Watches {
    tasks: JoinSet<anyhow::Result<()>>,
    progress_times: Arc<Mutex<Vec<f64>>>,
}

/// Names end at random, so a new pod lands anywhere in its namespace.
fn pod_key(number: u64, suffix: u32) -> Bytes {
    format!("{PODS}namespace-{:05}/pod-{number:08}-{suffix:05x}", number / PODS_PER_NAMESPACE)
        .into()
}

fn lease_key(node: u64) -> Bytes {
    format!("{LEASES}kube-node-lease/node-{node:06}").into()
}

fn steps(requests: impl IntoIterator<Item = Request>) -> Vec<RequestOp> {
    requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect()
}

fn put(key: Bytes) -> Request {
    Request::RequestPut(PutRequest { key, value: OBJECT, ..Default::default() })
}

/// Does `change` if the key is at that revision, and otherwise reads it.
fn guarded(key: Bytes, mod_revision: i64, change: Request) -> TxnRequest {
    let target = compare::Target::Mod.into();
    TxnRequest {
        compare: vec![Compare { target, key: key.clone(), mod_revision, ..Default::default() }],
        success: steps([change]),
        failure: steps([Request::RequestRange(RangeRequest { key, ..Default::default() })]),
        ..Default::default()
    }
}

async fn all<T: 'static>(tasks: JoinSet<anyhow::Result<T>>) -> anyhow::Result<Vec<T>> {
    tasks.join_all().await.into_iter().collect()
}

impl ApiServers {
    pub(crate) async fn connect(ports: &[u16], pods: u64, nodes: u64) -> anyhow::Result<Self> {
        let mut connections = Vec::new();
        for &port in ports {
            connections.push(etcd_client(port).await?);
        }
        Ok(Self {
            connections: connections.into(),
            pods,
            leases: (0..nodes).map(|_| 0.into()).collect(),
        })
    }

    fn connection(&self, turn: u64) -> &Connection {
        &self.connections[turn as usize % self.connections.len()]
    }

    /// It tries again after a refusal for overload or a change of leader, as an API server's client would.
    async fn insist<T: Message + Default>(
        &self,
        turn: u64,
        method: &str,
        request: &impl Message,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + Duration::from_mins(2);
        loop {
            match self.connection(turn).call(method, request).await {
                Err(error)
                    if [Code::UNAVAILABLE, Code::RESOURCE_EXHAUSTED].contains(&error.code)
                        && Instant::now() < deadline =>
                {
                    sleep(Duration::from_millis(100)).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn txn(&self, turn: u64, txn: &TxnRequest) -> anyhow::Result<TxnResponse> {
        self.insist(turn, "etcdserverpb.KV/Txn", txn).await.context("a transaction has failed")
    }

    /// Puts all pods and leases, and returns how many that was a second.
    pub(crate) async fn load(&self) -> anyhow::Result<f64> {
        let (began, total) = (Instant::now(), self.pods + self.leases.len() as u64);
        let load = async |servers: Self, loader: u64, total: u64| {
            for first in (loader * PUTS_PER_LOAD..total).step_by((LOADERS * PUTS_PER_LOAD) as usize)
            {
                let numbers = first..total.min(first + PUTS_PER_LOAD);
                let key = |number: u64| {
                    number.checked_sub(servers.pods).map_or_else(|| pod_key(number, 0), lease_key)
                };
                let txn = TxnRequest {
                    success: steps(numbers.clone().map(key).map(put)),
                    ..Default::default()
                };
                let revision = servers.txn(loader, &txn).await?.header.unwrap_or_default().revision;
                let nodes = numbers.filter_map(|number| number.checked_sub(servers.pods));
                nodes.for_each(|node| servers.leases[node as usize].store(revision, Relaxed));
            }
            Ok(())
        };
        all((0..LOADERS).map(|loader| load(self.clone(), loader, total)).collect()).await?;
        Ok(total as f64 / began.elapsed().as_secs_f64())
    }

    /// Returns whether the lease was as it was known. If not, it is known now.
    async fn update_lease(&self, node: u64) -> anyhow::Result<bool> {
        let (key, known) = (lease_key(node), &self.leases[node as usize]);
        let done = self.txn(node, &guarded(key.clone(), known.load(Relaxed), put(key))).await?;
        let revision = match done.responses.first().and_then(|it| it.response.as_ref()) {
            Some(response_op::Response::ResponseRange(found)) => {
                found.kvs.first().context("a lease is gone")?.mod_revision
            }
            _ => done.header.unwrap_or_default().revision,
        };
        known.store(revision, Relaxed);
        Ok(done.succeeded)
    }

    /// Has the nodes renew their leases as fast as they can, and returns how many did a second.
    pub(crate) async fn update_leases(&self, span: Duration) -> anyhow::Result<f64> {
        let began = Instant::now();
        let renew = async |servers: Self, first: u64, end: Instant| {
            let nodes =
                (first..servers.leases.len() as u64).step_by(KUBELETS_AT_ONCE as usize).cycle();
            let mut updates = 0;
            for node in nodes.take_while(move |_| Instant::now() < end) {
                updates += u64::from(servers.update_lease(node).await?);
            }
            Ok(updates)
        };
        let updates = all((0..KUBELETS_AT_ONCE)
            .map(|first| renew(self.clone(), first, began + span))
            .collect())
        .await?;
        Ok(updates.iter().sum::<u64>() as f64 / began.elapsed().as_secs_f64())
    }

    /// Creates pods and deletes them again, and returns the milliseconds that each creation took.
    pub(crate) async fn churn_pods(
        &self,
        Pace(pause): Pace,
        span: Duration,
    ) -> anyhow::Result<Vec<f64>> {
        let replace = async |servers: Self, turn: u64| {
            let key = pod_key(rand::random_range(0..servers.pods), rand::random_range(1..1 << 20));
            let began = Instant::now();
            let created = servers.txn(turn, &guarded(key.clone(), 0, put(key.clone()))).await?;
            let time = millis(began.elapsed());
            let delete = Request::RequestDeleteRange(DeleteRequest {
                key: key.clone(),
                ..Default::default()
            });
            servers
                .txn(turn + 1, &guarded(key, created.header.unwrap_or_default().revision, delete))
                .await?;
            Ok(time)
        };
        let (mut ticks, mut calls) = (interval(pause), JoinSet::new());
        for turn in 0..span.div_duration_f64(pause) as u64 {
            ticks.tick().await;
            calls.spawn(replace(self.clone(), turn));
        }
        all(calls).await
    }

    /// Lists all pods in pages at one revision, again and again. Returns how many came a second.
    pub(crate) async fn list_pods(&self, span: Duration) -> anyhow::Result<f64> {
        let began = Instant::now();
        let list = async |servers: Self, first_turn: u64, end: Instant| {
            let range_end = end_of_prefix(PODS.as_bytes()).into();
            let first = RangeRequest {
                key: PODS.into(),
                range_end,
                limit: PAGE_OBJECTS,
                ..Default::default()
            };
            let (mut page, mut listed, mut remaining) = (first.clone(), 0, None);
            for turn in (first_turn..).take_while(move |_| Instant::now() < end) {
                let found: RangeResponse = servers
                    .insist(turn, "etcdserverpb.KV/Range", &page)
                    .await
                    .context("a list has failed")?;
                ensure!(remaining.is_none_or(|it| it == found.count), "a page has the wrong count");
                listed += found.kvs.len();
                remaining = found.more.then_some(found.count - PAGE_OBJECTS);
                page = match found.kvs.last().filter(|_| found.more) {
                    Some(last) => {
                        let revision = if page.revision > 0 {
                            page.revision
                        } else {
                            found.header.unwrap_or_default().revision
                        };
                        RangeRequest {
                            key: [&last.key[..], &[0]].concat().into(),
                            revision,
                            ..page
                        }
                    }
                    None => first.clone(),
                };
            }
            Ok(listed)
        };
        let listed =
            all((0..LISTERS as u64).map(|turn| list(self.clone(), turn, began + span)).collect())
                .await?;
        Ok(listed.iter().sum::<usize>() as f64 / began.elapsed().as_secs_f64())
    }

    /// Compacts to the last update of a lease, which is before any list that is under way.
    pub(crate) async fn compact(&self) -> anyhow::Result<()> {
        let revision = self.leases.iter().map(|it| it.load(Relaxed)).max().unwrap_or_default();
        match self.insist(0, "etcdserverpb.KV/Compact", &RevisionRequest { revision }).await {
            // An earlier try has run, though it timed out.
            Err(error) if error == Error::COMPACTED => Ok(()),
            outcome => outcome.map(|Done { .. }| ()).context("a compaction has failed"),
        }
    }

    pub(crate) async fn watch(&self) -> anyhow::Result<Watches> {
        let (mut tasks, progress_times) = (JoinSet::new(), Arc::<Mutex<Vec<f64>>>::default());
        let request = |it| WatchRequest { request: Some(it) };
        for (connection, prefix) in
            self.connections.iter().flat_map(|it| [(it, PODS), (it, LEASES)])
        {
            let range_end = end_of_prefix(prefix.as_bytes()).into();
            let terms =
                WatchCreate { key: prefix.into(), range_end, prev_kv: true, ..Default::default() };
            let create = request(watch_request::Request::CreateRequest(terms));
            let (mut requests, mut responses) =
                connection.converse::<WatchResponse>("etcdserverpb.Watch/Watch", &create).await?;
            let (times, mut ticks, mut asked_at) =
                (progress_times.clone(), interval(PROGRESS_INTERVAL), None);
            tasks.spawn(async move {
                loop {
                    tokio::select! {
                        now = ticks.tick() => {
                            // etcd ignores a request while the watcher is behind, so the time counts from the first.
                            asked_at.get_or_insert(now);
                            requests.send(&request(watch_request::Request::ProgressRequest(Empty {})))?;
                        }
                        response = responses.next() => {
                            let response = response?.filter(|it| !it.canceled).context("a watch has ended")?;
                            let answered = asked_at.take_if(|_| response.events.is_empty() && !response.created);
                            times.lock().expect("no holder panics").extend(answered.map(|at| millis(at.elapsed())));
                        }
                    }
                }
            });
        }
        Ok(Watches { tasks, progress_times })
    }
}

impl Watches {
    /// How many milliseconds each request for progress has taken, since the last call.
    pub(crate) fn take_progress_times(&self) -> Vec<f64> {
        std::mem::take(&mut self.progress_times.lock().expect("no holder panics"))
    }

    /// Fails if any has ended before.
    pub(crate) fn close(mut self) -> anyhow::Result<()> {
        self.tasks.try_join_next().map_or(Ok(()), |ended| ended?)
    }
}
