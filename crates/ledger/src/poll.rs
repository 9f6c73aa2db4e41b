//! One poll, which asks about every undecided payment at once.

use std::collections::{BTreeMap, BTreeSet};

use bitcoin::{OutPoint, Txid};
use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::{Parameters, Sample, Verdict, Voter};
use smallvec::SmallVec;

use crate::conflicts::Conflicts;
use crate::dag::Dag;
use crate::vertex::{PARENTS_MAX, Slots, VertexId};
use crate::wire::Answer;

struct Tally {
    slot: u8,
    payment: Txid,
    votes: u64,
}

struct Subject {
    vertex: VertexId,
    /// If not, only answers on its descendants speak of it.
    is_named: bool,
    /// Whether enough voters know it for it to stand for its ancestors.
    is_established: bool,
    /// Places in the list of subjects.
    parents: SmallVec<[usize; PARENTS_MAX]>,
    tallies: Vec<Tally>,
}

pub(crate) struct Poll {
    pub(crate) number: u64,
    pub(crate) began: Instant,
    pub(crate) sample: Sample,
    /// The votes of those that have answered.
    pub(crate) heard: u64,
    pub(crate) is_settled: bool,
    /// Descendants first.
    subjects: Vec<Subject>,
    /// For each coin with several spenders, their subjects and slots.
    contests: Vec<Vec<(usize, u8)>>,
}

impl Poll {
    pub(crate) fn new(
        number: u64,
        began: Instant,
        sample: Sample,
        (dag, conflicts): (&Dag, &Conflicts),
    ) -> Self {
        let places = BTreeMap::from_iter(dag.entries().rev().map(|(id, _)| id).zip(0..));
        // The lowest floor that a voter like this node would give on some descendant.
        let mut floors = vec![u64::MAX; places.len()];
        let (mut subjects, mut contests) = (Vec::new(), BTreeMap::<OutPoint, Vec<_>>::new());
        for (place, (vertex, entry)) in dag.entries().rev().enumerate() {
            let (mut tallies, mut is_established, mut is_plain) =
                (Vec::new(), true, !entry.is_exposed);
            for (slot, candidate) in entry.homes(conflicts).filter(|it| !conflicts.is_losing(it.1))
            {
                tallies.push(Tally { slot, payment: candidate.payment.id(), votes: 0 });
                is_established &= candidate.is_established();
                is_plain &= !candidate.is_contested || candidate.is_established();
                for &coin in candidate.payment.inputs().iter().filter(|_| candidate.is_contested) {
                    contests.entry(coin).or_default().push((place, slot));
                }
            }
            let is_named = !tallies.is_empty() && (!is_plain || floors[place] > vertex.height);
            let floor = floors[place].min(if is_named && is_established {
                entry.floor()
            } else {
                u64::MAX
            });
            let parents =
                SmallVec::from_iter(entry.parents.iter().filter_map(|it| places.get(it).copied()));
            parents.iter().for_each(|&parent| floors[parent] = floor.min(floors[parent]));
            subjects.push(Subject { vertex, is_named, is_established, parents, tallies });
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
            for (subject, votes) in self.subjects.iter_mut().zip(ballot) {
                subject
                    .tallies
                    .iter_mut()
                    .for_each(|it| it.votes += weight * (votes >> it.slot & 1));
            }
        }
        // A poll that can only fail must still show whether enough voters are there.
        let is_settled = |votes| parameters.is_settled(votes, self.sample.outstanding());
        self.is_settled |= is_settled(self.heard)
            && self.subjects.iter().flat_map(|it| &it.tallies).all(|it| is_settled(it.votes));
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
            ballot.push(if floors[place] <= subject.vertex.height {
                Slots::MAX
            } else {
                answer.votes
            });
            let floor = floors[place].min(answer.floor);
            subject.parents.iter().for_each(|&parent| floors[parent] = floor.min(floors[parent]));
        }
        let has_vote = |&&(place, slot): &&(usize, u8)| ballot[place] >> slot & 1 == 1;
        let doubled = self.contests.iter().filter(|it| it.iter().filter(has_vote).count() > 1);
        for &(place, slot) in BTreeSet::from_iter(doubled.flatten()) {
            ballot[place] &= !(1 << slot);
        }
        ballot
    }

    /// Each payment's own, oldest first. With its vertex, if that was not named.
    pub(crate) fn verdicts(
        self,
        parameters: Parameters,
    ) -> impl Iterator<Item = (Txid, Verdict, Option<VertexId>)> {
        self.subjects.into_iter().rev().flat_map(
            move |Subject { vertex, is_named, tallies, .. }| {
                let unnamed = (!is_named).then_some(vertex);
                tallies
                    .into_iter()
                    .map(move |it| (it.payment, parameters.verdict(it.votes), unnamed))
            },
        )
    }
}
