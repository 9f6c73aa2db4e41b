//! The asynchronous mode: every member builds two blocks, and a coin picks whose are committed.

use std::collections::BTreeSet;

use super::block::{BlockId, Level};
use super::message::{Body, Frozen};
use super::{Racs, Reports};
use crate::{Cut, EffectsOf, MemberIndex, MemberSet};

/// What a member has gathered in this view's fallback. A restart may lose it.
#[derive(Clone, Debug, Default)]
pub(super) struct Fallback {
    pub(super) timeouts: Reports,
    approved: BTreeSet<BlockId>,
    /// Of its latest own block.
    approvals: MemberSet,
    completes: MemberSet,
    /// The coin's block, if that is among the completes.
    elected: Option<BlockId>,
    /// How often the timer has run out since this member was complete.
    waits: u32,
}

impl Racs {
    pub(super) fn is_frozen(&self) -> bool {
        self.view_state.frozen.is_some()
    }

    pub(super) fn own_block(&self) -> Option<BlockId> {
        self.view_state.frozen?.own
    }

    /// From here on the leader gets no vote, so the report covers all that it can commit.
    pub(super) fn freeze(&mut self, out: &mut EffectsOf<Self>) {
        if !self.is_frozen() {
            self.view_state.frozen = Some(Frozen { report: self.high(), own: None });
            self.save(out);
            self.timer.restart();
            self.report.fallbacks += 1;
            self.restate_fallback(self.quorums.all(), out);
        }
    }

    /// There is no test of rank, since a longer tail that one member alone has seen would make it
    /// refuse everybody's blocks.
    pub(super) fn on_fallback(
        &mut self,
        from: MemberIndex,
        id: BlockId,
        out: &mut EffectsOf<Self>,
    ) {
        if self.fallback.approved.insert(id) {
            if self.rank(id).is_elected {
                self.raise_high(id);
            }
            // Every block costs the same write, so that timing does not show the coin.
            self.save(out);
        }
        self.vouch(from, Body::Approve(id), out);
    }

    pub(super) fn on_approve(&mut self, from: MemberIndex, id: BlockId, out: &mut EffectsOf<Self>) {
        if Some(id) == self.own_block() && self.fallback.approvals.insert(from) {
            let is_second = matches!(id.level, Level::Second(_));
            if is_second && self.fallback.approvals.len() == self.quorums.quorum() {
                self.tell(self.quorums.all(), Body::Complete(self.tree.chain_to(id)), out);
            }
        }
    }

    pub(super) fn on_complete(&mut self, from: MemberIndex, id: BlockId) {
        self.fallback.completes.insert(from);
        if self.rank(id).is_elected {
            self.fallback.elected = Some(id);
        }
    }

    fn is_approved(&self) -> bool {
        self.fallback.approvals.len() >= self.quorums.quorum()
    }

    /// Builds the next own block, if it is time for one.
    pub(super) fn climb(&mut self, cut: &Cut, out: &mut EffectsOf<Self>) {
        let (me, Some(frozen)) = (self.quorums.me(), self.view_state.frozen) else { return };
        let (parent, level) = match (frozen.own, self.fallback.timeouts.best(self.quorums)) {
            (None, Some(best)) => (self.tree.or_committed(best), Level::First(me)),
            (Some(own), _) if own.level == Level::First(me) && self.is_approved() => {
                (own, Level::Second(me))
            }
            _ => return,
        };
        let own = self.build_on(parent, level, cut, out).id;
        self.view_state.frozen = Some(Frozen { own: Some(own), ..frozen });
        self.fallback.approvals = MemberSet::default();
        self.save(out);
        self.vouch(self.quorums.all(), Body::Fallback(self.tree.chain_to(own)), out);
    }

    /// Returns whether a quorum is complete, which ends the view.
    pub(super) fn conclude(&mut self, out: &mut EffectsOf<Self>) -> bool {
        let is_over = self.fallback.completes.len() >= self.quorums.quorum();
        if let Some(elected) = self.fallback.elected.filter(|_| is_over) {
            self.commit(elected, out);
        }
        is_over
    }

    /// A fallback ends only if a quorum each reach a quorum, whereas a leader need only do so itself.
    /// Giving up once between two commits cannot keep the fallbacks from committing.
    pub(super) fn consider_abandoning(&mut self, out: &mut EffectsOf<Self>) {
        let (me, committed) = (self.quorums.me(), Some(self.tree.committed()));
        self.fallback.waits += u32::from(self.fallback.completes.contains(me));
        if self.fallback.waits > 1 && self.abandoned_at != committed {
            self.abandoned_at = committed;
            self.enter_view_of(me, out);
        }
    }

    pub(super) fn restate_fallback(&mut self, to: MemberSet, out: &mut EffectsOf<Self>) {
        let Some(Frozen { report, own }) = self.view_state.frozen else { return };
        self.vouch(to, Body::Timeout(self.tree.chain_to(report)), out);
        if let Some(own) = own {
            let is_complete = matches!(own.level, Level::Second(_)) && self.is_approved();
            let say = if is_complete { Body::Complete } else { Body::Fallback };
            self.vouch(to, say(self.tree.chain_to(own)), out);
        }
    }
}
