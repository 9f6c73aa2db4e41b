//! When and how often each key has been used, which is what eviction chooses by.
//!
//! It is kept only under a policy that needs it, as one small part for each key. So noting a read does not rewrite
//! the key's value. Writes count as they are applied, and reads once a member has [reported](crate::reads) them.

use super::summary::USES_ID;
use super::value::address;
use super::{Database, Millis, unless_damaged};
use crate::random::Random;

/// The frequency of a new key, which keeps it from being the very next victim.
const FIRST_FREQUENCY: u8 = 5;

const MILLIS_PER_MINUTE: Millis = 60_000;

/// What the policy goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    Recency,
    /// Valkey's logarithmic counter.
    Frequency {
        /// The higher it is, the more uses each step of the counter takes.
        log_factor: u64,
        /// The counter falls by one in so many minutes, unless this is zero.
        decay_minutes: i64,
    },
}

/// How one key has been used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Use {
    pub(crate) frequency: u8,
    pub(crate) latest: Millis,
}

impl Use {
    pub(crate) fn first(now: Millis) -> Self {
        Self { frequency: FIRST_FREQUENCY, latest: now }
    }

    /// After `count` more.
    fn counted(self, mut count: u64, log_factor: u64, mut random: Random, now: Millis) -> Self {
        let mut frequency = self.frequency;
        while count > 0 && frequency < u8::MAX {
            let uses_per_step =
                u64::from(frequency.saturating_sub(FIRST_FREQUENCY)) * log_factor + 1;
            frequency += u8::from(random.below(uses_per_step as usize) < count as usize);
            count = count.saturating_sub(uses_per_step);
        }
        Self { frequency, latest: now }
    }
}

impl Database {
    /// As of `now`, unless it has had no use since the policy was chosen. Under [`Measure::Recency`] all keys have the same
    /// frequency, so the least is always the best victim.
    pub(crate) fn use_of(&self, key: &[u8], now: Millis) -> Option<Use> {
        self.use_by_hash(self.records.hash(key), now)
    }

    fn use_by_hash(&self, hash: u64, now: Millis) -> Option<Use> {
        let stored = unless_damaged(self.parts.get(&address(USES_ID, hash as usize)))?;
        let (&frequency, latest) = stored.split_first()?;
        let latest = Millis::from_le_bytes(latest.try_into().ok()?);
        let Some(Measure::Frequency { decay_minutes, .. }) = self.measure else {
            return Some(Use::first(latest));
        };
        let minutes = now / MILLIS_PER_MINUTE - latest / MILLIS_PER_MINUTE;
        let decay = minutes.checked_div(decay_minutes).unwrap_or(0);
        Some(Use { frequency: frequency.saturating_sub(decay.clamp(0, 255) as u8), latest })
    }

    /// The key must exist. A worker's uses are not installed, so a key that it has made counts as new.
    pub(crate) fn set_use(&mut self, key: &[u8], new: Use) {
        if self.measure.is_some() {
            self.store_use(self.records.hash(key), new);
        }
    }

    fn store_use(&mut self, hash: u64, Use { frequency, latest }: Use) {
        self.summary.has_uses = true;
        let mut stored = [frequency; 1 + size_of::<Millis>()];
        stored[1..].copy_from_slice(&latest.to_le_bytes());
        self.parts.put(&address(USES_ID, hash as usize), &stored);
    }

    /// Counts uses of a key that exists. With a `count` of zero, it is new.
    #[inline]
    pub(super) fn count_uses(&mut self, hash: u64, count: u64) {
        if let Some(measure) = self.measure {
            self.count_uses_by(measure, hash, count);
        }
    }

    #[inline(never)]
    fn count_uses_by(&mut self, measure: Measure, hash: u64, count: u64) {
        let now = self.notices.now;
        let new = match measure {
            Measure::Frequency { log_factor, .. } if count > 0 => {
                let random =
                    Random::default().with(hash).with(now as u64).with(self.summary.version);
                self.use_by_hash(hash, now)
                    .unwrap_or(Use::first(now))
                    .counted(count, log_factor, random, now)
            }
            _ => Use::first(now),
        };
        self.store_use(hash, new);
    }

    /// Counts reads of `key`, if it exists.
    pub(crate) fn count_reads(&mut self, key: &[u8], count: u32) {
        if count > 0 && self.record(key).is_some() {
            self.count_uses(self.records.hash(key), count.into());
        }
    }

    #[inline]
    pub(super) fn forget_use(&mut self, hash: u64) {
        if self.summary.has_uses {
            self.parts.delete(&address(USES_ID, hash as usize));
        }
    }
}
