//! The life of a [reservation](crate::keyspace::Reservation) in the log: its grant, its pieces, their
//! installation, and what becomes of it when its origin falls silent.

use hedgerow_machine::unless_damaged;

use crate::budget::Budget;
use crate::commands::{self, Call, Command, Handler, Keys, cache_script};
use crate::events::EventKind;
use crate::interpreter::claim_of;
use crate::item;
use crate::keyspace::{
    Change, ConnectionId, KeySet, Keyspace, LAPSE_MILLIS, Millis, Phase, ReservationId, piece_key,
};
use crate::permissions::Policy;
use crate::program::{self, Program};
use crate::random::Random;
use crate::registration::ServerId;
use crate::resp::{Protocol, Reply};
use crate::share::Share;
use crate::slow_commands::{Abort, Renewal};
use crate::steps::{Cause, Standing, Step};
use crate::users::Users;

impl Keyspace {
    /// Reserves the keys of the program's first item, which does not fit the allowance.
    pub(crate) fn reserve(
        &mut self,
        program: Program<'_>,
        policy: Policy<'_>,
        now: Millis,
    ) -> Cause {
        let item = item::split(program.items).next().expect("it has been tried");
        let claim = claim_of(&item, program.caller, program.sending, policy, self);
        // Its worker would not see the offers.
        let until = program.sending.kept_since.unwrap_or(now);
        let is_claimed = |(db, key)| claim.keys.overlaps(&KeySet::keys(db, [self.hash(key)]));
        if !program::is_attempt(program.items)
            && self.metadata.registrations.waiters.offered_keys(until).any(is_claimed)
        {
            return Cause::Offered { until };
        }
        let may_write = claim.keys.databases().next().is_some();
        let Some(id) = self.metadata.reservations.grant(claim, now) else {
            return Cause::MustWait;
        };
        self.follow_reservations();
        Cause::Reserved { id, may_write }
    }

    /// A connection that starts afresh has no use for the reservation that it had.
    pub(crate) fn resume(&mut self, connection: ConnectionId, now: Millis) {
        if self.metadata.reservations.resume(connection) {
            let own = self.metadata.reservations.running(|it| it.claim.connection == connection);
            own.into_iter().for_each(|id| self.abort(id, Abort::Lapsed, now));
        }
    }

    /// Unless the step [is trusted](hedgerow_machine::Context::is_trusted), it cannot say what a worker has computed.
    pub(crate) fn take_step(&mut self, step: Step<'_>, is_trusted: bool, now: Millis) -> Standing {
        match step {
            Step::Piece { id, number, is_last, piece } => {
                let reservation = self.metadata.reservations.get_mut(id);
                let fits =
                    reservation.is_some_and(|it| it.admit(number, is_last, piece, is_trusted));
                if !fits {
                    self.abort(id, Abort::Lapsed, now);
                    return Standing::Aborted(self.metadata.reservations.abort_of(id));
                }
                self.pieces.put(&piece_key(id, number), piece);
                self.metadata.reservations.renew(id, now);
                if is_last { self.commit(id, now) } else { Standing::Running }
            }
            Step::Vouch { id, pieces } => {
                let reservation = self.metadata.reservations.get_mut(id).filter(|_| is_trusted);
                reservation.into_iter().for_each(|it| it.vouched = Some(pieces));
                Standing::Running
            }
            Step::Install(id) => {
                self.metadata.reservations.renew(id, now);
                self.install_piece(id, now)
            }
            Step::Renew { server_id, renewal } => {
                self.renew(server_id, renewal, now);
                Standing::Running
            }
            Step::Run { .. } => Standing::Aborted(Abort::Lapsed),
        }
    }

    fn commit(&mut self, id: ReservationId, now: Millis) -> Standing {
        let reservation = self.metadata.reservations.get_mut(id).expect("it has just had a piece");
        reservation.phase = Phase::Installing { next_piece: 0 };
        reservation.renew(now);
        // A member that restarts loses the clone, so its replies would differ from those of the others.
        if reservation.pieces > 1
            && reservation.claim.keys.hashes().is_none()
            && !self.environment.signs_replies
        {
            let databases = reservation.claim.keys.databases();
            self.show_as_they_are(databases);
        }
        self.install_piece(id, now)
    }

    pub(crate) fn install_piece(&mut self, id: ReservationId, now: Millis) -> Standing {
        let Some(reservation) = self.metadata.reservations.get_mut(id) else {
            return Standing::Installed;
        };
        let Phase::Installing { next_piece } = &mut reservation.phase else {
            return Standing::Installed;
        };
        let key = piece_key(id, *next_piece);
        *next_piece += 1;
        let is_last = *next_piece == reservation.pieces;
        let piece = unless_damaged(self.pieces.get(&key)).unwrap_or_default().to_vec();
        self.pieces.delete(&key);
        reservation.staged_bytes = reservation.staged_bytes.saturating_sub(piece.len() as u64);
        let (keys, writer) = (reservation.claim.keys.clone(), reservation.claim.connection);
        let share = Share::of(reservation.claim.is_reader, self.environment.version);
        let budget = Budget::limit(self.environment.version);
        self.events.writer = Some(writer);
        for change in Change::all_in(&piece) {
            match change {
                Change::Command(item) => {
                    // Whoever hears of the command must not then read what was before it.
                    self.show_latest(keys.databases());
                    self.run_again(item, &budget, now);
                }
                Change::Script { digest, code } => cache_script(self, digest, code, share),
                Change::Notification { db, event, key } => {
                    self.show_latest(keys.databases());
                    self.publish_notification(db, event, key);
                }
                change => self.install(change),
            }
        }
        self.announce_only_changes();
        self.events.writer = None;
        if !is_last {
            return Standing::Installing;
        }
        self.show_latest(keys.databases());
        self.end_reservation(id, None, now);
        Standing::Installed
    }

    /// Runs a command that has succeeded on the worker, where its caller's rights were checked, and where all
    /// such commands together have fitted one budget.
    fn run_again(&mut self, item: &[u8], budget: &Budget, now: Millis) {
        let Some(words) = item::split(item).next() else { return };
        if let Ok(&Command { name, depth, keys, handler: Handler::WriteAll(write), .. }) =
            Command::resolve(&words)
        {
            // New patterns can have made messages dearer since, which must not fail a command of another kind.
            let own = Budget::limit(self.environment.version);
            let budget = if matches!(keys, Keys::Channels { .. }) { budget } else { &own };
            let call = Call {
                name,
                args: &words[depth..],
                now,
                date_offset: self.environment.date_offset_micros / 1000,
                version: self.environment.version,
                user: Users::anybody(),
                db: 0,
                budget,
                random: Random::default(),
                turn: None,
            };
            _ = write(self, call, &mut Reply::new(Protocol::default(), false));
            if name == "swapdb" {
                // The worker's changes have been installed under the databases' earlier numbers.
                let swapped = call.args.iter().filter_map(|word| commands::database(word).ok());
                swapped.for_each(|db| self.events.announce(EventKind::UnknownCreations(db)));
            }
        }
    }

    fn renew(&mut self, server_id: ServerId, renewal: Renewal, now: Millis) {
        for id in renewal.renewed {
            match self.metadata.reservations.get_mut(id) {
                Some(reservation) if reservation.phase == Phase::Running => reservation.renew(now),
                Some(reservation) if reservation.is_installing() => {}
                // Its origin may have missed the end, by catching up from a snapshot.
                _ => self
                    .events
                    .announce(EventKind::ReservationEnded { id, abort: Some(Abort::Lapsed) }),
            }
        }
        renewal.abandoned.into_iter().for_each(|id| self.abort(id, Abort::Lapsed, now));
        let servers = &mut self.metadata.reservations.script_servers;
        match renewal.runs_scripts {
            true => servers.insert(server_id, now + LAPSE_MILLIS),
            false => servers.remove(&server_id),
        };
    }

    /// Installs all that has been committed, at once.
    pub(crate) fn finish_installing(&mut self, now: Millis) {
        while let Some(id) =
            self.metadata.reservations.all.iter().find(|it| it.is_installing()).map(|it| it.id)
        {
            self.install_piece(id, now);
        }
    }

    /// Aborts the reservations whose origin is silent or whose time is up, and installs for silent origins.
    pub(crate) fn advance_reservations(&mut self, now: Millis) {
        let lapsed = self.metadata.reservations.all.iter().filter(|it| it.lapses < now);
        for (id, phase, abort) in
            Vec::from_iter(lapsed.map(|it| (it.id, it.phase, it.cause_of_lapse())))
        {
            match phase {
                Phase::Running => self.abort(id, abort, now),
                Phase::Installing { .. } => _ = self.install_piece(id, now),
                Phase::Yielding => self.end_reservation(id, None, now),
            }
        }
    }
}
