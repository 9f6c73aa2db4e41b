//! Which keys the source speaks for: some databases, and in a Cluster only some slots.

use anyhow::{Context, bail, ensure};
use hedgerow_redis::DATABASES;
use redis_protocol::redis_keyslot;

use super::content::{Content, ensure_databases_end};
use super::link::{Lenient, Link, words};
use super::server::Info;
use crate::Report;

const SLOTS: usize = 16_384;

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

/// One primary's view of its Cluster.
struct Shard {
    /// For each slot, whether this primary serves it.
    owns: Vec<bool>,
    /// The addresses of the other primaries that serve slots.
    others: Vec<String>,
}

impl Shard {
    fn read(source: &mut Link) -> anyhow::Result<Self> {
        let mut shard = Self { owns: vec![false; SLOTS], others: Vec::new() };
        for line in source.call(words!["CLUSTER", "NODES"])?.text().lines() {
            let fields = Vec::from_iter(line.split(' '));
            let [_, address, flags, _, _, _, _, _, ranges @ ..] = &fields[..] else { continue };
            if flags.split(',').any(|flag| flag == "myself") {
                ranges.iter().try_for_each(|range| shard.add(range, &source.name))?;
            } else if !ranges.is_empty() {
                shard.others.extend(address.split('@').next().map(String::from));
            }
        }
        shard.others.sort();
        Ok(shard)
    }

    fn add(&mut self, range: &str, name: &str) -> anyhow::Result<()> {
        if let Some((slot, _)) = range.strip_prefix('[').and_then(|it| it.split_once('-')) {
            bail!("{name} has only a part of slot {slot}; finish the resharding first");
        }
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse::<usize>().ok().zip(last.parse().ok());
        let slots = bounds.and_then(|(first, last)| self.owns.get_mut(first..=last));
        slots
            .with_context(|| format!("{name} says that it serves the slots {range:?}"))?
            .fill(true);
        Ok(())
    }
}

impl Scope {
    /// `from` and `into` are the databases that the URLs name.
    pub(super) fn read(
        source: &mut Link,
        info: &Info,
        (from, into): (Option<usize>, Option<usize>),
        report: &mut Report,
    ) -> anyhow::Result<Self> {
        let is_cluster = info.get("cluster_enabled") == "1";
        let shard = is_cluster.then(|| Shard::read(source)).transpose()?;
        let others = shard.as_ref().map_or(&[][..], |it| &it.others);
        for address in others {
            report.missing.push(format!(
                "the slots of {address}, another primary of the Cluster: each takes its own import"
            ));
        }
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

    /// Whether a key of this name, in one of the databases, could be the source's.
    pub(super) fn covers(&self, key: &[u8]) -> bool {
        self.shard.as_ref().is_none_or(|shard| shard.owns[usize::from(redis_keyslot(key))])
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
        // This counts writes to any database but not expiry, and a save sets it to zero.
        const WRITES: &str = "rdb_changes_since_last_save";
        let after = Info::read(source)?;
        let was_written = ![before.get(WRITES), "0"].contains(&after.get(WRITES));
        if was_written && !self.has_other_keys {
            report.missing.push(
                "what was written to the source meanwhile: stop its writers, and import again with \
                 --replace"
                    .into(),
            );
        }
        if let Some(shard) = &self.shard
            && Shard::read(source)?.owns != shard.owns
        {
            report.missing.push("slots that moved meanwhile: import again with --replace".into());
        }
        Ok(())
    }
}
