//! What a member says about itself: INFO, CONFIG GET and COMMAND.

use std::fmt::Write;
use std::sync::Arc;

use crate::budget::Budget;
use crate::commands::{self, COMMANDS, Command, CommandError, Handler, Outcome, keyword};
use crate::resp::Reply;
use crate::{Gauges, STRING_BYTES_MAX, glob};

/// The release whose replies these are. Clients choose their commands by it.
pub(super) const REDIS_VERSION: &str = "7.2.0";

/// What a member's sessions share, and tell their clients.
#[derive(Clone, Debug, Default)]
pub struct ServerInfo {
    /// The member's name.
    pub member: String,
    /// The port that clients dial.
    pub port: u16,
    /// Connections beyond this many are refused.
    pub clients_max: usize,
    /// Whether clients must log in even while there are no users.
    pub requires_auth: bool,
    /// Those of the member's keyspace.
    pub gauges: Arc<Gauges>,
}

pub(super) fn unknown_subcommand(command: &str, subcommand: &[u8]) -> CommandError {
    CommandError::quoting(
        "ERR unknown subcommand '",
        subcommand,
        &format!("'. Try {command} HELP."),
    )
}

pub(super) fn subcommand_arity(command: &str, subcommand: &[u8]) -> CommandError {
    CommandError::arity(&format!(
        "{command}|{}",
        String::from_utf8_lossy(subcommand).to_lowercase()
    ))
}

pub(super) fn info(server: &ServerInfo, wanted: &[&[u8]], reply: &mut Reply) {
    let ServerInfo { member, port, clients_max, .. } = server;
    type Field<'a> = (&'a str, &'a dyn std::fmt::Display);
    let sections: [(&str, &[Field<'_>]); 6] = [
        (
            "Server",
            &[
                ("redis_version", &REDIS_VERSION),
                ("redis_mode", &"standalone"),
                ("hedgerow_version", &env!("CARGO_PKG_VERSION")),
                ("hedgerow_member", member),
                ("process_id", &std::process::id()),
                ("tcp_port", port),
            ],
        ),
        ("Clients", &[("maxclients", clients_max)]),
        ("Memory", &[("maxmemory", &0), ("maxmemory_policy", &"noeviction")]),
        ("Persistence", &[("loading", &0), ("aof_enabled", &1)]),
        // Every member takes writes, which is what clients ask the role for.
        ("Replication", &[("role", &"master"), ("connected_slaves", &0)]),
        ("Cluster", &[("cluster_enabled", &0)]),
    ];
    let asks_for = |title: &str| {
        let names = [title, "all", "default", "everything"];
        let is_named =
            |word: &&[u8]| names.iter().any(|name| word.eq_ignore_ascii_case(name.as_bytes()));
        wanted.is_empty() || wanted.iter().any(is_named)
    };
    let mut text = String::new();
    for (title, fields) in sections.iter().filter(|(title, _)| asks_for(title)) {
        let gap = if text.is_empty() { "" } else { "\r\n" };
        let _ = write!(text, "{gap}# {title}\r\n");
        fields.iter().for_each(|(name, value)| _ = write!(text, "{name}:{value}\r\n"));
    }
    reply.text(&text);
}

pub(super) fn config(
    server: &ServerInfo,
    subcommand: &[u8],
    patterns: &[&[u8]],
    reply: &mut Reply,
) -> Outcome {
    match &keyword(subcommand)[..] {
        b"GET" if patterns.is_empty() => return Err(subcommand_arity("config", subcommand)),
        b"GET" => {}
        _ => return Err(unknown_subcommand("CONFIG", subcommand)),
    }
    let mut settings = vec![
        ("appendfsync", "always".to_owned()),
        ("appendonly", "yes".to_owned()),
        ("databases", "1".to_owned()),
        ("maxclients", server.clients_max.to_string()),
        ("maxmemory", "0".to_owned()),
        ("maxmemory-policy", "noeviction".to_owned()),
        ("port", server.port.to_string()),
        ("proto-max-bulk-len", STRING_BYTES_MAX.to_string()),
        ("save", String::new()),
        ("timeout", "0".to_owned()),
    ];
    let budget = Budget::default();
    let patterns: Vec<_> = patterns.iter().map(|pattern| pattern.to_ascii_lowercase()).collect();
    settings.retain(|(name, _)| {
        patterns
            .iter()
            .any(|pattern| glob::matches(pattern, name.as_bytes(), &budget).unwrap_or(false))
    });
    reply.map(settings.len());
    for (name, value) in settings {
        reply.bulk(name);
        reply.bulk(value);
    }
    Ok(())
}

pub(super) fn command(args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let (subcommand, names) = match args {
        [] => (&b"INFO"[..], args),
        [subcommand, names @ ..] => (*subcommand, names),
    };
    match (&keyword(subcommand)[..], names) {
        (b"INFO", []) => {
            reply.array(COMMANDS.len());
            COMMANDS.iter().for_each(|command| describe(command, reply));
        }
        (b"INFO", names) => {
            reply.array(names.len());
            for name in names {
                match commands::find(name) {
                    Some(command) => describe(command, reply),
                    None => reply.null(),
                }
            }
        }
        (b"COUNT", []) => reply.count(COMMANDS.len()),
        (b"COUNT", _) => return Err(subcommand_arity("command", subcommand)),
        (b"LIST", []) => {
            reply.array(COMMANDS.len());
            COMMANDS.iter().for_each(|command| reply.bulk(command.name));
        }
        // Refusing DOCS makes redis-cli fall back on its built-in help.
        _ => return Err(unknown_subcommand("COMMAND", subcommand)),
    }
    Ok(())
}

fn describe(command: &Command, reply: &mut Reply) {
    reply.array(10);
    reply.bulk(command.name);
    reply.integer(command.arity.into());
    reply.set(1);
    reply.status(match command.handler {
        Handler::Read(_) => "readonly",
        Handler::Write(_) => "write",
        Handler::Session(_) => "fast",
    });
    command.keys.iter().for_each(|&position| reply.integer(position.into()));
    // Categories, tips, key specifications and subcommands.
    (0..4).for_each(|_| reply.set(0));
}
