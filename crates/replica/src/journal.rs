//! Group commit, and the rule that nothing vouches for a write before it is synced.

use std::collections::VecDeque;
use std::time::Duration;

use hedgerow_consensus::{Alarm, Decision, Height, Instant, LaneId, MemberSet, Position, WriteId};
use hedgerow_disk::Log;
use serde::{Deserialize, Serialize};

use crate::Exhibit;
use crate::batch::Batch;
use crate::charter::Charter;
use crate::clock::ClockAnchor;
use crate::median::Median;
use crate::migration::CharterV1;
use crate::rollback::MarksByPeer;
use crate::roster::EpochNumber;
use crate::wire::encode_into;

/// How long a batch waits for the vote on it, so that one sync covers both.
const BATCH_LINGER: Duration = Duration::from_millis(1);

/// The log takes damage to its last frame for a torn write. So once it has been quiet this long,
/// one more frame goes behind the last that anything vouched for.
const SEAL_DELAY: Duration = Duration::from_millis(20);

/// Records that nothing waits for are still written once there are this many bytes of them.
const LAZY_BYTES_MAX: usize = 1 << 20;

/// A stuck disk makes the outbox lose its oldest messages, as a network might.
const HELD_MESSAGES_MAX: usize = 8192;

/// A frame of the log is a run of these, encoded with postcard.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Record<E = ()> {
    /// Only ever read.
    CharterV1(CharterV1),
    Batch(LaneId, Height, Batch),
    Decision(Position, Decision),
    Engine(E),
    /// The batches, decisions and engine records that follow are of this epoch.
    Epoch(EpochNumber),
    Anchor(EpochNumber, Position, Decision),
    Exhibit(Box<Exhibit>),
    Charter(Charter),
    Clock(ClockAnchor),
    Marks(MarksByPeer),
}

/// Records gather in one open frame while the frame before it is being synced.
#[derive(Debug)]
pub(crate) struct Journal {
    open: Vec<u8>,
    open_id: WriteId,
    /// `None` while the open frame holds nothing that will be vouched for.
    flush_at: Option<Instant>,
    seal_at: Option<Instant>,
    flight: Option<Flight>,
    sync_time: Median,
    bytes_flushed: u64,
    backlog_bytes: usize,
}

#[derive(Debug)]
struct Flight {
    since: Instant,
    bytes: usize,
    needs_seal: bool,
}

impl Journal {
    /// Continues a log whose frames are all synced.
    pub(crate) fn new(next_frame: u64, bytes_flushed: u64, backlog_bytes: usize) -> Self {
        Self {
            open: Vec::new(),
            open_id: WriteId(next_frame),
            flush_at: None,
            seal_at: Some(Instant::default()),
            flight: None,
            sync_time: Median::default(),
            bytes_flushed,
            backlog_bytes,
        }
    }

    pub(crate) fn append(&mut self, now: Instant, record: &Record<impl Serialize>) -> WriteId {
        encode_into(&mut self.open, record);
        match record {
            Record::Batch(..) => self.flush_by(now + BATCH_LINGER),
            // Peers' marks rise with each of their writes, so writing for them would never end.
            Record::Marks(_) => {}
            // A quorum's registers can always yield a decision again.
            Record::Decision(..) if self.open.len() < LAZY_BYTES_MAX && !self.is_full() => {}
            _ => self.flush_by(now),
        }
        self.open_id
    }

    pub(crate) fn flush_by(&mut self, deadline: Instant) {
        self.flush_at = Some(self.flush_at.map_or(deadline, |set| set.min(deadline)));
    }

    /// Whether the open frame is due, and the disk is free.
    pub(crate) fn is_due(&self, alarm: &mut Alarm) -> bool {
        self.flight.is_none() && self.flush_at.or(self.seal_at).is_some_and(|at| alarm.is_due(at))
    }

    /// Closes the open frame if it is due.
    pub(crate) fn flush(&mut self, alarm: &mut Alarm) -> Option<(WriteId, Vec<u8>)> {
        if !self.is_due(alarm) {
            return None;
        }
        let frame = (self.open_id, std::mem::take(&mut self.open));
        let (bytes, needs_seal) = (frame.1.len(), self.flush_at.take().is_some());
        self.flight = Some(Flight { since: alarm.now(), bytes, needs_seal });
        self.open_id.0 += 1;
        self.bytes_flushed += Log::frame_bytes(bytes);
        Some(frame)
    }

    pub(crate) fn on_synced(&mut self, now: Instant) {
        let flight = self.flight.take().expect("only a flushed frame gets synced");
        self.sync_time.add(now - flight.since);
        self.seal_at = flight.needs_seal.then(|| now + SEAL_DELAY);
    }

    pub(crate) fn is_synced(&self, write: WriteId) -> bool {
        write <= self.last_synced()
    }

    pub(crate) fn last_synced(&self) -> WriteId {
        WriteId(self.open_id.0 - 1 - u64::from(self.flight.is_some()))
    }

    /// The write that the next record joins.
    pub(crate) fn open_id(&self) -> WriteId {
        self.open_id
    }

    pub(crate) fn is_open_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The write that holds the latest record.
    pub(crate) fn last_write(&self) -> WriteId {
        WriteId(self.open_id.0 - u64::from(self.open.is_empty()))
    }

    /// Whether so much is unsynced that no more batches may be added.
    pub(crate) fn is_full(&self) -> bool {
        self.open.len() + self.flight.as_ref().map_or(0, |flight| flight.bytes)
            >= self.backlog_bytes
    }

    /// The disk space of all that was appended since the checkpoint that this boot started from.
    pub(crate) fn total_bytes(&self) -> u64 {
        self.bytes_flushed + self.open.len() as u64
    }

    /// A sync that is stuck counts for as long as it has been.
    pub(crate) fn sync_time(&self, now: Instant) -> Duration {
        let stuck_for = self.flight.as_ref().map(|flight| now - flight.since);
        self.sync_time.value().max(stuck_for.unwrap_or_default())
    }
}

/// A rising number, of which only the synced part may be vouched for.
#[derive(Debug, Default)]
pub(crate) struct Watermark {
    synced: u64,
    unsynced: VecDeque<(WriteId, u64)>,
}

impl Watermark {
    pub(crate) fn raise_after(&mut self, write: WriteId, value: u64) {
        self.unsynced.pop_back_if(|(last, _)| *last == write);
        self.unsynced.push_back((write, value));
    }

    pub(crate) fn raise_synced(&mut self, value: u64) {
        self.synced = self.synced.max(value);
    }

    pub(crate) fn lower(&mut self, value: u64) {
        self.synced = self.synced.min(value);
        self.unsynced.iter_mut().for_each(|(_, unsynced)| *unsynced = value.min(*unsynced));
    }

    /// Returns whether the synced part rose.
    pub(crate) fn settle(&mut self, journal: &Journal) -> bool {
        let before = self.synced;
        while let Some((_, value)) = self.unsynced.pop_front_if(|(id, _)| journal.is_synced(*id)) {
            self.raise_synced(value);
        }
        self.synced > before
    }

    pub(crate) fn synced(&self) -> u64 {
        self.synced
    }
}

/// Engine messages that wait for their write.
#[derive(Debug)]
pub(crate) struct HeldMessages<T>(VecDeque<(WriteId, MemberSet, T)>);

impl<T> HeldMessages<T> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(crate) fn hold(&mut self, after: WriteId, to: MemberSet, message: T) {
        if self.0.len() == HELD_MESSAGES_MAX {
            self.0.pop_front();
        }
        let at = self.0.partition_point(|(write, ..)| *write <= after);
        self.0.insert(at, (after, to, message));
    }

    pub(crate) fn release(&mut self, journal: &Journal) -> Option<(MemberSet, T)> {
        let (_, to, message) = self.0.pop_front_if(|(write, ..)| journal.is_synced(*write))?;
        Some((to, message))
    }
}
