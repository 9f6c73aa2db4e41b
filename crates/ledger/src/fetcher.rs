//! Asking for each missing vertex once. It never asks again by itself: whatever made a vertex
//! missed, such as a peer's polls, comes again.

use std::collections::{BTreeMap, VecDeque};

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;

use crate::wire::{Message, WANTS_MAX, Want};

/// How many answers one peer may owe. It can name vertices that nobody has.
const OWED_MAX: usize = 4 * WANTS_MAX;

#[derive(Default)]
pub(crate) struct Fetcher {
    /// Whether each is needed, or was only heard of.
    asked: BTreeMap<Want, bool>,
    oldest_first: VecDeque<(Instant, Voter, Want)>,
    owed: BTreeMap<Voter, usize>,
    unsent: BTreeMap<Voter, Vec<Want>>,
}

impl Fetcher {
    pub(crate) fn ask(&mut self, peer: Voter, want: Want, is_needed: bool, until: Instant) {
        if let Some(was_needed) = self.asked.get_mut(&want) {
            *was_needed |= is_needed;
        } else if let owed @ ..OWED_MAX = self.owed.entry(peer).or_default() {
            *owed += 1;
            self.asked.insert(want, is_needed);
            self.oldest_first.push_back((until, peer, want));
            self.unsent.entry(peer).or_default().push(want);
        }
    }

    pub(crate) fn is_needed(&self, want: Want) -> bool {
        self.asked.get(&want) == Some(&true)
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        while let Some((_, peer, want)) = self.oldest_first.pop_front_if(|it| it.0 <= now) {
            self.asked.remove(&want);
            self.owed.entry(peer).and_modify(|owed| *owed -= 1);
        }
    }

    pub(crate) fn send(&mut self, mut send: impl FnMut(Voter, Message)) {
        for (peer, wants) in std::mem::take(&mut self.unsent) {
            wants.chunks(WANTS_MAX).for_each(|wants| send(peer, Message::Fetch(wants.into())));
        }
    }
}
