//! An exhaustive check of one slot's real code: three recorders, two proposers, two rounds.
//!
//! A request that was sent can reach any recorder at any later time, any number of times or never,
//! and its reply may be lost. Random priorities take both of two values, which makes ties common.

use std::collections::BTreeSet;

use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::MemberIndex;
use crate::quepaxa::fast_path::{FastPathVotes, vote_in};
use crate::quepaxa::proposal::{FIRST_STEP, Proposal, Step};
use crate::quepaxa::proposer::{Progress, Proposer};
use crate::quepaxa::recorder::{Register, Summary};

const QUORUM: usize = 2;

/// Phase 2 of each round, the last step at which it can decide.
const ONE_ROUND: Step = FIRST_STEP + 2;
const TWO_ROUNDS: Step = ONE_ROUND + 4;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    CountsLateReplies,
    ForgetsRaisedBest,
}

struct Slot {
    last_step: Step,
    leads: [bool; 2],
    flaw: Option<Flaw>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Request {
    step: Step,
    proposal: Proposal<u8>,
}

/// Everything that tells recorders apart. They are kept sorted, which folds symmetric states.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Recorder {
    register: Register<u8>,
    vote: Option<u8>,
    /// For each proposer, a reply that is still in flight, and the step that it was asked at.
    replies: [Option<(Step, Summary<u8>)>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    last_step: Step,
    recorders: [Recorder; 3],
    /// `None` once it has decided or used up its rounds.
    proposers: [Option<Proposer<u8>>; 2],
    sent: BTreeSet<Request>,
    /// One bit for each value that anyone has decided.
    decided: u8,
    decided_at_last: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Delivery {
    request: Request,
    recorder: usize,
    reply_to: Option<usize>,
}

fn requests_of(proposer: &Proposer<u8>) -> [Request; 2] {
    [0, 1].map(|random| Request { step: proposer.step(), proposal: proposer.request(random) })
}

impl State {
    fn enter_step(&mut self, index: usize, proposer: Option<Proposer<u8>>) {
        self.proposers[index] = proposer.filter(|proposer| proposer.step() <= self.last_step);
        self.sent.extend(self.proposers[index].iter().flat_map(requests_of));
        self.recorders.iter_mut().for_each(|recorder| recorder.replies[index] = None);
    }

    /// Hands a proposer the replies in flight, if they are enough to move it.
    fn deliver_replies(&mut self, index: usize) {
        let mut proposer = self.proposers[index].clone().unwrap();
        let step = proposer.step();
        for at in 0..3 {
            let Some((asked, summary)) = self.recorders[at].replies[index].clone() else {
                continue;
            };
            match proposer.on_reply(MemberIndex(at as u8), asked, summary, QUORUM) {
                Progress::Waiting if asked < step => self.recorders[at].replies[index] = None,
                Progress::Waiting => {}
                Progress::Advanced => return self.enter_step(index, Some(proposer)),
                Progress::Decided(value) => {
                    self.decided |= 1 << value;
                    self.decided_at_last |= step == self.last_step;
                    return self.enter_step(index, None);
                }
            }
        }
    }

    /// Plays a learner that hears every vote.
    fn count_votes(&mut self) {
        let mut tally = FastPathVotes::default();
        for (at, recorder) in self.recorders.iter().enumerate() {
            if let Some(value) = &recorder.vote
                && tally.count(MemberIndex(at as u8), value, QUORUM)
            {
                self.decided |= 1 << value;
            }
        }
    }

    /// Forgets requests that no recorder would record, and sorts the recorders.
    fn normalise(&mut self) {
        self.recorders.sort();
        let slowest = &self.recorders[0].register;
        if !slowest.is_blank() {
            self.sent.retain(|request| request.step >= slowest.summary().step);
        }
    }
}

impl Model for Slot {
    type State = State;
    type Action = Delivery;

    fn init_states(&self) -> Vec<State> {
        // Values break ties, so a leader must get a turn at holding each.
        let states = [[0, 1], [1, 0]].map(|values| {
            let mut state = State { last_step: self.last_step, ..State::default() };
            for (index, value) in values.into_iter().enumerate() {
                state.enter_step(index, Some(Proposer::new(value, self.leads[index])));
            }
            state
        });
        states[..if self.leads[0] == self.leads[1] { 1 } else { 2 }].to_vec()
    }

    fn actions(&self, state: &State, actions: &mut Vec<Delivery>) {
        if state.proposers == [None, None] {
            return;
        }
        for recorder in 0..3 {
            let delivery = |request: &Request, reply_to| Delivery {
                request: request.clone(),
                recorder,
                reply_to,
            };
            actions.extend(state.sent.iter().map(|request| delivery(request, None)));
            for (index, proposer) in state.proposers.iter().enumerate() {
                let Some(proposer) = proposer else { continue };
                // Any request of the step before stands in for this proposer's own late one.
                let late = state.sent.iter().find(|sent| sent.step + 1 == proposer.step());
                let answered = requests_of(proposer).into_iter().chain(late.cloned());
                actions.extend(answered.map(|request| delivery(&request, Some(index))));
            }
        }
    }

    fn next_state(&self, before: &State, delivery: Delivery) -> Option<State> {
        let Delivery { request, recorder, reply_to } = delivery;
        let mut state = before.clone();
        let recorder = &mut state.recorders[recorder];
        let unchanged = recorder.register.clone();
        recorder.register.record(request.step, request.proposal);
        let summary = recorder.register.summary();
        if self.flaw == Some(Flaw::ForgetsRaisedBest)
            && !unchanged.is_blank()
            && unchanged.summary() == summary
        {
            recorder.register = unchanged;
        }
        // With two leaders the tally would panic, before the fork that the test is after.
        if self.leads != [true; 2] {
            recorder.vote = recorder.vote.or(vote_in(&summary).copied());
        }
        if let Some(index) = reply_to {
            let ignores_echo = self.flaw == Some(Flaw::CountsLateReplies);
            let asked = if ignores_echo { summary.step } else { request.step };
            recorder.replies[index] = Some((asked, summary));
            state.deliver_replies(index);
        }
        state.count_votes();
        state.normalise();
        (state != *before).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("agreement", |_, state: &State| state.decided.count_ones() <= 1),
            Property::sometimes("the lesser value wins", |_, state: &State| state.decided == 1),
            Property::sometimes("the greater value wins", |_, state: &State| state.decided == 2),
            Property::sometimes("the last step decides", |_, state: &State| state.decided_at_last),
        ]
    }
}

fn check(last_step: Step, leads: [bool; 2], flaw: Option<Flaw>) -> impl Checker<Slot> {
    let checker = Slot { last_step, leads, flaw }.checker();
    let checker = checker.finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker
}

/// Two rounds have millions of states, so an unoptimised build checks one.
const DEPTH: Step = if cfg!(debug_assertions) { ONE_ROUND } else { TWO_ROUNDS };

#[test]
fn a_slot_with_a_leader_never_decides_two_values() {
    check(DEPTH, [true, false], None).assert_properties();
}

#[test]
fn a_slot_without_a_leader_never_decides_two_values() {
    check(DEPTH, [false, false], None).assert_properties();
}

#[test]
fn two_values_at_the_top_priority_fork_the_slot() {
    check(TWO_ROUNDS, [true, true], None).assert_any_discovery("agreement");
}

#[test]
fn counting_a_late_reply_forks_the_slot() {
    check(TWO_ROUNDS, [false; 2], Some(Flaw::CountsLateReplies)).assert_any_discovery("agreement");
}

#[test]
fn forgetting_a_raised_best_forks_the_slot() {
    check(TWO_ROUNDS, [false; 2], Some(Flaw::ForgetsRaisedBest)).assert_any_discovery("agreement");
}
