//! The etcd state machine, and its front door.
//!
//! The door turns each call, in gRPC or JSON, into an [`Order`]. The [`Keyspace`] runs orders on
//! every member, and gives each change its revision. A member's [`Hub`] reads the changes back and
//! hands them to its watchers, without I/O. [`serve`] joins these to sockets and a node.

mod client;
mod door;
mod error;
mod grpc;
mod keyspace;
mod migration;
mod order;
mod span;
mod watch;

/// The messages of the API.
#[allow(missing_docs, clippy::enum_variant_names, reason = "it is generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/etcd.rs"));
}

pub use client::{Connection, Responses};
pub use door::{Port, serve};
pub use error::{Code, Error};
pub use keyspace::{Gauges, Keyspace, Neighbour};
pub use order::{Caller, Op, Order, open_reply};
pub use watch::{Hub, StreamId};

/// Counts the commands that have changed a key.
pub type Revision = i64;

/// The longest request, by etcd's default. A watcher that asks for fragments gets them in this size too.
pub const REQUEST_BYTES_MAX: usize = 1536 << 10;

fn header(revision: Revision) -> Option<proto::Header> {
    Some(proto::Header { revision, ..Default::default() })
}
