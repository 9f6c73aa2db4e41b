//! Engine messages that name eager batches wait here until those are held.
//!
//! To the engine that is only a slow message, so it runs as if every cut carried its payload: a
//! member never records, adopts or passes on a cut whose batches it could not serve.

use std::collections::VecDeque;

use hedgerow_consensus::{CutEntry, Engine, MemberId};

use crate::lanes::Lanes;

/// The batches may have died with their origin. A sender's oldest message then makes way, as if
/// the network had lost it.
const PARKED_PER_SENDER_MAX: usize = 256;

pub(crate) struct Gate<E: Engine> {
    /// Indexed by sender.
    parked: Vec<VecDeque<E::Message>>,
}

fn missing<'a, E: Engine + 'a>(
    message: &'a E::Message,
    lanes: &'a Lanes,
) -> impl Iterator<Item = &'a CutEntry> {
    let entries = E::cuts(message).flat_map(|cut| cut.entries());
    entries.filter(|entry| !entry.certified && !lanes.holds(entry))
}

impl<E: Engine> Gate<E> {
    pub(crate) fn new(members: usize) -> Self {
        Self { parked: (0..members).map(|_| VecDeque::new()).collect() }
    }

    /// Returns the message if it may pass. Otherwise parks it, and has its batches fetched.
    pub(crate) fn admit(
        &mut self,
        from: MemberId,
        message: E::Message,
        lanes: &mut Lanes,
    ) -> Option<E::Message> {
        let wanted: Vec<CutEntry> = missing::<E>(&message, lanes).copied().collect();
        if wanted.is_empty() {
            return Some(message);
        }
        wanted.iter().for_each(|entry| lanes.on_seen(from, entry.lane, entry.height));
        let parked = &mut self.parked[from.index()];
        if parked.len() == PARKED_PER_SENDER_MAX {
            parked.pop_front();
        }
        parked.push_back(message);
        None
    }

    /// Takes every message that may pass now. One that must still wait blocks no other.
    pub(crate) fn release(&mut self, lanes: &Lanes) -> Vec<(MemberId, E::Message)> {
        let mut released = Vec::new();
        for (sender, parked) in (0..=u8::MAX).map(MemberId).zip(&mut self.parked) {
            let mut at = 0;
            while at < parked.len() {
                if missing::<E>(&parked[at], lanes).next().is_some() {
                    at += 1;
                } else {
                    released.extend(parked.remove(at).map(|message| (sender, message)));
                }
            }
        }
        released
    }
}
