//! Copies a Redis, through the ordinary commands of both.

mod groups;
mod key;
mod link;

use std::collections::BTreeMap;

use anyhow::ensure;

use hedgerow_redis::DATABASES;

use self::key::{Key, PAGE};
use self::link::{Frame, Lenient, Link, Words, words};
use super::{REDIS, addresses};
use crate::arguments::Import;

#[derive(Default)]
pub(crate) struct Report {
    /// How many keys of each type.
    pub(crate) copied: BTreeMap<String, u64>,
    pub(crate) libraries: usize,
    /// What was not copied, and why.
    pub(crate) left: Vec<String>,
}

struct Importer {
    source: Link,
    target: Link,
    report: Report,
}

/// The figure with this name of each database that has keys.
fn census(link: &mut Link, figure: &str) -> anyhow::Result<BTreeMap<usize, u64>> {
    let read = |line: &str| {
        let (db, figures) = line.strip_prefix("db")?.split_once(':')?;
        let value = figures.split(',').find_map(|it| it.strip_prefix(figure)?.strip_prefix('='))?;
        Some((db.parse().ok()?, value.parse().ok().filter(|&it| it > 0)?))
    };
    Ok(link.call(words!["INFO", "keyspace"])?.text().lines().filter_map(read).collect())
}

pub(crate) fn run(import: &Import, mut progress: impl FnMut(u64, u64)) -> anyhow::Result<Report> {
    let (from, into) = addresses(import, REDIS)?;
    ensure!(
        into.db.is_none() || from.db.is_some(),
        "--into names a database, so the source must too"
    );
    let (source, target) = (Link::open(&from, import)?, Link::open(&into, import)?);
    let mut importer = Importer { source, target, report: Report::default() };
    importer.check_sides()?;
    let mut sizes = census(&mut importer.source, "keys")?;
    sizes.retain(|&db, _| from.db.is_none_or(|only| only == db));
    for (db, keys) in sizes.extract_if(.., |&db, _| into.db.unwrap_or(db) >= DATABASES) {
        importer
            .report
            .left
            .push(format!("the {keys} keys of database {db}: Hedgerow has {DATABASES} databases"));
    }
    for db in sizes.keys().map(|&db| into.db.unwrap_or(db)).filter(|_| !import.replace) {
        importer.target.call(words!["SELECT", db.to_string()])?;
        let is_empty = importer.target.call(words!["DBSIZE"])?.number() == Some(0);
        ensure!(
            is_empty,
            "database {db} of {} has keys; give --replace to overwrite those that the source has too",
            importer.target.name
        );
    }
    for (db, keys) in census(&mut importer.source, "subexpiry")?
        .into_iter()
        .filter(|it| sizes.contains_key(&it.0))
    {
        importer
            .report
            .left
            .push(format!("the expiry times of the fields of {keys} hashes in database {db}"));
    }
    let (mut done, total) = (0, sizes.values().sum::<u64>());
    for db in sizes.into_keys() {
        importer.target.call(words!["SELECT", into.db.unwrap_or(db).to_string()])?;
        importer.copy_database(db, |keys| {
            done += keys;
            progress(done, total.max(done));
        })?;
    }
    importer.copy_libraries()?;
    Ok(importer.report)
}

impl Importer {
    /// Copying a server onto itself would delete each key before reading it.
    fn check_sides(&mut self) -> anyhow::Result<()> {
        let [source, target] =
            [&mut self.source, &mut self.target].map(|it| it.call(words!["INFO"]));
        let (source, target) = (source?.text(), target?.text());
        ensure!(
            target.contains("hedgerow_version:"),
            "{} is not Hedgerow; name a member with --into",
            self.target.name
        );
        ensure!(
            !source.contains("hedgerow_version:"),
            "{} is Hedgerow, whose data moves with `hedgerow backup`",
            self.source.name
        );
        if source.contains("cluster_enabled:1") {
            self.report
                .left
                .push("the keys of the other shards: import each primary, with --replace".into());
        }
        Ok(())
    }

    fn copy_database(&mut self, db: usize, mut count: impl FnMut(u64)) -> anyhow::Result<()> {
        if db > 0 {
            self.source.call(words!["SELECT", db.to_string()])?;
        }
        let mut cursor = "0".to_owned();
        loop {
            let page = self.source.call(words!["SCAN", cursor, "COUNT", PAGE.to_string()])?;
            let mut keys = self.describe(page.at(1).items())?;
            self.copy(&mut keys)?;
            count(keys.len() as u64);
            for Key { name, kind, failure, .. } in keys {
                match failure {
                    Some(why) => self
                        .report
                        .left
                        .push(format!("\"{}\" in database {db}: {why}", name.escape_ascii())),
                    None => *self.report.copied.entry(kind).or_default() += 1,
                }
            }
            cursor = page.at(0).text();
            if cursor == "0" {
                return Ok(());
            }
        }
    }

    /// Leaves out the keys that have gone.
    fn describe(&mut self, names: &[Frame]) -> anyhow::Result<Vec<Key>> {
        let names = std::collections::BTreeSet::from_iter(names.iter().map(Lenient::bytes));
        let time = self.source.call(words!["TIME"])?;
        let now = 1000 * time.at(0).number().unwrap_or(0) + time.at(1).number().unwrap_or(0) / 1000;
        let questions = names
            .iter()
            .flat_map(|name| ["TYPE", "PTTL", "PEXPIRETIME"].map(|it| words![it, name]));
        let answers = self.source.pipeline(&Vec::from_iter(questions))?;
        let key = |(name, [kind, left, deadline]): (Vec<u8>, &[Frame; 3])| {
            // PEXPIRETIME came with Redis 7.
            let deadline = left
                .number()
                .filter(|&it| it >= 0)
                .map(|left| deadline.number().unwrap_or(now + left));
            let mut key = Key::new(name, kind.text(), deadline);
            if let Frame::Error(error) = kind {
                key.failure = Some(error.clone());
            }
            key
        };
        Ok(names
            .into_iter()
            .zip(answers.as_chunks().0)
            .map(key)
            .filter(|it| it.kind != "none")
            .collect())
    }

    fn copy(&mut self, keys: &mut [Key]) -> anyhow::Result<()> {
        let remove = |key: &Key| vec![words!["DEL", key.name]];
        let unfinished = |keys: &[Key]| {
            Vec::from_iter(keys.iter().filter(|it| it.cursor.is_some()).map(Key::read_page))
        };
        let was_begun = Vec::from_iter(keys.iter().map(|it| it.failure.is_none()));
        self.write(keys, |_, key| if key.failure.is_none() { remove(key) } else { Vec::new() })?;
        while let questions @ [_, ..] = &unfinished(keys)[..] {
            let mut pages = self.source.pipeline(questions)?.into_iter();
            self.write(keys, |_, key| {
                key.cursor
                    .as_ref()
                    .and_then(|_| pages.next())
                    .map(|page| key.take_page(&page))
                    .unwrap_or_default()
            })?;
        }
        let mut endings = Vec::new();
        for key in keys.iter_mut() {
            let groups = (key.kind == "stream").then(|| groups::read(&mut self.source, &key.name));
            let mut ending = groups
                .transpose()
                .map_err(|why| key.fail(why.to_string()))
                .unwrap_or_default()
                .unwrap_or_default();
            ending.extend(key.deadline.map(|at| words!["PEXPIREAT", key.name, at.to_string()]));
            endings.push(ending);
        }
        self.write(keys, |at, key| {
            if key.failure.is_none() { std::mem::take(&mut endings[at]) } else { Vec::new() }
        })?;
        // Half a key would pass for a whole one.
        self.write(keys, |at, key| {
            if was_begun[at] && key.failure.is_some() { remove(key) } else { Vec::new() }
        })
    }

    /// Sends what `commands` gives for each key, with its index. A key fails with any of them.
    fn write(
        &mut self,
        keys: &mut [Key],
        mut commands: impl FnMut(usize, &mut Key) -> Vec<Words>,
    ) -> anyhow::Result<()> {
        let owned = keys
            .iter_mut()
            .enumerate()
            .flat_map(|(at, key)| commands(at, key).into_iter().map(move |it| (at, it)));
        let (owners, commands): (Vec<_>, Vec<_>) = owned.unzip();
        for (at, reply) in owners.into_iter().zip(self.target.pipeline(&commands)?) {
            if let Frame::Error(error) = reply {
                ensure!(
                    error.starts_with("ERR "),
                    "{} answered {error}; run again with --replace",
                    self.target.name
                );
                keys[at].fail(error);
            }
        }
        Ok(())
    }

    /// A Redis before 7 has none.
    fn copy_libraries(&mut self) -> anyhow::Result<()> {
        let libraries = self.source.pipeline(&[words!["FUNCTION", "LIST", "WITHCODE"]])?.remove(0);
        if let Frame::Error(error) = &libraries
            && !error.starts_with("ERR unknown command")
        {
            self.report.left.push(format!("any libraries of functions: {error}"));
        }
        for library in libraries.items() {
            match self.target.call(words![
                "FUNCTION",
                "LOAD",
                "REPLACE",
                library.field("library_code").bytes()
            ]) {
                Ok(_) => self.report.libraries += 1,
                Err(why) => self
                    .report
                    .left
                    .push(format!("the library {:?}: {why}", library.field("library_name").text())),
            }
        }
        Ok(())
    }
}
