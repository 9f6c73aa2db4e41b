use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::Rules;
use crate::keyspace::DATABASES;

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
    /// How many keys each database has, and how many of them have a deadline.
    pub(crate) sizes: [[AtomicUsize; 2]; DATABASES],
}

impl Gauges {
    pub(crate) fn follow(&self, rules: &Rules, sizes: impl Iterator<Item = [usize; 2]>) {
        self.has_users.store(rules.has_users(), Relaxed);
        self.used_bytes.store(rules.used_bytes, Relaxed);
        self.quota_bytes.store(rules.quota.unwrap_or(0), Relaxed);
        for (gauge, size) in self.sizes.as_flattened().iter().zip(sizes.flatten()) {
            gauge.store(size, Relaxed);
        }
    }
}
