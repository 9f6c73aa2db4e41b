//! The way by which a worker sends the start of a long reply to its session, while it builds the rest.
//!
//! The keyspace sends what it has refused the connection the same way, since a script can hide that from its reply. So does the
//! data that SYNC asks for. A command that is too large for the log goes the other way.
//!
//! The worker never waits for the client. What that has yet to read counts against its memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;

use hedgerow_machine::Source;
use hedgerow_machine::memory::Charge;

use crate::denials::Refusal;
use crate::rdb::Dataset;

/// Refusals beyond these, which the session has yet to take, are not logged.
pub(crate) const REFUSALS_MAX: usize = 512;

/// What has come through an outlet since its session last looked.
#[derive(Debug, Default)]
pub(crate) struct Arrivals {
    pub(crate) pieces: Vec<Vec<u8>>,
    /// Whether the command has failed after a part of its reply had left. Its connection must be closed.
    pub(crate) is_broken: bool,
}

/// What the lock guards.
#[derive(Debug, Default)]
struct Contents {
    arrivals: Arrivals,
    refusals: Vec<Refusal>,
    upload: Option<Arc<Vec<u8>>>,
    dataset: Option<Dataset>,
    charge: Option<Charge>,
    is_closed: bool,
}

/// One connection's outlet.
#[derive(Debug, Default)]
pub(crate) struct Outlet {
    contents: Mutex<Contents>,
    /// It spares the lock.
    has_refusals: AtomicBool,
    /// Woken whenever something arrives.
    pub(crate) waker: OnceLock<Waker>,
}

impl Outlet {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no holder of the lock panics")
    }

    pub(crate) fn charge_to(&self, charge: Charge) {
        self.contents().charge = Some(charge);
    }

    pub(crate) fn take(&self) -> Arrivals {
        let Contents { arrivals, charge, .. } = &mut *self.contents();
        charge.iter_mut().for_each(|charge| charge.set(0));
        std::mem::take(arrivals)
    }

    pub(crate) fn set_upload(&self, item: Option<Arc<Vec<u8>>>) {
        self.contents().upload = item;
    }

    pub(crate) fn upload(&self) -> Option<Arc<Vec<u8>>> {
        self.contents().upload.clone()
    }

    pub(crate) fn set_dataset(&self, dataset: Dataset) {
        self.contents().dataset = Some(dataset);
    }

    pub(crate) fn take_dataset(&self) -> Option<Dataset> {
        self.contents().dataset.take()
    }

    pub(crate) fn add_refusals(&self, new: Vec<Refusal>) {
        let refusals = &mut self.contents().refusals;
        refusals.extend(new.into_iter().take(REFUSALS_MAX - refusals.len()));
        self.has_refusals.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn take_refusals(&self) -> Option<Vec<Refusal>> {
        self.has_refusals.load(Relaxed).then(|| {
            let refusals = &mut self.contents().refusals;
            self.has_refusals.store(false, Relaxed);
            std::mem::take(refusals)
        })
    }

    /// Its session has gone.
    pub(crate) fn close(&self) {
        *self.contents() = Contents { is_closed: true, ..Contents::default() };
    }

    fn deliver<T>(&self, change: impl FnOnce(&mut Contents) -> T) -> T {
        let outcome = change(&mut self.contents());
        self.waker.get().inspect(|waker| waker.wake_by_ref());
        outcome
    }
}

/// A worker's end of an outlet.
pub(crate) struct Streaming {
    pub(crate) outlet: Arc<Outlet>,
    pub(crate) source: Source,
    /// It sends this much at a time, or more.
    pub(crate) piece_bytes: usize,
}

impl Streaming {
    /// Sends all of `bytes` if they make a piece, and rest on no damaged block. Returns how many it has taken. Once
    /// the client has gone or is cut off, the rest stays with the worker, under the limits of a whole reply.
    pub(crate) fn offer(&self, bytes: &mut Vec<u8>) -> usize {
        let count = bytes.len();
        if count < self.piece_bytes || !self.source.is_intact() {
            return 0;
        }
        self.outlet.deliver(|Contents { arrivals, charge, is_closed, .. }| {
            if *is_closed || charge.as_ref().is_some_and(Charge::is_cut_off) {
                return 0;
            }
            charge.iter_mut().for_each(|charge| charge.set(charge.bytes() + count));
            arrivals
                .pieces
                .push(std::mem::replace(bytes, Vec::with_capacity(2 * self.piece_bytes)));
            count
        })
    }

    pub(crate) fn break_off(&self) {
        self.outlet.deliver(|contents| contents.arrivals.is_broken = true);
    }
}

impl std::fmt::Debug for Streaming {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Streaming").finish_non_exhaustive()
    }
}
