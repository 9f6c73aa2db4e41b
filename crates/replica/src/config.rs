use std::time::Duration;

use hedgerow_consensus::{Instant, Seat};

const MIB: usize = 1 << 20;

/// The largest command or query: a 64 MiB value, with room for what surrounds it.
pub const COMMAND_BYTES_MAX: usize = 65 * MIB;

/// The largest message that a replica sends: the largest command behind a full page of others.
pub const MESSAGE_BYTES_MAX: usize = COMMAND_BYTES_MAX + 8 * MIB;

/// A request fails after this long if its member reaches no quorum. It is shorter than the five
/// seconds after which common clients give up and send a command again.
pub const NO_QUORUM_TIMEOUT: Duration = Duration::from_secs(3);

/// A request fails after this long in any case.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// When a request that came in at `arrived` fails.
pub(crate) fn request_deadline(arrived: Instant, has_quorum: bool) -> Instant {
    arrived + if has_quorum { REQUEST_TIMEOUT } else { NO_QUORUM_TIMEOUT }
}

/// What a replica is told at boot.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Tells this cluster from every other.
    pub cluster: u128,
    /// This member's place in it.
    pub seat: Seat,
    /// A new random number at each boot. The first becomes the disk's identity.
    pub entropy: u128,
    /// Sizes.
    pub limits: Limits,
}

/// Sizes that all members must share. The simulator shrinks them, to reach every limit often.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A batch is closed at this size. Votes wait while one is applied.
    pub batch_bytes: usize,
    /// A page of fetched batches is closed at this size.
    pub page_bytes: usize,
    /// A checkpoint is sent in chunks of this size.
    pub chunk_bytes: usize,
    /// An origin seals no batch while this much of its lane is unapplied.
    pub lane_window_bytes: usize,
    /// A member seals no batch, and drops its peers', while this much of its log is unsynced.
    pub backlog_bytes: usize,
    /// A checkpoint is due once this much has been logged, which bounds what a restart replays.
    pub checkpoint_bytes: u64,
    /// It is also due once the tables' unsaved changes weigh this much, which bounds its work and
    /// their memory. At twice as much, applying waits for it.
    pub unsaved_bytes: usize,
    /// The size of a log segment.
    pub segment_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            batch_bytes: MIB / 8,
            page_bytes: MIB,
            chunk_bytes: MIB,
            lane_window_bytes: 32 * MIB,
            backlog_bytes: 128 * MIB,
            checkpoint_bytes: 32 * MIB as u64,
            unsaved_bytes: 64 * MIB,
            segment_bytes: 4 * MIB,
        }
    }
}
