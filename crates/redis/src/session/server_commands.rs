//! Commands about a server's files and passwords, which mean little here or need no state.

use std::fmt::Write;
use std::time::Duration;

use super::about::ServerInfo;
use crate::commands::integer;
use crate::error::{CommandError, Outcome};
use crate::resp::Reply;

/// Every write that has been acknowledged is on disk already, so a save is done as soon as it has begun.
pub(super) fn persistence(
    name: &str,
    args: &[&[u8]],
    date: Duration,
    reply: &mut Reply,
) -> Outcome {
    match (name, args) {
        ("lastsave", _) => reply.count(date.as_secs() as usize),
        ("save", _) => reply.ok(),
        ("bgrewriteaof", _) => reply.status("Background append only file rewriting started"),
        (_, [option]) if option.eq_ignore_ascii_case(b"CANCEL") => {
            return Err(CommandError::new(
                "ERR Background saving is currently not in progress or scheduled",
            ));
        }
        (_, [] | [_]) if args.iter().all(|it| it.eq_ignore_ascii_case(b"SCHEDULE")) => {
            reply.status("Background saving started")
        }
        _ => return Err(CommandError::SYNTAX),
    }
    Ok(())
}

/// What a connection has said with REPLCONF.
#[derive(Debug, Default)]
pub(super) struct Replication {
    /// A server that wants to be a replica would get no stream, and ask for all the data again without end.
    pub(super) is_replica: bool,
    pub(super) wants_only_functions: bool,
}

impl Replication {
    pub(super) fn configure(&mut self, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let (options, []) = args.as_chunks() else { return Err(CommandError::SYNTAX) };
        for &[name, value] in options {
            match &name.to_ascii_lowercase()[..] {
                b"listening-port" => self.is_replica = true,
                b"rdb-filter-only" if value.eq_ignore_ascii_case(b"functions") => {
                    self.wants_only_functions = true
                }
                b"capa" | b"ip-address" | b"rdb-only" | b"version" => {}
                _ => {
                    return Err(CommandError::quoting(
                        "ERR Unrecognized REPLCONF option: ",
                        name,
                        "",
                    ));
                }
            }
        }
        reply.ok();
        Ok(())
    }
}

/// ACL GENPASS.
pub(super) fn make_password(server: &ServerInfo, args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let bits = match args {
        [] => 256,
        [bits] => integer(bits)?,
        _ => return Err(CommandError::subcommand_syntax("acl|genpass")),
    };
    if !(1..=4096).contains(&bits) {
        return Err(CommandError::new(
            "ERR ACL GENPASS argument must be the number of bits for the output password, a positive number up to 4096",
        ));
    }
    let system = server
        .system
        .as_ref()
        .ok_or(CommandError::new("ERR this server has no source of secrets"))?;
    let mut bytes = vec![0; (bits as usize).div_ceil(4)];
    system.fill_random(&mut bytes);
    let mut password = String::new();
    bytes.iter().for_each(|byte| _ = write!(password, "{:x}", byte & 0xf));
    reply.bulk(password);
    Ok(())
}
