//! Copies a running Redis or etcd into a cluster.

mod address;
pub(crate) mod etcd;
pub(crate) mod redis;

use std::time::Duration;

use anyhow::Context;

use self::address::{Address, Scheme};
use crate::arguments::Import;

const REDIS: Scheme = ("redis", 6379);
const ETCD: Scheme = ("etcd", 2379);

/// For each answer.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn is_of_etcd(import: &Import) -> bool {
    import.source.trim_start().starts_with(ETCD.0)
}

/// The source and the target.
fn addresses(import: &Import, scheme: Scheme) -> anyhow::Result<(Address, Address)> {
    let into = import.into.clone().unwrap_or_else(|| format!("{}://127.0.0.1", scheme.0));
    let from = Address::parse(&import.source, scheme).context("in the source")?;
    Ok((from, Address::parse(&into, scheme).context("in --into")?))
}
