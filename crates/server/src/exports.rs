//! Sending a file that a thread of its own writes, as fast as the client reads.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const PART_BYTES: usize = 256 << 10;

/// Each holds a clone of the data, and so the changes that were unsaved when it began.
const EXPORTS_MAX: usize = 2;

/// A client that reads nothing for this long is cut off, since the store reuses no space meanwhile.
pub(crate) const STALL_MAX: Duration = Duration::from_secs(60);

/// The exports of one port.
pub(crate) struct Exports(Arc<Semaphore>);

impl Default for Exports {
    fn default() -> Self {
        Self(Semaphore::new(EXPORTS_MAX).into())
    }
}

/// The right to one export.
pub(crate) struct Turn(OwnedSemaphorePermit);

/// The parts of a file, which end early with an error if it cannot be written. The writer stops once this is dropped.
pub(crate) type Parts = mpsc::Receiver<io::Result<Bytes>>;

/// Turns writes into [`Parts`].
struct Sender(mpsc::Sender<io::Result<Bytes>>);

impl Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let part = Bytes::copy_from_slice(&bytes[..bytes.len().min(PART_BYTES)]);
        let count = part.len();
        self.0.blocking_send(Ok(part)).map(|()| count).or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Exports {
    pub(crate) fn take_turn(&self) -> Result<Turn, &'static str> {
        self.0
            .clone()
            .try_acquire_owned()
            .map(Turn)
            .or(Err("this member is sending two snapshots already"))
    }
}

impl Turn {
    pub(crate) fn start(
        self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Parts {
        let (sender, parts) = mpsc::channel(2);
        tokio::task::spawn_blocking(move || {
            let _turn = self.0;
            let mut output = BufWriter::with_capacity(PART_BYTES, Sender(sender.clone()));
            if let Err(error) = write(&mut output).and_then(|()| output.flush()) {
                _ = sender.blocking_send(Err(error));
            }
        });
        parts
    }
}
