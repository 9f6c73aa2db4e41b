//! The active role: one proposer's progress through one slot (Algorithm 4).
//!
//! It keeps nothing on disk. After a restart a member is simply another proposer.

use super::proposal::{FIRST_STEP, Priority, Proposal, Step};
use super::recorder::Summary;
use crate::{MemberIndex, MemberSet};

/// One proposer's state in one slot.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Proposer<V> {
    step: Step,
    proposal: Proposal<V>,
    replied: MemberSet,
    /// The best that this step's replies showed, of the field that this phase looks at.
    best: Option<Proposal<V>>,
    all_firsts_top: bool,
}

/// What a recorder's reply has led to.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Progress<V> {
    Waiting,
    /// The proposer is at a later step, and must send its requests for it.
    Advanced,
    Decided(V),
}

impl<V: Clone + Ord> Proposer<V> {
    /// `leads` may be true for one proposer at most, in the whole life of the slot.
    pub(super) fn new(value: V, leads: bool) -> Self {
        let priority = if leads { Priority::TOP } else { Priority::below_top(0) };
        Self::at(FIRST_STEP, Proposal { priority, value })
    }

    fn at(step: Step, proposal: Proposal<V>) -> Self {
        Self { step, proposal, replied: MemberSet::default(), best: None, all_firsts_top: true }
    }

    pub(super) fn step(&self) -> Step {
        self.step
    }

    pub(super) fn replied(&self) -> MemberSet {
        self.replied
    }

    pub(super) fn is_on_fast_path(&self) -> bool {
        self.proposal.is_leaders_opening(self.step)
    }

    /// Whether each recorder must get a priority of its own at this step.
    pub(super) fn draws_priorities(&self) -> bool {
        self.step.is_multiple_of(4) && !self.is_on_fast_path()
    }

    /// The proposal to send to one recorder.
    pub(super) fn request(&self, random: u64) -> Proposal<V> {
        let mut proposal = self.proposal.clone();
        if self.draws_priorities() {
            proposal.priority = Priority::below_top(random);
        }
        proposal
    }

    /// Takes the reply of `from` to this proposer's request at step `asked`.
    pub(super) fn on_reply(
        &mut self,
        from: MemberIndex,
        asked: Step,
        summary: Summary<V>,
        quorum: usize,
    ) -> Progress<V> {
        if summary.step > self.step {
            *self = Self::at(summary.step, summary.first);
            return Progress::Advanced;
        }
        // A reply to an earlier request can show the current step, but it does not show that
        // the recorder has seen the current proposal.
        if asked != self.step || !self.replied.insert(from) {
            return Progress::Waiting;
        }
        let phase = self.step % 4;
        self.all_firsts_top &= summary.first.priority == Priority::TOP;
        let shown = if phase == 0 { Some(summary.first) } else { summary.best_before };
        self.best = self.best.take().max(shown);
        if self.replied.len() < quorum {
            return Progress::Waiting;
        }

        let next = match (phase, self.best.take()) {
            (0, Some(best)) if self.all_firsts_top => return Progress::Decided(best.value),
            (2, Some(best)) if best == self.proposal => return Progress::Decided(best.value),
            (0 | 3, best) => best.expect("some recorder of any quorum saw the step before"),
            _ => self.proposal.clone(),
        };
        *self = Self::at(self.step + 1, next);
        Progress::Advanced
    }
}
