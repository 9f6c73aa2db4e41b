//! Asking for missing vertices. It never asks again by itself: whatever made a vertex missed, such
//! as a peer's polls, comes again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;

use crate::wire::{Message, WANTS_MAX, Want};

/// How many answers one peer may owe. It can name vertices that nobody has.
const OWED_MAX: usize = 4 * WANTS_MAX;

/// The first to be asked has this fraction of the patience to itself. After that all who offer are
/// asked, so that none can hold a vertex back.
const HEAD_START: u32 = 3;

/// How much a missing vertex matters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    HeardOf,
    /// As a rival, or as funding.
    Needed,
}

/// A request for a vertex that has no answer yet.
struct Asked {
    is_needed: bool,
    open_to_all: Instant,
    peers: usize,
}

/// The requests for missing vertices, and which peer owes each.
#[derive(Default)]
pub(crate) struct Fetcher {
    asked: BTreeMap<Want, Asked>,
    oldest_first: VecDeque<(Instant, Voter, Want)>,
    owed: BTreeMap<Voter, BTreeSet<Want>>,
    unsent: BTreeMap<Voter, Vec<Want>>,
}

impl Fetcher {
    pub(crate) fn ask(
        &mut self,
        peer: Voter,
        (want, need): (Want, Need),
        now: Instant,
        patience: Duration,
    ) {
        let owed = self.owed.entry(peer).or_default();
        if owed.len() == OWED_MAX {
            return;
        }
        let asked = self.asked.entry(want).or_insert(Asked {
            is_needed: false,
            open_to_all: now + patience / HEAD_START,
            peers: 0,
        });
        asked.is_needed |= need == Need::Needed;
        let is_open = asked.peers == 0 || now >= asked.open_to_all;
        if is_open && owed.insert(want) {
            asked.peers += 1;
            self.oldest_first.push_back((now + patience, peer, want));
            self.unsent.entry(peer).or_default().push(want);
        }
    }

    pub(crate) fn is_needed(&self, want: Want) -> bool {
        self.asked.get(&want).is_some_and(|asked| asked.is_needed)
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        while let Some((_, peer, want)) = self.oldest_first.pop_front_if(|it| it.0 <= now) {
            self.owed.entry(peer).and_modify(|owed| _ = owed.remove(&want));
            let asked = self.asked.get_mut(&want).expect("it is kept while any peer owes it");
            asked.peers -= 1;
            if asked.peers == 0 {
                self.asked.remove(&want);
            }
        }
    }

    pub(crate) fn send(&mut self, mut send: impl FnMut(Voter, Message)) {
        for (peer, wants) in std::mem::take(&mut self.unsent) {
            wants.chunks(WANTS_MAX).for_each(|wants| send(peer, Message::Fetch(wants.into())));
        }
    }
}
