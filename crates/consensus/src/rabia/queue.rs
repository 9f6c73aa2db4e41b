//! The offers that are not ordered yet: the paper's priority queue, once for each lane.

use std::collections::BTreeSet;

use crate::{Cut, MEMBERS_MAX, MemberIndex};

/// An origin has one offer out at a time, so only a member that lags hears more than a few. One
/// that it drops comes again with its origin's proposal.
const OFFERS_MAX: usize = 4;

/// The offers that wait, by the index of their origin.
#[derive(Clone, Debug, Default)]
pub(super) struct Queue([BTreeSet<Cut>; MEMBERS_MAX]);

impl Queue {
    pub(super) fn add(&mut self, offer: &Cut) {
        let Some(entry) = offer.entries().first() else { return };
        let offers = &mut self.0[entry.lane.member.index()];
        if offers.insert(offer.clone()) && offers.len() > OFFERS_MAX {
            offers.pop_last();
        }
    }

    pub(super) fn oldest(&self, origin: MemberIndex) -> Option<&Cut> {
        self.0[origin.index()].first()
    }

    pub(super) fn remove(&mut self, ordered: &Cut) {
        self.0.iter_mut().for_each(|offers| offers.retain(|offer| !ordered.covers(offer)));
    }
}
