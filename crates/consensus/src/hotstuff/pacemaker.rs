//! Who leads, and when to give up on it. Agreement depends on none of this.

use std::collections::BTreeMap;
use std::time::Duration;

use super::block::{Term, TimeoutCertificate, ViewNumber, timeout_statement};
use crate::{
    Alarm, Cut, Instant, MemberIndex, MemberSet, QuorumConfig, Signature, SigningContext, View,
};

/// A batch waits for the block under way, and then for up to three more.
const PATIENCES_PER_COMMIT: u32 = 3;

/// For checking signatures and applying batches, which no heartbeat measures.
const SLACK: Duration = Duration::from_millis(30);

/// Each leader that is deposed doubles the timer, until it has grown by this much.
const EXTRA_MAX: Duration = Duration::from_secs(8);

/// While commits come in time, what was added halves this often.
const HALF_LIFE: Duration = Duration::from_secs(2);

const RESEND_MAX: Duration = Duration::from_millis(500);

/// The present term, and the timeouts that would end it.
#[derive(Clone, Debug, Default)]
pub(super) struct Pacemaker {
    term: Term,
    /// What ended the term before, until a block of this one is certified.
    entry: Option<TimeoutCertificate>,
    /// This term's timeouts, each of which has been checked.
    timeouts: BTreeMap<MemberIndex, (ViewNumber, Signature)>,
    /// Who has sent one of an earlier term.
    late: MemberSet,
    /// What was pending at one moment. Watching that, rather than any progress, notices a leader
    /// that commits but leaves out a lane.
    watch: Option<(Instant, Cut)>,
    extra: Duration,
    extra_as_of: Instant,
    /// The term that the timer was last set for, and whether its leader seemed gone.
    timed: (Term, bool),
    /// Leaders passed over since the last commit. If all seem gone, the hint is wrong.
    skipped: usize,
    /// When this member's timeout was last sent, and how often.
    sent: (Instant, u32),
}

impl Pacemaker {
    pub(super) fn term(&self) -> Term {
        self.term
    }

    pub(super) fn entry(&self) -> Option<&TimeoutCertificate> {
        self.entry.as_ref()
    }

    pub(super) fn leader_of(term: Term, quorums: QuorumConfig) -> MemberIndex {
        MemberIndex((term % quorums.size().max(1) as u64) as u8)
    }

    fn enter(&mut self, term: Term, entry: Option<TimeoutCertificate>) {
        (self.term, self.entry) = (term, entry);
        (self.timeouts, self.late, self.watch, self.sent) = Default::default();
    }

    pub(super) fn on_certified(&mut self, view: ViewNumber) {
        if view.term > self.term {
            self.enter(view.term, None);
        }
        self.entry.take_if(|_| view.term == self.term);
    }

    pub(super) fn on_ended(&mut self, timeouts: &TimeoutCertificate) {
        if timeouts.term >= self.term {
            self.enter(timeouts.term + 1, Some(timeouts.clone()));
        }
    }

    pub(super) fn on_commit(&mut self) {
        self.skipped = 0;
    }

    pub(super) fn has_timeout_of(&self, member: MemberIndex) -> bool {
        self.timeouts.contains_key(&member)
    }

    /// Takes a timeout of an earlier term. The first may only have crossed those that ended it.
    pub(super) fn is_left_behind(&mut self, member: MemberIndex) -> bool {
        !self.late.insert(member)
    }

    /// Takes a timeout of this term, and moves on if that makes a quorum.
    pub(super) fn on_timeout(
        &mut self,
        from: MemberIndex,
        (reported, signature): (ViewNumber, Signature),
        signing_context: &SigningContext,
    ) {
        self.timeouts.insert(from, (reported, signature));
        if self.timeouts.len() < signing_context.quorums.quorum() {
            return;
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&member, (reported, signature)) in &self.timeouts {
            groups.entry(*reported).or_default().push((member, signature));
        }
        let join = |(reported, shares): (_, Vec<_>)| {
            let statement = timeout_statement(signing_context.epoch, self.term, reported);
            signing_context
                .keyring
                .join_checked(&statement, &shares)
                .into_iter()
                .map(move |it| (reported, it))
        };
        let groups = groups.into_iter().flat_map(join).collect();
        self.on_ended(&TimeoutCertificate { term: self.term, groups });
    }

    pub(super) fn length(&self, view: View<'_>) -> Duration {
        PATIENCES_PER_COMMIT * view.patience() + SLACK + self.extra
    }

    /// Whether an honest member has given up on the term, or its leader has.
    fn is_abandoned(&self, quorums: QuorumConfig) -> bool {
        self.timeouts.len() > quorums.max_byzantine()
            || self.has_timeout_of(Self::leader_of(self.term, quorums))
    }

    /// Whether to give up on this term.
    pub(super) fn is_over(
        &mut self,
        quorums: QuorumConfig,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> bool {
        let (now, is_gone) =
            (alarm.now(), view.absent.contains(Self::leader_of(self.term, quorums)));
        match std::mem::replace(&mut self.timed, (self.term, is_gone)) {
            (term, _) if term == self.term => {}
            (_, true) if self.skipped < quorums.size() => self.skipped += 1,
            _ => {
                (self.extra, self.extra_as_of) =
                    (EXTRA_MAX.min(self.extra + self.length(view)), now);
            }
        }
        if self.watch.take_if(|(_, cut)| view.has_settled(cut)).is_some() {
            let halvings = (now - self.extra_as_of).div_duration_f64(HALF_LIFE).floor();
            if halvings > 0.0 {
                (self.extra, self.extra_as_of) =
                    (self.extra / (1 << halvings.min(30.0) as u32), now);
            }
        }
        if self.watch.is_none() && !view.pending.is_empty() {
            self.watch = Some((now, view.pending.clone()));
        }
        let deadline = self.watch.as_ref().map(|(since, _)| *since + self.length(view));
        self.is_abandoned(quorums)
            || (is_gone && self.skipped < quorums.size())
            || deadline.is_some_and(|deadline| alarm.is_due(deadline))
    }

    /// Whether to send this member's timeout now. It is repeated while anyone may wait for it.
    pub(super) fn takes_turn(
        &mut self,
        quorums: QuorumConfig,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> bool {
        let (sent_at, times) = self.sent;
        let pause = |times: u32| RESEND_MAX.min(SLACK * (1 << times.min(8))) + view.patience();
        let is_awaited =
            !view.pending.is_empty() || self.timeouts.len() > quorums.max_byzantine().max(1);
        let is_due = times == 0 || (is_awaited && alarm.is_due(sent_at + pause(times)));
        if is_due {
            self.sent = (alarm.now(), times.saturating_add(1));
            alarm.after(pause(self.sent.1));
        }
        is_due
    }
}
