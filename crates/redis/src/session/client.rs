//! What a client says about itself, and the commands that a member answers alone.

use std::sync::Arc;

use super::about::{self, REDIS_VERSION, ServerInfo};
use crate::commands::{CommandError, Outcome, SessionCommand, integer, keyword};
use crate::number::parse_integer;
use crate::resp::{Protocol, Reply};

#[derive(Debug)]
pub(super) struct Client {
    id: u64,
    server: Arc<ServerInfo>,
    pub(super) protocol: Protocol,
    name: String,
    library_name: String,
    library_version: String,
}

/// The text of a word that can stand in CLIENT INFO's space-separated list.
fn printable(word: &[u8]) -> Option<String> {
    word.iter().all(u8::is_ascii_graphic).then(|| String::from_utf8_lossy(word).into_owned())
}

fn client_name(word: &[u8]) -> Result<String, CommandError> {
    let refusal = "ERR Client names cannot contain spaces, newlines or special characters.";
    printable(word).ok_or(CommandError::new(refusal))
}

/// There are no passwords, so the default user is the only one and takes any.
fn check_user(user: &[u8]) -> Outcome {
    let refusal = "WRONGPASS invalid username-password pair or user is disabled.";
    (user == b"default").then_some(()).ok_or(CommandError::new(refusal))
}

impl Client {
    pub(super) fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        let (protocol, name, library_name, library_version) = Default::default();
        Self { id, server, protocol, name, library_name, library_version }
    }

    pub(super) fn reset(&mut self) {
        (self.protocol, self.name) = Default::default();
    }

    /// Runs a session command that is not about transactions.
    pub(super) fn run(
        &mut self,
        command: SessionCommand,
        args: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        use SessionCommand::*;
        match (command, args) {
            (Ping, []) => reply.status("PONG"),
            (Ping | Echo, [message]) => reply.bulk(message),
            (Ping, _) => return Err(CommandError::arity("ping")),
            (Select, [index]) => match i32::try_from(integer(index)?) {
                Ok(0) => reply.ok(),
                _ => return Err(CommandError::new("ERR DB index is out of range")),
            },
            (Auth, [_]) => {
                return Err(CommandError::new(
                    "ERR AUTH <password> called without any password configured for the default \
                     user. Are you sure your configuration is correct?",
                ));
            }
            (Auth, [user, _]) => check_user(user).map(|()| reply.ok())?,
            (Hello, _) => self.hello(args, reply)?,
            (Client, [subcommand, args @ ..]) => self.client(subcommand, args, reply)?,
            (Command, _) => about::command(args, reply)?,
            (Config, [subcommand, args @ ..]) => {
                about::config(&self.server, subcommand, args, reply)?
            }
            (Info, _) => about::info(&self.server, args, reply),
            (Unwatch, _) => reply.ok(),
            _ => return Err(CommandError::SYNTAX),
        }
        Ok(())
    }

    fn hello(&mut self, args: &[&[u8]], reply: &mut Reply) -> Outcome {
        let protocol = match args.first().map(|version| parse_integer(version)) {
            None => self.protocol,
            Some(Some(2)) => Protocol::Resp2,
            Some(Some(3)) => Protocol::Resp3,
            Some(Some(_)) => return Err(CommandError::new("NOPROTO unsupported protocol version")),
            Some(None) => {
                let refusal = "ERR Protocol version is not an integer or out of range";
                return Err(CommandError::new(refusal));
            }
        };
        let (mut options, mut user, mut name) = (args.get(1..).unwrap_or_default(), None, None);
        while let [option, rest @ ..] = options {
            options = match (&keyword(option)[..], rest) {
                (b"AUTH", [word, _, rest @ ..]) => {
                    user = Some(word);
                    rest
                }
                (b"SETNAME", [word, rest @ ..]) => {
                    name = Some(client_name(word)?);
                    rest
                }
                _ => {
                    return Err(CommandError::quoting(
                        "ERR Syntax error in HELLO option '",
                        option,
                        "'",
                    ));
                }
            };
        }
        user.map_or(Ok(()), |user| check_user(user))?;
        if let Some(name) = name {
            self.name = name;
        }
        (self.protocol, reply.protocol) = (protocol, protocol);

        reply.map(7);
        ["server", "redis", "version", REDIS_VERSION, "proto"]
            .iter()
            .for_each(|word| reply.bulk(word));
        reply.integer(protocol as i64);
        reply.bulk("id");
        reply.integer(self.id as i64);
        ["mode", "standalone", "role", "master", "modules"]
            .iter()
            .for_each(|word| reply.bulk(word));
        reply.array(0);
        Ok(())
    }

    fn client(&mut self, subcommand: &[u8], args: &[&[u8]], reply: &mut Reply) -> Outcome {
        match (&keyword(subcommand)[..], args) {
            (b"ID", []) => reply.integer(self.id as i64),
            (b"GETNAME", []) => {
                reply.bulk_or_null(Some(self.name.as_bytes()).filter(|name| !name.is_empty()))
            }
            (b"SETNAME", [name]) => {
                self.name = client_name(name)?;
                reply.ok();
            }
            (b"SETINFO", [attribute, value]) => {
                let field = match &keyword(attribute)[..] {
                    b"LIB-NAME" => &mut self.library_name,
                    b"LIB-VER" => &mut self.library_version,
                    _ => {
                        return Err(CommandError::quoting(
                            "ERR Unrecognized option '",
                            attribute,
                            "'",
                        ));
                    }
                };
                let refusal = " cannot contain spaces, newlines or special characters.";
                *field = printable(value)
                    .ok_or_else(|| CommandError::quoting("ERR ", attribute, refusal))?;
                reply.ok();
            }
            (b"INFO", []) => {
                let Self { id, name, library_name, library_version, .. } = self;
                let resp = self.protocol as u8;
                reply.text(&format!(
                    "id={id} name={name} db=0 user=default resp={resp} \
                     lib-name={library_name} lib-ver={library_version}\n"
                ));
            }
            (b"ID" | b"GETNAME" | b"SETNAME" | b"SETINFO" | b"INFO", _) => {
                return Err(about::subcommand_arity("client", subcommand));
            }
            _ => return Err(about::unknown_subcommand("CLIENT", subcommand)),
        }
        Ok(())
    }
}
