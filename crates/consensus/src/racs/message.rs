//! RACS's messages and log records.

use serde::{Deserialize, Serialize};

use super::block::{Block, BlockId, Chain, ViewNumber};
use crate::Urgency;

/// Each tells how far its sender is, so no partial broadcast leaves a member behind for long.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    pub(super) view: ViewNumber,
    pub(super) committed: BlockId,
    pub(super) body: Body,
}

/// What one member says to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    /// Says only how far the sender is.
    Status,
    /// It lacks the ancestors of a block that it was sent.
    Behind,
    /// To the leader: its highest block on entering the view.
    NewView(Chain),
    Propose(Chain),
    /// It has synced the leader's block as its highest. This relays the proposal too.
    Vote(Chain),
    /// Its timer has run out, which binds it to nothing.
    Complaint {
        /// If so, a leader that is well answers with a block.
        is_waiting: bool,
    },
    /// It will vote for no more of the leader's blocks, of which this was the last.
    Timeout(Chain),
    /// Its own block of the first or the second level.
    Fallback(Chain),
    /// The vote for such a block.
    Approve(BlockId),
    /// A quorum has approved its block of the second level.
    Complete(Chain),
}

impl Body {
    pub(super) fn chain(&self) -> Option<&Chain> {
        match self {
            Self::NewView(chain)
            | Self::Propose(chain)
            | Self::Vote(chain)
            | Self::Timeout(chain)
            | Self::Fallback(chain)
            | Self::Complete(chain) => Some(chain),
            Self::Status | Self::Behind | Self::Complaint { .. } | Self::Approve(_) => None,
        }
    }

    pub(super) fn urgency(&self) -> Urgency {
        match self {
            Self::Propose(_) => Urgency::Routine,
            Self::Vote(_) => Urgency::Vote,
            _ => Urgency::Prompt,
        }
    }
}

/// What a member has promised.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Promises {
    pub(super) view: ViewNumber,
    /// The highest-ranked block that it has vouched for.
    pub(super) high: BlockId,
    pub(super) frozen: Option<Frozen>,
}

/// Of a member that has left this view's leader for its fallback.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Frozen {
    /// What its timeout reports.
    pub(super) report: BlockId,
    /// Its latest block of the fallback.
    pub(super) own: Option<BlockId>,
}

/// What a member writes to its log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Block(Block),
    Promises(Promises),
}
