//! Writing the keys of an RDB file to the target, with several requests in flight.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hedgerow_redis::DATABASES;
use hedgerow_redis::client::keys_of;
use hedgerow_redis::rdb::{Part, Record};

use super::builder::{Builder, kind_of, oversize, size_of_command};
use super::files::Checked;
use super::link::{Frame, Link, Words, slices, words};
use super::{Counts, lifetime, mirror};
use crate::Report;

/// A request is sent once it has this many bytes, or commands.
const REQUEST_BYTES: usize = 128 << 10;
const REQUEST_COMMANDS: usize = 512;
const IN_FLIGHT_MAX: usize = 8;

/// Plain strings go together in an MSET, up to this many words and bytes.
const MSET_WORDS: usize = 513;
const MSET_VALUE_BYTES: usize = 4 << 10;

/// A key, with the number of its database.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) db: usize,
    pub(super) key: Vec<u8>,
}

/// What has become of a file's keys.
#[derive(Default)]
pub(super) struct Loaded {
    pub(super) counts: Counts,
    /// How many had expired, by the target's clock.
    pub(super) expired: u64,
    /// How many of those that are counted have been removed again, since a command failed.
    pub(super) failed: u64,
    /// Those that the target lacks, wholly or in part, and why.
    pub(super) shortfalls: BTreeMap<Place, String>,
}

/// Commands for one database.
#[derive(Default)]
struct Request {
    db: usize,
    commands: Vec<Words>,
    bytes: usize,
}

/// The key that is being read.
struct Key {
    builder: Builder,
    kind: Option<&'static str>,
}

struct Loader<'a> {
    target: &'a mut Link,
    /// Keys that have expired before this date are passed over.
    horizon: i64,
    key: Option<Key>,
    next: Request,
    in_flight: VecDeque<Request>,
    /// The keys of which a command has failed.
    failed: BTreeSet<Place>,
    loaded: Loaded,
}

/// Whether keys that have expired are wanted, since later commands may give them another date.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expired {
    Kept,
    Dropped,
}

/// The target must have none of the file's keys.
pub(super) fn load(
    file: &mut Checked,
    target: &mut Link,
    expired: Expired,
    report: &mut Report,
) -> anyhow::Result<Loaded> {
    let horizon = if expired == Expired::Dropped { lifetime::time(target)? } else { None };
    let mut loader = Loader {
        target,
        horizon: horizon.unwrap_or(i64::MIN),
        key: None,
        next: Request::default(),
        in_flight: VecDeque::new(),
        failed: BTreeSet::new(),
        loaded: Loaded::default(),
    };
    file.read("Copying", report, |record| loader.take(record))?;
    loader.finish()
}

impl Loader<'_> {
    fn take(&mut self, record: Record<'_>) -> anyhow::Result<()> {
        match (record, &mut self.key) {
            (Record::Database(db), _) => {
                self.send()?;
                self.next.db = db as usize;
            }
            (Record::Key { .. }, _) if self.next.db >= DATABASES => {}
            (Record::Key { date: Some(date), .. }, _) if date < self.horizon => {
                self.loaded.expired += 1
            }
            (Record::Key { name, date }, key) => {
                *key = Some(Key { builder: Builder::new(name, date), kind: None })
            }
            (Record::Part(Part::Foreign(lack)), Some(Key { builder, .. })) => {
                self.loaded
                    .shortfalls
                    .insert(Place { db: self.next.db, key: builder.key.to_vec() }, lack.into());
            }
            (Record::Part(part), Some(Key { builder, kind })) => {
                builder.add(part);
                *kind = Some(kind_of(part));
                self.queue_ready()?;
            }
            (Record::EndOfKey, Some(Key { builder, kind })) => {
                builder.finish();
                kind.iter().for_each(|kind| self.loaded.counts.add(kind));
                self.queue_ready()?;
                self.key = None;
            }
            _ => {}
        }
        Ok(())
    }

    fn queue_ready(&mut self) -> anyhow::Result<()> {
        let commands = self
            .key
            .as_mut()
            .map(|it| std::mem::take(&mut it.builder.commands))
            .unwrap_or_default();
        for command in commands {
            match oversize(&command) {
                Some(why) => self.fail(self.next.db, &command, why),
                None => self.queue(command),
            }
            if self.next.bytes >= REQUEST_BYTES || self.next.commands.len() >= REQUEST_COMMANDS {
                self.send()?;
            }
        }
        Ok(())
    }

    fn queue(&mut self, mut command: Words) {
        let (commands, bytes) = (&mut self.next.commands, size_of_command(&command));
        self.next.bytes += bytes;
        if command.len() != 3 || command[0] != b"SET" || bytes > MSET_VALUE_BYTES {
            return commands.push(command);
        }
        match commands.last_mut().filter(|last| last[0] == b"MSET" && last.len() < MSET_WORDS) {
            Some(last) => last.extend(command.drain(1..)),
            None => {
                command[0] = b"MSET".into();
                commands.push(command);
            }
        }
    }

    fn send(&mut self) -> anyhow::Result<()> {
        if self.next.commands.is_empty() {
            return Ok(());
        }
        let next = Request { db: self.next.db, ..Request::default() };
        let request = std::mem::replace(&mut self.next, next);
        // Choosing a database waits for its reply, which comes behind all others.
        if self.in_flight.back().is_none_or(|last| last.db != request.db) {
            self.receive_until(0)?;
            self.target.select(request.db)?;
        }
        self.receive_until(IN_FLIGHT_MAX - 1)?;
        self.target.send(&request.commands)?;
        self.in_flight.push_back(request);
        Ok(())
    }

    fn receive_until(&mut self, left: usize) -> anyhow::Result<()> {
        while self.in_flight.len() > left
            && let Some(Request { db, commands, .. }) = self.in_flight.pop_front()
        {
            for (command, reply) in commands.iter().zip(self.target.receive(commands.len())?) {
                match reply {
                    Frame::Error(why) if mirror::is_about_its_command(&why) => {
                        self.fail(db, command, &why)
                    }
                    Frame::Error(why) => return Err(mirror::refusal(self.target, &why)),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn fail(&mut self, db: usize, command: &Words, why: &str) {
        for key in keys_of(&slices(command)).unwrap_or_default() {
            let place = Place { db, key: key.into() };
            self.loaded.shortfalls.entry(place.clone()).or_insert_with(|| why.into());
            self.failed.insert(place);
        }
    }

    fn finish(mut self) -> anyhow::Result<Loaded> {
        self.send()?;
        self.receive_until(0)?;
        // Half a key would pass for the source's.
        for Place { db, key } in &self.failed {
            self.target.select(*db)?;
            self.target.call(words!["DEL", key])?;
        }
        self.loaded.failed = self.failed.len() as u64;
        Ok(self.loaded)
    }
}
