//! Removing keys to keep the data within its quota, under a `maxmemory-policy` that asks for it.
//!
//! It rests on replicated state alone and runs at fixed places in the log, so every member removes the same keys. Each
//! round draws a sample, and removes those of it that the policy ranks lowest.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::notices::Class;
use super::uses::Use;
use super::{DISCARDED_MEMBERS_MAX, Database, Entry, Keyspace, Millis, PIECE_BYTES};
use crate::random::Random;
use crate::settings::Number;

/// One batch removes about this many keys, and as many more as each of its commands adds, up to the second limit.
const EVICTED_KEYS_MIN: usize = 1024;
const ADDED_KEYS_MAX: usize = 8192;

/// Removing this many of a collection's members, or of a string's pieces, counts as one more key.
const PARTS_PER_KEY: usize = 4;

/// A round removes one of so many keys, within a limit. Larger rounds are cheaper, and leave the data further below its quota.
const KEYS_PER_VICTIM: usize = 128;
const VICTIMS_MAX: usize = 16;

/// A round samples as if for this many victims at least, so that even a small cache keeps what is in use.
const SAMPLED_VICTIMS_MIN: usize = 6;

/// Which keys go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ranking {
    LeastRecentlyUsed,
    LeastFrequentlyUsed,
    Random,
    EarliestDeadline,
}

/// A value of `maxmemory-policy`. The default evicts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EvictionPolicy {
    pub(crate) ranking: Option<Ranking>,
    /// Whether only keys with a deadline may go.
    is_volatile: bool,
}

impl EvictionPolicy {
    const NAMED: [(&str, Self); 8] = [
        ("volatile-lru", Self::volatile(Ranking::LeastRecentlyUsed)),
        ("volatile-lfu", Self::volatile(Ranking::LeastFrequentlyUsed)),
        ("volatile-random", Self::volatile(Ranking::Random)),
        ("volatile-ttl", Self::volatile(Ranking::EarliestDeadline)),
        ("allkeys-lru", Self::all_keys(Ranking::LeastRecentlyUsed)),
        ("allkeys-lfu", Self::all_keys(Ranking::LeastFrequentlyUsed)),
        ("allkeys-random", Self::all_keys(Ranking::Random)),
        ("noeviction", Self { ranking: None, is_volatile: false }),
    ];

    const fn volatile(ranking: Ranking) -> Self {
        Self { ranking: Some(ranking), is_volatile: true }
    }

    const fn all_keys(ranking: Ranking) -> Self {
        Self { ranking: Some(ranking), is_volatile: false }
    }

    /// What Valkey calls it.
    pub fn name(self) -> &'static str {
        Self::NAMED
            .iter()
            .find(|(_, policy)| *policy == self)
            .map_or("noeviction", |(name, _)| name)
    }
}

impl FromStr for EvictionPolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = Self::NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        let names = || Self::NAMED.map(|(name, _)| name).join(", ");
        named
            .map(|it| it.1)
            .ok_or_else(|| format!("argument(s) must be one of the following: {}", names()))
    }
}

/// A key of a sample. The least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate<'a> {
    /// One that has expired costs nothing to lose.
    is_live: bool,
    rank: Use,
    slot: usize,
    key: &'a [u8],
    work: usize,
}

/// A key that is about to go.
struct Victim {
    slot: usize,
    key: Vec<u8>,
    /// What removing it takes, in keys.
    work: usize,
}

impl Database {
    fn evictable_keys(&self, policy: EvictionPolicy) -> usize {
        let [keys, with_deadlines] = self.sizes();
        if policy.is_volatile { with_deadlines } else { keys }
    }

    /// About `count` of the keys that `policy` may remove. The deadlines must be settled.
    fn sample(
        &self,
        policy: EvictionPolicy,
        count: usize,
        random: &mut Random,
    ) -> Vec<(&[u8], Entry<'_>)> {
        if !policy.is_volatile {
            // Keys lie in the order of their hashes, so neighbours have nothing in common.
            let start = random.next();
            let around =
                self.entries_within(start..=u64::MAX).chain(self.entries_within(0..=start));
            return around.take(count.min(self.evictable_keys(policy))).collect();
        }
        let deadlines = &self.summary.deadlines;
        let hashes =
            match policy.ranking == Some(Ranking::EarliestDeadline) || count >= deadlines.len() {
                true => deadlines
                    .settled(&self.parts)
                    .map(|it| it.hash)
                    .filter(|&hash| self.may_sweep(hash))
                    .take(count)
                    .collect::<Vec<_>>(),
                false => (0..count)
                    .filter_map(|_| {
                        deadlines.settled_from(&self.parts, random.below(deadlines.len())).next()
                    })
                    .map(|it| it.hash)
                    .collect(),
            };
        let entries = hashes.into_iter().flat_map(|hash| self.entries_within(hash..=hash));
        entries.filter(|(_, entry)| entry.deadline().is_some()).collect()
    }
}

impl Keyspace {
    /// The value of `maxmemory-policy`.
    pub fn eviction_policy(&self) -> EvictionPolicy {
        self.metadata.settings.eviction
    }

    /// Sets that for the cluster's administrator.
    pub fn set_eviction_policy(&mut self, policy: EvictionPolicy) {
        self.metadata.settings.eviction = policy;
        self.follow_settings();
    }

    /// How many keys the policy may remove.
    #[inline]
    pub fn evictable_keys(&self) -> usize {
        let policy = self.eviction_policy();
        policy
            .ranking
            .map_or(0, |_| self.databases.iter().map(|db| db.evictable_keys(policy)).sum())
    }

    /// Whether [`evict`](Self::evict) is worth calling again, though nothing else has happened.
    pub fn has_more_to_evict(&self) -> bool {
        !self.is_eviction_stuck && self.evictable_keys() > 0
    }

    /// The bytes that are no reason to evict yet: the changes of large commands that are still on their way. If
    /// such a command holds a whole database that has keys to evict, it is all, or the others would go in their place.
    pub fn passing_bytes(&self) -> u64 {
        let holds_victims = |db: &Database| {
            db.wholly_held_since().is_some() && db.evictable_keys(self.eviction_policy()) > 0
        };
        if self.databases.iter().any(holds_victims) {
            u64::MAX
        } else {
            self.metadata.reservations.staged_bytes()
        }
    }

    /// Removes keys that take `excess_bytes`, or as many as the batch allows. `added_keys` have come since the last call.
    pub fn evict(&mut self, excess_bytes: u64, added_keys: usize) {
        let (now, wanted_bytes) =
            (self.metadata.clock, self.used_bytes().saturating_sub(excess_bytes));
        // Scripts are a cache too, and must not take the place of all the keys.
        if self.metadata.script_bytes > wanted_bytes / 2 {
            self.scripts.clear();
            self.metadata.script_bytes = 0;
        }
        self.batch_eviction_work -= added_keys.min(ADDED_KEYS_MAX) as isize;
        self.follow_settings();
        self.is_eviction_stuck = false;
        while self.used_bytes() > wanted_bytes
            && self.batch_eviction_work < EVICTED_KEYS_MIN as isize
            && !self.is_eviction_stuck
        {
            let victims = self.choose_victims(now);
            self.is_eviction_stuck = victims.is_empty();
            for Victim { slot, key, work } in victims {
                if self.used_bytes() < wanted_bytes - wanted_bytes / KEYS_PER_VICTIM as u64 {
                    break;
                }
                let db = &mut self.databases[slot];
                if db.remove(&key, now) {
                    db.notify(Class::Evicted, "evicted", &key);
                    db.expired.evicted_keys += 1;
                } else {
                    db.expired.keys += 1;
                }
                self.metadata.registrations.waiters.mark_ready(&key);
                self.batch_eviction_work += work as isize;
            }
        }
        self.announce_all_notices();
        self.make_offers(now);
    }

    fn choose_victims(&mut self, now: Millis) -> Vec<Victim> {
        let policy = self.eviction_policy();
        let Some(ranking) = policy.ranking else { return Vec::new() };
        if policy.is_volatile {
            self.databases.iter_mut().for_each(|db| db.summary.deadlines.settle(&mut db.parts));
        }
        let open =
            || self.databases.iter().enumerate().filter(|(_, db)| db.wholly_held_since().is_none());
        let total: usize = open().map(|(_, db)| db.evictable_keys(policy)).sum();
        let victims = (total / KEYS_PER_VICTIM).clamp(1, VICTIMS_MAX);
        let sampled = self.metadata.settings[Number::EvictionSamples] as usize
            * victims.max(SAMPLED_VICTIMS_MIN);
        let mut random =
            Random::default().with(now as u64).with(self.used_bytes()).with(total as u64);
        let mut candidates = Vec::new();
        for (slot, db) in open().filter(|(_, db)| db.evictable_keys(policy) > 0) {
            // Each database gives its share, which is rounded by chance. But any may have the earliest deadlines.
            let count = match ranking {
                Ranking::EarliestDeadline => sampled,
                _ => (sampled * db.evictable_keys(policy) + random.below(total)) / total,
            };
            for (key, entry) in db.sample(policy, count, &mut random) {
                let rank = match ranking {
                    Ranking::LeastRecentlyUsed | Ranking::LeastFrequentlyUsed => {
                        db.use_of(key, now).unwrap_or(Use { frequency: 0, latest: 0 })
                    }
                    Ranking::Random => Use::first(random.next() as Millis),
                    Ranking::EarliestDeadline => {
                        Use::first(entry.deadline().unwrap_or(Millis::MAX))
                    }
                };
                let is_live = entry.deadline().is_none_or(|deadline| deadline >= now);
                let pieces =
                    if entry.kind().is_none() { entry.weight() as usize / PIECE_BYTES } else { 0 };
                let work =
                    1 + (pieces + entry.entries().min(DISCARDED_MEMBERS_MAX)) / PARTS_PER_KEY;
                let candidate = Candidate { is_live, rank, slot, key, work };
                candidates.extend(db.held_since(key).is_none().then_some(candidate));
            }
        }
        candidates.sort_unstable();
        let mut chosen: Vec<Victim> = Vec::new();
        for Candidate { slot, key, work, .. } in candidates {
            if chosen.len() < victims && !chosen.iter().any(|it| it.slot == slot && it.key == key) {
                chosen.push(Victim { slot, key: key.into(), work });
            }
        }
        chosen
    }
}
