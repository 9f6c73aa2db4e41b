//! Asking, and answering, what is preferred.
//!
//! A query is answered at once, from what was known and on disk before it came. So a streak grows
//! only once most of the stake holds a payment, and by then a rival is known too.

use std::collections::BTreeSet;
use std::ops::BitOr;

use bitcoin::Txid;
use hedgerow_consensus::Alarm;
use hedgerow_consensus::snow::{Conviction, Voter};

use super::Validator;
use crate::conflicts::{Candidate, Exit, STREAK_ESTABLISHED};
use crate::entry::{Entry, Source};
use crate::poll::{Poll, Subject};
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
        for &name in names {
            if !self.dag.get(name).is_some_and(Entry::is_whole) {
                self.look_into(from, name);
            }
        }
        self.send(from, &Message::Votes(number, answers, rivals));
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

    pub(super) fn begin_poll(&mut self, alarm: &mut Alarm) {
        let (k, concurrent_polls) = (self.parameters.k, self.parameters.concurrent_polls);
        let next = |it: &Self| it.tempo.next_poll(it.conflicts.len(), concurrent_polls);
        // One that waits for its last voters need not hold up the next.
        let may_poll = self.is_ready() && self.polls.len() < 2 * usize::from(concurrent_polls);
        if !may_poll || self.conflicts.len() == 0 || !alarm.is_due(next(self)) {
            return;
        }
        self.tempo.polled_at = self.now;
        alarm.ring_by(next(self));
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
            let record = |it| self.record(it, has_quorum);
            let is_convincing = poll.subjects.iter().rev().map(record).fold(false, BitOr::bitor);
            if is_convincing {
                self.tempo.progress_at = self.now;
            }
            self.counts.polls += 1;
            self.counts.convincing_polls += u64::from(is_convincing);
            self.spread_news();
        }
    }

    /// Returns whether any streak grew.
    fn record(&mut self, subject: &Subject, has_quorum: bool) -> bool {
        let (mut shortest, mut longest) = (u32::MAX, 0);
        for (id, votes) in subject.votes() {
            let verdict = self.parameters.verdict(votes);
            let recorded =
                self.conflicts.record(id, (verdict, has_quorum), &mut self.books, self.now);
            let Some((Conviction { streak, .. }, is_contested)) = recorded else { continue };
            (shortest, longest) = (shortest.min(streak), longest.max(streak));
            if is_contested || streak == 0 {
                self.mind_stall(id);
            }
        }
        if let Some(entry) = self.dag.get_mut(subject.vertex).filter(|_| subject.polled != 0) {
            let is_all_polled = entry.homes() & !entry.contested() & !subject.polled == 0;
            entry.is_established = is_all_polled && shortest >= STREAK_ESTABLISHED;
            // Whoever made the descendant may be using it to keep ending these streaks.
            entry.is_exposed |= !subject.is_named && shortest == 0;
        }
        longest > 0
    }

    /// Reissues a client's payment that peers seem to lack, and shelves any other that is frozen.
    fn mind_stall(&mut self, id: Txid) {
        let Some(Candidate { home, stall, is_contested, .. }) = self.conflicts.get_mut(id) else {
            return;
        };
        let is_own =
            home.and_then(|it| self.dag.get(it)).is_some_and(|it| it.source == Source::Own);
        let is_endless = stall.is_endless(&self.parameters, self.now);
        if is_own && !*is_contested && stall.may_reissue() && !is_endless {
            if stall.take_reissue(self.now) {
                self.desk.reissue(id);
                self.counts.reissued += 1;
            }
        } else if is_endless || stall.is_frozen(self.now) {
            self.conflicts.remove(id, Exit::Shelved, &mut self.books);
        }
    }
}
