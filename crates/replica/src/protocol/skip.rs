//! Naming a command on which the state machine panics, so that all members can leave it out.

use hedgerow_consensus::{Height, LaneId, LogPosition};
use serde::{Deserialize, Serialize};

/// Where a batch is in the log. They are ordered as they are delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BatchId {
    pub(crate) position: LogPosition,
    pub(crate) lane: LaneId,
    pub(crate) height: Height,
}

/// Where a command is in the log. It is the same on every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct EntryId {
    pub(crate) batch: BatchId,
    /// Its place among those of the batch that the state machine is given.
    pub(crate) index: u32,
}

impl std::fmt::Display for EntryId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { batch: BatchId { lane, height, .. }, index } = self;
        write!(formatter, "{}.{}.{height}.{index}", lane.member.0, lane.incarnation)
    }
}

/// A member's promise never to apply a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Skip {
    pub(crate) entry: EntryId,
    /// Whether all members have promised that. Until then this one stops before the command.
    pub(crate) is_void: bool,
}

/// What a member must know of panics before it replays its log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SkipRecord {
    /// In the order in which they were last changed.
    pub(crate) skips: Vec<Skip>,
    /// The latest command on which this member has panicked at its first attempt, so that it has never applied it.
    pub(crate) never_applied: Option<EntryId>,
    /// The latest batch in which this member alone has panicked, and for which it has started again.
    pub(crate) retried: Option<BatchId>,
    /// Whether it has left out a command that was not void, to be salvaged. It must never take part again.
    pub(crate) is_salvaged: bool,
}

impl SkipRecord {
    pub(crate) fn get(&self, entry: EntryId) -> Option<Skip> {
        self.skips.iter().copied().find(|skip| skip.entry == entry)
    }

    pub(crate) fn with(&self, skip: Skip) -> Self {
        let others = self.skips.iter().copied().filter(|it| it.entry != skip.entry);
        Self { skips: others.chain([skip]).collect(), ..*self }
    }
}
