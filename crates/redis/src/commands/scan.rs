//! KEYS, and the SCAN family.

use hedgerow_machine::Version;

use super::Call;
use super::words::{integer, keyword};
use crate::budget::{cost, memory};
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::keyspace::{Database, Kind};
use crate::migration::follows_valkey;
use crate::number::print_double;
use crate::resp::Reply;

const COUNT_DEFAULT: usize = 10;

/// The options of a SCAN.
struct Options<'a> {
    count: usize,
    pattern: &'a [u8],
    type_name: Option<&'a [u8]>,
    /// Whether values or scores are left out.
    is_names_only: bool,
}

impl<'a> Options<'a> {
    fn parse(words: &[&'a [u8]], call: Call<'_>) -> Result<Self, CommandError> {
        let mut options =
            Self { count: COUNT_DEFAULT, pattern: b"*", type_name: None, is_names_only: false };
        let (is_valkey, mut words) = (follows_valkey(call.version), words.iter());
        while let Some(option) = words.next() {
            let mut value = || words.next().copied().ok_or(CommandError::SYNTAX);
            match (&keyword(option)[..], call.name) {
                (b"MATCH", _) => options.pattern = value()?,
                (b"TYPE", "scan") => match *options.type_name.insert(value()?) {
                    name if is_valkey && !is_type_name(name) => {
                        return Err(CommandError::quoting("ERR unknown type name '", name, "'"));
                    }
                    _ => {}
                },
                (b"COUNT", _) => match integer(value()?)? {
                    positive @ 1.. => options.count = positive as usize,
                    _ => return Err(CommandError::SYNTAX),
                },
                (b"NOVALUES", "hscan") | (b"NOSCORES", "zscan") if is_valkey => {
                    options.is_names_only = true
                }
                (b"NOVALUES", _) if is_valkey => {
                    return Err(CommandError::new("ERR NOVALUES option can only be used in HSCAN"));
                }
                (b"NOSCORES", _) if is_valkey => {
                    return Err(CommandError::new("ERR NOSCORES option can only be used in ZSCAN"));
                }
                _ => return Err(CommandError::SYNTAX),
            }
        }
        Ok(options)
    }
}

fn is_type_name(word: &[u8]) -> bool {
    ["string", "list", "set", "hash", "zset", "stream"]
        .iter()
        .any(|it| word.eq_ignore_ascii_case(it.as_bytes()))
}

fn cursor(word: &[u8], version: Version) -> Result<u64, CommandError> {
    let cursor = str::from_utf8(word).ok().and_then(|digits| digits.parse().ok());
    let is_start = word.is_empty() && !follows_valkey(version);
    cursor.or(is_start.then_some(0)).ok_or(CommandError::new("ERR invalid cursor"))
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
    let cursor = cursor(call.args[0], call.version)?;
    let Options { count, pattern, type_name, .. } = Options::parse(&call.args[1..], call)?;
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
    let (cursor, members) =
        (cursor(call.args[1], call.version)?, db.read(call.args[0], kind, call.now)?);
    let options = Options::parse(if members.is_empty() { &[] } else { &call.args[2..] }, call)?;
    call.budget.pay_ahead(options.count.min(members.len()), cost::LOOKUP)?;
    call.budget.walk(|| {
        let (passed, next_cursor) = members.scan(cursor, options.count);
        let names = matching(
            passed.iter().copied().filter(|name| members.is_live(name)),
            options.pattern,
            call,
        )?;
        reply.array(2);
        reply.bulk(next_cursor.to_string());
        reply.array(names.len() * if kind == Kind::Set || options.is_names_only { 1 } else { 2 });
        for name in names {
            reply.bulk(name);
            match kind {
                _ if !reply.has_room() => break,
                _ if options.is_names_only => {}
                Kind::Hash => reply.bulk(members.get(name).unwrap_or_default()),
                Kind::SortedSet => reply.bulk(print_double(members.score(name).unwrap_or(0.0))),
                _ => {}
            }
        }
        Ok(passed.len().max(options.count.min(members.len())))
    })
}
