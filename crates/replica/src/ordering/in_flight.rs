//! Large pages of batches, and chunks of snapshots, that a peer has been sent and may not have got yet.
//!
//! A peer cannot know how large the thing is that it lacks, so on a slow link it asks many times
//! before the first answer is through. Each further copy would only delay that one, and the next.

use std::time::Duration;

use hedgerow_consensus::{Instant, LaneId};

use crate::protocol::{ChunkId, EpochNumber, Fetch, MemberId, Nonce};

const LARGE_BYTES: usize = 64 << 10;

/// An answer is first given the time that it takes at this rate. It gets twice as long each time that
/// it is sent again, and the next in its series gets twice the time that it took.
const BYTES_PER_SECOND: f64 = 250e3;
const WAIT_MAX: Duration = Duration::from_secs(60);

/// What a peer fetches one part after another.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Series {
    Lane(EpochNumber, LaneId),
    Snapshot(Nonce),
}

/// What one request asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Part {
    series: Series,
    first: u64,
    last: Option<u64>,
}

impl Part {
    /// `None` for decisions, which are small.
    pub(crate) fn of_fetch(epoch: EpochNumber, fetch: Fetch) -> Option<Self> {
        let (lane, first, last) = match fetch {
            Fetch::Batches { lane, first, .. } => (lane, first, None),
            Fetch::ChainPage { lane, first, through, .. } => (lane, first, Some(through)),
            Fetch::Decisions { .. } => return None,
        };
        Some(Self { series: Series::Lane(epoch, lane), first, last })
    }

    pub(crate) fn of_chunk(id: ChunkId) -> Self {
        Self { series: Series::Snapshot(id.transfer), first: id.index, last: None }
    }
}

/// The latest answer of one series to one peer.
#[derive(Debug)]
struct Answer {
    to: MemberId,
    part: Part,
    first_sent: Instant,
    last_sent: Instant,
    wait: Duration,
}

/// The large answers that may still be on their way to peers.
#[derive(Debug, Default)]
pub(crate) struct InFlightAnswers(Vec<Answer>);

impl InFlightAnswers {
    /// Whether the part may still be on its way.
    pub(crate) fn has(&self, to: MemberId, part: Part, now: Instant) -> bool {
        self.0.iter().any(|it| (it.to, it.part) == (to, part) && now < it.last_sent + it.wait)
    }

    pub(crate) fn on_sent(&mut self, to: MemberId, part: Part, bytes: usize, now: Instant) {
        self.0.retain(|it| now - it.last_sent <= 2 * WAIT_MAX);
        let is_its_series = |it: &mut Answer| (it.to, it.part.series) == (to, part.series);
        let earlier = self.0.extract_if(.., is_its_series).next();
        if bytes < LARGE_BYTES {
            return;
        }
        let (first_sent, wait) = match earlier {
            Some(same) if same.part == part => (same.first_sent, 2 * same.wait),
            // A request that comes long after the last answer's time says nothing about the link.
            Some(last) if now < last.last_sent + 2 * last.wait => {
                (now, 2 * (now - last.first_sent))
            }
            _ => (now, Duration::ZERO),
        };
        let wait = WAIT_MAX.min(wait.max(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)));
        self.0.push(Answer { to, part, first_sent, last_sent: now, wait });
    }

    /// What was on the old link is lost.
    pub(crate) fn on_new_link(&mut self, peer: MemberId) {
        self.0.retain(|it| it.to != peer);
    }
}
