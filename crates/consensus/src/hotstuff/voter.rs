//! Checking a proposal, and voting for it.

use std::time::Duration;

use super::HotStuff;
use super::block::{Block, BlockId};
use super::message::{Body, Kept, Message, Proposal, Record};
use super::pacemaker::Pacemaker;
use super::safety::Justification;
use super::tree::Break;
use crate::{EffectsOf, Evidence, LaneCertificate, MemberIndex, Topic, View};

/// How far a block's time may be ahead of a voter's, beyond a round.
pub const BLOCK_AHEAD_MAX: Duration = Duration::from_millis(250);

/// How far it may be behind, beyond the timer. A leader that could hold time back at will could
/// make a key that is written meanwhile expire early.
const BEHIND_MAX: Duration = Duration::from_secs(1);

impl HotStuff {
    pub(super) fn on_proposal(
        &mut self,
        from: MemberIndex,
        proposal: Box<Proposal>,
        out: &mut EffectsOf<Self>,
    ) {
        let Proposal { block, justification, custody, signature } = &*proposal;
        let (id, quorums, epoch) = (block.id(), self.quorums(), self.signing_context.epoch);
        let statement = |id: BlockId| id.statement(epoch, Topic::Proposal);
        let is_well_formed = from == Pacemaker::leader_of(id.view.term, quorums)
            && custody.len() == block.tips.len()
            && block.tips.is_sorted_by(|a, b| a.member < b.member)
            && block.tips.iter().all(|tip| quorums.knows(tip.member) && tip.height > 0);
        if !is_well_formed {
            return out.reject(from, None);
        }
        match &self.seen {
            Some((seen, its_signature)) if seen.view == id.view && *seen != id => {
                let signed = [(*seen, its_signature), (id, signature)];
                let evidence = Evidence(signed.map(|(id, it)| (statement(id), it.clone())));
                return self.accuse(from, evidence, out);
            }
            Some((seen, _)) if seen.view >= id.view => {
                return self.on_blocks(vec![proposal.block], out);
            }
            _ if id.view.term < self.pacemaker.term() => {
                return self.on_blocks(vec![proposal.block], out);
            }
            _ => {}
        }
        if !(self.signing_context.is_signed(from, &statement(id), signature)
            && self.is_justified(from, block, justification))
        {
            return out.reject(from, None);
        }
        self.adopt(&justification.parent, out);
        justification.timeouts.iter().for_each(|timeouts| _ = self.end_term(timeouts));
        self.tree.insert(id, block.clone(), false);
        self.seen = Some((id, signature.clone()));
        self.proposal = Some(proposal);
    }

    /// Whether the certificates are true, and show that the block's view has begun. So a leader can
    /// make a member keep one block for each view, and no more.
    fn is_justified(
        &self,
        from: MemberIndex,
        block: &Block,
        justification: &Justification,
    ) -> bool {
        let Justification { parent, timeouts } = justification;
        let has_begun = match timeouts {
            None => block.view.follows(parent.block.view),
            Some(it) => (it.term.checked_add(1), 0) == (Some(block.view.term), block.view.step),
        };
        let is_parent_known = [self.safety.high().block, self.genesis].contains(&parent.block);
        let is_true = || {
            (is_parent_known || parent.is_valid(&self.signing_context))
                && timeouts.as_ref().is_none_or(|timeouts| {
                    self.pacemaker.entry() == Some(timeouts)
                        || timeouts.is_valid(&self.signing_context)
                })
        };
        has_begun && (from == self.quorums().me() || is_true())
    }

    pub(super) fn vote(&mut self, view: View<'_>, out: &mut EffectsOf<Self>) {
        self.proposal.take_if(|it| it.block.view.term < self.pacemaker.term());
        let Some(proposal) = self.proposal.take() else { return };
        let Proposal { block, justification, custody, .. } = &*proposal;
        let path = match self.tree.path(block.parent) {
            Ok(path) => path,
            Err(Break::Missing(_)) => return self.proposal = Some(proposal),
            Err(Break::Passed) => return,
        };
        let leader = Pacemaker::leader_of(block.view.term, self.quorums());
        let is_held = |(&tip, certificate): (_, &crate::Certificate)| {
            view.certified.iter().any(|known| known.tip == tip)
                || self
                    .signing_context
                    .is_held(&LaneCertificate { tip, certificate: certificate.clone() })
        };
        if !block.tips.iter().zip(custody).all(is_held) {
            return out.reject(leader, None);
        }
        let grandparent = path.first().map(|parent| parent.parent.view).unwrap_or_default();
        if self.is_timely(block.time, self.time_at(&path), view)
            && self.safety.vote(self.rule, block, justification, grandparent)
        {
            let id = block.id();
            self.tree.insert(id, block.clone(), false);
            for block in self.tree.take_unlogged(id) {
                out.persist(Record(Kept::Block(block)));
            }
            let signature = self
                .signing_context
                .signer
                .sign(&id.statement(self.signing_context.epoch, Topic::Vote));
            let write = self.persist(out);
            out.send_after(write, leader, Message(Body::Vote(id, signature)));
        }
    }

    /// The least step is always allowed ahead, so a chain goes on after clocks were set back.
    fn is_timely(&self, time: u64, parent_time: u64, view: View<'_>) -> bool {
        let micros = |span: Duration| span.as_micros() as u64;
        let earliest = view.clock.saturating_sub(micros(BEHIND_MAX + self.pacemaker.length(view)));
        let latest = view.clock.saturating_add(micros(BLOCK_AHEAD_MAX + view.round_time));
        (earliest.max(parent_time + 1)..=latest.max(parent_time + 1)).contains(&time)
    }
}
