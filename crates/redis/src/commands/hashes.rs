//! Hash commands.

use hedgerow_machine::Version;

use super::Call;
use super::strings::{checked_sum, float_sum};
use super::words::{NOT_FLOAT, check_elements, check_sizes, integer, random_count, upcoming};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::Hash;
use crate::keyspace::{Database, Edit};
use crate::migration::follows_valkey;
use crate::number::{Float, parse_integer};
use crate::resp::Reply;

/// Each of so many `fields` may have a deadline to take out of the hash's index.
pub(super) fn pay_for_deadlines(hash: &Edit<'_>, fields: usize, call: Call<'_>) -> Outcome {
    if hash.has_field_deadlines() {
        call.budget.pay_ahead(fields, cost::FIELD_DEADLINE)
    } else {
        Ok(())
    }
}

/// HSET and HMSET.
pub(super) fn hset(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let pairs = call.pairs(1)?;
    check_sizes(pairs.iter().map(|[field, _]| field.len()))?;
    check_values(pairs.iter().map(|[_, value]| *value), call.version)?;
    db.edit((call.args[0], Hash), &["hset"], call.now, |hash| {
        pay_for_deadlines(hash, pairs.len(), call)?;
        let mut added = 0;
        for (at, [field, value]) in pairs.iter().enumerate() {
            upcoming(pairs, at).inspect(|next| hash.prefetch(next.iter().map(|[field, _]| *field)));
            added += usize::from(hash.put_field(field, value, None));
        }
        if call.name == "hset" {
            reply.count(added)
        } else {
            reply.ok()
        }
        Ok(())
    })
}

pub(super) fn hsetnx(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_values(call.args[2..].iter().copied(), call.version)?;
    check_elements(&call.args[1..2])?;
    db.edit((call.args[0], Hash), &["hset"], call.now, |hash| {
        let (field, value) = (call.args[1], call.args[2]);
        reply.integer((hash.field(field).is_none() && hash.put_field(field, value, None)).into());
        Ok(())
    })
}

pub(super) fn hdel(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Hash), &[call.name], call.now, |hash| {
        pay_for_deadlines(hash, call.args.len(), call)?;
        reply.count(call.args[1..].iter().filter(|field| hash.remove_field(field)).count());
        Ok(())
    })
}

/// Replaces a field's value with one made from it.
fn update<T: ToString>(
    db: &mut Database,
    call: Call<'_>,
    change: impl FnOnce(&[u8]) -> Result<T, CommandError>,
) -> Result<T, CommandError> {
    check_elements(&call.args[1..2])?;
    db.edit((call.args[0], Hash), &[call.name], call.now, |hash| {
        let value = change(hash.field(call.args[1]).unwrap_or(b"0"))?;
        hash.update_field(call.args[1], value.to_string().as_bytes());
        Ok(value)
    })
}

pub(super) fn hincrby(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let amount = integer(call.args[2])?;
    reply.integer(update(db, call, |old| {
        let old =
            parse_integer(old).ok_or(CommandError::new("ERR hash value is not an integer"))?;
        checked_sum(old, amount)
    })?);
    Ok(())
}

pub(super) fn hincrbyfloat(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let amount = Float::parse(call.args[2]).ok_or(NOT_FLOAT)?;
    if !amount.is_finite() {
        return Err(CommandError::new("ERR value is NaN or Infinity"));
    }
    reply.bulk(update(db, call, |old| {
        let old = Float::parse(old).ok_or(CommandError::new("ERR hash value is not a float"))?;
        float_sum(old, amount)
    })?);
    Ok(())
}

/// HGET and HMGET.
pub(super) fn hget(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let hash = db.read(call.args[0], Hash, call.now)?;
    if call.name == "hmget" {
        reply.array(call.args.len() - 1);
    }
    call.args[1..].iter().for_each(|field| reply.bulk_or_null(hash.field(field)));
    Ok(())
}

pub(super) fn hexists(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.integer(db.read(call.args[0], Hash, call.now)?.field(call.args[1]).is_some().into());
    Ok(())
}

pub(super) fn hstrlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(
        db.read(call.args[0], Hash, call.now)?.field(call.args[1]).unwrap_or_default().len(),
    );
    Ok(())
}

pub(super) fn hlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], Hash, call.now)?.live_len());
    Ok(())
}

/// HGETALL, HKEYS and HVALS.
pub(super) fn list(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let hash = db.read(call.args[0], Hash, call.now)?;
    call.admit_listing(&hash)?;
    if call.name == "hgetall" {
        reply.map(hash.live_len())
    } else {
        reply.array(hash.live_len())
    }
    match call.name {
        "hkeys" => hash.live_names().for_each(|field| reply.bulk(field)),
        "hvals" => hash.fields().for_each(|(_, value)| reply.bulk(value)),
        _ => hash.fields().flat_map(<[_; 2]>::from).for_each(|part| reply.bulk(part)),
    }
    Ok(())
}

pub(super) fn hrandfield(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let counted = (call.args.len() > 1).then(|| random_count(&call.args[1..], "WITHVALUES"));
    let (count, with_values) = counted.transpose()?.unzip();
    let hash = db.read(call.args[0], Hash, call.now)?;
    let members = call.pick_members(&hash, count.unwrap_or(1))?;
    match with_values {
        Some(true) => reply.pairs(members.len()),
        Some(false) => reply.array(members.len()),
        None if members.is_empty() => reply.null(),
        None => {}
    }
    for field in members {
        if !reply.has_room() {
            break;
        } else if with_values == Some(true) {
            reply.pair();
            reply.bulk(field);
            reply.bulk(hash.field(field).unwrap_or_default());
        } else {
            reply.bulk(field);
        }
    }
    Ok(())
}

/// A value is one part, which must fit the log.
pub(super) fn check_values<'a>(
    mut values: impl Iterator<Item = &'a [u8]>,
    version: Version,
) -> Outcome {
    // Under version 1 a script could store a longer one.
    let fit = !follows_valkey(version)
        || values.all(|value| value.len() <= crate::LOGGED_STRING_BYTES_MAX);
    fit.then_some(()).ok_or(CommandError::new("ERR a hash's value is longer than 64 MiB"))
}
