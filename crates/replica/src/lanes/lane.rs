//! One origin's batches, as one member holds them.

use std::collections::VecDeque;
use std::time::Duration;

use hedgerow_consensus::{
    Digest, Height, Instant, LaneId, MEMBERS_MAX, MemberId, MemberSet, PEERS_MAX, Seat,
};

use super::chain::{Chain, UNAPPLIED_BATCHES_MAX};
use super::punctuality::Punctuality;
use crate::batch::Batch;
use crate::chase::Chase;
use crate::journal::{Journal, Record, Watermark};

/// Batches are taken only in order, so to hold a height is to hold all below it. One that comes
/// early is dropped, and fetched once its turn has come.
#[derive(Debug, Default)]
pub(super) struct Lane {
    /// The height just below the first of `batches`.
    trimmed: Height,
    batches: VecDeque<Batch>,
    applied: Height,
    unapplied_bytes: usize,
    /// What this member has synced.
    pub(super) stored: Watermark,
    stored_by: [Height; MEMBERS_MAX],
    /// Where to fetch from. Unlike `stored_by`, it falls when a peer restarts.
    pub(super) held_by: [Height; PEERS_MAX],
    certified: Height,
    punctuality: Punctuality,
    pub(super) chase: Chase,
    /// Where its origin may lie.
    pub(super) chain: Option<Chain>,
}

impl Lane {
    pub(super) fn new(is_chained: bool) -> Self {
        Self {
            chase: Chase::new(is_chained),
            chain: is_chained.then(Chain::default),
            ..Self::default()
        }
    }

    /// How far it may be applied.
    pub(super) fn usable(&self) -> Height {
        self.chain.as_ref().map_or(self.held(), Chain::proven)
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.unapplied_bytes < bytes
            && (self.chain.is_none() || self.held() - self.applied < UNAPPLIED_BATCHES_MAX)
    }

    pub(super) fn held(&self) -> Height {
        self.trimmed + self.batches.len() as Height
    }

    pub(super) fn applied(&self) -> Height {
        self.applied
    }

    pub(super) fn certified(&self) -> Height {
        self.certified
    }

    pub(super) fn unapplied_bytes(&self) -> usize {
        self.unapplied_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(super) fn push(&mut self, batch: Batch) {
        self.unapplied_bytes += batch.weight();
        self.chain.iter_mut().for_each(|chain| chain.push(batch.digest()));
        self.batches.push_back(batch);
    }

    /// Holds and logs the next batch.
    pub(super) fn log(&mut self, id: LaneId, batch: Batch, now: Instant, journal: &mut Journal) {
        let height = self.held() + 1;
        let write = journal.append(now, &Record::<()>::Batch(id, height, batch.clone()));
        if self.chain.is_some() {
            // No vote comes before its certificate.
            journal.flush_by(now);
        }
        self.stored.raise_after(write, height);
        self.push(batch);
    }

    /// Drops the batches beyond `height`, which a certificate has shown to be the wrong ones.
    pub(super) fn rewind(&mut self, height: Height) {
        if height < self.held() {
            let dropped = self.batches.drain((height - self.trimmed) as usize..);
            self.unapplied_bytes -= dropped.map(|batch| batch.weight()).sum::<usize>();
            self.chain.iter_mut().for_each(|chain| chain.truncate(height));
            self.stored.lower(height);
        }
    }

    /// The batches from `first` on; none if `first` was trimmed.
    pub(super) fn batches_from(&self, first: Height) -> impl Iterator<Item = &Batch> {
        let skipped = first.checked_sub(self.trimmed + 1).unwrap_or(Height::MAX);
        self.batches.range(skipped.min(self.batches.len() as Height) as usize..)
    }

    /// Marks the next batch as applied, and returns it.
    pub(super) fn apply_next(&mut self) -> (Height, &Batch) {
        let batch = &self.batches[(self.applied - self.trimmed) as usize];
        self.applied += 1;
        self.unapplied_bytes -= batch.weight();
        (self.applied, batch)
    }

    /// Drops the batches that will now never run.
    pub(super) fn close(&mut self) {
        self.batches.truncate((self.applied - self.trimmed) as usize);
        self.unapplied_bytes = 0;
    }

    pub(super) fn trim(&mut self, height: Height) {
        let count = height.min(self.applied).saturating_sub(self.trimmed);
        self.batches.drain(..count as usize);
        self.trimmed += count;
        self.chain.iter_mut().for_each(|chain| chain.trim(self.trimmed));
    }

    /// A synced snapshot covers the lane up to `height`.
    pub(super) fn skip_to(&mut self, height: Height, digest: Option<Digest>) {
        if self.chain.as_ref().is_some_and(|chain| chain.digest_at(height) != digest) {
            self.rewind(self.applied);
        }
        while self.applied < height.min(self.held()) {
            self.apply_next();
        }
        self.trim(height);
        self.trimmed = self.trimmed.max(height);
        self.applied = self.applied.max(height);
        self.stored.raise_synced(height);
        self.chain.iter_mut().zip(digest).for_each(|(chain, it)| chain.skip_to(height, it));
        self.certify(height);
    }

    pub(super) fn certify(&mut self, height: Height) {
        self.certified = self.certified.max(height);
    }

    pub(super) fn acknowledge(&mut self, seat: Seat, member: MemberId, height: Height) {
        if !seat.knows(member) {
            return;
        }
        let stored = &mut self.stored_by[member.index()];
        *stored = height.max(*stored);
        if height > self.certified {
            let heights = self.stored_by[..seat.size()].iter().copied();
            self.certify(seat.quorum_high(heights).unwrap_or(0));
        }
    }

    /// The height to propose.
    pub(super) fn proposable(&mut self, now: Instant, round_time: Duration) -> Height {
        let (held, certified) = (self.held(), self.certified);
        let is_eager = self.punctuality.is_eager((held, certified), now, round_time);
        if is_eager { held.max(certified) } else { certified }
    }

    /// Those of `reachable` that are worth asking for the next batch; none if none is missing.
    pub(super) fn holders(&self, reachable: MemberSet) -> MemberSet {
        let ahead = |member: &MemberId| self.held_by[member.index()] > self.held();
        let known: MemberSet = reachable.iter().filter(ahead).collect();
        // A peer that has closed the lane no longer reports it, but may still serve it.
        let guess = known.is_empty() || self.chase.unanswered() as usize >= known.len();
        if guess && self.certified > self.held() { reachable } else { known }
    }
}
