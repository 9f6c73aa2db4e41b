//! What watchers hold in memory: events that they share, and revisions that come in pieces.

use std::task::Waker;

use hedgerow_etcd::proto::*;
use hedgerow_etcd::{Hub, Op, StreamId};
use hedgerow_machine::memory::{Account, Identity, MemoryBudget};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Server, everything, revisions, take};

const MIB: usize = 1 << 20;

fn open(server: &mut Server, hub: &mut Hub, account: Account, options: WatchCreate) -> StreamId {
    let stream = hub.open(Waker::noop().clone(), account);
    server.watch(hub, stream, options);
    stream
}

fn delete_all(server: &mut Server) -> i64 {
    let (key, range_end) = everything();
    server.run(Op::DeleteRange, &DeleteRequest { key, range_end, prev_kv: false })
}

#[test]
fn a_large_event_is_held_once_for_a_thousand_watchers_and_only_until_they_have_it() {
    let (mut server, mut hub, budget) =
        (Server::new(), Hub::default(), MemoryBudget::new(24 * MIB));
    let open =
        |_| open(&mut server, &mut hub, budget.open(Identity::default), WatchCreate::default());
    let streams = Vec::from_iter((0..1000).map(open));
    let idle_bytes = budget.client_bytes();
    server.run(
        Op::Put,
        &PutRequest { key: "k".into(), value: vec![7; MIB].into(), ..Default::default() },
    );
    server.feed(&mut hub);
    assert!((MIB..2 * MIB).contains(&(budget.client_bytes() - idle_bytes)));
    for &stream in &streams[..3] {
        assert_eq!(take(&mut hub, stream)[0].events[0].kv.as_ref().unwrap().value.len(), MIB);
    }
    streams[3..].iter().for_each(|&stream| _ = hub.take(stream));
    assert_eq!((budget.client_bytes(), budget.cut_off_count()), (idle_bytes, 0));
    streams.into_iter().for_each(|stream| hub.close(stream));
    assert_eq!(budget.client_bytes(), 0);
}

#[test]
fn only_the_watcher_that_wants_all_of_a_huge_revision_is_told_that_it_is_compacted() {
    let (mut server, mut hub, budget) =
        (Server::new(), Hub::default(), MemoryBudget::new(24 * MIB));
    for key in 0..20 {
        let put = PutRequest {
            key: format!("{key}").into(),
            value: vec![7; MIB].into(),
            ..Default::default()
        };
        server.run(Op::Put, &put);
    }
    let accounts = [(); 2].map(|()| budget.open(Identity::default));
    let [greedy, modest] = [0, 1].map(|at| {
        open(
            &mut server,
            &mut hub,
            accounts[at].clone(),
            WatchCreate { prev_kv: at == 0, ..Default::default() },
        )
    });
    let huge = delete_all(&mut server);
    server.feed(&mut hub);
    assert!(budget.client_bytes() < MIB && budget.cut_off_count() == 0);
    let told = take(&mut hub, greedy);
    assert!(
        matches!(&told[..], [it] if it.canceled && it.compact_revision == huge + 1 && it.events.is_empty())
    );
    assert_eq!(Vec::from_iter(take(&mut hub, modest).iter().map(|it| it.events.len())), [20]);
}

#[test]
fn watchers_that_start_amid_a_revision_in_pieces_get_it_whole_and_a_compaction_spares_the_others() {
    for seed in 0..30 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (mut server, mut hub) = (Server::new(), Hub::default());
        server.keyspace.set_events_per_piece(rng.random_range(1..8));
        let mut streams =
            vec![open(&mut server, &mut hub, Account::default(), WatchCreate::default())];
        (0..20).for_each(|key| _ = server.put(key, 0));
        server.feed(&mut hub);
        take(&mut hub, streams[0]);
        let large = delete_all(&mut server);
        let next = server.put("next", 0);
        let compacts = seed % 3 == 0;
        if compacts {
            server.compact();
        }
        while let Some(request) = hub.live_page(next).or_else(|| hub.past_page()) {
            let page = server.call(Op::Page, &request).unwrap();
            if !compacts && streams.len() < 6 && rng.random_bool(0.3) {
                let options = WatchCreate { start_revision: large, ..Default::default() };
                streams.push(open(&mut server, &mut hub, Account::default(), options));
            }
            hub.on_page(request, &page);
        }
        for stream in streams {
            let responses = take(&mut hub, stream);
            let seen = Vec::from_iter(responses.iter().flat_map(revisions));
            assert_eq!(seen, [vec![large; 20], vec![next]].concat(), "{seed}");
            assert!(responses[0].events.len() >= 20, "{seed}");
        }
    }
}
