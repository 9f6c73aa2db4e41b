//! String commands.

use std::ops::Range;

use super::expiry::Timing;
use super::{Call, CommandError, Outcome, integer, keyword};
use crate::STRING_BYTES_MAX;
use crate::keyspace::{Keyspace, Millis, Value};
use crate::number::Float;
use crate::resp::Reply;

const NOT_FLOAT: CommandError = CommandError::new("ERR value is not a valid float");

fn value_of<'a>(keyspace: &'a Keyspace, key: &[u8], now: Millis) -> Option<Value<'a>> {
    keyspace.get(key, now).map(|entry| entry.value)
}

fn show_range(value: Value<'_>, range: Range<usize>, reply: &mut Reply) {
    reply.bulk_with(range.len(), |bytes| value.read(range, |part| bytes.extend_from_slice(part)));
}

fn show(value: Option<Value<'_>>, reply: &mut Reply) {
    match value {
        Some(value) => show_range(value, 0..value.len(), reply),
        None => reply.null(),
    }
}

pub(super) fn get(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    show(value_of(keyspace, call.args[0], call.now), reply);
    Ok(())
}

pub(super) fn mget(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.array(call.args.len());
    call.args.iter().for_each(|key| show(value_of(keyspace, key, call.now), reply));
    Ok(())
}

pub(super) fn strlen(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(value_of(keyspace, call.args[0], call.now).unwrap_or_default().len());
    Ok(())
}

pub(super) fn getrange(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (first, last) = (integer(call.args[1])?, integer(call.args[2])?);
    let value = value_of(keyspace, call.args[0], call.now).unwrap_or_default();
    let index = |at: i64| if at < 0 { (at + value.len() as i64).max(0) } else { at } as usize;
    let range = index(first)..value.len().min(index(last) + 1);
    let backwards = first < 0 && last < 0 && first > last;
    show_range(value, if backwards || range.is_empty() { 0..0 } else { range }, reply);
    Ok(())
}

/// What SET or GETEX does to a key's deadline.
#[derive(Clone, Copy)]
enum Lifetime<'a> {
    Keep,
    Clear,
    Set(Timing, &'a [u8]),
}

#[derive(Default)]
struct SetOptions<'a> {
    must_exist: Option<bool>,
    returns_old: bool,
    lifetime: Option<Lifetime<'a>>,
}

impl<'a> SetOptions<'a> {
    /// An option may be repeated, but not contradicted.
    fn parse(words: &[&'a [u8]], for_set: bool) -> Result<Self, CommandError> {
        let (mut options, mut words, mut lifetime_name) = (Self::default(), words.iter(), None);
        while let Some(name) = words.next().map(|word| keyword(word)) {
            let mut timed = |timing| words.next().map(|amount| Lifetime::Set(timing, amount));
            let lifetime = match (&name[..], for_set) {
                (b"NX" | b"XX", true) => {
                    let must_exist = name[0] == b'X';
                    if options.must_exist.replace(must_exist) == Some(!must_exist) {
                        return Err(CommandError::SYNTAX);
                    }
                    continue;
                }
                (b"GET", true) => {
                    options.returns_old = true;
                    continue;
                }
                (b"KEEPTTL", true) => Some(Lifetime::Keep),
                (b"PERSIST", false) => Some(Lifetime::Clear),
                (b"EX", _) => timed(Timing::SECONDS),
                (b"PX", _) => timed(Timing::MILLIS),
                (b"EXAT", _) => timed(Timing::UNIX_SECONDS),
                (b"PXAT", _) => timed(Timing::UNIX_MILLIS),
                _ => None,
            };
            let consistent = *lifetime_name.get_or_insert_with(|| name.clone()) == name;
            options.lifetime = Some(lifetime.filter(|_| consistent).ok_or(CommandError::SYNTAX)?);
        }
        Ok(options)
    }
}

impl Lifetime<'_> {
    fn deadline(self, call: Call<'_>, old: Option<Millis>) -> Result<Option<Millis>, CommandError> {
        match self {
            Self::Keep => Ok(old),
            Self::Clear => Ok(None),
            Self::Set(timing, amount) => timing.positive_deadline(amount, call).map(Some),
        }
    }
}

pub(super) fn set(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (key, value) = (call.args[0], call.args[1]);
    if call.args.len() == 2 {
        keyspace.put(key, value, None);
        reply.ok();
        return Ok(());
    }
    let options = SetOptions::parse(&call.args[2..], true)?;
    let old = keyspace.get(key, call.now);
    let lifetime = options.lifetime.unwrap_or(Lifetime::Clear);
    let deadline = lifetime.deadline(call, old.and_then(|old| old.deadline))?;
    let allowed = options.must_exist.is_none_or(|must_exist| must_exist == old.is_some());
    match (options.returns_old, allowed) {
        (true, _) => show(old.map(|old| old.value), reply),
        (false, true) => reply.ok(),
        (false, false) => reply.null(),
    }
    if allowed {
        keyspace.put(key, value, deadline);
    }
    Ok(())
}

pub(super) fn getex(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let lifetime = SetOptions::parse(&call.args[1..], false)?.lifetime.unwrap_or(Lifetime::Keep);
    let Some(entry) = keyspace.get(call.args[0], call.now) else {
        reply.null();
        return Ok(());
    };
    let deadline = lifetime.deadline(call, entry.deadline)?;
    show(Some(entry.value), reply);
    if matches!(lifetime, Lifetime::Set(..)) || deadline != entry.deadline {
        keyspace.set_deadline(call.args[0], deadline, call.now);
    }
    Ok(())
}

pub(super) fn setex(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_timed(keyspace, call, Timing::SECONDS, reply)
}

pub(super) fn psetex(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    set_timed(keyspace, call, Timing::MILLIS, reply)
}

fn set_timed(
    keyspace: &mut Keyspace,
    call: Call<'_>,
    timing: Timing,
    reply: &mut Reply,
) -> Outcome {
    let deadline = timing.positive_deadline(call.args[1], call)?;
    keyspace.put(call.args[0], call.args[2], Some(deadline));
    reply.ok();
    Ok(())
}

pub(super) fn getset(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    get(keyspace, call, reply)?;
    keyspace.put(call.args[0], call.args[1], None);
    Ok(())
}

pub(super) fn getdel(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    get(keyspace, call, reply)?;
    keyspace.remove(call.args[0], call.now);
    Ok(())
}

pub(super) fn setnx(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    msetnx(keyspace, call, reply)
}

fn pairs<'a>(call: Call<'a>) -> Result<&'a [[&'a [u8]; 2]], CommandError> {
    match call.args.as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => Err(CommandError::arity(call.name)),
    }
}

pub(super) fn mset(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    pairs(call)?.iter().for_each(|[key, value]| keyspace.put(key, value, None));
    reply.ok();
    Ok(())
}

pub(super) fn msetnx(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let pairs = pairs(call)?;
    let all_new = pairs.iter().all(|[key, _]| keyspace.get(key, call.now).is_none());
    if all_new {
        pairs.iter().for_each(|[key, value]| keyspace.put(key, value, None));
    }
    reply.integer(all_new.into());
    Ok(())
}

/// Replaces a number with one made from it, and keeps its deadline. A long string is no more a
/// number than an empty one, and is passed as that.
fn update<V: AsRef<[u8]>>(
    keyspace: &mut Keyspace,
    call: Call<'_>,
    change: impl FnOnce(Option<&[u8]>) -> Result<V, CommandError>,
) -> Result<V, CommandError> {
    let old = keyspace.get(call.args[0], call.now);
    let value = change(old.map(|old| old.value.short().unwrap_or_default()))?;
    let deadline = old.and_then(|old| old.deadline);
    keyspace.put(call.args[0], value.as_ref(), deadline);
    Ok(value)
}

/// Writes `patch` at `offset`, or at the end, and replies with the new length.
fn overwrite(
    keyspace: &mut Keyspace,
    call: Call<'_>,
    offset: Option<usize>,
    patch: &[u8],
    reply: &mut Reply,
) -> Outcome {
    let old_len = value_of(keyspace, call.args[0], call.now).unwrap_or_default().len();
    let offset = offset.unwrap_or(old_len);
    let end = offset.saturating_add(patch.len());
    if end > STRING_BYTES_MAX {
        let too_long = "ERR string exceeds maximum allowed size (proto-max-bulk-len)";
        return Err(CommandError::new(too_long));
    }
    keyspace.patch(call.args[0], offset, patch, call.now);
    reply.count(end.max(old_len));
    Ok(())
}

pub(super) fn append(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    overwrite(keyspace, call, None, call.args[1], reply)
}

pub(super) fn setrange(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (offset, patch) = (usize::try_from(integer(call.args[1])?), call.args[2]);
    let offset = offset.map_err(|_| CommandError::new("ERR offset is out of range"))?;
    if patch.is_empty() {
        return strlen(keyspace, call, reply);
    }
    overwrite(keyspace, call, Some(offset), patch, reply)
}

fn add(keyspace: &mut Keyspace, call: Call<'_>, amount: i64, reply: &mut Reply) -> Outcome {
    let (mut sum, mut digits) = (0, itoa::Buffer::new());
    let digits = &mut digits;
    update(keyspace, call, |old| {
        let overflow = CommandError::new("ERR increment or decrement would overflow");
        sum = old.map_or(Ok(0), integer)?.checked_add(amount).ok_or(overflow)?;
        Ok(digits.format(sum))
    })?;
    reply.integer(sum);
    Ok(())
}

pub(super) fn incr(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(keyspace, call, 1, reply)
}

pub(super) fn decr(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(keyspace, call, -1, reply)
}

pub(super) fn incrby(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    add(keyspace, call, integer(call.args[1])?, reply)
}

pub(super) fn decrby(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let amount = integer(call.args[1])?.checked_neg();
    add(keyspace, call, amount.ok_or(CommandError::new("ERR decrement would overflow"))?, reply)
}

pub(super) fn incrbyfloat(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.bulk(update(keyspace, call, |old| {
        let old = Float::parse(old.unwrap_or(b"0")).ok_or(NOT_FLOAT)?;
        let sum = old.print_sum(Float::parse(call.args[1]).ok_or(NOT_FLOAT)?);
        sum.ok_or(CommandError::new("ERR increment would produce NaN or Infinity"))
    })?);
    Ok(())
}
