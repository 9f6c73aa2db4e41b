//! What a large Kubernetes cluster asks of its store, beside etcd.

use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Runtime;

use super::Lab;
use crate::Outcome;
use crate::load::kubernetes::{ApiServers, Pace};
use crate::report::Table;
use crate::statistics::{medians, quantile};
use crate::targets::{Deployment, Etcd};
use crate::usage::Usage;

const SPAN: Duration = Duration::from_secs(10);

/// Kubernetes allows about this many pods on a node, and managed services have reached 100,000 nodes.
const OBJECTS_PER_NODE: u64 = 50;

/// A pod is replaced this often.
const CHURN: Pace = Pace(Duration::from_millis(5));

const ROWS: [(&str, usize); 7] = [
    ("Objects loaded a second", 0),
    ("Lease updates a second", 0),
    ("Objects listed a second, in pages of 500", 0),
    ("A put's p99 in ms, with only pods coming and going", 1),
    ("A put's p99 in ms, during lists and a compaction", 1),
    ("A progress request's p99 in ms, meanwhile", 1),
    ("MiB of the largest member, without the page cache", 0),
];

/// The figures of [`ROWS`]. Each round ends with a compaction of what it has written, as Kubernetes' five minutes do.
fn measure(
    lab: &Lab,
    runtime: &Runtime,
    ports: &[u16],
    system: &dyn Deployment,
    objects: u64,
) -> anyhow::Result<Vec<f64>> {
    let servers = runtime.block_on(ApiServers::connect(
        ports,
        objects,
        objects.div_ceil(OBJECTS_PER_NODE),
    ))?;
    lab.note("loading");
    let loaded = runtime.block_on(servers.load())?;
    lab.note("measuring");
    let round = async || {
        let p99 = |times: Vec<f64>| quantile(times, 0.99);
        let watches = servers.watch().await?;
        let updates = servers.update_leases(SPAN).await?;
        let (quiet, _) = (servers.churn_pods(CHURN, SPAN).await?, watches.take_progress_times());
        let (listed, busy, ()) = tokio::try_join!(
            servers.list_pods(SPAN),
            servers.churn_pods(CHURN, SPAN),
            servers.compact()
        )?;
        let progress = p99(watches.take_progress_times());
        watches.close()?;
        let usages =
            system.processes().into_iter().map(Usage::of).collect::<anyhow::Result<Vec<_>>>()?;
        let heap_mib = usages.iter().map(|usage| usage.heap_mib).fold(0.0, f64::max);
        Ok([loaded, updates, listed, p99(quiet), p99(busy), progress, heap_mib])
    };
    Ok(medians(lab.rounds, || runtime.block_on(round()))?.into())
}

/// Three members of each, one system after the other, since both would not fit into memory.
pub fn kubernetes(lab: &Lab, objects: u64) -> anyhow::Result<Outcome> {
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let cluster = lab.start(3)?;
    let ours =
        measure(lab, runtime, &cluster.etcd_ports, &cluster, objects).context("on Hedgerow")?;
    drop(cluster);
    let etcd = Etcd::start(3, None, None)?;
    let theirs = measure(lab, runtime, &etcd.client_ports, &etcd, objects).context("on etcd")?;

    let mut table =
        Table::new([&format!("{objects} objects of 1 KiB"), "Hedgerow", "etcd", "Ratio"]);
    for (((what, digits), ours), theirs) in ROWS.into_iter().zip(ours).zip(theirs) {
        table.push([
            what.into(),
            format!("{ours:.digits$}"),
            format!("{theirs:.digits$}"),
            format!("{:.2}", ours / theirs),
        ]);
    }
    Ok(Outcome::real("Under Kubernetes", table))
}
