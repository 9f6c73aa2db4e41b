//! The counts of a list's pages, while the keys change.

use hedgerow_machine::Response;

use super::*;

fn page_from(key: Bytes, revision: i64) -> RangeRequest {
    RangeRequest { key, range_end: "l".into(), limit: 10, revision, ..Default::default() }
}

/// Has 500 keys at the revision that it returns.
fn filled() -> (Server, i64) {
    let mut server = Server::new();
    let revision = (0..500).map(|number| server.put(format!("k{number:03}"), 0)).max().unwrap();
    (server, revision)
}

#[test]
fn each_page_has_the_count_of_its_own_revision_whichever_pages_came_before() {
    let (mut server, first) = filled();
    let second = server.put("k4999", 0);
    for (step, start) in [0, 10, 40, 35, 50, 200, 210, 100, 489, 499].into_iter().enumerate() {
        for number in (step..500).step_by(17) {
            server.put(format!("k{number:03}x"), 0);
            server.run(
                Op::DeleteRange,
                &DeleteRequest { key: format!("k{number:03}").into(), ..Default::default() },
            );
        }
        for (revision, keys) in [(first, 500), (second, 501)] {
            let page: RangeResponse = server
                .call(Op::Range, &page_from(format!("k{start:03}").into(), revision))
                .unwrap();
            assert_eq!(page.count, keys - start, "from {start} at {revision}");
        }
    }
}

#[test]
fn a_page_costs_by_its_size_however_much_has_been_written_since_its_list_began() {
    let (mut server, revision) = filled();
    server.keyspace.set_allowance(60);
    let mut key = Bytes::from("k");
    for turn in 0..15 {
        let request = server.command(Op::Range).encode(&page_from(key, revision).encode_to_vec());
        let now = server.pass(0);
        let Response::Ready(reply) = server.keyspace.begin_query(&request, now) else {
            panic!("page {turn} has read more than the allowance")
        };
        let page = RangeResponse::decode(open_reply(reply).unwrap()).unwrap();
        assert_eq!(page.count, 500 - 30 * turn, "page {turn}");
        // Other members serve the next two pages.
        key = format!("k{:03}", 30 * (turn + 1) - 1).bytes().chain([0]).collect();
        (0..100).for_each(|_| _ = server.put("other", 0));
    }
}
