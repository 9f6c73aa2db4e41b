//! Slush, Snowflake and Snowball, for any number of values.

use std::collections::BTreeMap;

use super::{Parameters, Sample, Verdict, Voter};

/// What the polls so far have said of one value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conviction {
    /// How many it has won.
    pub confidence: u32,
    /// How many of the last were convincing.
    pub streak: u32,
}

impl Conviction {
    /// Adds a poll.
    pub fn record(&mut self, verdict: Verdict) {
        self.confidence = self.confidence.saturating_add((verdict != Verdict::Failed).into());
        self.streak =
            if verdict == Verdict::Convincing { self.streak.saturating_add(1) } else { 0 };
    }
}

/// The answers to one poll.
pub struct Poll<V> {
    sample: Sample,
    votes: BTreeMap<V, u64>,
}

impl<V: Ord> Poll<V> {
    /// A poll that nobody has answered.
    pub fn new(sample: Sample) -> Self {
        Self { sample, votes: BTreeMap::new() }
    }

    /// Counts a voter's first answer.
    pub fn answer(&mut self, voter: Voter, value: V) {
        if let Some(votes) = self.sample.take(voter) {
            *self.votes.entry(value).or_default() += votes;
        }
    }

    /// Whether it can end without the remaining answers.
    pub fn is_settled(&self, parameters: &Parameters) -> bool {
        let is_settled = |&votes| parameters.is_settled(votes, self.sample.outstanding());
        is_settled(self.votes.values().max().unwrap_or(&0))
    }
}

/// How much a node remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Follows each majority, and decides after this many polls. It bears no Byzantine members.
    Slush(u32),
    /// Follows each majority, and decides after a streak.
    Snowflake,
    /// Follows the value that has won most polls, and decides after a streak.
    Snowball,
}

/// One node's part in deciding one value.
pub struct Snow<V> {
    variant: Variant,
    parameters: Parameters,
    preference: V,
    convictions: BTreeMap<V, Conviction>,
    polls: u32,
    is_decided: bool,
}

impl<V: Clone + Ord> Snow<V> {
    /// Starts from the first value that this node has met.
    pub fn new(variant: Variant, parameters: Parameters, preference: V) -> Self {
        let convictions = BTreeMap::from([(preference.clone(), Conviction::default())]);
        Self { variant, parameters, preference, convictions, polls: 0, is_decided: false }
    }

    /// What it answers to polls, which is its decision once it has one.
    pub fn preference(&self) -> &V {
        &self.preference
    }

    /// It never changes.
    pub fn decision(&self) -> Option<&V> {
        self.is_decided.then_some(&self.preference)
    }

    /// Takes a poll that is settled or out of time. Answers that are missing are not made up for.
    pub fn record(&mut self, poll: Poll<V>) {
        if self.is_decided {
            return;
        }
        let leader = poll.votes.into_iter().max_by_key(|&(_, votes)| votes);
        let winner = leader.map(|(value, votes)| (value, self.parameters.verdict(votes)));
        let winner = winner.filter(|&(_, verdict)| verdict != Verdict::Failed);
        for (value, conviction) in &mut self.convictions {
            if winner.as_ref().is_none_or(|(winner, _)| winner != value) {
                conviction.record(Verdict::Failed);
            }
        }
        self.polls += 1;
        if let Some((value, verdict)) = winner {
            let to_beat = self.convictions[&self.preference].confidence;
            let conviction = self.convictions.entry(value.clone()).or_default();
            conviction.record(verdict);
            self.is_decided = conviction.streak >= self.parameters.beta_rogue;
            let is_loyal = self.variant == Variant::Snowball && conviction.confidence <= to_beat;
            if self.is_decided || !is_loyal {
                self.preference = value;
            }
        }
        if let Variant::Slush(polls) = self.variant {
            self.is_decided = self.polls >= polls;
        }
    }
}
