//! What `WATCH` remembers of a key. Transactions carry it, so this is a stored format.

use serde::{Deserialize, Serialize};

use super::{DATABASES, DbIndex};

/// What a key was like when a client watched it. It means the same on every member.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Watch {
    pub(crate) db: DbIndex,
    /// The database's count of changes.
    pub(crate) version: u64,
    pub(crate) existed: bool,
}

/// What has become of a watched key. The worst of a transaction's keys counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WatchState {
    Unchanged,
    /// It is as absent as it was, but a key like it has come and gone, or its database has been swapped.
    InDoubt,
    Changed,
}

impl Watch {
    pub(crate) fn encode(self) -> Vec<u8> {
        postcard::to_extend(&self, Vec::new()).expect("it is plain data")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(|it: &Self| usize::from(it.db) < DATABASES)
    }
}
