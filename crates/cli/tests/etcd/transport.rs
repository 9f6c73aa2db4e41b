//! The ways to reach the etcd port beside plain gRPC, and what it tells of itself.

use std::io::Write;
use std::net::TcpStream;

use hedgerow_bench::http_post;
use tungstenite::client::IntoClientRequest;

use super::*;

type Socket = tungstenite::WebSocket<TcpStream>;

/// The socket, or the HTTP status that refuses it.
fn websocket(port: u16, headers: &[(&'static str, &str)]) -> Result<Socket, u16> {
    let mut request = format!("ws://127.0.0.1:{port}/v3/watch").into_client_request().unwrap();
    for &(name, value) in headers {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    match tungstenite::client(request, TcpStream::connect(("127.0.0.1", port)).unwrap()) {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(refusal))) => {
            Err(refusal.status().into())
        }
        Err(error) => panic!("{error}"),
    }
}

fn receive(socket: &mut Socket) -> serde_json::Value {
    serde_json::from_slice::<serde_json::Value>(&socket.read().unwrap().into_data()).unwrap()["result"].take()
}

fn create_watch(socket: &mut Socket) -> serde_json::Value {
    socket.send(r#"{"create_request": {"key": "a2V5"}}"#.into()).unwrap();
    receive(socket)
}

#[test]
fn a_watch_over_a_websocket_gets_a_put_whose_base64_has_line_breaks() {
    let cluster = start(1);
    let port = cluster.etcd_ports[0];
    let mut socket = websocket(port, &[("origin", &format!("http://127.0.0.1:{port}"))]).unwrap();
    assert_eq!(create_watch(&mut socket)["created"], true);
    let txn = r#"{"success": [{"requestPut": {"key": "a2V5\n", "value": "dmFs\r\ndWU=\n"}}]}"#;
    assert_eq!(http_post(port, "/v3/kv/txn", "", txn).unwrap().0, 200);
    assert_eq!(receive(&mut socket)["events"][0]["kv"]["value"], "dmFsdWU=");

    let foreign = ("origin", "https://elsewhere.example");
    assert_eq!(websocket(port, &[foreign]).err(), Some(403));
    assert_eq!(
        websocket(port, &[foreign, ("sec-websocket-protocol", "Bearer, any")]).err(),
        Some(403)
    );
    let root = Client::of(&cluster, 0).enable_auth();
    assert_eq!(create_watch(&mut websocket(port, &[]).unwrap())["canceled"], true);
    let bearer = format!("Bearer, {}", root.0.metadata["token"].to_str().unwrap());
    let mut socket = websocket(port, &[foreign, ("sec-websocket-protocol", &bearer)]).unwrap();
    assert_eq!(create_watch(&mut socket).get("canceled"), None);
}

#[test]
fn a_websocket_that_pings_and_does_not_read_is_not_read_either() {
    let cluster = start(1);
    let mut socket = websocket(cluster.etcd_ports[0], &[]).unwrap();
    socket.get_ref().set_write_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    // A masked ping with the longest payload. Both sockets' buffers hold far less than all of these.
    let pings = [&[0x89, 0xfd][..], &[0; 4 + 125]].concat().repeat(8192);
    assert!((0..256).any(|_| socket.get_mut().write_all(&pings).is_err()));
}

#[test]
fn pages_that_are_not_read_count_against_their_connection() {
    let mut cluster = start(1);
    cluster.serve_arguments.push("--memory=128MiB".into());
    cluster.restart(0).and_then(|()| cluster.wait_until_ready(0)).unwrap();
    let mut connection = TcpStream::connect(("127.0.0.1", cluster.etcd_ports[0])).unwrap();
    let line = format!("held the most client=\"{}\"", connection.local_addr().unwrap());
    // Each request is one frame of headers for `GET /metrics`, on a stream of its own.
    let get = |stream: u32| {
        [&b"\0\0\x0c\x01\x05"[..], &stream.to_be_bytes(), b"\x82\x86\x04\x08/metrics"].concat()
    };
    let mut bytes = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".to_vec();
    bytes.extend((1..40_000).step_by(2).flat_map(get));
    // It may be cut off before it has written all.
    _ = connection.write_all(&bytes);
    let is_cut_off = || std::fs::read_to_string(cluster.log(0)).unwrap().contains(&line);
    wait_until("it is cut off", || is_cut_off().then_some(())).unwrap();
}

#[test]
fn a_response_has_one_header_since_some_clients_merge_none() {
    #[derive(prost::Message)]
    struct Headers {
        #[prost(message, repeated, tag = "1")]
        all: Vec<Header>,
    }
    let cluster = start(1);
    let client = Client::of(&cluster, 0);
    let revision = client.put("key", vec![0; 100_000]).unwrap();
    let range = |key: &'static str| RangeRequest { key: key.into(), ..Default::default() };
    let terms = WatchCreate { key: "key".into(), start_revision: revision, ..Default::default() };
    let watch = WatchRequest { request: Some(watch_request::Request::CreateRequest(terms)) };
    let mut stream = client.stream::<Headers>("Watch/Watch", watch);
    let mut next = || RUNTIME.block_on(stream.next()).unwrap().unwrap();
    let [small, large] = ["other", "key"].map(|key| client.call("KV/Range", range(key)).unwrap());
    for Headers { all } in [small, large, next(), next()] {
        assert!(matches!(all[..], [it] if it.revision == revision && it.member_id > 0), "{all:?}");
    }
}

#[test]
fn a_client_cannot_raise_the_limit_of_its_transactions() {
    let cluster = start(1);
    let compare = vec![Compare { key: "key".into(), ..Default::default() }; 129];
    let txn = TxnRequest { compare, ops_max: 1000, ..Default::default() };
    assert_eq!(Client::of(&cluster, 0).call::<Done>("KV/Txn", txn), Err(Error::TOO_MANY_OPS));
}

#[test]
fn a_connection_that_is_refused_below_grpc_is_logged_with_its_cause() {
    let mut cluster = start(1);
    cluster.serve_arguments = vec!["--log-level=info".into()];
    cluster.restart(0).unwrap();
    cluster.wait_until_ready(0).unwrap();
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    for (bytes, cause) in [
        (b"\x16\x03\x01\x02\0\x01\0\x01\xfc\x03\x03".to_vec(), "invalid HTTP method"),
        ([&preface[..], b"\xff\xff\xff\x04\0\0\0\0\0"].concat(), "a frame is too long"),
        ([&preface[..], b"\0\0\x01\x04\0\0\0\0\0x"].concat(), "connection error detected"),
    ] {
        let mut connection = TcpStream::connect(("127.0.0.1", cluster.etcd_ports[0])).unwrap();
        connection.write_all(&bytes).unwrap();
        wait_until(cause, || {
            std::fs::read_to_string(cluster.log(0)).ok()?.contains(cause).then_some(())
        })
        .unwrap();
    }
}

#[test]
fn a_streamed_range_is_of_one_revision_and_only_its_end_has_the_count() {
    let cluster = start(1);
    let client = Client::of(&cluster, 0);
    let revision =
        (0..300).map(|number| client.put(format!("k{number:03}"), vec![0; 50_000]).unwrap()).max();
    let range =
        RangeRequest { key: "k".into(), range_end: "l".into(), limit: 299, ..Default::default() };
    let whole: RangeResponse = client.call("KV/Range", range.clone()).unwrap();
    let (mut stream, mut parts) =
        (client.stream::<RangeStreamResponse>("KV/RangeStream", range), Vec::new());
    while let Some(part) = RUNTIME.block_on(stream.next()).unwrap() {
        client.put("k298", "later").unwrap();
        parts.push(part.range_response.unwrap());
    }
    assert!(parts.iter().flat_map(|part| &part.kvs).eq(&whole.kvs));
    assert!(parts.iter().all(|part| part.encoded_len() < 3 << 19));
    let last = parts.pop().unwrap();
    assert_eq!((last.header.map(|it| it.revision), last.count, last.more), (revision, 300, true));
    assert!(parts.iter().all(|part| part.header.is_none() && part.count == 0));
}

#[test]
fn the_metrics_count_calls_under_etcds_names_and_the_dashboard_counts_both_ports() {
    let cluster = start(2);
    let client = Client::of(&cluster, 0);
    client.put("key", "value").unwrap();
    assert_eq!(client.put("", "value"), Err(Error::EMPTY_KEY));
    call(&mut cluster.client(0).unwrap(), "PING");
    let put = r#"grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary""#;
    for port in [cluster.etcd_ports[0], cluster.http_ports[0]] {
        let page = http_get(port, "/metrics").unwrap().1;
        let value = |series: &str| {
            let line = page
                .lines()
                .find(|line| line.starts_with(series))
                .unwrap_or_else(|| panic!("{series}"));
            line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
        };
        let handled =
            |code| value(&format!(r#"grpc_server_handled_total{{grpc_code="{code}",{put}}}"#));
        assert_eq!(["OK", "InvalidArgument", "Unavailable"].map(handled), [1.0, 1.0, 0.0]);
        assert_eq!(value(&format!("grpc_server_handling_seconds_count{{{put}}}")), 2.0);
        assert_eq!(value("hedgerow_client_commands_total"), 3.0);
        assert_eq!(
            [value("etcd_debugging_mvcc_keys_total"), value("etcd_server_has_leader")],
            [1.0; 2]
        );
        for series in [
            "etcd_disk_wal_fsync_duration_seconds_count",
            "etcd_network_peer_sent_bytes_total{To=",
            "etcd_mvcc_db_total_size_in_use_in_bytes",
            "process_resident_memory_bytes",
        ] {
            assert!(value(series) > 0.0, "{series}");
        }
    }
}

#[test]
fn the_ports_address_and_its_advertised_ones_can_be_urls() {
    let mut cluster = start(1);
    cluster.processes[0] = None;
    let (home, port) = (cluster.home(0), cluster.etcd_ports[0]);
    assert_refused(
        &["serve", text(&home), &format!("--etcd=https://127.0.0.1:{port}")],
        "needs --tls-cert",
    );
    let mut serve = std::process::Command::new(BINARY);
    serve.args([
        "serve",
        text(&home),
        &format!("--etcd=http://127.0.0.1:{port}/"),
        "--etcd-url=http://a:1, https://b:2",
    ]);
    cluster.processes[0] =
        Some(hedgerow_bench::Process::spawn(&mut serve, &cluster.log(0)).unwrap());
    let are_listed = || {
        let list: MemberList = Client(RUNTIME.block_on(etcd_client(port)).ok()?)
            .call("Cluster/MemberList", ())
            .ok()?;
        (list.members[0].client_ur_ls == ["http://a:1", "https://b:2"]).then_some(())
    };
    wait_until("both URLs are listed", are_listed).unwrap();
}
