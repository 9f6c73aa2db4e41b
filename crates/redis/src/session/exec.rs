//! Sending WATCH and EXEC. The session runs its own commands of a transaction first, and undoes them if that fails.

use super::dispatch::{echo_of, item_for_users, kind_of};
use super::transaction::{Queue, SentTransaction};
use super::{Hold, Login, State};
use crate::commands::{Command, SessionCommand};
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::program::{self, Attempt, Progress};

impl State {
    pub(super) fn watch(&mut self, item: &[u8], keys: &[&[u8]]) -> Outcome {
        self.watches.check_room(keys, self.client.server.item_limit())?;
        self.watches.follow(&self.client.server.registry, self.client.db(), keys);
        self.pipeline.push_alone(self.client.caller(), item, false);
        self.hold = Some(Hold::Watch(item.to_vec()));
        Ok(())
    }

    pub(super) fn exec(&mut self, command: &Command) -> Outcome {
        let (queue, watches) =
            (self.queue.take().unwrap_or_default(), std::mem::take(&mut self.watches));
        if queue.spoiled {
            let refusal = "EXECABORT Transaction discarded because of previous errors.";
            return Err(CommandError::new(refusal));
        }
        if watches.broken {
            self.pipeline.observer.count_own(command, None);
            self.answer(|_, reply| reply.null_array());
            return Ok(());
        }
        let (caller, writes) = (self.client.caller(), queue.writes);
        if queue.has_session_commands || watches.has_absent_keys() {
            self.client.begin_tentative();
            let mut sent = SentTransaction {
                caller,
                items: Vec::new(),
                watches,
                writes,
                attempt: None,
                logs_in: !queue.verdicts.is_empty(),
                doubts: 0,
            };
            self.answer_session_commands(queue, &mut sent)
                .inspect_err(|_| self.end_transaction(&sent, false))?;
            self.pipeline.observer.count_own(command, None);
            self.send_transaction(sent.into());
            return Ok(());
        }
        if self.client.notes_reads() {
            for words in item::split(&queue.items) {
                self.client.note_reads(Command::resolve(&words)?, &words);
            }
        }
        let item = watches.guard(&queue.items, None);
        self.pipeline.push_command(caller, &item, command.name, writes, self.now);
        self.pipeline.end_program();
        Ok(())
    }

    fn send_transaction(&mut self, sent: Box<SentTransaction>) {
        self.pipeline.push_alone(sent.caller, &sent.item(), sent.writes);
        self.hold = Some(Hold::Exec(sent));
    }

    /// Returns whether `reply` is for the client.
    pub(super) fn on_transaction(
        &mut self,
        mut sent: Box<SentTransaction>,
        reply: Option<&[u8]>,
    ) -> bool {
        let Some(Progress::InDoubt(versions)) = reply.and_then(Progress::decode) else {
            if reply.is_none() && sent.attempt.is_some() {
                self.forget_subscriptions();
            }
            let has_run = reply.is_some_and(|it| it.starts_with(b"*") && it != b"*-1\r\n");
            self.end_transaction(&sent, has_run);
            self.closing |= self.client.has_killed_itself;
            return true;
        };
        if sent.overcome_doubt(&versions) {
            self.send_transaction(sent);
        } else {
            self.end_transaction(&sent, false);
            self.answer(|_, reply| reply.null_array());
        }
        false
    }

    fn end_transaction(&mut self, sent: &SentTransaction, has_run: bool) {
        self.client.end_tentative(has_run);
        if sent.attempt.is_some() {
            self.on_subscribing_transaction(if has_run { &sent.items } else { &[] });
        }
    }

    /// Runs a transaction's session commands here, and gives `sent` the items with their replies in their place.
    fn answer_session_commands(&mut self, queue: Queue, sent: &mut SentTransaction) -> Outcome {
        let (mut answered, mut verdicts) = (Queue::default(), queue.verdicts.into_iter());
        for words in item::split(&queue.items) {
            let command = Command::resolve(&words)?;
            let (kind, args) = (kind_of(command), &words[command.depth..]);
            self.client.note_reads(command, &words);
            if let Some(kind) = kind {
                // Its user's rights may have changed since it was queued.
                self.client.permit(command, &words, Some(self.client.db()), self.now)?;
                self.client.verdict = Login::within(kind, args).and_then(|_| verdicts.next());
            }
            let item = self.item_in_transaction(command, &words, &mut sent.attempt);
            self.client.verdict = None;
            let item = item.unwrap_or_else(|error| {
                let mut reply = self.client.reply();
                reply.error(error.text());
                echo_of(&reply.into_bytes())
            });
            answered.push(&item, &sent.watches, self.client.server.item_limit())?;
        }
        sent.items = answered.items;
        Ok(())
    }

    /// What the keyspace gets in the place of one command.
    fn item_in_transaction(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        attempt: &mut Option<Attempt>,
    ) -> Result<Vec<u8>, CommandError> {
        match kind_of(command) {
            Some(SessionCommand::Subscribe) => {
                *attempt = Some(self.attempt_in_transaction(command)?);
                Ok(item::encode(words))
            }
            Some(kind) => {
                let (user_before, mut reply) = (self.client.user(), self.client.reply());
                self.run_alone(command, &words[command.depth..], &mut reply);
                Ok(match self.client.user() {
                    // The keyspace must change its database too.
                    _ if kind == SessionCommand::Select => item::encode(words),
                    user if user != user_before => program::login_item(user, &reply.into_bytes()),
                    _ => echo_of(&reply.into_bytes()),
                })
            }
            None if command.is_config_set() => {
                Ok(self.item_for_settings(command, words)?.unwrap_or(echo_of(b"+OK\r\n")))
            }
            None if command.may_administer() => item_for_users(words),
            None => Ok(item::encode(words)),
        }
    }
}
