//! Experiments on local clusters of real processes, beside Valkey and etcd.
//!
//! Speeds drift between runs and machines, so each experiment measures its peer in the same run,
//! in alternating rounds, and reports the ratio of the medians.

mod client;
mod experiments;
mod load;
mod process;
mod targets;

pub use client::{Frame, RedisClient, http_get};
pub use experiments::{Table, checkpoints, failover, idle, latency, restart, throughput};
pub use process::{Process, free_ports, wait_until};
pub use targets::Cluster;
