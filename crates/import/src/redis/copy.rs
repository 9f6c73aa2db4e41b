//! Copying a database. The keys of one page of a scan move together, to share their round trips.

use anyhow::bail;

use super::Importer;
use super::key::{Key, State};
use super::lifetime::skew;
use super::link::{Frame, Scan, Words, is_unknown_command, words};
use super::scope::Database;
use super::stream::Stream;
use crate::report::fraction;
use crate::{Progress, Quoted};

impl Importer<'_> {
    /// The source has about `total` keys in all its databases.
    pub(super) fn copy_database(&mut self, database: &Database, total: u64) -> anyhow::Result<()> {
        self.source.select(database.from)?;
        self.target.select(database.into)?;
        let mut scan = Scan::default();
        while let Some(names) = scan.next(self.source)? {
            self.copy_keys(names, database.from)?;
            let keys = self.copied.total();
            self.report.show(Progress::Walking {
                doing: "Copying",
                keys,
                bytes: None,
                fraction: fraction(keys, total),
            });
        }
        Ok(())
    }

    /// Both sides must have selected their database, which at the source is `db`.
    pub(super) fn copy_keys(&mut self, names: Words, db: usize) -> anyhow::Result<()> {
        let mut keys = self.describe(names)?;
        let outcome = self.transfer(&mut keys);
        outcome.and(self.remove_unfinished(&keys))?;
        for key in keys {
            if let Some(why) = key.shortfall() {
                self.report.missing.push(format!("{} in database {db}: {why}", Quoted(&key.name)));
            } else if matches!(key.state, State::Copied) {
                self.copied.add(&key.kind);
            }
        }
        Ok(())
    }

    /// Reads all but the keys' elements.
    fn describe(&mut self, names: Words) -> anyhow::Result<Vec<Key>> {
        let questions = names
            .iter()
            .flat_map(|name| ["TYPE", "PTTL", "PEXPIRETIME"].map(|it| words![it, name]));
        let answers = self.source.ask(&Vec::from_iter(questions))?;
        let described = names.into_iter().zip(answers.as_chunks().0);
        let mut keys = Vec::from_iter(described.map(|(name, answers)| Key::new(name, answers)));
        // Where the clocks agree a key keeps its very date, and elsewhere the time that it has left.
        if keys.iter().any(|key| key.lifetime.is_some())
            && skew(self.source, self.target)? != Some(0)
        {
            keys.iter_mut().flat_map(|key| &mut key.lifetime).for_each(|it| it.forget_date());
        }
        for key in keys.iter_mut().filter(|key| key.kind == "stream" && key.is_reading()) {
            match Stream::read(self.source, &key.name)? {
                Ok(stream) => key.stream = Some(stream),
                Err(why) if why == "ERR no such key" => key.state = State::Gone,
                Err(why) => key.fail(&why),
            }
        }
        Ok(keys)
    }

    fn transfer(&mut self, keys: &mut [Key]) -> anyhow::Result<()> {
        let mut open = Vec::from_iter(keys.iter_mut().filter(|key| key.is_reading()));
        while !open.is_empty() {
            let pages = self.source.ask(&Vec::from_iter(open.iter().map(|key| key.read_page())))?;
            let lifetimes = self.read_field_lifetimes(&open, &pages)?;
            let (mut owners, mut commands) = (Vec::new(), Vec::new());
            for (at, (page, lifetimes)) in pages.into_iter().zip(lifetimes).enumerate() {
                commands.extend(open[at].take_page(&page, &lifetimes));
                owners.resize(commands.len(), at);
            }
            let mut fatal = None;
            for (at, reply) in owners.into_iter().zip(self.target.pipeline(&commands)?) {
                if let Frame::Error(why) = reply {
                    open[at].fail(&why);
                    // Any other error, such as a full quota, is not about this key.
                    fatal = fatal.or(Some(why).filter(|why| !why.starts_with("ERR ")));
                }
            }
            if let Some(why) = fatal {
                bail!("{} answered {why}", self.target.name);
            }
            open.retain(|key| key.is_reading());
        }
        Ok(())
    }

    /// One reply for each page, which is null where no field can expire.
    fn read_field_lifetimes(
        &mut self,
        keys: &[&mut Key],
        pages: &[Frame],
    ) -> anyhow::Result<Vec<Frame>> {
        let asked = keys.iter().zip(pages).enumerate();
        let (owners, questions): (Vec<_>, Vec<_>) = asked
            .filter_map(|(at, (key, page))| Some((at, key.read_field_lifetimes(page)?)))
            .unzip();
        let mut lifetimes = vec![Frame::Null; pages.len()];
        for (at, answer) in owners.into_iter().zip(self.source.ask(&questions)?) {
            // Fields expire since Redis 7.4 and Valkey 9.
            if !is_unknown_command(&answer) {
                lifetimes[at] = answer;
            }
        }
        Ok(lifetimes)
    }

    /// Half a key, or an old one, would pass for the source's.
    fn remove_unfinished(&mut self, keys: &[Key]) -> anyhow::Result<()> {
        let mut unfinished =
            keys.iter().filter(|it| it.is_overwritten && !matches!(it.state, State::Copied));
        unfinished.try_for_each(|key| self.target.call(words!["DEL", key.name]).map(drop))
    }
}
