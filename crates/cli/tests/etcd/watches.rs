//! etcd's promises for watches, under random kills, freezes, partitions and compactions: events are ordered, unique
//! and whole, a watch resumes on any member, and a notice of progress is true.
//!
//! Each write also puts a key of its own that says what it did. So one read at the end gives the true history, with
//! the writes whose outcome no client has learned, and without any watch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hedgerow_etcd::proto::request_op::Request::{RequestDeleteRange, RequestPut};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::*;

const KEYS: [&str; 6] = ["k/a1", "k/a2", "k/a3", "k/b1", "k/b2", "k/c"];
const WATCHED_PREFIXES: [&str; 6] = ["k/", "k/", "k/a", "k/b", "k/a1", "k/c"];

/// After this long a client tries another member. Nothing fails if that is too soon.
const PATIENCE: Duration = Duration::from_millis(300);
const FAULTS: usize = 12;
const WRITES_PER_FAULT: i64 = 150;

/// One event. A deletion has no value.
#[derive(Clone, Debug, PartialEq)]
struct Change {
    revision: i64,
    key: String,
    value: Option<String>,
}

/// One response that a watcher has got.
#[derive(Clone, Debug)]
enum Sighting {
    Events(Vec<Change>),
    Progress(i64),
    Compacted(i64),
}

/// What the clients and the test tell each other.
#[derive(Default)]
struct Shared {
    ports: Vec<u16>,
    acknowledged: AtomicI64,
    /// The last revision, once there is one. Writers stop as soon as it is not zero.
    end: AtomicI64,
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

/// Puts or deletes some keys, and notes that as `+KEY` and `-KEY` under the write's `name`.
fn random_write(name: &str, rng: &mut ChaCha8Rng) -> TxnRequest {
    let put = |key: String, value: String| {
        RequestPut(PutRequest { key: key.into(), value: value.into(), ..Default::default() })
    };
    let (mut steps, mut note) = (Vec::new(), String::new());
    for key in KEYS {
        match rng.random_range(0..10) {
            0..2 => {
                steps.push(put(key.into(), name.into()));
                note += &format!("+{key} ");
            }
            2 => {
                steps.push(RequestDeleteRange(DeleteRequest {
                    key: key.into(),
                    ..Default::default()
                }));
                note += &format!("-{key} ");
            }
            _ => {}
        }
    }
    steps.push(put(format!("writes/{name}"), note));
    TxnRequest {
        success: steps.into_iter().map(|it| RequestOp { request: Some(it) }).collect(),
        ..Default::default()
    }
}

async fn write(shared: Arc<Shared>, member: usize, mut rng: ChaCha8Rng) {
    let mut names = (0..).map(|number| format!("{member}.{number}"));
    while shared.end.load(SeqCst) == 0 {
        sleep(Duration::from_millis(10)).await;
        let Ok(connection) = etcd_client(shared.ports[member]).await else { continue };
        while shared.end.load(SeqCst) == 0 {
            let txn = random_write(&names.next().unwrap(), &mut rng);
            let call = connection.call::<Done>("etcdserverpb.KV/Txn", &txn);
            let Ok(Ok(Done { header })) = timeout(PATIENCE, call).await else { break };
            shared.acknowledged.fetch_max(header.unwrap().revision, SeqCst);
        }
    }
}

/// A client that goes from member to member, and each time resumes after the last revision that it was told of.
struct Watcher {
    prefix: &'static str,
    next: i64,
    sightings: Vec<Sighting>,
    rng: ChaCha8Rng,
}

impl Watcher {
    async fn run(mut self, shared: Arc<Shared>) -> Self {
        while !(1..self.next).contains(&shared.end.load(SeqCst)) {
            // It falls behind meanwhile, at times beyond a compaction.
            sleep(Duration::from_millis(self.rng.random_range(0..150))).await;
            let port = shared.ports[self.rng.random_range(0..3)];
            self.watch_for_a_while(port).await;
        }
        self
    }

    async fn watch_for_a_while(&mut self, port: u16) -> Option<()> {
        let request = |it| WatchRequest { request: Some(it) };
        let (key, range_end) =
            (self.prefix.into(), hedgerow_etcd::end_of_prefix(self.prefix.as_bytes()).into());
        let terms = WatchCreate { key, range_end, start_revision: self.next, ..Default::default() };
        let (connection, create) =
            (etcd_client(port).await.ok()?, request(watch_request::Request::CreateRequest(terms)));
        let opening = connection.converse::<WatchResponse>("etcdserverpb.Watch/Watch", &create);
        let (mut requests, mut responses) = timeout(PATIENCE, opening).await.ok()?.ok()?;
        for turn in 0..self.rng.random_range(3..80) {
            if turn == 0 || self.rng.random_bool(0.2) {
                requests.send(&request(watch_request::Request::ProgressRequest(Empty {}))).ok()?;
            }
            let response = timeout(PATIENCE, responses.next()).await.ok()?.ok()??;
            let change = |event: &Event| {
                let kv = event.kv.as_ref().unwrap();
                let value = (event.r#type() == event::Kind::Put).then(|| text_of(&kv.value));
                Change { revision: kv.mod_revision, key: text_of(&kv.key), value }
            };
            let changes = Vec::from_iter(response.events.iter().map(change));
            let revision = response.header.unwrap().revision;
            let (sighting, next) = match changes.last().map(|last| last.revision) {
                _ if response.canceled => {
                    (Sighting::Compacted(response.compact_revision), response.compact_revision)
                }
                _ if response.created => continue,
                Some(last) => (Sighting::Events(changes), last + 1),
                None => (Sighting::Progress(revision), revision + 1),
            };
            self.sightings.push(sighting);
            self.next = next;
            (!response.canceled).then_some(())?;
        }
        Some(())
    }
}

/// Every event up to the revision `end`, from the writes' notes.
fn true_history(client: &Client, end: i64) -> Vec<Change> {
    let notes =
        RangeRequest { key: "writes/".into(), range_end: "writes0".into(), ..Default::default() };
    let notes = client.call::<RangeResponse>("KV/Range", notes).unwrap().kvs;
    let notes = BTreeMap::from_iter(notes.into_iter().map(|kv| (kv.mod_revision, kv)));
    assert!(notes.range(..end).map(|it| *it.0).eq(2..end), "each revision is one write's");
    let (mut exists, mut history) = (BTreeMap::new(), Vec::new());
    for (&revision, KeyValue { key: name, value: note, .. }) in &notes {
        for (sign, key) in text_of(note).split_whitespace().map(|step| step.split_at(1)) {
            let value = (sign == "+").then(|| text_of(&name["writes/".len()..]));
            if exists.insert(key.to_owned(), value.is_some()) == Some(true) || value.is_some() {
                history.push(Change { revision, key: key.into(), value });
            }
        }
    }
    history
}

fn check(sightings: &[Sighting], due: &[Change], compactions: &[i64]) -> Result<(), String> {
    let mut next = 2;
    for sighting in sightings {
        let due_through = |last| {
            Vec::from_iter(due.iter().filter(|it| (next..=last).contains(&it.revision)).cloned())
        };
        next = match *sighting {
            Sighting::Events(ref changes)
                if *changes == due_through(changes[changes.len() - 1].revision) =>
            {
                changes[changes.len() - 1].revision + 1
            }
            Sighting::Progress(revision)
                if revision + 1 >= next && due_through(revision).is_empty() =>
            {
                revision + 1
            }
            Sighting::Compacted(revision) if revision > next && compactions.contains(&revision) => {
                revision
            }
            _ => return Err(format!("at revision {next}, {sighting:?} breaks a promise")),
        };
    }
    Ok(())
}

/// Does random harm, while enough is written to be sure that the clients have met it. Returns where it has compacted.
fn inflict_faults(
    cluster: &mut Cluster,
    network: &Network,
    shared: &Shared,
    rng: &mut ChaCha8Rng,
) -> Vec<i64> {
    let await_writes = || {
        let goal = shared.acknowledged.load(SeqCst) + WRITES_PER_FAULT;
        wait_until("writes go on", || (shared.acknowledged.load(SeqCst) >= goal).then_some(()))
            .unwrap();
    };
    let mut compactions = Vec::new();
    for fault in 0..FAULTS {
        let victim = rng.random_range(0..3);
        match fault % 3 {
            0 => cluster.processes[victim] = None,
            1 => network.shape(|from, to| Shape {
                is_cut: from == victim || to == victim,
                ..Shape::default()
            }),
            _ => cluster.process(victim).signal(Signal::STOP).unwrap(),
        }
        await_writes();
        let revision = shared.acknowledged.load(SeqCst) - rng.random_range(0..WRITES_PER_FAULT);
        compactions.push(revision);
        // It may take effect although it fails.
        _ = Client::of(cluster, (victim + 1) % 3)
            .call::<Done>("KV/Compact", RevisionRequest { revision });
        network.shape(|_, _| Shape::default());
        match &cluster.processes[victim] {
            Some(process) => process.signal(Signal::CONT).unwrap(),
            None => cluster.restart(victim).unwrap(),
        }
        network.register(victim, cluster.process(victim).id());
        cluster.wait_until_ready(victim).unwrap();
        await_writes();
    }
    compactions
}

#[test]
fn watchers_get_every_event_once_and_in_order_through_kills_partitions_and_compactions() {
    let seed = std::env::var("HEDGEROW_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (network, mut rng) = (Network::start(3).unwrap(), ChaCha8Rng::seed_from_u64(seed));
    let mut cluster =
        Cluster::start_with(BINARY.as_ref(), 3, Some(&network), Engine::default()).unwrap();
    let shared = Arc::new(Shared { ports: cluster.etcd_ports.clone(), ..Shared::default() });
    let writers = [0, 1, 2]
        .map(|member| RUNTIME.spawn(write(shared.clone(), member, ChaCha8Rng::from_rng(&mut rng))));
    let watchers = WATCHED_PREFIXES.map(|prefix| {
        let watcher =
            Watcher { prefix, next: 2, sightings: Vec::new(), rng: ChaCha8Rng::from_rng(&mut rng) };
        RUNTIME.spawn(watcher.run(shared.clone()))
    });
    let compactions = inflict_faults(&mut cluster, &network, &shared, &mut rng);
    shared.end.store(-1, SeqCst);
    writers.into_iter().for_each(|writer| RUNTIME.block_on(writer).unwrap());
    let client = Client::of(&cluster, 0);
    let end = client.put("end", "").unwrap();
    shared.end.store(end, SeqCst);
    wait_until("the watchers have come to the end", || {
        watchers.iter().all(|it| it.is_finished()).then_some(())
    })
    .unwrap();

    let history = true_history(&client, end);
    for watcher in watchers {
        let Watcher { prefix, sightings, .. } = RUNTIME.block_on(watcher).unwrap();
        let due = Vec::from_iter(history.iter().filter(|it| it.key.starts_with(prefix)).cloned());
        assert_eq!(check(&sightings, &due, &compactions), Ok(()), "{prefix}, with seed {seed}");
        assert!(
            sightings.iter().any(|it| matches!(it, Sighting::Events(_))),
            "{prefix} has seen nothing"
        );
    }
}

#[test]
fn the_check_of_watches_finds_each_broken_promise() {
    use Sighting::*;

    let change = |revision, key: &str| Change { revision, key: key.into(), value: None };
    let due = [change(2, "a"), change(2, "b"), change(4, "a"), change(6, "a")];
    let events = |places: &[usize]| Events(places.iter().map(|&at| due[at].clone()).collect());
    let kept = [events(&[0, 1]), Progress(3), Compacted(5), events(&[3])];
    assert_eq!(check(&kept, &due, &[5]), Ok(()));
    for (broken, sightings) in [
        ("a gap", vec![events(&[0, 1]), events(&[3])]),
        ("a repetition", vec![events(&[0, 1, 2]), events(&[2])]),
        ("disorder", vec![events(&[1, 0])]),
        ("half a revision", vec![events(&[0]), events(&[1])]),
        ("early progress", vec![events(&[0, 1]), Progress(4)]),
        ("progress that goes back", vec![events(&[0, 1, 2]), Progress(3)]),
        ("a compaction that never was", vec![Compacted(4)]),
    ] {
        assert!(check(&sightings, &due, &[5]).is_err(), "{broken}");
    }
}
