//! The synchronous mode: one leader pipelines a chain, and a quorum's votes commit it.

use super::block::{BlockId, Chain, Level};
use super::message::Body;
use super::{Racs, Reports};
use crate::{Alarm, Cut, EffectsOf, LogPosition, MEMBERS_MAX, MemberIndex, MemberSet, View};

/// What a member has gathered on this view's leader path. A restart may lose it.
#[derive(Clone, Debug, Default)]
pub(super) struct LeaderPath {
    pub(super) new_views: Reports,
    /// How far this member's proposals reach, once it has begun to lead.
    offered: Option<Cut>,
    /// A vote for one round is a vote for all the leader's blocks below it.
    voted: [LogPosition; MEMBERS_MAX],
}

impl Racs {
    /// A leader whose own blocks turn out to have lost has nothing to build on.
    pub(super) fn is_leading(&self) -> bool {
        self.leader_path.offered.is_some()
            && !self.is_frozen()
            && self.high().view == self.view_state.view
    }

    pub(super) fn lead(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let LeaderPath { new_views, offered, .. } = &self.leader_path;
        let Some(offered) = offered else {
            // Its own report shows that its disk has the view, which a restart must know.
            let is_ready = new_views.senders.contains(self.quorums.me()) && !self.is_frozen();
            if let Some(best) = new_views.best(self.quorums).filter(|_| is_ready) {
                self.raise_high(best);
                self.propose(view.pending, out);
            }
            return;
        };
        let high = self.high();
        let in_flight = high.round - self.tree.committed().round;
        let is_demanded = self.demanded == self.rank(BlockId { round: high.round + 1, ..high });
        if self.is_leading()
            && (is_demanded || !offered.covers(view.pending))
            && in_flight < self.window
            && self.pace.admit(in_flight as usize, view.round_time, alarm)
        {
            self.propose(view.pending, out);
        }
    }

    /// The proposal overlaps its own write, since a leader that restarts never resumes.
    fn propose(&mut self, cut: &Cut, out: &mut EffectsOf<Self>) {
        let offered = self.leader_path.offered.get_or_insert_default();
        cut.entries().iter().for_each(|&entry| offered.raise(entry));
        let chain = Chain::from(self.build_on(self.high(), Level::Leader, cut, out));
        self.tell(self.quorums.others(), Body::Propose(chain.clone()), out);
        self.on_proposal(chain, out);
    }

    pub(super) fn on_proposal(&mut self, chain: Chain, out: &mut EffectsOf<Self>) {
        if !self.is_frozen() && self.raise_high(chain.tip) {
            self.save(out);
            self.vouch(self.quorums.all(), Body::Vote(chain), out);
        }
    }

    /// Whoever sees a quorum's votes commits, so nobody waits for the leader to announce it.
    pub(super) fn on_vote(&mut self, from: MemberIndex, chain: Chain, out: &mut EffectsOf<Self>) {
        let (tip, voted) = (chain.tip, &mut self.leader_path.voted[..self.quorums.size()]);
        voted[from.index()] = tip.round.max(voted[from.index()]);
        let round = self.quorums.quorum_high(voted.iter().copied()).unwrap_or(0);
        self.on_proposal(chain, out);
        self.commit(BlockId { round, ..tip }, out);
    }

    pub(super) fn restate_leader_path(&mut self, to: MemberSet, out: &mut EffectsOf<Self>) {
        let (high, leader) = (self.high(), self.leader_of(self.view_state.view));
        let chain = self.tree.chain_to(high);
        if high.view == self.view_state.view && self.tree.is_open(high) {
            // The leader's vote may be stuck behind its disk.
            if self.is_leading() {
                self.tell(to.without(leader), Body::Propose(chain.clone()), out);
            }
            self.vouch(to, Body::Vote(chain), out);
        } else if to.contains(leader) {
            self.vouch(leader, Body::NewView(chain), out);
        }
    }
}
