//! A persistent key-value store for point access: the lazy-trie of CedrusDB, copy-on-write.
//!
//! ```
//! use hedgerow_store::{Batch, Options, Store};
//!
//! # let directory = tempfile::tempdir()?;
//! let store = Store::open(&directory, Options::default())?;
//! store.write(Batch::new().put(b"from", b"90").put(b"to", b"10"))?;
//! let before = store.snapshot();
//! store.write(Batch::new().delete(b"from"))?;
//!
//! assert_eq!(before.get(b"from")?, Some(&b"90"[..]));
//! assert_eq!(store.snapshot().get(b"from")?, None);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A batch goes to the log and then into an *overlay* in memory. A full overlay is frozen, and a
//! checkpoint merges it into the trie on disk, writing only to space that nothing refers to.
//! Readers look through the overlays and then the memory-mapped trie, and take no lock.
//!
//! A Hedgerow member has a log of its own, so its state machine uses [`Table`]s in place of a
//! [`Store`]. The hidden items that save and copy those are not stable.

mod batch;
mod checkpoint;
mod checkpointer;
mod entries;
mod error;
mod journal;
mod options;
mod ordered;
mod overlay;
mod prefetch;
mod repair;
mod savepoint;
mod snapshot;
mod store;
mod table;
mod threads;
mod transfer;
mod trie;
mod view;

pub use batch::{Batch, VALUE_BYTES_MAX};
#[doc(hidden)]
pub use checkpoint::{Changes, Checkpoint};
#[doc(hidden)]
pub use checkpointer::{Checkpointer, Imported};
pub use error::Error;
pub use hedgerow_disk::DiskError;
pub use options::{Durability, Options};
#[doc(hidden)]
pub use ordered::Address as PageAddress;
pub use ordered::{OrderedMap, Range};
#[doc(hidden)]
pub use repair::{Excerpt, Patch};
pub use snapshot::Snapshot;
pub use store::Store;
#[doc(hidden)]
pub use table::HashedKey;
pub use table::Table;
#[doc(hidden)]
pub use transfer::Export;
#[doc(hidden)]
pub use trie::{Damage, DamageWatch, Record, ShrinkProgress, Slack, Span};
pub use view::Scan;
