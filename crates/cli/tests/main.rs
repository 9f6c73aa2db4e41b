//! The binary, as real processes.
//!
//! All are one program, which is linked once.

mod applications;
mod commands;
mod common;
mod conformance;
mod disasters;
mod etcd;
mod hotstuff;
mod ledger;
mod moving;
mod panics;
mod releases;
mod security;
mod stalls;
