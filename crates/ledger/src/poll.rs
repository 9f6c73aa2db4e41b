//! One poll, which asks about every undecided payment at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bitcoin::{OutPoint, Txid};
use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::{Parameters, Sample, Voter};
use smallvec::{SmallVec, smallvec};

use crate::conflicts::Conflicts;
use crate::dag::Dag;
use crate::vertex::{PARENTS_MAX, Slots, VertexId, each_slot};
use crate::wire::Answer;

/// One vertex's part in a poll.
pub(crate) struct Subject {
    pub(crate) vertex: VertexId,
    /// If not, only answers on its descendants speak of it.
    pub(crate) is_named: bool,
    /// Whether enough voters know it for it to stand for its ancestors.
    is_established: bool,
    /// Places in the list of subjects.
    parents: SmallVec<[usize; PARENTS_MAX]>,
    payments: Arc<[Txid]>,
    pub(crate) polled: Slots,
    /// Those, in groups that all voters have treated alike, with their votes. Mostly there is one.
    tallies: SmallVec<[(Slots, u64); 2]>,
}

impl Subject {
    fn count(&mut self, ballot: Slots, weight: u64) {
        for at in 0..self.tallies.len() {
            let (slots, votes) = self.tallies[at];
            if slots & ballot != 0 {
                self.tallies[at] = (slots & ballot, votes + weight);
                self.tallies.extend((slots & !ballot != 0).then_some((slots & !ballot, votes)));
            }
        }
    }

    /// Each payment's own.
    pub(crate) fn votes(&self) -> impl Iterator<Item = (Txid, u64)> {
        let each =
            move |&(slots, votes)| each_slot(slots).map(move |at| (self.payments[at], votes));
        self.tallies.iter().flat_map(each)
    }
}

/// A poll that is under way, and the answers so far.
pub(crate) struct Poll {
    pub(crate) number: u64,
    pub(crate) began: Instant,
    sample: Sample,
    /// The votes of those that have answered.
    pub(crate) heard: u64,
    pub(crate) is_settled: bool,
    /// Descendants first.
    pub(crate) subjects: Vec<Subject>,
    /// For each coin with several spenders, their subjects and slots.
    contests: Vec<Vec<(usize, usize)>>,
}

impl Poll {
    pub(crate) fn new(
        number: u64,
        began: Instant,
        sample: Sample,
        (dag, conflicts): (&Dag, &Conflicts),
    ) -> Self {
        let ids = Vec::from_iter(dag.entries().rev().map(|(id, _)| id));
        let place_of = |id: &VertexId| ids.binary_search_by(|other| id.cmp(other)).ok();
        // The lowest floor that a voter like this node would give on some descendant.
        let mut floors = vec![u64::MAX; ids.len()];
        let (mut subjects, mut contests) = (Vec::new(), BTreeMap::<OutPoint, Vec<_>>::new());
        for (place, (vertex, entry)) in dag.entries().rev().enumerate() {
            let (mut polled, mut may_be_implied) = (entry.homes(), !entry.is_exposed);
            for (slot, candidate) in entry.candidates(entry.contested(), conflicts) {
                if conflicts.is_losing(candidate) {
                    polled &= !(1 << slot);
                } else {
                    may_be_implied &= candidate.is_established();
                    let coins = candidate.payment.inputs().iter();
                    coins.for_each(|&coin| contests.entry(coin).or_default().push((place, slot)));
                }
            }
            let is_named = polled != 0 && !(may_be_implied && floors[place] <= vertex.height);
            let is_established = entry.is_established || polled == 0;
            let floor = floors[place].min(if is_named && is_established {
                entry.floor()
            } else {
                u64::MAX
            });
            let parents = SmallVec::from_iter(entry.parents.iter().filter_map(place_of));
            parents.iter().for_each(|&parent| floors[parent] = floor.min(floors[parent]));
            let (payments, tallies) =
                (entry.ids.clone(), if polled == 0 { smallvec![] } else { smallvec![(polled, 0)] });
            subjects.push(Subject {
                vertex,
                is_named,
                is_established,
                parents,
                payments,
                polled,
                tallies,
            });
        }
        let contests = contests.into_values().filter(|spenders| spenders.len() > 1).collect();
        Self { number, began, sample, heard: 0, is_settled: false, subjects, contests }
    }

    /// What to ask about.
    pub(crate) fn names(&self) -> Vec<VertexId> {
        self.subjects.iter().filter(|it| it.is_named).map(|it| it.vertex).collect()
    }

    /// What a bystander may not have heard of.
    pub(crate) fn news(&self) -> Vec<VertexId> {
        self.subjects.iter().filter(|it| !it.is_established).map(|it| it.vertex).collect()
    }

    /// Counts a voter's first reply, or its absence. Returns whether it was awaited.
    pub(crate) fn hear(
        &mut self,
        voter: Voter,
        answers: Option<&[Answer]>,
        parameters: &Parameters,
    ) -> bool {
        let Some(weight) = self.sample.take(voter) else { return false };
        if let Some(answers) = answers.filter(|_| !self.is_settled) {
            self.heard += weight;
            let ballot = self.ballot(answers);
            self.subjects.iter_mut().zip(ballot).for_each(|(it, votes)| it.count(votes, weight));
        }
        // A poll that can only fail must still show whether enough voters are there.
        let is_settled = |votes| parameters.is_settled(votes, self.sample.outstanding());
        self.is_settled = self.is_settled
            || is_settled(self.heard)
                && self.subjects.iter().flat_map(|it| &it.tallies).all(|it| is_settled(it.1));
        true
    }

    /// One voter's votes in each subject, pushed down to ancestors. Votes for both sides of a
    /// contest count for neither.
    fn ballot(&self, answers: &[Answer]) -> Vec<Slots> {
        let (mut answers, mut floors) = (answers.iter(), vec![u64::MAX; self.subjects.len()]);
        let mut ballot = Vec::with_capacity(self.subjects.len());
        for (place, subject) in self.subjects.iter().enumerate() {
            let answer =
                subject.is_named.then(|| answers.next()).flatten().unwrap_or(&Answer::NONE);
            let is_implied = floors[place] <= subject.vertex.height;
            ballot.push(if is_implied { Slots::MAX } else { answer.votes });
            let floor = floors[place].min(answer.floor);
            subject.parents.iter().for_each(|&parent| floors[parent] = floor.min(floors[parent]));
        }
        let has_vote = |&&(place, slot): &&(usize, usize)| ballot[place] >> slot & 1 == 1;
        let doubled = self.contests.iter().filter(|it| it.iter().filter(has_vote).count() > 1);
        for &(place, slot) in BTreeSet::from_iter(doubled.flatten()) {
            ballot[place] &= !(1 << slot);
        }
        ballot
    }
}
