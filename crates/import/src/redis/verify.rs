//! Comparing a source with its copy, by the dumps of their keys.

use std::collections::HashSet;
use std::time::UNIX_EPOCH;

use hedgerow_redis::DATABASES;
use hedgerow_redis::rdb::Record;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::content::Content;
use super::files::Checked;
use super::fingerprint::Fingerprint;
use super::libraries::Libraries;
use super::link::{Frame, Lenient, Link, Scan, Words, words};
use super::scope::{Database, Scope};
use super::server::{self, Info};
use super::surplus::each_surplus;
use super::topology::Topology;
use super::{PAGE, lifetime};
use crate::report::fraction;
use crate::{Address, Import, Progress, Quoted, Report, SECOND_LOOKS};

/// So many dumps are in memory at a time.
const DUMPS: usize = 32;

/// By the server's clock, if it tells.
fn now(link: &mut Link) -> anyhow::Result<i64> {
    Ok(lifetime::time(link)?.unwrap_or(UNIX_EPOCH.elapsed()?.as_millis() as i64))
}

fn fingerprints(link: &mut Link, names: &[Vec<u8>]) -> anyhow::Result<Vec<Fingerprint>> {
    let (now, mut all) = (now(link)?, Vec::new());
    for names in names.chunks(DUMPS) {
        let questions = names.iter().flat_map(|name| [words!["PTTL", name], words!["DUMP", name]]);
        // A key that is too large to dump concerns no other.
        for [left, dump] in link.pipeline(&Vec::from_iter(questions))?.as_chunks().0 {
            let mut fingerprint = Fingerprint::new(now, left.number().filter(|&left| left >= 0));
            match dump {
                Frame::BulkString(payload) => fingerprint.add_payload(payload),
                Frame::Error(why) => {
                    fingerprint.trouble =
                        Some(format!("it cannot be compared, since {} answered {why}", link.name))
                }
                _ => {}
            }
            all.push(fingerprint);
        }
    }
    Ok(all)
}

/// The keys that differ, each with how.
fn differences(
    names: Words,
    ours: &[Fingerprint],
    target: &mut Link,
) -> anyhow::Result<Vec<(Vec<u8>, String)>> {
    let theirs = fingerprints(target, &names)?;
    let compared = names.into_iter().zip(ours.iter().zip(&theirs));
    Ok(compared
        .filter_map(|(name, (ours, theirs))| Some((name, ours.difference(theirs)?)))
        .collect())
}

fn list(differences: Vec<(Vec<u8>, String)>, db: usize, report: &mut Report) {
    report.missing.extend(
        differences.iter().map(|(name, how)| format!("{} in database {db}: {how}", Quoted(name))),
    );
}

pub(super) fn servers(
    sources: Vec<Address>,
    targets: &[Address],
    import: &Import,
    report: &mut Report,
) -> anyhow::Result<()> {
    let (databases, mut target) =
        ((sources[0].db, targets[0].db), Link::open_any(targets, &import.tls)?);
    server::check_target(&mut target)?;
    let mut comparison = Comparison { target, report, compared: 0, total: 0 };
    for (at, primary) in Topology::new(sources, import).primaries()?.iter_mut().enumerate() {
        let source = &mut primary.link;
        let info = Info::read(source)?;
        let scope = Scope::read(source, &info, databases, comparison.report)?;
        comparison.total += scope.databases.iter().map(|it| it.keys_estimate).sum::<u64>();
        scope
            .databases
            .iter()
            .try_for_each(|database| comparison.database(source, database, &scope))?;
        if at == 0 {
            let Comparison { target, report, .. } = &mut comparison;
            Libraries::read(source, target, report)?
                .list_differences(databases.0.is_none(), report);
            server::list_besides_keys(source, target, report)?;
        }
    }
    comparison.report.summary.push(format!("Keys compared: {}", comparison.compared));
    Ok(())
}

/// A comparison of servers that is under way.
struct Comparison<'a> {
    target: Link,
    report: &'a mut Report,
    compared: u64,
    /// An estimate.
    total: u64,
}

impl Comparison<'_> {
    fn database(
        &mut self,
        source: &mut Link,
        database: &Database,
        scope: &Scope,
    ) -> anyhow::Result<()> {
        let (mut suspects, mut scan) = (Words::new(), Scan::default());
        self.target.select(database.into)?;
        if database.content == Content::Keys {
            source.select(database.from)?;
            while let Some(names) = scan.next(source)? {
                self.compared += names.len() as u64;
                let ours = fingerprints(source, &names)?;
                suspects.extend(
                    differences(names, &ours, &mut self.target)?.into_iter().map(|(name, _)| name),
                );
                let (keys, fraction) = (self.compared, fraction(self.compared, self.total));
                self.report.show(Progress::Walking {
                    doing: "Comparing",
                    keys,
                    bytes: None,
                    fraction,
                });
            }
        }
        let mut surplus = Words::new();
        each_surplus(source, &mut self.target, database, scope, |_, names| {
            surplus.extend(names);
            Ok(())
        })?
        .report(database, self.report);
        if database.content == Content::Absent {
            list(
                surplus.into_iter().map(|name| (name, "only the copy has it".into())).collect(),
                database.from,
                self.report,
            );
            return Ok(());
        }
        suspects.append(&mut surplus);
        suspects.sort();
        suspects.dedup();
        let mut found = Vec::new();
        for pause in SECOND_LOOKS {
            found.clear();
            std::thread::sleep(if suspects.is_empty() { Default::default() } else { pause });
            for names in suspects.chunks(PAGE) {
                found.extend(differences(
                    names.to_vec(),
                    &fingerprints(source, names)?,
                    &mut self.target,
                )?);
            }
            suspects = found.iter().map(|(name, _)| name.clone()).collect();
        }
        list(found, database.from, self.report);
        Ok(())
    }
}

pub(super) fn file(
    file: &mut Checked,
    target: &mut Link,
    report: &mut Report,
) -> anyhow::Result<()> {
    let (mut db, mut date, mut names, mut ours) =
        (0, now(target)?, Words::new(), Vec::<Fingerprint>::new());
    // It has a hash of each name, by which the target's other keys are found.
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    let mut compare = |db: usize, names: &mut Words, ours: &mut Vec<Fingerprint>| {
        let (names, ours) = (std::mem::take(names), std::mem::take(ours));
        if db < DATABASES {
            target.select(db)?;
            seen.extend(names.iter().map(|name| xxh3_64_with_seed(name, db as u64)));
            found.push((db, differences(names, &ours, target)?));
            found.pop_if(|(_, differences)| differences.is_empty());
        }
        now(target)
    };
    file.read("Comparing", report, |record| {
        if matches!(record, Record::Database(_))
            || (matches!(record, Record::Key { .. }) && names.len() == PAGE)
        {
            date = compare(db, &mut names, &mut ours)?;
        }
        match record {
            Record::Database(number) => db = number as usize,
            Record::Key { name, date: end } => {
                names.push(name.into());
                ours.push(Fingerprint::new(date, end.map(|end| end.saturating_sub(date))));
            }
            Record::Part(part) => ours.last_mut().into_iter().for_each(|it| it.add(part)),
            _ => {}
        }
        Ok(())
    })?;
    compare(db, &mut names, &mut ours)?;
    found.into_iter().for_each(|(db, differences)| list(differences, db, report));
    for db in 0..DATABASES {
        target.select(db)?;
        let mut scan = Scan::default();
        while let Some(names) = scan.next(target)? {
            let others = names
                .into_iter()
                .filter(|name| !seen.contains(&xxh3_64_with_seed(name, db as u64)));
            list(others.map(|name| (name, "only the copy has it".into())).collect(), db, report);
        }
    }
    report.missing.append(&mut file.lacks);
    Libraries::of_file(&file.libraries, target)?.list_differences(true, report);
    report.summary.push(format!("Keys compared: {}", seen.len()));
    Ok(())
}
