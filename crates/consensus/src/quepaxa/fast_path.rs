//! Learning a slot from its recorders' votes, without being its proposer.

use std::time::Duration;

use super::QuePaxa;
use super::message::Message;
use super::proposal::{FIRST_STEP, Priority, Proposal};
use super::recorder::Summary;
use crate::{Alarm, Cut, Instant, MemberId, MemberSet, Outbox, Seat, WriteId};

const SPARE_VOTE_DELAY: Duration = Duration::from_millis(1);

/// The value that `summary` votes for: the leader's, if it reached the recorder before any other.
pub(super) fn vote_in<V>(summary: &Summary<V>) -> Option<&V> {
    let votes = summary.step == FIRST_STEP && summary.first.priority == Priority::TOP;
    votes.then_some(&summary.first.value)
}

/// The summary that a vote for `value` stands for.
pub(super) fn summary_of_vote<V>(value: V) -> Summary<V> {
    let first = Proposal { priority: Priority::TOP, value };
    Summary { step: FIRST_STEP, first, best_before: None }
}

/// Once a quorum has voted, every proposer that leaves the first step carries the leader's value.
/// So whoever sees that quorum may decide.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tally<V> {
    value: Option<V>,
    voters: MemberSet,
}

impl<V> Default for Tally<V> {
    fn default() -> Self {
        Self { value: None, voters: MemberSet::default() }
    }
}

impl<V: Clone + Eq> Tally<V> {
    /// Returns whether `value` is now decided.
    pub(super) fn count(&mut self, from: MemberId, value: &V, quorum: usize) -> bool {
        let only = self.value.get_or_insert_with(|| value.clone());
        assert!(only == value, "two values carry the top priority in one slot");
        self.voters.insert(from);
        self.voters.len() >= quorum
    }
}

/// Who must hear a recorder's vote at once. Where two votes decide, only the leader and the
/// members with a batch in the cut wait for it.
pub(super) fn prompt_hearers(seat: Seat, leader: MemberId, cut: &Cut) -> MemberSet {
    if seat.quorum() > 2 {
        return seat.all();
    }
    cut.entries().iter().map(|entry| entry.lane.member).chain([leader, seat.me()]).collect()
}

/// Whether this member is the one of three that a slot does not need. The leader's partner is
/// whoever has a batch in the cut, or else the next in line. The third shares one sync among
/// several slots, which delays a slot by about a millisecond if the partner stumbles.
pub(super) fn is_spare(seat: Seat, leader: MemberId, cut: &Cut) -> bool {
    if seat.size() != 3 || seat.me() == leader || cut.entry(seat.me()).is_some() {
        return false;
    }
    let has_other_origin = cut.entries().iter().any(|entry| entry.lane.member != leader);
    has_other_origin || seat.ring_from(leader).nth(1) != Some(seat.me())
}

/// The votes for everyone else. They go out with the leader's next proposal, when a read asks, or
/// after a short delay, which saves a wake-up on both ends of most.
#[derive(Debug, Default)]
pub(super) struct SpareVotes {
    votes: Vec<(WriteId, MemberSet, Message)>,
    send_at: Option<Instant>,
}

impl SpareVotes {
    pub(super) fn push(&mut self, after: WriteId, to: MemberSet, vote: &Message) {
        if !to.is_empty() {
            self.votes.push((after, to, vote.clone()));
        }
    }

    pub(super) fn poll(&mut self, alarm: &mut Alarm, out: &mut Outbox<QuePaxa>) {
        if !self.votes.is_empty() {
            self.send_at.get_or_insert(alarm.now() + SPARE_VOTE_DELAY);
        }
        if self.send_at.is_some_and(|send_at| alarm.is_due(send_at)) {
            self.send(out);
        }
    }

    /// Has the next poll send them.
    pub(super) fn hurry(&mut self) {
        self.send_at = Some(Instant::default());
    }

    pub(super) fn send(&mut self, out: &mut Outbox<QuePaxa>) {
        self.send_at = None;
        self.votes.drain(..).for_each(|(after, to, vote)| out.send_after(after, to, vote));
    }
}
