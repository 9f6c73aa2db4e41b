//! What a member's keyspace shows to its sessions and its operators. None of it is replicated.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use crate::keyspace::DATABASES;

/// How many keys each database has, and how many of them have a deadline.
type Sizes = [[usize; 2]; DATABASES];

/// What a keyspace holds, and what has expired in it since the member started.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub(crate) sizes: Sizes,
    /// For each database, how many hashes have fields that expire.
    pub(crate) expiring_hashes: [usize; DATABASES],
    pub(crate) expired: Expired,
    /// How many channels, patterns and shard channels have subscribers.
    pub(crate) topics: [usize; 3],
    pub(crate) awaited_keys: usize,
    pub(crate) libraries: usize,
    pub(crate) functions: usize,
    pub(crate) library_bytes: usize,
    pub(crate) script_bytes: u64,
}

/// What has been swept or evicted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Expired {
    pub(crate) keys: u64,
    pub(crate) fields: u64,
    pub(crate) evicted_keys: u64,
}

/// What one member's database and sessions show to the rest of it.
#[derive(Debug, Default)]
pub struct Gauges {
    /// The commands that sessions have received.
    pub commands: AtomicU64,
    /// What counts against the quota, in both keyspaces.
    pub used_bytes: AtomicU64,
    /// The quota, or 0 for none.
    pub quota_bytes: AtomicU64,
    figures: Mutex<Figures>,
}

impl Gauges {
    /// Shows these figures from now on.
    pub fn set_figures(&self, figures: &Figures) {
        self.figures().clone_from(figures);
    }

    pub(crate) fn figures(&self) -> MutexGuard<'_, Figures> {
        self.figures.lock().expect("no holder of the lock panics")
    }
}

/// How many keys have been looked up and found, and how many not.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lookups {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
}

thread_local! {
    /// Commands only borrow their database, and several threads read clones of one.
    static LOOKUPS: Cell<Lookups> = const { Cell::new(Lookups { hits: 0, misses: 0 }) };
}

impl Lookups {
    #[inline]
    pub(crate) fn count(is_hit: bool) {
        let Self { hits, misses } = LOOKUPS.get();
        LOOKUPS.set(Self { hits: hits + u64::from(is_hit), misses: misses + u64::from(!is_hit) });
    }

    /// All that this thread has made.
    #[inline]
    pub(crate) fn so_far() -> Self {
        LOOKUPS.get()
    }

    #[inline]
    pub(crate) fn add_since(&mut self, before: Self) {
        let now = Self::so_far();
        self.hits += now.hits - before.hits;
        self.misses += now.misses - before.misses;
    }
}

/// The lookups of all the reads that a member has answered.
#[derive(Debug, Default)]
pub(crate) struct LookupTotals {
    hits: AtomicU64,
    misses: AtomicU64,
}

impl LookupTotals {
    #[inline]
    pub(crate) fn add(&self, Lookups { hits, misses }: Lookups) {
        for (total, count) in [(&self.hits, hits), (&self.misses, misses)] {
            if count > 0 {
                total.fetch_add(count, Relaxed);
            }
        }
    }

    pub(crate) fn get(&self) -> Lookups {
        Lookups { hits: self.hits.load(Relaxed), misses: self.misses.load(Relaxed) }
    }
}
