//! A connection's settings, and the commands that a member answers alone.

use std::sync::Arc;
use std::time::Duration;

use super::about::ServerInfo;
use super::greeting::{Hello, Login, Verdict};
use super::observer::Observer;
use super::sentinel::Listed;
use super::server_commands::Replication;
use super::tracking::{Tracked, TrackingOptions};
use super::{config, server_commands};
use crate::VALKEY_VERSION;
use crate::commands::{self, SessionCommand, catalogue, topology};
use crate::error::{CommandError, Outcome};
use crate::keyspace::DbIndex;
use crate::program::Caller;
use crate::registry::{Activity, Choices, Mailbox, Pause, RegistrationGuard, Unblocking};
use crate::resp::{Protocol, Reply};
use crate::statistics::{Counts, Delays, LogKind};
use crate::users::{User, UserId, Users};

/// Who a connection is, and what it has chosen.
#[derive(Debug)]
pub(super) struct Client {
    /// The number of its connection to its member.
    pub(super) id: u64,
    pub(super) server: Arc<ServerInfo>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Its user is 0 until it logs in.
    caller: Caller,
    /// The user that it acts as, as its member last knew it. It is nobody if the client must log in.
    pub(super) rights: Option<Arc<User>>,
    /// On the login in the command that is about to run.
    pub(super) verdict: Option<Verdict>,
    /// What the session commands of a transaction have done, until the keyspace has run it.
    tentative: Option<Box<Tentative>>,
    pub(super) tracking: Option<Box<Tracked>>,
    pub(super) replies: Replies,
    pub(super) is_monitor: bool,
    pub(super) replication: Replication,
    pub(super) listed: Listed,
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
    rights_before: Option<Arc<User>>,
    user_name_before: Option<String>,
    actions: Vec<Action>,
}

/// What a session command does that could not be taken back. It names the user, which may change in a transaction.
#[derive(Debug)]
pub(super) enum Action {
    Kill(Vec<Arc<Mailbox>>),
    Unblock(Arc<Mailbox>, Unblocking),
    Pause { user: UserId, pause: Pause, now: Duration },
    Unpause(UserId),
    Track(Option<TrackingOptions>),
    ResetLog(LogKind, UserId),
    ResetDelays,
    ResetDenials(Arc<User>),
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
        let client = Self::unlisted(id, server);
        client.server.registry.connect(id, client.mailbox.clone());
        client
    }

    /// One that is not among its member's connections.
    pub(super) fn unlisted(id: u64, server: Arc<ServerInfo>) -> Self {
        let mailbox = Arc::new(Mailbox::new(id, server.memory.clone()));
        let caller = Caller { salt: (id as u16).reverse_bits(), ..Caller::default() };
        server.registry.statistics().share_slow_log(&server.slow_log);
        let rights = server.registry.user(0).unwrap_or_else(|| Some(Users::anybody().clone()));
        Self {
            id,
            server,
            mailbox,
            caller,
            rights,
            verdict: None,
            tentative: None,
            tracking: None,
            replies: Replies::On,
            is_monitor: false,
            replication: Replication::default(),
            listed: Listed::default(),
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
            Action::Pause { user, pause, now } => registry.pause(user, pause, now),
            Action::Unpause(user) => registry.unpause(user),
            Action::Track(options) => self.set_tracking(options),
            Action::ResetLog(kind, user) => registry.statistics().log(kind).reset(user),
            Action::ResetDelays => registry.statistics().delays = Delays::default(),
            Action::ResetDenials(user) => registry.statistics().denial_log.reset(&user),
            Action::ResetCounts => {
                let base = self.server.totals();
                registry.statistics().counts = Counts { base, ..Counts::default() };
            }
        }
    }

    /// `rights` hold unless its member knows better.
    pub(super) fn set_user(&mut self, id: UserId, rights: Arc<User>) {
        self.caller.user = id;
        self.rights = Some(rights);
        self.follow_user();
    }

    pub(super) fn db(&self) -> DbIndex {
        self.caller.db
    }

    pub(super) fn observer(&self) -> Observer {
        Observer { server: self.server.clone(), mailbox: self.mailbox.clone() }
    }

    pub(super) fn user(&self) -> UserId {
        self.caller.user
    }

    pub(super) fn begin_tentative(&mut self) {
        let profile = self.mailbox.profile();
        self.tentative = Some(Box::new(Tentative {
            caller_before: self.caller,
            choices_before: profile.choices.clone(),
            rights_before: self.rights.clone(),
            user_name_before: profile.user.clone(),
            actions: Vec::new(),
        }));
    }

    /// Completes or undoes the session commands of a transaction.
    pub(super) fn end_tentative(&mut self, has_run: bool) {
        let Some(tentative) = self.tentative.take() else { return };
        if has_run {
            tentative.actions.into_iter().for_each(|action| self.act(action));
        } else {
            let has_logged_in = self.user() != tentative.caller_before.user;
            self.caller = Caller { salt: self.caller.salt, ..tentative.caller_before };
            self.mailbox.profile().choices = tentative.choices_before;
            if has_logged_in {
                self.mailbox.profile().user = tentative.user_name_before;
                self.mailbox.profile().user_id = self.user();
                self.rights = tentative.rights_before;
                self.follow_user();
            }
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
                self.log_in(name, Login::within(command, args).ok_or(CommandError::SYNTAX)?, now)?;
                reply.ok();
            }
            (Hello, _) => self.hello(args, now, reply)?,
            (Acl, _) => self.acl(name, args, now, reply)?,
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
            (SessionCommand::Replication, _) => self.replication.configure(args, reply)?,
            (Lolwut, _) => catalogue::lolwut(args, reply)?,
            (Info, _) => self.info(args, now, reply),
            (Memory, _) => self.memory(name, reply),
            (Latency, _) => self.latency(name, args, reply)?,
            (Role, _) => self.role(reply),
            (Sentinel, _) => self.sentinel(name, args, now, reply)?,
            (CommandLog, _) => self.command_log(name, args, reply)?,
            (Wait, _) => topology::wait(args, reply)?,
            (Unwatch | Config, _) => reply.ok(),
            _ => return Err(CommandError::SYNTAX),
        }
        Ok(())
    }

    fn hello(&mut self, args: &[&[u8]], now: Duration, reply: &mut Reply) -> Outcome {
        let Hello { protocol, login, name } = Hello::parse(args)?;
        match login {
            Some(login) => self.log_in("hello", login, now)?,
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
        ["server", "redis", "version", VALKEY_VERSION, "proto"]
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
