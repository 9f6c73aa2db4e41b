//! A session's part of CONFIG. The settings that clients can change are [the keyspace's](crate::settings).

use std::sync::atomic::Ordering::Relaxed;

use super::about::ServerInfo;
use crate::budget::Budget;
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::item::Words;
use crate::keyspace::DATABASES;
use crate::resp::Reply;
use crate::settings::{self, Settings};

/// The settings that say how this member works, and that no client can change.
fn fixed(server: &ServerInfo) -> Vec<(&'static str, String)> {
    vec![
        ("appendfsync", "always".into()),
        ("appendonly", "yes".into()),
        ("cluster-enabled", "no".into()),
        ("databases", DATABASES.to_string()),
        ("hll-sparse-max-bytes", crate::hyperloglog::SPARSE_BYTES_MAX.to_string()),
        ("latency-tracking", "yes".into()),
        ("maxclients", server.clients_max.to_string()),
        ("maxmemory", server.gauges.quota_bytes.load(Relaxed).to_string()),
        ("maxmemory-policy", "noeviction".into()),
        ("port", server.port.to_string()),
        ("proto-max-bulk-len", server.item_limit().value_bytes.to_string()),
        ("save", String::new()),
    ]
}

fn matching(
    settings: impl IntoIterator<Item = (&'static str, String)>,
    patterns: &[&[u8]],
) -> Vec<(&'static str, String)> {
    let (budget, patterns) =
        (Budget::default(), Vec::from_iter(patterns.iter().map(|it| it.to_ascii_lowercase())));
    let is_wanted = |name: &str| {
        patterns
            .iter()
            .any(|pattern| glob::matches((pattern, name.as_bytes()), 0, &budget) == Ok(true))
    };
    settings.into_iter().filter(|(name, _)| is_wanted(name)).collect()
}

/// Whether a CONFIG GET asks for any setting that may have been changed through another member.
pub(super) fn asks_for_replicated(patterns: &[&[u8]]) -> bool {
    !matching(Settings::default().list(), patterns).is_empty()
}

pub(super) fn get(server: &ServerInfo, patterns: &[&[u8]], reply: &mut Reply) {
    let replicated = server.registry.statistics().settings;
    let found = matching(fixed(server).into_iter().chain(replicated.list()), patterns);
    reply.map(found.len());
    found.iter().for_each(|(name, value)| reply.field(name).bulk(value));
}

/// The names and values of a CONFIG SET that are left for the keyspace. A fixed setting may only be given the value that it has.
pub(super) fn replicated_part<'a>(
    server: &ServerInfo,
    args: &[&'a [u8]],
) -> Result<Words<'a>, CommandError> {
    let (fixed, (pairs, [])) = (fixed(server), args.as_chunks()) else {
        return Err(CommandError::SYNTAX);
    };
    let check_fixed = |name: &[u8], value: &[u8]| -> Outcome {
        let own = fixed.iter().find(|(own, _)| name.eq_ignore_ascii_case(own.as_bytes()));
        let why = match own.ok_or_else(|| settings::unknown(name))? {
            (_, own) if value.eq_ignore_ascii_case(own.as_bytes()) => return Ok(()),
            ("maxmemory", _) => "the administrator sets it, with `hedgerow quota`",
            _ => "can't set immutable config",
        };
        Err(settings::refusal(name, why))
    };
    let mut replicated = Words::new();
    for &[name, value] in pairs {
        match Settings::has(name) {
            true => replicated.extend([name, value]),
            false => check_fixed(name, value)?,
        }
    }
    Ok(replicated)
}
