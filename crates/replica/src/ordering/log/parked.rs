//! Engine messages that name eager batches wait here until those are held.
//!
//! To the engine that is only a slow message, so it runs as if every cut carried its payload: a
//! member never records, adopts or passes on a cut whose batches it could not serve.

use std::collections::VecDeque;

use hedgerow_consensus::{AnyEngine, AnyMessage, CutEntry, Engine, MemberIndex};

use crate::ordering::lanes::Lanes;

/// The batches may have died with their origin. A sender's oldest message then makes way, as if
/// the network had lost it.
const PARKED_PER_SENDER_MAX: usize = 256;

/// Engine messages that wait for their batches.
pub(super) struct ParkedMessages {
    /// The messages, by their sender's index.
    parked: Vec<VecDeque<AnyMessage>>,
}

fn missing<'a>(message: &'a AnyMessage, lanes: &'a Lanes) -> impl Iterator<Item = &'a CutEntry> {
    let entries = AnyEngine::cuts(message).flat_map(|cut| cut.entries());
    entries.filter(|entry| !entry.certified && !lanes.holds(entry))
}

impl ParkedMessages {
    pub(super) fn new(members: usize) -> Self {
        Self { parked: (0..members).map(|_| VecDeque::new()).collect() }
    }

    /// Returns the message if it may pass. Otherwise parks it, and has its batches fetched.
    pub(super) fn admit(
        &mut self,
        from: MemberIndex,
        message: AnyMessage,
        lanes: &mut Lanes,
    ) -> Option<AnyMessage> {
        let wanted: Vec<CutEntry> = missing(&message, lanes).copied().collect();
        if wanted.is_empty() {
            return Some(message);
        }
        for entry in wanted {
            if let Some(lane) = lanes.open(entry.lane) {
                lane.on_seen(from, entry.height);
            }
        }
        let parked = &mut self.parked[from.index()];
        if parked.len() == PARKED_PER_SENDER_MAX {
            parked.pop_front();
        }
        parked.push_back(message);
        None
    }

    /// Takes every message that may pass now. One that must still wait blocks no other.
    pub(super) fn release(&mut self, lanes: &Lanes) -> Vec<(MemberIndex, AnyMessage)> {
        let mut released = Vec::new();
        for (sender, parked) in (0..=u8::MAX).map(MemberIndex).zip(&mut self.parked) {
            let mut at = 0;
            while at < parked.len() {
                if missing(&parked[at], lanes).next().is_some() {
                    at += 1;
                } else {
                    released.extend(parked.remove(at).map(|message| (sender, message)));
                }
            }
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use hedgerow_consensus::{Cut, LaneId};
    use hedgerow_machine::LogTime;

    use super::*;
    use crate::ordering::retry::Rotation;
    use crate::protocol::Batch;
    use crate::protocol::tests::engine_message;

    const SENDER: MemberIndex = MemberIndex(1);
    const LANE: LaneId = LaneId { member: MemberIndex(2), incarnation: 1 };

    fn naming(height: u64, certified: bool) -> AnyMessage {
        engine_message(&Cut::from_iter([CutEntry { lane: LANE, height, certified }]))
    }

    fn heights(released: Vec<(MemberIndex, AnyMessage)>) -> Vec<u64> {
        let cuts = released.iter().flat_map(|(_, message)| AnyEngine::cuts(message));
        cuts.map(|cut| cut.height_of(LANE)).collect()
    }

    fn hold(lanes: &mut Lanes, batches: usize) {
        for _ in 0..batches {
            lanes.open(LANE).unwrap().recover(Batch::new(LogTime::default(), [].iter()));
        }
    }

    #[test]
    fn a_message_waits_for_its_eager_batches_and_blocks_no_other() {
        let mut lanes = Lanes::new(Default::default(), Rotation::Sticky);
        let mut parked = ParkedMessages::new(3);
        assert!(parked.admit(SENDER, naming(9, true), &mut lanes).is_some());
        for height in [2, 1] {
            assert!(parked.admit(SENDER, naming(height, false), &mut lanes).is_none());
        }
        assert_eq!(lanes.get(LANE).unwrap().held_by(SENDER), 2, "its sender can be asked for them");
        for expected in [1, 2] {
            hold(&mut lanes, 1);
            assert_eq!(heights(parked.release(&lanes)), [expected]);
        }
    }

    #[test]
    fn a_senders_oldest_message_makes_way_at_the_limit() {
        let mut lanes = Lanes::new(Default::default(), Rotation::Sticky);
        let mut parked = ParkedMessages::new(3);
        let last = PARKED_PER_SENDER_MAX as u64 + 1;
        for height in 1..=last {
            parked.admit(SENDER, naming(height, false), &mut lanes);
        }
        hold(&mut lanes, last as usize);
        assert_eq!(heights(parked.release(&lanes)), Vec::from_iter(2..=last));
    }
}
