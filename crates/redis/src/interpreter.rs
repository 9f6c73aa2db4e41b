//! Runs a program on the keyspace.

use std::cell::Cell;

use hedgerow_machine::Version;

use crate::budget::Budget;
use crate::commands::{self, Call, Command, Effect, Handler, Keys, SessionCommand};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Keyspace, Millis};
use crate::library::{Flags, Invocation};
use crate::lua;
use crate::permissions::Policy;
use crate::program::{self, Attempt, Caller, Progress, Watch, Words};
use crate::random::Random;
use crate::registrations::{Turn, Wait};
use crate::resp::Reply;
use crate::share::Share;

pub(crate) const MALFORMED: CommandError =
    CommandError::new("ERR no session would send this request");

/// A few bytes can rewrite a whole piece of a string, and no checkpoint can come amid a program.
const WRITTEN_BYTES_MAX: usize = 512 << 20;

/// The keys and members of this many items at a time are fetched from memory together.
const PREFETCHED_ITEMS: usize = 32;
const PREFETCHED_KEY_BYTES_MAX: usize = 256;

/// Commands and queries share one interpreter, which may write only for a command.
pub(crate) enum Access<'a> {
    Read(&'a Keyspace),
    Write(&'a mut Keyspace),
}

/// Only the member that replies runs a command's reads. So they have a budget of their own, and
/// cannot decide whether a write runs.
#[derive(Default)]
struct Budgets {
    reads: Budget,
    writes: Budget,
}

/// One run of one program.
struct Interpreter<'a> {
    access: Access<'a>,
    caller: Caller,
    now: Millis,
    version: Version,
    policy: Policy<'a>,
    budgets: &'a Budgets,
    random: Random,
    in_transaction: bool,
    written_bytes: usize,
}

pub(crate) fn run(
    access: Access<'_>,
    caller: Caller,
    items: &[u8],
    policy: Policy<'_>,
    now: Millis,
    version: Version,
    wants_reply: bool,
) -> Vec<u8> {
    let mut reply = Reply::new(caller.protocol, wants_reply);
    if let Access::Write(keyspace) = &access {
        reply.bytes_before = keyspace.batch_reply_bytes;
    }
    let (budgets, random) =
        (&Budgets::default(), Random::default().with(now as u64).with(caller.salt.into()));
    Interpreter {
        access,
        caller,
        now,
        version,
        policy,
        budgets,
        random,
        in_transaction: false,
        written_bytes: 0,
    }
    .run_items(items, &mut reply);
    reply.into_bytes()
}

/// A wrong guess costs only time.
fn likely_member<'a>(words: &[&'a [u8]]) -> Option<&'a [u8]> {
    let at = match words[0].first_chunk()?.map(|letter| letter.to_ascii_lowercase()) {
        [b'z', b'a', b'd'] | [b'z', b'i', b'n'] => 3,
        [b'h' | b'z', ..] | [b's', b'a', b'd'] | [b's', b'r', b'e'] | [b's', b'i', b's'] => 2,
        _ => return None,
    };
    words.get(at).copied()
}

impl<'p> Interpreter<'p> {
    fn keyspace(&self) -> &Keyspace {
        match &self.access {
            Access::Read(keyspace) => keyspace,
            Access::Write(keyspace) => keyspace,
        }
    }

    fn keyspace_mut(&mut self) -> Result<&mut Keyspace, CommandError> {
        if let Access::Write(keyspace) = &mut self.access { Ok(keyspace) } else { Err(MALFORMED) }
    }

    fn run_items(&mut self, mut items: &[u8], reply: &mut Reply) {
        let (mut words, mut not_prefetched) = (Words::new(), items);
        while program::take_item(&mut items, &mut words) {
            if items.len() < not_prefetched.len() && !items.is_empty() {
                self.prefetch(&mut not_prefetched);
            }
            reply.bounded(|reply| self.run_item(&words, reply));
        }
    }

    fn prefetch(&self, items: &mut &[u8]) {
        let (mut words, mut keys, mut members) =
            (Words::new(), Vec::with_capacity(PREFETCHED_ITEMS), Vec::new());
        let is_short = |word: &&[u8]| word.len() <= PREFETCHED_KEY_BYTES_MAX;
        for _ in 0..PREFETCHED_ITEMS {
            if keys.len() >= 2 * PREFETCHED_ITEMS || !program::take_item(items, &mut words) {
                break;
            }
            let Some(key) = words.get(1).copied().filter(is_short) else { continue };
            members.extend(likely_member(&words).filter(is_short).map(|name| (key, name)));
            // Short commands are too common to look up twice, and mostly have one key.
            match (6..2 * PREFETCHED_ITEMS).contains(&words.len()).then(|| Command::resolve(&words))
            {
                Some(Ok(command)) => {
                    keys.extend(command.keys.among(&words).into_iter().filter(is_short))
                }
                _ => keys.push(key),
            }
        }
        let db = self.keyspace().db(self.caller.db);
        db.prefetch(keys);
        db.prefetch_members(&members);
    }

    fn run_item(&mut self, words: &[&[u8]], reply: &mut Reply) -> Outcome {
        match words {
            _ if self.in_transaction => {}
            [b"EXEC", watches, items] => return self.run_transaction(watches, items, reply),
            [b"VISIT", attempt, item] => {
                let (attempt, words) = (Attempt::decode(attempt), program::items(item).next());
                return self.run_attempt(
                    attempt.ok_or(MALFORMED)?,
                    &words.ok_or(MALFORMED)?,
                    reply,
                );
            }
            _ => {}
        }
        let command = if self.in_transaction {
            Command::resolve_at(words, self.version)
        } else {
            self.admit(words)
        }?;
        let budget =
            if command.changes_state() { &self.budgets.writes } else { &self.budgets.reads };
        self.run_command(command, words, (budget, None), reply)
    }

    fn admit(&self, words: &[&[u8]]) -> Result<&'static Command, CommandError> {
        let command = Command::resolve_at(words, self.version)?;
        self.policy.permit(self.caller.user, command, words)?;
        self.policy.check_quota(command.effect).map(|()| command)
    }

    fn call<'a>(&mut self, command: &Command, words: &'a [&'a [u8]], budget: &'a Budget) -> Call<'a>
    where
        'p: 'a,
    {
        let (name, args, db) = (command.name, &words[command.depth..], self.caller.db);
        self.random.next();
        let random = self.random.with(self.keyspace().db(db).version());
        let is_read_only = self.policy.is_read_only(self.caller.user);
        Call {
            name,
            args,
            now: self.now,
            date_offset: self.keyspace().environment.date_offset_micros / 1000,
            version: self.version,
            is_read_only,
            users: self.policy.users,
            db,
            budget,
            random,
            turn: None,
        }
    }

    fn run_command(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        (budget, turn): (&Budget, Option<&Turn<'_>>),
        reply: &mut Reply,
    ) -> Outcome {
        let call = Call { turn, ..self.call(command, words, budget) };
        match command.handler {
            Handler::Write(write) => {
                self.change(command, words, |it| write(it.db_mut(call.db), call, reply))?
            }
            Handler::WriteAll(write) => self.change(command, words, |it| write(it, call, reply))?,
            Handler::Script(find) => {
                let invocation = find(self.keyspace_mut()?, call)?;
                self.run_script(&invocation, call, reply)?;
            }
            Handler::Session(SessionCommand::Select) => {
                self.caller.db = commands::database(call.args[0])?;
                reply.ok();
            }
            _ if !reply.is_wanted() && turn.is_none() => {}
            Handler::Read(read) => read(self.keyspace().db(call.db), call, reply)?,
            Handler::ReadAll(read) => read(self.keyspace(), call, reply)?,
            Handler::Session(SessionCommand::Echo) => reply.raw(call.args[0]),
            Handler::Session(SessionCommand::Watch) => {
                let db = self.keyspace().db(call.db);
                let watch = |key: &&[u8]| Watch {
                    db: call.db,
                    version: db.version(),
                    existed: db.get(key, call.now).is_some(),
                };
                reply.raw(&Progress::Watching(call.args.iter().map(watch).collect()).encode());
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn change(
        &mut self,
        command: &Command,
        words: &[&[u8]],
        write: impl FnOnce(&mut Keyspace) -> Outcome,
    ) -> Outcome {
        if self.written_bytes > WRITTEN_BYTES_MAX {
            return Err(CommandError::new(
                "OOM this transaction or pipeline has rewritten over 512 MiB",
            ));
        }
        let (db, keyspace) = (self.caller.db, self.keyspace_mut()?);
        let outcome = write(keyspace);
        match (command.keys, &mut keyspace.metadata.registrations.waiters) {
            (_, waiters) if waiters.is_empty() => {}
            (Keys::Whole, waiters) => waiters.mark_all_ready(),
            (keys, waiters) => {
                keys.among(words).into_iter().for_each(|key| waiters.mark_ready(key))
            }
        }
        let databases = match command.handler {
            Handler::Write(_) => std::slice::from_mut(keyspace.db_mut(db)),
            _ => &mut keyspace.databases[..],
        };
        self.written_bytes +=
            databases.iter_mut().map(|it| std::mem::take(&mut it.written_bytes)).sum::<usize>();
        outcome
    }

    fn run_transaction(&mut self, watches: &[u8], items: &[u8], reply: &mut Reply) -> Outcome {
        // Rights and the quota are checked for all of it first.
        program::items(items).try_for_each(|words| self.admit(&words).map(drop))?;
        let holds = |words: Words<'_>| {
            let watch = words.get(1).copied().and_then(Watch::decode);
            watch.is_some_and(|it| self.keyspace().db(it.db).is_unchanged(words[0], it, self.now))
        };
        if !program::items(watches).all(holds) {
            reply.null_array();
            return Ok(());
        }
        reply.array(program::items(items).count());
        self.in_transaction = true;
        self.run_items(items, reply);
        self.in_transaction = false;
        Ok(())
    }

    /// Runs a command that subscribes or may block.
    fn run_attempt(
        &mut self,
        Attempt { registration, is_last }: Attempt,
        words: &[&[u8]],
        reply: &mut Reply,
    ) -> Outcome {
        let (command, db, now) = (self.admit(words), self.caller.db, self.now);
        let budget = &self.budgets.writes;
        if let Ok(command @ Command { handler: Handler::Session(SessionCommand::Subscribe), .. }) =
            command
        {
            let (call, keyspace) = (self.call(command, words, budget), self.keyspace_mut()?);
            commands::subscribe(keyspace, registration, call)?;
            keyspace.metadata.registrations.renew(registration.server_id, now);
            reply.raw(
                &Progress::Listening(
                    keyspace
                        .metadata
                        .registrations
                        .subscribers
                        .has_any(registration..=registration),
                )
                .encode(),
            );
            return Ok(());
        }
        let is_read_only = self.policy.is_read_only(self.caller.user);
        let share = Share::of(is_read_only, self.version);
        // The command borrows the keyspace, and its turn the queues.
        let waiters = std::mem::take(&mut self.keyspace_mut()?.metadata.registrations.waiters);
        let (turn, start) =
            (Turn { waiters: &waiters, registration, db, wait: Cell::new(None) }, reply.len());
        let outcome = command.and_then(|command| match command.is_blocking {
            true => {
                self.run_command(command, words, (budget, Some(&turn)), reply).map(|()| command)
            }
            false => Err(MALFORMED),
        });
        let (wait, registrations) =
            (turn.wait.into_inner(), &mut self.keyspace_mut()?.metadata.registrations);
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

    fn run_script(
        &mut self,
        invocation: &Invocation<'_>,
        call: Call<'_>,
        reply: &mut Reply,
    ) -> Outcome {
        let (policy, user) = (self.policy, self.caller.user);
        let flags = invocation.flags;
        let may_write = !(call.name.ends_with("_ro") || flags.is_some_and(Flags::forbid_writes));
        // One that declares its flags meets the quota now or never, and any other until it writes.
        if flags.is_some_and(|it| may_write && !it.ignore_quota()) {
            policy.check_quota(Effect::Grow)?;
        }
        call.budget.spend(0)?;
        let (budget, mut meets_quota) = (&Budget::default(), flags.is_none());
        let mut host = |words: &[&[u8]], reply: &mut Reply| {
            let command = commands::callable_from_script(words, call.version)?;
            policy.permit(user, command, words).map_err(|error| {
                CommandError::joining(&[b"ERR ACL failure in script: ", error.without_code()])
            })?;
            if command.writes_data() && !may_write {
                return Err(CommandError::new(
                    "ERR Write commands are not allowed from read-only scripts.",
                ));
            }
            policy.check_quota(if meets_quota { command.effect } else { Effect::None })?;
            meets_quota &= !command.writes_data();
            match (command.handler, &words[1..]) {
                (Handler::Session(SessionCommand::Ping), []) => reply.status("PONG"),
                (Handler::Session(SessionCommand::Ping | SessionCommand::Echo), [word]) => {
                    reply.bulk(word)
                }
                (Handler::Session(SessionCommand::Ping), _) => {
                    return Err(CommandError::arity("ping"));
                }
                _ => self.run_command(command, words, (budget, None), reply)?,
            }
            Ok(())
        };
        let outcome = lua::run(invocation, (&mut host, budget, call.random), reply);
        self.caller.db = call.db;
        _ = call.budget.spend(budget.spent());
        outcome
    }
}
