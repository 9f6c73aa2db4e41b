//! The HTTP ports.

mod ledger;
mod member;
mod metrics;
mod monitor;
mod server;

pub(crate) use self::ledger::{monitor_validator, serve_rpc};
pub(crate) use self::member::monitor_member;
