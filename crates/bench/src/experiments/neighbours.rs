//! What small clients notice of another's large command.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hedgerow_etcd::proto::{
    Compare, DeleteRequest, Done, PutRequest, RangeRequest, RequestOp, TxnRequest, compare,
    request_op,
};
use prost::Message;
use tokio::runtime::{Builder, Runtime};

use super::Lab;
use crate::load::etcd::{call, etcd_client, fill, key_of};
use crate::report::Table;
use crate::statistics::{median, millis};
use crate::targets::{Etcd, ValkeyTrio};
use crate::{Outcome, RedisClient};

const SIZE: u64 = 1_000_000;
const FILLED_AT_ONCE: u64 = 50_000;
const COMPARED_KEYS: u64 = 200_000;
const COMPARISONS: i64 = 64;

/// Between a small client's requests, so that it leaves the cores to the servers.
const PAUSE: Duration = Duration::from_millis(2);

/// Before each command, for the checkpoints and sweeps of the one before.
const REST: Duration = Duration::from_secs(2);

/// A large Redis command.
struct Row {
    name: &'static str,
    command: &'static str,
    /// Where the small clients write meanwhile. They read in database 0, which has the data.
    written_db: u8,
}

const fn row(name: &'static str, command: &'static str) -> Row {
    Row { name, command, written_db: 0 }
}

const REDIS_ROWS: [Row; 8] = [
    row("`KEYS`", "KEYS *"),
    row("`SORT`", "SORT set"),
    row(
        "A read-only script",
        "EVAL_RO \"local n = 0 for i = 1, 1e6 do n = n + redis.call('sismember', KEYS[1], i) end return n\" 1 set",
    ),
    row("`ZUNIONSTORE`", "ZUNIONSTORE ranked 1 set"),
    row("`SUNIONSTORE`", "SUNIONSTORE union set"),
    row("`COPY`", "COPY set copy"),
    row("`SORT STORE`", "SORT set STORE sorted"),
    Row {
        name: "A script that deletes half the keys",
        command: "EVAL \"local at = '0' repeat local page = redis.call('scan', at, 'match', 'site1:*') \
            at = page[1] for _, key in ipairs(page[2]) do redis.call('del', key) end until at == '0'\" 0",
        written_db: 1,
    },
];

const ETCD_ROWS: [&str; 3] = [
    "etcd: a range",
    "etcd: deleting a range",
    "etcd: a transaction that compares 200,000 keys 64 times",
];

/// In milliseconds. A request that has failed, as by a timeout, counts as endless.
#[derive(Clone, Copy)]
struct Times {
    command: f64,
    slowest_small_request: f64,
}

fn time(request: impl FnOnce() -> anyhow::Result<()>) -> f64 {
    let began = Instant::now();
    request().map_or(f64::INFINITY, |()| millis(began.elapsed()))
}

/// One request after another of a small client.
type SmallClient<'a> = Box<dyn FnMut(u64) -> anyhow::Result<()> + Send + 'a>;

/// Runs `large` while each of `clients` works on a thread of its own. They go on for a while afterwards, for the
/// work that the command leaves behind.
fn beside(clients: Vec<SmallClient<'_>>, large: impl FnOnce() -> anyhow::Result<()>) -> Times {
    std::thread::sleep(REST);
    let is_over = AtomicBool::new(false);
    let work = |mut client: SmallClient<'_>| {
        let numbers =
            (0..).take_while(|_| !is_over.load(Relaxed)).inspect(|_| std::thread::sleep(PAUSE));
        numbers.map(|number| time(|| client(number))).fold(0.0, f64::max)
    };
    std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(clients.into_iter().map(|client| scope.spawn(|| work(client))));
        let command = time(large);
        std::thread::sleep(REST);
        is_over.store(true, Relaxed);
        let slowest = threads.into_iter().map(|it| it.join().expect("a client does not panic"));
        Times { command, slowest_small_request: slowest.fold(0.0, f64::max) }
    })
}

/// The large commands go to the first of `ports`.
fn redis_rows(lab: &Lab, ports: &[u16]) -> anyhow::Result<Vec<Times>> {
    let large = &mut RedisClient::connect(ports[0])?;
    for first in (0..SIZE).step_by(FILLED_AT_ONCE as usize) {
        let line = |number| format!("SADD set {number}\nSET site{}:{number} v\n", number % 2);
        large.run(&String::from_iter((first..first + FILLED_AT_ONCE).map(line)))?;
    }
    let measure = |row: &Row| {
        lab.note(row.name);
        let small = |&port: &u16| {
            let (mut reader, mut writer) =
                (RedisClient::connect(port)?, RedisClient::connect(port)?);
            writer.run(&format!("SELECT {}\n", row.written_db))?;
            anyhow::Ok(Box::new(move |number: u64| match number % 2 {
                0 => reader.run("GET site0:0\n"),
                _ => Ok(writer.set("small", "v")?),
            }) as SmallClient<'_>)
        };
        let clients = ports.iter().map(small).collect::<anyhow::Result<_>>()?;
        Ok(beside(clients, || large.run(&format!("{}\n", row.command))))
    };
    REDIS_ROWS.iter().map(measure).collect()
}

fn etcd_rows(lab: &Lab, ports: &[u16]) -> anyhow::Result<Vec<Times>> {
    let runtime = Builder::new_multi_thread().enable_all().build()?;
    runtime.block_on(fill(ports[0], SIZE + COMPARED_KEYS))?;
    let (key, range_end) = (key_of(0), key_of(SIZE));
    let range =
        RangeRequest { key: key.clone(), range_end: range_end.clone(), ..Default::default() };
    // They differ, so that each has to be made.
    let is_below = |version| Compare {
        key: key_of(SIZE),
        range_end: key_of(SIZE + COMPARED_KEYS),
        result: compare::Relation::Less.into(),
        version,
        ..Default::default()
    };
    let put = request_op::Request::RequestPut(PutRequest {
        key: "compared".into(),
        ..Default::default()
    });
    let txn = TxnRequest {
        compare: (2..2 + COMPARISONS).map(is_below).collect(),
        success: vec![RequestOp { request: Some(put) }],
        ..Default::default()
    };
    let delete = DeleteRequest { key, range_end, prev_kv: false };
    lab.note("etcd");
    Ok(vec![
        etcd_row(&runtime, ports, "Range", &range)?,
        etcd_row(&runtime, ports, "DeleteRange", &delete)?,
        // It comes last, since etcd goes on with it long after it has timed out.
        etcd_row(&runtime, ports, "Txn", &txn)?,
    ])
}

/// The small clients use the key after those that were filled.
fn etcd_row(
    runtime: &Runtime,
    ports: &[u16],
    method: &str,
    request: &impl Message,
) -> anyhow::Result<Times> {
    let small = |&port: &u16| {
        let connection = runtime.block_on(etcd_client(port))?;
        let client = move |number: u64| {
            runtime.block_on(call(&connection, SIZE + COMPARED_KEYS, number.is_multiple_of(2)))
        };
        anyhow::Ok(Box::new(client) as SmallClient<'_>)
    };
    let (large, method) =
        (runtime.block_on(etcd_client(ports[0]))?, format!("etcdserverpb.KV/{method}"));
    Ok(beside(ports.iter().map(small).collect::<anyhow::Result<_>>()?, || {
        let Done { .. } = runtime.block_on(large.call(&method, request))?;
        Ok(())
    }))
}

/// Three members beside Valkey's trio and beside three of etcd, with a small client on every member that takes
/// writes.
pub fn neighbours(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut rounds = Vec::new();
    for _ in 0..lab.rounds {
        let mut ours = redis_rows(lab, &lab.start(3)?.redis_ports)?;
        let mut theirs = redis_rows(lab, &[ValkeyTrio::start()?.port])?;
        ours.extend(etcd_rows(lab, &lab.start(3)?.etcd_ports)?);
        theirs.extend(etcd_rows(lab, &Etcd::start(3, None, None)?.client_ports)?);
        rounds.push([ours, theirs]);
    }
    let mut table = Table::new([
        "Over a million elements",
        "Slowest small request, ms",
        "Beside the peer",
        "The command, ms",
        "At the peer",
        "Ratio",
    ]);
    for (at, name) in REDIS_ROWS.iter().map(|row| row.name).chain(ETCD_ROWS).enumerate() {
        let medians = |of: fn(Times) -> f64| {
            [0, 1].map(|system| median(rounds.iter().map(|it| of(it[system][at]))))
        };
        let (waits, times) = (medians(|it| it.slowest_small_request), medians(|it| it.command));
        let show = |figure: f64, digits: usize| {
            if figure.is_finite() { format!("{figure:.digits$}") } else { "Fails".into() }
        };
        let [[our_wait, their_wait], [ours, theirs]] =
            [waits, times].map(|pair| pair.map(|it| show(it, 0)));
        let ratio = if times[1].is_finite() { show(times[0] / times[1], 1) } else { String::new() };
        table.push([name.into(), our_wait, their_wait, ours, theirs, ratio]);
    }
    Ok(Outcome::real("Beside a large command", table))
}
