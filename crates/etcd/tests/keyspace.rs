//! The keyspace and the hub, without a cluster.

use std::sync::Arc;

use bytes::Bytes;
use hedgerow::{Context, LogTime, Request, StateMachine};
use hedgerow_disk::MemoryDirectory;
use hedgerow_etcd::proto::*;
use hedgerow_etcd::{Caller, Error, Hub, Keyspace, Op, Order, StreamId, open_reply};
use hedgerow_store::{Checkpointer, Options};
use prost::Message;

struct Server {
    keyspace: Keyspace,
    store: Checkpointer,
    cluster: u64,
    millis: u64,
}

fn order(cluster: u64, op: Op, request: &impl Message) -> Request {
    Order { cluster, op, caller: Caller::default() }.with(&request.encode_to_vec())
}

fn everything() -> (Bytes, Bytes) {
    (vec![0].into(), vec![0].into())
}

impl Server {
    fn new() -> Self {
        let mut options = Options::default();
        options.hash_key = Some([7; 16]);
        let store = Checkpointer::open(Arc::new(MemoryDirectory::default()), &options).unwrap();
        let mut keyspace = Keyspace::default();
        keyspace.tables().into_iter().for_each(|(name, it)| *it = store.latest().table(name));
        Self { keyspace, store, cluster: 1, millis: 1_000_000 }
    }

    fn pass(&mut self, millis: u64) -> LogTime {
        self.millis += millis;
        self.keyspace.advance(LogTime::from_micros(self.millis * 1000));
        LogTime::from_micros(self.millis * 1000)
    }

    fn call<T: Message + Default>(&mut self, op: Op, request: &impl Message) -> Result<T, Error> {
        let now = self.pass(0);
        let reply = match order(self.cluster, op, request) {
            Request::Command(it) => self.keyspace.apply(&it, &mut Context::new(now, [7; 32])),
            Request::Query(it) => self.keyspace.query(&it, now),
            _ => unreachable!(),
        };
        Ok(T::decode(open_reply(reply)?)?)
    }

    fn run(&mut self, op: Op, request: &impl Message) -> i64 {
        self.call::<Done>(op, request).unwrap().header.unwrap().revision
    }

    fn put(&mut self, key: impl ToString, lease: i64) -> i64 {
        let (key, value) = (key.to_string().into(), "value".into());
        self.run(Op::Put, &PutRequest { key, value, lease, ..Default::default() })
    }

    fn count(&mut self, revision: i64) -> Result<i64, Error> {
        let (key, range_end) = everything();
        let request = RangeRequest { key, range_end, revision, limit: 1, ..Default::default() };
        self.call(Op::Range, &request).map(|it: RangeResponse| it.count)
    }

    fn compact(&mut self) {
        self.run(Op::Compact, &RevisionRequest { revision: self.keyspace.revision() });
    }

    fn settle(&mut self) {
        while self.keyspace.next_deadline().is_some() {
            self.pass(1000);
        }
    }

    /// Goes on with nothing but a checkpoint, and returns how many records that has.
    fn restart(&mut self) -> u64 {
        let changes = self.store.latest().freeze(self.keyspace.tables());
        self.store.save(&changes, &mut self.keyspace.snapshot(), 1).unwrap();
        let saved = self.store.latest();
        self.keyspace = Keyspace::default();
        self.keyspace.restore(&mut saved.note()).unwrap();
        self.keyspace.tables().into_iter().for_each(|(name, table)| *table = saved.table(name));
        saved.tables().map(|(_, keys)| keys).sum()
    }

    fn feed(&mut self, hub: &mut Hub) {
        while let Some(request) =
            hub.live_page(self.keyspace.revision()).or_else(|| hub.past_page())
        {
            hub.on_page(request, &self.call(Op::Page, &request).unwrap());
        }
    }

    fn watch(&mut self, hub: &mut Hub, stream: StreamId, terms: WatchCreate) {
        let (key, range_end) =
            if terms.key.is_empty() { everything() } else { (terms.key, terms.range_end) };
        hub.create(stream, WatchCreate { key, range_end, ..terms }, Ok(self.keyspace.revision()));
        assert!(take(hub, stream).last().unwrap().created);
    }
}

fn take(hub: &mut Hub, stream: StreamId) -> Vec<WatchResponse> {
    std::iter::from_fn(|| hub.take(stream))
        .map(|it| WatchResponse::decode(&it[..]).unwrap())
        .collect()
}

fn revisions(response: &WatchResponse) -> impl Iterator<Item = i64> {
    response.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision)
}

#[test]
fn compaction_gives_all_the_space_back_by_itself() {
    let mut server = Server::new();
    server.run(Op::LeaseGrant, &GrantRequest { ttl: 5, id: -1 });
    let full = (0..9000).map(|it| server.put(it % 3000, -i64::from(it % 7 == 0))).last().unwrap();
    let (key, range_end) = everything();
    server.run(Op::DeleteRange, &DeleteRequest { key, range_end, prev_kv: false });
    assert_eq!([full - 8000, full, 0].map(|it| server.count(it)), [Ok(1000), Ok(3000), Ok(0)]);
    server.compact();
    assert_eq!(server.count(full), Err(Error::COMPACTED));
    server.restart();
    server.settle();
    assert_eq!(server.keyspace.used_bytes(), 0);
    server.put("last", 0);
    server.compact();
    server.settle();
    assert_eq!((server.restart(), server.count(0)), (2, Ok(1)), "an event and its head");
}

#[test]
fn a_stream_that_is_not_read_costs_little_and_misses_nothing_unawares() {
    for compacts in [false, true] {
        let (mut server, mut hub) = (Server::new(), Hub::default());
        let (stream, quick) = (hub.open().0, hub.open().0);
        (0..4).for_each(|_| server.watch(&mut hub, stream, WatchCreate::default()));
        server.watch(&mut hub, quick, WatchCreate::default());
        let mut seen = 0;
        for round in 0..200 {
            (0..1000).for_each(|key| _ = server.put(key, 0));
            if compacts && round == 150 {
                server.compact();
            }
            server.feed(&mut hub);
            seen += take(&mut hub, quick).iter().flat_map(revisions).count();
        }
        assert_eq!(seen, 200_000, "the quick one is neither delayed nor overtaken");
        let (mut next, mut cancelled) = ([2; 4], 0);
        while let responses @ [_, ..] = &take(&mut hub, stream)[..] {
            assert!(responses.iter().map(Message::encoded_len).sum::<usize>() < 2 << 20);
            for response in responses {
                let next = &mut next[response.watch_id as usize];
                revisions(response).for_each(|it| assert_eq!(it, std::mem::replace(next, it + 1)));
                cancelled += i32::from(response.canceled && response.compact_revision > *next);
            }
            server.feed(&mut hub);
        }
        assert!(if compacts { cancelled == 4 } else { next == [200_002; 4] }, "{next:?}");
    }
}

#[test]
fn progress_comes_after_every_earlier_event_and_to_an_idle_watcher_too() {
    let (mut server, mut hub) = (Server::new(), Hub::default());
    (0..3000).for_each(|_| _ = server.put("busy", 0));
    for (key, events) in [("busy", 3000), ("idle", 0)] {
        let stream = hub.open().0;
        server.watch(
            &mut hub,
            stream,
            WatchCreate { key: key.into(), start_revision: 2, ..Default::default() },
        );
        hub.request_progress(stream, 3001);
        server.feed(&mut hub);
        let responses = take(&mut hub, stream);
        let (notice, before) = responses.split_last().unwrap();
        assert_eq!((notice.watch_id, notice.header.unwrap().revision), (-1, 3001));
        assert!(before.iter().flat_map(revisions).eq(2..2 + events));
    }
}

#[test]
fn a_watcher_of_the_future_holds_progress_back_only_while_it_lasts() {
    let (mut server, mut hub) = (Server::new(), Hub::default());
    let stream = hub.open().0;
    server.watch(&mut hub, stream, WatchCreate { start_revision: 1 << 50, ..Default::default() });
    hub.request_progress(stream, 1);
    assert_eq!(take(&mut hub, stream), []);
    hub.cancel(stream, 0);
    assert_eq!(take(&mut hub, stream).last().unwrap().watch_id, -1);
}

#[test]
fn a_small_transaction_cannot_take_unbounded_time() {
    use request_op::Request::*;
    let ops = |count, make: &dyn Fn(usize) -> request_op::Request| {
        Vec::from_iter((0..count).map(|it| RequestOp { request: Some(make(it)) }))
    };
    let nest = |success, failure| RequestTxn(TxnRequest { compare: vec![], success, failure });
    let many = |make: &dyn Fn(usize) -> request_op::Request| {
        ops(60, &|outer| nest(ops(60, &|inner| make(60 * outer + inner)), vec![]))
    };
    let (key, range_end) = everything();
    let puts =
        many(&|it| RequestPut(PutRequest { key: it.to_string().into(), ..Default::default() }));
    let deletes = many(&|_| {
        RequestDeleteRange(DeleteRequest {
            key: key.clone(),
            range_end: range_end.clone(),
            prev_kv: false,
        })
    });
    let mut server = Server::new();
    let txn = TxnRequest {
        success: ops(1, &|_| nest(puts.clone(), deletes.clone())),
        ..Default::default()
    };
    assert_eq!(server.call::<Done>(Op::Txn, &txn), Err(Error::TOO_MANY_OPS));

    (0..5000).for_each(|_| _ = server.put("hot", 0));
    let success = many(&|_| {
        RequestRange(RangeRequest { key: "hot".into(), revision: 2, ..Default::default() })
    });
    assert_eq!(
        server.call::<Done>(Op::Txn, &TxnRequest { success, ..Default::default() }),
        Err(Error::TOO_MUCH_WORK)
    );
}

#[test]
fn a_large_revision_comes_in_fragments_to_those_that_ask() {
    let (mut server, mut hub) = (Server::new(), Hub::default());
    for key in ["a", "b", "c"] {
        server.run(
            Op::Put,
            &PutRequest { key: key.into(), value: vec![0; 1 << 20].into(), ..Default::default() },
        );
    }
    let streams = [false, true].map(|fragment| {
        let stream = hub.open().0;
        server.watch(
            &mut hub,
            stream,
            WatchCreate { fragment, prev_kv: true, ..Default::default() },
        );
        stream
    });
    let (key, range_end) = everything();
    server.run(Op::DeleteRange, &DeleteRequest { key, range_end, prev_kv: false });
    server.feed(&mut hub);
    let shapes = streams.map(|it| {
        Vec::from_iter(take(&mut hub, it).iter().map(|it| (it.events.len(), it.fragment)))
    });
    assert_eq!(shapes, [vec![(3, false)], vec![(1, true), (1, true), (1, false)]]);
}

#[test]
fn in_another_cluster_nothing_is_read_until_the_revision_has_jumped() {
    let mut server = Server::new();
    let old = server.put("key", 0);
    server.cluster = 2;
    assert_eq!(server.count(0), Err(Error::RESTORED));
    assert!(server.put("other", 0) > 1_000_000_000);
    server.settle();
    assert_eq!([old, 0].map(|it| server.count(it)), [Err(Error::COMPACTED), Ok(2)]);
}

#[test]
fn the_logged_and_stored_forms_are_pinned() {
    let mut server = Server::new();
    server.run(Op::LeaseGrant, &GrantRequest { ttl: 5, id: 9 });
    server.run(Op::RoleAdd, &Named { name: "role".into() });
    let perm = Some(Permission { perm_type: 2, key: "p".into(), range_end: "q".into() });
    server.run(Op::RoleGrantPermission, &PermissionGrant { name: "role".into(), perm });
    server.run(Op::UserAdd, &Login { name: "user".into(), password: "hash".into() });
    server.run(Op::UserGrantRole, &RoleGrant { user: "user".into(), role: "role".into() });
    server.run(
        Op::Announce,
        &Member { id: 3, client_ur_ls: vec!["url".into()], ..Default::default() },
    );
    [("a", 0), ("a", 9), ("b", 0)].into_iter().for_each(|(key, lease)| _ = server.put(key, lease));
    server.run(Op::DeleteRange, &DeleteRequest { key: "b".into(), ..Default::default() });
    server.run(Op::Import, &ImportRequest { revision: 70, kvs: vec![] });
    let Request::Command(command) =
        order(1, Op::Import, &ImportRequest { revision: 7, kvs: vec![] })
    else {
        panic!()
    };
    let mut listing =
        format!("{}\n{}\n", hex::encode(command), hex::encode(server.keyspace.digest()));
    for (name, table) in server.keyspace.tables() {
        for (key, value) in table.scan(0..=u64::MAX).map(Result::unwrap) {
            listing += &format!("{name} {} {}\n", hex::encode(key), hex::encode(value));
        }
    }
    server.run(Op::UserAdd, &Login { name: "root".into(), password: "other".into() });
    server.run(Op::UserGrantRole, &RoleGrant { user: "root".into(), role: "root".into() });
    server.run(Op::AuthEnable, &());
    let (name, password_hash) = ("user".into(), "hash".into());
    server.run(Op::LogIn, &Session { name, password_hash, token_hash: vec![7; 16].into() });
    listing += &format!("{}\n", hex::encode(server.keyspace.digest()));
    assert_eq!(listing, include_str!("keyspace-1.txt"));
}
