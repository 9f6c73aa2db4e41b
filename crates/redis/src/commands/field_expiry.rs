//! The hash commands that take a counted list of fields. Most concern those fields' deadlines.

use super::Call;
use super::expiry::{Condition, Timing};
use super::hashes::pay_for_deadlines;
use super::set_options::{Lifetime, SetOptions};
use super::words::{check_sizes, integer};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::Hash;
use crate::keyspace::{Database, Edit, Millis};
use crate::resp::Reply;

const MISCOUNTED: CommandError = CommandError::new(
    "ERR numfields should be greater than 0 and match the provided number of fields",
);

/// What a command says of each field.
const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;
const CONDITION_FAILED: i64 = 0;
const CHANGED: i64 = 1;
const REMOVED: i64 = 2;

type Fields<'a> = &'a [&'a [u8]];

/// What follows the count that `words` start with. Each field takes `width` words.
fn counted(words: Fields<'_>, width: usize) -> Result<Fields<'_>, CommandError> {
    let (count, fields) = (integer(words[0])?, &words[1..]);
    let matches = count > 0 && count.checked_mul(width as i64) == Some(fields.len() as i64);
    matches.then_some(fields).ok_or(MISCOUNTED)
}

/// The options before the word FIELDS, and all after it.
fn split_at_fields(words: Fields<'_>) -> Result<[Fields<'_>; 2], CommandError> {
    let at = words[..words.len() - 1]
        .iter()
        .position(|it| it.eq_ignore_ascii_case(b"FIELDS"))
        .ok_or(MISCOUNTED)?;
    Ok([&words[..at], &words[at + 1..]])
}

/// By the letters after the `h` of a command's name.
fn timing_of(call: Call<'_>) -> Timing {
    match (call.name.starts_with("hp"), call.name.ends_with("at") || call.name.ends_with("time")) {
        (false, false) => Timing::SECONDS,
        (true, false) => Timing::MILLIS,
        (false, true) => Timing::UNIX_SECONDS,
        (true, true) => Timing::UNIX_MILLIS,
    }
}

fn event_for(deadline: Option<Millis>, horizon: Millis) -> &'static str {
    match deadline {
        Some(deadline) if deadline <= horizon => "hexpired",
        Some(_) => "hexpire",
        None => "hpersist",
    }
}

fn expire_field(
    hash: &mut Edit<'_>,
    field: &[u8],
    new: Millis,
    condition: Condition,
    horizon: Millis,
) -> i64 {
    if hash.field(field).is_none() {
        return NO_FIELD;
    }
    let old = hash.field_deadline(field);
    if !condition.allows(old, new) {
        CONDITION_FAILED
    } else if new <= horizon {
        hash.remove_field(field);
        REMOVED
    } else {
        hash.move_field_deadline(field, old, Some(new));
        CHANGED
    }
}

fn persist_field(hash: &mut Edit<'_>, field: &[u8]) -> i64 {
    match hash.field(field).map(|_| hash.field_deadline(field)) {
        None => NO_FIELD,
        Some(None) => NO_DEADLINE,
        Some(old) => {
            hash.move_field_deadline(field, old, None);
            CHANGED
        }
    }
}

/// HEXPIRE, HPEXPIRE, HEXPIREAT and HPEXPIREAT.
pub(super) fn hexpire(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let [options, rest] = split_at_fields(&call.args[2..])?;
    let (condition, fields) = (Condition::parse(options)?, counted(rest, 1)?);
    let deadline = timing_of(call).deadline_from(0, call.args[1], call)?;
    pay_for_fields(fields, call)?;
    let horizon = db.horizon(call.now);
    db.edit((call.args[0], Hash), &[event_for(Some(deadline), horizon)], call.now, |hash| {
        reply.array(fields.len());
        fields.iter().for_each(|field| {
            reply.integer(expire_field(hash, field, deadline, condition, horizon))
        });
        Ok(())
    })
}

/// A field's name is stored twice more once it has a deadline.
fn pay_for_fields(fields: Fields<'_>, call: Call<'_>) -> Outcome {
    let bytes: usize = fields.iter().map(|field| field.len()).sum();
    call.budget.pay_ahead(fields.len(), cost::FIELD_DEADLINE)?;
    call.budget.pay_ahead(bytes / cost::BYTES_PER_STEP, 2)
}

pub(super) fn hpersist(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let fields = counted(&call.args[2..], 1)?;
    db.edit((call.args[0], Hash), &[call.name], call.now, |hash| {
        pay_for_deadlines(hash, fields.len(), call)?;
        reply.array(fields.len());
        fields.iter().for_each(|field| reply.integer(persist_field(hash, field)));
        Ok(())
    })
}

/// HTTL, HPTTL, HEXPIRETIME and HPEXPIRETIME.
pub(super) fn httl(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    integer(call.args[2])?;
    let fields = counted(&call.args[2..], 1).map_err(|_| CommandError::SYNTAX)?;
    let (hash, timing) = (db.read(call.args[0], Hash, call.now)?, timing_of(call));
    call.budget.pay_ahead(fields.len(), cost::CHANGE)?;
    reply.array(fields.len());
    for field in fields {
        let shown = || hash.field_deadline(field).map_or(NO_DEADLINE, |it| timing.amount(it, call));
        reply.integer(hash.field(field).map_or(NO_FIELD, |_| shown()));
    }
    Ok(())
}

/// A write that returns values takes those from the allowance, as if it wrote as much.
fn pay_for_values(hash: &Edit<'_>, fields: Fields<'_>, call: Call<'_>) -> Outcome {
    if !call.budget.is_allowance() {
        return Ok(());
    }
    let bytes: usize = fields.iter().filter_map(|field| hash.get(field)).map(<[u8]>::len).sum();
    call.budget.pay_ahead(bytes / cost::BYTES_PER_STEP, 1)
}

pub(super) fn hgetdel(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let fields = counted(&call.args[2..], 1)?;
    db.edit((call.args[0], Hash), &["hdel"], call.now, |hash| {
        pay_for_deadlines(hash, fields.len(), call)?;
        pay_for_values(hash, fields, call)?;
        reply.array(fields.len());
        for field in fields {
            reply.bulk_or_null(hash.field(field));
            hash.remove_field(field);
        }
        Ok(())
    })
}

pub(super) fn hgetex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let [options, rest] = split_at_fields(&call.args[1..])?;
    let lifetime = SetOptions::parse(options, call)?.lifetime.unwrap_or(Lifetime::Keep);
    let (fields, deadline) = (counted(rest, 1)?, lifetime.named_deadline(0, call));
    pay_for_fields(fields, call)?;
    let horizon = db.horizon(call.now);
    let event = event_for(*deadline.as_ref().unwrap_or(&None), horizon);
    db.edit((call.args[0], Hash), &[event], call.now, |hash| {
        let deadline = deadline?;
        pay_for_values(hash, fields, call)?;
        reply.array(fields.len());
        for field in fields {
            reply.bulk_or_null(hash.field(field));
            match (deadline, lifetime) {
                (Some(deadline), _) => {
                    _ = expire_field(hash, field, deadline, Condition::default(), horizon)
                }
                (None, Lifetime::Clear) => _ = persist_field(hash, field),
                (None, _) => {}
            }
        }
        Ok(())
    })
}

pub(super) fn hsetex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let [options, rest] = split_at_fields(&call.args[1..])?;
    let SetOptions { must_exist, fields_must_exist, lifetime, .. } =
        SetOptions::parse(options, call)?;
    let words = counted(rest, 2)?;
    let (pairs, lifetime) = (words.as_chunks::<2>().0, lifetime.unwrap_or(Lifetime::Clear));
    check_sizes(pairs.iter().map(|[field, _]| field.len()))?;
    super::hashes::check_values(pairs.iter().map(|[_, value]| *value), call.version)?;
    pay_for_fields(words, call)?;
    let horizon = db.horizon(call.now);
    db.edit((call.args[0], Hash), &["hset"], call.now, |hash| {
        if must_exist == Some(hash.is_empty()) {
            reply.integer(0);
            return Ok(());
        }
        let deadline = lifetime.named_deadline(0, call)?;
        let allowed = fields_must_exist.is_none_or(|must_exist| {
            pairs.iter().all(|[field, _]| hash.field(field).is_some() == must_exist)
        });
        reply.integer(allowed.into());
        for [field, value] in pairs.iter().filter(|_| allowed) {
            match deadline {
                Some(deadline) if deadline <= horizon => {
                    hash.remove_field(field);
                    hash.touch();
                    hash.announce_as(&["hset", "hexpire", "hexpired"]);
                }
                Some(_) => {
                    hash.put_field(field, value, deadline);
                    hash.announce_as(&["hset", "hexpire"]);
                }
                None if matches!(lifetime, Lifetime::Keep) => hash.update_field(field, value),
                None => _ = hash.put_field(field, value, None),
            }
        }
        Ok(())
    })
}
