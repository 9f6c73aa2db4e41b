//! Clients' requests. The member that replies and one that does not must end up the same.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use hedgerow::{Context, LogTime, Request, StateMachine};
use hedgerow_database::{Database, RedisSessions};
use hedgerow_etcd::proto::*;
use hedgerow_etcd::{Caller, Command, Op};
use hedgerow_redis::{ServerInfo, Session};
use prost::Message;

use crate::{BREAK, Target, messages};

/// Between two messages.
const PAUSE: Duration = Duration::from_millis(700);

/// The member that replies, and another that only applies.
#[derive(Default)]
pub(crate) struct Members {
    pub(crate) origin: Database,
    other: Database,
    elapsed: Duration,
}

impl Members {
    pub(crate) fn answer(&mut self, request: Request) -> Vec<u8> {
        let now = LogTime::from_micros(1_700_000_000_000_000 + self.elapsed.as_micros() as u64);
        [&mut self.origin, &mut self.other].into_iter().for_each(|member| member.advance(now));
        match request {
            Request::Command(command) => {
                self.other.apply(&command, &mut Context::new(now, [7; 32]).without_reply());
                let reply = self.origin.apply(&command, &mut Context::new(now, [7; 32]));
                self.origin.release_events();
                reply
            }
            Request::Query(query) => self.origin.query(&query, now),
            other => unreachable!("no server asks for {other:?}"),
        }
    }

    pub(crate) fn compare(mut self) {
        assert!(self.origin.digest() == self.other.digest(), "the members differ");
        for ((name, ours), (_, theirs)) in self.origin.tables().into_iter().zip(self.other.tables())
        {
            let [ours, theirs] = [ours, theirs].map(|it| it.scan(0..=u64::MAX).map(Result::ok));
            assert!(ours.eq(theirs), "the members differ in {name}");
        }
        Database::default().restore(&mut self.origin.snapshot()).expect("a snapshot restores");
    }
}

pub(crate) const RESP: Target = Target {
    name: "resp",
    seeds: || {
        let seeds: [&[&str]; 4] = [
            &[
                "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\n1\r\nMULTI\nPEXPIRE k 5\nEXEC\n",
                "KEYS [a-\\\n",
            ],
            &["HELLO 3\nBLPOP l 1\n", "RPUSH l \"a\\x00\" 'b'\nSUBSCRIBE c\n", "PUBLISH c m\n"],
            &[
                "IMPORT BEGIN run 5\n",
                "SET k v\n",
                "MULTI\nIMPORT NOTE a b\nSET k v PXAT 1\nLPOP k\nEXEC\nIMPORT END\n",
                "SYNC\n",
            ],
            &["EVAL 'return cjson.decode(cjson.encode{redis.call(\"SADD\", \"s\", 1)})' 0\n"],
        ];
        seeds.map(|seed| Vec::from_iter(seed.iter().map(|it| it.as_bytes())).join(BREAK)).into()
    },
    run: two_clients_take_turns,
};

fn two_clients_take_turns(input: &[u8]) {
    let shared = RedisSessions::new(NonZeroU64::MIN);
    let mut members = Members { origin: Database::new(shared.clone()), ..Members::default() };
    let server = Arc::new(ServerInfo { registry: shared.registry, ..ServerInfo::default() });
    let mut sessions = [1, 2].map(|id| Session::new(id, server.clone()));
    for (turn, bytes) in messages(input).enumerate() {
        sessions[turn % 2].input().extend_from_slice(bytes);
        for session in &mut sessions {
            session.set_time(members.elapsed);
            while let Some(request) = session.next_request() {
                session.on_reply(Ok(members.answer(request)));
            }
            session.output().take_all();
        }
        members.elapsed += PAUSE;
    }
    members.compare();
}

pub(crate) const ETCD: Target = Target { name: "etcd", seeds: etcd_seeds, run: calls_in_turn };

pub(crate) fn etcd_seeds() -> Vec<Vec<u8>> {
    fn call(op: Op, request: impl Message) -> Vec<u8> {
        [vec![op as u8], request.encode_to_vec()].concat()
    }
    let put = PutRequest { key: "a".into(), value: "v".into(), lease: 1, ..Default::default() };
    let range =
        RangeRequest { key: "a".into(), range_end: "z".into(), revision: 2, ..Default::default() };
    let delete = DeleteRequest { key: "a".into(), range_end: "z".into(), prev_kv: true };
    let ops = [
        request_op::Request::RequestPut(put.clone()),
        request_op::Request::RequestRange(range.clone()),
    ];
    let txn = TxnRequest {
        compare: vec![Compare { key: "a".into(), version: 1, ..Default::default() }],
        success: ops.map(|it| RequestOp { request: Some(it) }).into(),
        ..Default::default()
    };
    let kv = KeyValue { key: "b".into(), version: 1, mod_revision: 3, ..Default::default() };
    let lease = ImportedLease { id: 2, ttl: 5, seconds_left: 4 };
    let keys = [
        call(Op::LeaseGrant, GrantRequest { ttl: 3, id: 1 }),
        call(Op::Put, put),
        call(Op::Txn, txn),
        call(Op::Range, range),
        call(Op::LeaseKeepAlive, LeaseRequest { id: 1, ..Default::default() }),
        call(Op::DeleteRange, delete),
        call(Op::Page, PageRequest::live(2)),
        call(Op::Compact, RevisionRequest { revision: 3 }),
        call(
            Op::Import,
            ImportRequest {
                revision: 9,
                kvs: vec![kv],
                leases: vec![lease],
                deleted: vec!["c".into()],
                ..Default::default()
            },
        ),
        call(Op::Follow, FollowRequest { action: follow_request::Action::Begin.into(), run: 1 }),
    ];
    let root = || Login { name: "root".into(), password: "root".into() };
    let users = [Op::UserAdd, Op::RoleAdd, Op::UserGrantRole, Op::UserGet, Op::AuthEnable];
    vec![keys.join(BREAK), users.map(|op| call(op, root())).join(BREAK)]
}

/// The members after all the calls in `input`.
pub(crate) fn after_calls(input: &[u8]) -> Members {
    let mut members = Members::default();
    for (op, request) in messages(input).filter_map(|it| postcard::take_from_bytes(it).ok()) {
        members.answer(Command { cluster: 1, op, caller: Caller::default() }.with(request));
        members.elapsed += PAUSE;
    }
    members
}

fn calls_in_turn(input: &[u8]) {
    after_calls(input).compare();
}

#[test]
#[should_panic(expected = "the members differ in redis.0.keys")]
fn a_member_that_stores_something_else_is_noticed() {
    let mut members = Members::default();
    for (member, line) in [(&mut members.origin, "SET k a\n"), (&mut members.other, "SET k b\n")] {
        let mut session = Session::new(1, Arc::default());
        session.input().extend_from_slice(line.as_bytes());
        let Some(Request::Command(command)) = session.next_request() else { return };
        member.apply(&command, &mut Context::new(LogTime::default(), [7; 32]));
    }
    members.compare();
}
