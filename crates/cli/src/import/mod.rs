//! Copies a running Redis or etcd into a cluster.
//!
//! An import only reads the source. Whatever it cannot carry over goes into the [`Report`].

mod address;
mod etcd;
mod redis;
mod report;

use std::time::Duration;

use anyhow::Context;

use self::address::{Address, Scheme};
use self::report::Quoted;
pub(crate) use self::report::Report;
use crate::arguments::Import;

const REDIS: Scheme = ("redis", 6379);
const ETCD: Scheme = ("etcd", 2379);

/// For each answer.
const TIMEOUT: Duration = Duration::from_secs(60);

/// `progress` is told how many keys are done, and how many there are.
pub(crate) async fn run(
    import: &Import,
    report: &mut Report,
    progress: impl FnMut(u64, u64),
) -> anyhow::Result<()> {
    if import.source.trim_start().starts_with(ETCD.0) {
        etcd::run(import, report, progress).await
    } else {
        redis::run(import, report, progress)
    }
}

/// The source and the target.
fn addresses(import: &Import, scheme: Scheme) -> anyhow::Result<(Address, Address)> {
    let into = import.into.clone().unwrap_or_else(|| format!("{}://127.0.0.1", scheme.0));
    let from = Address::parse(&import.source, scheme).context("in the source")?;
    Ok((from, Address::parse(&into, scheme).context("in --into")?))
}
