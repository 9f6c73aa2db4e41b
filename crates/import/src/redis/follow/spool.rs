//! A pipe through a temporary file. A source cuts off a replica that reads too slowly, so its stream waits here instead.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use rustix::fs::{FallocateFlags, fallocate};

/// The space of what has been read is given back in steps of this size.
const FREED_BYTES: u64 = 64 << 20;

struct State {
    file: File,
    read: u64,
    written: u64,
    is_closed: bool,
}

/// Clones share it. Reading waits for bytes, and ends once it is closed and empty.
#[derive(Clone)]
pub(super) struct Spool(Arc<(Mutex<State>, Condvar)>);

impl Spool {
    pub(super) fn new() -> io::Result<Self> {
        let state = State { file: tempfile::tempfile()?, read: 0, written: 0, is_closed: false };
        Ok(Self(Arc::new((Mutex::new(state), Condvar::new()))))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().expect("no holder of the lock panics")
    }

    pub(super) fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        state.file.write_all_at(bytes, state.written)?;
        state.written += bytes.len() as u64;
        self.0.1.notify_one();
        Ok(())
    }

    pub(super) fn close(&self) {
        self.state().is_closed = true;
        self.0.1.notify_one();
    }

    /// Whether a read would return at once.
    pub(super) fn is_ready(&self) -> bool {
        let state = self.state();
        state.is_closed || state.read < state.written
    }
}

impl Read for Spool {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let waited = self.0.1.wait_while(self.state(), |it| !it.is_closed && it.read == it.written);
        let state = &mut *waited.expect("no holder of the lock panics");
        let count = (buffer.len() as u64).min(state.written - state.read);
        state.file.read_exact_at(&mut buffer[..count as usize], state.read)?;
        let has_passed_step = (state.read + count) / FREED_BYTES > state.read / FREED_BYTES;
        state.read += count;
        if state.read == state.written {
            (state.read, state.written) = (0, 0);
        } else if has_passed_step {
            // Where the file system cannot, the file only stays larger.
            _ = fallocate(
                &state.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                state.read,
            );
        }
        Ok(count as usize)
    }
}
