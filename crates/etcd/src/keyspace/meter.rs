//! Counting what a request reads of the history, so that a large one can be left to a worker.

use std::cell::Cell;

use hedgerow_machine::Cancellation;

/// How many events a request may read on the thread that votes. It takes a few milliseconds, and belongs to the
/// cluster version.
const ALLOWANCE: usize = 12_288;

/// Watchers get a revision with more events than this in pieces.
const EVENTS_PER_PIECE: usize = 2048;

/// A longer event counts once more for each this many bytes.
const BYTES_PER_READ: usize = 512;

/// Deleting a key takes about as long as this many reads.
const READS_PER_DELETION: usize = 4;

/// Once it is spent, the history seems to have no more events, so that any loop over them ends. Whoever has set
/// it must then throw the result away.
pub(super) struct Meter {
    pub(super) allowance: usize,
    pub(super) events_per_piece: usize,
    left: Cell<usize>,
    /// Only on a worker.
    pub(super) cancellation: Option<Cancellation>,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            allowance: ALLOWANCE,
            events_per_piece: EVENTS_PER_PIECE,
            left: Cell::new(usize::MAX),
            cancellation: None,
        }
    }
}

impl Meter {
    /// How many keys a command may delete at once.
    pub(super) fn deletions_max(&self) -> usize {
        self.allowance / READS_PER_DELETION
    }

    /// Returns `None` if `work` has read more than the allowance.
    pub(super) fn within_allowance<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.within(self.allowance, work)
    }

    /// For reads of single keys that a request names, which no worker could spare it.
    pub(super) fn uncounted<T>(&self, work: impl FnOnce() -> T) -> T {
        let left = self.left.replace(usize::MAX);
        let outcome = work();
        self.left.set(left);
        outcome
    }

    pub(super) fn within<T>(&self, reads: usize, work: impl FnOnce() -> T) -> Option<T> {
        self.left.set(reads.saturating_add(1));
        let outcome = work();
        (self.left.replace(usize::MAX) > 0).then_some(outcome)
    }

    pub(super) fn count_read(&self, bytes: usize) {
        if self.left.get() != usize::MAX {
            self.left.set(self.left.get().saturating_sub(1 + bytes / BYTES_PER_READ));
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.get() == 0 || self.cancellation.as_ref().is_some_and(Cancellation::is_cancelled)
    }
}
