//! The RDB file that SYNC asks for.

use std::io::{self, Write};

use hedgerow_redis::rdb::{Dataset, Dialect};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::exports::{Exports, STALL_MAX};

/// Counts what is written to it.
#[derive(Default)]
struct Counter(u64);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The reply starts with the file's length, which every client understands. So the file is made twice.
fn write_reply(dataset: &Dataset, output: &mut dyn Write) -> io::Result<()> {
    // The port is Valkey's in all else.
    let (dialect, mut length) = (Dialect::Valkey, Counter::default());
    match dataset.write(dialect, &mut length) {
        Ok(_) => write!(output, "${}\r\n", length.0)
            .and_then(|()| dataset.write(dialect, output).map(drop)),
        Err(why) => write!(output, "-ERR {why}\r\n"),
    }
}

pub(super) async fn send(
    dataset: Dataset,
    exports: &Exports,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut parts = match exports.take_turn() {
        Ok(turn) => turn.start(move |output| write_reply(&dataset, output)),
        Err(why) => {
            drop(dataset);
            return writer.write_all(format!("-ERR {why}\r\n").as_bytes()).await;
        }
    };
    while let Some(part) = parts.recv().await {
        timeout(STALL_MAX, writer.write_all(&part?)).await??;
    }
    Ok(())
}
