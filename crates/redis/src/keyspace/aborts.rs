//! Ending reservations.

use super::{Keyspace, Metadata, Millis, Phase, ReservationId};
use crate::events::EventKind;
use crate::slow_commands::Abort;

/// The key of a piece in its table.
pub(crate) fn piece_key(id: ReservationId, number: u32) -> [u8; 12] {
    let bytes = (u128::from(id) << u32::BITS | u128::from(number)).to_be_bytes();
    *bytes.last_chunk().expect("twelve are fewer than sixteen")
}

impl Keyspace {
    /// Frees the keys of a reservation, and wakes those who wait for them.
    pub(crate) fn end_reservation(&mut self, id: ReservationId, abort: Option<Abort>, now: Millis) {
        let Metadata { reservations, registrations, .. } = &mut self.metadata;
        if reservations.get(id).is_some_and(|it| it.holds_keys() && !it.claim.keys.is_empty()) {
            registrations.waiters.mark_all_ready();
        }
        reservations.end(id, now);
        self.follow_reservations();
        self.events.announce(EventKind::ReservationEnded { id, abort });
    }

    /// It does nothing to a reservation that has been committed.
    pub(crate) fn abort(&mut self, id: ReservationId, abort: Abort, now: Millis) {
        let reservation = self.metadata.reservations.get(id);
        if let Some(pieces) =
            reservation.filter(|it| it.phase == Phase::Running).map(|it| it.pieces)
        {
            (0..pieces).for_each(|number| self.pieces.delete(&piece_key(id, number)));
            self.metadata.reservations.note_abort(id, abort);
            self.end_reservation(id, Some(abort), now);
        }
    }

    /// Ends every script that is on a worker. Returns whether any may have been. That can differ between members,
    /// so where they sign their replies they all say that one may.
    pub(crate) fn kill_scripts(&mut self, now: Millis) -> bool {
        let reservations = &mut self.metadata.reservations;
        let reserved = reservations.running(|it| it.claim.has_script);
        let servers = std::mem::take(&mut reservations.script_servers);
        reserved.iter().for_each(|&id| self.abort(id, Abort::Killed, now));
        self.events.announce(EventKind::KillScripts);
        !reserved.is_empty()
            || servers.values().any(|&until| until >= now)
            || self.environment.signs_replies
            || self.slow_commands.runs_scripts()
    }
}
