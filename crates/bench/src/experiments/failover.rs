use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{Table, medians};
use crate::Cluster;

const WARM_UP: Duration = Duration::from_millis(700);
const WATCH: Duration = Duration::from_secs(1);

/// The longest gap between one client's acknowledged writes on a survivor, in the second after
/// the leader is killed or frozen.
pub fn failover(binary: &Path, rounds: usize) -> anyhow::Result<Table> {
    let mut table =
        Table::new(["Longest gap between writes", "On the next in line", "On the third member"]);
    for (fault, signal) in [("Leader killed", Signal::KILL), ("Leader frozen", Signal::STOP)] {
        let gaps = medians(rounds, || {
            Ok([gap_millis(binary, signal, 1)?, gap_millis(binary, signal, 2)?])
        })?;
        table.push([fault.to_owned(), format!("{:.1} ms", gaps[0]), format!("{:.1} ms", gaps[1])]);
    }
    Ok(table)
}

fn gap_millis(binary: &Path, signal: Signal, offset: usize) -> anyhow::Result<f64> {
    let mut cluster = Cluster::start(binary, 3)?;
    // The lead may move by itself under load, and the fault must hit whoever has it.
    let (leader, mut client) = loop {
        let leader = cluster.leader(0)?;
        let (mut client, start) = (cluster.client((leader + offset) % 3)?, Instant::now());
        while start.elapsed() < WARM_UP {
            client.set("key", "value")?;
        }
        if cluster.leader(0)? == leader {
            break (leader, client);
        }
    };
    client.set("key", "value")?;
    let start = Instant::now();
    cluster.process(leader).signal(signal)?;
    let (mut last, mut longest) = (start, Duration::ZERO);
    while last - start < WATCH {
        client.set("key", "value")?;
        longest = longest.max(last.elapsed());
        last = Instant::now();
    }
    Ok(longest.as_secs_f64() * 1e3)
}
