//! Pipelined SETs of 8-byte values on one connection, with the latency of each burst.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::RedisClient;

pub(crate) const BURST_WRITES: usize = 64;

/// As many writes are in flight as with 50 clients that each pipeline a burst.
const BURSTS_IN_FLIGHT: usize = 50;

const OK: &[u8] = b"+OK\r\n";

/// When a burst was due to be sent, and how long after that it was answered.
pub(crate) type Sample = (Instant, Duration);

/// A load that runs until it is stopped, or out of keys.
pub(crate) struct Load {
    is_stopped: Arc<AtomicBool>,
    reader: JoinHandle<anyhow::Result<Vec<Sample>>>,
}

impl Load {
    /// Sets each of the first `keys` once, and returns when that is done.
    pub(crate) fn fill(client: RedisClient, keys: u64) -> anyhow::Result<()> {
        Self::start(client, 0..keys, None)?.finish().map(drop)
    }

    /// Sets random ones of the first `keys`: a burst each `interval`, or as fast as they are taken.
    pub(crate) fn random(
        client: RedisClient,
        keys: u64,
        interval: Option<Duration>,
    ) -> anyhow::Result<Self> {
        Self::start(client, std::iter::repeat_with(move || rand::random_range(0..keys)), interval)
    }

    fn start(
        client: RedisClient,
        mut keys: impl Iterator<Item = u64> + Send + 'static,
        interval: Option<Duration>,
    ) -> anyhow::Result<Self> {
        let (mut requests, mut replies) = (client.stream.try_clone()?, client.stream);
        let (is_stopped, (sent, unanswered)) = (Arc::default(), sync_channel(BURSTS_IN_FLIGHT - 1));
        let stop: Arc<AtomicBool> = Arc::clone(&is_stopped);
        let writer = std::thread::spawn(move || {
            let (mut due, mut burst) = (Instant::now(), Vec::new());
            while !stop.load(Ordering::Relaxed) {
                burst.clear();
                let count =
                    keys.by_ref().take(BURST_WRITES).map(|key| set(&mut burst, key)).count();
                due = interval.map_or_else(Instant::now, |interval| due + interval);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                requests.write_all(&burst)?;
                if count == 0 || sent.send((due, count)).is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        });
        let reader = std::thread::spawn(move || {
            let (mut samples, mut buffer) = (Vec::new(), [0; BURST_WRITES * OK.len()]);
            for (due, count) in unanswered {
                let answers = &mut buffer[..count * OK.len()];
                replies.read_exact(answers)?;
                let are_ok = answers.chunks(OK.len()).all(|answer| answer == OK);
                ensure!(are_ok, "a SET failed: {}", String::from_utf8_lossy(answers));
                samples.push((due, due.elapsed()));
            }
            writer.join().expect("the writer does not panic").map(|()| samples)
        });
        Ok(Self { is_stopped, reader })
    }

    pub(crate) fn stop(self) -> anyhow::Result<Vec<Sample>> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.finish()
    }

    fn finish(self) -> anyhow::Result<Vec<Sample>> {
        self.reader.join().expect("the reader does not panic")
    }
}

/// The same request as `valkey-benchmark` sends.
fn set(burst: &mut Vec<u8>, key: u64) {
    let _ = write!(burst, "*3\r\n$3\r\nSET\r\n$16\r\nkey:{key:012}\r\n$8\r\n12345678\r\n");
}
