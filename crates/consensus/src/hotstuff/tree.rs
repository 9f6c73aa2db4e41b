//! The blocks that are not committed here yet.

use std::collections::BTreeMap;

use super::block::{Block, BlockId};
use crate::LogPosition;

/// A member that cannot link its blocks to the root forgets them once there are this many.
const DETACHED_MAX: usize = 512;

/// An uncommitted block, and whether this member has logged it.
#[derive(Clone, Debug)]
struct Node {
    block: Block,
    is_logged: bool,
}

/// Why there is no path from a block to the root.
#[derive(Clone, Copy, Debug)]
pub(super) enum Break {
    Missing(BlockId),
    /// It is committed already, or never will be.
    Passed,
}

/// The last committed block, and those that may follow it.
#[derive(Clone, Debug, Default)]
pub(super) struct Tree {
    /// The last block that is committed, with all before it.
    root: BlockId,
    root_time: u64,
    nodes: BTreeMap<BlockId, Node>,
    /// Blocks that peers have shown to be committed, and that a gap parts from the root.
    proven: BTreeMap<LogPosition, Block>,
}

impl Tree {
    pub(super) fn root(&self) -> BlockId {
        self.root
    }

    pub(super) fn root_time(&self) -> u64 {
        self.root_time
    }

    pub(super) fn insert(&mut self, id: BlockId, block: Block, is_logged: bool) {
        if id.view > self.root.view {
            self.nodes.entry(id).or_insert(Node { block, is_logged }).is_logged |= is_logged;
        }
    }

    /// `tip` and those of its ancestors that are here, last first.
    pub(super) fn ancestry(&self, tip: BlockId) -> impl Iterator<Item = &Block> {
        let block = |id: BlockId| self.nodes.get(&id).map(|node| &node.block);
        std::iter::successors(block(tip), move |child| block(child.parent))
    }

    /// The blocks up to `tip`, if they lead to the root.
    pub(super) fn path(&self, tip: BlockId) -> Result<Vec<&Block>, Break> {
        let path = Vec::from_iter(self.ancestry(tip));
        match path.last().map_or(tip, |block| block.parent) {
            end if end == self.root => Ok(path),
            end if end.position <= self.root.position => Err(Break::Passed),
            end => Err(Break::Missing(end)),
        }
    }

    /// Flags `tip` and its ancestors as logged, and returns those that were not.
    pub(super) fn take_unlogged(&mut self, mut tip: BlockId) -> Vec<Block> {
        let mut unlogged = Vec::new();
        while let Some(node) = self.nodes.get_mut(&tip) {
            if !std::mem::replace(&mut node.is_logged, true) {
                unlogged.push(node.block.clone());
            }
            tip = node.block.parent;
        }
        unlogged
    }

    pub(super) fn logged(&self) -> impl Iterator<Item = &Block> {
        self.nodes.values().filter(|node| node.is_logged).map(|node| &node.block)
    }

    pub(super) fn shed_detached(&mut self) {
        if self.nodes.len() > DETACHED_MAX {
            self.nodes.retain(|_, node| node.is_logged);
        }
    }

    /// The end of the first gap among the committed blocks.
    pub(super) fn gap_end(&self) -> Option<BlockId> {
        self.proven.first_key_value().map(|(_, block)| block.parent)
    }

    /// Takes a committed block, and returns whether it is new.
    pub(super) fn commit(&mut self, block: Block) -> bool {
        let position = block.parent.position + 1;
        let is_new = position > self.root.position && self.proven.insert(position, block).is_none();
        self.close_up();
        is_new
    }

    /// Never moves the root back.
    pub(super) fn skip_to(&mut self, root: BlockId, time: u64) {
        if root.position >= self.root.position {
            (self.root, self.root_time) = (root, time);
            self.proven.retain(|&position, _| position > root.position);
            self.close_up();
        }
    }

    fn close_up(&mut self) {
        while let Some(block) = self.proven.remove(&(self.root.position + 1)) {
            (self.root, self.root_time) = (block.id(), block.time);
        }
        while self.nodes.first_key_value().is_some_and(|(id, _)| id.view <= self.root.view) {
            self.nodes.pop_first();
        }
    }
}
