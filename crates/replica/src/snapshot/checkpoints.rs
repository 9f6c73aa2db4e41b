//! The snapshots on this member's disk, and when to take another.
//!
//! A checkpoint logs again all that the snapshot will not cover (the charter, unapplied batches
//! and decisions, the engine's records) in a frame of its own. Once that frame is synced the
//! snapshot is saved under its number. Two snapshots are kept, and the log from the older one on,
//! so either is enough to recover everything.

use std::io::Read;

use hedgerow_consensus::{Position, WriteId};

use super::{Manifest, SnapshotId};
use crate::journal::Journal;

const KEPT: usize = 2;

/// Logging this many times a snapshot's size between two keeps their cost a fixed share.
const LOG_BYTES_PER_SNAPSHOT_BYTE: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub(crate) id: SnapshotId,
    pub(crate) size: u64,
}

/// A frozen state, and the name that it will have.
pub(crate) type Frozen = (SnapshotId, Manifest, Box<dyn Read + Send>);

enum Activity {
    Idle,
    AwaitingSync(Frozen),
    /// A worker is saving or installing a snapshot.
    Working,
}

pub(crate) struct Checkpoints {
    /// Oldest first.
    stored: Vec<Stored>,
    activity: Activity,
    interval_bytes_min: u64,
    /// The journal's size at the last checkpoint.
    last_at_bytes: u64,
    requested: bool,
}

impl Checkpoints {
    pub(crate) fn new(stored: Vec<Stored>, interval_bytes_min: u64) -> Self {
        let activity = Activity::Idle;
        Self { stored, activity, interval_bytes_min, last_at_bytes: 0, requested: false }
    }

    pub(crate) fn newest(&self) -> Option<Stored> {
        self.stored.last().copied()
    }

    pub(crate) fn find(&self, id: SnapshotId) -> Option<Stored> {
        self.stored.iter().find(|stored| stored.id == id).copied()
    }

    /// History up to here is dropped even if a peer lacks it.
    pub(crate) fn older_position(&self) -> Position {
        self.stored.len().checked_sub(KEPT).map_or(0, |older| self.stored[older].id.position)
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.activity, Activity::Idle)
    }

    /// Asks for a checkpoint ahead of its time.
    pub(crate) fn request(&mut self) {
        self.requested |= self.is_idle();
    }

    pub(crate) fn is_due(&self, journal: &Journal) -> bool {
        let scaled = self.newest().map_or(0, |newest| newest.size * LOG_BYTES_PER_SNAPSHOT_BYTE);
        let due_at = self.last_at_bytes + self.interval_bytes_min.max(scaled);
        self.is_idle() && (self.requested || journal.total_bytes() >= due_at)
    }

    /// The open frame holds the live records, and nothing before them.
    pub(crate) fn begin(
        &mut self,
        journal: &Journal,
        manifest: Manifest,
        body: Box<dyn Read + Send>,
    ) {
        let id = SnapshotId { position: manifest.position, replay_from: journal.open_id().0 };
        self.activity = Activity::AwaitingSync((id, manifest, body));
        (self.last_at_bytes, self.requested) = (journal.total_bytes(), false);
    }

    /// The frozen state, once it may be saved.
    pub(crate) fn take_synced(&mut self, journal: &Journal) -> Option<Frozen> {
        match std::mem::replace(&mut self.activity, Activity::Working) {
            Activity::AwaitingSync(frozen) if journal.is_synced(WriteId(frozen.0.replay_from)) => {
                Some(frozen)
            }
            other => {
                self.activity = other;
                None
            }
        }
    }

    /// Returns the snapshots to delete, and the first frame of the log that is still needed.
    pub(crate) fn on_saved(&mut self, saved: Stored) -> (Vec<SnapshotId>, u64) {
        self.activity = Activity::Idle;
        self.stored.push(saved);
        let surplus = self.stored.len().saturating_sub(KEPT);
        let discarded = self.stored.drain(..surplus).map(|stored| stored.id).collect();
        // A lone snapshot falls back on the log from its start.
        (discarded, if self.stored.len() == KEPT { self.stored[0].id.replay_from } else { 1 })
    }

    /// Names a peer's snapshot. It covers more than the newest one here, so the same log
    /// completes it.
    pub(crate) fn begin_install(&mut self, position: Position) -> SnapshotId {
        self.activity = Activity::Working;
        SnapshotId { position, replay_from: self.newest().map_or(1, |own| own.id.replay_from) }
    }

    /// Returns the snapshots to delete: all others, since no log leads from them to this one.
    pub(crate) fn on_installed(&mut self, installed: Stored) -> Vec<SnapshotId> {
        self.activity = Activity::Idle;
        let replaced = std::mem::replace(&mut self.stored, vec![installed]);
        replaced.into_iter().map(|stored| stored.id).collect()
    }

    pub(crate) fn abandon_install(&mut self) {
        self.activity = Activity::Idle;
    }
}
