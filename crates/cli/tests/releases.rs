//! Opens the data that a release left behind, and compares every value with the release's own
//! answers. `scripts/pin_release.py` wrote the archives, with the released binary.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use hedgerow_bench::{
    Cluster, Frame, Process, RedisClient, etcd_client, free_ports, http_post, wait_until,
};
use hedgerow_etcd::proto::{Done, PutRequest, RangeRequest, RangeResponse};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::*;

/// What the release said about a cluster or a backup.
#[derive(Deserialize)]
struct Answers {
    /// The commands of each connection, in order.
    redis: Vec<Vec<RedisCall>>,
    etcd: Vec<EtcdSession>,
    /// How many of 1, 2, 3 and so on had been acknowledged in each list, when the members were killed.
    #[serde(default)]
    redis_load: BTreeMap<String, usize>,
    /// Likewise, as the values of each etcd key.
    #[serde(default)]
    etcd_load: BTreeMap<String, i64>,
}

#[derive(Deserialize)]
struct RedisCall {
    command: Vec<String>,
    reply: Value,
    /// If the reply's order is not promised: how many elements belong together.
    unordered: Option<usize>,
}

#[derive(Deserialize)]
struct EtcdSession {
    login: Option<Value>,
    calls: Vec<EtcdCall>,
}

#[derive(Deserialize)]
struct EtcdCall {
    route: String,
    request: Value,
    response: Value,
}

fn unpack<T: DeserializeOwned>(name: &str) -> (TempDir, T) {
    let archive = format!("{}/tests/format-1/{name}.tar.xz", env!("CARGO_MANIFEST_DIR"));
    let scratch = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xpf", &archive, "-C", text(scratch.path())]);
    assert!(tar.status().unwrap().success());
    let expected = fs::read(scratch.path().join("expected.json")).unwrap();
    (scratch, serde_json::from_slice(&expected).unwrap())
}

/// Each byte becomes one character, and an error keeps only its first word.
fn to_json(frame: &Frame) -> Value {
    match frame {
        Frame::SimpleString(bytes) | Frame::BulkString(bytes) => {
            String::from_iter(bytes.iter().copied().map(char::from)).into()
        }
        Frame::Error(text) => json!({ "error": text.split(' ').next() }),
        Frame::Integer(number) => json!(number),
        Frame::Array(items) => items.iter().map(to_json).collect(),
        Frame::Null => Value::Null,
    }
}

impl RedisCall {
    fn comparable(&self, reply: &Value) -> Value {
        let (Some(width), Some(items)) = (self.unordered, reply.as_array()) else {
            return reply.clone();
        };
        let mut groups = Vec::from_iter(items.chunks(width).map(Value::from));
        groups.sort_by_cached_key(Value::to_string);
        groups.into()
    }
}

fn log_in(cluster: &Cluster, member: usize) -> RedisClient {
    let mut client = cluster.client(member).unwrap();
    assert_eq!(to_json(&client.call(&["AUTH", "password of default"]).unwrap()), "OK");
    client
}

fn compare_redis(cluster: &Cluster, member: usize, answers: &Answers) {
    for connection in &answers.redis {
        let mut client = cluster.client(member).unwrap();
        for call in connection {
            let reply = to_json(&client.call(&call.command).unwrap());
            let [found, expected] = [&reply, &call.reply].map(|it| call.comparable(it));
            assert_eq!(found, expected, "member {member}: {:?}", call.command);
        }
    }
    let mut client = log_in(cluster, member);
    for (key, &acknowledged) in &answers.redis_load {
        let list = to_json(&client.call(&["LRANGE", key, "0", "-1"]).unwrap());
        let counting_to = |last| Value::from_iter((1..=last).map(|it: usize| it.to_string()));
        // One more write was in flight.
        assert!(
            list == counting_to(acknowledged) || list == counting_to(acknowledged + 1),
            "member {member}: {key} is {list} after {acknowledged} writes"
        );
    }
}

/// Leaves out the header, and the time that a lease has left.
fn call_gateway(port: u16, headers: &str, route: &str, request: &Value) -> Value {
    let (_, body) =
        http_post(port, &format!("/v3/{route}"), headers, &request.to_string()).unwrap();
    let mut response: serde_json::Map<String, Value> = serde_json::from_str(&body).unwrap();
    response.retain(|name, _| name != "header" && name != "TTL");
    response.into()
}

fn compare_etcd(port: u16, answers: &Answers) {
    for EtcdSession { login, calls } in &answers.etcd {
        let headers = login.as_ref().map_or(String::new(), |login| {
            let response = call_gateway(port, "", "auth/authenticate", login);
            format!("Authorization: {}\r\n", response["token"].as_str().expect("it may log in"))
        });
        for EtcdCall { route, request, response } in calls {
            assert_eq!(
                &call_gateway(port, &headers, route, request),
                response,
                "{route} {request}"
            );
        }
    }
}

/// Checks the etcd keys that were under load, and counts this visit in the version of another.
#[tokio::main(flavor = "current_thread")]
async fn visit_etcd(port: u16, answers: &Answers, visits: i64) {
    let mut root = etcd_client(port).await.unwrap();
    root.log_in("root".into(), "password of root".into()).await.unwrap();
    let get = async |key: &str| {
        let range = RangeRequest { key: key.to_owned().into(), ..Default::default() };
        root.call::<RangeResponse>("etcdserverpb.KV/Range", &range).await.unwrap().kvs.remove(0)
    };
    for (key, &acknowledged) in &answers.etcd_load {
        let kv = get(key).await;
        assert!((acknowledged..=acknowledged + 1).contains(&kv.version), "{kv:?}");
        assert_eq!(kv.value, kv.version.to_string());
    }
    let put = PutRequest { key: "+visits".into(), ..Default::default() };
    root.call::<Done>("etcdserverpb.KV/Put", &put).await.unwrap();
    assert_eq!(get("+visits").await.version, visits);
}

/// Changes the release's collections and puts them back, and makes copies, whose parts must not
/// take the place of the release's. New keys start with a plus, which the answers leave out.
fn visit_redis(client: &mut RedisClient, visits: i64) {
    assert_eq!(call(client, "INCR +visits"), visits.to_string());
    for command in [
        "HSET large-hash new 1",
        "HDEL large-hash new",
        "SADD large-set new",
        "SREM large-set new",
        "ZADD large-sorted 3 new",
        "ZREM large-sorted new",
    ] {
        assert_eq!(call(client, command), "1", "{command}");
    }
    call(client, "RPUSH large-list new");
    assert_eq!(call(client, "RPOP large-list"), "new");
    for key in ["long-string", "large-hash", "large-list", "large-sorted", "large-stream"] {
        assert_eq!(call(client, &format!("COPY {key} +{key} REPLACE")), "1", "{key}");
    }
}

/// Compares all through each member, and writes through each.
fn compare_and_write(cluster: &Cluster, answers: &Answers, visits: &mut i64) {
    for member in 0..cluster.processes.len() {
        *visits += 1;
        compare_redis(cluster, member, answers);
        visit_redis(&mut log_in(cluster, member), *visits);
        if !answers.etcd.is_empty() {
            compare_etcd(cluster.etcd_ports[member], answers);
            visit_etcd(cluster.etcd_ports[member], answers, *visits);
        }
    }
    assert!(cluster.administer(&["quota"], &[]).unwrap().contains("of a quota of 1.0 GiB"));
}

fn kill_and_restart(cluster: &mut Cluster) {
    let members = 0..cluster.processes.len();
    cluster.processes.fill_with(|| None);
    members.clone().for_each(|member| cluster.restart(member).unwrap());
    members.for_each(|member| cluster.wait_until_ready(member).unwrap());
}

fn check_killed_cluster(engine: &str) {
    let (scratch, answers) = unpack(engine);
    let mut cluster = Cluster::resume(BINARY.as_ref(), scratch).unwrap();
    assert_eq!(cluster.status(0).unwrap().engine, engine);
    let mut visits = 0;
    compare_and_write(&cluster, &answers, &mut visits);
    kill_and_restart(&mut cluster);
    compare_and_write(&cluster, &answers, &mut visits);

    // An audit compares what no command shows, and under HotStuff what the proxy would outvote. It
    // also saves a checkpoint, from which the last start reads.
    for member in 0..cluster.processes.len() {
        wait_until("an audit has passed", || cluster.status(member).ok()?.audited).unwrap();
    }
    kill_and_restart(&mut cluster);
    compare_and_write(&cluster, &answers, &mut visits);
}

#[test]
fn a_killed_quepaxa_cluster_of_version_1_has_every_value() {
    check_killed_cluster("quepaxa");
}

#[test]
fn a_killed_racs_cluster_of_version_1_has_every_value() {
    check_killed_cluster("racs");
}

#[test]
fn a_killed_rabia_cluster_of_version_1_has_every_value() {
    check_killed_cluster("rabia");
}

#[test]
fn a_killed_hotstuff_cluster_of_version_1_has_every_value() {
    check_killed_cluster("hotstuff");
}

#[test]
fn a_backup_of_version_1_has_every_value() {
    let (scratch, answers) = unpack("backup");
    let file = scratch.path().join("backup");
    let mut cluster =
        Cluster::start_from(BINARY.as_ref(), 2, None, &["restore", text(&file)]).unwrap();
    let mut visits = 0;
    compare_and_write(&cluster, &answers, &mut visits);
    kill_and_restart(&mut cluster);
    compare_and_write(&cluster, &answers, &mut visits);
}

/// What the release said about a validator and two wallets.
#[derive(Deserialize)]
struct LedgerAnswers {
    /// JSON-RPC requests, each with its `result`.
    calls: Vec<Value>,
    wallets: BTreeMap<String, WalletAnswers>,
}

#[derive(Deserialize)]
struct WalletAnswers {
    addresses: String,
    balance: String,
}

#[test]
fn a_validator_and_wallets_of_version_1_have_every_payment_and_coin() {
    let (scratch, answers) = unpack::<LedgerAnswers>("ledger");
    let [peer_port, port] = free_ports(2).unwrap().try_into().unwrap();
    let ask = |request: &Value| {
        let request = json!({ "method": request["method"], "params": request["params"] });
        let (_, body) = http_post(port, "/", "", &request.to_string()).ok()?;
        let mut response: Value = serde_json::from_str(&body).ok()?;
        response["error"].is_null().then(|| response["result"].take())
    };
    let serve = || {
        let mut serve = Command::new(BINARY);
        serve.args(["ledger", "serve", "--supervised"]).arg(scratch.path().join("net/a"));
        serve.args([format!("--rpc={port}"), format!("--peer-listen={peer_port}")]);
        let process = Process::spawn(&mut serve, &scratch.path().join("log")).unwrap();
        wait_until("it serves", || ask(&answers.calls[0])).unwrap();
        process
    };
    let wallet = |file: &str, words: &[&str]| {
        let (file, port) = (scratch.path().join(file), port.to_string());
        let output = hedgerow(
            &[&["ledger", "wallet", "--file", text(&file), "--rpc", &port], words].concat(),
        );
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };

    let validator = serve();
    for call in &answers.calls {
        assert_eq!(ask(call).as_ref(), Some(&call["result"]), "{call}");
    }
    for (file, WalletAnswers { addresses, balance }) in &answers.wallets {
        assert_eq!(&wallet(file, &["addresses"]), addresses);
        assert_eq!(&wallet(file, &["balance"]), balance);
    }

    // This leaves so little that it spends every coin of the wallet.
    let [mine, yours] = ["mine.toml", "yours.toml"].map(|file| &answers.wallets[file]);
    let amount = mine.balance.parse::<u64>().unwrap() - 2000;
    wallet("mine.toml", &["pay", &yours.addresses, &amount.to_string()]);
    drop(validator);
    let _validator = serve();
    let received = yours.balance.parse::<u64>().unwrap() + amount;
    assert_eq!(wallet("yours.toml", &["balance"]), received.to_string());
}
