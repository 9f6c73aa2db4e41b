//! When a member that does not lead starts to propose (section 5.2), and when it takes the lead.
//! The paper's δ is [`View::patience`].
//!
//! Nothing here bears on safety or liveness. A hedge that comes early costs some messages, and
//! one that comes late costs its own delay.

use std::time::Duration;

use super::message::{LeadershipClaim, Slot};
use crate::tuning::laggards;
use crate::{Alarm, Cut, Instant, MemberIndex, MemberSet, QuorumConfig, View};

/// Hedges ride out a hiccup that is shorter than this, and the lead stays where it is.
const TROUBLE_BEFORE_CLAIM: Duration = Duration::from_millis(40);

/// A leader that still talks, and is not known to be slow, is replaced only after this many stalls in a row.
const STALLS_BEFORE_CLAIM: u32 = 3;

/// Silence is evidence only where a round takes longer than this. Below it, a busy leader looks like a dead one.
const LONG_ROUND: Duration = Duration::from_millis(20);

/// A leader counts as busy with this many slots undecided. Only a busy leader is expected to keep proposing.
const BUSY_SLOTS_MIN: Slot = 3;

/// How often a hedger offers new batches while the leader is silent. Each offer takes a slot of the window.
const OFFERS_PER_ROUND: u32 = 3;

/// How long an absent leader stays appointed while nobody needs it.
const IDLE_TAKEOVER: Duration = Duration::from_secs(1);

/// All members, in the order in which they propose.
pub(super) fn schedule(
    quorums: QuorumConfig,
    claim: Option<&LeadershipClaim>,
) -> impl Iterator<Item = MemberIndex> {
    let named =
        claim.into_iter().flat_map(|it| [&it.leader.member].into_iter().chain(&it.deputies));
    let mut seen = MemberSet::default();
    named
        .copied()
        .chain(quorums.all().iter())
        .filter(move |&it| quorums.knows(it) && seen.insert(it))
}

/// What was outstanding at one moment. Watching a fixed target, rather than any progress, notices
/// a leader that keeps deciding but leaves out one lane.
#[derive(Clone, Debug)]
struct Watch {
    since: Instant,
    slot: Slot,
    cut: Cut,
    leader_spoke: bool,
    hedged: bool,
}

/// The engine's state, as far as hedging needs it.
#[derive(Clone, Copy)]
pub(super) struct Outlook<'a> {
    pub(super) quorums: QuorumConfig,
    pub(super) prefix: Slot,
    /// The highest slot that was touched or that a read waits for.
    pub(super) frontier: Slot,
    pub(super) claim: Option<&'a LeadershipClaim>,
    /// Whether that names this very boot of this member.
    pub(super) leading: bool,
}

impl Outlook<'_> {
    fn leader(self) -> MemberIndex {
        schedule(self.quorums, self.claim).next().expect("a cluster has a member")
    }

    fn is_idle(self, view: View<'_>) -> bool {
        self.prefix >= self.frontier && view.pending.is_empty()
    }

    /// How many members come before this one and are worth waiting for. A laggard comes after all,
    /// unless it leads: the lead is taken only after a real stall.
    fn rank(self, view: View<'_>) -> u32 {
        let (me, laggards) = (self.quorums.me(), laggards(view).without(self.leader()));
        let is_ahead = |&member: &MemberIndex| member != me || laggards.contains(me);
        let ahead = schedule(self.quorums, self.claim).take_while(is_ahead);
        ahead.collect::<MemberSet>().without(view.absent).without(laggards).len() as u32
    }

    /// A hedge takes about one delay to decide, so each member in line leaves the one before it
    /// two. Whoever has nobody before it need not wait.
    fn delays(self, view: View<'_>) -> u32 {
        (2 * self.rank(view)).saturating_sub(1)
    }
}

/// A time during which something has been outstanding, and the leader has neither spoken nor been heard of.
#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Instant,
    frontier: Slot,
    /// Whether the leader was proposing without pause until then.
    was_busy: bool,
    hedge_at: Instant,
    hedged: bool,
}

/// A hedge that is due.
pub(super) struct Stall {
    pub(super) claim_lead: bool,
}

/// One member's timers for proposing in the leader's place.
#[derive(Clone, Debug, Default)]
pub(super) struct Hedge {
    watch: Option<Watch>,
    leaderless_since: Option<Instant>,
    /// When the first of the stalls in a row began, and how many there are.
    trouble: Option<(Instant, u32)>,
    silence: Option<Silence>,
    /// For a delay that was forced.
    forced_watch: Option<Watch>,
}

impl Hedge {
    pub(super) fn leader_spoke(&mut self) {
        self.silence = None;
        if let Some(watch) = &mut self.watch {
            watch.leader_spoke = true;
        }
    }

    /// Another member has voted for the leader's proposal in `slot`. That ends a silence, since only the link to
    /// this member may have failed.
    pub(super) fn on_relayed_proposal(&mut self, slot: Slot) {
        self.silence.take_if(|silence| slot > silence.frontier);
    }

    /// A `forced` delay says when to hedge. When to take the lead is measured all the same, so that
    /// no delay can keep a dead leader or depose a good one.
    pub(super) fn poll(
        &mut self,
        forced: Option<Duration>,
        standing: Outlook<'_>,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Stall> {
        let measured = self.poll_measured(standing, view, alarm);
        let Some(delay) = forced.filter(|_| !standing.leading) else {
            return measured.or_else(|| self.poll_silence(standing, view, alarm));
        };
        let hedge = self.poll_forced(delay, standing, view, alarm);
        measured.filter(|stall| stall.claim_lead).or(hedge)
    }

    fn poll_measured(
        &mut self,
        standing: Outlook<'_>,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Stall> {
        let (now, quorums) = (alarm.now(), standing.quorums);
        if self.watch.take_if(|watch| watch.is_met(standing, view)).is_some_and(|it| !it.hedged) {
            self.trouble = None;
        }
        if self.watch.is_none() && standing.is_idle(view) {
            let has_quorum = quorums.size() - view.absent.len() >= quorums.quorum();
            let first_in_line = !standing.leading && has_quorum && standing.rank(view) == 0;
            self.leaderless_since = first_in_line.then(|| self.leaderless_since.unwrap_or(now));
            self.leaderless_since.take_if(|since| alarm.is_due(*since + IDLE_TAKEOVER))?;
            return Some(Stall { claim_lead: true });
        }

        let watch = self.watch.get_or_insert_with(|| Watch::new(now, standing, view));
        let delays = match standing.leading {
            true => 1,
            false => standing.delays(view).max(watch.hedged.into()),
        };
        if !alarm.is_due(watch.since + view.patience() * delays) {
            return None;
        }
        let (since, stalls) = self.trouble.get_or_insert((watch.since, 0));
        *stalls += 1;
        let is_slow = laggards(view).contains(standing.leader());
        let is_failing = is_slow || !watch.leader_spoke || *stalls >= STALLS_BEFORE_CLAIM;
        let is_lasting = now - *since >= TROUBLE_BEFORE_CLAIM;
        *watch = Watch { hedged: true, ..Watch::new(now, standing, view) };
        alarm.after(view.patience());
        let is_vacant = standing.claim.is_none() || standing.rank(view) == 0;
        Some(Stall { claim_lead: !standing.leading && (is_vacant || (is_failing && is_lasting)) })
    }

    /// A busy leader proposes many times in each round, so its silence shows long before its decision is overdue. On long
    /// links the first in line hedges on that already, and goes on offering what comes. It claims the lead only once the
    /// silence has lasted δ, since a wrong claim would cost every client several rounds.
    fn poll_silence(
        &mut self,
        standing: Outlook<'_>,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Stall> {
        let is_first = || !standing.leading && standing.rank(view) == 1;
        if self.watch.is_none() || view.round_time <= LONG_ROUND || !is_first() {
            self.silence = None;
            return None;
        }
        // Until this member hedges, a new slot means that another is still proposing.
        self.silence.take_if(|it| !it.hedged && it.frontier != standing.frontier);
        let silence = self.silence.get_or_insert(Silence {
            since: alarm.now(),
            frontier: standing.frontier,
            was_busy: standing.frontier >= standing.prefix + BUSY_SLOTS_MIN,
            hedge_at: alarm.now() + view.round_time * 5 / 4,
            hedged: false,
        });
        (silence.was_busy && alarm.is_due(silence.hedge_at)).then(|| {
            silence.hedge_at = alarm.after(view.round_time / OFFERS_PER_ROUND);
            silence.hedged = true;
            // These hedges keep deciding slots, so no slot stalls. The length of the silence decides when to claim the lead.
            Stall { claim_lead: alarm.now() - silence.since >= view.patience() }
        })
    }

    fn poll_forced(
        &mut self,
        delay: Duration,
        standing: Outlook<'_>,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Stall> {
        self.forced_watch.take_if(|watch| watch.is_met(standing, view));
        if self.forced_watch.is_none() && standing.is_idle(view) {
            return None;
        }
        let fresh = Watch::new(alarm.now(), standing, view);
        let Some(watch) = self.forced_watch.as_ref().filter(|it| it.hedged) else {
            let watch = self.forced_watch.get_or_insert(fresh);
            watch.hedged = alarm.is_due(watch.since + delay.saturating_mul(standing.delays(view)));
            return watch.hedged.then_some(Stall { claim_lead: false });
        };
        // Hedging again at once would only pile slots on the one that is under way.
        alarm.is_due(watch.since + delay.saturating_add(view.patience())).then(|| {
            self.forced_watch = Some(Watch { hedged: true, ..fresh });
            Stall { claim_lead: false }
        })
    }
}

impl Watch {
    fn new(since: Instant, standing: Outlook<'_>, view: View<'_>) -> Self {
        let (slot, cut) = (standing.frontier, view.pending.clone());
        Self { since, slot, cut, leader_spoke: false, hedged: false }
    }

    fn is_met(&self, standing: Outlook<'_>, view: View<'_>) -> bool {
        standing.prefix >= self.slot && view.has_settled(&self.cut)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND: Duration = Duration::from_millis(100);

    /// Whether the second of three claims the lead when the leader has long been silent with that many slots `undecided`.
    /// Halfway there it hears of the leader's proposal in the slot `relayed`.
    fn claims(undecided: Slot, relayed: Slot) -> bool {
        let (mut hedge, nothing, quorums) =
            (Hedge::default(), Cut::default(), QuorumConfig::new(1, 3));
        let view = View {
            pending: &nothing,
            ordered: &nothing,
            round_time: ROUND,
            absent: MemberSet::default(),
            unfit: MemberSet::default(),
            candidates: &[],
            certified: &[],
            clock: 0,
            is_clock_guessed: false,
        };
        let poll = |hedge: &mut Hedge, rounds: u32, prefix| {
            let standing = Outlook {
                quorums,
                prefix,
                frontier: prefix + undecided,
                claim: None,
                leading: false,
            };
            let alarm = &mut Alarm::new(Instant::default() + ROUND * rounds);
            hedge.poll(None, standing, view, alarm).is_some_and(|stall| stall.claim_lead)
        };
        assert!(!poll(&mut hedge, 0, 0) && !poll(&mut hedge, 2, 0));
        hedge.on_relayed_proposal(relayed);
        poll(&mut hedge, 4, undecided)
    }

    #[test]
    fn silence_deposes_only_a_leader_that_was_busy_and_has_not_been_heard_of_since() {
        assert_eq!([claims(3, 3), claims(3, 4), claims(2, 2)], [true, false, false]);
    }
}
