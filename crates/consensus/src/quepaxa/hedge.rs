//! When a member that does not lead starts to propose (section 5.2).
//!
//! Nothing here bears on safety or liveness. A hedge that comes early costs some messages, and
//! one that comes late costs its own delay.

use std::time::Duration;

use super::message::Slot;
use crate::{Alarm, Cut, Instant, MemberId, Seat, View};

/// Added to every delay, for the scheduling noise that measurements of a quiet link miss.
const SLACK: Duration = Duration::from_millis(4);

/// A batch's way to the leader and the leader's round fit twice into this many rounds.
const ROUNDS_PER_DELAY: u32 = 3;

/// A leader that still talks is replaced only after this many stalls in a row.
const STALLS_BEFORE_CLAIM: u32 = 3;

/// How long an absent leader stays appointed while nobody needs it.
const IDLE_TAKEOVER: Duration = Duration::from_secs(1);

/// The paper's δ.
pub(super) fn base_delay(view: View<'_>) -> Duration {
    view.round_time * ROUNDS_PER_DELAY + SLACK
}

/// What was outstanding at one moment. Watching a fixed target, rather than any progress, notices
/// a leader that keeps deciding but leaves out one lane.
#[derive(Debug)]
struct Watch {
    since: Instant,
    slot: Slot,
    cut: Cut,
    leader_spoke: bool,
    hedged: bool,
}

/// The engine's state, as far as hedging needs it.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    pub(super) prefix: Slot,
    /// The highest slot that was touched or that a read waits for.
    pub(super) frontier: Slot,
    pub(super) leader: Option<MemberId>,
    /// Whether `leader` is this very boot of this member.
    pub(super) leading: bool,
}

/// A hedge that is due.
pub(super) struct Stall {
    pub(super) claim_lead: bool,
}

#[derive(Debug, Default)]
pub(super) struct Hedge {
    watch: Option<Watch>,
    leaderless_since: Option<Instant>,
    stalls: u32,
}

impl Hedge {
    pub(super) fn leader_spoke(&mut self) {
        if let Some(watch) = &mut self.watch {
            watch.leader_spoke = true;
        }
    }

    pub(super) fn poll(
        &mut self,
        seat: Seat,
        standing: Standing,
        view: View<'_>,
        alarm: &mut Alarm,
    ) -> Option<Stall> {
        let now = alarm.now();
        // The schedule is the ring of members from the leader on, less those that seem dead.
        let rank = || {
            let ring = seat.ring_from(standing.leader.unwrap_or(MemberId(0)));
            let ahead = ring.take_while(|&member| member != seat.me());
            ahead.filter(|&member| !view.absent.contains(member)).count() as u32
        };

        if let Some(met) = self.watch.take_if(|watch| watch.is_met(standing, view))
            && !met.hedged
        {
            self.stalls = 0;
        }
        if self.watch.is_none() && standing.prefix >= standing.frontier && view.pending.is_empty() {
            let has_quorum = seat.size() - view.absent.len() >= seat.quorum();
            let first_in_line = !standing.leading && has_quorum && rank() == 0;
            self.leaderless_since = first_in_line.then(|| self.leaderless_since.unwrap_or(now));
            self.leaderless_since.take_if(|since| alarm.is_due(*since + IDLE_TAKEOVER))?;
            return Some(Stall { claim_lead: true });
        }

        let watch = self.watch.get_or_insert_with(|| Watch::new(now, standing, view));
        // A hedge takes about one delay to decide, so each member in line leaves the one before
        // it two. Whoever has no live member before it need not wait, except for itself.
        let delays =
            (2 * rank()).saturating_sub(1).max(u32::from(standing.leading || watch.hedged));
        if !alarm.is_due(watch.since + base_delay(view) * delays) {
            return None;
        }
        self.stalls += 1;
        let failing = !watch.leader_spoke || self.stalls >= STALLS_BEFORE_CLAIM;
        *watch = Watch { hedged: true, ..Watch::new(now, standing, view) };
        alarm.after(base_delay(view));
        Some(Stall { claim_lead: failing && !standing.leading })
    }
}

impl Watch {
    fn new(since: Instant, standing: Standing, view: View<'_>) -> Self {
        let (slot, cut) = (standing.frontier, view.pending.clone());
        Self { since, slot, cut, leader_spoke: false, hedged: false }
    }

    fn is_met(&self, standing: Standing, view: View<'_>) -> bool {
        // An eager entry is withdrawn from the pending cut when its lane turns out late.
        let settled = |entry| view.ordered.reaches(entry) || !view.pending.reaches(entry);
        standing.prefix >= self.slot && self.cut.entries().iter().all(settled)
    }
}
