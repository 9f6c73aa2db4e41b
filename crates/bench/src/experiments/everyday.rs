//! What applications really send: single commands, deadlines and small scripts.

use super::Lab;
use super::figures::{Comparison, Figures, Pair};
use super::throughput::{Commands, PIPELINED_SET, Run};
use crate::Outcome;
use crate::targets::ValkeyTrio;

const KEY: &str = "k:__rand_int__";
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
const SET_AND_WAIT: &[&str] = &["set", KEY, "v", ";", "waitaof", "1", "1", "0"];

const fn run(name: &'static str, words: &'static [&'static str], requests: u32) -> Run {
    Run { name, commands: Commands::Words(words), depth: 1, requests, ..PIPELINED_SET }
}

const RUNS: [Run; 9] = [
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
];

/// Hedgerow's writes are as safe as that anyway.
const SAFE_RUNS: [Run; 2] = [
    Run { clients: 1, ..run("SET, one client, beside WAITAOF", SET, 2000) },
    run("SET, beside WAITAOF", SET, 30_000),
];

/// `valkey-benchmark` on one cluster and one trio, which take turns and keep their keys throughout.
pub fn everyday(lab: &Lab) -> anyhow::Result<Outcome> {
    let (cluster, trio) = (lab.start(3)?, ValkeyTrio::start()?);
    let mut table = Comparison::new("Valkey trio");
    let waiting = |run| (run, Run { commands: Commands::Words(SET_AND_WAIT), ..run });
    for (ours, theirs) in RUNS.map(|run| (run, run)).into_iter().chain(SAFE_RUNS.map(waiting)) {
        lab.note(ours.name);
        let round = |_| {
            let ours = Figures::of(&cluster, || ours.on(cluster.redis_ports[0]))?;
            Ok(Pair { ours, theirs: Figures::of(&trio, || theirs.on(trio.port))? })
        };
        table.push(ours.name, &(0..lab.rounds).map(round).collect::<anyhow::Result<Vec<_>>>()?);
    }
    Ok(Outcome::real("Everyday work", table.0))
}
