//! When a member complains of its leader.
//!
//! Its length bears on neither safety nor liveness. The fallback commits too, so a timer that is short
//! costs round trips, and one that is long costs its own length.

use std::time::Duration;

use super::block::Rank;
use crate::backoff::Backoff;
use crate::view::SLACK;
use crate::{Alarm, Cut, Instant, MemberIndex, MemberSet, View};

/// Each false alarm doubles the slack, up to this many times.
const DOUBLINGS_MAX: u32 = 4;

/// A complaint that nobody joins is repeated ever more slowly, up to this many times.
const BACKOFFS_MAX: u32 = 3;

/// What was outstanding at one moment. Watching a fixed target, rather than any progress, notices
/// a leader that keeps committing but leaves out one lane.
#[derive(Clone, Debug)]
struct Watch {
    since: Instant,
    goal: Rank,
    cut: Cut,
    expiries: u32,
}

/// The engine's state, as far as the timer needs it.
#[derive(Clone, Copy)]
pub(super) struct Outlook {
    pub(super) committed: Rank,
    /// What must be committed before this member has nothing to wait for.
    pub(super) goal: Rank,
    pub(super) is_leader_absent: bool,
    pub(super) is_frozen: bool,
}

impl Outlook {
    pub(super) fn is_waiting(self, view: View<'_>) -> bool {
        self.committed < self.goal || !view.pending.is_empty()
    }
}

/// Times the leader's work, and counts the complaints of it.
#[derive(Clone, Debug, Default)]
pub(super) struct Timer {
    forced: Option<Duration>,
    watch: Option<Watch>,
    /// Since this member last saw the leader do its work.
    pub(super) complaints: MemberSet,
    /// The leader that was last deposed, and when.
    deposed: Option<(MemberIndex, Instant)>,
    false_alarms: Backoff,
}

fn slack(view: View<'_>, doublings: u32) -> Duration {
    (SLACK + view.round_time / 8) * ((1 << doublings.min(DOUBLINGS_MAX)) - 1)
}

impl Timer {
    pub(super) fn new(forced: Option<Duration>) -> Self {
        Self { forced, ..Self::default() }
    }

    pub(super) fn restart(&mut self) {
        (self.watch, self.complaints) = Default::default();
    }

    pub(super) fn on_deposed(&mut self, leader: MemberIndex, now: Instant) {
        self.deposed = Some((leader, now));
    }

    /// The alarm was false if the leader is back as soon as a longer timer would have run out.
    pub(super) fn review(&mut self, heard_in_view: MemberSet, view: View<'_>, now: Instant) {
        let back = self.deposed.take_if(|(leader, _)| heard_in_view.contains(*leader));
        if back.is_some_and(|(_, since)| now - since <= slack(view, DOUBLINGS_MAX)) {
            self.false_alarms.add(now, Duration::ZERO);
        }
    }

    /// Returns whether it has run out. It then starts again.
    pub(super) fn poll(&mut self, outlook: Outlook, view: View<'_>, alarm: &mut Alarm) -> bool {
        let Outlook { committed, goal, is_leader_absent, is_frozen } = outlook;
        let is_met = |watch: &Watch| committed >= watch.goal && view.has_settled(&watch.cut);
        let is_idle = !outlook.is_waiting(view);
        if !is_leader_absent && self.watch.as_ref().map_or(is_idle, is_met) {
            self.restart();
            if is_idle {
                return false;
            }
        }
        let now = alarm.now();
        let fresh = || Watch { since: now, goal, cut: view.pending.clone(), expiries: 0 };
        let watch = self.watch.get_or_insert_with(fresh);
        let measured = view.patience() + slack(view, self.false_alarms.count_at(now));
        let length = |expiries: u32| match expiries {
            _ if is_frozen => view.resend_interval(),
            0 if is_leader_absent => Duration::ZERO,
            // Without work, a forced zero would change views for ever.
            0 => self.forced.filter(|_| !view.pending.is_empty()).unwrap_or(measured),
            _ => view.patience() * (1 << BACKOFFS_MAX.min(expiries - 1)),
        };
        let has_run_out = alarm.is_due(watch.since + length(watch.expiries));
        if has_run_out {
            (watch.since, watch.expiries) = (now, watch.expiries.saturating_add(1));
            alarm.after(length(watch.expiries));
        }
        has_run_out
    }
}
