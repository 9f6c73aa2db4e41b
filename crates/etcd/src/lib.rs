//! The etcd keyspace and its watchers, without I/O.
//!
//! A server turns each call into a [`Command`]. The [`Keyspace`] runs commands on every member, and gives
//! each change its revision. The changes leave as [`Event`]s, and a member's [`Hub`] hands them to its
//! watchers.

#![warn(clippy::disallowed_methods)]

mod command;
mod error;
mod keyspace;
mod migration;
pub mod snapshot;
mod span;
mod summary;
mod watch;

/// The messages of the API.
#[allow(missing_docs, clippy::enum_variant_names, reason = "it is generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/etcd.rs"));
}

pub use command::{Caller, Command, Op, TokenHash, open_reply};
pub use error::{Code, Error};
pub use keyspace::{
    Claim, Dataset, Datasets, EXTENSION_INTERVAL, Event, Keyspace, LocalAuth, Progress,
};
pub use span::end_of_prefix;
pub use watch::{EncodedResponse, Hub, StreamId};

/// The API's schema, as a set of file descriptors.
pub const SCHEMA: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/schema.bin"));

/// Counts the commands that have changed a key.
pub type Revision = i64;

/// The longest request, by etcd's default. A watcher that asks for fragments gets them in this size too.
pub const REQUEST_BYTES_MAX: usize = 1536 << 10;

/// The part of a response's header that is the same on every member.
pub fn header(revision: Revision) -> Option<proto::Header> {
    Some(proto::Header { revision, ..Default::default() })
}
