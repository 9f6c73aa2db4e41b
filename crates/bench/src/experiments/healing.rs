use std::fs;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::Context;

use super::Lab;
use crate::report::Table;
use crate::usage::loopback_bytes;
use crate::{Cluster, Outcome, wait_until};

const KEYS: u64 = 10_000_000;
const COMMANDS_AT_ONCE: usize = 100_000;
const PATIENT: usize = 2;
const MIB: f64 = (1 << 20) as f64;

/// A member that misses one key in this many changes.
const KEYS_PER_CHANGE: usize = 100;

/// More than its peers keep of the log for a member that is down.
const FORGOTTEN_MIB: usize = 150;

/// What a store of 10M keys takes to be repaired, to catch up, and to shrink. The bytes moved are all that passes over
/// loopback meanwhile, heartbeats and the polling included.
pub fn healing(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new(["10M keys", "Seconds", "MiB", "Beside", "Its MiB", "Ratio"]);
    let mut push = |name: &str, Cost { seconds, bytes }: Cost, beside: &str, other_bytes: u64| {
        let (mib, other_mib) = (bytes as f64 / MIB, other_bytes as f64 / MIB);
        let [mib, other_mib, ratio] =
            [format!("{mib:.2}"), format!("{other_mib:.1}"), format!("{:.4}", mib / other_mib)];
        table.push([name.into(), format!("{seconds:.1}"), mib, beside.into(), other_mib, ratio]);
    };
    let mut cluster = lab.start(3)?;
    run_all(&cluster, (0..KEYS).map(|key| format!("SET {} 12345678\n", name_of(key))))?;
    for (name, command) in
        [("Moved to repair a block that a read met", "GET"), ("That a write met", "INCR")]
    {
        let cost = repair(&cluster, command)?;
        push(name, cost, "The store", cluster.status(PATIENT)?.stored_bytes);
    }
    for value_bytes in [8, 100] {
        let changed_bytes = KEYS / KEYS_PER_CHANGE as u64 * (name_of(0).len() + value_bytes) as u64;
        let name = format!("Moved to catch up on 1% of the keys, with {value_bytes}-byte values");
        push(&name, catch_up(&mut cluster, value_bytes)?, "Those keys and values", changed_bytes);
    }
    let cost = shrink(&cluster)?;
    push(
        "The file after 90% are deleted",
        cost,
        "Its tables",
        cluster.status(PATIENT)?.stored_bytes,
    );
    Ok(Outcome::real("Healing", table))
}

struct Cost {
    seconds: f64,
    bytes: u64,
}

fn name_of(key: u64) -> String {
    format!("key:{key:012}")
}

/// Fails at the first error that a command gets.
fn run_all(cluster: &Cluster, commands: impl Iterator<Item = String>) -> anyhow::Result<()> {
    let (mut client, mut commands) = (cluster.client(0)?, commands.peekable());
    while commands.peek().is_some() {
        client.run(&String::from_iter(commands.by_ref().take(COMMANDS_AT_ONCE)))?;
    }
    Ok(())
}

fn traffic_of(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<Cost> {
    let (start, before) = (Instant::now(), loopback_bytes()?);
    work()?;
    Ok(Cost { seconds: start.elapsed().as_secs_f64(), bytes: loopback_bytes()? - before })
}

fn wait_until_saved(cluster: &Cluster) -> anyhow::Result<()> {
    // Only changes call for a checkpoint, so the latest decision must hold one.
    cluster.client(0)?.set("saved", "1")?;
    let applied = cluster.status(0)?.applied;
    let has_saved = |member: usize| {
        cluster.processes[member].is_none()
            || cluster
                .status(member)
                .is_ok_and(|it| it.checkpointed >= applied && !it.checkpointing)
    };
    wait_until("all is saved", || (0..3).all(has_saved).then_some(()))
}

/// Flips a bit of a record, and has `command` meet it.
fn repair(cluster: &Cluster, command: &str) -> anyhow::Result<Cost> {
    let key = format!("met-by-{command}");
    cluster.client(0)?.set(&key, "1")?;
    wait_until_saved(cluster)?;
    let path = cluster.home(PATIENT).join("data/store.trie");
    let found = fs::read(&path)?.windows(key.len()).position(|bytes| bytes == key.as_bytes());
    let offset = found.context("the store lacks the key")? as u64;
    let repairs = cluster.status(PATIENT)?.repairs;
    fs::OpenOptions::new()
        .write(true)
        .open(path)?
        .write_all_at(&[key.as_bytes()[0] ^ 1], offset)?;
    traffic_of(|| {
        cluster.client(PATIENT)?.call(&[command, &key])?;
        wait_until("it is repaired", || {
            cluster.status(PATIENT).ok().filter(|it| it.repairs > repairs && it.ready)
        })
        .map(drop)
    })
}

fn catch_up(cluster: &mut Cluster, value_bytes: usize) -> anyhow::Result<Cost> {
    cluster.processes[PATIENT] = None;
    let value = "x".repeat(value_bytes);
    run_all(
        cluster,
        (0..KEYS).step_by(KEYS_PER_CHANGE).map(|key| format!("SET {} {value}\n", name_of(key))),
    )?;
    let mut client = cluster.client(0)?;
    (0..FORGOTTEN_MIB).try_for_each(|_| client.set("filler", vec![0; 1 << 20]))?;
    client.call(&["DEL", "filler"])?;
    wait_until_saved(cluster)?;
    traffic_of(|| cluster.restart(PATIENT).and_then(|()| cluster.wait_until_ready(PATIENT)))
}

/// The time runs from the last deletion until the file is no larger than twice its tables and 32 MiB.
fn shrink(cluster: &Cluster) -> anyhow::Result<Cost> {
    run_all(
        cluster,
        (0..KEYS).filter(|key| key % 10 != 1).map(|key| format!("DEL {}\n", name_of(key))),
    )?;
    let (start, mut client) = (Instant::now(), cluster.client(PATIENT)?);
    wait_until_saved(cluster)?;
    let has_shrunk = || {
        if let Err(error) = client.set("meanwhile", "1") {
            return Some(Err(error));
        }
        let status = cluster.status(PATIENT).ok()?;
        (status.store_file_bytes <= 2 * status.stored_bytes + (32 << 20))
            .then_some(Ok(status.store_file_bytes))
    };
    let bytes = wait_until("the file has shrunk", has_shrunk)??;
    Ok(Cost { seconds: start.elapsed().as_secs_f64(), bytes })
}
