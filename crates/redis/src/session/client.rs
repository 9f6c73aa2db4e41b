//! A connection's settings, and the commands that a member answers alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::about::ServerInfo;
use super::greeting::{Hello, Login, Verdict};
use super::tracking::{Tracked, TrackingOptions};
use super::{catalogue, config, server_commands};
use crate::REDIS_VERSION;
use crate::commands::{self, SessionCommand, topology};
use crate::error::{CommandError, Outcome};
use crate::permissions::{NO_AUTH, refusal_of};
use crate::program::Caller;
use crate::registry::{Activity, Choices, Mailbox, Pause, RegistrationGuard, Unblocking};
use crate::resp::{Protocol, Reply};
use crate::statistics::{Counts, Delays, LogKind};
use crate::users::UserId;

/// Who a connection is, and what it has chosen.
#[derive(Debug)]
pub(super) struct Client {
    /// The number of its connection to its member.
    pub(super) id: u64,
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
    tentative: Option<Box<Tentative>>,
    pub(super) tracking: Option<Box<Tracked>>,
    pub(super) replies: Replies,
    pub(super) is_monitor: bool,
    /// Whether its own CLIENT KILL has chosen it.
    pub(super) has_killed_itself: bool,
}

/// What CLIENT REPLY has chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Replies {
    On,
    Off,
    SkipNext,
}

/// A transaction's session commands run before it is sent, since it carries their replies. They
/// count only if it then runs.
#[derive(Debug)]
struct Tentative {
    caller_before: Caller,
    choices_before: Choices,
    actions: Vec<Action>,
}

/// What a session command does that could not be taken back.
#[derive(Debug)]
pub(super) enum Action {
    Kill(Vec<Arc<Mailbox>>),
    Unblock(Arc<Mailbox>, Unblocking),
    Pause { pause: Pause, now: Duration },
    Unpause,
    Track(Option<TrackingOptions>),
    ResetLog(LogKind),
    ResetDelays,
    ResetCounts,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.set_tracking(None);
        self.set_monitor(false);
        self.server.registry.disconnect(self.id);
    }
}

impl Client {
    pub(super) fn new(id: u64, server: Arc<ServerInfo>) -> Self {
        let mailbox = Arc::new(Mailbox::new(id, server.memory.clone()));
        server.registry.connect(id, mailbox.clone());
        let caller = Caller { salt: (id as u16).reverse_bits(), ..Caller::default() };
        server.registry.statistics().share_slow_log(&server.slow_log);
        Self {
            id,
            server,
            mailbox,
            caller,
            is_read_only: false,
            verdict: None,
            is_revoked: false,
            tentative: None,
            tracking: None,
            replies: Replies::On,
            is_monitor: false,
            has_killed_itself: false,
        }
    }

    pub(super) fn reset(&mut self) {
        self.caller = Caller { salt: self.caller.salt, ..Caller::default() };
        self.log_out();
        self.set_tracking(None);
        self.set_monitor(false);
        self.replies = Replies::On;
        let choices = &mut self.mailbox.profile().choices;
        let Choices { library_name, library_version, .. } = std::mem::take(choices);
        *choices = Choices { library_name, library_version, ..Choices::default() };
    }

    fn set_monitor(&mut self, is_monitor: bool) {
        if std::mem::replace(&mut self.is_monitor, is_monitor) != is_monitor {
            self.server.registry.set_monitor(&self.mailbox, is_monitor);
        }
    }

    /// Does it now, or within a transaction once that has run.
    pub(super) fn act(&mut self, action: Action) {
        if let Some(Tentative { actions, .. }) = self.tentative.as_deref_mut() {
            match action {
                // Tracking must be on before the transaction's reads are sent, and does no harm if they never run.
                Action::Track(Some(_)) => actions.retain(|it| !matches!(it, Action::Track(None))),
                _ => return actions.push(action),
            }
        }
        let registry = &self.server.registry;
        match action {
            Action::Kill(victims) => {
                let (own, others): (Vec<_>, Vec<_>) =
                    victims.iter().partition(|it| Arc::ptr_eq(it, &self.mailbox));
                self.has_killed_itself |= !own.is_empty();
                others.into_iter().for_each(|it| it.kill());
            }
            Action::Unblock(waiter, how) => waiter.deliver(|mail| mail.unblocking = Some(how)),
            Action::Pause { pause, now } => registry.pause(self.user(), pause, now),
            Action::Unpause => registry.unpause(self.user()),
            Action::Track(options) => self.set_tracking(options),
            Action::ResetLog(kind) => registry.statistics().log(kind).reset(self.user()),
            Action::ResetDelays => registry.statistics().delays = Delays::default(),
            Action::ResetCounts => {
                let base = self.server.totals();
                registry.statistics().counts = Counts { base, ..Counts::default() };
            }
        }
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
        let choices_before = self.mailbox.profile().choices.clone();
        self.tentative = Some(
            Tentative { caller_before: self.caller, choices_before, actions: Vec::new() }.into(),
        );
    }

    /// Completes or undoes the session commands of a transaction.
    pub(super) fn end_tentative(&mut self, has_run: bool) {
        let Some(tentative) = self.tentative.take() else { return };
        if has_run {
            tentative.actions.into_iter().for_each(|action| self.act(action));
        } else {
            self.caller = Caller { salt: self.caller.salt, ..tentative.caller_before };
            self.mailbox.profile().choices = tentative.choices_before;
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

    /// For a command that acts on what all of a member's users share. A proxy knows nobody's prefixes.
    pub(super) fn require_all_rights(&self, command: &str) -> Outcome {
        let registry = &self.server.registry;
        if self.is_read_only || (registry.has_keyspace() && !registry.covers(self.user(), b"")) {
            return Err(refusal_of(self.mailbox.profile().user(), command));
        }
        Ok(())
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
                self.rest_tracking_on_user();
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
                self.mailbox.profile().choices.db = self.caller.db;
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
            (Acl, _) if name == "acl|cat" => catalogue::categories(args, reply)?,
            (Acl, _) if name == "acl|genpass" => {
                server_commands::make_password(&self.server, args, reply)?
            }
            (Acl, []) => reply.bulk(self.mailbox.profile().user()),
            (Acl, _) => {
                return Err(CommandError::new("ERR users are managed with `hedgerow user`"));
            }
            (Client, _) => self.client(name, args, now, reply)?,
            (Command, _) => catalogue::command(name, args, reply)?,
            (Help, _) => catalogue::help(name, reply),
            (Config, _) if name == "config|get" => config::get(&self.server, args, reply),
            (Config, _) if name == "config|resetstat" => {
                self.act(Action::ResetCounts);
                reply.ok();
            }
            (Cluster, _) if matches!(name, "readonly" | "readwrite") => {
                self.mailbox.profile().choices.is_read_only = name == "readonly";
                reply.ok();
            }
            (Cluster, _) => topology::cluster(name, args, reply)?,
            (Persistence, _) => {
                server_commands::persistence(name, args, self.server.date(now), reply)?
            }
            (Monitor, _) if self.tentative.is_some() => {
                return Err(CommandError::new(
                    "ERR MONITOR isn't allowed for DENY BLOCKING client",
                ));
            }
            (Monitor, _) => {
                self.set_monitor(true);
                reply.ok();
            }
            (Lolwut, _) => reply.text(concat!("Hedgerow ver. ", env!("CARGO_PKG_VERSION"), "\n")),
            (Info, _) => self.info(args, now, reply),
            (Memory, _) => self.memory(name, reply),
            (Latency, _) => self.latency(name, args, reply)?,
            (Role, _) => self.role(reply),
            (Sentinel, _) => self.sentinel(name, args, reply),
            (CommandLog, _) => self.command_log(name, args, reply)?,
            (Wait, _) => topology::wait(args, reply)?,
            (Unwatch | Config, _) => reply.ok(),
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
        let (protocol, mode) = (protocol.unwrap_or(self.caller.protocol), self.mode());
        let choices = &mut self.mailbox.profile().choices;
        if let Some(name) = name {
            choices.name = name;
        }
        (self.caller.protocol, choices.protocol, reply.protocol) = (protocol, protocol, protocol);

        reply.map(7);
        ["server", "redis", "version", REDIS_VERSION, "proto"]
            .iter()
            .for_each(|word| reply.bulk(word));
        reply.integer(protocol as i64);
        reply.bulk("id");
        reply.count(self.id as usize);
        ["mode", mode, "role", "master", "modules"].iter().for_each(|word| reply.bulk(word));
        reply.array(0);
        Ok(())
    }
}
