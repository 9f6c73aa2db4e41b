use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use hedgerow_disk::{Log, LogOptions, OsDirectory};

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
    let mut table = Table::new(["One client's write, p50", "Hedgerow", "Beside it", "Ratio"]);
    let mut push = |what: &str, [ours, theirs]: [f64; 2]| {
        let ratio = format!("{:.2}", ours / theirs);
        table.push([what.to_owned(), format!("{ours:.0} µs"), format!("{theirs:.0} µs"), ratio]);
    };
    for (offset, place) in ["On the leader", "On another member"].into_iter().enumerate() {
        push(
            &format!("{place}, beside etcd"),
            medians(lab.rounds, || Ok([ours(offset)?, theirs(offset)?]))?,
        );
    }
    for (logs, floor) in [(1, "a lone sync"), (2, "two syncs at once")] {
        let figures = medians(lab.rounds, || Ok([ours(0)?, syncs(logs)? + 2.0 * round_trip()?]))?;
        push(&format!("Beside {floor} and two round trips"), figures);
    }
    Ok(Outcome::real("One client", table))
}

/// The median sync of the slowest of that many logs, each of which has a thread that syncs without pause.
fn syncs(logs: usize) -> anyhow::Result<f64> {
    let scratch = tempfile::tempdir()?;
    let open = |number: usize| {
        let directory = Arc::new(OsDirectory::lock(&scratch.path().join(number.to_string()))?);
        Log::open(directory, LogOptions { segment_bytes: 16 << 20, salt: 0 }, 1, |_, _| Ok(()))
    };
    let logs = (0..logs).map(open).collect::<Result<Vec<_>, _>>()?;
    let start = |mut log: Log| {
        std::thread::spawn(move || median_micros(|_| Ok(log.append(&[0; 100]).map(drop)?)))
    };
    let threads = Vec::from_iter(logs.into_iter().map(start));
    threads.into_iter().try_fold(0.0, |slowest: f64, thread| {
        Ok(slowest.max(thread.join().expect("appending does not panic")?))
    })
}

fn round_trip() -> anyhow::Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut client = TcpStream::connect(listener.local_addr()?)?;
    let server = listener.accept()?.0;
    std::thread::spawn(move || std::io::copy(&mut &server, &mut &server));
    median_micros(|_| Ok(client.write_all(&[0]).and_then(|()| client.read_exact(&mut [0]))?))
}

fn median_micros(mut write: impl FnMut(u64) -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let timed = |key| {
        let start = Instant::now();
        write(key).map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    Ok(median((0..WRITES).map(timed).collect::<anyhow::Result<Vec<_>>>()?))
}
