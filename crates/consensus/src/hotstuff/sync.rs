//! Fetching the blocks that a certificate rests on, and checking decisions that come from a peer.

use super::HotStuff;
use super::block::{Block, BlockId, CommitProof};
use super::message::{Body, Message};
use super::tree::Break;
use crate::{Alarm, Decision, EffectsOf, Instant, LogPosition, MemberIndex, View};

const PAGE_BLOCKS: usize = 64;
const BACKOFFS_MAX: u32 = 4;

/// The search for whatever block is missing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Search {
    since: Instant,
    tries: u32,
}

impl HotStuff {
    /// Blocks that are certified, or that a certified one descends from, and that are not here.
    fn missing(&self) -> impl Iterator<Item = BlockId> {
        let parent = self.proposal.as_ref().map(|it| it.justification.parent.block);
        let tips = [self.tree.gap_end(), parent, Some(self.safety.high().block)];
        tips.into_iter().flatten().filter_map(|tip| match self.tree.path(tip) {
            Err(Break::Missing(id)) => Some(id),
            _ => None,
        })
    }

    pub(super) fn fetch(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        let Some(missing) = self.missing().next() else { return self.search = None };
        self.tree.shed_detached();
        let quorums = self.quorums();
        let search = self.search.get_or_insert(Search { since: alarm.now(), tries: 0 });
        // What is missing is usually on its way.
        let wait = |tries: u32| match tries.checked_sub(1) {
            None => view.round_time,
            Some(earlier) => {
                view.patience() * (1 << BACKOFFS_MAX.min(earlier / quorums.size() as u32))
            }
        };
        let peers = quorums.others().without(view.absent);
        let peers = if peers.is_empty() { quorums.others() } else { peers };
        if alarm.is_due(search.since + wait(search.tries))
            && let Some(peer) = peers.next_after(self.last_asked)
        {
            *search = Search { since: alarm.now(), tries: search.tries.saturating_add(1) };
            alarm.after(wait(search.tries));
            self.last_asked = Some(peer);
            out.send(peer, Message(Body::Fetch(missing, self.tree.root().position)));
        }
    }

    pub(super) fn on_fetch(
        &self,
        from: MemberIndex,
        (wanted, committed): (BlockId, LogPosition),
        out: &mut EffectsOf<Self>,
    ) {
        let blocks = Vec::from_iter(self.tree.ancestry(wanted).take(PAGE_BLOCKS).cloned());
        if !blocks.is_empty() {
            out.send(from, Message(Body::Blocks(blocks)));
        }
        if committed < self.tree.root().position {
            out.share(committed + 1..=self.tree.root().position, from);
        }
    }

    /// Takes a block only by a hash that is known to be true.
    pub(super) fn on_blocks(&mut self, blocks: Vec<Block>, out: &mut EffectsOf<Self>) {
        let mut wanted = Vec::from_iter(self.missing());
        for block in blocks.into_iter().take(PAGE_BLOCKS) {
            let Some(id) = wanted.contains(&block.id()).then(|| block.id()) else { break };
            (wanted, self.search) = (vec![block.parent], None);
            self.tree.insert(id, block, false);
        }
        self.commit(out);
    }

    /// The last decision's proof vouches for all before it, by their hashes.
    pub(super) fn are_proven(&self, first: LogPosition, decisions: &[Decision]) -> Option<()> {
        let proof = CommitProof::of(decisions.last()?)?;
        // It is kept and passed on, so it may have no padding.
        (postcard::to_stdvec(&proof).ok()? == decisions.last()?.proof).then_some(())?;
        let chain = Vec::from_iter(&proof.descendants);
        let is_linked = || chain.windows(2).all(|pair| pair[0].parent == pair[1].id());
        let mut expected = self.rule.commits(&chain)?;
        (chain.len() == self.rule.depth() && is_linked()).then_some(())?;
        for decision in decisions.iter().rev() {
            let block = Block::decode(&decision.payload)?;
            (block.id() == expected && block.decision(None) == *decision).then_some(())?;
            expected = block.parent;
        }
        (expected.position.checked_add(1) == Some(first)).then_some(())?;
        proof.certificate()?.is_valid(&self.signing_context).then_some(())
    }
}
