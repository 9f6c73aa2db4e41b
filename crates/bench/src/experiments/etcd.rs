//! The etcd port beside etcd, with one gRPC client for both.

use std::time::{Duration, Instant};

use hedgerow_etcd::proto::WatchCreate;
use tokio::task::JoinSet;

use super::Lab;
use super::figures::{Counted, Figures};
use crate::load::etcd::{call, etcd_client, fill, key_of, watch};
use crate::report::Table;
use crate::statistics::{median, medians, millis};
use crate::targets::{Deployment, Etcd};
use crate::usage::Usage;
use crate::{Outcome, Process};

const KEYS: u64 = 1_000_000;
const CONNECTIONS: u64 = 10;
const CLIENTS_PER_CONNECTION: usize = 100;
const WATCHERS: u64 = 10_000;
const SPAN: Duration = Duration::from_secs(3);

/// Until the last checkpoint has ended and the allocator has given its memory back, a member holds up to 150 MiB more.
const SETTLING: Duration = Duration::from_secs(12);

/// Calls from 1,000 clients.
async fn calls(port: u16, keys: u64, reads: bool) -> anyhow::Result<Counted> {
    let (mut clients, start) = (JoinSet::new(), Instant::now());
    for _ in 0..CONNECTIONS {
        for connection in vec![etcd_client(port).await?; CLIENTS_PER_CONNECTION] {
            clients.spawn(async move {
                let (mut times, mut began) = (Vec::new(), Instant::now());
                while began - start < SPAN {
                    call(&connection, rand::random_range(0..keys), reads).await?;
                    let earlier = std::mem::replace(&mut began, Instant::now());
                    times.push(millis(began - earlier));
                }
                anyhow::Ok(times)
            });
        }
    }
    let times = clients.join_all().await.into_iter().collect::<anyhow::Result<Vec<_>>>()?.concat();
    Ok(Counted::of(&times, start.elapsed()))
}

async fn rate(port: u16, keys: u64, reads: bool) -> anyhow::Result<f64> {
    Ok(calls(port, keys, reads).await?.figures.per_second)
}

async fn median_micros(port: u16) -> anyhow::Result<f64> {
    let (connection, mut times) = (etcd_client(port).await?, Vec::new());
    for key in 0..1000 {
        let start = Instant::now();
        call(&connection, key, false).await?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

/// The share of its puts that a member keeps when each has a watcher.
async fn share_with_watchers(port: u16) -> anyhow::Result<f64> {
    let (unwatched, mut streams) = (rate(port, WATCHERS, false).await?, JoinSet::new());
    for first in 0..CONNECTIONS {
        let keys = (first..WATCHERS).step_by(CONNECTIONS as usize);
        let terms = keys.map(|key| WatchCreate { key: key_of(key), ..Default::default() });
        let mut responses = watch(&etcd_client(port).await?, terms).await?;
        streams.spawn(async move { while let Ok(Some(_)) = responses.next().await {} });
    }
    let watched = rate(port, WATCHERS, false).await?;
    anyhow::ensure!(streams.try_join_next().is_none(), "a stream of watchers has ended");
    Ok(watched / unwatched)
}

async fn resident_mib_when_full(port: u16, process: &Process) -> anyhow::Result<f64> {
    fill(port, KEYS).await?;
    tokio::time::sleep(SETTLING).await;
    Ok(Usage::of(process)?.resident_mib)
}

/// Three members of each, with all clients on the leader.
pub fn etcd(lab: &Lab) -> anyhow::Result<Outcome> {
    let (cluster, etcd) = (lab.start(3)?, Etcd::start(3, None, None)?);
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let leaders = || anyhow::Ok((cluster.leader(0)?, etcd.leader()?));
    let mut table = Table::new(["Over gRPC", "Hedgerow", "etcd", "Ratio"]);
    let mut add = |what: &str, digits: usize, [ours, theirs]: [f64; 2]| {
        table.push([
            what.into(),
            format!("{ours:.digits$}"),
            format!("{theirs:.digits$}"),
            format!("{:.2}", ours / theirs),
        ]);
    };
    let both = |measure: &dyn Fn(u16) -> anyhow::Result<f64>| {
        medians(lab.rounds, || {
            let (ours, theirs) = leaders()?;
            Ok([measure(cluster.etcd_ports[ours])?, measure(etcd.client_ports[theirs])?])
        })
    };
    add("One client's put, p50 in µs", 0, both(&|port| runtime.block_on(median_micros(port)))?);
    for (name, keys, reads) in [("Puts", KEYS, false), ("Linearizable gets", 1000, true)] {
        let figures: [f64; 8] = medians(lab.rounds, || {
            let (ours, theirs) = leaders()?;
            let on = |port| move || runtime.block_on(calls(port, keys, reads));
            let ours = Figures::of(&cluster, on(cluster.etcd_ports[ours]))?;
            let theirs = Figures::of(&etcd, on(etcd.client_ports[theirs]))?;
            let all = [ours, theirs]
                .map(|it| [it.per_second, it.p50_millis, it.p99_millis, it.processor_micros]);
            Ok(all.as_flattened().try_into()?)
        })?;
        let rows = [
            &format!("{name} a second"),
            "Their p50 in ms",
            "Their p99 in ms",
            "Processor µs for each",
        ];
        for (at, what) in rows.into_iter().enumerate() {
            add(what, 0, [figures[at], figures[rows.len() + at]]);
        }
    }
    add(
        "Share of puts kept with 10,000 watchers",
        2,
        both(&|port| runtime.block_on(share_with_watchers(port)))?,
    );
    drop((cluster, etcd));

    let (cluster, etcd) = (lab.start(3)?, Etcd::start(3, None, None)?);
    let ours =
        runtime.block_on(resident_mib_when_full(cluster.etcd_ports[0], cluster.process(0)))?;
    let theirs = runtime.block_on(resident_mib_when_full(etcd.client_ports[0], etcd.process(0)))?;
    add("MiB resident with 1M keys", 0, [ours, theirs]);
    Ok(Outcome::real("Beside etcd", table))
}
