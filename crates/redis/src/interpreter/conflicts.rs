//! Keeping commands off the keys that others have reserved or been offered, and a worker within those that it has.

use super::{Halt, Interpreter};
use crate::commands::{Command, Handler, Keys, SessionCommand};
use crate::error::Outcome;
use crate::keyspace::{Access, Breadth, Deferred, KeySet, Phase, Reservation, ReservationId};
use crate::steps::Cause;
use crate::{item, migration};

/// What a command does with its keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyUse {
    Read,
    Write,
    /// A watch must not begin in the past, which a query sees while changes are installed.
    Watch,
}

/// What a worker may change, and what it has done so far.
///
/// It may read beyond its keys as long as it changes none, since it then takes effect at the moment of its clone.
pub(crate) struct Confinement {
    id: ReservationId,
    keys: KeySet,
    /// What it would have needed for all that it has touched, if that is more than it has.
    needed: Option<Breadth>,
    has_written: bool,
    pub(crate) deferred: Vec<Deferred>,
    /// The memory that those take.
    pub(crate) deferred_bytes: usize,
}

impl Confinement {
    pub(crate) fn to(reservation: &Reservation) -> Self {
        Self {
            id: reservation.id,
            keys: reservation.claim.keys.clone(),
            needed: None,
            has_written: false,
            deferred: Vec::new(),
            deferred_bytes: 0,
        }
    }

    /// Returns what it needs in order to go on with such a command, if it cannot.
    fn admit(&mut self, footprint: &KeySet, writes: bool) -> Option<Breadth> {
        self.needed = self.needed.max(self.keys.breadth_for(footprint));
        self.has_written |= writes && !footprint.is_empty();
        self.needed.filter(|_| self.has_written)
    }

    /// Notes a command that has succeeded. Scripts to cache are found in the clone instead.
    pub(super) fn note(&mut self, command: &Command, words: &[&[u8]]) {
        if command.changes_more_than_keys() && !command.is_kill() && command.name != "script|load" {
            self.defer(Deferred::Command(item::encode(words)));
        }
    }

    pub(super) fn defer(&mut self, deferred: Deferred) {
        self.deferred_bytes += deferred.bytes();
        self.deferred.push(deferred);
    }
}

impl Interpreter<'_> {
    fn meets_no_reservation(&self) -> bool {
        self.confinement.is_none() && self.keyspace().metadata.reservations.all.is_empty()
    }

    /// Breaks the item off if the command must not run now. A script is checked at each of its calls instead.
    #[inline]
    pub(super) fn check_command(&mut self, command: &Command, words: &[&[u8]]) -> Outcome {
        if self.keyspace().metadata.registrations.waiters.has_offers() {
            self.check_offers(command, words)?;
        }
        if self.meets_no_reservation() || matches!(command.handler, Handler::Script(_)) {
            return Ok(());
        }
        let footprint = command.footprint(words, self.caller.db, self.keyspace());
        let is_watch = matches!(command.handler, Handler::Session(SessionCommand::Watch));
        let key_use = match command.writes_data() {
            true => KeyUse::Write,
            false if is_watch => KeyUse::Watch,
            false => KeyUse::Read,
        };
        self.check_keys(&footprint, key_use)
    }

    /// A command waits only for the offers that there were when it first came, or a busy queue would keep it for ever.
    #[inline(never)]
    fn check_offers(&mut self, command: &Command, words: &[&[u8]]) -> Outcome {
        let is_exempt = self.is_attempt
            || !migration::holds_offered_elements(self.setting.version)
            || matches!(command.handler, Handler::Script(_))
            || matches!(command.keys, Keys::None | Keys::Channels { .. });
        let (waiters, until) = (
            &self.keyspace().metadata.registrations.waiters,
            self.setting.kept_since.unwrap_or(self.setting.now),
        );
        let must_wait = !is_exempt
            && match command.keys {
                Keys::Whole => waiters
                    .offered_keys(until)
                    .any(|(db, _)| db == self.caller.db || command.changes_state()),
                keys => keys
                    .among(words)
                    .iter()
                    .any(|key| waiters.is_offered(self.caller.db, key, until)),
            }
            && !command.spares_offers(words, self.keyspace(), self.caller.db, self.setting.now);
        if must_wait { self.break_off(Halt::Stop(Cause::Offered { until })) } else { Ok(()) }
    }

    /// Offers what an item has added to the waiters, before the program's next item could take it.
    #[inline]
    pub(super) fn end_item(&mut self) {
        self.setting.kept_since = None;
        if let Access::Write(keyspace) = &mut self.access
            && keyspace.metadata.registrations.waiters.has_ready_keys()
            && migration::holds_offered_elements(self.setting.version)
        {
            keyspace.make_offers(self.setting.now);
        }
    }

    /// As [`check_command`](Self::check_command), for a transaction's watches.
    pub(super) fn check_watches(&mut self, watches: &[u8]) -> Outcome {
        if self.meets_no_reservation() {
            return Ok(());
        }
        let mut all = Vec::from_iter(super::claims::watched(watches, self.keyspace())).into_iter();
        all.try_for_each(|key| self.check_keys(&key, KeyUse::Read))
    }

    fn check_keys(&mut self, footprint: &KeySet, key_use: KeyUse) -> Outcome {
        let writes = key_use == KeyUse::Write;
        if let Some(breadth) = self.confinement.as_mut().and_then(|it| it.admit(footprint, writes))
        {
            return self.break_off(Halt::Stop(Cause::Needs(breadth)));
        }
        let (keyspace, own) = (self.keyspace(), self.confinement.as_ref().map(|it| it.id));
        let is_query = matches!(self.access, Access::Read(_));
        let is_in_the_way = |reservation: &&Reservation| {
            let keeps_it_out = match reservation.phase {
                Phase::Running => writes,
                Phase::Installing { .. } => {
                    !(is_query && key_use != KeyUse::Watch && keyspace.shows_before(reservation))
                }
                Phase::Yielding => false,
            };
            keeps_it_out
                && Some(reservation.id) != own
                && reservation.claim.keys.overlaps(footprint)
        };
        let Some(id) =
            keyspace.metadata.reservations.all.iter().find(is_in_the_way).map(|it| it.id)
        else {
            return Ok(());
        };
        if let Access::Write(keyspace) = &mut self.access {
            keyspace.metadata.reservations.turn_away(id);
        }
        self.break_off(Halt::Stop(Cause::MustWait))
    }
}
