use std::time::Instant;

use super::Lab;
use crate::report::Table;
use crate::statistics::medians;
use crate::{Outcome, RedisClient};

const SIZES: [u64; 2] = [1_000_000, 10_000_000];
const OPERATIONS: u64 = 200_000;
const FILLED_AT_ONCE: u64 = 100_000;

/// What adds member `#`, what reads it, and what changes a collection around it. `%` is random.
const KINDS: [[&str; 3]; 5] = [
    ["RPUSH k #", "LINDEX k #", "LSET k # %"],
    ["SADD k #", "SISMEMBER k #", "SADD k #.%"],
    ["HSET k # v", "HGET k #", "HSET k # %"],
    ["ZADD k # #", "ZRANK k #", "ZADD k % #"],
    ["XADD k #-1 f v", "XRANGE k # + COUNT 1", "XDEL k #-1"],
];

/// The time of pipelined operations on random members of one large collection, on one member.
pub fn collections(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["Microseconds each", "1M members", "10M members", "Ratio"]);
    for [add, read, write] in KINDS {
        lab.note(add);
        let figures: [f64; 6] = medians(lab.rounds, || {
            let sizes = SIZES.into_iter().map(|size| measure(lab, size, [add, read, write]));
            Ok(sizes.collect::<anyhow::Result<Vec<_>>>()?.as_flattened().try_into()?)
        })?;
        for (at, command) in [read, write, "DEL"].into_iter().enumerate() {
            let (name, small, large) = (command.split(' ').next(), figures[at], figures[3 + at]);
            let [small, large, ratio] = [small, large, large / small].map(|it| format!("{it:.2}"));
            table.push([name.unwrap_or_default().to_owned(), small, large, ratio]);
        }
    }
    Ok(Outcome::real("Large collections", table))
}

/// The microseconds of a read, of a write, and of deleting it all and writing once more.
fn measure(lab: &Lab, size: u64, [add, read, write]: [&str; 3]) -> anyhow::Result<[f64; 3]> {
    let cluster = lab.start(1)?;
    let client = &mut cluster.client(0)?;
    let line = |form: &str, member: u64| {
        let random = rand::random_range(0..size).to_string();
        form.replace('#', &member.to_string()).replace('%', &random) + "\n"
    };
    for first in (0..size).step_by(FILLED_AT_ONCE as usize) {
        micros(client, (first..first + FILLED_AT_ONCE).map(|it| line(add, it)).collect())?;
    }
    let mut each = |form| {
        let lines = (0..OPERATIONS).map(|_| line(form, rand::random_range(0..size))).collect();
        micros(client, lines).map(|all| all / OPERATIONS as f64)
    };
    Ok([
        each(read)?,
        each(write)?,
        micros(client, "DEL k\n".into())? + micros(client, "INCR n\n".into())?,
    ])
}

/// How long it takes until all of `lines` have been answered.
fn micros(client: &mut RedisClient, lines: String) -> anyhow::Result<f64> {
    let began = Instant::now();
    client.run(&lines)?;
    Ok(began.elapsed().as_secs_f64() * 1e6)
}
