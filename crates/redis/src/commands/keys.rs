//! Commands on keys, whatever they hold.

use super::{Call, CommandError, Outcome, integer, keyword};
use crate::glob;
use crate::keyspace::Keyspace;
use crate::resp::Reply;

const SCAN_COUNT_DEFAULT: usize = 10;

pub(super) fn del(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(call.args.iter().filter(|key| keyspace.remove(key, call.now)).count());
    Ok(())
}

pub(super) fn exists(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(call.args.iter().filter(|key| keyspace.get(key, call.now).is_some()).count());
    Ok(())
}

pub(super) fn type_of(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.status(keyspace.get(call.args[0], call.now).map_or("none", |_| "string"));
    Ok(())
}

pub(super) fn dbsize(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.walk(|| {
        let (live, expired) = keyspace.count(call.now);
        reply.count(live);
        Ok(expired)
    })
}

pub(super) fn flush(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    match call.args {
        [] => {}
        [mode] if matches!(&keyword(mode)[..], b"SYNC" | b"ASYNC") => {}
        _ => return Err(CommandError::SYNTAX),
    }
    keyspace.clear();
    reply.ok();
    Ok(())
}

fn matching<'a>(
    keys: Vec<&'a [u8]>,
    pattern: &[u8],
    call: Call<'_>,
) -> Result<Vec<&'a [u8]>, CommandError> {
    if pattern == b"*" {
        return Ok(keys);
    }
    let mut found = Vec::new();
    // In Redis no other stars match the empty key.
    for key in keys.into_iter().filter(|key| key.is_empty() == pattern.is_empty()) {
        found.extend(glob::matches(pattern, key, call.budget)?.then_some(key));
    }
    Ok(found)
}

fn list(keys: &[&[u8]], reply: &mut Reply) {
    reply.array(keys.len());
    keys.iter().for_each(|key| reply.bulk(key));
}

pub(super) fn keys(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.walk(|| {
        let (keys, _) = keyspace.scan(0, usize::MAX, call.now);
        list(&matching(keys, call.args[0], call)?, reply);
        Ok(keyspace.tally.keys as usize)
    })
}

pub(super) fn scan(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let cursor = str::from_utf8(call.args[0]).ok().and_then(|digits| digits.parse().ok());
    let cursor = cursor.ok_or(CommandError::new("ERR invalid cursor"))?;
    let (mut count, mut pattern, mut wants_strings) = (SCAN_COUNT_DEFAULT, &b"*"[..], true);
    for option in call.args[1..].chunks(2) {
        match (&keyword(option[0])[..], option.get(1)) {
            (b"MATCH", Some(word)) => pattern = word,
            (b"TYPE", Some(word)) => wants_strings = word.eq_ignore_ascii_case(b"string"),
            (b"COUNT", Some(word)) => match integer(word)? {
                positive @ 1.. => count = positive as usize,
                _ => return Err(CommandError::SYNTAX),
            },
            _ => return Err(CommandError::SYNTAX),
        }
    }
    call.budget.walk(|| {
        let (keys, next_cursor) = keyspace.scan(cursor, count, call.now);
        let keys = if wants_strings { matching(keys, pattern, call)? } else { Vec::new() };
        reply.array(2);
        reply.bulk(next_cursor.to_string());
        list(&keys, reply);
        Ok(count.min(keyspace.tally.keys as usize))
    })
}
