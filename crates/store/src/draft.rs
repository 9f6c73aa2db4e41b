use std::collections::BTreeMap;

use crate::{Batch, Error, Snapshot};

/// Changes on top of a snapshot that read back before they are written.
///
/// It detects no conflicts. If other writers touch the same keys, the caller must take turns.
pub struct Draft {
    snapshot: Snapshot,
    changes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
}

impl From<Snapshot> for Draft {
    fn from(snapshot: Snapshot) -> Self {
        Self { snapshot, changes: BTreeMap::new() }
    }
}

impl Draft {
    /// The key's value, with the changes so far.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>, Error> {
        self.changes.get(key).map_or_else(|| self.snapshot.get(key), |new| Ok(new.as_deref()))
    }

    /// Sets a key.
    pub fn put(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.changes.insert(key.into(), Some(value.into()));
    }

    /// Removes a key, if it is there.
    pub fn delete(&mut self, key: impl Into<Vec<u8>>) {
        self.changes.insert(key.into(), None);
    }

    /// Each key's last change.
    pub fn into_batch(self) -> Batch {
        let mut batch = Batch::new();
        for (key, value) in &self.changes {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            };
        }
        batch
    }
}
