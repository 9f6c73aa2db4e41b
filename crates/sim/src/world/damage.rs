//! Faults of the medium under a member's store.

use std::ops::Range;

use hedgerow_disk::{BLOCK_BYTES, Caching, Directory, DiskError};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::World;

const STORE: &str = "store.trie";

/// What a disk does to a block of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DiskFault {
    /// One bit flips.
    Rot,
    /// Its write was acknowledged and never made.
    LostWrite,
    /// Another block's write has landed on it.
    MisdirectedWrite,
    /// Its whole page cannot be read.
    ReadError,
}

impl DiskFault {
    /// Every kind.
    pub const ALL: [Self; 4] =
        [Self::Rot, Self::LostWrite, Self::MisdirectedWrite, Self::ReadError];
}

impl World {
    /// Harms a random block of the tables of a running member, which sees that after its next checkpoint or start.
    /// Returns whether there was one. The superblocks, the catalogue and the metadata are spared.
    pub fn damage(&mut self, member: usize, fault: DiskFault) -> bool {
        let Some(process) = &self.hosts[member].process else { return false };
        let checkpoint = process.replica().latest_checkpoint();
        let (blocks, metadata) = (checkpoint.table_blocks(), checkpoint.metadata_blocks());
        // A checkpoint that the member has yet to hear of may have put its metadata anywhere.
        let is_settled = !process.paused
            && !process.replica().status().is_checkpointing
            && !process.has_snapshot_work();
        let is_spared = |page: usize| {
            let bytes = (page * BLOCK_BYTES) as u64..((page + 1) * BLOCK_BYTES) as u64;
            !is_settled
                || metadata.iter().any(|block| block.start < bytes.end && bytes.start < block.end)
        };
        let Some((block, other)) = blocks.choose(&mut self.rng).zip(blocks.choose(&mut self.rng))
        else {
            return false;
        };
        let (disk, offset) = (&self.hosts[member].disk, block.start as usize);
        let read = |block: &Range<u64>| {
            let mut bytes = vec![0; (block.end - block.start) as usize];
            disk.open(STORE, Caching::Cached)?.read_at(block.start, &mut bytes).map(|()| bytes)
        };
        let outcome: Result<(), DiskError> = match fault {
            DiskFault::Rot => read(block).and_then(|mut bytes| {
                let at = self.rng.random_range(0..bytes.len());
                bytes[at] ^= 1 << self.rng.random_range(0..8);
                disk.corrupt(STORE, offset, &bytes)
            }),
            DiskFault::LostWrite => disk.corrupt(STORE, offset, &vec![0; block.clone().count()]),
            DiskFault::MisdirectedWrite => read(other).and_then(|mut bytes| {
                bytes.truncate(block.clone().count());
                disk.corrupt(STORE, offset, &bytes)
            }),
            DiskFault::ReadError if is_spared(offset / BLOCK_BYTES) => return false,
            DiskFault::ReadError => disk.make_unreadable(STORE, offset / BLOCK_BYTES),
        };
        self.note(("damage", member, fault, offset));
        self.disk_faults += u64::from(outcome.is_ok());
        outcome.is_ok()
    }

    /// Whether every block of a running member's latest checkpoint is whole.
    pub fn verify_store(&self, member: usize) -> bool {
        let process = self.hosts[member].process.as_ref();
        process.is_some_and(|it| it.replica().latest_checkpoint().verify().is_ok())
    }

    /// Whether the members have given up any keys.
    pub fn has_lost_keys(&self) -> bool {
        !self.record().gave_up_keys.is_empty()
    }

    /// The members that have removed lost keys from their own state, unlike those that have had a snapshot without them.
    pub fn members_that_gave_up_keys(&self) -> Vec<usize> {
        self.record().gave_up_keys.iter().copied().collect()
    }

    /// While this is set, members may differ once they have given up keys. A replay that meets new damage runs
    /// commands again without those keys. Afterwards they must all have come to the same history.
    pub fn allow_reruns(&mut self, are_allowed: bool) {
        self.record().allows_reruns = are_allowed;
    }

    /// How often a store has been [damaged](Self::damage).
    pub fn disk_faults(&self) -> u64 {
        self.disk_faults
    }
}
