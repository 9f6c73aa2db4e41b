//! What applications really send: single commands, deadlines and small scripts.

use std::io::Write;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::Lab;
use super::figures::{Comparison, Counted, Figures, Pair};
use super::throughput::{Commands, PIPELINED_SET, Run};
use crate::statistics::millis;
use crate::targets::ValkeyTrio;
use crate::{Frame, Outcome, RedisClient};

/// Runs on the server at a port.
type Load<'a> = &'a dyn Fn(u16) -> anyhow::Result<Counted>;

const KEY: &str = "k:__rand_int__";
const MEMBER: &str = "e:__rand_int__";
const SET: &[&str] = &["set", KEY, "v"];
const LIMITER: &[&str] = &[
    "eval",
    "local n=redis.call('incr',KEYS[1]) if n==1 then redis.call('expire',KEYS[1],600) end return n",
    "1",
    "r:__rand_int__",
];
const READER: &[&str] = &["eval_ro", "return redis.call('get',KEYS[1])", "1", KEY];

/// The primary answers once it and one replica have synced the write. That is the nearest that Valkey comes to a
/// quorum, although a failover may still choose the other replica.
const WAIT_FOR_REPLICA: &str = "WAITAOF 1 1 0\n";
const SPAN: Duration = Duration::from_secs(1);

const fn run(name: &'static str, words: &'static [&'static str], requests: u32) -> Run {
    Run { name, commands: Commands::Words(words), depth: 1, requests, ..PIPELINED_SET }
}

const RUNS: [Run; 13] = [
    Run { clients: 1, ..run("SET, one client", SET, 2000) },
    run("SET", SET, 30_000),
    run("GET", &["get", KEY], 50_000),
    Run { depth: 64, ..run("SET, -P 64", SET, 400_000) },
    Run {
        depth: 64,
        ..run("SET with EX, -P 64", &["set", "e:__rand_int__", "v", "ex", "600"], 200_000)
    },
    run("A rate limiter's script", LIMITER, 20_000),
    Run { depth: 16, ..run("The same, -P 16", LIMITER, 50_000) },
    Run { depth: 16, ..run("A read-only script, -P 16", READER, 80_000) },
    Run { depth: 16, ..run("PUBLISH, -P 16", &["publish", "news", "hello"], 200_000) },
    Run { depth: 64, ..run("PFADD, -P 64", &["pfadd", "sketch", MEMBER], 300_000) },
    Run {
        depth: 64,
        ..run(
            "GEOADD, -P 64",
            &["geoadd", "places", "13.__rand_int__", "38.__rand_int__", MEMBER],
            100_000,
        )
    },
    // This makes the fields that the next run gives deadlines.
    Run { depth: 64, ..run("HSET, -P 64", &["hset", "fields", MEMBER, "v"], 200_000) },
    Run {
        depth: 64,
        ..run("HEXPIRE, -P 64", &["hexpire", "fields", "6000", "fields", "1", MEMBER], 150_000)
    },
];

/// Each client sends a `SET` and the commands of `sequel` together, again and again. `valkey-benchmark` would time only
/// the first reply.
fn writes(port: u16, clients: usize, sequel: &str) -> anyhow::Result<Counted> {
    let start = Instant::now();
    let write = || {
        let (mut client, mut times) = (RedisClient::connect(port)?, Vec::new());
        while start.elapsed() < SPAN {
            let (key, began) = (rand::random_range(0..1_000_000), Instant::now());
            let request = format!("SET k:{key:012} v\n{sequel}");
            client.stream.write_all(request.as_bytes())?;
            for _ in request.lines() {
                let reply = client.reply()?;
                ensure!(!matches!(reply, Frame::Error(_)), "a write was answered with {reply:?}");
            }
            times.push(millis(began.elapsed()));
        }
        Ok(times)
    };
    let times = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..clients).map(|_| scope.spawn(write)));
        let join =
            |thread: ScopedJoinHandle<'_, _>| thread.join().expect("a client does not panic");
        threads.into_iter().map(join).collect::<anyhow::Result<Vec<_>>>()
    })?;
    Ok(Counted::of(&times.concat(), start.elapsed()))
}

/// `valkey-benchmark` on one cluster and one trio, which take turns and keep their keys throughout.
pub fn everyday(lab: &Lab) -> anyhow::Result<Outcome> {
    let (cluster, trio) = (lab.start(3)?, ValkeyTrio::start()?);
    let mut table = Comparison::new("Valkey trio");
    let mut compare = |name: &str, ours: Load<'_>, theirs: Load<'_>| {
        lab.note(name);
        let round = |_| {
            let ours = Figures::of(&cluster, || ours(cluster.redis_ports[0]))?;
            Ok(Pair { ours, theirs: Figures::of(&trio, || theirs(trio.port))? })
        };
        table.push(name, &(0..lab.rounds).map(round).collect::<anyhow::Result<Vec<_>>>()?);
        anyhow::Ok(())
    };
    for run in RUNS {
        compare(run.name, &|port| run.on(port), &|port| run.on(port))?;
    }
    for (name, clients) in [("SET, one client, beside WAITAOF", 1), ("SET, beside WAITAOF", 50)] {
        compare(name, &|port| writes(port, clients, ""), &|port| {
            writes(port, clients, WAIT_FOR_REPLICA)
        })?;
    }
    Ok(Outcome::real("Everyday work", table.0))
}
