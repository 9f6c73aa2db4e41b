//! Decisions: those still to deliver, and those that a peer may yet ask for.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use hedgerow_consensus::{Decision, LogPosition};

use crate::protocol::{EpochNumber, Record};

/// The most decisions in one message.
const PAGE_DECISIONS: usize = 1024;

/// One epoch's decisions, from the oldest that is kept.
#[derive(Debug, Default)]
pub(crate) struct History {
    /// The position just below the first of `prefix`.
    floor: LogPosition,
    prefix: VecDeque<Decision>,
    /// Decisions that a hole parts from the prefix.
    ahead: BTreeMap<LogPosition, Decision>,
}

impl History {
    /// Everything up to here is known only through a snapshot.
    pub(crate) fn floor(&self) -> LogPosition {
        self.floor
    }

    /// Everything up to here is decided.
    pub(crate) fn decided(&self) -> LogPosition {
        self.floor + self.prefix.len() as LogPosition
    }

    pub(crate) fn get(&self, position: LogPosition) -> Option<&Decision> {
        let index = usize::try_from(position.checked_sub(self.floor + 1)?).ok()?;
        self.prefix.get(index).or_else(|| self.ahead.get(&position))
    }

    pub(crate) fn knows(&self, position: LogPosition) -> bool {
        position <= self.floor || self.get(position).is_some()
    }

    /// Returns whether the decision is new.
    pub(crate) fn insert(&mut self, position: LogPosition, decision: &Decision) -> bool {
        if let Some(known) = self.get(position) {
            assert!(known == decision, "position {position} was decided twice, and differently");
            return false;
        }
        if position <= self.floor {
            return false;
        }
        self.ahead.insert(position, decision.clone());
        self.extend_prefix();
        true
    }

    fn extend_prefix(&mut self) {
        while let Some(next) = self.ahead.remove(&(self.decided() + 1)) {
            self.prefix.push_back(next);
        }
    }

    /// The decisions at `positions` that fit into one message, up to the last with which it `may_end`.
    /// If it may end with none of those, the page goes on to the first with which it may.
    pub(crate) fn page(
        &self,
        positions: RangeInclusive<LogPosition>,
        may_end: impl Fn(&Decision) -> bool,
    ) -> Vec<Decision> {
        let mut page = Vec::new();
        let mut length = 0;
        for position in *positions.start().. {
            let is_wanted = positions.contains(&position) && page.len() < PAGE_DECISIONS;
            let Some(next) = self.get(position).filter(|_| is_wanted || length == 0) else { break };
            page.push(next.clone());
            if may_end(next) {
                length = page.len();
            }
        }
        page.truncate(length);
        page
    }

    /// Forgets the decisions up to `position`, which must be in the prefix, and yields them.
    pub(crate) fn trim(&mut self, position: LogPosition) -> impl Iterator<Item = Decision> {
        let count = position.saturating_sub(self.floor);
        self.floor += count;
        self.prefix.drain(..count as usize)
    }

    pub(crate) fn skip_to(&mut self, position: LogPosition) {
        self.trim(position.min(self.decided())).for_each(drop);
        self.floor = self.floor.max(position);
        self.ahead.retain(|&later, _| later > position);
        self.extend_prefix();
    }

    /// Every known decision after `position`.
    pub(crate) fn after(
        &self,
        position: LogPosition,
    ) -> impl Iterator<Item = (LogPosition, &Decision)> {
        let prefix = (self.floor + 1..).zip(&self.prefix);
        let ahead = self.ahead.iter().map(|(&position, decision)| (position, decision));
        prefix.skip(position.saturating_sub(self.floor) as usize).chain(ahead)
    }
}

/// The last decision that has a proof, of this epoch and the one before. They outlast checkpoints,
/// since this member may be the only honest one that has seen them. Its peers have the blocks.
#[derive(Debug, Default)]
pub(crate) struct LastProven(BTreeMap<EpochNumber, ProvenDecision>);

/// A decision that has a proof, and its position.
#[derive(Clone, Debug)]
pub(crate) struct ProvenDecision {
    pub(crate) position: LogPosition,
    pub(crate) decision: Decision,
}

impl LastProven {
    pub(crate) fn offer(&mut self, epoch: EpochNumber, position: LogPosition, decision: &Decision) {
        if !decision.proof.is_empty() && self.of(epoch).is_none_or(|last| last.position < position)
        {
            self.0.insert(epoch, ProvenDecision { position, decision: decision.clone() });
            self.0.retain(|&earlier, _| earlier + 1 >= epoch);
        }
    }

    pub(crate) fn of(&self, epoch: EpochNumber) -> Option<&ProvenDecision> {
        self.0.get(&epoch)
    }

    pub(crate) fn live_records(&self) -> impl Iterator<Item = Record> {
        self.0
            .iter()
            .map(|(&epoch, last)| Record::LastProven(epoch, last.position, last.decision.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte is a decision, and a capital is one that has a proof.
    fn history(decisions: &str) -> History {
        let mut history = History::default();
        for (position, byte) in (1..).zip(decisions.bytes()) {
            let proof = Vec::from_iter(byte.is_ascii_uppercase().then_some(1));
            history
                .insert(position, &Decision { payload: vec![byte], proof, ..Decision::default() });
        }
        history
    }

    #[test]
    fn a_page_ends_at_a_proof_even_if_that_lies_beyond_what_was_asked_for() {
        let page = |positions| {
            let page = history("aBcdEf").page(positions, |decision| !decision.proof.is_empty());
            String::from_iter(page.iter().map(|decision| char::from(decision.payload[0])))
        };
        assert_eq!([1..=4, 3..=3, 1..=9, 6..=6].map(page), ["aB", "cdE", "aBcdE", ""]);
    }

    #[test]
    fn a_decision_beyond_a_hole_counts_once_the_hole_is_filled() {
        let mut history = history("a");
        history.insert(3, &Decision::default());
        assert_eq!(history.decided(), 1);
        history.insert(2, &Decision::default());
        assert_eq!(history.decided(), 3);
    }
}
