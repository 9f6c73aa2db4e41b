//! The passive role: one interval summary register per slot (Algorithm 3).

use serde::{Deserialize, Serialize};

use super::proposal::{Proposal, Step};

/// All four fields must be synced before a [`Summary`] of them leaves the member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Register<V> {
    step: Step,
    first: Option<Proposal<V>>,
    best: Option<Proposal<V>>,
    best_before: Option<Proposal<V>>,
}

/// A recorder's reply.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Summary<V> {
    pub(super) step: Step,
    /// The first proposal seen at `step`.
    pub(super) first: Proposal<V>,
    /// The best proposal seen at the step before.
    pub(super) best_before: Option<Proposal<V>>,
}

impl<V> Default for Register<V> {
    fn default() -> Self {
        Self { step: 0, first: None, best: None, best_before: None }
    }
}

impl<V: Clone + Ord> Register<V> {
    /// Returns whether the register changed.
    pub(super) fn record(&mut self, step: Step, proposal: Proposal<V>) -> bool {
        if step > self.step {
            self.best_before = self.best.take().filter(|_| step == self.step + 1);
            self.step = step;
            self.first = Some(proposal.clone());
        } else if step < self.step || self.best.as_ref() >= Some(&proposal) {
            return false;
        }
        self.best = Some(proposal);
        true
    }

    pub(super) fn is_blank(&self) -> bool {
        self.first.is_none()
    }

    pub(super) fn summary(&self) -> Summary<V> {
        let first = self.first.clone().expect("a register is summarised only after it recorded");
        Summary { step: self.step, first, best_before: self.best_before.clone() }
    }
}
