//! Moving the lead to where writes are quickest (QuePaxa, section 5.3).
//!
//! The paper explores by letting each member lead for a while, which makes clients pay for every
//! bad one. Here heartbeats explore all links at once, and only the member that looks best is
//! tried. If that one is then deposed for no cause that they show, it is not tried again for ever longer.

use std::time::Duration;

use crate::backoff::Backoff;
use crate::{
    Alarm, Candidate, Instant, LaneId, MEMBERS_MAX, MemberIndex, MemberSet, QuorumConfig, View,
};

/// A member is better if it saves this much, and this share of a round.
const MARGIN: Duration = Duration::from_millis(2);
const MARGINS_PER_ROUND: u32 = 16;

/// A member is a laggard if it costs this many margins, and this much.
const LAGGARD_MARGINS: u32 = 3;
const LAGGARD_HANDICAP: Duration = Duration::from_millis(40);

/// How long a change must look good. It doubles with each change that is still remembered.
const HOLD: Duration = Duration::from_millis(300);
const DISTRUST: Duration = Duration::from_secs(2);

fn margin(view: View<'_>) -> Duration {
    MARGIN + view.round_time / MARGINS_PER_ROUND
}

/// The members that would lead far worse than the best. Nobody waits for them to hedge, and one
/// that leads gives way at once.
pub(crate) fn laggards(view: View<'_>) -> MemberSet {
    let limit = LAGGARD_MARGINS * margin(view) + LAGGARD_HANDICAP;
    let slow = view.candidates.iter().filter(|it| it.handicap > limit);
    slow.map(|it| it.boot.member).collect()
}

/// Who should follow a leader that was deposed: the next in turn of those that are about the best,
/// so that members whose measurements differ a little choose alike.
pub(crate) fn successor(
    quorums: QuorumConfig,
    deposed: MemberIndex,
    view: View<'_>,
) -> MemberIndex {
    let present = quorums.all().without(view.absent).without(deposed);
    let rivals = || view.candidates.iter().filter(|it| present.contains(it.boot.member));
    let bar = rivals().map(|it| it.handicap + margin(view)).min();
    let good = MemberSet::from_iter(
        rivals().filter(|it| Some(it.handicap) <= bar).map(|it| it.boot.member),
    );
    let choice = if good.is_empty() { present } else { good };
    quorums.ring_from(deposed).find(|&member| choice.contains(member)).unwrap_or(deposed)
}

/// One leader's time in office.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    /// `None` if this member does not know which boot that is.
    pub(crate) leader: Option<LaneId>,
    /// Whether the leader before handed over.
    pub(crate) is_granted: bool,
}

/// A leader's state for deciding when to hand over the lead.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tuning {
    term: Option<Term>,
    grants: Backoff,
    /// For each member, how often it was given the lead and then deposed.
    failures: [Backoff; MEMBERS_MAX],
    /// The leader that a change would appoint, and since when that has looked good.
    wanted: Option<(MemberIndex, Instant)>,
}

impl Tuning {
    /// Every member takes account of each new term, since any may lead next.
    pub(crate) fn observe(&mut self, term: Term, view: View<'_>, now: Instant) {
        self.wanted = None;
        // A fault that the measurements show needs no memory, since they also show its end.
        let looks_good =
            |boot| view.candidates.iter().any(|it| it.boot == boot && it.handicap <= margin(view));
        match self.term.replace(term) {
            Some(_) if term.is_granted => self.grants.add(now, HOLD),
            Some(Term { leader: Some(deposed), is_granted: true }) if looks_good(deposed) => {
                self.failures[deposed.member.index()].add(now, DISTRUST);
            }
            _ => {}
        }
    }

    /// Whom the `leader` should appoint, if anybody. That is itself if only the order of its
    /// `deputies` should change.
    pub(crate) fn advise(
        &mut self,
        leader: MemberIndex,
        deputies: impl IntoIterator<Item = MemberIndex>,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<LaneId> {
        let (now, margin) = (alarm.now(), margin(view));
        let find = |member| view.candidates.iter().find(|it| it.boot.member == member);
        let beats = |one: &Candidate, other: &Candidate| one.handicap + margin < other.handicap;
        let me = find(leader)?;
        // The waits below damp noise, and an operator's choice is none.
        if let Some(requested) = view.candidates.iter().find(|&it| it.is_requested && it != me) {
            return Some(requested.boot);
        }
        let is_trusted = |it: &&Candidate| !self.failures[it.boot.member.index()].is_fresh(now);
        let best = view.candidates.iter().find(is_trusted).filter(|best| beats(best, me));
        // Noise reorders members that are about as good, which must not start the wait anew.
        let favourite = self.wanted.and_then(|(member, _)| find(member));
        let better = best
            .map(|best| favourite.filter(|it| beats(it, me) && !beats(best, it)).unwrap_or(best));

        // Only the first deputy's turn comes often, so only its place is worth a slot.
        let deputy = view.candidates.iter().find(|&it| it != me);
        let first = deputies.into_iter().find_map(find);
        let is_stale = deputy.zip(first).is_some_and(|(best, first)| beats(best, first));

        let leader = better.or(is_stale.then_some(me)).map(|it| it.boot);
        self.wanted.take_if(|(member, _)| leader.is_none_or(|it| it.member != *member));
        let (_, since) = *self.wanted.get_or_insert((leader?.member, now));
        let is_slow = |it: &Candidate| laggards(view).contains(it.boot.member);
        let is_due = better.is_some_and(|better| is_slow(me) && !is_slow(better))
            || alarm.is_due(since + HOLD * (1 << self.grants.count_at(now)));
        leader.filter(|_| is_due)
    }
}
