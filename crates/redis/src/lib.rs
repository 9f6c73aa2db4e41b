//! The Redis keyspace and its clients' sessions, without I/O.
//!
//! A [`Session`] turns one connection's bytes into requests. Each request is a *program*: a run of
//! pipelined commands, or one transaction. The [`Keyspace`] runs programs on every member. What it has for
//! clients that wait or subscribe leaves as [`Event`]s, which a [`ConnectionRegistry`] takes to their
//! sessions. A command that does not fit a small allowance runs once, on a worker of its session's member,
//! under a reservation of its keys if it writes. Replies and error texts are those of Valkey 9.1.

#![warn(clippy::disallowed_methods)]

mod budget;
pub mod client;
mod commands;
mod denials;
mod directory;
mod error;
mod events;
mod gauges;
mod glob;
mod hyperloglog;
mod interpreter;
mod item;
mod keyspace;
mod library;
mod lua;
mod machine;
mod migration;
mod notifications;
mod number;
mod outlet;
mod output;
mod permissions;
mod program;
mod random;
pub mod rdb;
mod reads;
mod registration;
mod registry;
mod reserving;
mod resp;
mod session;
mod settings;
mod share;
mod slow_commands;
mod statistics;
mod steps;
mod summary;
mod users;
mod watched_keys;
mod workers;

pub use directory::Endpoint;
pub use events::Event;
pub use gauges::{Figures, Gauges};
pub use keyspace::registrations::LEASE;
pub use keyspace::{DATABASES, EvictionPolicy, Keyspace, Slices};
pub use lua::{check_lua, limit_script_caches};
pub use migration::split_snapshot_1;
pub use output::{HeldBytes, Output};
pub use permissions::Room;
pub use reads::ReadCounter;
pub use registry::{Address, ConnectionRegistry};
pub use session::{Login, ProcessUsage, ServerInfo, Session, System, Verdict};
pub use slow_commands::SlowCommands;
pub use users::{Passwords, SimpleUser, User, UserId, UserRules, Users, read_acl_file};

/// The longest string.
pub const STRING_BYTES_MAX: usize = 512 << 20;

/// The longest key, and the longest string that a command can bring through the log.
pub const LOGGED_STRING_BYTES_MAX: usize = 64 << 20;

/// The longest element of a collection.
const ELEMENT_BYTES_MAX: usize = 16 << 20;

/// The release whose replies these are, and the last of Redis that it descends from. Clients choose their commands by them.
const VALKEY_VERSION: &str = "9.1.0";
const REDIS_VERSION: &str = "7.2.0";
