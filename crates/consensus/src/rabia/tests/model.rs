//! An exhaustive check of one slot's real code: every proposal, quorum and coin.
//!
//! A member takes each step as if it had just restarted, knowing only what it has said and what
//! any set of members said at the step before.

use stateright::{Checker, Model, Property};

use crate::rabia::ballot::{Ballot, Outcome, Statement};
use crate::{MemberIndex, QuorumConfig};

struct Slot {
    size: usize,
    rounds: usize,
}

/// What each member has said, sorted, which folds symmetric states.
type Said = Vec<Vec<Statement<u8>>>;

/// The coin's bits, and that.
type State = (u8, Said);

impl Slot {
    fn ballot_that_hears<'a>(
        &self,
        statements: impl Iterator<Item = (usize, &'a Statement<u8>)>,
    ) -> Ballot<u8> {
        let (mut ballot, quorums) = (Ballot::default(), QuorumConfig::new(0, self.size));
        statements.for_each(|(from, it)| ballot.hear(quorums, MemberIndex(from as u8), it.clone()));
        ballot
    }

    /// What a learner could decide from the statements of any one step.
    fn outcomes(&self, said: &Said) -> Vec<Outcome<u8>> {
        let at_step = |step| {
            let statements =
                said.iter().enumerate().filter_map(|(by, it)| Some((by, it.get(step)?)));
            self.ballot_that_hears(statements).outcome(QuorumConfig::new(0, self.size))
        };
        let mut outcomes = Vec::from_iter((0..=2 * self.rounds).filter_map(at_step));
        outcomes.dedup();
        outcomes
    }
}

impl Model for Slot {
    type State = State;
    /// A member, and one bit for each that it hears.
    type Action = (usize, u8);

    fn init_states(&self) -> Vec<State> {
        let with_ones = |ones| (0..self.size).map(move |at| u8::from(at + ones >= self.size));
        let said = |ones| Vec::from_iter(with_ones(ones).map(|it| vec![Statement::Proposal(it)]));
        let coins = || 0..1 << (self.rounds - 1);
        (0..=self.size / 2).flat_map(|ones| coins().map(move |coin| (coin, said(ones)))).collect()
    }

    /// Hearing later changes nothing, so only the members that are furthest behind need a turn.
    fn actions(&self, (_, said): &State, actions: &mut Vec<(usize, u8)>) {
        let least = said.iter().map(Vec::len).min().unwrap();
        let member = said.iter().position(|it| it.len() == least).unwrap();
        actions.extend((0..1 << self.size).map(|heard| (member, heard)));
        actions.retain(|_| least <= 2 * self.rounds);
    }

    fn next_state(&self, (coin, said): &State, (me, heard): (usize, u8)) -> Option<State> {
        let (own, step) = (&said[me], said[me].len() - 1);
        let others = (0..self.size).filter(|from| heard >> from & 1 == 1);
        let statements = others.map(|from| (from, &said[from][step]));
        let mut ballot = self.ballot_that_hears(statements);
        ballot.say(own[step].clone());
        let next =
            ballot.next(QuorumConfig::new(0, self.size), |round| coin >> (round - 1) & 1 == 1)?;
        let mut said = said.clone();
        said[me].push(next);
        said.sort_by_cached_key(|statements| postcard::to_stdvec(statements).unwrap());
        Some((*coin, said))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("agreement", |slot: &Self, it: &State| {
                slot.outcomes(&it.1).len() <= 1
            }),
            // The lesser value is always the one that a majority may have proposed.
            Property::always("validity", |slot: &Self, it: &State| {
                !slot.outcomes(&it.1).contains(&Outcome::Taken(1))
            }),
            Property::sometimes("a slot is taken", |slot: &Self, it: &State| {
                slot.outcomes(&it.1) == [Outcome::Taken(0)]
            }),
            Property::sometimes("a slot is forfeited", |slot: &Self, it: &State| {
                slot.outcomes(&it.1) == [Outcome::Forfeited]
            }),
        ]
    }
}

#[test]
fn a_slot_never_has_two_outcomes() {
    let rounds = if cfg!(debug_assertions) { [2, 2, 1] } else { [3, 3, 2] };
    for (size, rounds) in (3..).zip(rounds) {
        let checker = Slot { size, rounds }.checker().spawn_dfs().join();
        println!("{size} members, {rounds} rounds: {} states", checker.unique_state_count());
        checker.assert_properties();
    }
}
