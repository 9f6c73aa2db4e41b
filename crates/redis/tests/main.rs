//! The keyspace and its sessions, without a cluster.
//!
//! All are one program, which is linked once.

mod collections;
mod common;
mod deadlines;
mod losses;
mod permissions;
mod reservations;
mod scripts;
mod sessions;
mod waiting;
