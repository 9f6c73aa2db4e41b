//! Fetching a copy of a peer's store, one chunk in memory at a time.

use hedgerow_consensus::{Alarm, MemberId, Position};
use serde::{Deserialize, Serialize};

use super::ChunkId;
use crate::PeerId;
use crate::chase::Chase;
use crate::peers::{Peers, Weather};
use crate::wire::Nonce;

/// A donor that is there but has not answered this many requests, about a minute's worth, is
/// given up. It may be saving a checkpoint of its own before it reads the chunk.
const UNANSWERED_MAX: u32 = 60;

/// One that is away gets about ten seconds if it has sent anything, since a copy cannot move to
/// another donor.
const UNANSWERED_WHILE_AWAY_MAX: u32 = 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// A copy would reach this position, or a later one.
    pub(crate) position: Position,
    /// The donor has nothing else for a member that has applied less than this.
    pub(crate) floor: Position,
}

#[derive(Debug)]
pub(crate) struct Download {
    donor: PeerId,
    transfer: Nonce,
    /// What was offered, and once the copy is whole, what it holds.
    position: Position,
    is_whole: bool,
    chunks: u64,
    is_writing: bool,
    chase: Chase,
}

pub(crate) enum DownloadStep {
    Wait,
    Ask(MemberId, ChunkId),
    Install,
    Abandon,
}

impl Download {
    pub(crate) fn new(donor: PeerId, transfer: Nonce, Offer { position, .. }: Offer) -> Self {
        let mut chase = Chase::default();
        chase.on_answer();
        Self { donor, transfer, position, is_whole: false, chunks: 0, is_writing: false, chase }
    }

    pub(crate) fn transfer(&self) -> Nonce {
        self.transfer
    }

    /// Returns whether the chunk is the next one, and must be written.
    pub(crate) fn on_chunk(&mut self, index: u64) -> bool {
        let is_next = index == self.chunks && !self.is_writing && !self.is_whole;
        if is_next {
            (self.chunks, self.is_writing) = (index + 1, true);
            self.chase.on_answer();
        }
        is_next
    }

    pub(crate) fn on_written(&mut self, whole_at: Option<Position>) {
        (self.is_writing, self.is_whole) = (false, whole_at.is_some());
        self.position = whole_at.unwrap_or(self.position);
    }

    pub(crate) fn poll(
        &mut self,
        applied: Position,
        (peers, weather): (&Peers, &Weather),
        alarm: &mut Alarm,
    ) -> DownloadStep {
        let donor = peers.find(self.donor);
        let tries = match (donor.is_some_and(|it| weather.reachable.contains(it)), self.chunks) {
            (true, _) => UNANSWERED_MAX,
            (false, 0) => 1,
            (false, _) => UNANSWERED_WHILE_AWAY_MAX,
        };
        // A slow disk here must slow the donor.
        if self.is_writing {
            DownloadStep::Wait
        } else if applied >= self.position {
            DownloadStep::Abandon
        } else if self.is_whole {
            DownloadStep::Install
        } else if let Some(donor) = donor.filter(|_| self.chase.unanswered() <= tries) {
            let next = ChunkId { transfer: self.transfer, index: self.chunks };
            let donor = self.chase.poll(self.chunks, donor.into(), weather, alarm);
            donor.map_or(DownloadStep::Wait, |donor| DownloadStep::Ask(donor, next))
        } else {
            DownloadStep::Abandon
        }
    }
}
