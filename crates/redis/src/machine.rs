//! What the database calls on the keyspace. Each call serves the one of the same name in
//! [`StateMachine`](hedgerow_machine::StateMachine).

use std::io::{self, Read};
use std::sync::Arc;

use hedgerow_machine::{Context, Environment, LogTime, Response};

use crate::commands::{Command, Handler, Keys};
use crate::directory::DirectoryChange;
use crate::events::{Event, EventKind};
use crate::interpreter::{self, Halt, MALFORMED, Pace, Run, Setting};
use crate::item;
use crate::keyspace::{Access, DATABASES, DbIndex, Keyspace, Millis};
use crate::permissions::{Policy, Room};
use crate::program::{self, Form, LeaseRenewal, Place, Program, Progress, Sending};
use crate::rdb::Dataset;
use crate::registration::Registration;
use crate::resp::Reply;
use crate::steps::{Cause, Step, Stop};
use crate::{migration, reads, workers};

fn millis(time: LogTime) -> Millis {
    (time.as_micros() / 1000) as Millis
}

fn malformed() -> Vec<u8> {
    [b"-", MALFORMED.text(), b"\r\n"].concat()
}

/// What a server can put into the log.
enum LoggedCommand<'a> {
    Program(Program<'a>),
    Renewal(LeaseRenewal),
    Reads(Vec<reads::Reads<'a>>),
    Directory(DirectoryChange),
    Step(Step<'a>),
}

impl<'a> LoggedCommand<'a> {
    #[inline]
    fn decode(command: &'a [u8]) -> Option<Self> {
        (program::open(command).map(Self::Program))
            .or_else(|| LeaseRenewal::decode(command).map(Self::Renewal))
            .or_else(|| reads::decode_report(command).map(Self::Reads))
            .or_else(|| DirectoryChange::decode(command).map(Self::Directory))
            .or_else(|| Step::decode(command).map(Self::Step))
    }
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
        let expires = |db, key| self.db(db).settled().expires_within(key, self.metadata.clock, now);
        match Command::resolve(words) {
            Ok(Command { handler: Handler::Read(_) | Handler::Caching { .. }, keys, .. })
                if !keys.reach_further(words) =>
            {
                keys.among(words).into_iter().any(|key| expires(db, Some(key)))
            }
            Ok(Command { keys: Keys::None, .. }) => false,
            _ => (0..DATABASES).any(|db| expires(db as DbIndex, None)),
        }
    }

    /// Runs a program to its end, or one of the commands that servers send for themselves.
    pub fn apply(&mut self, command: &[u8], room: Room, context: &Context) -> Vec<u8> {
        self.execute(command, room, context, Pace::ToTheEnd).finish()
    }

    /// As [`apply`](Self::apply), but an item that does not fit the allowance gets a reservation.
    pub fn begin_command(&mut self, command: &[u8], room: Room, context: &Context) -> Response {
        let has_allowance = migration::has_allowance(context.version());
        self.execute(
            command,
            room,
            context,
            if has_allowance { Pace::Inline } else { Pace::ToTheEnd },
        )
    }

    fn execute(
        &mut self,
        command: &[u8],
        room: Room,
        context: &Context,
        pace: Pace<'_>,
    ) -> Response {
        let now = millis(context.now());
        self.follow_settings();
        let response = match (LoggedCommand::decode(command), pace) {
            (Some(LoggedCommand::Program(program)), _) => {
                let users = &self.metadata.users.clone();
                let setting = Setting {
                    policy: Policy { users, room },
                    now,
                    version: context.version(),
                    pace,
                    kept_since: program.sending.kept_since,
                };
                self.run_logged(program, setting, context.wants_reply())
            }
            (Some(LoggedCommand::Renewal(renewal)), _) => {
                self.renew_lease(renewal, now);
                Response::Ready(Vec::new())
            }
            (Some(LoggedCommand::Reads(report)), _) => {
                report.iter().for_each(|it| self.db_mut(it.db).count_reads(it.key, it.count));
                Response::Ready(Vec::new())
            }
            (Some(LoggedCommand::Directory(change)), _) => {
                Arc::make_mut(&mut self.metadata.directory).apply(change);
                Response::Ready(Vec::new())
            }
            (Some(LoggedCommand::Step(step)), Pace::Inline) => {
                Response::Ready(self.take_step(step, context.is_trusted(), now).encode())
            }
            (Some(LoggedCommand::Step(_)) | None, _) => Response::Ready(malformed()),
        };
        self.make_offers(now);
        response
    }

    fn run_logged(
        &mut self,
        program: Program<'_>,
        setting: Setting<'_>,
        wants_reply: bool,
    ) -> Response {
        let Program { caller, sending, items } = program;
        if sending.place != Place::Following {
            self.resume(sending.connection, setting.now);
        } else if self.metadata.reservations.is_halted(sending.connection) {
            return Response::Ready(Stop { done: 0, cause: Cause::Interrupted }.after(Vec::new()));
        }
        let mut reply = Reply::new(caller.protocol, wants_reply);
        reply.bytes_before = self.batch_reply_bytes;
        self.events.writer = Some(sending.connection);
        let Run { done, rest, halt, late_reads } =
            interpreter::run(Access::Write(self), setting, None, caller, items, &mut reply);
        self.events.writer = None;
        self.batch_reply_bytes += reply.len();
        let stop = halt.map(|halt| {
            self.metadata.reservations.halt(sending.connection, setting.now);
            let Halt::OverAllowance = halt else { return Stop { done, cause: halt.cause() } };
            // What the session has said is of the first item.
            let later = Sending { breadth: Default::default(), kept_since: None, ..sending };
            let rest =
                Program { caller, sending: if done == 0 { sending } else { later }, items: rest };
            Stop { done, cause: self.reserve(rest, setting.policy, setting.now) }
        });
        match late_reads.is_empty() {
            true => Response::Ready(workers::conclude(reply, stop)),
            false => workers::answer_late(setting, self.environment, reply, late_reads, stop),
        }
    }

    /// Runs a program that only reads, to its end.
    pub fn query(&self, query: &[u8], room: Room, now: LogTime) -> Vec<u8> {
        self.answer(query, self.setting(room, now, Pace::ToTheEnd)).finish()
    }

    /// As [`query`](Self::query), but a worker does what does not fit the allowance.
    pub fn begin_query(&self, query: &[u8], room: Room, now: LogTime) -> Response {
        let setting = self.setting(room, now, Pace::Inline);
        match Step::decode(query) {
            Some(Step::Run { id, program }) => workers::run_reserved(self, setting, id, program),
            _ => self.answer(query, setting),
        }
    }

    fn setting<'a>(&'a self, room: Room, now: LogTime, pace: Pace<'a>) -> Setting<'a> {
        let policy = Policy { users: &self.metadata.users, room };
        Setting {
            policy,
            now: millis(now),
            version: self.environment.version,
            pace,
            kept_since: None,
        }
    }

    fn answer(&self, query: &[u8], setting: Setting<'_>) -> Response {
        let Some(program) = program::open(query) else {
            let settings = |_| Progress::Settings(self.metadata.settings).encode();
            return Response::Ready(reads::decode_report(query).map_or_else(malformed, settings));
        };
        let setting = Setting { kept_since: program.sending.kept_since, ..setting };
        let mut reply = Reply::new(program.caller.protocol, true);
        let Run { done, rest, halt, .. } = interpreter::run(
            Access::Read(self),
            setting,
            None,
            program.caller,
            program.items,
            &mut reply,
        );
        match halt {
            Some(Halt::OverAllowance) => workers::finish_query(
                self,
                setting,
                Program { items: rest, ..program },
                done,
                reply,
            ),
            halt => Response::Ready(workers::conclude(
                reply,
                halt.map(|it| Stop { done, cause: it.cause() }),
            )),
        }
    }

    /// All its data, for a keyspace that no member runs. A large command that had been committed is installed first.
    pub fn take_dataset(&mut self, now: LogTime) -> Dataset {
        self.finish_installing(millis(now));
        Dataset::of(self, millis(now))
    }

    /// Replaces the state outside the tables with a [`snapshot`](Self::snapshot).
    pub fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.decode(snapshot)?;
        // Events that are still here may rest on a damaged block.
        self.events.take();
        self.databases.iter_mut().for_each(|db| db.notices.list.clear());
        self.events.interrupt_all();
        Ok(())
    }

    /// The events since the last call, in order.
    pub fn take_events(&mut self) -> Vec<Event> {
        if self.announced_settings != self.metadata.settings {
            self.announced_settings = self.metadata.settings;
            self.events.announce(EventKind::Settings(self.announced_settings.into()));
        }
        if !Arc::ptr_eq(&self.announced_directory, &self.metadata.directory) {
            self.announced_directory = self.metadata.directory.clone();
            self.events.announce(EventKind::Directory(self.announced_directory.clone()));
        }
        self.events.take()
    }

    /// Tells the cluster version and the date's offset.
    pub fn set_environment(&mut self, environment: Environment) {
        self.environment = environment;
        let has_layout_1 = migration::has_layout_1(environment.version);
        self.databases.iter_mut().for_each(|db| db.has_layout_1 = has_layout_1);
    }

    /// Removes keys that have expired, and registrations and reservations that have lapsed.
    pub fn advance(&mut self, now: LogTime) {
        let now = millis(now);
        // Once a second is often enough.
        if std::mem::replace(&mut self.metadata.clock, now) / 1000 != now / 1000 {
            self.metadata.reservations.forget_old(now);
        }
        self.follow_settings();
        self.matching = Default::default();
        self.advance_reservations(now);
        self.batch_written_bytes = 0;
        self.batch_eviction_work = 0;
        self.batch_reply_bytes = 0;
        let waiters = &mut self.metadata.registrations.waiters;
        self.databases.iter_mut().for_each(|db| db.sweep(now, |key| waiters.mark_ready(key)));
        if self.databases.iter().any(|db| !db.notices.list.is_empty()) {
            self.announce_all_notices();
        }
        self.metadata.registrations.advance(now, &mut self.events);
        self.make_offers(now);
    }

    /// When [`advance`](Self::advance) next has work.
    pub fn next_deadline(&self) -> Option<LogTime> {
        let sweeps = self.databases.iter().filter_map(|db| db.idle_until());
        let lapses =
            [self.metadata.registrations.idle_until(), self.metadata.reservations.idle_until()];
        let due = u64::try_from(sweeps.chain(lapses.into_iter().flatten()).min()?).unwrap_or(0) + 1;
        Some(LogTime::from_micros(due.saturating_mul(1000)))
    }

    /// Whether the answer to `query` would change if time advanced to `now`.
    pub fn is_overdue(&self, query: &[u8], now: LogTime) -> bool {
        let Some(Program { caller, items, .. }) = program::open(query) else {
            // The item of a reservation may read any key.
            return self.expires_for(&[b"DBSIZE"], 0, millis(now));
        };
        item::split(items).any(|words| match Form::of(&words) {
            Form::Transaction(_) => self.expires_for(&[b"DBSIZE"], caller.db, millis(now)),
            _ => self.expires_for(&words, caller.db, millis(now)),
        })
    }
}
