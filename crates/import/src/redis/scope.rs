//! Which keys the source speaks for: some databases, and in a Cluster only some slots.

use anyhow::{bail, ensure};
use hedgerow_redis::DATABASES;

use super::cluster::{Peer, Shard};
use super::content::{Content, ensure_databases_end};
use super::link::Link;
use super::server::Info;
use crate::Report;

/// One database of the source, and where it goes.
#[derive(Clone, Copy)]
pub(super) struct Database {
    /// Its number at the source.
    pub(super) from: usize,
    /// Its number at the target.
    pub(super) into: usize,
    /// What the source had in it at the start.
    pub(super) content: Content,
    /// What `INFO` said of its size, which serves only to show progress.
    pub(super) keys_estimate: u64,
}

/// The keys that an import copies, and may replace.
pub(super) struct Scope {
    pub(super) databases: Vec<Database>,
    /// Whether nothing at the target can have come from another source or database.
    pub(super) is_everything: bool,
    /// Whether the source has keys in databases that were not asked for.
    has_other_keys: bool,
    shard: Option<Shard>,
}

impl Scope {
    /// `from` and `into` are the databases that the URLs name.
    pub(super) fn read(
        source: &mut Link,
        info: &Info,
        (from, into): (Option<usize>, Option<usize>),
        report: &mut Report,
    ) -> anyhow::Result<Self> {
        let shard = info.is_in_cluster().then(|| Shard::read(source)).transpose()?;
        let others = shard.as_ref().map_or(&[][..], |it| &it.others);
        let sizes = info.sizes();
        let has_other_keys = from.is_some_and(|only| sizes.keys().any(|&db| db != only));
        if let Some(only) = from {
            // A database that does not exist must not pass for an empty one.
            source.select(only)?;
            ensure!(
                into.unwrap_or(only) < DATABASES,
                "Hedgerow's databases end at {}; name one of them in --into",
                DATABASES - 1
            );
        } else {
            ensure_databases_end(source)?;
        }
        let mut databases = Vec::new();
        for db in from.map_or(0..=usize::MAX, |only| only..=only) {
            let (into, keys_estimate) = (into.unwrap_or(db), sizes.get(&db).copied().unwrap_or(0));
            let content = Content::probe(source, db)?;
            let is_last = db >= DATABASES
                && matches!(content, Ok(Content::Absent) | Err(_))
                && sizes.keys().all(|&listed| listed <= db);
            match content {
                Ok(content) if into < DATABASES => {
                    databases.push(Database { from: db, into, content, keys_estimate });
                }
                Ok(Content::Absent | Content::Empty) => {}
                Ok(Content::Keys) => report.missing.push(format!(
                    "the keys of database {db}: Hedgerow has {DATABASES} databases; import this one \
                     alone, into one of them"
                )),
                Err(why) => report.missing.push(format!("any keys of database {db}: {why}")),
            }
            if is_last {
                break;
            }
        }
        let is_everything = from.is_none() && others.is_empty();
        Ok(Self { databases, is_everything, has_other_keys, shard })
    }

    pub(super) fn list_other_primaries(&self, report: &mut Report) {
        for Peer { place, .. } in self.shard.iter().flat_map(|shard| &shard.others) {
            report.missing.push(format!(
                "the slots of {place}, another primary of the Cluster: import each, or all at once with --follow"
            ));
        }
    }

    /// Whether a key of this name, in one of the databases, could be the source's.
    pub(super) fn covers(&self, key: &[u8]) -> bool {
        self.shard.as_ref().is_none_or(|shard| shard.covers(key))
    }

    /// Refuses to mix the source's keys with others.
    pub(super) fn ensure_vacant(&self, occupied: &[Database], target: &Link) -> anyhow::Result<()> {
        let Some(database) = occupied.iter().find(|it| it.content == Content::Keys) else {
            return Ok(());
        };
        let place = if self.shard.is_some() { " in this primary's slots" } else { "" };
        bail!(
            "database {} of {} has keys{place}; give --replace to leave only the source's there",
            database.into,
            target.name
        )
    }

    /// A scan is not of one moment, so it can miss what changed since `before` was read.
    pub(super) fn list_changes(
        &self,
        source: &mut Link,
        before: &Info,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        if Info::read(source)?.has_writes_since(before) && !self.has_other_keys {
            report.missing.push(
                "what was written to the source meanwhile: stop its writers, and import again with \
                 --replace"
                    .into(),
            );
        }
        if let Some(shard) = &self.shard
            && Shard::read(source)?.slots != shard.slots
        {
            report.missing.push("slots that moved meanwhile: import again with --replace".into());
        }
        Ok(())
    }
}
