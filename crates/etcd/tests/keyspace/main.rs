//! The keyspace and the hub, without a cluster.

mod large_requests;
mod losses;
mod moving;
mod paging;
mod watch_memory;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_disk::MemoryDirectory;
use hedgerow_etcd::proto::permission::Kind;
use hedgerow_etcd::proto::*;
use hedgerow_etcd::{Caller, Command, Error, Hub, Keyspace, Op, StreamId, open_reply};
use hedgerow_machine::{Context, Environment, LogTime, Request, StateMachine, Version};
use hedgerow_store::{Checkpointer, Options};
use prost::Message;

struct Server {
    keyspace: Keyspace,
    store: Checkpointer,
    cluster: u64,
    millis: u64,
    caller: Caller,
    version: Version,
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
        let (caller, version) = (Caller::default(), Version::LATEST);
        Self { keyspace, store, cluster: 1, millis: 1_000_000, caller, version }
    }

    /// A batch comes at each deadline on the way, as in a cluster that has a quorum.
    fn pass(&mut self, millis: u64) -> LogTime {
        let mut environment = Environment::default();
        environment.version = self.version;
        self.keyspace.set_environment(environment);
        let mut now = LogTime::from_micros(self.millis * 1000);
        self.millis += millis;
        let end = LogTime::from_micros(self.millis * 1000);
        while let Some(due) = self.keyspace.next_deadline().filter(|&due| due.max(now) < end) {
            now = due.max(now.after(Duration::from_millis(100))).min(end);
            self.keyspace.advance(now);
        }
        self.keyspace.advance(end);
        end
    }

    fn command(&self, op: Op) -> Command {
        Command { cluster: self.cluster, op, caller: self.caller.clone() }
    }

    fn apply(&mut self, command: &[u8]) -> Vec<u8> {
        let mut context = Context::new(self.pass(0), [7; 32]).at_version(self.version);
        self.keyspace.apply(command, &mut context)
    }

    /// With authentication on, and the users `root`, `reader` and `writer`, whose roles have the
    /// same names and cover the key `key`. Nobody is logged in.
    fn with_users(version: Version) -> Self {
        let mut server = Self { version, ..Self::new() };
        for (name, kind) in [("root", Kind::Read), ("reader", Kind::Read), ("writer", Kind::Write)]
        {
            server.run(Op::UserAdd, &Login { name: name.into(), password: "hash".into() });
            server.run(Op::RoleAdd, &Named { name: name.into() });
            let perm =
                Permission { perm_type: kind.into(), key: "key".into(), ..Default::default() };
            server.run(
                Op::RoleGrantPermission,
                &PermissionGrant { name: name.into(), perm: Some(perm) },
            );
            server.run(Op::UserGrantRole, &RoleGrant { user: name.into(), role: name.into() });
        }
        server.run(Op::AuthEnable, &());
        server
    }

    /// Makes further calls with a new token of that user, which `number` tells from other tokens.
    fn log_in(&mut self, name: &str, number: u128) -> Caller {
        let token_hash = number.to_be_bytes().to_vec().into();
        self.run(
            Op::LogIn,
            &Session { name: name.into(), password_hash: "hash".into(), token_hash },
        );
        self.caller = Caller::with_token_hash(number.to_be_bytes());
        self.caller.clone()
    }

    fn attempt(&mut self, op: Op, request: &impl Message) -> Result<(), Error> {
        self.call(op, request)
    }

    fn call<T: Message + Default>(&mut self, op: Op, request: &impl Message) -> Result<T, Error> {
        loop {
            match self.call_once(op, request) {
                Err(error) if error == Error::BEING_DELETED => {}
                outcome => return outcome,
            }
        }
    }

    fn call_once<T: Message + Default>(
        &mut self,
        op: Op,
        request: &impl Message,
    ) -> Result<T, Error> {
        let now = self.pass(0);
        let reply = match self.command(op).with(&request.encode_to_vec()) {
            Request::Command(it) => self.apply(&it),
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

    /// Format 2 only adds the lease clock, which has missed no time here, the deletions under way, the lost keys, the alarms and the follower.
    fn snapshot_in_format_1(&mut self) -> Vec<u8> {
        let snapshot = self.keyspace.digest();
        let [2, ref state @ .., 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0] = snapshot[..] else {
            panic!("{snapshot:?}")
        };
        let old = [&[1], state].concat();
        let mut restored = Keyspace::default();
        restored.restore(&mut &old[..]).unwrap();
        assert_eq!(restored.digest(), snapshot);
        old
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

    fn watch(&mut self, hub: &mut Hub, stream: StreamId, options: WatchCreate) {
        let (key, range_end) =
            if options.key.is_empty() { everything() } else { (options.key, options.range_end) };
        let options = WatchCreate { key, range_end, ..options };
        hub.create(stream, options.clone(), self.call(Op::MayRead, &options));
        assert!(take(hub, stream).last().unwrap().created);
    }
}

fn take(hub: &mut Hub, stream: StreamId) -> Vec<WatchResponse> {
    std::iter::from_fn(|| hub.take(stream)).map(|it| it.decode()).collect()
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
        let (stream, quick) = (
            hub.open(Waker::noop().clone(), Default::default()),
            hub.open(Waker::noop().clone(), Default::default()),
        );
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
        let stream = hub.open(Waker::noop().clone(), Default::default());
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
    let stream = hub.open(Waker::noop().clone(), Default::default());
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
    let nest = |success, failure| {
        RequestTxn(TxnRequest { compare: vec![], success, failure, ..Default::default() })
    };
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
        let stream = hub.open(Waker::noop().clone(), Default::default());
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

fn leased_import(lease: i64) -> ImportRequest {
    let kv = KeyValue { key: "key".into(), version: 1, lease, ..Default::default() };
    ImportRequest { revision: 9, kvs: vec![kv], ..Default::default() }
}

#[test]
fn an_imported_lease_keeps_its_time_left_until_a_refresh_gives_it_its_ttl() {
    let mut server = Server::new();
    let lease = |id, seconds_left| ImportRequest {
        leases: vec![ImportedLease { id, ttl: 100, seconds_left }],
        ..Default::default()
    };
    for wrong in [lease(0, 5), lease(7, -1), lease(7, 101)] {
        assert!(server.call::<Done>(Op::Import, &wrong).is_err());
    }
    server.run(Op::Import, &lease(7, 5));
    server.run(Op::Import, &leased_import(7));
    server.pass(5000);
    assert_eq!(server.count(0), Ok(1));
    server.pass(1000);
    assert_eq!(server.count(0), Ok(0));

    server.run(Op::Import, &lease(7, 5));
    server.run(Op::Import, &leased_import(7));
    server.run(Op::LeaseKeepAlive, &LeaseRequest { id: 7, keys: false });
    server.pass(100_000);
    assert_eq!(server.count(0), Ok(1));
    server.run(Op::Import, &lease(7, 0));
    assert_eq!(server.count(0), Ok(0));
}

/// Version 1 acknowledged such a key and dropped it, and its logs must replay to the same state.
#[test]
fn an_imported_key_without_its_lease_is_refused() {
    let mut server = Server::new();
    assert_eq!(server.call::<Done>(Op::Import, &leased_import(7)), Err(Error::NO_LEASE));
    assert_eq!(server.keyspace.revision(), 1);

    server.version = Version::V1;
    server.run(Op::Import, &leased_import(7));
    assert_eq!((server.keyspace.revision(), server.count(0)), (10, Ok(0)));
}

#[test]
fn a_transactions_own_limit_is_ignored_in_a_log_of_version_1() {
    let put = PutRequest { key: "key".into(), ..Default::default() };
    let success = vec![RequestOp { request: Some(request_op::Request::RequestPut(put)) }];
    let compare = vec![Compare { key: "key".into(), ..Default::default() }; 129];
    let txn = TxnRequest { compare, success, ops_max: 1000, ..Default::default() };
    for (version, outcome) in [(Version::V1, Err(Error::TOO_MANY_OPS)), (Version::V2, Ok(()))] {
        assert_eq!(Server { version, ..Server::new() }.attempt(Op::Txn, &txn), outcome);
    }
}

#[test]
fn a_sweep_goes_by_time_and_not_by_the_number_of_batches() {
    let mut server = Server::new();
    let revision = (0..3000).map(|_| server.put("key", 0)).max().unwrap();
    let version_bytes = server.keyspace.used_bytes() / 3000;
    server.run(Op::Compact, &RevisionRequest { revision });
    server.pass(2000);
    let before = server.keyspace.used_bytes();
    (0..100).for_each(|_| _ = server.pass(0));
    server.pass(3);
    assert_eq!(before - server.keyspace.used_bytes(), 150 * version_bytes);
    server.pass(1000);
    assert_eq!(server.keyspace.used_bytes(), version_bytes);
}

#[test]
fn a_stranger_learns_that_it_must_log_in_and_nothing_before_that() {
    let caller = Caller { is_stranger: true, ..Default::default() };
    assert!(
        Server { caller: caller.clone(), ..Server::new() }.attempt(Op::AuthStatus, &()).is_err()
    );
    let mut server = Server { caller, ..Server::with_users(Version::LATEST) };
    assert_eq!(server.attempt(Op::AuthStatus, &()), Ok(()));
}

#[test]
fn a_restore_goes_above_the_old_cluster_and_keeps_short_revisions_within_14_digits() {
    const YEAR_MILLIS: u64 = 31_557_600_000;
    let restore = |version, saved: i64, year: u64| {
        let mut server = Server { version, millis: (year - 1970) * YEAR_MILLIS, ..Server::new() };
        server.run(Op::Import, &ImportRequest { revision: saved - 1, ..Default::default() });
        server.cluster = 2;
        server.put("key", 0)
    };
    let busy_year = 99_000 * (YEAR_MILLIS / 1000) as i64;
    let of_version_1 = restore(Version::V1, 5, 2027);
    assert_eq!(of_version_1, (57 * YEAR_MILLIS * 1000) as i64 + 1);
    for saved in [5, restore(Version::V2, 5, 2026), 50_000_000_000_000, of_version_1] {
        let [first, again] = [2027, 2028].map(|year| restore(Version::V2, saved, year));
        assert!(first > saved + busy_year, "{saved} became {first}");
        assert!(again > first + busy_year, "a year later, {saved} became {again}");
        assert_eq!(again.to_string().len() <= 14, saved != of_version_1, "{again}");
    }
    assert_eq!(restore(Version::V2, 5, 2055).to_string().len(), 14);
    assert!(restore(Version::V2, of_version_1, 2030) > restore(Version::V1, of_version_1, 2029));
}

#[test]
fn compacting_and_refreshing_take_rights_except_in_a_log_of_version_1() {
    for (version, outcome) in [(Version::V1, Ok(())), (Version::V2, Err(Error::DENIED))] {
        let (mut server, lease) =
            (Server::with_users(version), LeaseRequest { id: 9, keys: false });
        server.log_in("writer", 1);
        server.run(Op::LeaseGrant, &GrantRequest { ttl: 60, id: 9 });
        let revision = server.put("key", 9);
        server.run(Op::LeaseKeepAlive, &lease);
        assert_eq!(server.attempt(Op::Compact, &RevisionRequest { revision }), outcome);
        assert_eq!(server.attempt(Op::LeaseLeases, &()), Err(Error::DENIED));
        server.log_in("reader", 2);
        assert_eq!(server.attempt(Op::LeaseKeepAlive, &lease), outcome);
        assert_eq!(server.attempt(Op::LeaseLeases, &()), Ok(()));
        server.caller = Caller::default();
        assert_eq!(server.attempt(Op::LeaseKeepAlive, &lease), outcome.or(Err(Error::EMPTY_USER)));
    }
}

#[test]
fn a_token_lasts_while_it_is_used_and_ends_an_hour_later() {
    const MINUTE: u64 = 60_000;
    let mut server = Server::with_users(Version::V2);
    let (writer, reader) = (server.log_in("writer", 1), server.log_in("reader", 2));
    let (range, mut commands) = (RangeRequest { key: "key".into(), ..Default::default() }, 0);
    for _ in 0..180 {
        server.pass(MINUTE);
        server.caller = writer.clone();
        server.put("key", 0);
        server.caller = reader.clone();
        if server.attempt(Op::Range, &range) == Err(Error::TOKEN_DUE) {
            server.apply(&server.command(Op::Ping).encode(&[]));
            commands += 1;
        }
        server.run(Op::Range, &range);
    }
    assert_eq!(commands, 30, "few reads cost a command");
    server.pass(60 * MINUTE);
    server.apply(&server.command(Op::Ping).encode(&[]));
    assert_eq!(server.attempt(Op::Range, &range), Err(Error::BAD_TOKEN));

    let mut server = Server::with_users(Version::V1);
    server.log_in("writer", 1);
    let put = PutRequest { key: "key".into(), ..Default::default() };
    for outcome in [Ok(()), Err(Error::BAD_TOKEN)] {
        server.pass(40 * MINUTE);
        assert_eq!(server.attempt(Op::Put, &put), outcome);
    }
}

#[test]
fn a_readers_logins_push_out_no_other_users_token() {
    let mut server = Server::with_users(Version::V2);
    let writer = server.log_in("writer", 0);
    server.pass(1);
    (1..16_384).for_each(|number| _ = server.log_in("reader", number));
    for (version, number, outcome) in
        [(Version::V2, 16_384, Ok(())), (Version::V1, 16_385, Err(Error::BAD_TOKEN))]
    {
        server.version = version;
        server.log_in("reader", number);
        server.caller = writer.clone();
        assert_eq!(server.attempt(Op::MayEnter, &()), outcome);
    }
}

#[test]
fn a_readers_leases_leave_half_of_the_free_space() {
    const ROOM: u64 = 20_000;
    let grant = |id| GrantRequest { ttl: 60, id };
    let fill = |version| {
        let mut server = Server::with_users(version);
        server.keyspace.set_room(Some(ROOM as i64));
        server.log_in("reader", 1);
        let refusal = (1..10_000).find_map(|id| server.attempt(Op::LeaseGrant, &grant(id)).err());
        (server, refusal)
    };
    assert_eq!(fill(Version::V1).1, Some(Error::NO_SPACE));
    let (mut server, refusal) = fill(Version::V2);
    assert_eq!(refusal, Some(Error::READER_LEASES));
    assert!(server.keyspace.used_bytes().abs_diff(ROOM / 2) < 100);
    server.log_in("writer", 2);
    server.run(Op::LeaseGrant, &grant(-1));
    server.put("key", -1);
}

#[test]
fn readers_leave_room_for_the_watchers_of_writers() {
    let (mut server, mut hub) = (Server::with_users(Version::V2), Hub::default());
    let (stream, small) = (
        hub.open(Waker::noop().clone(), Default::default()),
        WatchCreate { key: "key".into(), ..Default::default() },
    );
    let [root, reader] = [("root", 1), ("reader", 2)].map(|(name, number)| {
        server.log_in(name, number);
        server.call::<Admission>(Op::MayRead, &small)
    });
    let large = WatchCreate { key: vec![1; 1 << 20].into(), ..Default::default() };
    let mut is_taken = |admission: &Result<Admission, Error>| {
        hub.create(stream, large.clone(), admission.clone());
        !take(&mut hub, stream)[0].canceled
    };
    assert_eq!((0..256).take_while(|_| is_taken(&reader)).count(), 127);
    assert!(is_taken(&root));
}

#[test]
fn a_watcher_that_has_ended_counts_as_watched_until_its_events_are_taken() {
    let (mut server, mut hub) = (Server::new(), Hub::default());
    let stream = hub.open(Waker::noop().clone(), Default::default());
    server.watch(&mut hub, stream, WatchCreate { key: "key".into(), ..Default::default() });
    server.put("key", 0);
    server.feed(&mut hub);
    hub.cancel(stream, 0);
    assert_eq!(hub.watched(stream)[0].key, "key");
    assert_eq!(take(&mut hub, stream).len(), 2);
    assert_eq!(hub.watched(stream), []);
}

#[test]
fn the_logged_and_stored_forms_are_pinned() {
    let mut server = Server { version: Version::V1, ..Server::new() };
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
    server.run(Op::Import, &ImportRequest { revision: 70, ..Default::default() });
    let import = ImportRequest { revision: 7, ..Default::default() };
    let command = server.command(Op::Import).encode(&import.encode_to_vec());
    let mut listing =
        format!("{}\n{}\n", hex::encode(command), hex::encode(server.snapshot_in_format_1()));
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
    listing += &format!("{}\n", hex::encode(server.snapshot_in_format_1()));
    assert_eq!(listing, include_str!("../keyspace-1.txt"));
}

#[test]
fn a_watcher_gets_each_change_once_whether_it_comes_as_an_event_or_is_asked_for() {
    let (mut server, mut hub) = (Server::new(), Hub::default());
    let stream = hub.open(Waker::noop().clone(), Default::default());
    let (key, range_end) = everything();
    server.watch(&mut hub, stream, WatchCreate { key, range_end, ..Default::default() });
    take(&mut hub, stream);
    let release = |server: &mut Server, hub: &mut Hub| {
        for event in server.keyspace.take_events(true) {
            if let hedgerow_etcd::Event::Changes { request, page } = event {
                hub.on_page(request, &page);
            }
        }
    };
    let seen = |hub: &mut Hub| {
        let events = take(hub, stream).into_iter().flat_map(|response| response.events);
        Vec::from_iter(events.map(|event| event.kv.unwrap().mod_revision))
    };
    release(&mut server, &mut hub);

    let written = ["a", "b"].map(|key| server.put(key, 0));
    assert_eq!(seen(&mut hub), [0; 0], "nothing leaves before the release");
    release(&mut server, &mut hub);
    assert_eq!(seen(&mut hub), written);

    let asked_for = server.put("c", 0);
    server.feed(&mut hub);
    let pushed = server.put("d", 0);
    release(&mut server, &mut hub);
    assert_eq!(seen(&mut hub), [asked_for, pushed]);
}
