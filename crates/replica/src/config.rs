use std::time::Duration;

use hedgerow_consensus::{CommitRule, EngineKind, PublicKey, Signer};
use hedgerow_machine::{COMMAND_BYTES_MAX, Version};

use crate::protocol::{Contact, GroupId, MemberId, ValidatorSet};

const MIB: usize = 1 << 20;

/// The largest message that a replica sends: the largest command behind a full page of others.
pub const MESSAGE_BYTES_MAX: usize = COMMAND_BYTES_MAX + 8 * MIB;

/// A request fails after this long if its member reaches no quorum. It is shorter than the five
/// seconds after which common clients give up and send a command again.
pub const NO_QUORUM_TIMEOUT: Duration = Duration::from_secs(3);

/// A request fails after this long in any case, unless the links are so slow that it needs longer.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// A request that is already old is not failed for a shorter loss of the quorum. A very large value
/// can keep the members that busy.
pub(crate) const QUORUM_HICCUP: Duration = Duration::from_millis(1500);

/// What a replica is told at boot.
#[derive(Clone, Debug)]
pub struct Config {
    /// Tells this cluster from every other.
    pub cluster: u128,
    /// Which of the cluster's logs this replica keeps.
    pub group: GroupId,
    /// The key of the store's hash and of the engines' coin. Members share it, so that they scan in
    /// one order and toss alike. No client is told it.
    pub hash_key: [u8; 16],
    /// This member.
    pub me: MemberId,
    /// The members with which a blank disk founds the cluster, this member among them. With none, it
    /// waits to be dialled by a cluster that runs.
    pub founders: Vec<Contact>,
    /// The engine that they found it with.
    pub engine: EngineKind,
    /// A new random number at each boot. The first becomes the disk's identity.
    pub entropy: u128,
    /// The sizes of batches, windows and checkpoints.
    pub limits: Limits,
    /// What a member needs where its peers may lie. `None` where they only crash.
    pub byzantine: Option<ByzantineConfig>,
    /// The highest cluster version that the member's release supports.
    pub supported: Version,
    /// Whether to talk to no peer, and only let a copy of the data be taken. A member that has
    /// stopped for good starts only so.
    pub is_salvaging: bool,
    /// Whether the cluster has other members, as far as its settings tell. It counts only if the store is too
    /// damaged to say.
    pub has_peers: bool,
    /// Whether the data directory is known to be this member's, however damaged its log is. If not, nothing in it is
    /// ever given up.
    pub owns_directory: bool,
}

/// What a member of a HotStuff cluster is told at boot.
#[derive(Clone, Debug)]
pub struct ByzantineConfig {
    /// Its own key.
    pub signer: Signer,
    /// When the cluster's blocks commit.
    pub rule: CommitRule,
    /// The key that signs changes.
    pub administrator: PublicKey,
    /// The members of some epoch, from which it can check those of any later one.
    pub validator_set: ValidatorSet,
}

/// The sizes of a replica's queues and checkpoints. All members must share them, but for those that
/// depend on its [memory](Self::within) or its [disk](Self::on_disk). The simulator shrinks them, to reach every limit often.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A batch is closed at this size. Execution is given no more while it has this much to do.
    pub batch_bytes: usize,
    /// A page of fetched batches is closed at this size.
    pub page_bytes: usize,
    /// A checkpoint is sent in chunks of this size.
    pub chunk_bytes: usize,
    /// An origin seals no batch while this much of its lane is undelivered.
    pub lane_window_bytes: usize,
    /// A member seals no batch, and drops its peers', while this much of its log is unsynced.
    pub backlog_bytes: usize,
    /// A checkpoint is due once this much has been logged, which bounds what a restart replays.
    pub checkpoint_bytes: u64,
    /// It is also due once the tables' unsaved changes weigh this much, which bounds its work and
    /// their memory. At twice as much, delivery waits for it.
    pub unsaved_bytes: usize,
    /// The size of a log segment.
    pub segment_bytes: usize,
    /// Members compare their states this often, if those have changed.
    pub check_interval: Duration,
    /// A member reads its whole store for damage, and rests this long before it does so again.
    pub scrub_interval: Duration,
    /// Changes are saved after this long however few they are, since only a checkpoint frees what was deleted.
    pub checkpoint_interval: Duration,
    /// The disk space that is set aside for when the disk is full.
    pub reserve_bytes: u64,
}

impl Limits {
    /// The default limits, lowered to suit a member with a memory budget of that size. Unsaved changes can come to
    /// eight times their limit, and delivered batches to twice a checkpoint's log.
    pub fn within(memory_bytes: usize) -> Self {
        let usual = Self::default();
        Self {
            backlog_bytes: usual.backlog_bytes.min(memory_bytes / 8),
            checkpoint_bytes: usual.checkpoint_bytes.min(memory_bytes as u64 / 32),
            unsaved_bytes: usual.unsaved_bytes.min(memory_bytes / 48),
            ..usual
        }
    }

    /// These limits, lowered to suit a disk of that size. The reserve must hold the log between two checkpoints, and
    /// one checkpoint's changes.
    pub fn on_disk(self, disk_bytes: u64) -> Self {
        let reserve_bytes = self.reserve_bytes.min(disk_bytes / 8);
        Self {
            reserve_bytes,
            checkpoint_bytes: self.checkpoint_bytes.min(reserve_bytes / 4),
            unsaved_bytes: self.unsaved_bytes.min(reserve_bytes as usize / 4),
            ..self
        }
    }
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
            check_interval: Duration::from_secs(3600),
            scrub_interval: Duration::from_secs(600),
            checkpoint_interval: Duration::from_secs(20),
            reserve_bytes: 256 * MIB as u64,
        }
    }
}
