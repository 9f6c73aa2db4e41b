use std::time::Duration;

use super::Lab;
use crate::load::etcd::{call, etcd_client};
use crate::report::Table;
use crate::usage::Usage;
use crate::{Outcome, process};

const SETTLE: Duration = Duration::from_secs(1);
const WATCH: Duration = Duration::from_secs(10);
const CONNECTIONS_PER_PORT: usize = 5000;

/// What a member of an idle cluster uses over ten seconds, after a thousand writes: with no clients,
/// and with many that have each read once.
pub fn idle(lab: &Lab) -> anyhow::Result<Outcome> {
    process::allow_many_descriptors();
    let cluster = lab.start(3)?;
    let mut client = cluster.client(0)?;
    (0..1000).try_for_each(|number| client.set(&format!("key:{number}"), "value"))?;

    let mut table = Table::new(["Idle member", "Resident", "Share of a core", "Written to disk"]);
    let mut watch = |what: &str| {
        std::thread::sleep(SETTLE);
        let before = Usage::of(cluster.process(0))?;
        std::thread::sleep(WATCH);
        let after = Usage::of(cluster.process(0))?;
        let busy = after.processor.saturating_sub(before.processor).div_duration_f64(WATCH);
        table.push([
            what.to_owned(),
            format!("{:.1} MiB", after.resident_mib),
            format!("{:.2}%", busy * 100.0),
            format!("{} bytes", after.written_bytes - before.written_bytes),
        ]);
        anyhow::Ok(())
    };
    watch("No clients")?;

    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS_PER_PORT {
        clients.push_mut(cluster.client(0)?).call(&["GET", "key:0"])?;
    }
    watch("5,000 Redis connections")?;

    let (runtime, mut connections) = (tokio::runtime::Runtime::new()?, Vec::new());
    for _ in 0..CONNECTIONS_PER_PORT {
        let connection = runtime.block_on(etcd_client(cluster.etcd_ports[0]))?;
        runtime.block_on(call(connections.push_mut(connection), 0, true))?;
    }
    watch("And 5,000 over gRPC")?;
    Ok(Outcome::real("At rest", table))
}
