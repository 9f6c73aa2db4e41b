//! Copying a store's checkpoint into another store, a chunk at a time.
//!
//! ```text
//! stream:  format stamp (16) | (length u32 | item, encoded with postcard)...
//! ```
//!
//! A copy of a large store is stale by the time that it is done. So it goes in *rounds*: the first
//! has all of a checkpoint, and each later one has what changed until the latest checkpoint.

mod export;
mod import;

use hedgerow_disk::Format;
use serde::{Deserialize, Serialize, Serializer};

pub use self::export::Export;
pub(crate) use self::import::Import;

const FORMAT: Format = Format { magic: *b"HEDGEXFR", version: 1 };

/// A slice that is encoded at once, and not byte by byte.
#[derive(Deserialize)]
struct Bytes<'a>(&'a [u8]);

/// Left to itself, serde would write a slice one byte at a time.
impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// One piece of a copy.
#[derive(Serialize, Deserialize)]
enum Item<'a> {
    /// The changes that follow are to this table.
    Table {
        name: &'a str,
        clears: bool,
    },
    Change(Bytes<'a>, Option<Bytes<'a>>),
    Metadata(Bytes<'a>),
    /// The checksum of all items before this one.
    End(u32),
}
