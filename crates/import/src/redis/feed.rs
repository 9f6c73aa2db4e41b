//! The writes in an append-only file or a replication stream, as commands for the target.

use std::io::{self, Read};

use hedgerow_redis::client::{Commands, is_about_server};
use hedgerow_redis::rdb::{self, FileError, Part, Record};

use super::builder::{Builder, write_string};
use super::link::{Words, slices, words};
use super::mirror::TRANSACTION_BYTES_MAX;
use crate::Quoted;

/// Sentinels talk to each other through the servers that they watch.
const SENTINELS_CHANNEL: &[u8] = b"__sentinel__:hello";

/// One command, and the database that it is for.
pub(super) struct Change {
    pub(super) db: usize,
    /// The first is in capitals.
    pub(super) words: Words,
}

/// What must take effect at once: a command or a transaction. It is empty for one that changes nothing.
#[derive(Default)]
pub(super) struct Unit {
    pub(super) changes: Vec<Change>,
    /// Whether in a Cluster it would move keys to another primary, or remove all of one's.
    pub(super) concerns_slots: bool,
    /// What it does that no command of the target's can.
    pub(super) lack: Option<&'static str>,
}

/// A reader of units.
pub(super) struct Feed<R> {
    pub(super) input: R,
    commands: Commands,
    /// The one that is selected.
    pub(super) db: usize,
}

fn damaged(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {why}"))
}

impl<R: Read> Feed<R> {
    pub(super) fn new(input: R, offset: u64, db: usize) -> Self {
        Self { input, commands: Commands::at(offset), db }
    }

    /// That of the end of the last unit, unless reading the next has failed.
    pub(super) fn offset(&self) -> u64 {
        self.commands.offset
    }

    /// Whether it has taken more of its input than it has handed out.
    pub(super) fn has_more(&self) -> bool {
        self.commands.has_more()
    }

    /// `None` if the input has ended before it.
    pub(super) fn next(&mut self) -> io::Result<Option<Unit>> {
        let (mut unit, mut is_in_transaction) = (Unit::default(), false);
        loop {
            let Some(mut words) = self.commands.next(&mut self.input)? else {
                let cut = io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it is cut short amid a transaction",
                );
                return if is_in_transaction { Err(cut) } else { Ok(None) };
            };
            words[0].make_ascii_uppercase();
            match &words[0][..] {
                b"MULTI" if is_in_transaction => {
                    return Err(damaged("a transaction begins within another"));
                }
                b"MULTI" => is_in_transaction = true,
                b"EXEC" => is_in_transaction = false,
                b"SELECT" => {
                    let db = words.get(1).and_then(|word| str::from_utf8(word).ok()?.parse().ok());
                    self.db = db.ok_or_else(|| damaged("a SELECT names no database"))?;
                }
                b"PING" | b"REPLCONF" | [b'#', ..] => {}
                b"PUBLISH" if words.get(1).is_some_and(|channel| channel == SENTINELS_CHANNEL) => {}
                b"CLUSTER" => {
                    unit.concerns_slots = true;
                    let flushes = words.get(1).is_some_and(|word| is(word, "FLUSHSLOT"));
                    unit.lack = unit
                        .lack
                        .or(flushes.then_some("the removal of a slot's keys by CLUSTER FLUSHSLOT"));
                }
                name if is_about_server(&slices(&words)) => {
                    return Err(damaged(&format!(
                        "it has the command {}, which writes no data",
                        Quoted(name)
                    )));
                }
                name => {
                    unit.concerns_slots |= matches!(
                        name,
                        b"RESTORE-ASKING" | b"TRIMSLOTS" | b"SFLUSH" | b"FLUSHALL" | b"FLUSHDB"
                    );
                    unit.changes.extend(
                        translate(words).into_iter().map(|words| Change { db: self.db, words }),
                    );
                }
            }
            if !is_in_transaction {
                return Ok(Some(unit));
            }
        }
    }
}

pub(super) fn is(word: &[u8], name: &str) -> bool {
    word.eq_ignore_ascii_case(name.as_bytes())
}

/// The target takes only Valkey's payloads, so others are taken apart. One that cannot be is left for it to refuse.
fn translate(words: Words) -> Vec<Words> {
    let translated = match &words[..] {
        [name, key, ttl, payload, options @ ..]
            if name == b"RESTORE" || name == b"RESTORE-ASKING" =>
        {
            restore(key, ttl, payload, options.iter().any(|it| is(it, "ABSTTL")))
        }
        [name, action, payload, policy @ ..] if name == b"FUNCTION" && is(action, "RESTORE") => {
            restore_libraries(payload, policy.iter().any(|it| is(it, "FLUSH")))
        }
        // The parts of a long string need not fit one request together.
        [name, key, value, options @ ..]
            if name == b"SET" && value.len() > TRANSACTION_BYTES_MAX =>
        {
            let mut parts = write_string(key, value);
            parts[0].extend_from_slice(options);
            Some(parts)
        }
        // The source has taken it, so a library of that name can only be one that the target had before.
        [name, action, code] if name == b"FUNCTION" && is(action, "LOAD") => {
            Some(vec![load_library(code)])
        }
        _ => None,
    };
    translated.unwrap_or_else(|| vec![words])
}

pub(super) fn load_library(code: &[u8]) -> Words {
    words!["FUNCTION", "LOAD", "REPLACE", code]
}

fn restore(key: &[u8], ttl: &[u8], payload: &[u8], is_date: bool) -> Option<Vec<Words>> {
    let (mut builder, mut is_foreign) = (Builder::new(key, None), false);
    let read = rdb::read_payload(payload, |record| {
        if let Record::Part(part) = record {
            is_foreign |= matches!(part, Part::Foreign(_));
            builder.add(part);
        }
        Ok::<_, FileError>(())
    });
    builder.finish();
    let expiry =
        (ttl != b"0").then(|| words![if is_date { "PEXPIREAT" } else { "PEXPIRE" }, key, ttl]);
    (read.is_ok() && !is_foreign)
        .then(|| [words!["DEL", key]].into_iter().chain(builder.commands).chain(expiry).collect())
}

fn restore_libraries(payload: &[u8], flushes: bool) -> Option<Vec<Words>> {
    let mut commands = Vec::from_iter(flushes.then(|| words!["FUNCTION", "FLUSH"]));
    let read = rdb::read_payload(payload, |record| {
        commands.extend(if let Record::Library(code) = record {
            Some(load_library(code))
        } else {
            None
        });
        Ok::<_, FileError>(())
    });
    read.ok().map(|()| commands)
}
