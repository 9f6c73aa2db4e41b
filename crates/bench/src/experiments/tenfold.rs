//! Whether ten times the work takes more than ten times the time or the memory.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, ensure};
use hedgerow_etcd::proto::WatchCreate;

use super::Lab;
use crate::load::etcd::{etcd_client, fill, key_of, watch};
use crate::report::Table;
use crate::statistics::{medians, millis};
use crate::usage::Usage;
use crate::{Cluster, Outcome, process};

type Work = fn(&Cluster, u64) -> anyhow::Result<()>;

/// Each with its smaller size.
const WORKS: [(&str, u64, Work); 8] = [
    ("Bytes of a value, set and read ten times", 1 << 20, value),
    ("Commands in a pipeline", 200_000, pipeline),
    ("Commands in a transaction", 50_000, transaction),
    ("Keys", 500_000, keys),
    ("Clients blocked on one list", 500, blocked),
    ("Watchers of a key each", 10_000, |cluster, size| watchers(cluster, size, Span::Own)),
    ("Watchers of a range each", 10_000, |cluster, size| watchers(cluster, size, Span::Range)),
    ("Watchers of one key", 10_000, |cluster, size| watchers(cluster, size, Span::Shared)),
];

/// Each work runs on a new cluster. Its memory is how far the member's peak rises.
pub fn tenfold(lab: &Lab) -> anyhow::Result<Outcome> {
    process::allow_many_descriptors();
    let mut table =
        Table::new(["Work", "Size", "ms", "At tenfold", "Ratio", "MiB", "At tenfold", "Ratio"]);
    for (name, size, work) in WORKS {
        lab.note(name);
        let measure = |size| {
            let cluster = lab.start(3)?;
            let (before, began) = (Usage::of(cluster.process(0))?, Instant::now());
            work(&cluster, size).context(name)?;
            let time = millis(began.elapsed());
            anyhow::Ok([time, Usage::of(cluster.process(0))?.peak_mib - before.resident_mib])
        };
        let [time, memory, more_time, more_memory] = medians(lab.rounds, || {
            Ok([measure(size)?, measure(10 * size)?].as_flattened().try_into()?)
        })?;
        table.push([
            name.to_owned(),
            size.to_string(),
            format!("{time:.0}"),
            format!("{more_time:.0}"),
            format!("{:.1}", more_time / time),
            format!("{memory:.0}"),
            format!("{more_memory:.0}"),
            format!("{:.1}", more_memory / memory),
        ]);
    }
    Ok(Outcome::real("Ten times the work", table))
}

fn value(cluster: &Cluster, bytes: u64) -> anyhow::Result<()> {
    let (mut client, value) = (cluster.client(0)?, vec![b'v'; bytes as usize]);
    for _ in 0..10 {
        client.set("k", &value)?;
        client.run("GET k\n")?;
    }
    Ok(())
}

fn pipeline(cluster: &Cluster, commands: u64) -> anyhow::Result<()> {
    cluster.client(0)?.run(&"INCR k\n".repeat(commands as usize))
}

fn sets(keys: std::ops::Range<u64>) -> String {
    keys.map(|key| format!("SET key:{key} 12345678\n")).collect()
}

fn transaction(cluster: &Cluster, commands: u64) -> anyhow::Result<()> {
    cluster.client(0)?.run(&format!("MULTI\n{}EXEC\n", sets(0..commands)))
}

fn keys(cluster: &Cluster, keys: u64) -> anyhow::Result<()> {
    const AT_ONCE: u64 = 100_000;
    let mut client = cluster.client(0)?;
    (0..keys / AT_ONCE).try_for_each(|run| client.run(&sets(run * AT_ONCE..(run + 1) * AT_ONCE)))
}

fn blocked(cluster: &Cluster, clients: u64) -> anyhow::Result<()> {
    let mut waiters = Vec::new();
    for _ in 0..clients {
        waiters.push_mut(cluster.client(0)?).stream.write_all(b"BLPOP k 0\n")?;
    }
    cluster.client(0)?.run(&"RPUSH k v\n".repeat(waiters.len()))?;
    waiters.iter_mut().try_for_each(|waiter| Ok(waiter.reply().map(drop)?))
}

/// Which keys each watcher watches.
#[derive(Clone, Copy, PartialEq)]
enum Span {
    Own,
    Range,
    Shared,
}

/// Creates the watchers, and waits until each has had one event.
fn watchers(cluster: &Cluster, count: u64, span: Span) -> anyhow::Result<()> {
    let keys = if span == Span::Shared { 1 } else { count };
    let terms = (0..count).map(|at| WatchCreate {
        key: key_of(at % keys),
        range_end: if span == Span::Range { key_of(at + 1) } else { Default::default() },
        ..Default::default()
    });
    let port = cluster.etcd_ports[0];
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut responses = watch(&etcd_client(port).await?, terms).await?;
        let hear = async {
            for _ in 0..count {
                let response = responses.next().await?.context("the watch ended")?;
                ensure!(response.events.len() == 1, "a watcher got {response:?}");
            }
            Ok(())
        };
        tokio::try_join!(hear, fill(port, keys)).map(drop)
    })
}
