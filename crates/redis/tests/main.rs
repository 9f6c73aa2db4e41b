//! The keyspace and its sessions, without a cluster.
//!
//! All are one program, which is linked once.

mod caching;
mod clients;
mod collections;
mod common;
mod deadlines;
mod fields;
mod losses;
mod notifications;
mod payloads;
mod permissions;
mod reservations;
mod scripts;
mod sessions;
mod waiting;
