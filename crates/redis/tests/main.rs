//! The keyspace and its sessions, without a cluster.
//!
//! All are one program, which is linked once.

mod caching;
mod clients;
mod collections;
mod common;
mod deadlines;
mod eviction;
mod fields;
mod losses;
mod moving;
mod notifications;
mod payloads;
mod permissions;
mod reservations;
mod rules;
mod scripts;
mod sentinels;
mod sessions;
mod waiting;
mod watches;
