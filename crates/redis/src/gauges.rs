use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::keyspace::DATABASES;

/// How many keys each database has, and how many of them have a deadline.
pub type Sizes = [[usize; 2]; DATABASES];

/// What one member's database and sessions show to the rest of it. No part of it is replicated.
#[derive(Debug, Default)]
pub struct Gauges {
    /// Whether clients must log in. It may lag, so the keyspace checks each command again.
    pub has_users: AtomicBool,
    /// The commands that sessions have received.
    pub commands: AtomicU64,
    /// What counts against the quota, in both keyspaces.
    pub used_bytes: AtomicU64,
    /// The quota, or 0 for none.
    pub quota_bytes: AtomicU64,
    pub(crate) sizes: [[AtomicUsize; 2]; DATABASES],
}

impl Gauges {
    /// Shows these sizes from now on.
    pub fn set_sizes(&self, sizes: &Sizes) {
        for (gauge, &size) in self.sizes.as_flattened().iter().zip(sizes.as_flattened()) {
            gauge.store(size, Relaxed);
        }
    }
}
