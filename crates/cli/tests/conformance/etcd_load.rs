//! etcd clients and one watcher. Revisions give the order that everything must fit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hedgerow_bench::etcd_client;
use hedgerow_etcd::proto::*;
use hedgerow_server::etcd::{Connection, Responses};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

const KEY: Bytes = Bytes::from_static(b"register");
const CLIENT_TIMEOUT: Duration = Duration::from_millis(1500);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// One that succeeded.
#[derive(Debug)]
struct Operation {
    called: Instant,
    returned: Instant,
    is_put: bool,
    revision: i64,
    value: Bytes,
}

pub(crate) struct EtcdLoad {
    connection: Connection,
    first: i64,
    watch: Responses<WatchResponse>,
    clients: Vec<JoinHandle<Vec<Operation>>>,
    is_done: Arc<AtomicBool>,
    runtime: Runtime,
}

async fn put(connection: &Connection, value: Bytes) -> Option<(i64, Bytes)> {
    let request = PutRequest { key: KEY, value: value.clone(), ..Default::default() };
    let Done { header } = connection.call("etcdserverpb.KV/Put", &request).await.ok()?;
    Some((header?.revision, value))
}

async fn get(connection: &Connection) -> Option<(i64, Bytes)> {
    let request = RangeRequest { key: KEY, ..Default::default() };
    let found: RangeResponse = connection.call("etcdserverpb.KV/Range", &request).await.ok()?;
    Some((found.header?.revision, found.kvs[0].value.clone()))
}

async fn run_client(port: u16, is_done: Arc<AtomicBool>) -> Vec<Operation> {
    let (mut operations, mut connection) = (Vec::new(), None);
    for number in (0u64..).take_while(|_| !is_done.load(Ordering::SeqCst)) {
        let (called, is_put) = (Instant::now(), number % 2 == 0);
        let call = async {
            let open = match connection.take() {
                Some(open) => open,
                None => etcd_client(port).await.ok()?,
            };
            let value = format!("{port} {number}").into();
            let outcome = if is_put { put(&open, value).await } else { get(&open).await };
            outcome.inspect(|_| connection = Some(open))
        };
        match tokio::time::timeout(CLIENT_TIMEOUT, call).await {
            Ok(Some((revision, value))) => operations.push(Operation {
                called,
                returned: Instant::now(),
                is_put,
                revision,
                value,
            }),
            _ => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
    operations
}

impl EtcdLoad {
    /// The first member must keep running.
    pub(crate) fn start(ports: &[u16]) -> Self {
        let (runtime, is_done) = (Runtime::new().unwrap(), Arc::<AtomicBool>::default());
        let connection = runtime.block_on(etcd_client(ports[0])).unwrap();
        let (first, _) = runtime.block_on(put(&connection, "first".into())).unwrap();
        let terms = WatchCreate { key: KEY, start_revision: first, ..Default::default() };
        let request = WatchRequest { request: Some(watch_request::Request::CreateRequest(terms)) };
        let watch = connection.stream::<WatchResponse>("etcdserverpb.Watch/Watch", [&request]);
        let mut watch = runtime.block_on(watch).unwrap();
        assert!(runtime.block_on(watch.next()).unwrap().unwrap().created);
        let clients = ports.iter().map(|&port| runtime.spawn(run_client(port, is_done.clone())));
        Self { connection, first, watch, clients: clients.collect(), is_done, runtime }
    }

    /// Returns how many operations succeeded, and compacts their history away.
    pub(crate) fn check(self) -> usize {
        let Self { connection, first, mut watch, clients, is_done, runtime } = self;
        is_done.store(true, Ordering::SeqCst);
        let operations = clients.into_iter().flat_map(|client| runtime.block_on(client).unwrap());
        let mut operations = Vec::from_iter(operations);
        let (last, _) = runtime.block_on(put(&connection, "last".into())).unwrap();
        let mut values = BTreeMap::new();
        while !values.contains_key(&last) {
            for event in runtime.block_on(watch.next()).unwrap().unwrap().events {
                let KeyValue { mod_revision, value, .. } = event.kv.unwrap();
                assert_eq!(mod_revision, first + values.len() as i64, "the watch has a gap");
                values.insert(mod_revision, value);
            }
        }
        operations.sort_by_key(|it| (it.revision, !it.is_put, it.called));
        let mut latest_call = None;
        for operation in &operations {
            assert_eq!(values[&operation.revision], operation.value, "{operation:?}");
            assert!(latest_call < Some(operation.returned), "{operation:?} is out of order");
            latest_call = latest_call.max(Some(operation.called));
        }
        let compaction = RevisionRequest { revision: last };
        runtime.block_on(connection.call::<Done>("etcdserverpb.KV/Compact", &compaction)).unwrap();
        operations.len()
    }
}
