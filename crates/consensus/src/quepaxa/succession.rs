//! Which slots are decided, and who may use the top priority in the others.

use std::collections::VecDeque;

use super::message::{LeadershipClaim, Slot};
use crate::LaneId;
use crate::prefix::Prefix;

/// Slot `s` is led by the last claim decided at or before `s - window`. A claim names one boot
/// of a member, so a leader that restarts and forgets what it proposed no longer leads.
#[derive(Clone, Debug)]
pub(super) struct Succession {
    window: Slot,
    decided: Prefix<Option<LeadershipClaim>>,
    /// The claims within the prefix that still govern some slot, oldest first.
    claims: VecDeque<(Slot, LeadershipClaim)>,
}

impl Succession {
    pub(super) fn new(window: Slot) -> Self {
        Self { window, decided: Prefix::default(), claims: VecDeque::new() }
    }

    pub(super) fn window(&self) -> Slot {
        self.window
    }

    /// Every slot up to this one is decided.
    pub(super) fn prefix(&self) -> Slot {
        self.decided.end()
    }

    pub(super) fn is_decided(&self, slot: Slot) -> bool {
        self.decided.is_decided(slot)
    }

    /// The latest claim of the prefix, and its slot.
    pub(super) fn heir(&self) -> Option<(Slot, &LeadershipClaim)> {
        self.claims.back().map(|(slot, claim)| (*slot, claim))
    }

    /// `None` unless the whole prefix that appoints the slot's leader is known.
    pub(super) fn leader_of(&self, slot: Slot) -> Option<LaneId> {
        let appointed_by = slot.checked_sub(self.window).filter(|&by| by <= self.prefix())?;
        self.claims.iter().rev().find(|&&(at, _)| at <= appointed_by).map(|(_, claim)| claim.leader)
    }

    pub(super) fn decide(&mut self, slot: Slot, claim: Option<LeadershipClaim>) {
        self.decided.insert(slot, claim);
        self.extend_prefix();
    }

    /// A snapshot does not say where its claim was decided. Dating it at the snapshot's end
    /// leaves the next window without a known leader, which is always safe.
    pub(super) fn skip_to(&mut self, slot: Slot, claim: Option<LeadershipClaim>) {
        if self.decided.skip_to(slot) {
            self.claims = claim.map(|claim| (slot, claim)).into_iter().collect();
            self.extend_prefix();
        }
    }

    fn extend_prefix(&mut self) {
        while let Some(claim) = self.decided.grow() {
            self.claims.extend(claim.map(|claim| (self.decided.end(), claim)));
        }
        while self.claims.get(1).is_some_and(|&(at, _)| at + self.window <= self.prefix()) {
            self.claims.pop_front();
        }
    }
}
