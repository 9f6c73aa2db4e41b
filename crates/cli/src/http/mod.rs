//! The HTTP ports.

mod etcd_metrics;
#[cfg(feature = "ledger")]
mod ledger;
mod member;
mod metrics;
mod monitor;
mod process_metrics;
mod server;

#[cfg(feature = "ledger")]
pub(crate) use self::ledger::{monitor_validator, serve_rpc};
pub(crate) use self::member::Monitor;
