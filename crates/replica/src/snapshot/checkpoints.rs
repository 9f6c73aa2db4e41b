//! This member's last checkpoint, and when to take another.
//!
//! The log is the store's write-ahead log. A checkpoint logs again all that the store will not
//! cover (the charter, unapplied batches and decisions, the engine's records) in a frame of its
//! own. Once that frame is synced the store saves the tables' changes with the frame's number, and
//! the log before it is trimmed.

use std::io::Read;

use hedgerow_consensus::{Position, Seat, WriteId};
use hedgerow_store::{Changes, Checkpoint};

use super::{Manifest, note};
use crate::journal::Journal;
use crate::{Limits, RequestId, StateMachine};

/// A machine's snapshot is saved whole. Logging this many times its size between two checkpoints
/// keeps that a fixed share of the cost.
const LOG_BYTES_PER_NOTE_BYTE: u64 = 2;

/// A state that is yet to be saved.
pub(crate) struct Frozen {
    pub(crate) position: Position,
    pub(crate) replay_from: u64,
    pub(crate) changes: Changes,
    pub(crate) note: Box<dyn Read + Send>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Trimming,
    /// Only makes room in memory. The log goes on from where it did, since too much of it is live.
    Relieving,
}

enum Activity {
    Idle,
    AwaitingSync(Frozen, WriteId),
    /// A worker is saving or installing a checkpoint.
    Working,
}

pub(crate) struct Checkpoints {
    limits: Limits,
    /// Members that log alike would save at the same moments, and all be slow at once. So each
    /// takes its first checkpoint after a different share of the usual amount.
    next_share: f64,
    latest: Checkpoint,
    position: Position,
    older_position: Position,
    activity: Activity,
    /// The journal's size at the last checkpoint.
    last_at_bytes: u64,
    requested: bool,
    /// Who waits for the next checkpoint to be saved, and who for the one under way.
    waiting: Vec<RequestId>,
    served: Vec<RequestId>,
}

fn share_of(seat: Seat) -> f64 {
    ((seat.me().index() + 1) as f64 / seat.size() as f64).min(1.0)
}

impl Checkpoints {
    pub(crate) fn new(latest: Checkpoint, position: Position, limits: Limits, seat: Seat) -> Self {
        Self {
            limits,
            next_share: share_of(seat),
            latest,
            position,
            older_position: 0,
            activity: Activity::Idle,
            last_at_bytes: 0,
            requested: false,
            waiting: Vec::new(),
            served: Vec::new(),
        }
    }

    pub(crate) fn latest(&self) -> &Checkpoint {
        &self.latest
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    /// History up to here is dropped even if a peer lacks it. A peer that has copied the latest
    /// checkpoint so has the time between two to fetch what follows.
    pub(crate) fn older_position(&self) -> Position {
        self.older_position
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.activity, Activity::Idle)
    }

    /// Asks for a checkpoint ahead of its time.
    pub(crate) fn request(&mut self) {
        self.requested |= self.is_idle();
    }

    /// Asks for one that holds all that has been applied by now.
    pub(crate) fn request_for(&mut self, id: RequestId) {
        self.waiting.push(id);
    }

    /// Those for whom the checkpoint that has just been saved was made.
    pub(crate) fn take_served(&mut self) -> Vec<RequestId> {
        std::mem::take(&mut self.served)
    }

    /// Call it when members may have fallen into step.
    pub(crate) fn stagger(&mut self, seat: Seat) {
        self.next_share = share_of(seat);
    }

    /// `backlog` measures the batches that are unapplied.
    pub(crate) fn due(
        &self,
        journal: &Journal,
        unsaved_bytes: usize,
        backlog: impl FnOnce() -> usize,
    ) -> Option<Kind> {
        let logged = journal.total_bytes() - self.last_at_bytes;
        let reaches = |bytes: u64, limit: u64| bytes as f64 >= limit as f64 * self.next_share;
        let is_log_long = reaches(logged, self.limits.checkpoint_bytes)
            && logged >= self.latest.note_bytes() * LOG_BYTES_PER_NOTE_BYTE;
        let is_needed = self.requested
            || !self.waiting.is_empty()
            || reaches(unsaved_bytes as u64, self.limits.unsaved_bytes as u64);
        if !(self.is_idle() && (is_log_long || is_needed)) {
            None
        } else if logged >= backlog() as u64 {
            // Logging the backlog again at most doubles what is written.
            Some(Kind::Trimming)
        } else {
            is_needed.then_some(Kind::Relieving)
        }
    }

    /// For one that trims, the open frame holds the live records and nothing before them. It is saved
    /// once that frame is synced, and the `awaited` one.
    pub(crate) fn begin(
        &mut self,
        kind: Kind,
        (journal, awaited): (&Journal, WriteId),
        manifest: &Manifest,
        machine: &mut impl StateMachine,
    ) {
        let mut replay_from = self.latest.replay_from();
        if kind == Kind::Trimming {
            (replay_from, self.last_at_bytes) = (journal.open_id().0, journal.total_bytes());
        }
        let frozen = Frozen {
            position: manifest.position,
            replay_from,
            note: note::encode(manifest, machine),
            changes: self.latest.freeze(machine.tables()),
        };
        self.activity = Activity::AwaitingSync(frozen, awaited.max(WriteId(replay_from)));
        (self.requested, self.next_share) = (false, 1.0);
        self.served.append(&mut self.waiting);
    }

    /// The frozen state, once it may be saved.
    pub(crate) fn take_synced(&mut self, journal: &Journal) -> Option<Frozen> {
        match std::mem::replace(&mut self.activity, Activity::Working) {
            Activity::AwaitingSync(frozen, write) if journal.is_synced(write) => Some(frozen),
            other => {
                self.activity = other;
                None
            }
        }
    }

    pub(crate) fn begin_install(&mut self) {
        self.activity = Activity::Working;
    }

    pub(crate) fn cancel_install(&mut self) {
        self.activity = Activity::Idle;
    }

    /// Takes a checkpoint that was saved or installed, and returns the one before it.
    pub(crate) fn advance(&mut self, latest: Checkpoint, position: Position) -> Checkpoint {
        self.activity = Activity::Idle;
        self.older_position = std::mem::replace(&mut self.position, position);
        std::mem::replace(&mut self.latest, latest)
    }
}
