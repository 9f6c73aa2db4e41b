//! The subcommands, by subject.

pub(crate) mod backup;
#[cfg(feature = "bench")]
pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod dev;
pub(crate) mod engine;
pub(crate) mod etcd;
pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod init;
pub(crate) mod keys;
#[cfg(feature = "ledger")]
pub(crate) mod ledger;
pub(crate) mod lost;
pub(crate) mod member;
pub(crate) mod proxy;
pub(crate) mod serve;
#[cfg(feature = "sim")]
pub(crate) mod sim;
pub(crate) mod skip;
pub(crate) mod status;
pub(crate) mod upgrade;
pub(crate) mod users;
