//! Large pages of batches that a peer has been sent, and may not have got yet.
//!
//! A peer cannot know how large the batch is that it lacks, so on a slow link it asks many times
//! before the first answer is through. Each further copy would only delay that one.

use std::time::Duration;

use hedgerow_consensus::{Height, Instant, LaneId};

use crate::PeerId;
use crate::roster::EpochNumber;
use crate::wire::Fetch;

const LARGE_BYTES: usize = 64 << 10;

/// A page is given the time that it takes at this rate.
const BYTES_PER_SECOND: f64 = 250e3;
const WAIT_MAX: Duration = Duration::from_secs(2);

/// The lane, and the heights that were asked for.
type Page = ((EpochNumber, LaneId), Height, Option<Height>);

#[derive(Debug, Default)]
pub(crate) struct Underway(Vec<(PeerId, Page, Instant)>);

fn page((epoch, fetch): (EpochNumber, Fetch)) -> Option<Page> {
    match fetch {
        Fetch::Batches { lane, first, .. } => Some(((epoch, lane), first, None)),
        Fetch::Links { lane, first, through, .. } => Some(((epoch, lane), first, Some(through))),
        Fetch::Decisions { .. } => None,
    }
}

impl Underway {
    pub(crate) fn answers(&self, peer: PeerId, fetch: (EpochNumber, Fetch), now: Instant) -> bool {
        self.0.iter().any(|&(to, it, until)| to == peer && Some(it) == page(fetch) && now < until)
    }

    pub(crate) fn on_answer(
        &mut self,
        peer: PeerId,
        fetch: (EpochNumber, Fetch),
        bytes: usize,
        now: Instant,
    ) {
        let Some(page) = page(fetch).filter(|_| bytes >= LARGE_BYTES) else { return };
        self.0.retain(|&(to, (lane, ..), until)| now < until && (to, lane) != (peer, page.0));
        let wait = WAIT_MAX.min(Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND));
        self.0.push((peer, page, now + wait));
    }

    /// What was on the old link is lost.
    pub(crate) fn on_new_link(&mut self, peer: PeerId) {
        self.0.retain(|&(to, ..)| to != peer);
    }
}
