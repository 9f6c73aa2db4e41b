//! The rules on which agreement rests. Nothing here knows of time, or of who leads.
//!
//! Certificates have been checked before they come here. A vote or a timeout may leave only once
//! the state that it has led to is synced.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::block::{Block, BlockId, QuorumCertificate, Term, TimeoutCertificate, ViewNumber};
use crate::names::{UnknownName, choose};

/// When HotStuff commits a block. A cluster keeps the rule that it was founded with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CommitRule {
    /// Once it and its child are certified in consecutive views.
    #[default]
    TwoChain,
    /// The thesis's rule, which takes a grandchild too.
    ThreeChain,
}

impl CommitRule {
    /// How many descendants commit a block.
    pub(super) fn depth(self) -> usize {
        if self == Self::TwoChain { 1 } else { 2 }
    }

    /// What is committed by a certified block and its ancestors, last first.
    pub(super) fn commits(self, chain: &[&Block]) -> Option<BlockId> {
        let chain = chain.get(..self.depth())?;
        let is_unbroken = chain.iter().all(|block| block.view.follows(block.parent.view));
        chain.last().filter(|_| is_unbroken).map(|block| block.parent)
    }
}

impl fmt::Display for CommitRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["two-chain", "three-chain"][*self as usize])
    }
}

impl FromStr for CommitRule {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        choose("commit rule", &[Self::TwoChain, Self::ThreeChain], name)
    }
}

/// Why a block may follow its parent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Justification {
    pub(super) parent: QuorumCertificate,
    /// For the first block of a term.
    pub(super) timeouts: Option<TimeoutCertificate>,
}

/// Every field only rises.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Safety {
    voted: ViewNumber,
    /// Used only by the three-chain rule.
    lock: ViewNumber,
    high: QuorumCertificate,
    /// The last term that this member has given up, and the view that it reported then.
    timed_out: Option<(Term, ViewNumber)>,
}

impl Safety {
    pub(super) fn new(genesis: BlockId) -> Self {
        Self { high: QuorumCertificate { block: genesis, ..Default::default() }, ..Self::default() }
    }

    pub(super) fn high(&self) -> &QuorumCertificate {
        &self.high
    }

    pub(super) fn raise_high(&mut self, certificate: &QuorumCertificate) {
        if certificate.block.view > self.high.block.view {
            self.high = certificate.clone();
        }
    }

    /// What this member has reported, if it votes no more in `term`.
    pub(super) fn report_in(&self, term: Term) -> Option<ViewNumber> {
        self.timed_out.filter(|&(ended, _)| ended >= term).map(|(_, reported)| reported)
    }

    pub(super) fn time_out(&mut self, term: Term) {
        if self.report_in(term).is_none() {
            self.timed_out = Some((term, self.high.block.view));
        }
    }

    /// Returns whether to vote for `block`, whose parent's parent has the view `grandparent`.
    pub(super) fn vote(
        &mut self,
        rule: CommitRule,
        block: &Block,
        Justification { parent, timeouts }: &Justification,
        grandparent: ViewNumber,
    ) -> bool {
        let (view, certified) = (block.view, parent.block.view);
        let opens_term = |timeouts: &TimeoutCertificate| {
            (timeouts.term.checked_add(1), 0) == (Some(view.term), view.step)
                && certified < view
                && (rule == CommitRule::ThreeChain || certified >= timeouts.highest())
        };
        let is_safe = view > self.voted
            && self.report_in(view.term).is_none()
            && block.parent == parent.block
            && (view.follows(certified) || timeouts.as_ref().is_some_and(opens_term))
            && (rule == CommitRule::TwoChain || certified >= self.lock);
        if is_safe {
            (self.voted, self.lock) = (view, self.lock.max(grandparent));
            self.raise_high(parent);
        }
        is_safe
    }
}
