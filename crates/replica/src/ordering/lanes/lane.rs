//! One origin's batches, as one member holds them.

use std::collections::VecDeque;
use std::time::Duration;

use hedgerow_consensus::{
    Height, Instant, LaneId, MEMBERS_MAX, MemberIndex, MemberSet, PEERS_MAX, QuorumConfig,
};

use super::punctuality::Punctuality;
use crate::ordering::retry::{FetchRetry, Rotation};
use crate::ordering::services::{Journal, Services, Watermark};
use crate::protocol::{Batch, Record};

/// Batches that come a second time are harmless below this weight.
const DUPLICATE_BYTES_HARMLESS: usize = 4 << 10;

/// The batches of one lane that this member holds, and how far the lane has come.
///
/// Batches are taken only in order, so to hold a height is to hold all below it. One that comes
/// early is dropped, and fetched once its turn has come.
#[derive(Debug, Default)]
pub(crate) struct Lane {
    /// The height just below the first of `batches`.
    trimmed: Height,
    batches: VecDeque<Batch>,
    delivered: Height,
    undelivered_bytes: usize,
    /// What this member has synced.
    stored: Watermark,
    stored_by: [Height; MEMBERS_MAX],
    /// Where to fetch from. Unlike `stored_by`, it falls when a peer restarts.
    pub(super) held_by: [Height; PEERS_MAX],
    certified: Height,
    punctuality: Punctuality,
    pub(crate) retry: FetchRetry,
}

impl Lane {
    pub(super) fn new(rotation: Rotation) -> Self {
        Self { retry: FetchRetry::new(rotation), ..Self::default() }
    }

    /// The batches up to this height are gone from here.
    pub(crate) fn trimmed(&self) -> Height {
        self.trimmed
    }

    pub(crate) fn held(&self) -> Height {
        self.trimmed + self.batches.len() as Height
    }

    /// How much of the lane `peer` is known to hold.
    pub(crate) fn held_by(&self, peer: MemberIndex) -> Height {
        self.held_by[peer.index()]
    }

    /// How much of the lane this member has synced.
    pub(crate) fn stored(&self) -> Height {
        self.stored.synced()
    }

    /// How much of the lane a quorum has synced.
    pub(crate) fn certified(&self) -> Height {
        self.certified
    }

    pub(crate) fn delivered(&self) -> Height {
        self.delivered
    }

    pub(crate) fn undelivered_bytes(&self) -> usize {
        self.undelivered_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    fn push(&mut self, batch: Batch) {
        self.undelivered_bytes += batch.weight();
        self.batches.push_back(batch);
    }

    /// Holds and logs the next batch.
    pub(crate) fn append(&mut self, id: LaneId, batch: Batch, services: &mut Services) {
        let height = self.held() + 1;
        let write = services.log(&Record::Batch(id, height, batch.clone()));
        self.stored.raise_after(write, height);
        self.push(batch);
    }

    /// Holds the next batch, which comes from the log.
    pub(crate) fn recover(&mut self, batch: Batch) {
        self.push(batch);
        self.stored.raise_synced(self.held());
    }

    /// Returns whether the last sync has covered more of the lane.
    pub(crate) fn on_synced(&mut self, journal: &Journal) -> bool {
        self.stored.settle(journal)
    }

    /// Notes the arrival of `batches` from `first` on, before any of them is taken.
    pub(crate) fn on_arrival(&mut self, first: Height, batches: &[Batch], now: Instant) {
        let known = (first..=self.held()).zip(batches).map(|(_, batch)| batch.weight());
        if known.sum::<usize>() > DUPLICATE_BYTES_HARMLESS {
            self.retry.on_duplicate(now);
        }
    }

    /// Notes that `peer` holds the lane up to `height`, and can be asked for it.
    pub(crate) fn on_seen(&mut self, peer: MemberIndex, height: Height) {
        self.held_by[peer.index()] = height.max(self.held_by(peer));
    }

    /// Drops the batches beyond `height`, which a certificate has shown to be the wrong ones.
    pub(crate) fn rewind(&mut self, height: Height) {
        if height < self.held() {
            let dropped = self.batches.drain((height - self.trimmed) as usize..);
            self.undelivered_bytes -= dropped.map(|batch| batch.weight()).sum::<usize>();
            self.stored.lower(height);
        }
    }

    /// The batches from `first` on; none if `first` was trimmed.
    pub(crate) fn batches_from(&self, first: Height) -> impl Iterator<Item = &Batch> {
        let skipped = first.checked_sub(self.trimmed + 1).unwrap_or(Height::MAX);
        self.batches.range(skipped.min(self.batches.len() as Height) as usize..)
    }

    /// Marks the next batch as delivered, and returns it.
    pub(super) fn deliver_next(&mut self) -> &Batch {
        let batch = &self.batches[(self.delivered - self.trimmed) as usize];
        self.delivered += 1;
        self.undelivered_bytes -= batch.weight();
        batch
    }

    /// Drops the batches that will now never run.
    pub(super) fn close(&mut self) {
        self.batches.truncate((self.delivered - self.trimmed) as usize);
        self.undelivered_bytes = 0;
    }

    pub(super) fn trim(&mut self, height: Height) {
        let count = height.min(self.delivered).saturating_sub(self.trimmed);
        self.batches.drain(..count as usize);
        self.trimmed += count;
    }

    /// Goes on from `height`, up to which a synced snapshot covers the lane.
    pub(super) fn skip_to(&mut self, height: Height) {
        while self.delivered < height.min(self.held()) {
            self.deliver_next();
        }
        self.trim(height);
        self.trimmed = self.trimmed.max(height);
        self.delivered = self.delivered.max(height);
        self.stored.raise_synced(height);
        self.certify(height);
    }

    pub(crate) fn certify(&mut self, height: Height) {
        self.certified = self.certified.max(height);
    }

    /// Counts the word of `member` that it has synced the lane up to `height`.
    pub(crate) fn acknowledge(
        &mut self,
        quorums: QuorumConfig,
        member: MemberIndex,
        height: Height,
    ) {
        if !quorums.knows(member) {
            return;
        }
        let stored = &mut self.stored_by[member.index()];
        *stored = height.max(*stored);
        if height > self.certified {
            let heights = self.stored_by[..quorums.size()].iter().copied();
            self.certify(quorums.quorum_high(heights).unwrap_or(0));
        }
    }

    /// The height to propose.
    pub(crate) fn proposable(&mut self, now: Instant, round_time: Duration) -> Height {
        let (held, certified) = (self.held(), self.certified);
        let is_eager = self.punctuality.is_eager(held, certified, now, round_time);
        if is_eager { held.max(certified) } else { certified }
    }

    /// Those of `reachable` that are worth asking for the next batch; none if none is missing.
    pub(crate) fn holders(&self, reachable: MemberSet) -> MemberSet {
        let ahead = |member: &MemberIndex| self.held_by[member.index()] > self.held();
        let known: MemberSet = reachable.iter().filter(ahead).collect();
        // A peer that has closed the lane no longer reports it, but may still serve it.
        let guess = known.is_empty() || self.retry.unanswered() as usize >= known.len();
        if guess && self.certified > self.held() { reachable } else { known }
    }
}
