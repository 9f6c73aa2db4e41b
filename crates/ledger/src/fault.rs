use hedgerow_disk::DiskError;

use crate::records::FORMAT;

/// Why a validator cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Its disk failed, or its data is damaged.
    #[error(transparent)]
    Store(#[from] hedgerow_store::Error),
    /// A record with this tag is missing or malformed.
    #[error("a record of kind {0:?} in the ledger's store is missing or malformed")]
    Unreadable(char),
    /// Its data has this format.
    #[error("the data has format {0}; this version reads {FORMAT}")]
    UnknownFormat(u32),
    /// Its data is not its own.
    #[error("the data belongs to another validator, or to another genesis")]
    ForeignData,
}

impl From<DiskError> for Fault {
    fn from(error: DiskError) -> Self {
        Self::Store(error.into())
    }
}
