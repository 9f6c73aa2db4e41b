//! What a slot's proposers and recorders pass around.

use serde::{Deserialize, Serialize};

/// A slot's logical clock: four steps to a round.
pub(super) type Step = u32;

/// Round 1, phase 0: the only step at which a leader has an advantage.
pub(super) const FIRST_STEP: Step = 4;

/// A proposal's rank. It is random, except for the leader's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Priority(u64);

impl Priority {
    /// The paper's H. At most one value may ever carry it in a slot.
    pub(super) const TOP: Self = Self(u64::MAX);

    pub(super) fn below_top(random: u64) -> Self {
        Self(random.min(u64::MAX - 1))
    }
}

/// Totally ordered by priority, then by value. The paper breaks ties by proposer, which a member
/// that restarts with another value would defeat.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Proposal<V> {
    pub(super) priority: Priority,
    pub(super) value: V,
}

impl<V> Proposal<V> {
    /// Whether this is the leader's proposal at the one step where it has an advantage.
    pub(super) fn is_leaders_opening(&self, step: Step) -> bool {
        step == FIRST_STEP && self.priority == Priority::TOP
    }
}
