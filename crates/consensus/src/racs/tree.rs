//! The last committed block, and the open blocks that descend from it.

use std::collections::BTreeMap;

use super::block::{Block, BlockId, Chain};
use crate::LogPosition;
use crate::prefix::Prefix;

/// What a member can say of a chain's tip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// It is held with all its ancestors, and may yet be committed.
    Open,
    /// It is committed, or never will be.
    Settled,
    /// An ancestor is missing.
    Unknown,
}

/// The blocks that a member knows, from the last committed one on.
#[derive(Clone, Debug, Default)]
pub(super) struct Tree {
    committed: BlockId,
    decided: Prefix<BlockId>,
    open: BTreeMap<BlockId, Block>,
}

impl Tree {
    pub(super) fn committed(&self) -> BlockId {
        self.committed
    }

    pub(super) fn is_open(&self, id: BlockId) -> bool {
        self.open.contains_key(&id)
    }

    /// Parents first.
    pub(super) fn open_blocks(&self) -> impl Iterator<Item = &Block> {
        self.open.values()
    }

    /// The committed block stands in for any that is settled. All that such a block could vouch for
    /// is among that one's ancestors.
    pub(super) fn or_committed(&self, id: BlockId) -> BlockId {
        if self.is_open(id) { id } else { self.committed }
    }

    /// Returns whether the block is new and has its parent here. If not, it is not kept.
    pub(super) fn adopt(&mut self, block: &Block) -> bool {
        let is_wanted = !self.is_open(block.id)
            && (block.parent == self.committed || self.is_open(block.parent))
            && block.id.round == block.parent.round + 1;
        if is_wanted {
            self.open.insert(block.id, block.clone());
        }
        is_wanted
    }

    /// Of a chain whose blocks have been adopted.
    pub(super) fn fate(&self, chain: &Chain) -> Fate {
        let root = chain.blocks.first().map_or(chain.tip, |oldest| oldest.parent);
        match self.is_open(chain.tip) {
            true => Fate::Open,
            false if root.round <= self.committed.round => Fate::Settled,
            false => Fate::Unknown,
        }
    }

    fn ancestry(&self, id: BlockId) -> impl Iterator<Item = &Block> {
        std::iter::successors(self.open.get(&id), |block| self.open.get(&block.parent))
    }

    /// All that a member with the same committed block needs.
    pub(super) fn chain_to(&self, id: BlockId) -> Chain {
        let mut blocks = Vec::from_iter(self.ancestry(id).cloned());
        blocks.reverse();
        Chain { tip: self.or_committed(id), blocks }
    }

    /// Returns whether the decision is new.
    pub(super) fn learn(&mut self, id: BlockId) -> bool {
        let is_new = self.decided.insert(id.round, id);
        self.settle();
        is_new
    }

    pub(super) fn skip_to(&mut self, round: LogPosition, payload: &[u8]) {
        if self.decided.skip_to(round) {
            self.committed = BlockId::from_payload(round, payload);
            self.settle();
        }
    }

    fn settle(&mut self) {
        while let Some(next) = self.decided.grow() {
            self.committed = next;
        }
        for (id, block) in std::mem::take(&mut self.open) {
            if block.parent == self.committed || self.is_open(block.parent) {
                self.open.insert(id, block);
            }
        }
    }
}
