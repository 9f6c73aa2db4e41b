//! Requests that do not fit the allowance, which is made so small here that few do.

use hedgerow_etcd::proto::request_op::Request as Step;
use hedgerow_etcd::proto::*;
use hedgerow_etcd::{Error, Op};
use hedgerow_machine::{Response, StateMachine};
use prost::Message;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Server, everything};

const ALLOWANCE: usize = 16;

fn with_allowance(reads: usize) -> Server {
    let mut server = Server::new();
    server.keyspace.set_allowance(reads);
    server.keyspace.set_events_per_piece(reads / 4);
    server
}

fn key(number: u32) -> bytes::Bytes {
    format!("k{number:03}").into()
}

fn txn(compare: Vec<Compare>, steps: Vec<Step>) -> TxnRequest {
    let success = steps.into_iter().map(|step| RequestOp { request: Some(step) }).collect();
    TxnRequest { compare, success, ..Default::default() }
}

/// Has a transaction surveyed as a server would, and lets `meanwhile` happen after the first survey.
fn transact(
    server: &mut Server,
    txn: &TxnRequest,
    meanwhile: impl FnOnce(&mut Server),
) -> Result<TxnResponse, Error> {
    let mut survey = Survey { txn: txn.encode_to_vec().into(), ..Survey::default() };
    let (mut outcome, mut meanwhile) = (server.call(Op::Txn, txn), Some(meanwhile));
    while outcome == Err(Error::NEEDS_SURVEY) {
        survey = server.call(Op::Survey, &survey)?;
        meanwhile.take().into_iter().for_each(|meanwhile| meanwhile(server));
        outcome = server.call(Op::SurveyedTxn, &survey);
    }
    outcome
}

fn events_from(server: &mut Server, mut request: PageRequest) -> Vec<Event> {
    let mut events = Vec::new();
    while request.first <= server.keyspace.revision() {
        let page: Page = server.call(Op::Page, &request).unwrap();
        events.extend(page.events);
        request = PageRequest { first: page.last + 1, skipped: page.next_event, ..request };
    }
    events
}

/// Every event so far. Those of one revision may come in any order.
fn events(server: &mut Server) -> Vec<Event> {
    let mut events = events_from(server, PageRequest { first: 1, ..Default::default() });
    events.sort_by_key(|event| event.kv.as_ref().map(|kv| (kv.mod_revision, kv.key.clone())));
    events
}

#[test]
fn sliced_deletions_surveys_and_workers_answer_as_if_all_ran_at_once() {
    for seed in 0..20 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut servers = [with_allowance(ALLOWANCE), with_allowance(usize::MAX)];
        for round in 0..300 {
            let first = rng.random_range(0..200);
            let (key, range_end) = (key(first), key(first + rng.random_range(1..80)));
            let lease = rng.random_range(0..3);
            let put = |number| {
                Step::RequestPut(PutRequest { key: self::key(number), lease, ..Default::default() })
            };
            let revision = servers[1].keyspace.revision() - rng.random_range(0..3);
            let range = RangeRequest {
                key: key.clone(),
                range_end: range_end.clone(),
                revision,
                limit: rng.random_range(0..3),
                ..Default::default()
            };
            let delete = DeleteRequest {
                key: key.clone(),
                range_end: range_end.clone(),
                prev_kv: rng.random(),
            };
            let below = Compare {
                key,
                range_end,
                result: compare::Relation::Less.into(),
                version: rng.random_range(1..9),
                ..Default::default()
            };
            let kind = rng.random_range(0..10);
            let [ours, theirs] = servers.each_mut().map(|server| {
                _ = server.attempt(Op::LeaseGrant, &GrantRequest { ttl: 600, id: lease.max(1) });
                let mut run = |compare, steps| {
                    format!("{:?}", transact(server, &txn(compare, steps), |_| {}))
                };
                match kind {
                    0..4 => run(Vec::new(), (first..first + 30).map(put).collect()),
                    4 => run(vec![below.clone()], vec![put(first)]),
                    5 => run(
                        Vec::new(),
                        vec![
                            Step::RequestDeleteRange(delete.clone()),
                            put(999),
                            Step::RequestRange(range.clone()),
                        ],
                    ),
                    6 => format!("{:?}", server.call::<DeleteResponse>(Op::DeleteRange, &delete)),
                    7 => {
                        // Whether it takes a revision depends on whether earlier deletions have come to its keys.
                        server
                            .call::<LeaseResponse>(
                                Op::LeaseTimeToLive,
                                &LeaseRequest { id: lease, keys: true },
                            )
                            .unwrap();
                        format!(
                            "{:?}",
                            server
                                .attempt(Op::LeaseRevoke, &LeaseRequest { id: lease, keys: false })
                        )
                    }
                    _ => format!("{:?}", server.call::<RangeResponse>(Op::Range, &range)),
                }
            });
            assert_eq!(ours, theirs, "seed {seed}, round {round}");
            if round % 50 == 0 {
                servers[0].restart();
                servers[0].keyspace.set_allowance(ALLOWANCE);
            }
        }
        let [ours, theirs] = servers.each_mut().map(events);
        assert!(ours == theirs, "seed {seed}");
        let [ours, theirs] = servers.each_mut().map(|server| {
            server.put("last", 0);
            server.compact();
            (0..100).for_each(|_| _ = server.pass(100));
            server.keyspace.used_bytes()
        });
        assert_eq!(ours, theirs, "seed {seed}");
    }
}

fn with_keys(lease: i64) -> Server {
    let mut server = with_allowance(ALLOWANCE);
    server.run(Op::LeaseGrant, &GrantRequest { ttl: 600, id: 1 });
    (0..100).for_each(|number| _ = server.put(format!("k{number:03}"), lease));
    server
}

#[test]
fn only_requests_for_keys_that_are_being_deleted_are_refused() {
    let delete = DeleteRequest { key: key(0), range_end: key(100), prev_kv: false };
    for (op, request) in [
        (Op::DeleteRange, delete.encode_to_vec()),
        (Op::LeaseRevoke, LeaseRequest { id: 1, keys: false }.encode_to_vec()),
    ] {
        let mut server = with_keys(1);
        server.apply(&server.command(op).encode(&request));
        let revision = server.keyspace.revision();
        let put = |key| PutRequest { key, ..Default::default() };
        assert_eq!(server.call_once::<()>(Op::Put, &put(key(99))), Err(Error::BEING_DELETED));
        assert_eq!(server.call_once::<()>(Op::Put, &put(key(0))), Ok(()));
        assert_eq!(server.call_once::<()>(Op::Put, &put("other".into())), Ok(()));
        // A compaction must not pass the events that are still to come.
        server.compact();
        server.pass(2100);
        assert_eq!((server.count(0), server.keyspace.revision()), (Ok(2), revision + 2));
        (0..50).for_each(|_| _ = server.pass(100));
        assert!(server.restart() < 10);
    }
}

#[test]
fn a_key_that_changes_after_a_survey_decides_the_comparison() {
    let (key, range_end) = everything();
    let are_new = vec![Compare { key, range_end, version: 1, ..Default::default() }];
    let request = txn(
        are_new,
        vec![Step::RequestPut(PutRequest { key: "done".into(), ..Default::default() })],
    );
    for (changed, holds) in [("k050", false), ("new", true)] {
        let response = transact(&mut with_keys(0), &request, |server| _ = server.put(changed, 0));
        assert_eq!(response.unwrap().succeeded, holds);
    }
}

#[test]
fn a_large_range_is_read_on_a_worker_as_of_its_query() {
    let mut server = with_keys(0);
    let (key, range_end) = everything();
    let query = server
        .command(Op::Range)
        .encode(&RangeRequest { key, range_end, ..Default::default() }.encode_to_vec());
    let now = server.pass(0);
    let response = server.keyspace.begin_query(&query, now);
    assert!(matches!(response, Response::Slow(_)));
    server.put("later", 0);
    let range =
        RangeResponse::decode(hedgerow_etcd::open_reply(response.finish()).unwrap()).unwrap();
    assert_eq!(range.kvs.len(), 100);
}

#[test]
fn a_transaction_on_a_few_large_keys_needs_no_survey() {
    let mut server = with_allowance(ALLOWANCE);
    let put = PutRequest { key: key(1), value: vec![0; 1 << 20].into(), ..Default::default() };
    server.run(Op::Put, &put);
    let is_new = vec![Compare { key: key(1), version: 1, ..Default::default() }; 6];
    let step =
        Step::RequestPut(PutRequest { key: key(1), ignore_value: true, ..Default::default() });
    assert!(server.call::<TxnResponse>(Op::Txn, &txn(is_new, vec![step])).unwrap().succeeded);
}

#[test]
fn a_compaction_amid_a_deletion_of_overlapping_ranges_spares_the_watchers_that_wait_for_it() {
    let mut server = with_keys(0);
    let delete = |[first, end]: [u32; 2]| {
        Step::RequestDeleteRange(DeleteRequest {
            key: key(first),
            range_end: key(end),
            prev_kv: false,
        })
    };
    let first = server
        .run(Op::Txn, &txn(Vec::new(), [[70, 99], [0, 40], [20, 30], [30, 60]].map(delete).into()));
    server.put("k065", 0);
    server.compact();
    (0..3).for_each(|_| _ = server.pass(1000));
    let events = events_from(&mut server, PageRequest::live(first));
    assert_eq!(events.iter().filter(|event| event.prev_kv.is_some()).count(), 89 + 1);
}

#[test]
fn long_lists_of_leases_and_of_a_leases_keys_are_made_on_a_worker() {
    let mut server = with_allowance(ALLOWANCE);
    for id in 1..=40 {
        server.run(Op::LeaseGrant, &GrantRequest { ttl: 50, id });
        server.put(id, 1);
    }
    let request = LeaseRequest { id: 1, keys: true };
    for op in [Op::LeaseLeases, Op::LeaseTimeToLive] {
        let query = server.command(op).encode(&request.encode_to_vec());
        assert!(matches!(
            server.keyspace.begin_query(&query, Default::default()),
            Response::Slow(_)
        ));
    }
    assert_eq!(server.call::<LeaseList>(Op::LeaseLeases, &()).unwrap().leases.len(), 40);
    assert_eq!(server.call::<LeaseResponse>(Op::LeaseTimeToLive, &request).unwrap().keys.len(), 40);
}
