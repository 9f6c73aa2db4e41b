//! The keyspace as a state machine.

use std::io::{self, Cursor, Read};

use hedgerow::{Context, Environment, LogTime, StateMachine, Table, Version};

use crate::commands::{Command, Handler, Keys};
use crate::guests::Guest;
use crate::interpreter::{self, Access, MALFORMED};
use crate::keyspace::{DATABASES, DbIndex, Keyspace, Millis};
use crate::program::{self, Notice};
use crate::rules::Order;

fn millis(time: LogTime) -> Millis {
    (time.as_micros() / 1000) as Millis
}

fn malformed() -> Vec<u8> {
    [b"-", MALFORMED.text(), b"\r\n"].concat()
}

impl Keyspace {
    fn heed(&mut self, Notice { door, departed }: Notice, now: Millis) {
        self.tally.guests.renew(door, now);
        for guest in departed.into_iter().map(|number| Guest { door, number }) {
            self.tally.guests.dismiss(guest..=guest, &self.switchboard);
        }
    }

    /// Whether the answer to a command may be another at `now` than at the latest batch.
    fn expires_for(&self, words: &[&[u8]], db: DbIndex, now: Millis) -> bool {
        let expires = |db, key| self.db(db).expires_within(key, self.tally.clock, now);
        match Command::resolve(words) {
            Ok(Command { handler: Handler::Read(_), keys, .. }) if !keys.reach_further(words) => {
                keys.among(words).into_iter().any(|key| expires(db, Some(key)))
            }
            Ok(Command { keys: Keys::None, .. }) => false,
            _ => (0..DATABASES).any(|db| expires(db as DbIndex, None)),
        }
    }
}

impl StateMachine for Keyspace {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        let now = millis(context.now());
        let reply = if let Some(program) = program::open(command) {
            interpreter::run(
                Access::Write(self),
                program,
                now,
                context.version(),
                context.wants_reply(),
            )
        } else if let Some(order) = Order::decode(command) {
            let outcome = self.tally.rules.obey(&order);
            self.switchboard.follow_logins(self.tally.rules.logins());
            self.tally.rules.reply(&order, outcome)
        } else if let Some(notice) = Notice::decode(command) {
            self.heed(notice, now);
            Vec::new()
        } else {
            malformed()
        };
        self.batch_reply_bytes += reply.len();
        self.make_offers(now);
        self.count_used_bytes();
        reply
    }

    fn query(&self, query: &[u8], now: LogTime) -> Vec<u8> {
        match (program::open(query), Order::decode(query)) {
            (Some(program), _) => {
                interpreter::run(Access::Read(self), program, millis(now), Version::LATEST, true)
            }
            (_, Some(order @ Order::Show(_))) => self.tally.rules.reply(&order, Ok(())),
            _ => malformed(),
        }
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.encode()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.decode(snapshot)?;
        self.count_used_bytes();
        self.update_gauges();
        self.switchboard.follow_logins(self.tally.rules.logins());
        self.switchboard.interrupt_all();
        Ok(())
    }

    fn release_events(&mut self) {
        self.update_gauges();
        self.switchboard.release_mail();
    }

    fn digest(&self) -> Vec<u8> {
        self.encode()
    }

    fn tables(&mut self) -> Vec<(&str, &mut Table)> {
        self.named_tables()
    }

    fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
    }

    fn advance(&mut self, now: LogTime) {
        let now = millis(now);
        (self.tally.clock, self.batch_reply_bytes) = (now, 0);
        let waiters = &mut self.tally.guests.waiters;
        self.databases.iter_mut().for_each(|db| db.sweep(now, |key| waiters.stir(key)));
        self.tally.guests.advance(now, &self.switchboard);
        self.make_offers(now);
        self.count_used_bytes();
    }

    fn next_deadline(&self) -> Option<LogTime> {
        let sweeps = self.databases.iter().filter_map(|db| db.idle_until());
        let due =
            u64::try_from(sweeps.chain(self.tally.guests.idle_until()).min()?).unwrap_or(0) + 1;
        Some(LogTime::from_micros(due.saturating_mul(1000)))
    }

    fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        let (caller, items) = program::open(query).unwrap_or_default();
        program::items(items).any(|words| match words[..] {
            [b"EXEC", _, _] => self.expires_for(&[b"DBSIZE"], caller.db, millis(now)),
            _ => self.expires_for(&words, caller.db, millis(now)),
        })
    }
}
