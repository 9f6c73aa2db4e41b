use std::time::Instant;

use super::Lab;
use crate::Outcome;
use crate::load::etcd;
use crate::report::Table;
use crate::statistics::{median, medians};
use crate::targets::{Deployment, Etcd};

const WRITES: u64 = 2000;

/// One client's median write, on the leader and on another member, beside etcd's. The clients run
/// on one thread, since a hop to another would be a good part of it.
pub fn latency(lab: &Lab) -> anyhow::Result<Outcome> {
    let (cluster, etcd) = (lab.start(3)?, Etcd::start(3, None, None)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ours = |offset| {
        let mut client = cluster.client((cluster.leader(0)? + offset) % 3)?;
        median_micros(|key| Ok(client.set(&format!("key:{key:012}"), "12345678")?))
    };
    let theirs = |offset| {
        let port = etcd.client_ports[(etcd.leader()? + offset) % 3usize];
        let connection = runtime.block_on(etcd::etcd_client(port))?;
        median_micros(|key| runtime.block_on(etcd::call(&connection, key, false)))
    };
    let mut table = Table::new(["One client's write, p50", "Hedgerow", "etcd", "Ratio"]);
    for (offset, place) in ["On the leader", "On another member"].into_iter().enumerate() {
        let [ours, theirs] = medians(lab.rounds, || Ok([ours(offset)?, theirs(offset)?]))?;
        let ratio = format!("{:.2}", ours / theirs);
        table.push([place.to_owned(), format!("{ours:.0} µs"), format!("{theirs:.0} µs"), ratio]);
    }
    Ok(Outcome::real("One client", table))
}

fn median_micros(mut write: impl FnMut(u64) -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let timed = |key| {
        let start = Instant::now();
        write(key).map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    Ok(median((0..WRITES).map(timed).collect::<anyhow::Result<Vec<_>>>()?))
}
