//! A session's part of CONFIG. The settings that clients can change are [the keyspace's](crate::settings).

use std::sync::atomic::Ordering::Relaxed;

use super::about::ServerInfo;
use crate::budget::Budget;
use crate::error::CommandError;
use crate::glob;
use crate::item::Words;
use crate::keyspace::DATABASES;
use crate::resp::Reply;
use crate::settings::{self, MAXMEMORY, Settings};

/// The settings that say how this member works, and that no client can change.
fn fixed(server: &ServerInfo) -> Vec<(&'static str, String)> {
    vec![
        ("acl-pubsub-default", "resetchannels".into()),
        ("aclfile", String::new()),
        ("appendfsync", "always".into()),
        ("appendonly", "yes".into()),
        ("cluster-enabled", "no".into()),
        ("databases", DATABASES.to_string()),
        ("hll-sparse-max-bytes", crate::hyperloglog::SPARSE_BYTES_MAX.to_string()),
        ("latency-tracking", "yes".into()),
        ("maxclients", server.clients_max.to_string()),
        ("port", server.port.to_string()),
        ("proto-max-bulk-len", server.item_limit().value_bytes.to_string()),
        ("save", String::new()),
    ]
}

/// The settings that clients can change, as this member last knew them.
fn replicated(server: &ServerInfo) -> Vec<(&'static str, String)> {
    let quota = (MAXMEMORY, server.gauges.quota_bytes.load(Relaxed).to_string());
    server.registry.statistics().settings.list().chain([quota]).collect()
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
pub(super) fn asks_for_replicated(server: &ServerInfo, patterns: &[&[u8]]) -> bool {
    !matching(replicated(server), patterns).is_empty()
}

pub(super) fn get(server: &ServerInfo, patterns: &[&[u8]], reply: &mut Reply) {
    let found = matching(fixed(server).into_iter().chain(replicated(server)), patterns);
    reply.map(found.len());
    found.iter().for_each(|(name, value)| reply.field(name).bulk(value));
}

/// The names and values of a CONFIG SET that are left for the keyspace. A setting that the caller cannot change may
/// still be given the value that it has.
pub(super) fn replicated_part<'a>(
    server: &ServerInfo,
    args: &[&'a [u8]],
    is_administrator: bool,
) -> Result<Words<'a>, CommandError> {
    let (pairs, []) = args.as_chunks() else { return Err(CommandError::SYNTAX) };
    let (fixed, replicated, mut left) = (fixed(server), replicated(server), Words::new());
    for &[name, value] in pairs {
        let is_unchanged_among = |settings: &[(&str, String)]| {
            let (_, own) =
                settings.iter().find(|(own, _)| name.eq_ignore_ascii_case(own.as_bytes()))?;
            Some(value.eq_ignore_ascii_case(own.as_bytes()))
        };
        match (is_unchanged_among(&replicated), is_unchanged_among(&fixed)) {
            (Some(true), _) if Settings::is_guarded(name) && !is_administrator => {}
            (Some(_), _) => left.extend([name, value]),
            (None, Some(true)) => {}
            (None, Some(false)) => {
                return Err(settings::refusal(name, "can't set immutable config"));
            }
            (None, None) => return Err(settings::unknown(name)),
        }
    }
    Ok(left)
}
