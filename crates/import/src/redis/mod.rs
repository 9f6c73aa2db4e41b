//! Copies a Redis. A plain import of a server goes through the ordinary commands of both. Files and a follower's first
//! copy are turned into commands, and an append-only file and a follower's stream are commands already.
//!
//! Everything that could refuse the import is checked before the first write.

mod builder;
mod cluster;
mod content;
mod copy;
mod feed;
mod files;
mod fingerprint;
mod follow;
mod key;
mod libraries;
mod lifetime;
mod link;
mod loader;
mod mirror;
mod offline;
mod scope;
mod server;
mod stream;
mod surplus;
mod topology;
mod verify;

use std::collections::BTreeMap;

use anyhow::ensure;

use self::content::Content;
pub(super) use self::files::{check_files, run_on_files};
pub(super) use self::follow::end;
use self::libraries::Libraries;
use self::link::Link;
pub(super) use self::offline::fill;
use self::scope::Scope;
use self::server::Info;
pub(super) use self::server::users_of;
use crate::{Import, Mode, Protocol, Report};

/// How many keys, or elements of one key, are asked for at a time.
const PAGE: usize = 256;

/// How many keys there are of each type.
#[derive(Default)]
struct Counts(BTreeMap<String, u64>);

impl Counts {
    fn add(&mut self, kind: &str) {
        match self.0.get_mut(kind) {
            Some(count) => *count += 1,
            None => _ = self.0.insert(kind.into(), 1),
        }
    }

    fn total(&self) -> u64 {
        self.0.values().sum()
    }

    fn summarize(&self, report: &mut Report) {
        report.summary.push(format!("Keys copied: {}", self.total()));
        report.summary.extend(self.0.iter().map(|(kind, keys)| format!("  {kind}: {keys}")));
    }
}

/// A plain import that is under way.
struct Importer<'a> {
    source: &'a mut Link,
    target: &'a mut Link,
    report: &'a mut Report,
    copied: Counts,
    /// How many of the target's keys the source did not have.
    removed: u64,
}

impl<'a> Importer<'a> {
    fn new(source: &'a mut Link, target: &'a mut Link, report: &'a mut Report) -> Self {
        Self { source, target, report, copied: Counts::default(), removed: 0 }
    }
}

pub(super) fn run(import: &Import, report: &mut Report) -> anyhow::Result<()> {
    let (sources, targets) = (import.sources(Protocol::Redis)?, import.targets(Protocol::Redis)?);
    let databases = (sources[0].db, targets[0].db);
    ensure!(
        databases.1.is_none() || databases.0.is_some(),
        "--into names a database, so the source must too"
    );
    match import.mode {
        Mode::Follow => follow::run(sources, targets, import, report),
        Mode::Verify => verify::servers(sources, &targets, import, report),
        Mode::Copy => {
            let mut source = Link::open_any(&sources, &import.tls)?;
            copy_once(
                &mut source,
                &mut Link::open_any(&targets, &import.tls)?,
                databases,
                import,
                report,
            )
        }
    }
}

/// `databases` are those that the two URLs name.
fn copy_once(
    source: &mut Link,
    target: &mut Link,
    databases: (Option<usize>, Option<usize>),
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    let info = Info::read(source)?;
    server::check_target(target)?;
    mirror::ensure_open(target)?;
    server::check_source(source, &info, import.replace, report)?;
    let scope = Scope::read(source, &info, databases, report)?;
    scope.list_other_primaries(report);
    let libraries = Libraries::read(source, target, report)?;
    server::list_besides_keys(source, target, report)?;

    let mut importer = Importer::new(source, target, report);
    let mut occupied = importer.occupied(&scope)?;
    if !import.replace {
        scope.ensure_vacant(&occupied, importer.target)?;
        // What is left are databases that the source does not use, and those keep their keys.
        occupied.clear();
        libraries.ensure_none_is_overwritten(importer.target)?;
    }

    importer.report.has_begun = true;
    // Removing first makes room under the quota.
    for database in &occupied {
        importer.remove_surplus(database, &scope)?;
    }
    let total = scope.databases.iter().map(|it| it.keys_estimate).sum();
    for database in scope.databases.iter().filter(|it| it.content == Content::Keys) {
        importer.copy_database(database, total)?;
    }
    // A key that expired at the source before its turn came still has its old value here.
    for database in &occupied {
        importer.remove_surplus(database, &scope)?.report(database, importer.report);
    }

    let Importer { source, target, report, copied, removed } = importer;
    copied.summarize(report);
    if import.replace {
        report.summary.push(format!("Keys removed, which the source does not have: {removed}"));
    }
    libraries.copy(target, import.replace && scope.is_everything, report)?;
    scope.list_changes(source, &info, report)
}
