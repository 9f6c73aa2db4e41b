//! Group commit, and the rule that nothing vouches for a write before it is synced.

use std::collections::VecDeque;
use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, WriteId};
use hedgerow_disk::Log;

use crate::ordering::peers::Median;
use crate::protocol::{Record, encode_into};

/// How long a batch waits for the vote on it, so that one sync covers both.
const BATCH_LINGER: Duration = Duration::from_millis(1);

/// The log takes damage to its last frame for a torn write. So once it has been quiet this long,
/// one more frame goes behind the last that anything vouched for.
const SEAL_DELAY: Duration = Duration::from_millis(20);

/// Records that nothing waits for are still written once there are this many bytes of them.
const LAZY_BYTES_MAX: usize = 1 << 20;

/// This member's log, as the replica writes it. Records gather in one open frame while the frame
/// before it is being synced.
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

/// The frame that is being synced.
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

    pub(crate) fn append(&mut self, now: Instant, record: &Record) -> WriteId {
        encode_into(&mut self.open, record);
        match record {
            Record::Batch(..) => self.flush_by(now + BATCH_LINGER),
            // Peers' marks rise with each of their writes, so writing for them would never end.
            Record::Marks(_) => {}
            // A restart that misses it only assumes the worse.
            Record::Provenance(provenance) if !provenance.is_copying => {}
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
        let bytes = frame.1.len();
        let needs_seal = self.flush_at.take().is_some();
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

#[cfg(test)]
mod tests {
    use hedgerow_consensus::{Decision, LaneId, MemberIndex};
    use hedgerow_machine::LogTime;

    use super::*;
    use crate::protocol::Batch;

    const START: Instant = Instant(1);

    /// A journal whose first seal has been written, so that nothing is due.
    fn quiet(backlog_bytes: usize) -> Journal {
        let mut journal = Journal::new(1, 0, backlog_bytes);
        flush(&mut journal, START).unwrap();
        journal.on_synced(START);
        journal
    }

    fn flush(journal: &mut Journal, now: Instant) -> Option<WriteId> {
        journal.flush(&mut Alarm::new(now)).map(|(write, _)| write)
    }

    fn batch() -> Record {
        let lane = LaneId { member: MemberIndex(0), incarnation: 1 };
        Record::Batch(lane, 1, Batch::new(LogTime::default(), [].iter()))
    }

    #[test]
    fn records_that_come_during_a_sync_share_the_next_and_count_only_after_it() {
        let mut journal = quiet(usize::MAX);
        let first = journal.append(START, &Record::Epoch(1));
        assert_eq!(flush(&mut journal, START), Some(first));
        let [second, third] = [2, 3].map(|epoch| journal.append(START, &Record::Epoch(epoch)));
        assert_eq!((second, flush(&mut journal, START)), (third, None));
        assert!(!journal.is_synced(first));
        journal.on_synced(START);
        assert!(journal.is_synced(first) && !journal.is_synced(second));
    }

    #[test]
    fn a_batch_waits_a_moment_for_its_vote_and_a_decision_waits_for_anything_else() {
        let mut journal = quiet(usize::MAX);
        journal.append(START, &Record::Decision(1, Decision::default()));
        assert_eq!(flush(&mut journal, START + Duration::from_secs(60)), None);
        let write = journal.append(START, &batch());
        assert_eq!(flush(&mut journal, START), None);
        assert_eq!(flush(&mut journal, START + BATCH_LINGER), Some(write));
    }

    #[test]
    fn one_empty_frame_follows_the_last_that_was_vouched_for() {
        let mut journal = quiet(usize::MAX);
        journal.append(START, &Record::Epoch(1));
        flush(&mut journal, START).unwrap();
        journal.on_synced(START);
        assert_eq!(flush(&mut journal, START), None);
        assert!(flush(&mut journal, START + SEAL_DELAY).is_some());
        journal.on_synced(START + SEAL_DELAY);
        assert_eq!(flush(&mut journal, START + 100 * SEAL_DELAY), None);
    }

    #[test]
    fn a_stuck_sync_keeps_the_journal_full_and_shows_in_its_sync_time() {
        let mut journal = quiet(1);
        journal.append(START, &Record::Epoch(1));
        flush(&mut journal, START).unwrap();
        let stuck_for = Duration::from_secs(3);
        assert_eq!((journal.is_full(), journal.sync_time(START + stuck_for)), (true, stuck_for));
        journal.on_synced(START + stuck_for);
        assert!(!journal.is_full());
    }

    #[test]
    fn a_watermark_rises_only_with_its_write_and_not_beyond_where_it_was_lowered() {
        let (mut journal, mut watermark) = (quiet(usize::MAX), Watermark::default());
        watermark.raise_after(journal.append(START, &Record::Epoch(1)), 9);
        assert!(!watermark.settle(&journal));
        watermark.lower(4);
        flush(&mut journal, START).unwrap();
        journal.on_synced(START);
        assert_eq!((watermark.settle(&journal), watermark.synced()), (true, 4));
    }
}
