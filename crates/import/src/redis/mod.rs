//! Copies a Redis, through the ordinary commands of both.
//!
//! Everything that could refuse the import is checked before the first write.

mod content;
mod copy;
mod key;
mod libraries;
mod lifetime;
mod link;
mod scope;
mod server;
mod stream;
mod surplus;

use std::collections::BTreeMap;

use anyhow::ensure;

use self::content::Content;
use self::libraries::Libraries;
use self::link::Link;
use self::scope::Scope;
use self::server::Info;
use super::{REDIS, Report, addresses};
use crate::Import;

/// How many keys, or elements of one key, are asked for at a time.
const PAGE: usize = 256;

/// An import of a Redis that is under way.
struct Importer<'a> {
    source: Link,
    target: Link,
    report: &'a mut Report,
    /// How many keys of each type.
    copied: BTreeMap<String, u64>,
    /// How many of the target's keys the source did not have.
    removed: u64,
}

pub(super) fn run(
    import: &Import,
    report: &mut Report,
    mut progress: impl FnMut(u64, u64),
) -> anyhow::Result<()> {
    let (from, into) = addresses(import, REDIS)?;
    ensure!(
        into.db.is_none() || from.db.is_some(),
        "--into names a database, so the source must too"
    );
    let (mut source, mut target) = (Link::open(&from, import)?, Link::open(&into, import)?);
    let info = Info::read(&mut source)?;
    server::check_target(&mut target)?;
    server::check_source(&source, &info, import.replace, report)?;
    let scope = Scope::read(&mut source, &info, (from.db, into.db), report)?;
    let libraries = Libraries::read(&mut source, &mut target, report)?;
    server::list_users(&mut source, &mut target, report)?;
    server::list_indexes(&mut source, report)?;

    let mut importer = Importer { source, target, report, copied: BTreeMap::new(), removed: 0 };
    let mut occupied = importer.occupied(&scope)?;
    if !import.replace {
        scope.ensure_vacant(&occupied, &importer.target)?;
        // What is left are databases that the source does not use, and those keep their keys.
        occupied.clear();
        libraries.ensure_none_is_overwritten(&importer.target)?;
    }

    importer.report.has_begun = true;
    // Removing first makes room under the quota.
    for database in &occupied {
        importer.remove_surplus(database, &scope)?;
    }
    let (mut done, total) = (0, scope.databases.iter().map(|it| it.keys_estimate).sum::<u64>());
    for database in scope.databases.iter().filter(|it| it.content == Content::Keys) {
        importer.copy_database(database, |keys| {
            done += keys;
            progress(done, total.max(done));
        })?;
    }
    // A key that expired at the source before its turn came still has its old value here.
    for database in &occupied {
        importer.remove_surplus(database, &scope)?.report(database, importer.report);
    }

    let Importer { mut source, mut target, report, copied, removed } = importer;
    report.summary.push(format!("Keys copied: {}", copied.values().sum::<u64>()));
    report.summary.extend(copied.iter().map(|(kind, keys)| format!("  {kind}: {keys}")));
    if import.replace {
        report.summary.push(format!("Keys removed, which the source does not have: {removed}"));
    }
    libraries.copy(&mut target, import.replace && scope.is_everything, report)?;
    scope.list_changes(&mut source, &info, report)
}
