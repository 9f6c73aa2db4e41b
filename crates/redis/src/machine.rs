//! What the database calls on the keyspace. Each call serves the one of the same name in
//! [`StateMachine`](hedgerow_machine::StateMachine).

use std::io::{self, Read};

use hedgerow_machine::{Context, Environment, LogTime};

use crate::commands::{Command, Handler, Keys};
use crate::events::Event;
use crate::interpreter::{self, Access, MALFORMED};
use crate::keyspace::{DATABASES, DbIndex, Keyspace, Millis};
use crate::permissions::Policy;
use crate::program::{self, LeaseRenewal};
use crate::registration::Registration;

fn millis(time: LogTime) -> Millis {
    (time.as_micros() / 1000) as Millis
}

fn malformed() -> Vec<u8> {
    [b"-", MALFORMED.text(), b"\r\n"].concat()
}

impl Keyspace {
    fn renew_lease(&mut self, LeaseRenewal { server_id, departed }: LeaseRenewal, now: Millis) {
        self.metadata.registrations.renew(server_id, now);
        for registration in departed.into_iter().map(|number| Registration { server_id, number }) {
            self.metadata.registrations.dismiss(registration..=registration, &mut self.events);
        }
    }

    /// Whether the answer to a command may be another at `now` than at the latest batch.
    fn expires_for(&self, words: &[&[u8]], db: DbIndex, now: Millis) -> bool {
        let expires = |db, key| self.db(db).expires_within(key, self.metadata.clock, now);
        match Command::resolve(words) {
            Ok(Command { handler: Handler::Read(_), keys, .. }) if !keys.reach_further(words) => {
                keys.among(words).into_iter().any(|key| expires(db, Some(key)))
            }
            Ok(Command { keys: Keys::None, .. }) => false,
            _ => (0..DATABASES).any(|db| expires(db as DbIndex, None)),
        }
    }

    /// Runs a program, or renews a server's lease.
    pub fn apply(&mut self, command: &[u8], policy: Policy<'_>, context: &Context) -> Vec<u8> {
        let now = millis(context.now());
        let reply = if let Some((caller, items)) = program::open(command) {
            interpreter::run(
                Access::Write(self),
                caller,
                items,
                policy,
                now,
                context.version(),
                context.wants_reply(),
            )
        } else if let Some(renewal) = LeaseRenewal::decode(command) {
            self.renew_lease(renewal, now);
            Vec::new()
        } else {
            malformed()
        };
        self.batch_reply_bytes += reply.len();
        self.make_offers(now);
        reply
    }

    /// Runs a program that only reads.
    pub fn query(&self, query: &[u8], policy: Policy<'_>, now: LogTime) -> Vec<u8> {
        let Some((caller, items)) = program::open(query) else { return malformed() };
        interpreter::run(
            Access::Read(self),
            caller,
            items,
            policy,
            millis(now),
            self.environment.version,
            true,
        )
    }

    /// Replaces the state outside the tables with a [`snapshot`](Self::snapshot).
    pub fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.decode(snapshot)?;
        self.events.interrupt_all();
        Ok(())
    }

    /// The events since the last call, in order.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.take()
    }

    /// Tells the cluster version and the date's offset.
    pub fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
    }

    /// Removes keys that have expired, and registrations that have lapsed.
    pub fn advance(&mut self, now: LogTime) {
        let now = millis(now);
        self.metadata.clock = now;
        self.batch_reply_bytes = 0;
        let waiters = &mut self.metadata.registrations.waiters;
        self.databases.iter_mut().for_each(|db| db.sweep(now, |key| waiters.mark_ready(key)));
        self.metadata.registrations.advance(now, &mut self.events);
        self.make_offers(now);
    }

    /// When [`advance`](Self::advance) next has work.
    pub fn next_deadline(&self) -> Option<LogTime> {
        let sweeps = self.databases.iter().filter_map(|db| db.idle_until());
        let due = u64::try_from(sweeps.chain(self.metadata.registrations.idle_until()).min()?)
            .unwrap_or(0)
            + 1;
        Some(LogTime::from_micros(due.saturating_mul(1000)))
    }

    /// Whether the answer to `query` would change if time advanced to `now`.
    pub fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        let (caller, items) = program::open(query).unwrap_or_default();
        program::items(items).any(|words| match words[..] {
            [b"EXEC", _, _] => self.expires_for(&[b"DBSIZE"], caller.db, millis(now)),
            _ => self.expires_for(&words, caller.db, millis(now)),
        })
    }
}
