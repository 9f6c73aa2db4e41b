//! The scripts that only read-only users have loaded. They are cached apart, so that they neither
//! count against the quota nor push out the scripts of users who write.

use hedgerow_machine::Table;

use super::unless_damaged;

/// Beyond this, they are all forgotten. Clients load theirs again when they get NOSCRIPT.
const BYTES_MAX: u64 = 16 << 20;

/// The key of the cache's size. No digest is this short.
const SIZE_KEY: &[u8] = b"size";

/// The cache of read-only users' scripts.
#[derive(Default)]
pub(crate) struct ReaderScripts {
    /// Each script's text under its SHA-1, and their total size.
    pub(super) table: Table,
}

impl ReaderScripts {
    pub(crate) fn get(&self, digest: &[u8]) -> Option<&[u8]> {
        unless_damaged(self.table.get(digest))
    }

    /// Adds a script that is not cached yet, and that takes `bytes` of the cache.
    pub(crate) fn insert(&mut self, digest: &[u8], code: &[u8], bytes: u64) {
        let stored = unless_damaged(self.table.get(SIZE_KEY)).and_then(<[u8]>::first_chunk);
        let mut size = stored.map_or(0, |it| u64::from_le_bytes(*it));
        if size + bytes > BYTES_MAX {
            self.clear();
            size = 0;
        }
        self.table.put(digest, code);
        self.table.put(SIZE_KEY, &(size + bytes).to_le_bytes());
    }

    /// As [`Table::changes`].
    pub(super) fn changes(&self) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.table.changes().filter(|(key, _)| *key != SIZE_KEY)
    }

    pub(crate) fn clear(&mut self) {
        self.table.clear();
    }
}
