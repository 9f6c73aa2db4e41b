//! Telling the cluster which keys a server's clients have read, while the policy of eviction goes by that.
//!
//! Reads never enter the log. So each server counts them for a moment, and then logs the counts.
//!
//! ```text
//! report:  3 | 1 | a list of Reads, encoded with postcard
//! ```
//!
//! As a query, a report is answered with the settings. That is how a proxy learns whether any are wanted.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::task::Waker;

use serde::{Deserialize, Serialize};

use crate::keyspace::{DATABASES, DbIndex};

const HEADER: [u8; 2] = [3, 1];

/// Applying a report of this many keys takes about a millisecond.
const KEYS_PER_REPORT: usize = 1024;

/// Once the counts take this much, further keys are left out until the next reports. A key that is read often is
/// likely to be among the first.
const COUNTED_BYTES_MAX: usize = 2 << 20;
const BYTES_PER_COUNT: usize = 64;

/// How often one key has been read.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reads<'a> {
    pub(crate) db: DbIndex,
    #[serde(with = "serde_bytes")]
    pub(crate) key: &'a [u8],
    pub(crate) count: u32,
}

pub(crate) fn encode_report(reads: &[Reads<'_>]) -> Vec<u8> {
    postcard::to_extend(reads, HEADER.to_vec()).expect("it is plain data")
}

pub(crate) fn decode_report(bytes: &[u8]) -> Option<Vec<Reads<'_>>> {
    let body = bytes.strip_prefix(&HEADER)?;
    let (count, _): (usize, _) = postcard::take_from_bytes(body).ok()?;
    let reads: Vec<Reads<'_>> =
        (count <= KEYS_PER_REPORT).then(|| postcard::from_bytes(body).ok())??;
    reads.iter().all(|it| usize::from(it.db) < DATABASES).then_some(reads)
}

/// The reads since the last reports.
#[derive(Debug, Default)]
struct Counts {
    by_database: [BTreeMap<Vec<u8>, u32>; DATABASES],
    bytes: usize,
}

/// Counts the reads of one server's clients.
#[derive(Debug, Default)]
pub struct ReadCounter {
    is_wanted: AtomicBool,
    is_paused: AtomicBool,
    counts: Mutex<Counts>,
    on_first_read: OnceLock<Waker>,
}

impl ReadCounter {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().expect("no holder of the lock panics")
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed) && !self.is_paused.load(Relaxed)
    }

    pub(crate) fn set_wanted(&self, is_wanted: bool) {
        self.is_wanted.store(is_wanted, Relaxed);
    }

    /// No read is counted while there is no room for more data.
    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Relaxed);
    }

    /// Has `waker` woken whenever there is something to report again. Only the first call counts.
    pub fn wake_on_first_read(&self, waker: Waker) {
        self.on_first_read.get_or_init(|| waker);
    }

    pub(crate) fn count(&self, db: DbIndex, key: &[u8]) {
        let Counts { by_database, bytes } = &mut *self.counts();
        let (counts, key_bytes) = (&mut by_database[usize::from(db)], key.len() + BYTES_PER_COUNT);
        if let Some(count) = counts.get_mut(key) {
            *count = count.saturating_add(1);
        } else if *bytes + key_bytes <= COUNTED_BYTES_MAX {
            if *bytes == 0 {
                self.on_first_read.get().inspect(|waker| waker.wake_by_ref());
            }
            *bytes += key_bytes;
            counts.insert(key.into(), 1);
        }
    }

    /// The commands that report all that has been counted. One that fails need not be sent again.
    pub fn take_reports(&self) -> Vec<Vec<u8>> {
        let counts = std::mem::take(&mut *self.counts());
        let reads = (0..).zip(&counts.by_database).flat_map(|(db, counts)| {
            counts.iter().map(move |(key, &count)| Reads { db, key, count })
        });
        Vec::from_iter(reads).chunks(KEYS_PER_REPORT).map(encode_report).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logged_form_of_a_report_is_pinned() {
        let report = encode_report(&[Reads { db: 4, key: b"k", count: 5 }]);
        assert_eq!(report, [3, 1, 1, 4, 1, b'k', 5]);
    }
}
