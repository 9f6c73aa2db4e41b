//! Naming the keys of which no member has a good copy, and the place in the log at which all give them up.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_consensus::{MemberIndex, MemberSet};
use hedgerow_machine::LogTime;
use hedgerow_store::Span;
use serde::{Deserialize, Serialize};

use super::MemberId;
use super::skip::BatchId;

/// A member that has healed does not take its motion back, so an older one than this does not count.
const MOTION_LIFETIME: Duration = Duration::from_secs(5);

/// A member that starts again may find several losses in its log that it has yet to see to.
const REMEMBERED_LOSSES_MAX: usize = 16;

/// A part of one table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TablePart {
    pub(crate) table: String,
    pub(crate) span: Span,
}

impl TablePart {
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.intersection(other).as_ref() == Some(other)
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let span = self.span.intersection(other.span).filter(|_| self.table == other.table)?;
        Some(Self { table: self.table.clone(), span })
    }
}

/// A moment between two calls of the state machine. It is the same on every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ApplyPoint {
    pub(crate) batch: BatchId,
    /// How many of the batch's steps have run. Telling the time is the first, and each entry is another.
    pub(crate) steps: u32,
}

impl ApplyPoint {
    pub(crate) fn before(batch: BatchId) -> Self {
        Self { batch, steps: 0 }
    }
}

/// Whether a member can apply more of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Headway {
    /// It can, as far as it knows.
    Applying,
    /// It has paused there, and could replay its log if its store were mended.
    StuckAt(ApplyPoint),
    /// Its log has gone on without its store. Its checkpoint is still right for its own position.
    AfterGap,
    /// Its state has differed from a quorum's, so only what a checksum proves may be taken from it.
    Diverged,
}

impl Headway {
    /// Whether no replay of its own log could give it the right state.
    pub(crate) fn needs_snapshot(self) -> bool {
        matches!(self, Self::AfterGap | Self::Diverged)
    }
}

/// A voter moves to give up the damaged parts of its store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LossMotion {
    /// How many losses had been agreed on. The motion does not count after another.
    pub(crate) earlier_losses: u64,
    pub(crate) made_at: LogTime,
    /// The members whose motions are not needed, since they have come no further than this one and cannot follow it.
    pub(crate) excused: Vec<MemberId>,
    pub(crate) damaged: Vec<TablePart>,
    /// How far it has applied, if it can go no further.
    pub(crate) stuck_at: Option<ApplyPoint>,
}

/// Keys that all members remove from their tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Loss {
    pub(crate) parts: Vec<TablePart>,
    pub(crate) takes_effect: ApplyPoint,
    /// The batch with the last motion.
    pub(crate) agreed_in: BatchId,
}

impl Loss {
    pub(crate) fn covers(&self, part: &TablePart) -> bool {
        self.parts.iter().any(|lost| lost.covers(part))
    }

    /// Whether members must replay their logs to apply it.
    pub(crate) fn is_retroactive(&self) -> bool {
        self.takes_effect.batch < self.agreed_in
    }
}

/// What the log has said of losses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LossAgreement {
    pub(crate) count: u64,
    /// The oldest is first.
    pub(crate) recent: Vec<Loss>,
    /// Each voter's latest.
    pub(crate) motions: BTreeMap<MemberIndex, LossMotion>,
}

impl LossAgreement {
    /// Takes a motion in `batch`, whose time is `now`. A loss takes one from each of the `needed` voters, since any might
    /// have the last good copy, and covers only what all of them name.
    pub(crate) fn on_motion(
        &mut self,
        origin: MemberIndex,
        motion: LossMotion,
        batch: BatchId,
        now: LogTime,
        needed: MemberSet,
    ) {
        let is_recent = |motion: &LossMotion| now.since(motion.made_at) <= MOTION_LIFETIME;
        if motion.earlier_losses != self.count || !is_recent(&motion) {
            return;
        }
        self.motions.retain(|_, earlier| is_recent(earlier));
        self.motions.insert(origin, motion);
        let motions: Option<Vec<_>> = needed.iter().map(|voter| self.motions.get(&voter)).collect();
        let Some(motions) = motions else { return };
        let damaged = motions.iter().map(|motion| motion.damaged.clone());
        let mut parts =
            damaged.reduce(|ours, theirs| common_parts(&ours, &theirs)).unwrap_or_default();
        // Clients may have been answered up to the furthest point that any member has reached, so nothing
        // before that may change. A liar can name a point that nobody reaches, but it could as well stay silent.
        let here = ApplyPoint::before(batch);
        let reached = motions.iter().map(|it| it.stuck_at.map_or(here, |at| at.min(here)));
        let Some(takes_effect) = reached.max() else { return };
        // To lose the same again would only restart the members, before any has waited long enough to excuse another.
        let repeated = self.recent.iter().filter(|loss| loss.takes_effect == takes_effect);
        parts.retain(|part| !repeated.clone().any(|loss| loss.covers(part)));
        if !parts.is_empty() {
            if self.recent.len() == REMEMBERED_LOSSES_MAX {
                self.recent.remove(0);
            }
            self.recent.push(Loss { parts, takes_effect, agreed_in: batch });
            self.count += 1;
            self.motions.clear();
        }
    }
}

fn common_parts(ours: &[TablePart], theirs: &[TablePart]) -> Vec<TablePart> {
    let pairs = ours.iter().flat_map(|ours| theirs.iter().filter_map(|it| ours.intersection(it)));
    let mut common = Vec::from_iter(pairs);
    // A member that lies may name nested parts, which must not multiply.
    common.sort_unstable();
    common.dedup_by(|inner, outer| outer.intersection(inner).is_some());
    common
}
