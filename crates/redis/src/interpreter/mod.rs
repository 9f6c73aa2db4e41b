//! Runs a program on the keyspace, an item at a time. An item runs whole, or is broken off and leaves nothing.

mod attempts;
mod claims;
mod conflicts;
mod notices;
mod prefetch;
mod rights;
mod scripts;
mod transactions;

use hedgerow_machine::memory::{Gathered, is_work_refused};
use hedgerow_machine::{Cancellation, Version};

pub(crate) use self::claims::claim_of;
pub(crate) use self::conflicts::Confinement;
use self::prefetch::Prefetcher;
use crate::budget::{Budget, cost};
use crate::commands::{self, Call, Command, Handler, Keys, SessionCommand};
use crate::denials::{Context, Refusal};
use crate::error::{CommandError, Outcome};
use crate::gauges::Lookups;
use crate::item::{self, Words};
use crate::keyspace::registrations::Turn;
use crate::keyspace::{Access, Database, Keyspace, Millis, Watch};
use crate::migration;
use crate::permissions::Policy;
use crate::program::{self, Attempt, Caller, Form, Progress};
use crate::random::Random;
use crate::rdb::Dataset;
use crate::registration::Registration;
use crate::resp::Reply;
use crate::slow_commands::TIME_LIMIT;
use crate::steps::Cause;
use crate::users::{User, Users};

pub(crate) const MALFORMED: CommandError =
    CommandError::new("ERR no session would send this request");

/// A few bytes can rewrite a whole piece of a string, and no checkpoint can come amid a program.
const WRITTEN_BYTES_MAX: usize = 512 << 20;

/// The most memory that the changes of one item may take on a worker, together with its reply. The longest string
/// fits, with what it takes to keep its pieces.
pub(crate) const CHANGED_BYTES_MAX: usize = crate::STRING_BYTES_MAX + (32 << 20);
pub(crate) const TOO_MANY_CHANGES: CommandError = CommandError::new(
    "OOM the command would change and return over 512 MiB, and has changed nothing",
);

/// A worker builds what reads would add to a program's replies beyond this.
const INLINE_REPLY_BYTES_MAX: usize = 4 << 20;

/// A longer program is interrupted after this many items, since its reads may take nothing of its allowance.
const INLINE_ITEMS_MAX: usize = 1024;

/// The words of a longer command are taken from the allowance.
const FREE_WORDS: usize = 8;

/// Where a program runs, and so how long its items may take.
#[derive(Clone, Copy)]
pub(crate) enum Pace<'a> {
    /// On the thread that votes, within the allowance.
    Inline,
    /// On the caller's thread, with no worker to turn to. That is how the logs of version 1 are replayed.
    ToTheEnd,
    /// On a clone, until it is cancelled.
    OnWorker(&'a Cancellation),
}

/// What stays the same while a program runs.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    pub(crate) policy: Policy<'a>,
    pub(crate) now: Millis,
    pub(crate) version: Version,
    pub(crate) pace: Pace<'a>,
    /// As in the program's [`Sending`](crate::program::Sending).
    pub(crate) kept_since: Option<Millis>,
}

/// Why an item has been broken off.
pub(crate) enum Halt {
    OverAllowance,
    /// Its session must see to it.
    Stop(Cause),
    /// This is its reply.
    Failed(CommandError),
}

impl Halt {
    /// What its session is told, where nothing better can be done about it.
    pub(crate) fn cause(self) -> Cause {
        match self {
            Self::Stop(cause) => cause,
            Self::OverAllowance | Self::Failed(_) => Cause::Interrupted,
        }
    }
}

/// A large read in a logged program. Only one member runs it, so it must not decide whether the writes behind
/// it run. A worker answers it from a clone instead.
pub(crate) struct LateRead {
    /// Where its reply belongs among the others.
    pub(crate) offset: usize,
    /// A clone of the one database that it reads.
    pub(crate) database: Database,
    pub(crate) caller: Caller,
    pub(crate) item: Vec<u8>,
}

impl LateRead {
    /// About the memory that it holds.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.item.len()
    }
}

/// How far a program has come.
pub(crate) struct Run<'i> {
    /// How many items have their replies.
    pub(crate) done: usize,
    /// The others, if any, and why the first of them has not run.
    pub(crate) rest: &'i [u8],
    pub(crate) halt: Option<Halt>,
    pub(crate) late_reads: Vec<LateRead>,
}

/// Only the member that replies runs a command's reads. So they have a budget of their own, and
/// cannot decide whether a write runs.
struct Budgets {
    reads: Budget,
    /// Inline, it starts again with each item.
    writes: Budget,
    /// For the commands that no worker could take over.
    others: Budget,
    /// For the reads of a logged program that concern no database, and are not left to a worker either.
    other_reads: Budget,
}

impl Budgets {
    fn new(Setting { pace, version, .. }: Setting<'_>, allowance: usize) -> Self {
        let budget = || match pace {
            Pace::Inline => Budget::allowance(allowance, version),
            Pace::ToTheEnd => Budget::limit(version),
            Pace::OnWorker(cancellation) => Budget::for_command_on_worker(cancellation, version),
        };
        let (others, other_reads) = (Budget::limit(version), Budget::limit(version));
        Self { reads: budget(), writes: budget(), others, other_reads }
    }
}

/// One run of one program.
struct Interpreter<'a> {
    access: Access<'a>,
    setting: Setting<'a>,
    caller: Caller,
    /// The caller's, unless it must log in.
    user: Option<&'a User>,
    budgets: &'a Budgets,
    random: Random,
    date_offset: Millis,
    /// Only for the item of a reservation.
    confinement: Option<&'a mut Confinement>,
    is_in_transaction: bool,
    /// Who subscribes in that transaction.
    listener: Option<Registration>,
    is_in_script: bool,
    is_attempt: bool,
    written_bytes: usize,
    /// What the changes of a reservation's item take.
    changes_memory: Gathered,
    /// Set once the item is being broken off.
    halt: Option<Halt>,
    late_reads: Vec<LateRead>,
    /// Those of the reads that this member has answered.
    lookups: Lookups,
    refusals: Vec<Refusal>,
}

/// Runs items until one is broken off, and adds their replies to `reply`.
pub(crate) fn run<'i>(
    access: Access<'_>,
    setting: Setting<'_>,
    confinement: Option<&mut Confinement>,
    caller: Caller,
    items: &'i [u8],
    reply: &mut Reply,
) -> Run<'i> {
    let allowance = match &access {
        // What no worker can do must not be sent to one for what others have written.
        Access::Write(keyspace) if !program::must_run_inline(items) => {
            keyspace.allowance_in_batch()
        }
        access => access.get().slices.allowance,
    };
    let budgets = &Budgets::new(setting, allowance);
    let follower =
        access.get().metadata.follower.as_ref().filter(|it| it.connection == caller.connection);
    let skew = follower.map_or(0, |it| it.skew);
    Interpreter {
        date_offset: (access.get().environment.date_offset_micros / 1000).saturating_add(skew),
        access,
        setting,
        caller,
        user: setting.policy.user(caller.user).ok(),
        budgets,
        random: Random::default().with(setting.now as u64).with(caller.salt.into()),
        confinement,
        is_in_transaction: false,
        listener: None,
        is_in_script: false,
        is_attempt: program::is_attempt(items),
        written_bytes: 0,
        changes_memory: Gathered::default(),
        halt: None,
        late_reads: Vec::new(),
        lookups: Lookups::default(),
        refusals: Vec::new(),
    }
    .run_program(items, reply)
}

impl<'p> Interpreter<'p> {
    fn keyspace(&self) -> &Keyspace {
        self.access.get()
    }

    fn set_caller(&mut self, caller: Caller) {
        self.caller = caller;
        self.user = self.setting.policy.user(caller.user).ok();
    }

    fn is_on_worker(&self) -> bool {
        matches!(self.setting.pace, Pace::OnWorker(_))
    }

    /// Whether every member runs this program now, and has an allowance for it.
    fn is_logged_inline(&self) -> bool {
        matches!((&self.access, self.setting.pace), (Access::Write(_), Pace::Inline))
    }

    /// A query has one budget for all of its program.
    fn budget_to_write(&self) -> &'p Budget {
        match self.access {
            Access::Read(_) => &self.budgets.reads,
            Access::Write(_) => &self.budgets.writes,
        }
    }

    /// The first reason stands.
    fn break_off(&mut self, halt: Halt) -> Outcome {
        self.halt.get_or_insert(halt);
        Err(CommandError::HALTED)
    }

    fn run_program<'i>(mut self, mut items: &'i [u8], reply: &mut Reply) -> Run<'i> {
        let (mut words, mut prefetcher) = (Words::new(), Prefetcher::of(items));
        reply.expect_bytes(items.len() / 2);
        let (mut done, mut rest, mut steps, mut halt) = (0, items, 0, None);
        let (writes, others) = (&self.budgets.writes, &self.budgets.others);
        while item::take(&mut items, &mut words) {
            prefetcher.look_ahead(|| self.access.db(self.caller.db), items);
            if self.is_logged_inline() {
                steps += writes.spent();
                writes.restart();
            }
            let has_had_its_share = steps + others.spent() > self.keyspace().slices.allowance
                || matches!(self.setting.pace, Pace::Inline if done == INLINE_ITEMS_MAX)
                || matches!(self.setting.pace, Pace::OnWorker(it) if done > 0 && it.is_cancelled());
            halt = match has_had_its_share {
                true => Some(Halt::Stop(Cause::Interrupted)),
                false => self.run_whole(&words, reply),
            };
            if halt.is_some() {
                break;
            }
            (done, rest) = (done + 1, items);
            self.end_item();
        }
        self.keyspace().lookups.add(self.lookups);
        if !self.refusals.is_empty() {
            self.report_refusals();
        }
        Run { done, rest, halt, late_reads: self.late_reads }
    }

    /// Returns why the item has no reply, if it has none.
    #[inline]
    fn run_whole(&mut self, words: &[&[u8]], reply: &mut Reply) -> Option<Halt> {
        let (start, caller, late_reads) = (reply.len(), self.caller, self.late_reads.len());
        let refusals = self.refusals.len();
        reply.bounded(|reply| self.run_item(words, reply));
        if let Access::Write(keyspace) = &mut self.access
            && keyspace.has_savepoint()
        {
            if self.halt.is_some() { keyspace.roll_back() } else { keyspace.release_savepoint() }
        }
        if self.is_on_worker() && is_work_refused() {
            self.halt = Some(Halt::Failed(CommandError::OUT_OF_MEMORY));
        }
        let halt = self.halt.take()?;
        reply.truncate(start);
        self.set_caller(caller);
        self.late_reads.truncate(late_reads);
        self.refusals.truncate(refusals);
        match halt {
            // A worker's clone is thrown away instead of rolled back, so its caller must know.
            Halt::Failed(error) if self.confinement.is_none() => {
                reply.error(error.text());
                None
            }
            halt => Some(halt),
        }
    }

    /// It must come before the first change of an item that can be broken off after it.
    fn set_savepoint(&mut self) {
        let is_needed =
            !self.is_on_worker() && migration::undoes_stopped_scripts(self.setting.version);
        if let Access::Write(keyspace) = &mut self.access
            && is_needed
        {
            keyspace.set_savepoint();
        }
    }

    fn run_item(&mut self, words: &[&[u8]], reply: &mut Reply) -> Outcome {
        let command = match Form::of(words) {
            _ if self.is_in_transaction => Command::resolve_at(words, self.setting.version)?,
            Form::Transaction(transaction) => return self.run_transaction(transaction, reply),
            Form::Visit { attempt, item } => {
                let (attempt, words) = (Attempt::decode(attempt), item::split(item).next());
                return self.run_attempt(
                    attempt.ok_or(MALFORMED)?,
                    &words.ok_or(MALFORMED)?,
                    reply,
                );
            }
            Form::Upload { outline } if self.is_logged_inline() => {
                let words = item::split(outline).next().ok_or(MALFORMED)?;
                self.admit(&words, Context::Alone, self.budget_to_write())?;
                return self.break_off(Halt::OverAllowance);
            }
            _ => self.admit(words, Context::Alone, self.budget_to_write())?,
        };
        self.notify_of_misses(command, words)?;
        let budget = match (command.changes_state(), self.is_logged_inline()) {
            (true, true) if command.changes_more_than_keys() => &self.budgets.others,
            (true, _) => self.budget_to_write(),
            (false, true) if matches!(command.handler, Handler::Read(_)) => {
                return self.run_logged_read(command, words, reply);
            }
            (false, true) => &self.budgets.other_reads,
            (false, false) => &self.budgets.reads,
        };
        self.run_command(command, words, (budget, None), reply)
    }

    #[inline(always)]
    fn call<'a>(&mut self, command: &Command, words: &'a [&'a [u8]], budget: &'a Budget) -> Call<'a>
    where
        'p: 'a,
    {
        let (name, args, db) = (command.name, &words[command.depth..], self.caller.db);
        let Setting { now, version, .. } = self.setting;
        self.random.next();
        Call {
            name,
            args,
            now,
            date_offset: self.date_offset,
            version,
            user: self.user.unwrap_or_else(|| Users::anybody()),
            db,
            budget,
            random: self.random.with(self.access.db(db).version()),
            turn: None,
        }
    }

    /// Only the member that replies runs it. So whatever it takes, it must never break the item off.
    #[inline(never)]
    fn run_logged_read(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        self.check_command(command, words)?;
        let (budget, start) = (&self.budgets.reads, reply.len());
        let call = self.call(command, words, budget);
        match reply
            .within(INLINE_REPLY_BYTES_MAX, |reply| self.dispatch(command, words, call, reply))
        {
            Some(outcome) if outcome.is_ok() || !budget.is_spent() => outcome,
            _ => {
                reply.truncate(start);
                let (database, item) =
                    (self.access.db(call.db).clone_to_read(), item::encode(words));
                self.late_reads.push(LateRead {
                    offset: start,
                    database,
                    caller: self.caller,
                    item,
                });
                Ok(())
            }
        }
    }

    #[inline]
    fn run_command(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        (mut budget, turn): (&Budget, Option<&Turn<'_>>),
        reply: &mut Reply,
    ) -> Outcome {
        self.check_command(command, words)?;
        if self.is_on_worker() {
            // The members will run these again, so together they must be short.
            let is_run_again = command.changes_more_than_keys();
            budget = if is_run_again { &self.budgets.others } else { &self.budgets.writes };
            self.budgets.writes.restart();
        }
        let call = Call { turn, ..self.call(command, words, budget) };
        let is_read = matches!(command.handler, Handler::Read(_) | Handler::ReadAll(_));
        let outcome = match is_read && budget.is_allowance() && turn.is_none() {
            true => reply
                .within(INLINE_REPLY_BYTES_MAX, |reply| self.dispatch(command, words, call, reply)),
            false => Some(self.dispatch(command, words, call, reply)),
        };
        match outcome {
            Some(Ok(())) if self.confinement.is_some() => self.note_change(command, words),
            Some(Ok(())) => Ok(()),
            Some(Err(error)) => self.on_error(error, budget),
            None => self.break_off(Halt::OverAllowance),
        }
    }

    /// Breaks the item off if that is why a command has failed.
    #[cold]
    fn on_error(&mut self, error: CommandError, budget: &Budget) -> Outcome {
        let is_query = matches!(self.access, Access::Read(_));
        let is_cancelled = matches!(self.setting.pace, Pace::OnWorker(it) if it.is_cancelled());
        if is_query && error == CommandError::MUST_BE_LOGGED {
            self.break_off(Halt::Stop(Cause::MustBeLogged))
        } else if budget.is_allowance() && budget.is_spent() {
            self.break_off(Halt::OverAllowance)
        } else if is_cancelled && !self.is_in_script {
            self.break_off(Halt::Failed(TIME_LIMIT))
        } else {
            Err(error)
        }
    }

    /// Keeps what a worker must hand over, within its limit.
    #[cold]
    fn note_change(&mut self, command: &Command, words: &[&[u8]]) -> Outcome {
        let Some(confinement) = self.confinement.as_mut().filter(|_| command.changes_state())
        else {
            return Ok(());
        };
        confinement.note(command, words);
        self.check_changed_bytes()
    }

    fn check_changed_bytes(&mut self) -> Outcome {
        let Some(confinement) = &self.confinement else { return Ok(()) };
        let bytes = confinement.deferred_bytes + self.access.get().changed_bytes();
        // The command has ended, and the changes will be held once more as pieces.
        self.budgets.writes.restart();
        if !self.changes_memory.reach(2 * bytes) {
            return self.break_off(Halt::Failed(CommandError::OUT_OF_MEMORY));
        }
        if bytes > CHANGED_BYTES_MAX {
            return self.break_off(Halt::Failed(TOO_MANY_CHANGES));
        }
        Ok(())
    }

    #[inline]
    fn dispatch(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        call: Call<'_>,
        reply: &mut Reply,
    ) -> Outcome {
        let is_skipped = !reply.is_wanted() && call.turn.is_none() && !command.changes_state();
        if words.len() > FREE_WORDS
            && !is_skipped
            && !matches!(command.handler, Handler::Session(_))
        {
            call.budget.pay_ahead(words.len(), cost::LOOKUP)?;
        }
        let db = self.access.db(call.db);
        if db.has_lost_keys() {
            command.check_keys_not_lost(words, db)?;
        }
        match command.handler {
            Handler::Write(write) => {
                self.change(command, words, call, |it| write(it.db_mut(call.db), call, reply))?
            }
            Handler::WriteAll(write) => {
                self.change(command, words, call, |it| write(it, call, reply))?
            }
            Handler::Caching { read, refresh } => match self.access {
                Access::Read(_) => read(self.access.db(call.db), call, reply)?,
                Access::Write(_) => self
                    .change(command, words, call, |it| refresh(it.db_mut(call.db), call, reply))?,
            },
            Handler::Script(find) => {
                self.set_savepoint();
                let invocation = find(&mut self.access, call)?;
                self.run_script(&invocation, call, reply)?;
            }
            Handler::Session(SessionCommand::Select) => {
                self.caller.db = commands::database(call.args[0])?;
                reply.ok();
            }
            Handler::Session(SessionCommand::Auth) if self.is_in_transaction => {
                self.log_in(command, words, reply)?
            }
            Handler::Session(SessionCommand::Subscribe) if self.is_in_transaction => {
                self.subscribe_in_transaction(call, reply)?
            }
            _ if is_skipped => {}
            Handler::Read(read) => {
                let before = Lookups::so_far();
                let outcome = read(self.access.db(call.db), call, reply);
                self.lookups.add_since(before);
                outcome?
            }
            Handler::ReadAll(read) => read(self.keyspace(), call, reply)?,
            Handler::Session(SessionCommand::Echo) => reply.raw(call.args[0]),
            Handler::Session(SessionCommand::Config) => {
                reply.raw(&Progress::Settings(self.keyspace().metadata.settings).encode())
            }
            Handler::Session(SessionCommand::Watch) => {
                let db = self.access.db(call.db);
                let watch = |key: &&[u8]| Watch {
                    db: call.db,
                    version: db.version(),
                    existed: db.get(key, call.now).is_some(),
                };
                reply.raw(&Progress::Watching(call.args.iter().map(watch).collect()).encode());
            }
            Handler::Session(SessionCommand::Sync) => self.hand_over_data(call, reply)?,
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    /// Leaves a clone of all data in the outlet of the connection that has sent SYNC.
    #[cold]
    fn hand_over_data(&self, call: Call<'_>, reply: &mut Reply) -> Outcome {
        let outlet = self.keyspace().slow_commands.outlet_of(self.caller.connection);
        let outlet = outlet
            .ok_or(CommandError::new("ERR a proxy has no data to send; use `hedgerow export`"))?;
        outlet.set_dataset(Dataset::of(self.keyspace(), call.now));
        reply.ok();
        Ok(())
    }

    fn change(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        Call { db, budget, .. }: Call<'_>,
        write: impl FnOnce(&mut Keyspace) -> Outcome,
    ) -> Outcome {
        if self.written_bytes > WRITTEN_BYTES_MAX {
            return Err(CommandError::new(
                "OOM this transaction or pipeline has rewritten over 512 MiB",
            ));
        }
        let keyspace = self.access.get_mut()?;
        let outcome = write(keyspace);
        match (command.keys, &mut keyspace.metadata.registrations.waiters) {
            (_, waiters) if waiters.is_empty() => {}
            (Keys::Whole, waiters) => waiters.mark_all_ready(),
            (keys, waiters) => {
                keys.among(words).into_iter().for_each(|key| waiters.mark_ready(key))
            }
        }
        let databases = match command.handler {
            Handler::Write(_) | Handler::Caching { .. } => {
                std::slice::from_mut(keyspace.db_mut(db))
            }
            _ => &mut keyspace.databases[..],
        };
        let written: usize =
            databases.iter_mut().map(|it| std::mem::take(&mut it.written_bytes)).sum();
        let has_notices = databases.iter().any(|it| !it.notices.list.is_empty());
        if self.confinement.is_none() {
            keyspace.batch_written_bytes += written;
            self.written_bytes += written;
            // It has been done, so only what follows is refused.
            _ = budget.pay_ahead(written / cost::BYTES_PER_STEP, outcome.is_ok().into());
        }
        if has_notices {
            self.pass_notices_on();
        }
        outcome
    }
}
