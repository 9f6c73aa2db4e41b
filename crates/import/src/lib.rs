//! Copies a Redis or an etcd into a cluster: from a server, once or by following it, or from its files.
//!
//! An import only reads the source. Whatever it cannot carry over goes into the [`Report`].

mod address;
mod etcd;
mod files;
mod redis;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hedgerow::offline::Offline;
use hedgerow_database::Database;

use self::address::{Address, Protocol};
pub use self::files::{Files, Input};
use self::report::Quoted;
pub use self::report::{Progress, Report};

/// For each answer.
const TIMEOUT: Duration = Duration::from_secs(60);

/// For a connection, and for the answers by which a follower looks whether a server is still there.
const QUICK_TIMEOUT: Duration = Duration::from_secs(5);

/// Between a follower's tries to reach a server.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// A key that differs is compared again after each of these, since a follower may be behind.
const SECOND_LOOKS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

/// What to do with the source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Copy it once.
    Copy,
    /// Copy it, and then its writes until the import is [stopped](Report::stop).
    Follow,
    /// Only compare it with the target.
    Verify,
}

/// The files that TLS needs.
pub struct Tls {
    /// The authorities that it trusts.
    pub cacert: PathBuf,
    /// A certificate to show, to a server that asks for one.
    pub cert: Option<PathBuf>,
    /// The certificate's key.
    pub key: Option<PathBuf>,
}

/// What to copy, and where to.
pub struct Import {
    /// The source's URLs, whose scheme says which kind of server it is, or the path of its file or directory.
    pub source: String,
    /// The target's URLs. The default is the usual port on loopback.
    pub into: Option<String>,
    /// What to do.
    pub mode: Mode,
    /// Whether keys that the source lacks are deleted from the target.
    pub replace: bool,
    /// Which primary to take, if the source is a sentinel that watches several.
    pub primary_name: Option<String>,
    /// As `USER:PASSWORD` or `PASSWORD`, if the sentinels have another than their primary.
    pub sentinel_login: Option<String>,
    /// For both sides.
    pub tls: Tls,
}

impl Import {
    fn sources(&self, protocol: Protocol) -> anyhow::Result<Vec<Address>> {
        Address::parse_all(&self.source, protocol).context("in the source")
    }

    fn targets(&self, protocol: Protocol) -> anyhow::Result<Vec<Address>> {
        let into =
            self.into.clone().unwrap_or_else(|| format!("{}://127.0.0.1", protocol.scheme()));
        Address::parse_all(&into, protocol).context("in --into")
    }
}

/// An error that trying again cannot mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Fatal(String);

/// Whether a source is a server, and no path.
pub fn is_url(source: &str) -> bool {
    source.contains("://")
}

/// Blocks until the import has ended.
pub fn run(import: &Import, report: &mut Report) -> anyhow::Result<()> {
    if is_url(&import.source) {
        return match Protocol::of(&import.source) {
            Protocol::Redis => redis::run(import, report),
            Protocol::Etcd => block_on(etcd::run(import, report)),
        };
    }
    let files = Files::at(import.source.as_ref())?;
    ensure!(
        import.mode != Mode::Follow,
        "only a server can be followed, and {} is no URL",
        import.source
    );
    match files {
        Files::Redis(inputs) => redis::run_on_files(inputs, import, report),
        Files::Etcd { database, log } => block_on(etcd::run_on_file(database, log, import, report)),
    }
}

/// Lets clients write to a cluster again, whose follower has died or cannot reach its source.
pub fn end(into: &str, tls: &Tls, report: &mut Report) -> anyhow::Result<()> {
    let protocol = Protocol::of(into);
    let targets = Address::parse_all(into, protocol).context("in --into")?;
    match protocol {
        Protocol::Redis => redis::end(&targets, tls, report),
        Protocol::Etcd => block_on(etcd::end(&targets, tls, report)),
    }
}

/// The users of the Redis at `url`, as an ACL file with the hashes of their passwords.
pub fn users_of(url: &str, tls: &Tls) -> anyhow::Result<Vec<u8>> {
    match Protocol::of(url) {
        Protocol::Redis => redis::users_of(&Address::parse_all(url, Protocol::Redis)?, tls),
        Protocol::Etcd => bail!("etcd gives out no passwords; its users come with a snapshot"),
    }
}

impl Files {
    /// Reads all of them, and checks that they are whole. Returns what they hold, in words.
    pub fn check(self, report: &mut Report) -> anyhow::Result<String> {
        match self {
            Self::Redis(inputs) => redis::check_files(inputs, report),
            Self::Etcd { database, .. } => etcd::check_file(database),
        }
    }

    /// Puts their data into a blank database.
    pub fn fill(
        self,
        offline: Offline<Database>,
        report: &mut Report,
    ) -> anyhow::Result<Offline<Database>> {
        match self {
            Self::Redis(inputs) => redis::fill(inputs, offline, report),
            Self::Etcd { database, log } => etcd::fill(database, log, offline, report),
        }
    }
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup that hangs must not keep the caller waiting.
    runtime.shutdown_background();
    outcome
}
