//! Runs programs on the keyspace.

use std::io::{self, Cursor, Read};

use hedgerow::{Context, LogTime, StateMachine, Table};

use crate::budget::Budget;
use crate::commands::{Call, Command, CommandError, Handler, Outcome, SessionCommand};
use crate::keyspace::{Keyspace, Millis, Tally};
use crate::program::{self, Caller, Watch, Words};
use crate::resp::Reply;
use crate::rules::{Order, UserId};

const MALFORMED: CommandError = CommandError::new("ERR no session would send this request");

/// A few bytes can rewrite a whole piece of a string, and no checkpoint can come amid a program.
/// Only a transaction is long enough to reach this.
const WRITTEN_BYTES_MAX: usize = 512 << 20;

/// The first keys of this many items at a time are fetched from memory together.
const PREFETCHED_ITEMS: usize = 32;
const PREFETCHED_KEY_BYTES_MAX: usize = 256;

fn millis(time: LogTime) -> Millis {
    (time.as_micros() / 1000) as Millis
}

/// Commands and queries share one interpreter, which may write only for a command.
enum Access<'a> {
    Read(&'a Keyspace),
    Write(&'a mut Keyspace),
}

struct Interpreter<'a> {
    access: Access<'a>,
    user: UserId,
    now: Millis,
    in_transaction: bool,
    budget: Budget,
}

fn obey(access: Access<'_>, order: &[u8]) -> Option<Vec<u8>> {
    let order = Order::decode(order)?;
    match access {
        Access::Read(keyspace) => {
            matches!(order, Order::Show(_)).then(|| keyspace.tally.rules.reply(&order, Ok(())))
        }
        Access::Write(keyspace) => {
            let outcome = keyspace.tally.rules.obey(&order);

            Some(keyspace.tally.rules.reply(&order, outcome))
        }
    }
}

impl Interpreter<'_> {
    fn run(access: Access<'_>, program: &[u8], now: LogTime, wants_reply: bool) -> Vec<u8> {
        let Some((Caller { protocol, user }, items)) = program::open(program) else {
            return obey(access, program).unwrap_or([b"-", MALFORMED.text(), b"\r\n"].concat());
        };
        let mut reply = Reply::new(protocol, wants_reply);
        if let Access::Write(keyspace) = &access {
            reply.bytes_before = keyspace.batch_reply_bytes;
        }
        Interpreter {
            access,
            user,
            now: millis(now),
            in_transaction: false,
            budget: Budget::default(),
        }
        .run_items(items, &mut reply);
        reply.into_bytes()
    }

    fn keyspace(&self) -> &Keyspace {
        match &self.access {
            Access::Read(keyspace) => keyspace,
            Access::Write(keyspace) => keyspace,
        }
    }

    fn run_items(&mut self, mut items: &[u8], reply: &mut Reply) {
        let (mut words, mut not_prefetched) = (Words::new(), items);
        while program::take_item(&mut items, &mut words) {
            if items.len() < not_prefetched.len() && !items.is_empty() {
                self.prefetch(&mut not_prefetched);
            }
            reply.bounded(|reply| {
                if let Err(error) = self.run_item(&words, reply) {
                    reply.error(error.text());
                }
            });
        }
    }

    fn prefetch(&self, items: &mut &[u8]) {
        let mut words = Words::new();
        let first_arguments = (0..PREFETCHED_ITEMS)
            .map_while(|_| program::take_item(items, &mut words).then(|| words.get(1).copied()));
        let keys = first_arguments.flatten().filter(|key| key.len() <= PREFETCHED_KEY_BYTES_MAX);
        self.keyspace().prefetch(keys);
    }

    fn run_item(&mut self, words: &[&[u8]], reply: &mut Reply) -> Outcome {
        if let [b"EXEC", watches, items] = words
            && !self.in_transaction
        {
            return self.run_transaction(watches, items, reply);
        }
        let command = Command::resolve(words)?;
        if !self.in_transaction {
            self.keyspace().tally.rules.admit(self.user, command, words)?;
        }
        let call =
            Call { name: command.name, args: &words[1..], now: self.now, budget: &self.budget };
        match (command.handler, &mut self.access) {
            (Handler::Write(_), Access::Write(it)) if it.written_bytes > WRITTEN_BYTES_MAX => {
                return Err(CommandError::new("OOM this transaction has rewritten over 512 MiB"));
            }
            (Handler::Write(write), Access::Write(keyspace)) => {
                return write(keyspace, call, reply);
            }
            _ if !reply.is_wanted() => {}
            (Handler::Read(read), _) => return read(self.keyspace(), call, reply),
            (Handler::Session(SessionCommand::Echo), _) => reply.raw(call.args[0]),
            (Handler::Session(SessionCommand::Watch), _) => {
                reply.raw(b"+");
                for key in call.args {
                    reply.raw(&self.keyspace().watch(key, call.now).encode());
                }
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn run_transaction(&mut self, watches: &[u8], items: &[u8], reply: &mut Reply) -> Outcome {
        // The rules are met by all of it or none.
        for words in program::items(items) {
            self.keyspace().tally.rules.admit(self.user, Command::resolve(&words)?, &words)?;
        }
        let holds = |words: Words<'_>| {
            let watch = words.get(1).copied().and_then(Watch::decode);
            watch.is_some_and(|watch| self.keyspace().is_unchanged(words[0], watch, self.now))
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
}

impl StateMachine for Keyspace {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        self.written_bytes = 0;
        let reply =
            Interpreter::run(Access::Write(self), command, context.now(), context.wants_reply());
        self.batch_reply_bytes += reply.len();
        self.update_gauges();
        reply
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        Interpreter::run(Access::Read(self), query, now, true)
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.tally.encode()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.tally = Tally::decode(snapshot)?;
        self.update_gauges();
        Ok(())
    }

    fn digest(&self) -> Vec<u8> {
        self.tally.encode()
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        self.named_tables()
    }

    fn advance(&mut self, now: LogTime) {
        self.batch_reply_bytes = 0;
        self.advance_to(millis(now));
        self.update_gauges();
    }

    fn next_deadline(&self) -> Option<LogTime> {
        let gone_at = u64::try_from(self.tally.first_deadline?).unwrap_or(0) + 1;
        Some(LogTime::from_micros(gone_at.saturating_mul(1000)))
    }

    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        let (now, items) = (millis(now), program::open(query).unwrap_or_default().1);
        self.expires_by(None, now)
            && program::items(items).any(|words| {
                let keys =
                    Command::resolve(&words).ok().and_then(|command| command.keys_in(&words));
                keys.is_none_or(|mut keys| keys.any(|key| self.expires_by(Some(key), now)))
            })
    }
}
