//! Decisions: those still to apply, and those that a peer may yet ask for.

use std::collections::{BTreeMap, VecDeque};

use hedgerow_consensus::{Decision, Position};

use crate::roster::EpochNumber;

/// The most decisions in one message.
const PAGE_DECISIONS: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct History {
    /// The position just below the first of `prefix`.
    floor: Position,
    prefix: VecDeque<Decision>,
    /// Decisions that a hole parts from the prefix.
    ahead: BTreeMap<Position, Decision>,
}

impl History {
    /// Everything up to here is known only through a snapshot.
    pub(crate) fn floor(&self) -> Position {
        self.floor
    }

    /// Everything up to here is decided.
    pub(crate) fn decided(&self) -> Position {
        self.floor + self.prefix.len() as Position
    }

    pub(crate) fn get(&self, position: Position) -> Option<&Decision> {
        let index = usize::try_from(position.checked_sub(self.floor + 1)?).ok()?;
        self.prefix.get(index).or_else(|| self.ahead.get(&position))
    }

    pub(crate) fn knows(&self, position: Position) -> bool {
        position <= self.floor || self.get(position).is_some()
    }

    /// Returns whether the decision is new.
    pub(crate) fn insert(&mut self, position: Position, decision: &Decision) -> bool {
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

    pub(crate) fn page(&self, positions: impl Iterator<Item = Position>) -> Vec<Decision> {
        positions.map_while(|position| self.get(position)).take(PAGE_DECISIONS).cloned().collect()
    }

    /// The same where a peer believes only what ends with a proof.
    pub(crate) fn proven_page(&self, first: Position) -> Vec<Decision> {
        let (mut page, mut proven) = (Vec::new(), 0);
        while let Some(next) = self.get(first + page.len() as Position)
            && (page.len() < PAGE_DECISIONS || proven == 0)
        {
            page.push(next.clone());
            proven = if next.proof.is_empty() { proven } else { page.len() };
        }
        page.truncate(proven);
        page
    }

    /// Forgets the decisions up to `position`, which must be in the prefix, and yields them.
    pub(crate) fn trim(&mut self, position: Position) -> impl Iterator<Item = Decision> {
        let count = position.saturating_sub(self.floor);
        self.floor += count;
        self.prefix.drain(..count as usize)
    }

    pub(crate) fn skip_to(&mut self, position: Position) {
        self.trim(position.min(self.decided())).for_each(drop);
        self.floor = self.floor.max(position);
        self.ahead.retain(|&later, _| later > position);
        self.extend_prefix();
    }

    /// Every known decision after `position`.
    pub(crate) fn after(&self, position: Position) -> impl Iterator<Item = (Position, &Decision)> {
        let prefix = (self.floor + 1..).zip(&self.prefix);
        let ahead = self.ahead.iter().map(|(&position, decision)| (position, decision));
        prefix.skip(position.saturating_sub(self.floor) as usize).chain(ahead)
    }
}

/// The last decision that has a proof, of this epoch and the one before. They outlast checkpoints,
/// since this member may be the only honest one that has seen them. Its peers have the blocks.
#[derive(Debug, Default)]
pub(crate) struct Anchors(BTreeMap<EpochNumber, (Position, Decision)>);

impl Anchors {
    pub(crate) fn offer(&mut self, epoch: EpochNumber, position: Position, decision: &Decision) {
        if !decision.proof.is_empty() && self.of(epoch).is_none_or(|(last, _)| *last < position) {
            self.0.insert(epoch, (position, decision.clone()));
            self.0.retain(|&earlier, _| earlier + 1 >= epoch);
        }
    }

    pub(crate) fn of(&self, epoch: EpochNumber) -> Option<&(Position, Decision)> {
        self.0.get(&epoch)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (EpochNumber, Position, Decision)> {
        self.0.iter().map(|(&epoch, (position, decision))| (epoch, *position, decision.clone()))
    }
}
