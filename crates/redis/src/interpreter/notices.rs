//! Passing on what commands have done to keys, or have not found.

use super::{Halt, Interpreter};
use crate::budget::cost;
use crate::commands::{Command, Handler};
use crate::error::Outcome;
use crate::keyspace::{Access, Class, DATABASES, DbIndex, Deferred};
use crate::steps::Cause;

impl Interpreter<'_> {
    /// Takes the notices of the command that has just run, those of its own database first.
    #[inline(never)]
    pub(super) fn pass_notices_on(&mut self) {
        let Access::Write(keyspace) = &mut self.access else { return };
        for db in [self.caller.db].into_iter().chain(0..DATABASES as DbIndex) {
            match &mut self.confinement {
                Some(confinement) => {
                    let notices = keyspace.take_notices(db).into_iter();
                    notices
                        .for_each(|notice| confinement.defer(Deferred::Notification(db, notice)));
                }
                None => keyspace.announce_notices(db),
            }
        }
    }

    /// Where subscribers want to hear of misses, a read that has one must be logged, so that every member sees it.
    #[inline]
    pub(super) fn notify_of_misses(&mut self, command: &Command, words: &[&[u8]]) -> Outcome {
        let is_wanted =
            self.keyspace().metadata.settings.notifications.published().has(Class::Miss);
        let is_read = matches!(command.handler, Handler::Read(_) | Handler::Caching { .. });
        if is_wanted && is_read { self.list_misses(command, words) } else { Ok(()) }
    }

    #[cold]
    fn list_misses(&mut self, command: &Command, words: &[&[u8]]) -> Outcome {
        self.check_command(command, words)?;
        let mut keys = command.keys.among(words);
        if self.budget_to_write().pay_ahead(keys.len(), cost::CHANGE).is_err() {
            return self.break_off(Halt::OverAllowance);
        }
        keys.retain(|key| self.access.db(self.caller.db).get(key, self.setting.now).is_none());
        // Such a command may yet be left to a worker, which tells of the misses again.
        if matches!(command.handler, Handler::Caching { .. }) && !self.keyspace().has_savepoint() {
            self.set_savepoint();
        }
        match &mut self.access {
            _ if keys.is_empty() => {}
            Access::Read(_) => return self.break_off(Halt::Stop(Cause::MustBeLogged)),
            Access::Write(keyspace) => {
                let db = keyspace.db_mut(self.caller.db);
                keys.iter().for_each(|key| db.notify(Class::Miss, "keymiss", key));
                self.pass_notices_on();
            }
        }
        self.check_changed_bytes()
    }
}
