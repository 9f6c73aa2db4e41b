//! The rule that no engine message leaves before the write that it vouches for is synced.

use std::collections::VecDeque;

use hedgerow_consensus::{AnyMessage, MemberSet, WriteId};

use crate::ordering::services::Journal;

/// A stuck disk makes a member lose its oldest messages, as a network might.
const HELD_MESSAGES_MAX: usize = 8192;

/// An engine message, and the write that it waits for.
pub(super) struct Held {
    pub(super) after: WriteId,
    pub(super) to: MemberSet,
    pub(super) message: AnyMessage,
}

/// Engine messages, in the order of their writes.
#[derive(Default)]
pub(super) struct HeldMessages(VecDeque<Held>);

impl HeldMessages {
    pub(super) fn hold(&mut self, held: Held) {
        if self.0.len() == HELD_MESSAGES_MAX {
            self.0.pop_front();
        }
        let at = self.0.partition_point(|earlier| earlier.after <= held.after);
        self.0.insert(at, held);
    }

    pub(super) fn release(&mut self, journal: &Journal) -> Option<Held> {
        self.0.pop_front_if(|held| journal.is_synced(held.after))
    }
}
