use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::Rules;

/// What one member's keyspace and sessions show to the rest of it. No part of it is replicated.
#[derive(Debug, Default)]
pub struct Gauges {
    /// It may lag, so the keyspace checks each command again.
    pub(crate) has_users: AtomicBool,
    /// The commands that sessions have received.
    pub commands: AtomicU64,
    /// As in the [`Rules`].
    pub used_bytes: AtomicU64,
    /// Likewise, or 0 for none.
    pub quota_bytes: AtomicU64,
}

impl Gauges {
    pub(crate) fn follow(&self, rules: &Rules) {
        self.has_users.store(rules.has_users(), Relaxed);
        self.used_bytes.store(rules.used_bytes, Relaxed);
        self.quota_bytes.store(rules.quota.unwrap_or(0), Relaxed);
    }
}
