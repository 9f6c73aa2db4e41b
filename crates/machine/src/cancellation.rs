//! Ending work early.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Asks work on another thread to end early. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Asks the work to end.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Whether anybody has asked that.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }
}
