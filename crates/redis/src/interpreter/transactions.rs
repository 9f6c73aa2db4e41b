//! Running a transaction, which is one item.

use super::prefetch::Prefetcher;
use super::{Halt, Interpreter, MALFORMED};
use crate::budget::{Budget, cost};
use crate::commands::{self, Call, Command, Confirmations, Handler, SessionCommand};
use crate::denials::Context;
use crate::error::{CommandError, Outcome};
use crate::item::{self, Words};
use crate::keyspace::{Access, DbIndex, Watch, WatchState};
use crate::migration;
use crate::program::{Attempt, Progress, Transaction};
use crate::resp::Reply;

/// A reservation belongs to one user, and may be committed after its connection has gone.
const TOO_LARGE: CommandError =
    CommandError::new("ERR a long transaction cannot log in or subscribe, and has changed nothing");

/// Whether the first of `items` is IMPORT NOTE, as in the transactions of an import that follows another server.
fn starts_with_note(items: &[u8]) -> bool {
    let is_note =
        |words: Words<'_>| Command::resolve(&words).is_ok_and(|it| it.name == "import|note");
    item::split(items).next().is_some_and(is_note)
}

impl Interpreter<'_> {
    #[inline(never)]
    pub(super) fn run_transaction(
        &mut self,
        Transaction { watches, items, attempt }: Transaction<'_>,
        reply: &mut Reply,
    ) -> Outcome {
        let budget = self.budget_to_write();
        let mut commands = item::split(watches).chain(item::split(items));
        if budget.is_allowance() && !commands.all(|_| budget.affords(cost::CHANGE)) {
            return self.break_off(Halt::OverAllowance);
        }
        self.admit_all(items, budget)?;
        self.check_watches(watches)?;
        match item::split(watches).map(|watch| self.state_of(&watch)).max() {
            None | Some(WatchState::Unchanged) => {}
            Some(WatchState::InDoubt) if migration::follows_valkey(self.setting.version) => {
                let versions = std::array::from_fn(|db| self.access.db(db as DbIndex).version());
                reply.raw(&Progress::InDoubt(Box::new(versions)).encode());
                return Ok(());
            }
            Some(_) => {
                reply.null_array();
                return Ok(());
            }
        }
        // Any of its commands may find a key reserved.
        reply.hold_back();
        reply.array(item::split(items).count());
        self.set_savepoint();
        self.is_in_transaction = true;
        self.begin_subscribing(attempt.and_then(Attempt::decode));
        let (mut words, mut items, mut prefetcher) = (Words::new(), items, Prefetcher::of(items));
        let (is_followers, mut position) = (starts_with_note(items), 0);
        while self.halt.is_none() && item::take(&mut items, &mut words) {
            prefetcher.look_ahead(|| self.access.db(self.caller.db), items);
            reply.bounded(|reply| {
                match budget.check_allowance().map(|()| self.run_item(&words, reply)) {
                    Ok(Err(error)) if is_followers => self.take_all_back(position, &error),
                    Ok(outcome) => outcome,
                    Err(_) => self.break_off(Halt::OverAllowance),
                }
            });
            position += 1;
        }
        self.is_in_transaction = false;
        self.end_subscribing();
        Ok(())
    }

    /// The offset of an import must never move past a command that has failed.
    #[cold]
    fn take_all_back(&mut self, position: usize, error: &CommandError) -> Outcome {
        let start = format!("IMPORTFAILED {position} ");
        self.break_off(Halt::Failed(CommandError::joining(&[start.as_bytes(), error.text()])))
    }

    /// Admits all of a transaction before any of it runs.
    fn admit_all(&mut self, items: &[u8], budget: &Budget) -> Outcome {
        let first_caller = self.caller;
        let outcome = item::split(items).try_for_each(|words| {
            let command = self.admit(&words, Context::Transaction, budget)?;
            match command.handler {
                Handler::Session(SessionCommand::Auth | SessionCommand::Subscribe)
                    if self.is_on_worker() =>
                {
                    return self.break_off(Halt::Failed(TOO_LARGE));
                }
                Handler::Session(_) => self.follow(command, &words),
                _ => {}
            }
            Ok(())
        });
        self.set_caller(first_caller);
        outcome
    }

    fn follow(&mut self, command: &Command, words: &[&[u8]]) {
        let mut caller = self.caller;
        caller.follow(command, words);
        self.set_caller(caller);
    }

    fn state_of(&self, watch: &[&[u8]]) -> WatchState {
        let (key, setting) = (watch[0], self.setting);
        watch.get(1).copied().and_then(Watch::decode).map_or(WatchState::Changed, |watch| {
            self.access.db(watch.db).state_of(key, watch, setting.now, setting.version)
        })
    }

    /// The session has checked the password.
    #[cold]
    pub(super) fn log_in(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        reply.raw(words.get(2).ok_or(MALFORMED)?);
        self.follow(command, words);
        Ok(())
    }

    #[cold]
    pub(super) fn subscribe_in_transaction(
        &mut self,
        call: Call<'_>,
        reply: &mut Reply,
    ) -> Outcome {
        let (registration, keyspace) = (self.listener.ok_or(MALFORMED)?, self.access.get_mut()?);
        let call = Call { budget: &self.budgets.writes, ..call };
        commands::subscribe(keyspace, registration, call, Confirmations::InReply(reply))
            .or_else(|error| self.on_error(error, call.budget))
    }

    fn begin_subscribing(&mut self, attempt: Option<Attempt>) {
        self.listener = attempt.map(|it| it.registration);
        if let (Some(registration), Access::Write(keyspace)) = (self.listener, &mut self.access) {
            keyspace.events.begin_subscribing(registration);
        }
    }

    fn end_subscribing(&mut self) {
        if let (Some(registration), Access::Write(keyspace), None) =
            (self.listener.take(), &mut self.access, &self.halt)
        {
            let registrations = &mut keyspace.metadata.registrations;
            registrations.renew(registration.server_id, self.setting.now);
            let counts = registrations.subscribers.counts_of(registration);
            keyspace.events.count_subscriptions(registration, counts);
        }
    }
}
