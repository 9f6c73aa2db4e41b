//! What a table keeps so that it can take back its latest changes.

use std::sync::Arc;

use crate::Batch;
use crate::overlay::Overlay;

/// Once this much has been copied, an older change stays in the overlay as a version instead. Copies keep the
/// overlay small where the same few keys change again and again, and versions bound the copies.
const COPIED_BYTES_MAX: usize = 64 << 10;

/// A table's overlay as it was when the table was cleared.
pub(crate) struct BeforeClear {
    pub(crate) changes: Arc<Overlay>,
    pub(crate) is_cleared: bool,
}

/// The way back to a table's contents at one moment. It keeps its memory between uses.
#[derive(Default)]
pub(crate) struct Savepoint {
    /// How many changes the overlay had then. `None` while no savepoint is set.
    pub(crate) horizon: Option<usize>,
    /// Those of them that have been overwritten since, as they were before each time.
    pub(crate) overwritten: Batch,
    pub(crate) before_clear: Option<BeforeClear>,
}

impl Savepoint {
    /// Prepares for a change of `key`. Returns how many of the overlay's first changes must stay as they are.
    #[inline]
    pub(crate) fn protect(&mut self, changes: &Overlay, hash: u64, key: &[u8]) -> usize {
        let Some(horizon) = self.horizon.filter(|_| self.before_clear.is_none()) else { return 0 };
        if let Some(number) = changes.last_number(hash, key).filter(|&it| (it as usize) < horizon) {
            let old = changes.entry(number).value();
            let bytes = key.len() + old.map_or(0, <[u8]>::len);
            if self.overwritten.bytes.len() + bytes > COPIED_BYTES_MAX {
                return horizon;
            }
            self.overwritten.change((key, old));
        }
        0
    }

    pub(crate) fn release(&mut self) {
        self.horizon = None;
        self.overwritten.clear();
        self.before_clear = None;
    }
}
