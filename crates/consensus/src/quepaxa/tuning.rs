//! Moving the lead to where writes are quickest (section 5.3).
//!
//! The paper explores by letting each member lead for a while, which makes clients pay for every
//! bad one. Here heartbeats explore all links at once, and only the member that looks best is
//! tried. If that one is then deposed for no cause that they show, it is not tried again for ever longer.

use std::time::Duration;

use super::hedge::schedule;
use super::message::Claim;
use crate::{Alarm, Candidate, Instant, LaneId, MEMBERS_MAX, MemberId, MemberSet, Seat, View};

/// A member is better if it saves this much, and this share of a round.
const MARGIN: Duration = Duration::from_millis(2);
const MARGINS_PER_ROUND: u32 = 16;

/// A member is a laggard if it costs this many margins, and this much.
const LAGGARD_MARGINS: u32 = 3;
const LAGGARD_HANDICAP: Duration = Duration::from_millis(40);

/// How long a change must look good. It doubles with each change that is still remembered.
const HOLD: Duration = Duration::from_millis(300);
const DISTRUST: Duration = Duration::from_secs(2);
const MEMORY: Duration = Duration::from_secs(20);
const DOUBLINGS_MAX: u32 = 7;

fn margin(view: View<'_>) -> Duration {
    MARGIN + view.round_time / MARGINS_PER_ROUND
}

/// The members that would lead far worse than the best. Nobody waits for them to hedge, and one
/// that leads gives way at once.
pub(super) fn laggards(view: View<'_>) -> MemberSet {
    let limit = LAGGARD_MARGINS * margin(view) + LAGGARD_HANDICAP;
    let slow = view.candidates.iter().filter(|it| it.handicap > limit);
    slow.map(|it| it.boot.member).collect()
}

pub(super) fn claim_for(leader: LaneId, is_granted: bool, view: View<'_>) -> Claim {
    let members = view.candidates.iter().map(|it| it.boot.member);
    Claim { leader, deputies: members.filter(|&it| it != leader.member).collect(), is_granted }
}

/// Counts events, and from some time after the last forgets one for each [`MEMORY`].
#[derive(Clone, Copy, Debug, Default)]
struct Grudge {
    count: u32,
    fresh_until: Instant,
}

impl Grudge {
    fn count_at(self, now: Instant) -> u32 {
        self.count.saturating_sub((now - self.fresh_until).div_duration_f32(MEMORY) as u32)
    }

    /// The first event stays fresh for `span`, and each after it for twice as long.
    fn add(&mut self, now: Instant, span: Duration) {
        let before = self.count_at(now);
        *self =
            Self { count: DOUBLINGS_MAX.min(before + 1), fresh_until: now + span * (1 << before) };
    }
}

#[derive(Debug, Default)]
pub(super) struct Tuning {
    last_seen: Option<Claim>,
    grants: Grudge,
    /// For each member, how often it was given the lead and then deposed.
    failures: [Grudge; MEMBERS_MAX],
    /// The leader that a change would appoint, and since when that has looked good.
    wanted: Option<(MemberId, Instant)>,
}

impl Tuning {
    /// Every member follows the claims, since any may lead next.
    pub(super) fn observe(&mut self, claim: &Claim, view: View<'_>, now: Instant) {
        if self.last_seen.as_ref() == Some(claim) {
            return;
        }
        self.wanted = None;
        // A fault that the measurements show needs no memory, since they also show its end.
        let looks_good =
            |boot| view.candidates.iter().any(|it| it.boot == boot && it.handicap <= margin(view));
        match self.last_seen.replace(claim.clone()) {
            Some(_) if claim.is_granted => self.grants.add(now, HOLD),
            Some(deposed) if deposed.is_granted && looks_good(deposed.leader) => {
                self.failures
                    .get_mut(deposed.leader.member.index())
                    .into_iter()
                    .for_each(|it| it.add(now, DISTRUST));
            }
            _ => {}
        }
    }

    /// The claim that the leader should propose in place of its `own`, if any.
    pub(super) fn advise(
        &mut self,
        seat: Seat,
        own: &Claim,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Claim> {
        let (now, margin) = (alarm.now(), margin(view));
        let find = |member| view.candidates.iter().find(|it| it.boot.member == member);
        let beats = |one: &Candidate, other: &Candidate| one.handicap + margin < other.handicap;
        let me = find(own.leader.member)?;
        let is_trusted = |it: &&Candidate| now >= self.failures[it.boot.member.index()].fresh_until;
        let best = view.candidates.iter().find(is_trusted).filter(|best| beats(best, me));
        // Noise reorders members that are about as good, which must not start the wait anew.
        let favourite = self.wanted.and_then(|(member, _)| find(member));
        let better = best
            .map(|best| favourite.filter(|it| beats(it, me) && !beats(best, it)).unwrap_or(best));

        // Only the first deputy's turn comes often, so only its place is worth a slot.
        let deputy = view.candidates.iter().find(|&it| it != me);
        let first = schedule(seat, Some(own)).skip(1).find_map(find);
        let is_stale = deputy.zip(first).is_some_and(|(best, first)| beats(best, first));

        let leader = better.or(is_stale.then_some(me)).map(|it| it.boot);
        self.wanted.take_if(|(member, _)| leader.is_none_or(|it| it.member != *member));
        let (_, since) = *self.wanted.get_or_insert((leader?.member, now));
        let is_slow = |it: &Candidate| laggards(view).contains(it.boot.member);
        let is_due = better.is_some_and(|better| is_slow(me) && !is_slow(better))
            || alarm.is_due(since + HOLD * (1 << self.grants.count_at(now)));
        leader.filter(|_| is_due).map(|leader| claim_for(leader, true, view))
    }
}
