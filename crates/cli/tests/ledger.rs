//! The payment network as real processes.

mod wallet;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;

use hedgerow_bench::{Process, Validators, free_ports, http_get, wait_until};
use hedgerow_ledger::{Kind, Payment};
use hedgerow_sim::ledger::Payer;
use serde_json::{Value, json};

use crate::common::{BINARY, assert_refused, hedgerow, text};

fn post(port: u16, headers: &str, body: &str) -> Option<(u16, Value)> {
    let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    write!(stream, "POST / HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
        .ok()?;
    stream.read_to_string(&mut response).ok()?;
    let body = serde_json::from_str(response.split_once("\r\n\r\n")?.1).unwrap_or_default();
    Some((response.split(' ').nth(1)?.parse().ok()?, body))
}

/// The result, or else the error's code.
fn call(port: u16, method: &str, parameters: Value) -> Result<Value, i64> {
    let (_, reply) =
        post(port, "", &json!({ "method": method, "params": parameters }).to_string()).unwrap();
    reply["error"]["code"].as_i64().map_or(Ok(reply["result"].clone()), Err)
}

fn hex(payment: &Payment) -> String {
    format!("{:x}", payment.bytes())
}

fn fate(port: u16, payment: &Payment, millis: u64) -> Value {
    call(port, "waitfortransaction", json!([payment.id(), millis])).unwrap()["status"].take()
}

fn pay(port: u16, payment: &Arc<Payment>) {
    assert_eq!(call(port, "sendrawtransaction", json!([hex(payment)])), Ok(json!(payment.id())));
}

fn said(arguments: &[&str]) -> String {
    let output = hedgerow(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn payments_outlive_kills_and_a_node_with_an_empty_disk_bootstraps() {
    let mut payer = Payer::new(Kind::Segwit);
    let mut network =
        Validators::start(BINARY.as_ref(), &[10, 10, 10, 1], payer.grants(3)).unwrap();
    let (coins, ports) = (Payer::first_coins(&network.genesis), network.rpc_ports.clone());
    let [first, second, third] = [0, 1, 2].map(|coin| payer.pay(&[&coins[coin]]));
    pay(ports[0], &first);
    assert!(ports.iter().all(|&port| fate(port, &first, 60_000) == "accepted"));

    network.processes[3] = None;
    pay(ports[1], &second);
    assert_eq!(fate(ports[1], &second, 60_000), "accepted");

    // Without a third of the stake nothing is decided, and nothing undecided shows.
    network.processes[2] = None;
    pay(ports[0], &third);
    assert_eq!(fate(ports[0], &third, 100), "pending");
    assert_eq!(call(ports[0], "getrawtransaction", json!([third.id()])), Err(-5));
    assert_eq!(call(ports[0], "gettxout", json!([third.id(), 0])), Ok(Value::Null));
    assert_eq!(call(ports[0], "gettxout", json!([coins[2].0.txid, 2])).unwrap()["value"], 1.0);
    network.wait_for(0, |status| status.obstacle().is_some()).unwrap();
    assert_eq!(http_get(network.http_ports[0], "/readyz").unwrap().0, 503);

    network.processes.fill_with(|| None);
    std::fs::remove_dir_all(network.home(3).join("data")).unwrap();
    network.spawn(3).unwrap();
    network.wait_for(3, |status| !status.standing.ready).unwrap();
    assert_eq!(call(ports[3], "gettxout", json!([coins[0].0.txid, 0])), Err(-28));
    (0..3).for_each(|node| network.spawn(node).unwrap());
    for (node, port) in ports.into_iter().enumerate() {
        network.wait_for(node, |status| status.standing.ready).unwrap();
        for payment in [&first, &second, &third] {
            assert_eq!(fate(port, payment, 60_000), "accepted");
            assert_eq!(
                call(port, "getrawtransaction", json!([payment.id()])),
                Ok(hex(payment).into())
            );
        }
    }
    let (_, metrics) = http_get(network.http_ports[3], "/metrics").unwrap();
    assert!(metrics.contains("hedgerow_ledger_accepted 3"), "{metrics}");
}

#[test]
fn malformed_calls_get_bitcoin_cores_codes() {
    let mut payer = Payer::new(Kind::Taproot);
    let network = Validators::start(BINARY.as_ref(), &[1], payer.grants(1)).unwrap();
    let (port, payment) =
        (network.rpc_ports[0], payer.pay(&[&Payer::first_coins(&network.genesis)[0]]));
    let (id, address) = (payment.id(), &payer.grants(1)[0].address);
    for (method, parameters, code) in [
        ("sendrawtransaction", json!(["zz"]), -22),
        ("sendrawtransaction", json!([hex(&payment) + "00"]), -22),
        ("sendrawtransaction", json!(["00".repeat(400_001)]), -26),
        ("sendrawtransaction", json!([hex(&Payer::corrupt(&payment))]), -26),
        ("sendrawtransaction", json!({ "hexstring": hex(&payment), "maxfeerate": 0.00001 }), -25),
        ("sendrawtransaction", json!([]), -1),
        ("sendrawtransaction", json!([7]), -3),
        ("getrawtransaction", json!(["abc"]), -8),
        ("gettxout", json!({ "txid": id, "m": 0 }), -8),
        ("scantxoutset", json!(["start", ["addr(nonsense)"]]), -5),
        ("scantxoutset", json!(["start", [format!("addr({address})#qqqqqqqq")]]), -5),
        ("scantxoutset", json!(["begin", []]), -8),
        ("gettxspendingprevout", json!([[]]), -8),
        ("gettxspendingprevout", json!([[{ "txid": id, "vout": -1 }]]), -8),
        ("gettxspendingprevout", json!([[{ "txid": id }]]), -3),
        ("getblock", json!([]), -32601),
    ] {
        assert_eq!(call(port, method, parameters), Err(code), "{method}");
    }
    // Long waits in chunked requests leave room for other calls.
    let wait = json!({ "method": "waitfortransaction", "params": [id, 3_600_000] }).to_string();
    let _waiting = [(); 8].map(|()| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let head = "POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n";
        write!(stream, "{head}{:x}\r\n{wait}\r\n0\r\n\r\n", wait.len()).map(|()| stream).unwrap()
    });
    assert_eq!(fate(port, &payment, 0), "unknown");

    let code = |body: &str| {
        post(port, "", body).map(|(status, it)| (status, it["error"]["code"].as_i64())).unwrap()
    };
    assert_eq!(code(&"[".repeat(100_000)), (500, Some(-32700)));
    assert_eq!(code("7"), (400, Some(-32600)));
    assert_eq!(code(r#"{"method": "nothing"}"#), (404, Some(-32601)));
    assert_eq!(code(r#"{"jsonrpc": "2.0", "method": "nothing", "id": 1}"#), (200, Some(-32601)));
    assert_eq!(code(r#"{"jsonrpc": "2.0", "method": "getledgerinfo"}"#), (204, None));

    let calls = [
        ("sendrawtransaction", json!(hex(&payment))),
        ("waitfortransaction", json!(id)),
        ("getrawtransaction", json!(id)),
    ];
    let batch = Value::from_iter(
        calls.map(|(method, it)| json!({ "id": method, "method": method, "params": [it] })),
    );
    let (_, replies) = post(port, "", &batch.to_string()).unwrap();
    assert_eq!(
        (&replies[1]["id"], &replies[2]["result"]),
        (&batch[1]["id"], &hex(&payment).into())
    );
    assert_eq!(call(port, "sendrawtransaction", json!([hex(&payment)])), Err(-27));
}

#[test]
fn a_wallet_pays_through_a_node_that_wants_a_password() {
    let scratch = tempfile::tempdir().unwrap();
    let [dir, mine, yours, password] =
        ["net", "mine", "yours", "password"].map(|it| scratch.path().join(it));
    let [peer, port] = free_ports(2).unwrap().try_into().unwrap();
    let wallet = |file, rest: &[&str]| {
        let rpc = [&port.to_string(), "--rpc-password-file", text(&password)];
        said(&[&["ledger", "wallet", "--file", text(file), "--rpc"], &rpc[..], rest].concat())
    };
    std::fs::write(&password, "\u{feff}open: sesame \r\n").unwrap();
    let [first, second, to] =
        [(&mine, &["new"][..]), (&mine, &["new", "--taproot"]), (&yours, &["new"])]
            .map(|(file, it)| wallet(file, it));
    let funds = [first, second].map(|address| format!("--fund={address}=10000"));
    let init = [
        "ledger",
        "init",
        text(&dir),
        &format!("--validator=a=127.0.0.1:{peer},5"),
        &funds[0],
        &funds[1],
    ];
    said(&init);
    assert_refused(&init, "is not empty");
    assert_refused(&["ledger", "serve", text(&dir)], "is no validator's directory");
    let home = dir.join("a");
    assert_refused(
        &["ledger", "serve", text(&home), "--rpc", &format!("0.0.0.0:{port}")],
        "open to anybody",
    );

    let mut serve = Command::new(BINARY);
    serve.args([
        "ledger",
        "serve",
        text(&home),
        "--rpc",
        &port.to_string(),
        "--rpc-password-file",
        text(&password),
    ]);
    let _node = Process::spawn(&mut serve, &scratch.path().join("log")).unwrap();
    let status = |headers| post(port, headers, r#"{"method": "getledgerinfo"}"#).map(|it| it.0);
    assert_eq!(wait_until("it listens", || status("")).unwrap(), 401);
    assert_eq!(status("Authorization: Basic dTpvcGVu\r\n"), Some(401));
    assert_eq!(status("Authorization: Basic dTpvcGVuOiBzZXNhbWU=\r\n"), Some(200));
    assert_refused(
        &["ledger", "wallet", "--file", text(&mine), "--rpc", &port.to_string(), "balance"],
        "password",
    );

    assert!(wallet(&mine, &["pay", &to, "15000"]).contains("Accepted"));
    assert_eq!([wallet(&mine, &["balance"]), wallet(&yours, &["balance"])], ["4765", "15000"]);
    let pay = [
        "ledger",
        "wallet",
        "--file",
        text(&mine),
        "--rpc",
        &port.to_string(),
        "--rpc-password-file",
        text(&password),
        "pay",
    ];
    assert_refused(&[&pay[..], &[&to, "4700"]].concat(), "too few to pay");
    assert_refused(
        &[&pay[..], &["mrCDrCybB6J1vRfbwM5hemdJz73FwDBC8r", "1"]].concat(),
        "neither segwit nor Taproot",
    );
}

#[test]
fn params_gives_bounds_and_the_simulator_a_replay() {
    let figures = said(&["ledger", "params", "--thesis", "--nodes", "2000", "--faulty", "20%"]);
    assert!(
        ["2.8e-26", "no bound", "221", "assumes"].iter().all(|it| figures.contains(it)),
        "{figures}"
    );
    assert_refused(&["ledger", "params", "--k", "100"], "must hold");

    let weak = "ledger sim --seed 0 --runs 10 --k 1 --alpha-preference 1 --alpha-confidence 1 --beta-virtuous 1 --beta-rogue 1";
    let found = String::from_utf8(hedgerow(&Vec::from_iter(weak.split(' '))).stdout).unwrap();
    let (_, replay) = found.trim().split_once("Replay it with: hedgerow ").unwrap();
    let again = hedgerow(&Vec::from_iter(replay.split(' ')));
    assert_eq!((again.status.code(), String::from_utf8(again.stdout).unwrap()), (Some(1), found));
}
