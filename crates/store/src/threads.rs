//! The store's background threads, and how its threads take a lock.

use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use hedgerow_disk::DiskError;

use crate::Error;

const DISK_FULL_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("another thread broke an invariant of the store")
}

/// A thread that does one chore when woken. It keeps trying while the disk is full; writers
/// report that, and every other failure.
pub(crate) struct Helper {
    wake: SyncSender<()>,
    thread: JoinHandle<()>,
}

impl Helper {
    pub(crate) fn spawn<T: Send + Sync + 'static>(
        shared: &Arc<T>,
        chore: fn(&T) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let ((wake, woken), shared) = (mpsc::sync_channel(1), shared.clone());
        let work = move || {
            while woken.recv().is_ok() {
                while chore(&shared).is_err_and(|error| error.is_disk_full())
                    && woken.recv_timeout(DISK_FULL_PAUSE) != Err(RecvTimeoutError::Disconnected)
                {
                }
            }
        };
        let thread = std::thread::Builder::new().name("store".into()).spawn(work);
        Ok(Self {
            wake,
            thread: thread.map_err(|cause| DiskError::io("start", "a thread", cause))?,
        })
    }

    pub(crate) fn wake(helper: Option<&Self>) {
        helper.inspect(|helper| _ = helper.wake.try_send(()));
    }

    /// Waits for the chore in hand.
    pub(crate) fn stop(self) {
        drop(self.wake);
        let _ = self.thread.join();
    }
}
