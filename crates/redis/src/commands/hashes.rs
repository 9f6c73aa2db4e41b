//! Hash commands.

use super::Call;
use super::strings::{checked_sum, float_sum};
use super::words::{NOT_FLOAT, check_elements, check_sizes, integer, random_count};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Database;
use crate::keyspace::Kind::Hash;
use crate::number::{Float, parse_integer};
use crate::resp::Reply;

/// HSET and HMSET.
pub(super) fn hset(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let pairs = call.pairs(1)?;
    check_sizes(pairs.iter().map(|[field, _]| field.len()))?;
    db.edit((call.args[0], Hash), call.now, |hash| {
        let added = pairs.iter().filter(|[field, value]| hash.put(field, value)).count();
        if call.name == "hset" {
            reply.count(added)
        } else {
            reply.ok()
        }
        Ok(())
    })
}

pub(super) fn hsetnx(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_elements(&call.args[1..2])?;
    db.edit((call.args[0], Hash), call.now, |hash| {
        reply.integer(hash.add(call.args[1], call.args[2]).into());
        Ok(())
    })
}

pub(super) fn hdel(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Hash), call.now, |hash| {
        reply.count(call.args[1..].iter().filter(|field| hash.remove(field)).count());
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
    db.edit((call.args[0], Hash), call.now, |hash| {
        let value = change(hash.get(call.args[1]).unwrap_or(b"0"))?;
        hash.put(call.args[1], value.to_string().as_bytes());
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
    call.args[1..].iter().for_each(|field| reply.bulk_or_null(hash.get(field)));
    Ok(())
}

pub(super) fn hexists(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.integer(db.read(call.args[0], Hash, call.now)?.get(call.args[1]).is_some().into());
    Ok(())
}

pub(super) fn hstrlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], Hash, call.now)?.get(call.args[1]).unwrap_or_default().len());
    Ok(())
}

pub(super) fn hlen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], Hash, call.now)?.len());
    Ok(())
}

/// HGETALL, HKEYS and HVALS.
pub(super) fn list(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let hash = db.read(call.args[0], Hash, call.now)?;
    call.budget.admit_run(hash.len())?;
    if call.name == "hgetall" {
        reply.map(hash.len())
    } else {
        reply.array(hash.len())
    }
    match call.name {
        "hkeys" => hash.names().for_each(|field| reply.bulk(field)),
        "hvals" => hash.members().for_each(|(_, value)| reply.bulk(value)),
        _ => hash.members().flat_map(<[_; 2]>::from).for_each(|part| reply.bulk(part)),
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
        None if hash.is_empty() => reply.null(),
        None => {}
    }
    for field in members {
        if !reply.has_room() {
            break;
        } else if with_values == Some(true) {
            reply.pair();
            reply.bulk(field);
            reply.bulk(hash.get(field).unwrap_or_default());
        } else {
            reply.bulk(field);
        }
    }
    Ok(())
}
