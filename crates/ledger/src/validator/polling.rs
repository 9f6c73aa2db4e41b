//! Asking, and answering, what is preferred.
//!
//! A query is answered at once, from what was known and on disk before it came. So a streak grows
//! only once most of the stake holds a payment, and by then a rival is known too.

use std::collections::BTreeSet;

use hedgerow_consensus::Alarm;
use hedgerow_consensus::snow::{Verdict, Voter};

use super::Validator;
use crate::conflicts::Exit;
use crate::dag::Source;
use crate::poll::Poll;
use crate::wire::{Answer, NAMES_MAX, RIVALS_NAMED_MAX};
use crate::{Message, VertexId};

impl Validator {
    /// What it would answer now, and some vertices that it prefers instead.
    pub fn answers(&mut self, names: &[VertexId]) -> (Vec<Answer>, Vec<VertexId>) {
        if !self.is_ready() {
            return Default::default();
        }
        self.refresh();
        let answer =
            |&id| self.dag.answer(id, &self.conflicts, &self.books).unwrap_or((Answer::NONE, None));
        let (answers, rivals): (_, Vec<_>) = names.iter().map(answer).unzip();
        (answers, rivals.into_iter().flatten().take(RIVALS_NAMED_MAX).collect())
    }

    pub(super) fn on_query(&mut self, from: Voter, number: u64, names: &[VertexId]) {
        let (answers, rivals) = self.answers(names);
        for (&name, _) in
            names.iter().zip(&answers).filter(|(id, _)| !self.is_whole(**id)).collect::<Vec<_>>()
        {
            self.look_into(from, name);
        }
        self.send(from, &Message::Votes(number, answers, rivals));
    }

    fn is_whole(&self, id: VertexId) -> bool {
        self.dag.get(id).is_some_and(|entry| entry.is_whole())
    }

    pub(super) fn on_votes(
        &mut self,
        from: Voter,
        number: u64,
        answers: &[Answer],
        rivals: &[VertexId],
    ) {
        let Some(poll) = self.polls.iter_mut().find(|poll| poll.number == number) else { return };
        let enough = u64::from(self.parameters.alpha_confidence);
        let was_enough = poll.heard >= enough;
        // One that is bootstrapping has nothing to say.
        if !poll.hear(from, Some(answers).filter(|it| !it.is_empty()), &self.parameters) {
            return;
        }
        if !was_enough && poll.heard >= enough {
            self.tempo.on_enough_answers(self.now - poll.began);
        }
        rivals.iter().for_each(|&rival| self.look_into_rival(from, rival));
    }

    pub(super) fn on_unreachable(&mut self, peer: Voter) {
        self.polls.iter_mut().for_each(|poll| _ = poll.hear(peer, None, &self.parameters));
    }

    pub(super) fn begin_poll(&mut self, alarm: &mut Alarm) {
        let (k, concurrent_polls) = (self.parameters.k, self.parameters.concurrent_polls);
        let next = |it: &Self| it.tempo.next_poll(it.conflicts.len(), concurrent_polls);
        // One that waits for its last voters need not hold up the next.
        let may_poll = self.is_ready() && self.polls.len() < 2 * usize::from(concurrent_polls);
        if !may_poll || self.conflicts.len() == 0 || !alarm.is_due(next(self)) {
            return;
        }
        self.tempo.polled_at = self.now;
        alarm.is_due(next(self));
        self.refresh();
        if self.dag.polled().next().is_none() {
            return;
        }
        let number = self.next_number();
        alarm.after(self.tempo.patience());
        let sample = self.genesis.stakes.sample(k, &mut self.rng);
        let (voters, poll) = (
            BTreeSet::from_iter(sample.awaited()),
            Poll::new(number, self.now, sample, (&self.dag, &self.conflicts)),
        );
        let [names, news] = [poll.names(), poll.news()].map(|mut all| {
            all.truncate(NAMES_MAX);
            all
        });
        self.polls.push_back(poll);

        // Draws that repeat leave room for more bystanders.
        let spare = usize::from(k) + 1 - voters.len();
        let bystanders = self.any_peers(spare).into_iter().filter(|it| !voters.contains(it));
        self.send_to_all(bystanders, &Message::Offer(news));
        if voters.contains(&self.me) {
            let (answers, _) = self.answers(&names);
            self.on_votes(self.me, number, &answers, &[]);
        }
        self.send_to_all(voters, &Message::Query(number, names));
    }

    /// In the order of their beginning, so that a streak means what it says.
    pub(super) fn conclude_polls(&mut self, alarm: &mut Alarm) {
        while let Some(poll) = self
            .polls
            .pop_front_if(|it| it.is_settled || alarm.is_due(it.began + self.tempo.patience()))
        {
            let has_quorum = poll.heard >= self.parameters.alpha_confidence.into();
            if !has_quorum && !poll.is_settled {
                self.tempo.on_timeout();
            }
            let mut is_convincing = false;
            for (id, verdict, unnamed) in poll.verdicts(self.parameters) {
                let Some(candidate) = self.conflicts.get_mut(id) else { continue };
                if has_quorum {
                    candidate.stall.count_poll();
                }
                if candidate.is_contested {
                    self.dag.invalidate();
                }
                // Whoever made the descendant may be using it to keep ending this streak.
                if let Some(entry) = unnamed.and_then(|vertex| self.dag.get_mut(vertex)) {
                    entry.is_exposed |= verdict != Verdict::Convincing;
                }
                is_convincing |= verdict == Verdict::Convincing;
                self.conflicts.record(id, verdict, &mut self.books, self.now);
                self.mind_stall(id);
            }
            if is_convincing {
                self.tempo.progress_at = self.now;
            }
            self.counts.polls += 1;
            self.counts.convincing_polls += u64::from(is_convincing);
            self.spread_news();
        }
    }

    /// Reissues a client's payment that peers seem to lack, and shelves any other that is frozen.
    fn mind_stall(&mut self, id: bitcoin::Txid) {
        let Some(candidate) = self.conflicts.get_mut(id) else { return };
        let is_own = || {
            candidate
                .home
                .and_then(|it| self.dag.get(it))
                .is_some_and(|it| it.source == Source::Own)
        };
        if candidate.stall.is_stranded(self.now) && !candidate.is_contested && is_own() {
            candidate.stall.end(self.now);
            self.desk.reissue(id);
            self.counts.reissued += 1;
        } else if candidate.stall.is_frozen(candidate.is_contested, &self.parameters, self.now) {
            self.conflicts.remove(id, Exit::Shelved, &mut self.books);
        }
    }
}
