//! Fetching a copy of a peer's store, one chunk in memory at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{Alarm, Instant, MemberId, Position};
use serde::{Deserialize, Serialize};

use super::ChunkId;
use crate::audit::Finding;
use crate::chase::Chase;
use crate::peers::{Peers, Weather};
use crate::wire::Nonce;
use crate::{Attestation, PeerId};

/// A donor that is there but has not answered this many requests, about a minute's worth, is
/// given up. It may be saving a checkpoint of its own before it reads the chunk.
const UNANSWERED_MAX: u32 = 60;

/// One that cannot lie says so if it has no answer, so it is only slow, or its link is.
const UNANSWERED_IF_TRUSTED_MAX: u32 = 900;

/// One that is away gets about ten seconds if it has sent anything, since a copy cannot move to
/// another donor.
const UNANSWERED_WHILE_AWAY_MAX: u32 = 16;

/// A donor that may lie gets this long, and a second for each megabyte. Each try doubles it.
const ALLOWANCE: Duration = Duration::from_secs(300);

/// For each copy of a donor's that has not caught this member up, the others get this long to make an offer.
const HANDICAP: Duration = Duration::from_secs(2);

/// Keeps a liar from taking up every download.
#[derive(Debug, Default)]
pub(crate) struct Donors {
    tries: BTreeMap<PeerId, u32>,
    tried_at: Instant,
}

impl Donors {
    pub(crate) fn on_tried(&mut self, donor: PeerId, now: Instant) {
        *self.tries.entry(donor).or_default() += 1;
        self.tried_at = now;
    }

    /// When a copy from `donor` must be done. `None` if it is not its turn.
    pub(crate) fn deadline(&self, donor: PeerId, bytes: u64, now: Instant) -> Option<Instant> {
        let tries = self.tries.get(&donor).copied().unwrap_or(0).min(8);
        let allowance = (ALLOWANCE + Duration::from_secs(bytes >> 20)) * (1 << tries);
        (now >= self.tried_at + HANDICAP * tries).then(|| now + allowance)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// A copy would reach this position, or a later one.
    pub(crate) position: Position,
    /// The donor has nothing else for a member that has applied less than this.
    pub(crate) floor: Position,
    /// Under HotStuff. The copy is then of exactly this checkpoint.
    pub(crate) attestation: Option<Attestation>,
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
    bytes: u64,
    /// Where the donor may lie: what the copy must be, and by when.
    terms: Option<(Finding, Instant)>,
}

pub(crate) enum DownloadStep {
    Wait,
    Ask(MemberId, ChunkId),
    Install,
    Abandon,
}

impl Download {
    pub(crate) fn new(
        donor: PeerId,
        transfer: Nonce,
        position: Position,
        terms: Option<(Finding, Instant)>,
    ) -> Self {
        let mut chase = Chase::default();
        chase.on_answer();
        let (is_whole, is_writing, chunks, bytes) = Default::default();
        Self { donor, transfer, position, is_whole, chunks, is_writing, chase, bytes, terms }
    }

    pub(crate) fn donor(&self) -> PeerId {
        self.donor
    }

    pub(crate) fn expected(&self) -> Option<Finding> {
        self.terms.map(|(finding, _)| finding)
    }

    fn is_overdone(&self, now: Instant) -> bool {
        self.terms.is_some_and(|(it, deadline)| self.bytes > it.copy_bytes_max() || now > deadline)
    }

    pub(crate) fn transfer(&self) -> Nonce {
        self.transfer
    }

    /// Returns whether the chunk is the next one, and must be written.
    pub(crate) fn on_chunk(&mut self, index: u64, bytes: usize) -> bool {
        let is_next = index == self.chunks && !self.is_writing && !self.is_whole;
        if is_next {
            (self.chunks, self.is_writing) = (index + 1, true);
            self.bytes += bytes as u64;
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
            (true, _) if self.terms.is_none() => UNANSWERED_IF_TRUSTED_MAX,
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
        } else if let Some(donor) = donor.filter(|_| self.chase.unanswered() <= tries)
            && !self.is_overdone(alarm.now())
        {
            let next = ChunkId { transfer: self.transfer, index: self.chunks };
            let donor = self.chase.poll(self.chunks, donor.into(), weather, alarm);
            donor.map_or(DownloadStep::Wait, |donor| DownloadStep::Ask(donor, next))
        } else {
            DownloadStep::Abandon
        }
    }
}
