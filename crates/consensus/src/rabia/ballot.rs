//! Weak-MVC: one member's part in one slot.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{MEMBERS_MAX, MemberIndex, MemberSet, QuorumConfig};

/// Numbers the binary rounds, from 1.
pub(super) type Round = u32;

/// The bit says whether the slot takes the `candidate`: the value that a majority proposed.
///
/// Whoever knows the candidate passes it on. Otherwise the coin could take a value that only dead
/// members know.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Statement<V> {
    Proposal(V),
    State {
        round: Round,
        bit: bool,
        candidate: Option<V>,
    },
    Vote {
        round: Round,
        /// `None` is the paper's "?".
        bit: Option<bool>,
        candidate: Option<V>,
    },
}

impl<V> Statement<V> {
    /// Numbers a member's statements in a slot, from 1.
    pub(super) fn step(&self) -> u64 {
        match *self {
            Self::Proposal(_) => 1,
            Self::State { round, .. } => 2 * u64::from(round),
            Self::Vote { round, .. } => 2 * u64::from(round) + 1,
        }
    }

    pub(super) fn value(&self) -> Option<&V> {
        match self {
            Self::Proposal(value) => Some(value),
            Self::State { candidate, .. } | Self::Vote { candidate, .. } => candidate.as_ref(),
        }
    }
}

/// How a slot has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome<V> {
    Taken(V),
    Forfeited,
}

/// The states or the votes of one round.
#[derive(Clone, Copy, Debug, Default)]
struct RoundVotes {
    senders: MemberSet,
    for_bit: [usize; 2],
}

impl RoundVotes {
    fn count(&mut self, from: MemberIndex, bit: Option<bool>) {
        if let (true, Some(bit)) = (self.senders.insert(from), bit) {
            self.for_bit[usize::from(bit)] += 1;
        }
    }

    fn bit_seen(self, times: usize) -> Option<bool> {
        [false, true].into_iter().find(|&bit| self.for_bit[usize::from(bit)] >= times)
    }
}

/// What one member has said and heard in one slot.
#[derive(Clone, Debug)]
pub(super) struct Ballot<V> {
    /// This member's statements. They count, like any other's, only once it hears them.
    said: Vec<Statement<V>>,
    proposers: MemberSet,
    /// In the order of their arrival, and how many made each.
    proposals: Vec<(V, usize)>,
    states: BTreeMap<Round, RoundVotes>,
    votes: BTreeMap<Round, RoundVotes>,
    candidate: Option<V>,
    /// The furthest that each member has been heard to get.
    steps: [u64; MEMBERS_MAX],
}

impl<V> Default for Ballot<V> {
    fn default() -> Self {
        let (said, proposers, proposals, states, votes, candidate, steps) = Default::default();
        Self { said, proposers, proposals, states, votes, candidate, steps }
    }
}

impl<V: Clone + Eq> Ballot<V> {
    pub(super) fn said(&self) -> &[Statement<V>] {
        &self.said
    }

    pub(super) fn say(&mut self, statement: Statement<V>) {
        self.said.push(statement);
    }

    pub(super) fn first_proposal(&self) -> Option<&V> {
        self.proposals.first().map(|(value, _)| value)
    }

    pub(super) fn hear(
        &mut self,
        quorums: QuorumConfig,
        from: MemberIndex,
        statement: Statement<V>,
    ) {
        self.steps[from.index()] = statement.step().max(self.steps[from.index()]);
        let candidate = match statement {
            Statement::Proposal(value) => self.count_proposal(from, value, quorums.quorum()),
            Statement::State { round, bit, candidate } => {
                self.states.entry(round).or_default().count(from, Some(bit));
                candidate
            }
            Statement::Vote { round, bit, candidate } => {
                self.votes.entry(round).or_default().count(from, bit);
                candidate
            }
        };
        self.candidate = self.candidate.take().or(candidate);
    }

    /// Returns the value if a majority has now proposed it.
    fn count_proposal(&mut self, from: MemberIndex, value: V, majority: usize) -> Option<V> {
        self.proposers.insert(from).then_some(())?;
        let at =
            self.proposals.iter().position(|(known, _)| *known == value).unwrap_or_else(|| {
                self.proposals.push((value, 0));
                self.proposals.len() - 1
            });
        let (value, count) = &mut self.proposals[at];
        *count += 1;
        (*count >= majority).then(|| value.clone())
    }

    /// What to say next, once a quorum has got as far as this member.
    pub(super) fn next(
        &self,
        quorums: QuorumConfig,
        coin: impl Fn(Round) -> bool,
    ) -> Option<Statement<V>> {
        let full = |tally: &&RoundVotes| tally.senders.len() >= quorums.quorum();
        let candidate = || self.candidate.clone();
        match *self.said.last()? {
            Statement::Proposal(_) if self.proposers.len() < quorums.quorum() => None,
            Statement::Proposal(_) => {
                let bit = self.candidate.is_some();
                Some(Statement::State { round: 1, bit, candidate: candidate() })
            }
            Statement::State { round, .. } => {
                let bit = self.states.get(&round).filter(full)?.bit_seen(quorums.quorum());
                Some(Statement::Vote { round, bit, candidate: candidate() })
            }
            Statement::Vote { round, .. } => {
                let seen = self.votes.get(&round).filter(full)?.bit_seen(1);
                let bit = seen.unwrap_or_else(|| coin(round));
                Some(Statement::State { round: round + 1, bit, candidate: candidate() })
            }
        }
    }

    /// Enough votes that every quorum has one of them decide, whoever sees them. So does one
    /// proposal by all, since nobody can then state a 0.
    pub(super) fn outcome(&self, quorums: QuorumConfig) -> Option<Outcome<V>> {
        let in_every_quorum = quorums.size().div_ceil(2);
        let is_unanimous = self.proposals.iter().any(|&(_, count)| count == quorums.size());
        let voted = || self.votes.values().find_map(|tally| tally.bit_seen(in_every_quorum));
        Some(match is_unanimous || voted()? {
            true => Outcome::Taken(self.candidate.clone().expect("a 1 comes with its candidate")),
            false => Outcome::Forfeited,
        })
    }

    /// The furthest that anybody has been heard to get.
    pub(super) fn rounds(&self) -> u64 {
        self.steps.iter().fold(1, |rounds, step| rounds.max(step / 2))
    }

    /// Those that may be waiting for a statement that this member has not made.
    pub(super) fn ahead(&self, quorums: QuorumConfig) -> MemberSet {
        quorums
            .others()
            .iter()
            .filter(|it| self.steps[it.index()] > self.said.len() as u64)
            .collect()
    }
}
