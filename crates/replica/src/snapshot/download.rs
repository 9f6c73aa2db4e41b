//! Fetching a peer's snapshot, one chunk in memory at a time.

use hedgerow_consensus::{Alarm, MemberId, Position};
use serde::{Deserialize, Serialize};

use super::SnapshotId;
use crate::chase::Chase;
use crate::peers::Weather;
use crate::wire::Message;

/// A donor that is there but has not answered this many requests, about a minute's worth, is
/// given up. It may be saving a snapshot of its own before it reads the chunk.
const UNANSWERED_MAX: u32 = 60;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) snapshot: SnapshotId,
    pub(crate) size: u64,
    /// The donor has nothing else for a member that has applied less than this.
    pub(crate) floor: Position,
}

#[derive(Debug)]
pub(crate) struct Download {
    donor: MemberId,
    offer: Offer,
    received: u64,
    chase: Chase,
}

pub(crate) enum DownloadStep {
    Wait,
    Ask(MemberId, Message),
    Install(MemberId, SnapshotId),
    Abandon,
}

impl Download {
    pub(crate) fn new(donor: MemberId, offer: Offer) -> Self {
        let mut chase = Chase::default();
        chase.on_answer();
        Self { donor, offer, received: 0, chase }
    }

    pub(crate) fn is_of(&self, donor: MemberId, snapshot: SnapshotId) -> bool {
        (donor, snapshot) == (self.donor, self.offer.snapshot)
    }

    /// Returns whether the chunk is the next one, and must be written.
    pub(crate) fn on_chunk(
        &mut self,
        from: MemberId,
        snapshot: SnapshotId,
        offset: u64,
        len: usize,
    ) -> bool {
        let next = self.is_of(from, snapshot) && offset == self.received;
        if next {
            self.received += len as u64;
            self.chase.on_answer();
        }
        next
    }

    /// Call it only while no chunk is being written, so that a slow disk slows the donor.
    pub(crate) fn poll(
        &mut self,
        applied: Position,
        weather: &Weather,
        alarm: &mut Alarm,
    ) -> DownloadStep {
        let Offer { snapshot, size, .. } = self.offer;
        let tries = if weather.reachable.contains(self.donor) { UNANSWERED_MAX } else { 1 };
        if applied >= snapshot.position || self.chase.unanswered() > tries {
            return DownloadStep::Abandon;
        }
        if self.received >= size {
            return DownloadStep::Install(self.donor, snapshot);
        }
        let request = Message::FetchChunk { snapshot, offset: self.received };
        let donor = self.chase.poll(self.received, self.donor.into(), weather, alarm);
        donor.map_or(DownloadStep::Wait, |donor| DownloadStep::Ask(donor, request))
    }
}
