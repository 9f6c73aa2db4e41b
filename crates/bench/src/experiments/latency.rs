use std::path::Path;
use std::time::Instant;

use super::{Table, median, medians};
use crate::Cluster;
use crate::targets::{Etcd, EtcdClient};

const WRITES: usize = 2000;

/// One client's median write, on the leader and on another member, beside etcd's.
pub fn latency(binary: &Path, rounds: usize) -> anyhow::Result<Table> {
    let (cluster, etcd) = (Cluster::start(binary, 3)?, Etcd::start()?);
    let ours = |offset| {
        let mut client = cluster.client((cluster.leader(0)? + offset) % 3)?;
        median_micros(|key| Ok(client.set(key, "12345678")?))
    };
    let theirs = |offset| {
        let mut client =
            EtcdClient::connect(etcd.client_ports[(etcd.leader()? + offset) % 3usize])?;
        median_micros(|key| client.put(key, "12345678"))
    };
    let mut table = Table::new(["One client's write, p50", "Hedgerow", "etcd", "Ratio"]);
    for (offset, place) in ["On the leader", "On another member"].into_iter().enumerate() {
        let [ours, theirs] = medians(rounds, || Ok([ours(offset)?, theirs(offset)?]))?;
        let ratio = format!("{:.2}", ours / theirs);
        table.push([place.to_owned(), format!("{ours:.0} µs"), format!("{theirs:.0} µs"), ratio]);
    }
    Ok(table)
}

fn median_micros(mut write: impl FnMut(&str) -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let timed = |number| {
        let (key, start) = (format!("key:{number:012}"), Instant::now());
        write(&key).map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    Ok(median((0..WRITES).map(timed).collect::<anyhow::Result<Vec<_>>>()?))
}
