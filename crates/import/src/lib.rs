//! Copies a running Redis or etcd into a cluster.
//!
//! An import only reads the source. Whatever it cannot carry over goes into the [`Report`].

mod address;
mod etcd;
mod redis;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use self::address::{Address, Scheme};
use self::report::Quoted;
pub use self::report::Report;

const REDIS: Scheme = ("redis", 6379);
const ETCD: Scheme = ("etcd", 2379);

/// The scheme that etcd's own tools have for it.
const ETCD_ALIAS: &str = "http";

/// For each answer.
const TIMEOUT: Duration = Duration::from_secs(60);

/// What to copy, and where to.
pub struct Import {
    /// The source's URL, whose scheme says which kind of server it is.
    pub source: String,
    /// The target's URL. The default is the usual port on loopback.
    pub into: Option<String>,
    /// Whether keys that the source lacks are deleted from the target.
    pub replace: bool,
    /// The authorities that TLS trusts.
    pub cacert: PathBuf,
    /// A certificate to show, to a server that asks for one.
    pub cert: Option<PathBuf>,
    /// The certificate's key.
    pub key: Option<PathBuf>,
}

/// Blocks until the import has ended. `progress` is told how many keys are done, and how many there are.
pub fn run(
    import: &Import,
    report: &mut Report,
    progress: &mut dyn FnMut(u64, u64),
) -> anyhow::Result<()> {
    if ![ETCD.0, ETCD_ALIAS].iter().any(|scheme| import.source.trim_start().starts_with(scheme)) {
        return redis::run(import, report, progress);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(etcd::run(import, report, progress));
    // A name lookup that hangs must not keep the caller waiting.
    runtime.shutdown_background();
    outcome
}

/// The source and the target.
fn addresses(import: &Import, scheme: Scheme) -> anyhow::Result<(Address, Address)> {
    let into = import.into.clone().unwrap_or_else(|| format!("{}://127.0.0.1", scheme.0));
    let from = Address::parse(&import.source, scheme).context("in the source")?;
    Ok((from, Address::parse(&into, scheme).context("in --into")?))
}
