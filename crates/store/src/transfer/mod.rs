//! Copying a store's checkpoint into another store, a chunk at a time.
//!
//! ```text
//! stream:  format stamp (16) | (length u32 | item, encoded with postcard)...
//! ```
//!
//! A copy of a large store is stale by the time that it is done. So it goes in *rounds*: the first
//! has all of a checkpoint, and each later one has what changed until the latest checkpoint.
//!
//! If the receiver can answer, the first round has only what it lacks. `comparison.rs` tells how the two find that out.

mod comparison;
mod export;
mod import;

use hedgerow_disk::Format;
use serde::{Deserialize, Serialize, Serializer};

pub use self::export::Export;
pub(crate) use self::import::Import;

use crate::Span;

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
    /// The changes that follow are to this table. It is empty at first, unless it has been compared.
    Table {
        name: &'a str,
        clears: bool,
    },
    Change(Bytes<'a>, Option<Bytes<'a>>),
    Metadata(Bytes<'a>),
    /// The checksum of all items before this one.
    End(u32),
    /// Begins to compare one window of a table. The receiver answers with a verdict.
    Compare {
        name: &'a str,
        window: Span,
        salt: u64,
        fingerprint: u32,
    },
    /// The fingerprints of the parts of each span that is to be split. The receiver answers with their verdicts.
    Refine(Bytes<'a>),
    /// Ends the comparison. The changes that follow take the place of the spans that differ.
    Replace {
        equal_sum: u64,
    },
    /// How many keys each table has, in the order of their names.
    Counts(Vec<u64>),
}
