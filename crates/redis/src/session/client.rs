//! A connection's settings, and the commands that a member answers alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::about::{self, ServerInfo};
use super::catalogue;
use super::greeting::{Hello, Login, Verdict};
use crate::REDIS_VERSION;
use crate::commands::{self, SessionCommand, integer};
use crate::error::{CommandError, Outcome};
use crate::permissions::NO_AUTH;
use crate::program::Caller;
use crate::registry::{Activity, Mailbox, Profile, RegistrationGuard};
use crate::resp::{Protocol, Reply};
use crate::users::UserId;

/// Who a connection is, and what it has chosen.
#[derive(Debug)]
pub(super) struct Client {
    pub(super) server: Arc<ServerInfo>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Its user is 0 until it logs in.
    caller: Caller,
    pub(super) is_read_only: bool,
    /// On the login in the command that is about to run.
    pub(super) verdict: Option<Verdict>,
    /// Whether its user has been removed or replaced since it logged in. At a proxy, also whether
    /// it has been refused for not logging in.
    pub(super) is_revoked: bool,
    /// What the session commands of a transaction have done, until the keyspace has run it.
    pub(super) tentative: Option<Tentative>,
}

/// A transaction's session commands run before it is sent, since it carries their replies. They
/// count only if it then runs.
#[derive(Debug)]
pub(super) struct Tentative {
    caller_before: Caller,
    profile_before: Profile,
    /// The connections that its CLIENT KILL has chosen.
    pub(super) victims: Vec<Arc<Mailbox>>,
    pub(super) resets_slow_log: bool,
}

impl Drop for Client {
    fn drop(&mut self) {
        let id = self.mailbox.profile().id;
        self.server.registry.disconnect(id);
    }
}

impl Client {
    pub(super) fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        let mailbox = Arc::new(Mailbox::new(id, server.memory.clone()));
        server.registry.connect(id, mailbox.clone());
        let caller = Caller { salt: (id as u16).reverse_bits(), ..Caller::default() };
        Self {
            server,
            mailbox,
            caller,
            is_read_only: false,
            verdict: None,
            is_revoked: false,
            tentative: None,
        }
    }

    pub(super) fn reset(&mut self) {
        self.caller = Caller { salt: self.caller.salt, ..Caller::default() };
        self.log_out();
        let mut profile = self.mailbox.profile();
        (profile.protocol, profile.name, profile.db) = Default::default();
    }

    fn log_out(&mut self) {
        self.caller.user = 0;
        self.is_read_only = false;
        self.is_revoked = false;
        let mut profile = self.mailbox.profile();
        profile.user = None;
        profile.user_id = 0;
    }

    /// A proxy has no keyspace to tell it that a user has gone, so it learns that from the reply to
    /// a request of `user`. The client may have logged in as another since it sent that request.
    pub(super) fn log_out_if_refused(&mut self, user: UserId, reply: &[u8]) {
        let is_refused = reply.strip_prefix(b"-").is_some_and(|it| it.starts_with(NO_AUTH.text()));
        self.is_revoked |=
            is_refused && user == self.caller.user && !self.server.registry.has_keyspace();
    }

    pub(super) fn user(&self) -> UserId {
        self.caller.user
    }

    pub(super) fn begin_tentative(&mut self) {
        let profile_before = self.mailbox.profile().clone();
        self.tentative = Some(Tentative {
            caller_before: self.caller,
            profile_before,
            victims: Vec::new(),
            resets_slow_log: false,
        });
    }

    /// Completes or undoes the session commands of a transaction.
    pub(super) fn end_tentative(&mut self, has_run: bool) {
        let Some(Tentative { caller_before, profile_before, victims, resets_slow_log }) =
            self.tentative.take()
        else {
            return;
        };
        if has_run {
            victims.iter().for_each(|it| it.kill());
            if resets_slow_log {
                self.server.slow_log.reset(caller_before.user);
            }
        } else {
            self.caller = Caller { salt: self.caller.salt, ..caller_before };
            *self.mailbox.profile() = profile_before;
        }
    }

    /// For the next program.
    pub(super) fn caller(&mut self) -> Caller {
        self.caller.salt = self.caller.salt.wrapping_add(1);
        self.caller
    }

    pub(super) fn protocol(&self) -> Protocol {
        self.caller.protocol
    }

    pub(super) fn reply(&self) -> Reply {
        Reply::new(self.caller.protocol, true)
    }

    pub(super) fn register(&self, activity: Activity) -> RegistrationGuard {
        self.server.registry.register(&self.mailbox, activity)
    }

    pub(super) fn must_log_in(&self) -> bool {
        let needs_user = self.server.requires_auth || self.server.gauges.has_users.load(Relaxed);
        self.is_revoked || (self.caller.user == 0 && needs_user)
    }

    pub(super) fn count_commands(&self, count: u64) {
        self.server.gauges.commands.fetch_add(count, Relaxed);
    }

    /// Without users, the default one takes any password, as in Redis.
    fn log_in(&mut self, Login { user, .. }: Login) -> Outcome {
        let refusal = match self.verdict.take() {
            Some(Verdict::Granted { id, is_read_only })
                if self.server.registry.log_in(&self.mailbox, id, &user) =>
            {
                self.caller.user = id;
                self.is_read_only = is_read_only;
                self.is_revoked = false;
                return Ok(());
            }
            Some(Verdict::NoUsers) if user == "default" && !self.server.requires_auth => {
                self.log_out();
                return Ok(());
            }
            Some(Verdict::Granted { .. } | Verdict::NoUsers | Verdict::Denied) => {
                "WRONGPASS invalid username-password pair or user is disabled."
            }
            Some(Verdict::Unavailable) => "CLUSTERDOWN no quorum answered in time",
            None => "ERR logging in is not allowed inside MULTI",
        };
        Err(CommandError::new(refusal))
    }

    /// Runs a session command that is not about transactions or subscriptions.
    pub(super) fn run(
        &mut self,
        (command, name): (SessionCommand, &str),
        args: &[&[u8]],
        (reply, now): (&mut Reply, Duration),
    ) -> Outcome {
        use SessionCommand::*;
        match (command, args) {
            (Ping, []) => reply.status("PONG"),
            (Ping | Echo, [message]) => reply.bulk(message),
            (Ping, _) => return Err(CommandError::arity("ping")),
            (Select, [index]) => {
                self.caller.db = commands::database(index)?;
                self.mailbox.profile().db = self.caller.db;
                reply.ok();
            }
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
            (Acl, []) => reply.bulk(self.mailbox.profile().user.as_deref().unwrap_or("default")),
            (Acl, _) => {
                return Err(CommandError::new("ERR users are managed with `hedgerow user`"));
            }
            (Client, _) => self.client(name, args, reply)?,
            (Command, _) => catalogue::command(name, args, reply)?,
            (Help, _) => catalogue::help(name, reply),
            (Config, _) if name == "config|get" => about::get_settings(&self.server, args, reply),
            (Config, _) => about::set_settings(&self.server, args, reply)?,
            (Info, _) => about::info(&self.server, now, args, reply),
            (Role, _) => self.role(reply),
            (Sentinel, _) => self.sentinel(name, args, reply),
            (SlowLog, _) => self.slow_log(name, args, reply)?,
            (Wait, _) => wait(args, reply)?,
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
        let (protocol, mut profile) =
            (protocol.unwrap_or(self.caller.protocol), self.mailbox.profile());
        if let Some(name) = name {
            profile.name = name;
        }
        (self.caller.protocol, profile.protocol, reply.protocol) = (protocol, protocol, protocol);

        reply.map(7);
        ["server", "redis", "version", REDIS_VERSION, "proto"]
            .iter()
            .for_each(|word| reply.bulk(word));
        reply.integer(protocol as i64);
        reply.bulk("id");
        reply.integer(profile.id as i64);
        ["mode", "standalone", "role", "master", "modules"]
            .iter()
            .for_each(|word| reply.bulk(word));
        reply.array(0);
        Ok(())
    }
}

/// WAIT and WAITAOF. Every write that has been answered is already as safe as it can be, so each
/// count is the one that was asked for.
fn wait(args: &[&[u8]], reply: &mut Reply) -> Outcome {
    let (counts, timeout) = args.split_at(args.len() - 1);
    let counts = counts.iter().map(|it| integer(it)).collect::<Result<Vec<_>, _>>()?;
    match integer(timeout[0]) {
        Err(_) => return Err(CommandError::BAD_TIMEOUT),
        Ok(..0) => return Err(CommandError::NEGATIVE_TIMEOUT),
        Ok(_) if counts.len() > 1 => reply.array(counts.len()),
        Ok(_) => {}
    }
    counts.iter().for_each(|&count| reply.integer(count.max(0)));
    Ok(())
}
