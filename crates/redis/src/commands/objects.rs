//! OBJECT. Values are stored otherwise than in Valkey, so it names the encoding that Valkey would choose for one by its defaults.

use super::Call;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Database, Entry, Kind, Measure, Use, View};
use crate::number::parse_integer;
use crate::resp::Reply;

const EMBEDDED_BYTES_MAX: usize = 44;
const PACKED_LIST_BYTES_MAX: usize = 8 << 10;
const PACKED_ELEMENT_BYTES_MAX: usize = 64;
const PACKED_MEMBERS_MAX: usize = 128;
const PACKED_FIELDS_MAX: usize = 512;
const INTSET_MEMBERS_MAX: usize = 512;

fn collection_encoding(kind: Kind, collection: &View<'_>) -> &'static str {
    let is_short = |bytes: &[u8]| bytes.len() <= PACKED_ELEMENT_BYTES_MAX;
    let packs = |most: usize| {
        collection.len() <= most
            && collection.members().all(|(name, value)| is_short(name) && is_short(value))
    };
    let has_only_numbers = || collection.names().all(|name| parse_integer(name).is_some());
    match kind {
        Kind::List if collection.bytes() <= PACKED_LIST_BYTES_MAX => "listpack",
        Kind::List => "quicklist",
        Kind::Set if collection.len() <= INTSET_MEMBERS_MAX && has_only_numbers() => "intset",
        Kind::Set | Kind::SortedSet if packs(PACKED_MEMBERS_MAX) => "listpack",
        Kind::Hash if !collection.has_field_deadlines() && packs(PACKED_FIELDS_MAX) => "listpack",
        Kind::Set | Kind::Hash => "hashtable",
        Kind::SortedSet => "skiplist",
        Kind::Stream => "stream",
    }
}

fn encoding(entry: Entry<'_>) -> Result<&'static str, CommandError> {
    if let Some(kind) = entry.kind() {
        return Ok(collection_encoding(kind, &entry.collection(kind)?));
    }
    Ok(match entry.string()?.short() {
        Some(digits) if parse_integer(digits).is_some() => "int",
        Some(bytes) if bytes.len() <= EMBEDDED_BYTES_MAX => "embstr",
        _ => "raw",
    })
}

fn untracked(what: &str) -> CommandError {
    let note = "Please note that when switching between policies at runtime LRU and LFU data will take some time to adjust.";
    format!("ERR {what} not tracked. {note}").into()
}

/// OBJECT ENCODING, REFCOUNT, FREQ and IDLETIME.
pub(super) fn object(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    match (db.get(call.args[0], call.now), call.name) {
        (None, _) => reply.null(),
        (Some(entry), "object|encoding") => {
            call.budget.admit_run(entry.entries().min(PACKED_FIELDS_MAX))?;
            reply.bulk(encoding(entry)?);
        }
        (Some(_), "object|refcount") => reply.integer(1),
        (Some(_), name) => {
            let used = db.use_of(call.args[0], call.now).unwrap_or(Use::first(call.now));
            reply.integer(match (name, db.measure) {
                ("object|freq", Some(Measure::Frequency { .. })) => used.frequency.into(),
                ("object|freq", _) => {
                    return Err(untracked(
                        "An LFU maxmemory policy is not selected, access frequency",
                    ));
                }
                (_, Some(Measure::Recency)) => (call.now - used.latest).max(0) / 1000,
                (_, Some(_)) => {
                    return Err(untracked("An LFU maxmemory policy is selected, idle time"));
                }
                (_, None) => {
                    return Err(untracked("An LRU maxmemory policy is not selected, idle time"));
                }
            })
        }
    }
    Ok(())
}
