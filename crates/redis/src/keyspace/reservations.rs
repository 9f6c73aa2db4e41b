//! The commands that are running on a worker of some member, and the keys that they hold meanwhile.
//!
//! ```text
//! granted ─▶ Running ── commit ──▶ Installing ── last piece ──▶ ended
//!               └──── kill, lapse, time limit ─────────────────▶ aborted
//! ```
//!
//! While it runs, others may read its keys and may not write them. Its changes come in pieces, which are only
//! stored. The commit decides that they take effect, and nothing can abort it after that. The pieces are then
//! installed one at a time, while nobody sees the keys.

use std::collections::BTreeMap;

use hedgerow_machine::SlowReply;
use serde::{Deserialize, Serialize};

use super::Millis;
use super::key_set::KeySet;
use crate::registration::ServerId;
use crate::slow_commands::Abort;

/// More wait until one has ended.
const RESERVATIONS_MAX: usize = 16;
const READER_RESERVATIONS_MAX: usize = 4;

/// How long a reservation outlasts its last renewal.
pub(crate) const LAPSE_MILLIS: Millis = 3000;

/// How long the worker of an [intrusive](Claim::is_intrusive) claim may take.
const INTRUSION_MILLIS_MAX: Millis = 2000;

/// Its origin installs the pieces as fast as it can. After this long without it, every batch does.
const INSTALL_LAPSE_MILLIS: Millis = 500;

/// Writers that were turned away get a quarter of the time that they waited, but at most this, before their
/// keys can be reserved again.
const YIELDING_MILLIS_MAX: Millis = 1000;

/// Both are far above what requests in flight can need. Beyond them a session still keeps its order, by
/// failing a command.
const HALT_MILLIS: Millis = 60_000;
const HALTED_MAX: usize = 1 << 16;

/// A session hears of an abort only with its next step, so the causes of this many are remembered.
const REMEMBERED_ABORTS: usize = 256;

/// Stands for all of a reservation's pieces up to some one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PiecesDigest {
    count: u32,
    bytes: u64,
    hash: [u8; blake3::OUT_LEN],
}

impl PiecesDigest {
    pub(crate) fn followed_by(self, piece: &[u8]) -> Self {
        let hash = blake3::Hasher::new().update(&self.hash).update(piece).finalize().into();
        Self { count: self.count + 1, bytes: self.bytes + piece.len() as u64, hash }
    }

    /// Whether more pieces could make it `whole`.
    fn may_lead_to(self, whole: Self) -> bool {
        self.count < whole.count && self.bytes <= whole.bytes
    }
}

/// Names a reservation. No two ever share one.
pub(crate) type ReservationId = u64;

/// Names one connection of one boot of one member.
pub(crate) type ConnectionId = u64;

/// How far a reservation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Running,
    Installing {
        next_piece: u32,
    },
    /// It is over, and only keeps other reservations off its keys.
    Yielding,
}

/// What a command asks for that does not fit the allowance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) connection: ConnectionId,
    pub(crate) keys: KeySet,
    /// Whether `SCRIPT KILL` ends it.
    pub(crate) has_script: bool,
    /// Whether it is a read-only user's.
    pub(crate) is_reader: bool,
    /// Whether it holds whole databases for a user who may touch only some of their keys, and its size does not
    /// bound its work. It then gets little time.
    pub(crate) is_intrusive: bool,
}

/// One command's hold on its keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub(crate) id: ReservationId,
    pub(crate) claim: Claim,
    pub(crate) phase: Phase,
    /// Its keys that were live then stay so until it ends.
    pub(crate) began: Millis,
    /// The last millisecond in which the phase goes on without word from its origin.
    pub(crate) lapses: Millis,
    pub(crate) pieces: u32,
    /// The size of those pieces that are not installed yet.
    pub(crate) staged_bytes: u64,
    /// Under HotStuff a proxy brings the pieces. They commit only if they are what the members have vouched for.
    pub(crate) brought: PiecesDigest,
    pub(crate) vouched: Option<PiecesDigest>,
    has_turned_away: bool,
}

impl Reservation {
    pub(crate) fn holds_keys(&self) -> bool {
        self.phase != Phase::Yielding
    }

    pub(crate) fn is_installing(&self) -> bool {
        matches!(self.phase, Phase::Installing { .. })
    }

    fn is_intruding(&self) -> bool {
        self.claim.is_intrusive && self.pieces == 0
    }

    /// The last millisecond in which it may run.
    pub(crate) fn time_limit(&self) -> Millis {
        let usual = SlowReply::TIME_LIMIT.as_millis() as Millis;
        self.began + if self.is_intruding() { INTRUSION_MILLIS_MAX } else { usual }
    }

    /// Why it is aborted, once it has lapsed while it was running.
    pub(crate) fn cause_of_lapse(&self) -> Abort {
        match self.lapses == self.time_limit() {
            true if self.is_intruding() => Abort::Intrusion,
            true => Abort::TimeLimit,
            false => Abort::Lapsed,
        }
    }

    /// Counts the next piece. Returns false if one is missing, or they are not those that were vouched for.
    pub(crate) fn admit(
        &mut self,
        number: u32,
        is_last: bool,
        piece: &[u8],
        is_trusted: bool,
    ) -> bool {
        if self.phase != Phase::Running || self.pieces != number {
            return false;
        }
        if !is_trusted {
            let brought = self.brought.followed_by(piece);
            if !self
                .vouched
                .is_some_and(|it| if is_last { brought == it } else { brought.may_lead_to(it) })
            {
                return false;
            }
            self.brought = brought;
        }
        self.pieces += 1;
        self.staged_bytes += piece.len() as u64;
        true
    }

    /// Its origin has been heard from.
    pub(crate) fn renew(&mut self, now: Millis) {
        match self.phase {
            Phase::Running => self.lapses = self.time_limit().min(now + LAPSE_MILLIS),
            Phase::Installing { .. } => self.lapses = now + INSTALL_LAPSE_MILLIS,
            Phase::Yielding => {}
        }
    }
}

/// All the reservations, and what else the members must know of slow commands.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Reservations {
    pub(crate) all: Vec<Reservation>,
    last_id: ReservationId,
    /// The latest that were killed or ran out of time.
    aborts: BTreeMap<ReservationId, Abort>,
    /// The connections whose program has stopped part way, and until when that is remembered. The programs
    /// that they had sent behind it must not run.
    halted: BTreeMap<ConnectionId, Millis>,
    /// The servers whose workers run read-only scripts, and until when that is believed.
    pub(crate) script_servers: BTreeMap<ServerId, Millis>,
}

impl Reservations {
    /// Those that a clone must know.
    pub(crate) fn cow_clone(&self) -> Self {
        Self { all: self.all.clone(), ..Self::default() }
    }

    pub(crate) fn get(&self, id: ReservationId) -> Option<&Reservation> {
        self.all.iter().find(|it| it.id == id)
    }

    pub(crate) fn get_mut(&mut self, id: ReservationId) -> Option<&mut Reservation> {
        self.all.iter_mut().find(|it| it.id == id)
    }

    pub(crate) fn renew(&mut self, id: ReservationId, now: Millis) {
        self.get_mut(id).into_iter().for_each(|it| it.renew(now));
    }

    /// The running ones that `is_chosen` picks.
    pub(crate) fn running(&self, is_chosen: impl Fn(&Reservation) -> bool) -> Vec<ReservationId> {
        let running = self.all.iter().filter(|it| it.phase == Phase::Running);
        running.filter(|it| is_chosen(it)).map(|it| it.id).collect()
    }

    /// `None` if the claim must wait for another to end.
    pub(crate) fn grant(&mut self, claim: Claim, now: Millis) -> Option<ReservationId> {
        let holders = || self.all.iter().filter(|it| it.holds_keys());
        let readers = holders().filter(|it| it.claim.is_reader).count();
        if holders().count() >= RESERVATIONS_MAX
            || (claim.is_reader && readers >= READER_RESERVATIONS_MAX)
            || self.all.iter().any(|it| it.claim.keys.overlaps(&claim.keys))
        {
            return None;
        }
        self.last_id += 1;
        self.all.push(Reservation {
            id: self.last_id,
            claim,
            phase: Phase::Running,
            began: now,
            lapses: now,
            pieces: 0,
            staged_bytes: 0,
            brought: PiecesDigest::default(),
            vouched: None,
            has_turned_away: false,
        });
        self.renew(self.last_id, now);
        Some(self.last_id)
    }

    /// Notes that a command must wait for this reservation.
    pub(crate) fn turn_away(&mut self, id: ReservationId) {
        self.get_mut(id).into_iter().for_each(|it| it.has_turned_away = true);
    }

    /// Ends a reservation, or its yielding.
    pub(crate) fn end(&mut self, id: ReservationId, now: Millis) {
        match self.get_mut(id).filter(|it| it.holds_keys() && it.has_turned_away) {
            Some(ended) => {
                ended.phase = Phase::Yielding;
                ended.lapses = now + YIELDING_MILLIS_MAX.min((now - ended.began) / 4);
                ended.staged_bytes = 0;
            }
            None => self.all.retain(|it| it.id != id),
        }
    }

    pub(crate) fn note_abort(&mut self, id: ReservationId, abort: Abort) {
        if abort != Abort::Lapsed {
            self.aborts.insert(id, abort);
        }
        if self.aborts.len() > REMEMBERED_ABORTS {
            self.aborts.pop_first();
        }
    }

    /// Why a reservation that has not been committed is no longer running.
    pub(crate) fn abort_of(&self, id: ReservationId) -> Abort {
        self.aborts.get(&id).copied().unwrap_or(Abort::Lapsed)
    }

    pub(crate) fn staged_bytes(&self) -> u64 {
        self.all.iter().map(|it| it.staged_bytes).sum()
    }

    /// The last millisecond in which none lapses.
    pub(crate) fn idle_until(&self) -> Option<Millis> {
        self.all.iter().map(|it| it.lapses).min()
    }

    pub(crate) fn halt(&mut self, connection: ConnectionId, now: Millis) {
        if self.halted.len() < HALTED_MAX {
            self.halted.insert(connection, now + HALT_MILLIS);
        }
    }

    pub(crate) fn is_halted(&self, connection: ConnectionId) -> bool {
        self.halted.contains_key(&connection)
    }

    /// Returns whether the connection was halted.
    pub(crate) fn resume(&mut self, connection: ConnectionId) -> bool {
        self.halted.remove(&connection).is_some()
    }

    /// Forgets the halts and the servers whose time is up.
    pub(crate) fn forget_old(&mut self, now: Millis) {
        self.halted.retain(|_, until| *until >= now);
        self.script_servers.retain(|_, until| *until >= now);
    }
}
