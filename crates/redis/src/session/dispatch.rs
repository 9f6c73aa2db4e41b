//! Where each of a client's commands goes: to the keyspace, into a transaction, or nowhere.

use std::sync::atomic::Ordering::Relaxed;

use super::transaction::{Queue, Watches};
use super::{Hold, Login, State};
use crate::commands::{Command, Handler, SessionCommand};
use crate::error::{CommandError, Outcome};
use crate::item::{self, Words};
use crate::permissions::NO_AUTH;
use crate::resp::{Protocol, Reply};

/// What a command is to a session, unless it is for the keyspace. COMMAND alone is a family.
fn kind_of(command: &Command) -> Option<SessionCommand> {
    match command.handler {
        Handler::Session(kind) => Some(kind),
        Handler::Subcommands(_) => Some(SessionCommand::Command),
        _ => None,
    }
}

impl State {
    fn answer(&mut self, write: impl FnOnce(&mut Self, &mut Reply)) {
        let mut reply = self.client.reply();
        write(self, &mut reply);
        self.pipeline.push_reply(reply);
    }

    pub(super) fn hang_up(&mut self, cause: &dyn std::fmt::Display) {
        self.answer(|_, reply| reply.error(format!("ERR Protocol error: {cause}").as_bytes()));
        self.closing = true;
    }

    pub(super) fn on_command(&mut self, item: &[u8]) {
        let mut words = Words::new();
        item::take(&mut &*item, &mut words);
        let outcome = match Command::resolve(&words) {
            Ok(command) => self.dispatch(command, item, &words),
            Err(error) => Err(self.refuse(words[0], error)),
        };
        if let Err(error) = outcome {
            self.answer(|_, reply| reply.error(error.text()));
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
    fn admit(&self, command: &Command) -> Outcome {
        use SessionCommand::{Auth, Hello, Ping, Quit, Reset, Subscribe};
        match kind_of(command) {
            Some(Quit | Reset) => Ok(()),
            kind if self.client.must_log_in() && !matches!(kind, Some(Auth | Hello)) => {
                Err(NO_AUTH)
            }
            Some(Subscribe) if self.queue.is_some() => {
                Err(CommandError::new("ERR Command not allowed inside a transaction"))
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

    /// In RESP2 a subscriber could not tell a reply from a message.
    fn only_listens(&self) -> bool {
        self.listener.is_some() && self.client.protocol() == Protocol::Resp2
    }

    fn dispatch(&mut self, command: &Command, item: &[u8], words: &[&[u8]]) -> Outcome {
        use SessionCommand::{
            Discard, Exec, Multi, Quit, Reset, Sentinel, Subscribe, Unwatch, Watch,
        };
        let (kind, args) = (kind_of(command), &words[command.depth..]);
        let only_reads = command.is_read_only_script()
            || (self.client.is_read_only && matches!(command.handler, Handler::Script(_)));
        let writes = command.changes_state() && !only_reads;
        if let Err(refusal) = self.admit(command) {
            // A client that was logged out amid a transaction must leave it to log in again.
            if matches!(kind, Some(Exec | Discard)) {
                self.queue = None;
                self.watches = Watches::default();
            }
            self.queue.iter_mut().for_each(|queue| queue.spoiled = true);
            return Err(refusal);
        }
        let status = match (kind, &mut self.queue) {
            (None, None) => {
                match command.may_block(words) {
                    true => self.block(item),
                    false => self.pipeline.push_item(self.client.caller(), item, writes),
                }
                return Ok(());
            }
            (Some(Subscribe), _) => return self.subscribe(item, args),
            (Some(Exec), Some(_)) => return self.exec(),
            (Some(Watch), None) => return self.watch(item, args),
            (Some(Exec), None) => return Err(CommandError::new("ERR EXEC without MULTI")),
            (Some(Discard), None) => return Err(CommandError::new("ERR DISCARD without MULTI")),
            (Some(Multi), Some(_)) => {
                return Err(CommandError::new("ERR MULTI calls can not be nested"));
            }
            (Some(Watch), Some(_)) => {
                return Err(CommandError::new("ERR WATCH inside MULTI is not allowed"));
            }
            (Some(Multi), None) => {
                self.queue = Some(Queue::default());
                "OK"
            }
            (Some(Discard), Some(_)) | (Some(Unwatch), None) => {
                (self.queue, self.watches) = Default::default();
                "OK"
            }
            (Some(Reset), _) => {
                (self.queue, self.watches, self.listener) = Default::default();
                self.client.mailbox.mail().take_messages();
                self.client.reset();
                "RESET"
            }
            (Some(Quit), _) => {
                self.closing = true;
                "OK"
            }
            (_, Some(queue)) => {
                queue
                    .push(item, &self.watches, self.client.server.item_limit())
                    .inspect_err(|_| queue.spoiled = true)?;
                queue.writes |= writes;
                queue.has_session_commands |= kind.is_some();
                "QUEUED"
            }
            (Some(kind), None)
                if self.client.verdict.is_none() && Login::within(kind, args).is_some() =>
            {
                self.hold = Some(Hold::Login(item.to_vec()));
                return Ok(());
            }
            (Some(Sentinel), None) => {
                self.client.server.has_sentinel_clients.store(true, Relaxed);
                let item = self.echo(command, args);
                self.pipeline.push_alone(self.client.caller(), &item, false);
                self.hold = Some(Hold::Sentinel);
                return Ok(());
            }
            (Some(_), None) => {
                self.answer(|state, reply| state.run_alone(command, args, reply));
                return Ok(());
            }
        };
        self.answer(|_, reply| reply.status(status));
        Ok(())
    }

    fn run_alone(&mut self, command: &Command, args: &[&[u8]], reply: &mut Reply) {
        match kind_of(command) {
            Some(SessionCommand::Ping) if self.only_listens() && args.len() < 2 => {
                reply.bulks(&[b"pong", args.first().copied().unwrap_or_default()]);
            }
            Some(kind) => reply
                .bounded(|reply| self.client.run((kind, command.name), args, (reply, self.now))),
            None => unreachable!("{} is for the keyspace", command.name),
        }
    }

    /// Runs a command here, and returns the item with which the keyspace gives its reply.
    fn echo(&mut self, command: &Command, args: &[&[u8]]) -> Vec<u8> {
        let mut reply = self.client.reply();
        self.run_alone(command, args, &mut reply);
        item::encode(&[&b"ECHO"[..], &reply.into_bytes()])
    }

    fn watch(&mut self, item: &[u8], keys: &[&[u8]]) -> Outcome {
        self.watches.check_room(keys, self.client.server.item_limit())?;
        self.pipeline.push_alone(self.client.caller(), item, false);
        self.hold = Some(Hold::Watch(item.to_vec()));
        Ok(())
    }

    fn exec(&mut self) -> Outcome {
        let (queue, watches) =
            (self.queue.take().unwrap_or_default(), std::mem::take(&mut self.watches));
        if queue.spoiled {
            let refusal = "EXECABORT Transaction discarded because of previous errors.";
            return Err(CommandError::new(refusal));
        }
        if watches.broken {
            self.answer(|_, reply| reply.null_array());
            return Ok(());
        }
        let caller = self.client.caller();
        if queue.has_session_commands {
            self.client.begin_tentative();
            let items = self
                .answer_session_commands(&queue.items, &watches)
                .inspect_err(|_| self.client.end_tentative(false))?;
            self.pipeline.push_alone(caller, &watches.guard(&items), queue.writes);
            self.hold = Some(Hold::Exec);
        } else {
            self.pipeline.push_item(caller, &watches.guard(&queue.items), queue.writes);
            self.pipeline.end_program();
        }
        Ok(())
    }

    /// Runs a transaction's session commands here, and puts their replies in their place.
    fn answer_session_commands(
        &mut self,
        items: &[u8],
        watches: &Watches,
    ) -> Result<Vec<u8>, CommandError> {
        let mut answered = Queue::default();
        for words in item::split(items) {
            let command = Command::resolve(&words)?;
            let echo = kind_of(command).map(|_| self.echo(command, &words[command.depth..]));
            // The keyspace must change its database too.
            let item = echo.filter(|_| kind_of(command) != Some(SessionCommand::Select));
            answered.push(
                &item.unwrap_or_else(|| item::encode(&words)),
                watches,
                self.client.server.item_limit(),
            )?;
        }
        Ok(answered.items)
    }
}
