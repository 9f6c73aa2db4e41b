//! Copying one primary, and then applying its stream.

use std::fs::File;

use anyhow::ensure;
use hedgerow_redis::DATABASES;

use super::replica::{Position, Replica, Start};
use super::spool::Spool;
use crate::redis::feed::{Change, Feed, Unit, load_library};
use crate::redis::files::Checked;
use crate::redis::link::{Link, Scan, Words, words};
use crate::redis::loader::{self, Expired};
use crate::redis::mirror::{Advance, Batch, Mirror};
use crate::redis::topology::Primary;
use crate::report::has_lost_data;
use crate::{Fatal, Input, Report, Tls};

/// A Cluster's streams have no order between them. So once keys move, all must be copied again.
#[derive(Debug, thiserror::Error)]
#[error("the Cluster has moved or flushed slots, so all will be copied again")]
pub(super) struct Resharded;

/// The stream of a primary whose copy is whole.
struct Stream {
    feed: Feed<Spool>,
    /// What the target has applied.
    position: Position,
}

/// What one step has applied.
#[derive(Default)]
pub(super) struct Applied {
    pub(super) changes: u64,
    pub(super) bytes: u64,
}

/// Follows one primary, for as long as one connection to it lasts.
pub(super) struct Follower {
    pub(super) primary: Primary,
    pub(super) name: String,
    /// All of a Cluster's primaries have the same functions, and one speaks for them.
    has_functions: bool,
    /// The history that the copy was of when the connection was made, if the copy was whole.
    old_id: Option<String>,
    pub(super) replica: Replica,
    stream: Option<Stream>,
    /// How far the primary's stream went when it was last asked.
    pub(super) source_offset: Option<u64>,
}

impl Follower {
    pub(super) fn start(
        primary: Primary,
        has_functions: bool,
        mirror: &Mirror<'_>,
        tls: &Tls,
    ) -> anyhow::Result<Self> {
        let name = primary.name();
        let from = mirror.positions().get(&name).and_then(|text| Position::decode(text));
        let old_id = from.as_ref().map(|it| it.id.clone());
        let replica = Replica::start(Link::open(&primary.address, tls)?, from)?;
        Ok(Self {
            primary,
            name,
            has_functions,
            old_id,
            replica,
            stream: None,
            source_offset: None,
        })
    }

    /// In bytes. It is `None` until the copy is whole, and the primary has told its offset.
    pub(super) fn lag(&self) -> Option<u64> {
        Some(self.source_offset?.saturating_sub(self.stream.as_ref()?.position.offset))
    }

    /// Whether an offset in the history of that name can be compared with the stream's. Redis 3 tells no name.
    pub(super) fn is_in_history(&self, id: &str) -> bool {
        id.is_empty() || self.stream.as_ref().is_none_or(|it| it.position.id == id)
    }

    /// Applies one batch, if anything has come.
    pub(super) fn step(
        &mut self,
        mirror: &mut Mirror<'_>,
        report: &mut Report,
    ) -> anyhow::Result<Applied> {
        if self.stream.is_none() {
            let Some(Start { mut position, file }) = self.replica.take_start()? else {
                return Ok(Applied::default());
            };
            if let Some(file) = file {
                position.db = self.copy(file, &position.id, mirror, report)?;
            }
            mirror.apply(
                Batch::default(),
                Some(Advance { name: &self.name, position: position.encode() }),
                report,
            )?;
            self.replica.acknowledge(position.offset);
            self.stream = Some(Stream {
                feed: Feed::new(self.replica.spool.clone(), position.offset, position.db),
                position,
            });
        }
        self.apply_batch(mirror, report)
    }

    fn apply_batch(
        &mut self,
        mirror: &mut Mirror<'_>,
        report: &mut Report,
    ) -> anyhow::Result<Applied> {
        let Some(Stream { feed, position }) = &mut self.stream else {
            return Ok(Applied::default());
        };
        let (mut batch, mut reached, mut end) = (Batch::default(), position.clone(), Ok(()));
        while end.is_ok() && !batch.is_full() && (feed.has_more() || feed.input.is_ready()) {
            match feed.next() {
                Ok(Some(unit)) if unit.concerns_slots && self.primary.shard.is_some() => {
                    end = Err(Resharded.into())
                }
                Ok(Some(mut unit)) => {
                    unit.changes.retain(|it| self.has_functions || it.words[0] != b"FUNCTION");
                    batch.add(unit);
                    (reached.offset, reached.db) = (feed.offset(), feed.db);
                }
                Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                    end = Err(Fatal(format!(
                        "cannot read the stream of {} after offset {}: {error}",
                        self.primary.address, reached.offset
                    ))
                    .into());
                }
                // The part of a unit that has come is asked for again.
                Ok(None) | Err(_) => {
                    self.replica.cancel();
                    end = Err(self.replica.cause_of_end());
                }
            }
        }
        let applied = Applied {
            changes: batch.changes.len() as u64,
            bytes: reached.offset - position.offset,
        };
        if applied.bytes > 0 {
            mirror.apply(
                batch,
                Some(Advance { name: &self.name, position: reached.encode() }),
                report,
            )?;
            self.replica.acknowledge(reached.offset);
            *position = reached;
        }
        // A feed that has failed is amid a command, and one that has met a resharding must not get past it.
        end.inspect_err(|_| self.stream = None).map(|()| applied)
    }

    /// Closes the connection, and applies what had come on it. The primary may never send that again.
    pub(super) fn drain(
        mut self,
        mirror: &mut Mirror<'_>,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        self.replica.cancel();
        while self.stream.is_some() {
            match self.apply_batch(mirror, report) {
                Err(error) if error.is::<Fatal>() || error.is::<Resharded>() => return Err(error),
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }

    /// Puts the keys of `file` in place of all that are this primary's. Returns the database that the stream goes on in.
    fn copy(
        &mut self,
        file: File,
        id: &str,
        mirror: &mut Mirror<'_>,
        report: &mut Report,
    ) -> anyhow::Result<usize> {
        let name = format!("the data of {}", self.primary.address);
        let checked = Checked::check(Input { name, file }, report);
        let mut file = checked.map_err(|error| Fatal(format!("{error:#}")))?;
        // A server that saves nothing comes back empty, and the copy may then be all that is left.
        if self.old_id.as_ref().is_some_and(|old| old != id) {
            mirror.ensure_connected(report)?;
            ensure!(
                2 * file.keys >= self.count_copied(mirror)?,
                Fatal(has_lost_data(&self.primary.address.to_string()))
            );
        }
        report.notice(format!("Copying all keys of {}.", self.primary.address));
        match self.primary.shard {
            Some(_) => mirror.forget(&self.name, report)?,
            None => mirror.forget_all(report)?,
        }
        let loaded = self
            .clear(mirror)
            .and_then(|()| loader::load(&mut file, &mut mirror.link, Expired::Kept, report));
        match loaded {
            Ok(loaded) => mirror.doubt_all(loaded.shortfalls),
            Err(error) => {
                // Requests of the old connection may still be in flight.
                mirror.reconnect(error, report)?;
                anyhow::bail!("the copy of {} was broken off", self.primary.address);
            }
        }
        file.lacks.iter().for_each(|what| mirror.lack(what));
        let libraries = [words!["FUNCTION", "FLUSH"]]
            .into_iter()
            .chain(file.libraries.iter().map(|it| load_library(it)));
        let scripts = file.scripts.iter().map(|code| words!["SCRIPT", "LOAD", code]);
        for words in libraries.filter(|_| self.has_functions).chain(scripts) {
            let mut batch = Batch::default();
            batch.add(Unit { changes: vec![Change { db: 0, words }], ..Unit::default() });
            mirror.apply(batch, None, report)?;
        }
        Ok(file.stream_db)
    }

    fn clear(&self, mirror: &mut Mirror<'_>) -> anyhow::Result<()> {
        // With no other primary's copy whole, no key is worth keeping.
        if mirror.positions().is_empty() {
            return mirror.ask(words!["FLUSHALL"]).map(drop);
        }
        self.each_copied(mirror, |mirror, names| {
            mirror.ask([words!["DEL"], names].concat()).map(drop)
        })
    }

    /// How many of this primary's keys the copy has.
    fn count_copied(&self, mirror: &mut Mirror<'_>) -> anyhow::Result<u64> {
        let mut keys = 0;
        self.each_copied(mirror, |_, names| {
            keys += names.len() as u64;
            Ok(())
        })?;
        Ok(keys)
    }

    /// Hands `take` their names, some at a time.
    fn each_copied<'m>(
        &self,
        mirror: &mut Mirror<'m>,
        mut take: impl FnMut(&mut Mirror<'m>, Words) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for db in 0..DATABASES {
            mirror.link.select(db)?;
            let mut scan = Scan::default();
            while let Some(mut names) = scan.next(&mut mirror.link)? {
                names.retain(|name| self.primary.covers(name));
                if !names.is_empty() {
                    take(mirror, names)?;
                }
            }
        }
        Ok(())
    }
}
