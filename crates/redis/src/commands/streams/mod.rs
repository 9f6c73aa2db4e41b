//! Stream commands, on the entries themselves.

pub(super) mod claims;
pub(super) mod groups;
pub(super) mod info;
pub(super) mod reading;

use std::ops::RangeInclusive;

use super::Call;
use super::popping::{directed, end_of};
use super::words::{NO_SUCH_KEY, check_sizes, integer, keyword};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::keyspace::Kind::Stream;
use crate::keyspace::{Database, Edit, History, StreamId};
use crate::resp::Reply;

/// Trimming with `~` takes this many entries at a time, as Redis does by default.
const TRIMMED_TOGETHER: usize = 100;
const TRIMMED_BY_DEFAULT_MAX: usize = 10_000;

const BAD_ID: CommandError =
    CommandError::new("ERR Invalid stream ID specified as stream command argument");

fn id_with(word: &[u8], missing_sequence: u64) -> Result<StreamId, CommandError> {
    let text = str::from_utf8(word).map_err(|_| BAD_ID)?;
    let (millis, sequence) = match text.split_once('-') {
        Some((millis, sequence)) => (millis.parse(), sequence.parse()),
        None => (text.parse(), Ok(missing_sequence)),
    };
    millis.ok().zip(sequence.ok()).map(|it| StreamId::new(it.0, it.1)).ok_or(BAD_ID)
}

pub(super) fn id(word: &[u8]) -> Result<StreamId, CommandError> {
    id_with(word, 0)
}

fn ids(words: &[&[u8]]) -> Result<Vec<StreamId>, CommandError> {
    words.iter().map(|word| id(word)).collect()
}

/// The first or last id within an interval.
fn bound(word: &[u8], is_end: bool) -> Result<StreamId, CommandError> {
    let missing = if is_end { u64::MAX } else { 0 };
    match word {
        b"-" => Ok(StreamId::MIN),
        b"+" => Ok(StreamId::MAX),
        [b'(', excluded @ ..] if is_end => id_with(excluded, missing)?
            .0
            .checked_sub(1)
            .map(StreamId)
            .ok_or(CommandError::new("ERR invalid end ID for the interval")),
        [b'(', excluded @ ..] => {
            id(excluded)?.next().ok_or(CommandError::new("ERR invalid start ID for the interval"))
        }
        _ => id_with(word, missing),
    }
}

fn interval(start: &[u8], end: &[u8]) -> Result<RangeInclusive<StreamId>, CommandError> {
    Ok(bound(start, false)?..=bound(end, true)?)
}

fn show_id(id: StreamId, reply: &mut Reply) {
    if reply.is_wanted() {
        reply.bulk(id.to_string());
    }
}

/// One that has been deleted has no fields.
fn show_entry(id: StreamId, item: Option<&[u8]>, reply: &mut Reply) {
    if !reply.has_room() {
        return;
    }
    reply.array(2);
    show_id(id, reply);
    match item.and_then(|item| item::split(item).next()) {
        Some(fields) => reply.bulks(&fields),
        None => reply.null_array(),
    }
}

/// How far a stream is trimmed.
#[derive(Clone, Copy)]
enum Threshold {
    Length(usize),
    Id(StreamId),
}

/// The options of XADD and XTRIM.
#[derive(Default)]
struct Options {
    threshold: Option<Threshold>,
    is_approximate: bool,
    limit: Option<usize>,
    must_exist: bool,
}

/// The id that XADD is asked for.
#[derive(Clone, Copy, PartialEq)]
enum NewId {
    Any,
    Within(u64),
    Exactly(StreamId),
}

fn non_negative(word: &[u8], option: &str) -> Result<usize, CommandError> {
    usize::try_from(integer(word)?)
        .map_err(|_| format!("ERR The {option} argument must be >= 0.").into())
}

impl Options {
    /// Also returns XADD's id, and the words after it.
    fn parse<'a>(call: Call<'a>) -> Result<(Self, NewId, &'a [&'a [u8]]), CommandError> {
        let (mut options, mut words, mut new_id) = (Self::default(), &call.args[1..], NewId::Any);
        let adds = call.name == "xadd";
        while let Some(&word) = words.split_off_first() {
            match (&keyword(word)[..], words) {
                (b"MAXLEN" | b"MINID", [_, ..]) if options.threshold.is_some() => {
                    return Err(CommandError::new(
                        "ERR syntax error, MAXLEN and MINID options at the same time are not compatible",
                    ));
                }
                (
                    name @ (b"MAXLEN" | b"MINID"),
                    [b"~" | b"=", value, rest @ ..] | [value, rest @ ..],
                ) => {
                    options.is_approximate = words[0] == b"~";
                    options.threshold = Some(match name {
                        b"MAXLEN" => Threshold::Length(non_negative(value, "MAXLEN")?),
                        _ => Threshold::Id(id(value)?),
                    });
                    words = rest;
                }
                (b"LIMIT", [value, rest @ ..]) => {
                    (options.limit, words) = (Some(non_negative(value, "LIMIT")?), rest);
                }
                _ if !adds => return Err(CommandError::SYNTAX),
                (b"NOMKSTREAM", _) => options.must_exist = true,
                _ => {
                    new_id = match word.strip_suffix(b"-*") {
                        _ if word == b"*" => NewId::Any,
                        Some(millis) if !millis.contains(&b'-') => {
                            NewId::Within(id(millis)?.millis())
                        }
                        _ => NewId::Exactly(id(word)?),
                    };
                    break;
                }
            }
        }
        let refusal = match (options.threshold, options.limit) {
            (None, Some(1..)) => "LIMIT cannot be used without specifying a trimming strategy",
            (None, _) if !adds => "XTRIM must be called with a trimming strategy",
            (_, Some(_)) if !options.is_approximate => {
                "LIMIT cannot be used without the special ~ option"
            }
            _ => return Ok((options, new_id, words)),
        };
        Err(format!("ERR syntax error, {refusal}").into())
    }

    /// Pays for the entries that trimming may remove.
    fn pay_for_trim(&self, stream: &Edit<'_>, call: Call<'_>) -> Outcome {
        match self.threshold {
            Some(_) if call.budget.is_allowance() => {
                call.budget.pay_ahead(self.excess(stream), cost::CUT)
            }
            _ => Ok(()),
        }
    }

    fn trim(&self, stream: &mut Edit<'_>) -> usize {
        let excess = self.excess(stream);
        stream.remove_oldest_entries(excess);
        excess
    }

    fn excess(&self, stream: &Edit<'_>) -> usize {
        let mut excess = match self.threshold {
            None => 0,
            Some(Threshold::Length(kept)) => stream.entry_count().saturating_sub(kept),
            Some(Threshold::Id(first)) => stream.entry_rank(first),
        };
        if self.is_approximate {
            let limit = self.limit.unwrap_or(TRIMMED_BY_DEFAULT_MAX);
            excess = if limit == 0 { excess } else { excess.min(limit) };
            if excess < stream.entry_count() {
                excess -= excess % TRIMMED_TOGETHER;
            }
        }
        excess
    }
}

pub(super) fn xadd(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (options, new_id, fields) = Options::parse(call)?;
    if fields.is_empty() || fields.len() % 2 == 1 {
        return Err(CommandError::arity(call.name));
    } else if new_id == NewId::Exactly(StreamId::MIN) {
        return Err(CommandError::new("ERR The ID specified in XADD must be greater than 0-0"));
    }
    check_sizes([fields.iter().map(|field| field.len() + 1).sum()])?;
    db.edit((call.args[0], Stream), &[call.name], call.now, |stream| {
        if options.must_exist && stream.is_empty() {
            reply.null();
            return Ok(());
        }
        let history = stream.history();
        let exhausted =
            "ERR The stream has exhausted the last possible ID, unable to add more items";
        let next = history.last_id.next().ok_or(CommandError::new(exhausted))?;
        let id = match new_id {
            NewId::Any => next.max(StreamId::new(call.date_of(call.now).max(0) as u64, 0)),
            NewId::Within(millis) if millis == next.millis() => next,
            NewId::Within(millis) => StreamId::new(millis, 0),
            NewId::Exactly(id) => id,
        };
        if id < next {
            return Err(CommandError::new(
                "ERR The ID specified in XADD is equal or smaller than the target stream top item",
            ));
        }
        options.pay_for_trim(stream, call)?;
        let entries_added = history.entries_added.saturating_add(1);
        stream.set_history(History { last_id: id, entries_added, ..history });
        stream.add_entry(id, fields);
        if options.trim(stream) > 0 {
            stream.announce_as(&["xadd", "xtrim"]);
        }
        show_id(id, reply);
        Ok(())
    })
}

pub(super) fn xtrim(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (options, ..) = Options::parse(call)?;
    db.edit((call.args[0], Stream), &[call.name], call.now, |stream| {
        options.pay_for_trim(stream, call)?;
        reply.count(options.trim(stream));
        Ok(())
    })
}

pub(super) fn xdel(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Stream), &[call.name], call.now, |stream| {
        let mut ids = if stream.is_empty() { Vec::new() } else { ids(&call.args[1..])? };
        ids.retain(|&id| stream.remove_entry(id));
        let history = stream.history();
        if let Some(&highest) = ids.iter().max() {
            stream.set_history(History {
                max_deleted_id: highest.max(history.max_deleted_id),
                ..history
            });
        }
        reply.count(ids.len());
        Ok(())
    })
}

pub(super) fn xsetid(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let too_small =
        |than: &str| Err(format!("ERR The ID specified in XSETID is smaller than {than}").into());
    let (last_id, mut entries_added, mut max_deleted_id) = (id(call.args[1])?, None, StreamId::MIN);
    for option in call.args[2..].chunks(2) {
        match (&keyword(option[0])[..], option.get(1)) {
            (b"ENTRIESADDED", Some(word)) if integer(word)? < 0 => {
                return Err(CommandError::new("ERR entries_added must be positive"));
            }
            (b"ENTRIESADDED", Some(word)) => entries_added = Some(integer(word)?),
            (b"MAXDELETEDID", Some(word)) if last_id < id(word)? => {
                return too_small("the provided max_deleted_entry_id");
            }
            (b"MAXDELETEDID", Some(word)) => max_deleted_id = id(word)?,
            _ => return Err(CommandError::SYNTAX),
        }
    }
    db.edit((call.args[0], Stream), &[call.name], call.now, |stream| {
        let old = stream.history();
        if stream.is_empty() {
            return Err(NO_SUCH_KEY);
        } else if last_id < old.max_deleted_id {
            return too_small("current max_deleted_entry_id");
        } else if !stream.entries_after(last_id).is_empty() {
            return too_small("the target stream top item");
        } else if entries_added.is_some_and(|added| added < stream.entry_count() as i64) {
            return Err(CommandError::new(
                "ERR The entries_added specified in XSETID is smaller than the target stream length",
            ));
        }
        stream.set_history(History {
            last_id,
            entries_added: entries_added.unwrap_or(old.entries_added),
            max_deleted_id: if max_deleted_id == StreamId::MIN { old.max_deleted_id } else { max_deleted_id },
        });
        reply.ok();
        Ok(())
    })
}

pub(super) fn xlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], Stream, call.now)?.entry_count());
    Ok(())
}

/// XRANGE and XREVRANGE.
pub(super) fn xrange(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_reversed = call.name == "xrevrange";
    let ids =
        interval(call.args[1 + usize::from(is_reversed)], call.args[2 - usize::from(is_reversed)])?;
    let mut count = usize::MAX;
    for option in call.args[3..].chunks(2) {
        count = match option {
            [name, word] if name.eq_ignore_ascii_case(b"COUNT") => integer(word)?.max(0) as usize,
            _ => return Err(CommandError::SYNTAX),
        };
    }
    let stream = db.read(call.args[0], Stream, call.now)?;
    if count == 0 && !stream.is_empty() {
        reply.null_array();
        return Ok(());
    }
    let all = stream.entry_rank(*ids.start())..stream.entries_after(*ids.end()).start;
    let part = end_of(all.len(), is_reversed, count);
    call.budget.admit_run(part.len())?;
    reply.array(part.len());
    let entries = stream.entries(all.start + part.start..all.start + part.end);
    directed(entries, is_reversed).for_each(|(id, fields)| show_entry(id, Some(fields), reply));
    Ok(())
}
