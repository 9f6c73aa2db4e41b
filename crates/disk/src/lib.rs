//! The file-system seam and the checksummed log.
//!
//! All of Hedgerow's storage goes through [`Directory`] and [`File`], so the server
//! ([`OsDirectory`]) and the simulator ([`MemoryDirectory`]) run the same formats and recovery.
//!
//! # What is assumed of a disk
//!
//! - What [`File::sync`] and [`Directory::sync`] returned for survives a power loss.
//! - An unsynced write may be lost, torn or reordered, but harms no byte outside its own blocks.
//!   Through the page cache, it harms none that it did not change, since sectors are written whole.
//! - A rename is atomic.
//! - Synced bytes may rot, or become unreadable. That is detected, not prevented.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

mod dry_run;
mod error;
mod log;
mod mapping;
mod memory;
mod memory_limit;
mod os;
mod read_faults;
mod reserve;
mod seam;

pub use dry_run::DryRun;
pub use error::DiskError;
pub use log::{Log, LogOptions};
pub use memory::MemoryDirectory;
pub use memory_limit::memory_limit;
pub use os::OsDirectory;
pub use read_faults::read_faults;
pub use reserve::Reserve;
pub use seam::{BLOCK_BYTES, Caching, Checksum, Directory, DiskSpace, File, Format, Mapping};
