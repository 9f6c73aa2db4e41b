//! String commands.

use std::ops::Range;

use super::Call;
use super::expiry::{Timing, change_deadline};
use super::set_options::{Lifetime, SetOptions};
use super::words::{NOT_FLOAT, integer, upcoming};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Class, Database, Entry, Millis, Value};
use crate::migration::{follows_valkey, string_bytes_max};
use crate::number::{Float, parse_integer};
use crate::resp::Reply;

fn show_range(value: Value<'_>, range: Range<usize>, reply: &mut Reply) {
    reply.bulk_with(range.len(), |bytes| value.read(range, |part| bytes.extend_from_slice(part)));
}

fn show(value: Option<Value<'_>>, reply: &mut Reply) {
    match value {
        Some(value) => show_range(value, 0..value.len(), reply),
        None => reply.null(),
    }
}

pub(super) fn get(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show(db.string(call.args[0], call.now)?, reply);
    Ok(())
}

/// A write that returns its key's value takes that from the allowance, as if it wrote as much.
fn pay_for_old_value(db: &mut Database, call: Call<'_>) -> Outcome {
    if call.budget.is_allowance() {
        let bytes = db.string(call.args[0], call.now).ok().flatten().map_or(0, |it| it.len());
        call.budget.pay_ahead(bytes / cost::BYTES_PER_STEP, 1)?;
        db.written_bytes += bytes;
    }
    Ok(())
}

pub(super) fn mget(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.array(call.args.len());
    call.args.iter().for_each(|key| show(db.string(key, call.now).unwrap_or_default(), reply));
    Ok(())
}

pub(super) fn strlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.string(call.args[0], call.now)?.unwrap_or_default().len());
    Ok(())
}

/// Unlike a list's range, one that ends before the start still has the first byte or bit.
pub(super) fn clamped(first: i64, last: i64, len: usize) -> Range<usize> {
    let index = |at: i64| if at < 0 { (at + len as i64).max(0) } else { at } as usize;
    let range = index(first)..len.min(index(last) + 1);
    let backwards = first < 0 && last < 0 && first > last;
    if backwards || range.is_empty() { 0..0 } else { range }
}

pub(super) fn getrange(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (first, last) = (integer(call.args[1])?, integer(call.args[2])?);
    let value = db.string(call.args[0], call.now)?.unwrap_or_default();
    show_range(value, clamped(first, last, value.len()), reply);
    Ok(())
}

/// Sets a key, and tells subscribers.
#[inline]
pub(super) fn store(db: &mut Database, key: &[u8], value: &[u8], deadline: Option<Millis>) {
    db.put(key, value, deadline);
    db.notify(Class::String, "set", key);
    if deadline.is_some() {
        db.notify(Class::Generic, "expire", key);
    }
}

/// Likewise, and the key keeps its deadline if that is its `lifetime`.
fn store_for(
    db: &mut Database,
    [key, value]: [&[u8]; 2],
    lifetime: Lifetime<'_>,
    deadline: Option<Millis>,
    call: Call<'_>,
) {
    match lifetime {
        Lifetime::Keep => {
            db.put(key, value, db.get(key, call.now).and_then(Entry::deadline));
            db.notify(Class::String, "set", key);
        }
        _ => store(db, key, value, deadline),
    }
}

fn is_equal(entry: Option<Entry<'_>>, other: &[u8], call: Call<'_>) -> Result<bool, CommandError> {
    call.budget.pay_ahead(other.len() / cost::BYTES_PER_STEP, 1)?;
    let value = entry.map(Entry::string).transpose()?;
    Ok(value.is_some_and(|value| value.len() == other.len() && *value.whole() == *other))
}

pub(super) fn set(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (key, value) = (call.args[0], call.args[1]);
    if call.args.len() == 2 {
        store(db, key, value, None);
        reply.ok();
        return Ok(());
    }
    let SetOptions { must_exist, must_equal, returns_old, lifetime, .. } =
        SetOptions::parse(&call.args[2..], call)?;
    if returns_old {
        pay_for_old_value(db, call)?;
    }
    let lifetime = lifetime.unwrap_or(Lifetime::Clear);
    let deadline = lifetime.named_deadline(1, call)?;
    let needs_old = returns_old || must_exist.is_some() || must_equal.is_some();
    let old = if needs_old { db.get(key, call.now) } else { None };
    let allowed = must_exist.is_none_or(|must_exist| must_exist == old.is_some())
        && must_equal.map_or(Ok(true), |expected| is_equal(old, expected, call))?;
    match (returns_old, allowed) {
        (true, _) => show(old.map(Entry::string).transpose()?, reply),
        (false, true) => reply.ok(),
        (false, false) => reply.null(),
    }
    match allowed {
        true if deadline.is_some_and(|it| it <= db.horizon(call.now))
            && follows_valkey(call.version) =>
        {
            if db.get(key, call.now).is_some() {
                change_deadline(db, key, deadline, call.now);
            }
        }
        true => store_for(db, [key, value], lifetime, deadline, call),
        false => {}
    }
    Ok(())
}

pub(super) fn delifeq(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_equal = is_equal(db.get(call.args[0], call.now), call.args[1], call)?;
    reply.integer((is_equal && db.delete(call.args[0], call.now)).into());
    Ok(())
}

pub(super) fn msetex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let count = parse_integer(call.args[0]).filter(|it| (1..=i32::MAX.into()).contains(it));
    let count = count.ok_or(CommandError::new("ERR invalid numkeys value or out of range"))?;
    let (pairs, options) =
        call.args[1..].split_at_checked(2 * count as usize).ok_or(CommandError::SYNTAX)?;
    let (pairs, options) = (pairs.as_chunks().0, SetOptions::parse(options, call)?);
    let lifetime = options.lifetime.unwrap_or(Lifetime::Clear);
    let deadline = lifetime.named_deadline(1, call)?;
    let allowed = options.must_exist.is_none_or(|must_exist| {
        pairs.iter().all(|[key, _]| db.get(key, call.now).is_some() == must_exist)
    });
    if allowed {
        pairs.iter().for_each(|&pair| store_for(db, pair, lifetime, deadline, call));
    }
    reply.integer(allowed.into());
    Ok(())
}

pub(super) fn getex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let lifetime = SetOptions::parse(&call.args[1..], call)?.lifetime.unwrap_or(Lifetime::Keep);
    if follows_valkey(call.version) {
        lifetime.named_deadline(1, call)?;
    }
    pay_for_old_value(db, call)?;
    let Some(entry) = db.get(call.args[0], call.now) else {
        reply.null();
        return Ok(());
    };
    let (value, deadline) = (entry.string()?, lifetime.named_deadline(1, call)?);
    show(Some(value), reply);
    if deadline.is_some() || (matches!(lifetime, Lifetime::Clear) && entry.deadline().is_some()) {
        change_deadline(db, call.args[0], deadline, call.now);
    }
    Ok(())
}

pub(super) fn setex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_timed(db, call, Timing::SECONDS, reply)
}

pub(super) fn psetex(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_timed(db, call, Timing::MILLIS, reply)
}

fn set_timed(db: &mut Database, call: Call<'_>, timing: Timing, reply: &mut Reply) -> Outcome {
    let deadline = timing.deadline_from(1, call.args[1], call)?;
    store(db, call.args[0], call.args[2], Some(deadline));
    reply.ok();
    Ok(())
}

pub(super) fn getset(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    pay_for_old_value(db, call)?;
    get(db, call, reply)?;
    store(db, call.args[0], call.args[1], None);
    Ok(())
}

pub(super) fn getdel(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    pay_for_old_value(db, call)?;
    get(db, call, reply)?;
    db.delete(call.args[0], call.now);
    Ok(())
}

pub(super) fn setnx(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    msetnx(db, call, reply)
}

pub(super) fn mset(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let pairs = call.pairs(0)?;
    for (at, [key, value]) in pairs.iter().enumerate() {
        upcoming(pairs, at).inspect(|next| db.prefetch(next.iter().map(|[key, _]| *key)));
        store(db, key, value, None);
    }
    reply.ok();
    Ok(())
}

pub(super) fn msetnx(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let pairs = call.pairs(0)?;
    let all_new = pairs.iter().all(|[key, _]| db.get(key, call.now).is_none());
    if all_new {
        pairs.iter().for_each(|[key, value]| store(db, key, value, None));
    }
    reply.integer(all_new.into());
    Ok(())
}

/// Replaces a number with one made from it, and keeps its deadline. A long string is no more a
/// number than an empty one, and is passed as that.
fn update<V: AsRef<[u8]>>(
    db: &mut Database,
    call: Call<'_>,
    event: &'static str,
    change: impl FnOnce(Option<&[u8]>) -> Result<V, CommandError>,
) -> Result<V, CommandError> {
    let new = db.update(call.args[0], call.now, |old| {
        change(old.map(|old| old.short().unwrap_or_default()))
    })?;
    db.notify(Class::String, event, call.args[0]);
    Ok(new)
}

/// Writes `patch` at `offset`, or at the end, and replies with the new length.
fn overwrite(
    db: &mut Database,
    call: Call<'_>,
    offset: Option<usize>,
    patch: &[u8],
    reply: &mut Reply,
) -> Outcome {
    let old_len = db.string(call.args[0], call.now)?.unwrap_or_default().len();
    let offset = offset.unwrap_or(old_len);
    let end = offset.saturating_add(patch.len());
    if end > string_bytes_max(call.version) {
        let too_long = "ERR string exceeds maximum allowed size (proto-max-bulk-len)";
        return Err(CommandError::new(too_long));
    }
    db.patch(call.args[0], offset, patch, call.now);
    db.notify(Class::String, call.name, call.args[0]);
    reply.count(end.max(old_len));
    Ok(())
}

pub(super) fn append(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    overwrite(db, call, None, call.args[1], reply)
}

pub(super) fn setrange(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (offset, patch) = (usize::try_from(integer(call.args[1])?), call.args[2]);
    let offset = offset.map_err(|_| CommandError::new("ERR offset is out of range"))?;
    if patch.is_empty() {
        return strlen(db, call, reply);
    }
    overwrite(db, call, Some(offset), patch, reply)
}

pub(super) fn checked_sum(a: i64, b: i64) -> Result<i64, CommandError> {
    a.checked_add(b).ok_or(CommandError::new("ERR increment or decrement would overflow"))
}

pub(super) fn float_sum(a: Float, b: Float) -> Result<String, CommandError> {
    a.print_sum(b).ok_or(CommandError::new("ERR increment would produce NaN or Infinity"))
}

fn add(db: &mut Database, call: Call<'_>, amount: i64, reply: &mut Reply) -> Outcome {
    let (mut sum, mut digits) = (0, itoa::Buffer::new());
    let digits = &mut digits;
    update(db, call, "incrby", |old| {
        sum = checked_sum(old.map_or(Ok(0), integer)?, amount)?;
        Ok(digits.format(sum))
    })?;
    reply.integer(sum);
    Ok(())
}

pub(super) fn incr(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(db, call, 1, reply)
}

pub(super) fn decr(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(db, call, -1, reply)
}

pub(super) fn incrby(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(db, call, integer(call.args[1])?, reply)
}

pub(super) fn decrby(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let amount = integer(call.args[1])?.checked_neg();
    add(db, call, amount.ok_or(CommandError::new("ERR decrement would overflow"))?, reply)
}

pub(super) fn incrbyfloat(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.bulk(update(db, call, call.name, |old| {
        let old = Float::parse(old.unwrap_or(b"0")).ok_or(NOT_FLOAT)?;
        float_sum(old, Float::parse(call.args[1]).ok_or(NOT_FLOAT)?)
    })?);
    Ok(())
}
