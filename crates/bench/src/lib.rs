//! Experiments on local clusters of real processes, beside Valkey and etcd, and in the simulator.
//!
//! Speeds drift between runs and machines, so each experiment measures its peer in the same run.

mod client;
mod disk;
mod emulator;
pub mod experiments;
mod geography;
mod load;
mod process;
mod report;
mod statistics;
mod targets;
mod usage;

pub use client::{Frame, RedisClient, http_get, http_post};
pub use emulator::{Network, Shape};
pub use hedgerow_net::free_ports;
pub use load::etcd::etcd_client;
pub use process::{Process, wait_until};
pub use report::{Outcome, Report};
pub use targets::{Cluster, System, Turn, Validators};
