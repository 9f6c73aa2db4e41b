//! Learning a slot from its recorders' votes, without being its proposer.

use super::proposal::{FIRST_STEP, Priority, Proposal};
use super::recorder::Summary;
use crate::{MemberIndex, MemberSet};

/// The value that `summary` votes for: the leader's, if it reached the recorder before any other.
pub(super) fn vote_in<V>(summary: &Summary<V>) -> Option<&V> {
    summary.first.is_leaders_opening(summary.step).then_some(&summary.first.value)
}

/// The summary that a vote for `value` stands for.
pub(super) fn summary_of_vote<V>(value: V) -> Summary<V> {
    let first = Proposal { priority: Priority::TOP, value };
    Summary { step: FIRST_STEP, first, best_before: None }
}

/// Once a quorum has voted, every proposer that leaves the first step carries the leader's value.
/// So whoever sees that quorum may decide.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct FastPathVotes<V> {
    value: Option<V>,
    voters: MemberSet,
}

impl<V> Default for FastPathVotes<V> {
    fn default() -> Self {
        Self { value: None, voters: MemberSet::default() }
    }
}

impl<V: Clone + Eq> FastPathVotes<V> {
    /// Returns whether `value` is now decided.
    pub(super) fn count(&mut self, from: MemberIndex, value: &V, quorum: usize) -> bool {
        let only = self.value.get_or_insert_with(|| value.clone());
        assert!(only == value, "two values carry the top priority in one slot");
        self.voters.insert(from);
        self.voters.len() >= quorum
    }
}
