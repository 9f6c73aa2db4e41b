//! KEYS, and the SCAN family.

use super::Call;
use super::words::{integer, keyword};
use crate::budget::{cost, memory};
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::keyspace::{Database, Kind};
use crate::number::print_double;
use crate::resp::Reply;

const COUNT_DEFAULT: usize = 10;

/// The options of a SCAN.
struct Options<'a> {
    count: usize,
    pattern: &'a [u8],
    type_name: Option<&'a [u8]>,
}

impl<'a> Options<'a> {
    fn parse(words: &[&'a [u8]], call: Call<'_>) -> Result<Self, CommandError> {
        let mut options = Self { count: COUNT_DEFAULT, pattern: b"*", type_name: None };
        for option in words.chunks(2) {
            match (&keyword(option[0])[..], option.get(1)) {
                (b"MATCH", Some(word)) => options.pattern = word,
                (b"TYPE", Some(word)) if call.name == "scan" => options.type_name = Some(word),
                (b"COUNT", Some(word)) => match integer(word)? {
                    positive @ 1.. => options.count = positive as usize,
                    _ => return Err(CommandError::SYNTAX),
                },
                _ => return Err(CommandError::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn cursor(word: &[u8]) -> Result<u64, CommandError> {
    let cursor = str::from_utf8(word).ok().and_then(|digits| digits.parse().ok());
    cursor.or(word.is_empty().then_some(0)).ok_or(CommandError::new("ERR invalid cursor"))
}

pub(super) fn matching<'a>(
    names: impl IntoIterator<Item = &'a [u8]>,
    pattern: &[u8],
    call: Call<'_>,
) -> Result<Vec<&'a [u8]>, CommandError> {
    let mut found = Vec::new();
    for name in names {
        // An ordinary pattern costs nothing, however many names there are.
        let free_steps = 64 + 8 * name.len();
        call.budget.pay_ahead(name.len() / cost::BYTES_PER_STEP, 8)?;
        let is_match = pattern == b"*" || glob::matches((pattern, name), free_steps, call.budget)?;
        found.extend(is_match.then_some(name));
    }
    Ok(found)
}

pub(super) fn keys(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.pay_ahead(db.sizes()[0], cost::ELEMENT)?;
    call.budget.gather(db.sizes()[0], memory::INDEXED)?;
    call.budget.walk(|| {
        let keys = db.scan(0, usize::MAX, call.now).0.into_iter().map(|(key, _)| key);
        reply.bulks(&matching(keys, call.args[0], call)?);
        Ok(db.sizes()[0])
    })
}

pub(super) fn scan(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let cursor = cursor(call.args[0])?;
    let Options { count, pattern, type_name } = Options::parse(&call.args[1..], call)?;
    call.budget.pay_ahead(count.min(db.sizes()[0]), cost::ELEMENT)?;
    call.budget.gather(count.min(db.sizes()[0]), memory::INDEXED)?;
    call.budget.walk(|| {
        let (mut keys, next_cursor) = db.scan(cursor, count, call.now);
        keys.retain(|(_, it)| {
            type_name.is_none_or(|name| name.eq_ignore_ascii_case(it.as_bytes()))
        });
        let keys = matching(keys.into_iter().map(|(key, _)| key), pattern, call)?;
        reply.array(2);
        reply.bulk(next_cursor.to_string());
        reply.bulks(&keys);
        Ok(count.min(db.sizes()[0]))
    })
}

/// SSCAN, HSCAN and ZSCAN.
pub(super) fn scan_members(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let kind = match call.name {
        "sscan" => Kind::Set,
        "hscan" => Kind::Hash,
        _ => Kind::SortedSet,
    };
    let (cursor, members) = (cursor(call.args[1])?, db.read(call.args[0], kind, call.now)?);
    let options = Options::parse(if members.is_empty() { &[] } else { &call.args[2..] }, call)?;
    call.budget.pay_ahead(options.count.min(members.len()), cost::LOOKUP)?;
    call.budget.walk(|| {
        let (passed, next_cursor) = members.scan(cursor, options.count);
        let names = matching(passed.iter().copied(), options.pattern, call)?;
        reply.array(2);
        reply.bulk(next_cursor.to_string());
        reply.array(names.len() * if kind == Kind::Set { 1 } else { 2 });
        for name in names {
            reply.bulk(name);
            match kind {
                _ if !reply.has_room() => break,
                Kind::Hash => reply.bulk(members.get(name).unwrap_or_default()),
                Kind::SortedSet => reply.bulk(print_double(members.score(name).unwrap_or(0.0))),
                _ => {}
            }
        }
        Ok(passed.len().max(options.count.min(members.len())))
    })
}
