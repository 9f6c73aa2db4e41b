//! What a client says about itself, and the commands that a member answers alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::about::{self, REDIS_VERSION, ServerInfo};
use super::greeting::{Hello, Login, Verdict};
use crate::commands::{CommandError, Outcome, SessionCommand, integer, keyword};
use crate::program::Caller;
use crate::resp::{Protocol, Reply};
use crate::rules::UserId;

#[derive(Debug)]
pub(super) struct Client {
    id: u64,
    server: Arc<ServerInfo>,
    pub(super) protocol: Protocol,
    /// Whom it has logged in as.
    user: Option<(UserId, String)>,
    /// On the login in the command that is about to run.
    pub(super) verdict: Option<Verdict>,
    name: String,
    library_name: String,
    library_version: String,
}

/// The text of a word that can stand in CLIENT INFO's space-separated list.
fn printable(word: &[u8]) -> Option<String> {
    word.iter().all(u8::is_ascii_graphic).then(|| String::from_utf8_lossy(word).into_owned())
}

pub(super) fn client_name(word: &[u8]) -> Result<String, CommandError> {
    let refusal = "ERR Client names cannot contain spaces, newlines or special characters.";
    printable(word).ok_or(CommandError::new(refusal))
}

impl Client {
    pub(super) fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        let (protocol, user, verdict, name, library_name, library_version) = Default::default();
        Self { id, server, protocol, user, verdict, name, library_name, library_version }
    }

    pub(super) fn reset(&mut self) {
        (self.protocol, self.user, self.name) = Default::default();
    }

    pub(super) fn caller(&self) -> Caller {
        Caller { protocol: self.protocol, user: self.user.as_ref().map_or(0, |(id, _)| *id) }
    }

    pub(super) fn must_log_in(&self) -> bool {
        self.user.is_none()
            && (self.server.requires_auth || self.server.gauges.has_users.load(Relaxed))
    }

    pub(super) fn count_commands(&self, count: u64) {
        self.server.gauges.commands.fetch_add(count, Relaxed);
    }

    /// Without users, the default one takes any password, as in Redis.
    fn log_in(&mut self, Login { user, .. }: Login) -> Outcome {
        let refusal = match self.verdict.take() {
            Some(Verdict::Granted(id)) => {
                self.user = Some((id, user));
                return Ok(());
            }
            Some(Verdict::NoUsers) if user == "default" && !self.server.requires_auth => {
                self.user = None;
                return Ok(());
            }
            Some(Verdict::NoUsers | Verdict::Denied) => {
                "WRONGPASS invalid username-password pair or user is disabled."
            }
            Some(Verdict::Unavailable) => "CLUSTERDOWN no quorum answered in time",
            None => "ERR logging in is not allowed inside MULTI",
        };
        Err(CommandError::new(refusal))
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
            (Auth, [_]) if self.verdict.take_if(|it| matches!(it, Verdict::NoUsers)).is_some() => {
                return Err(CommandError::new(
                    "ERR AUTH <password> called without any password configured for the default \
                     user. Are you sure your configuration is correct?",
                ));
            }
            (Auth, _) => {
                self.log_in(Login::within(command, args).ok_or(CommandError::SYNTAX)?)?;
                reply.ok();
            }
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
        let Hello { protocol, login, name } = Hello::parse(args)?;
        match login {
            Some(login) => self.log_in(login)?,
            None if self.must_log_in() => {
                return Err(CommandError::new(
                    "NOAUTH HELLO must be called with the client already authenticated, otherwise \
                     the HELLO <proto> AUTH <user> <pass> option can be used to authenticate the \
                     client and select the RESP protocol version at the same time",
                ));
            }
            None => {}
        }
        let protocol = protocol.unwrap_or(self.protocol);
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
                let (resp, user) =
                    (self.protocol as u8, self.user.as_ref().map_or("default", |it| &it.1));
                reply.text(&format!(
                    "id={id} name={name} db=0 user={user} resp={resp} \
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
