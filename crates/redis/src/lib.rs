//! The Redis state machine, and its front door.
//!
//! A [`Session`] turns one connection's bytes into requests, without I/O. Each request is a
//! *program*: a run of pipelined commands, or one transaction. The [`Keyspace`] runs programs on
//! every member, and [`serve`] joins the two to sockets and a node. Replies and error texts are
//! those of Redis 7.2.

#![warn(clippy::disallowed_methods)]

mod budget;
pub mod client;
mod commands;
mod error;
mod gauges;
mod glob;
mod guests;
mod interpreter;
mod keyspace;
mod library;
mod login;
mod lua;
mod machine;
mod migration;
mod number;
mod program;
mod random;
mod resp;
mod rules;
mod server;
mod session;
mod share;
mod switchboard;

pub use gauges::Gauges;
pub use keyspace::{DATABASES, Keyspace};
pub use lua::check_lua;
pub use rules::{Order, Receipt, Rules, User};
pub use server::{Ports, serve};
pub use session::{Login, ServerInfo, Session, Verdict};
pub use switchboard::Switchboard;

/// The longest key or value.
pub const STRING_BYTES_MAX: usize = 64 << 20;

/// The longest element of a collection.
const ELEMENT_BYTES_MAX: usize = 16 << 20;

/// The release whose replies these are. Clients choose their commands by it.
const REDIS_VERSION: &str = "7.2.0";
