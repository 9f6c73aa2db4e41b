//! Commands that subscribe or may block.

use std::cell::Cell;

use super::{Interpreter, MALFORMED};
use crate::commands::{self, Command, Confirmations, Handler, SessionCommand};
use crate::denials::Context;
use crate::error::{CommandError, Outcome};
use crate::keyspace::registrations::{Turn, Wait, Waiters};
use crate::program::{Attempt, Progress};
use crate::registration::Registration;
use crate::resp::Reply;
use crate::share::Share;

/// A command with no more words than this has not left its allowance for their number.
const ORDINARY_WORDS_MAX: usize = 1024;

impl Interpreter<'_> {
    pub(super) fn run_attempt(
        &mut self,
        Attempt { registration, is_last }: Attempt,
        words: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        // No worker could subscribe or wait, so matching its rights must not take from the allowance.
        let command = self.admit(words, Context::Alone, &self.budgets.others);
        let (db, now) = (self.caller.db, self.setting.now);
        let budget = self.budget_to_write();
        if self.is_on_worker() {
            return self.run_attempt_on_worker(registration, command?, words, reply);
        }
        if let Ok(command @ Command { handler: Handler::Session(SessionCommand::Subscribe), .. }) =
            command
        {
            let (call, keyspace) = (self.call(command, words, budget), self.access.get_mut()?);
            commands::subscribe(keyspace, registration, call, Confirmations::ByMail)?;
            keyspace.metadata.registrations.renew(registration.server_id, now);
            let counts = keyspace.metadata.registrations.subscribers.counts_of(registration);
            reply.raw(&Progress::Listening(counts).encode());
            return Ok(());
        }
        let is_read_only = self.setting.policy.is_read_only(self.caller.user);
        let share = Share::of(is_read_only, self.setting.version);
        // The command borrows the keyspace, and its turn the queues.
        let waiters = std::mem::take(&mut self.access.get_mut()?.metadata.registrations.waiters);
        let (turn, start) =
            (Turn { waiters: &waiters, registration, db, wait: Cell::new(None) }, reply.len());
        let outcome = command.and_then(|command| match command.is_blocking {
            true => {
                self.run_command(command, words, (budget, Some(&turn)), reply).map(|()| command)
            }
            false => Err(MALFORMED),
        });
        let (wait, registrations) =
            (turn.wait.into_inner(), &mut self.access.get_mut()?.metadata.registrations);
        registrations.waiters = waiters;
        let Some(Wait { wants, timeout, retry }) = wait.filter(|_| !is_last) else {
            registrations.waiters.leave(registration);
            outcome?
                .keys
                .among(words)
                .into_iter()
                .for_each(|key| registrations.waiters.mark_ready(key));
            return Ok(());
        };
        // Nothing could wake a proxy's client, which polls.
        if registration.server_id != 0 {
            registrations.waiters.join(registration, db, wants, share)?;
            registrations.renew(registration.server_id, now);
        }
        reply.truncate(start);
        reply.raw(&Progress::Waiting { timeout, retry }.encode());
        Ok(())
    }

    /// A worker cannot wait. The command is here because it has found much to take, or because it names very many
    /// keys. If what it had found has gone since, it ends as if its time were up.
    fn run_attempt_on_worker(
        &mut self,
        registration: Registration,
        command: &Command,
        words: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        let (waiters, db) = (&Waiters::default(), self.caller.db);
        let turn = Turn { waiters, registration, db, wait: Cell::new(None) };
        self.run_command(command, words, (self.budget_to_write(), Some(&turn)), reply)?;
        let refusal = CommandError::new("ERR a command cannot wait for so many keys at once");
        let has_many_keys = words.len() > ORDINARY_WORDS_MAX;
        turn.wait.into_inner().filter(|_| has_many_keys).map_or(Ok(()), |_| Err(refusal))
    }
}
