//! The lazy-tries on disk.
//!
//! A key's hash, read from the top, is its path. A *node* has a child for each digit. A subtree of
//! at most `sluggishness` keys is one *bucket*, so paths are only as long as they must be, and the
//! shape depends on the keys alone. A bucket lists its keys' hashes and points to their *records*.
//! Every pointer carries the checksum of what it points to.
//!
//! One file holds a trie for each table. Each checkpoint leaves an *image* of them all.

mod damage;
mod edit;
mod file;
mod format;
mod image;
mod merge;
mod reader;
mod relocate;
mod shortcuts;
mod shrink;
mod space;
mod span;
mod staging;
mod superblock;
mod usage;

pub use self::damage::{Damage, DamageWatch};
pub(crate) use self::edit::{Edit, TableChanges};
pub(crate) use self::file::TrieFile;
pub(crate) use self::format::Shape;
pub(crate) use self::image::Image;
pub use self::image::Record;
pub(crate) use self::reader::Trie;
pub(crate) use self::shrink::Shrinker;
pub use self::shrink::{ShrinkProgress, Slack};
pub use self::span::Span;
