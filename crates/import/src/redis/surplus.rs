//! The keys that the target has and the source does not.

use super::Importer;
use super::content::Content;
use super::link::{Frame, Lenient, Link, Scan, Words, words};
use super::scope::{Database, Scope};
use crate::Report;

/// How many keys stayed because the source would not say whether it has them.
pub(super) struct Unchecked(usize);

impl Unchecked {
    pub(super) fn report(self, database: &Database, report: &mut Report) {
        if let Self(keys @ 1..) = self {
            report.missing.push(format!(
                "whether {keys} keys of the copy are still in database {}: the source would not say",
                database.from
            ));
        }
    }
}

impl Importer<'_> {
    /// The databases in which the target has keys of this scope.
    pub(super) fn occupied(&mut self, scope: &Scope) -> anyhow::Result<Vec<Database>> {
        let mut occupied = Vec::new();
        for database in &scope.databases {
            self.target.select(database.into)?;
            let mut scan = Scan::default();
            while let Some(names) = scan.next(self.target)? {
                if names.iter().any(|name| scope.covers(name)) {
                    occupied.push(*database);
                    break;
                }
            }
        }
        Ok(occupied)
    }

    /// A key goes only once the source has said that it lacks it, so a failure loses nothing else.
    pub(super) fn remove_surplus(
        &mut self,
        database: &Database,
        scope: &Scope,
    ) -> anyhow::Result<Unchecked> {
        each_surplus(self.source, self.target, database, scope, |target, names| {
            self.removed +=
                target.call([words!["DEL"], names].concat())?.number().unwrap_or(0) as u64;
            Ok(())
        })
    }
}

/// Hands `take` the names of such keys in one database, some at a time.
pub(super) fn each_surplus(
    source: &mut Link,
    target: &mut Link,
    database: &Database,
    scope: &Scope,
    mut take: impl FnMut(&mut Link, Words) -> anyhow::Result<()>,
) -> anyhow::Result<Unchecked> {
    target.select(database.into)?;
    let (mut scan, mut unchecked) = (Scan::default(), 0);
    while let Some(mut names) = scan.next(target)? {
        names.retain(|name| scope.covers(name));
        if database.content != Content::Absent {
            source.select(database.from)?;
            let kinds =
                source.ask(&Vec::from_iter(names.iter().map(|name| words!["TYPE", name])))?;
            unchecked += kinds.iter().filter(|it| matches!(it, Frame::Error(_))).count();
            let absent = names.into_iter().zip(kinds).filter(|(_, kind)| kind.text() == "none");
            names = absent.map(|(name, _)| name).collect();
        }
        if !names.is_empty() {
            take(target, names)?;
        }
    }
    Ok(Unchecked(unchecked))
}
