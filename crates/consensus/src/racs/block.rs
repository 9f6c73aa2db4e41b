//! Blocks, and the order in which members prefer them.

use serde::{Deserialize, Serialize};

use crate::{Cut, LogPosition, MemberIndex, ReadIndex};

pub(super) type ViewNumber = u64;

/// Who made a block, and at what point of its view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Level {
    #[default]
    Leader,
    First(MemberIndex),
    Second(MemberIndex),
}

/// No two blocks ever share one. Parents sort before their children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct BlockId {
    /// Its parent's plus one, and so the position that it would be decided at.
    pub(super) round: LogPosition,
    pub(super) view: ViewNumber,
    pub(super) level: Level,
}

impl BlockId {
    pub(super) fn to_payload(self) -> Vec<u8> {
        postcard::to_stdvec(&(self.view, self.level)).expect("an id can be encoded")
    }

    /// An epoch starts from an empty payload, which stands for a block of the first view.
    pub(super) fn from_payload(round: LogPosition, payload: &[u8]) -> Self {
        let (view, level) = postcard::from_bytes(payload).unwrap_or_default();
        Self { round, view, level }
    }
}

/// A cut, and its place in the chain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub(super) id: BlockId,
    pub(super) parent: BlockId,
    pub(super) cut: Cut,
}

/// Names a block, and brings the last of the blocks that lead to it, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Chain {
    pub(super) tip: BlockId,
    pub(super) blocks: Vec<Block>,
}

impl From<Block> for Chain {
    fn from(block: Block) -> Self {
        Self { tip: block.id, blocks: vec![block] }
    }
}

/// Whatever outranks a block that a quorum has taken as its highest descends from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub(super) view: ViewNumber,
    /// The coin's block comes before the round, since the leader's tail may be longer.
    pub(super) is_elected: bool,
    pub(super) round: LogPosition,
}

impl From<Rank> for ReadIndex {
    fn from(Rank { view, is_elected, round }: Rank) -> Self {
        Self(u128::from(view) << 65 | u128::from(is_elected) << 64 | u128::from(round))
    }
}

impl From<ReadIndex> for Rank {
    fn from(ReadIndex(bits): ReadIndex) -> Self {
        Self { view: (bits >> 65) as u64, is_elected: bits >> 64 & 1 == 1, round: bits as u64 }
    }
}
