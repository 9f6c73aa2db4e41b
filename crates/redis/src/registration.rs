//! The name by which every member knows a client that is blocked or subscribed.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// Names one start of one member's Redis server. A proxy's is zero.
pub(crate) type ServerId = u64;

/// One wait, or one spell of subscriptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Registration {
    pub(crate) server_id: ServerId,
    pub(crate) number: u64,
}

impl Registration {
    pub(crate) fn all_of(server_id: ServerId) -> RangeInclusive<Self> {
        Self { server_id, number: 0 }..=Self { server_id, number: u64::MAX }
    }
}
