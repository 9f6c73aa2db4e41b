//! Finding out that two members have delivered different decisions at one position.
//!
//! That happens only if a voter was rolled back, and then formed a quorum with peers that had never
//! seen it further on. Members keep a running digest of their decisions, and heartbeats carry it.
//! The one that is ahead compares it with its own at that position, if that is recent. If not, it
//! compares the last *landmark*: the digest where a lane last began. A fork starts with a restart,
//! which begins a lane, so the two sides have different landmarks from then on.

use std::collections::VecDeque;

use hedgerow_consensus::{Decision, LogPosition, digest_of};

use crate::protocol::{HistoryDigest, HistoryPoint, Landmark};

const RECENT_MAX: usize = 1 << 16;
const LANDMARKS_MAX: usize = 256;

/// The start of a digest, which is enough to tell histories apart by accident.
type Fingerprint = u64;

/// Compares peers' histories with the decisions that this member has delivered.
#[derive(Debug, Default)]
pub(crate) struct ForkDetector {
    digest: HistoryDigest,
    /// The digests at the last positions that were delivered, oldest first.
    recent: VecDeque<Fingerprint>,
}

impl ForkDetector {
    pub(crate) fn restored(digest: HistoryDigest) -> Self {
        Self { recent: [digest.latest].into(), digest }
    }

    pub(crate) fn digest(&self) -> &HistoryDigest {
        &self.digest
    }

    fn digest_after(&self, next: &Decision) -> Fingerprint {
        let digest = digest_of(&(self.digest.latest, &next.cut, &next.payload));
        Fingerprint::from_le_bytes(*digest.first_chunk().expect("a digest is longer"))
    }

    /// The decision that is being delivered, at `position`, has run the first batch of a lane.
    pub(crate) fn on_new_lane(&mut self, position: LogPosition, decision: &Decision) {
        let landmark = Landmark { position, digest: self.digest_after(decision) };
        let landmarks = &mut self.digest.landmarks;
        landmarks.pop_back_if(|last| last.position == position);
        if landmarks.len() == LANDMARKS_MAX {
            landmarks.pop_front();
        }
        landmarks.push_back(landmark);
    }

    pub(crate) fn on_delivered(&mut self, decision: &Decision) {
        self.digest.latest = self.digest_after(decision);
        if self.recent.len() == RECENT_MAX {
            self.recent.pop_front();
        }
        self.recent.push_back(self.digest.latest);
    }

    /// `None` if it is too old to be known.
    fn landmark_at(&self, position: LogPosition) -> Option<Fingerprint> {
        let landmarks = &self.digest.landmarks;
        let last = landmarks.iter().rfind(|it| it.position <= position).map(|it| it.digest);
        last.or((landmarks.len() < LANDMARKS_MAX).then_some(Fingerprint::default()))
    }

    /// Where this member is, having `delivered` that position.
    pub(crate) fn point(&self, delivered: LogPosition) -> HistoryPoint {
        let landmark = self.landmark_at(delivered).unwrap_or_default();
        HistoryPoint { position: delivered, digest: self.digest.latest, landmark }
    }

    /// Whether a peer's `point` is known not to lie in the history that this member has `delivered`.
    pub(crate) fn contradicts(&self, delivered: LogPosition, point: HistoryPoint) -> bool {
        let Some(age) = delivered.checked_sub(point.position) else { return false };
        match self.recent.iter().nth_back(age as usize) {
            Some(&digest) => digest != point.digest,
            None => self.landmark_at(point.position).is_some_and(|it| it != point.landmark),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte is a decision, and a capital begins a lane.
    fn after(decisions: &str) -> ForkDetector {
        let mut detector = ForkDetector::restored(HistoryDigest::default());
        for (position, byte) in (1..).zip(decisions.bytes()) {
            let decision = Decision { payload: vec![byte], ..Decision::default() };
            if byte.is_ascii_uppercase() {
                detector.on_new_lane(position, &decision);
            }
            detector.on_delivered(&decision);
        }
        detector
    }

    #[test]
    fn the_member_that_is_ahead_finds_a_fork_even_from_a_checkpoint_and_never_in_a_prefix() {
        let running = after("AbcDefg");
        let restored = ForkDetector::restored(running.digest().clone());
        for ahead in [running, restored] {
            let contradicts = |it: &str| ahead.contradicts(7, after(it).point(it.len() as u64));
            assert!((0..=7).all(|length| !contradicts(&"AbcDefg"[..length])));
            assert!(!contradicts("AbcDefgh"));
            assert!(["Abcxy", "AbcX", "AbcDefx"].into_iter().all(contradicts));
        }
        assert!(after("AbcDefg").contradicts(7, after("Abx").point(3)));
    }
}
