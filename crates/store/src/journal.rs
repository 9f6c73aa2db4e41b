//! The store's own log. A frame holds whole batches.
//!
//! Replaying a batch that the trie already holds does no harm, as long as all later ones are
//! replayed too. So a checkpoint names any frame before its end, and seals the log first.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use hedgerow_disk::{BLOCK_BYTES, Checksum, Directory, DiskError, Log, LogOptions};

use crate::error::Fuse;
use crate::threads::lock;
use crate::{Batch, Error, Options};

const SEGMENT_BYTES_MAX: usize = 4 << 20;

/// The log, and the batches that are on their way to it.
pub(crate) struct Journal {
    log: Mutex<Log>,
    fuse: Fuse,
    last_synced: AtomicU64,
    bytes_to_replay: AtomicU64,
    /// Batches that are applied, and not yet in the log.
    pending: Mutex<Vec<u8>>,
    /// A writer flushes for itself beyond this.
    pending_bytes_max: usize,
}

fn log_options(options: &Options) -> LogOptions {
    let segment_bytes = (options.memory_bytes / 8).next_multiple_of(BLOCK_BYTES);
    // A given hash key is as secret as a random salt, and keeps runs alike.
    let salt = options.hash_key.map_or_else(rand::random, |key| Checksum::of(&key));
    LogOptions { segment_bytes: segment_bytes.clamp(3 * BLOCK_BYTES, SEGMENT_BYTES_MAX), salt }
}

impl Journal {
    pub(crate) fn create(directory: Arc<dyn Directory>, options: &Options) -> Result<(), Error> {
        Log::open(directory, log_options(options), 1, |_, _| Ok(()))?;
        Ok(())
    }

    /// Also returns all batches from frame `from` on, as one.
    pub(crate) fn open(
        directory: Arc<dyn Directory>,
        from: u64,
        options: &Options,
    ) -> Result<(Self, Batch), Error> {
        if !Log::exists(&*directory)? {
            return Err(DiskError::damaged(directory.path(""), "the store's log is missing").into());
        }
        let (options, mut replayed, mut bytes) = (log_options(options), Batch::new(), 0);
        let log = Log::open(directory, options, from, |_, frame| {
            replayed.extend_from_log(frame);
            bytes += Log::frame_bytes(frame.len());
            Ok(())
        })?;
        let journal = Self {
            last_synced: AtomicU64::new(log.next_sequence() - 1),
            bytes_to_replay: AtomicU64::new(bytes),
            log: Mutex::new(log),
            fuse: Fuse::default(),
            pending: Mutex::default(),
            pending_bytes_max: options.segment_bytes / 2,
        };
        Ok((journal, replayed))
    }

    /// A frame that is synced, and that comes before every batch that is yet to be added.
    pub(crate) fn take_replay_point(&self) -> u64 {
        self.bytes_to_replay.store(0, Ordering::Relaxed);
        self.last_synced.load(Ordering::Acquire).max(1)
    }

    /// About how much has been logged since the last replay point.
    pub(crate) fn bytes_to_replay(&self) -> u64 {
        self.bytes_to_replay.load(Ordering::Relaxed)
    }

    fn append(&self, log: &mut Log, frame: &[u8]) -> Result<(), Error> {
        let sequence = self.fuse.guard(|| Ok(log.append(frame)?))?;
        self.last_synced.store(sequence, Ordering::Release);
        self.bytes_to_replay.fetch_add(Log::frame_bytes(frame.len()), Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn add_synced(&self, batch: &Batch) -> Result<(), Error> {
        self.append(&mut lock(&self.log), &batch.bytes)
    }

    /// Returns whether nothing else was pending.
    pub(crate) fn add_pending(&self, batch: &Batch) -> Result<bool, Error> {
        self.fuse.check()?;
        let mut pending = lock(&self.pending);
        if pending.len() > self.pending_bytes_max {
            drop(pending);
            self.flush()?;
            pending = lock(&self.pending);
        }
        let was_empty = pending.is_empty();
        pending.extend_from_slice(&batch.bytes);
        Ok(was_empty)
    }

    pub(crate) fn flush(&self) -> Result<(), Error> {
        let mut log = lock(&self.log);
        let frame = std::mem::take(&mut *lock(&self.pending));
        if frame.is_empty() {
            return self.fuse.check();
        }
        self.append(&mut log, &frame)
            .inspect_err(|_| drop(lock(&self.pending).splice(..0, frame.iter().copied())))
    }

    /// Puts a frame behind the last, so that damage to that one cannot pass for a torn write,
    /// and a replay can start after it.
    pub(crate) fn seal(&self) -> Result<(), Error> {
        self.flush()?;
        self.append(&mut lock(&self.log), &[])
    }

    pub(crate) fn trim(&self, keep_from: u64) -> Result<(), Error> {
        self.fuse.guard(|| Ok(lock(&self.log).trim(keep_from)?))
    }
}
