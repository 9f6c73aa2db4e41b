//! Where each of a client's commands goes: to the keyspace, into a transaction, or nowhere.

use std::sync::atomic::Ordering::Relaxed;

use super::client::Replies;
use super::transaction::{Queue, Watches};
use super::{Hold, Login, State, config};
use crate::commands::{self, Command, Handler, SessionCommand};
use crate::error::{CommandError, Outcome};
use crate::item::{self, Words};
use crate::permissions::NO_AUTH;
use crate::registry::Pause;
use crate::resp::{Protocol, Reply};
use crate::users::UserRules;

/// What a command is to a session, unless it is for the keyspace. COMMAND alone is a family.
pub(super) fn kind_of(command: &Command) -> Option<SessionCommand> {
    match command.handler {
        Handler::Session(kind) => Some(kind),
        Handler::Subcommands(_) => Some(SessionCommand::Command),
        _ => None,
    }
}

/// The item with which the keyspace gives this reply.
pub(super) fn echo_of(reply: &[u8]) -> Vec<u8> {
    item::encode(&[&b"ECHO"[..], reply])
}

/// The item of an ACL SETUSER or DELUSER. No password enters the log, not even in a rule that is mistyped.
pub(super) fn item_for_users(words: &[&[u8]]) -> Result<Vec<u8>, CommandError> {
    if !words[1].eq_ignore_ascii_case(b"SETUSER") {
        return Ok(item::encode(words));
    }
    let UserRules { rules, .. } =
        UserRules::new(words[2], &words[3..]).map_err(|why| format!("ERR {why}"))?;
    Ok(item::encode(&Vec::from_iter(
        words[..3].iter().copied().chain(rules.iter().map(Vec::as_slice)),
    )))
}

impl State {
    pub(super) fn answer(&mut self, write: impl FnOnce(&mut Self, &mut Reply)) {
        let mut reply = self.client.reply();
        write(self, &mut reply);
        self.pipeline.push_reply(reply);
    }

    pub(super) fn hang_up(&mut self, cause: &dyn std::fmt::Display) {
        self.answer(|_, reply| reply.error(format!("ERR Protocol error: {cause}").as_bytes()));
        self.closing = true;
    }

    /// Takes a command that has just been read.
    #[inline]
    pub(super) fn on_new_command(&mut self, item: &[u8]) {
        self.pipeline.set_silent(self.client.replies != Replies::On);
        if self.client.replies == Replies::SkipNext {
            self.client.replies = Replies::On;
        }
        self.usage.commands += 1;
        self.on_command(item);
    }

    /// Takes a command that is new, or that has been held.
    pub(super) fn on_command(&mut self, item: &[u8]) {
        let mut words = Words::new();
        item::take(&mut &*item, &mut words);
        let command = match Command::resolve(&words) {
            Ok(command) => command,
            Err(error) => {
                let error = self.refuse(words[0], error);
                return self.reject(commands::find(words[0]), &error);
            }
        };
        self.usage.last_command = Some(command.name);
        if self.is_plain() && command.goes_straight_to_keyspace() {
            self.send_command(command, item);
        } else {
            self.check_and_dispatch(command, item, &words);
        }
    }

    /// Whether nothing about the connection or its server bears on a command for the keyspace, as is usual.
    #[inline]
    fn is_plain(&self) -> bool {
        let registry = &self.client.server.registry;
        self.queue.is_none()
            && self.upload.is_none()
            && self.listener.is_none()
            && !self.client.must_log_in()
            && !self.client.notes_reads()
            && !registry.has_monitors()
            && !registry.has_pauses()
    }

    #[inline]
    fn may_write(&self, command: &Command) -> bool {
        match command.handler {
            Handler::Script(_) => {
                !command.is_read_only_script() && !self.client.rights().is_read_only()
            }
            Handler::Caching { .. } => false,
            _ => command.changes_state(),
        }
    }

    #[inline]
    fn send_command(&mut self, command: &Command, item: &[u8]) {
        let (caller, writes) = (self.client.caller(), self.may_write(command));
        self.pipeline.push_command(caller, item, command.name, writes, self.now);
    }

    #[inline(never)]
    fn check_and_dispatch(&mut self, command: &Command, item: &[u8], words: &[&[u8]]) {
        if let Err(error) = self.check_mode(command, item) {
            // A client that was logged out amid a transaction must leave it to log in again.
            if matches!(kind_of(command), Some(SessionCommand::Exec | SessionCommand::Discard)) {
                self.queue = None;
                self.watches = Watches::default();
            }
            self.queue.iter_mut().for_each(|queue| queue.spoiled = true);
            return self.reject(Some(command), &error);
        }
        if let Err(error) = self.check_rights(command, words) {
            let error = self.refuse(words[0], error);
            return self.reject(Some(command), &error);
        }
        if self.must_hold(command, item, words) {
            return;
        }
        if self.client.server.registry.has_monitors() {
            self.client.tell_monitors(command, words, self.now);
        }
        if let Err(error) = self.dispatch(command, item, words) {
            self.pipeline.observer.count_own(command, Some(error.text()));
            self.answer(|_, reply| reply.error(error.text()));
        }
        self.end_caching_choice(Some(command));
    }

    /// CLIENT CACHING holds for the next command but CLIENT's own, or for the next transaction.
    #[inline]
    fn end_caching_choice(&mut self, command: Option<&Command>) {
        if let Some(tracked) = &mut self.client.tracking {
            tracked.is_excepted &=
                self.queue.is_some() || command.and_then(kind_of) == Some(SessionCommand::Client);
        }
    }

    fn reject(&mut self, command: Option<&Command>, error: &CommandError) {
        self.end_caching_choice(command);
        self.pipeline.observer.count_refusal(command, error.text());
        self.answer(|_, reply| reply.error(error.text()));
    }

    /// Puts off a command that must wait for a pause to end, or for the verdict on its login.
    #[inline]
    fn must_hold(&mut self, command: &Command, item: &[u8], words: &[&[u8]]) -> bool {
        let kind = kind_of(command);
        let is_paused = |pause: &Pause| {
            let writes = match &self.queue {
                Some(queue) => queue.writes && kind == Some(SessionCommand::Exec),
                None => command.changes_state() && !command.is_read_only_script(),
            };
            // Until it has logged in, a connection is not the pausing user's.
            (pause.holds_reads || writes)
                && !matches!(kind, Some(SessionCommand::Auth | SessionCommand::Hello))
        };
        if let Some(pause) =
            self.client.server.registry.pause_of(self.client.user(), self.now).filter(is_paused)
        {
            self.hold = Some(Hold::Pause { item: item.to_vec(), until: pause.until });
        } else if kind.is_some_and(|kind| {
            self.client.verdict.is_none() && Login::within(kind, &words[command.depth..]).is_some()
        }) {
            self.hold = Some(Hold::Login(item.to_vec()));
        } else {
            return false;
        }
        true
    }

    /// Tries a command again that a pause has held.
    pub(super) fn resume_if_paused(&mut self) {
        if let Some(Hold::Pause { item, .. }) =
            self.hold.take_if(|it| matches!(it, Hold::Pause { .. }))
        {
            self.on_command(&item);
            self.drop_refused_upload();
        }
    }

    fn refuse(&mut self, name: &[u8], error: CommandError) -> CommandError {
        // A web page can make a browser send commands to this port, in the body of a request.
        self.closing |= name.eq_ignore_ascii_case(b"POST") || name.eq_ignore_ascii_case(b"Host:");
        if name.eq_ignore_ascii_case(b"EXEC") {
            (self.queue, self.watches) = Default::default();
            let cause = error.without_code();
            return CommandError::quoting(
                "EXECABORT Transaction discarded because of: ",
                cause,
                "",
            );
        }
        if let Some(queue) = &mut self.queue {
            queue.spoiled = true;
        }
        error
    }

    /// Whether the client may send such a command at all just now.
    fn check_mode(&self, command: &Command, item: &[u8]) -> Outcome {
        use SessionCommand::{Auth, Hello, Multi, Ping, Quit, Reset, Subscribe, Watch};
        if self.upload.is_some() {
            self.admit_upload(command, item)?;
        }
        match kind_of(command) {
            Some(Quit | Reset) => Ok(()),
            kind if self.client.must_log_in() && !matches!(kind, Some(Auth | Hello)) => {
                Err(NO_AUTH)
            }
            kind if self.queue.is_some()
                && (matches!(kind, Some(Multi | Watch))
                    || matches!(command.name, "client|reply" | "save" | "sync")) =>
            {
                Err(format!("ERR Command '{}' not allowed inside a transaction", command.name)
                    .into())
            }
            None if self.client.is_monitor => {
                Err(CommandError::new("ERR Replica can't interact with the keyspace"))
            }
            kind if self.only_listens() && !matches!(kind, Some(Ping | Subscribe)) => Err(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / \
                 RESET are allowed in this context",
                command.name
            )
            .into()),
            _ => Ok(()),
        }
    }

    /// Checks the rights to a command, unless it goes straight to the keyspace.
    #[inline]
    fn check_rights(&self, command: &Command, words: &[&[u8]]) -> Outcome {
        let queued_in = self.queue.as_ref().map(|queue| queue.db.unwrap_or(self.client.db()));
        match (kind_of(command), queued_in) {
            (None | Some(SessionCommand::Subscribe | SessionCommand::Watch), None) => Ok(()),
            // A proxy's copy of the user can be old, and EXEC is checked anyway.
            (None, Some(_)) if !self.client.server.registry.has_keyspace() => Ok(()),
            _ => self.client.permit(command, words, queued_in, self.now),
        }
    }

    /// In RESP2 a subscriber could not tell a reply from a message.
    fn only_listens(&self) -> bool {
        self.listener.is_some() && self.client.protocol() == Protocol::Resp2
    }

    fn dispatch(&mut self, command: &Command, item: &[u8], words: &[&[u8]]) -> Outcome {
        use SessionCommand::{
            Config, Discard, Exec, Multi, Quit, Reset, Sentinel, Subscribe, Sync, Unwatch, Watch,
        };
        if self.upload.is_some() {
            self.send_upload(command, item);
            return Ok(());
        }
        let (kind, args) = (kind_of(command), &words[command.depth..]);
        let writes = self.may_write(command);
        let status = match (kind, &mut self.queue) {
            (None, None) if command.may_block(words) => {
                self.block(command, item, words);
                None
            }
            (None, None) if command.is_config_set() => self.set_settings(command, words)?,
            (None, None) if command.may_administer() => {
                self.send_change(&item_for_users(words)?);
                None
            }
            (None, None) => {
                self.client.note_reads(command, words);
                self.send_command(command, item);
                return Ok(());
            }
            (Some(Subscribe), None) => self.subscribe(command, item, args).map(|()| None)?,
            (Some(Exec), Some(_)) => return self.exec(command),
            (Some(Watch), None) => self.watch(item, args).map(|()| None)?,
            (Some(Exec), None) => return Err(CommandError::new("ERR EXEC without MULTI")),
            (Some(Discard), None) => return Err(CommandError::new("ERR DISCARD without MULTI")),
            (Some(Multi), None) => {
                self.queue = Some(Queue::default());
                Some("OK")
            }
            (Some(Discard), Some(_)) | (Some(Unwatch), None) => {
                (self.queue, self.watches) = Default::default();
                Some("OK")
            }
            (Some(Reset), _) => {
                (self.queue, self.watches, self.listener) = Default::default();
                self.client.mailbox.profile().subscriptions = [0; 3];
                self.client.reset();
                self.client.mailbox.mail().take_messages();
                self.client.mailbox.mail().take_after_replies();
                self.pipeline.set_silent(false);
                Some("RESET")
            }
            (Some(Quit), _) => {
                self.closing = true;
                Some("OK")
            }
            (_, Some(queue)) => {
                queue
                    .push(item, &self.watches, self.client.server.item_limit())
                    .inspect_err(|_| queue.spoiled = true)?;
                queue.writes |= writes || kind == Some(Subscribe);
                queue.verdicts.extend(self.client.verdict.take());
                queue.has_session_commands |= kind.is_some() || command.may_administer();
                if kind == Some(SessionCommand::Select) {
                    queue.db = commands::database(args[0]).ok().or(queue.db);
                }
                Some("QUEUED")
            }
            (Some(Sentinel), None) => {
                self.client.server.has_sentinel_clients.store(true, Relaxed);
                self.pipeline.push_alone(self.client.caller(), &echo_of(b"+OK\r\n"), false);
                self.hold = Some(Hold::Sentinel { item: item.to_vec(), needs_health: true });
                None
            }
            (Some(Sync), None) if self.client.replication.is_replica => {
                return Err(CommandError::new(
                    "ERR Hedgerow has no replicas; use `valkey-cli --rdb` or `hedgerow export`",
                ));
            }
            (Some(Sync), None) => {
                self.pipeline.push_alone(self.client.caller(), item, false);
                self.hold = Some(Hold::Sync);
                None
            }
            (Some(Config), None)
                if command.name == "config|get"
                    && config::asks_for_replicated(&self.client.server, args) =>
            {
                self.pipeline.push_alone(
                    self.client.caller(),
                    &item::encode(&["CONFIG", "GET", "*"]),
                    false,
                );
                self.hold = Some(Hold::Settings(item.to_vec()));
                None
            }
            (Some(_), None) => {
                let mut reply = self.client.reply();
                self.run_alone(command, args, &mut reply);
                self.pipeline.observer.count_own(command, reply.error_text());
                if command.name == "client|reply" && reply.error_text().is_none() {
                    self.pipeline.set_silent(false);
                }
                self.pipeline.push_reply(reply);
                self.closing |= self.client.has_killed_itself;
                return Ok(());
            }
        };
        self.pipeline.observer.count_own(command, None);
        status.into_iter().for_each(|status| self.answer(|_, reply| reply.status(status)));
        Ok(())
    }

    /// The item for the replicated settings among those of a CONFIG SET, if there are any.
    pub(super) fn item_for_settings(
        &self,
        command: &Command,
        words: &[&[u8]],
    ) -> Result<Option<Vec<u8>>, CommandError> {
        let (name, args) = words.split_at(command.depth);
        let pairs = config::replicated_part(
            &self.client.server,
            args,
            self.client.rights().is_administrator,
        )?;
        if pairs.is_empty() {
            return self.client.permit(command, name, None, self.now).map(|()| None);
        }
        Ok(Some(item::encode(&[name, &pairs[..]].concat())))
    }

    /// Returns the reply, unless the keyspace gives it.
    fn set_settings(
        &mut self,
        command: &Command,
        words: &[&[u8]],
    ) -> Result<Option<&'static str>, CommandError> {
        let Some(item) = self.item_for_settings(command, words)? else { return Ok(Some("OK")) };
        self.send_change(&item);
        Ok(None)
    }

    /// Later commands wait for a change of settings or users, since it may bear on them.
    fn send_change(&mut self, item: &[u8]) {
        self.pipeline.push_alone(self.client.caller(), item, true);
        self.hold = Some(Hold::Change);
    }

    /// Answers a command that has waited for this member to be up to date.
    pub(super) fn answer_held(&mut self, item: &[u8]) {
        let words = item::split(item).next().unwrap_or_default();
        let command = Command::resolve(&words).expect("it has been dispatched");
        self.answer(|state, reply| state.run_alone(command, &words[command.depth..], reply));
    }

    pub(super) fn run_alone(&mut self, command: &Command, args: &[&[u8]], reply: &mut Reply) {
        match kind_of(command) {
            Some(SessionCommand::Ping) if self.only_listens() && args.len() < 2 => {
                reply.bulks(&[b"pong", args.first().copied().unwrap_or_default()]);
            }
            Some(kind) => {
                if kind == SessionCommand::Client {
                    self.show_usage();
                }
                reply
                    .bounded(|reply| self.client.run((kind, command.name), args, (reply, self.now)))
            }
            None => unreachable!("{} is for the keyspace", command.name),
        }
    }
}
