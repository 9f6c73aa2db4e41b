//! Digesting a whole checkpoint, a slice at a time. Reading all of it also finds rot.

use std::io;

use hedgerow_consensus::{LogPosition, digest_of};
use hedgerow_disk::DiskError;
use hedgerow_store::{Checkpoint, Error};

use crate::protocol::{EpochNumber, StateDigest};

/// What stands in a digest for the state that is not in tables.
pub(crate) enum NonTableState {
    /// The machine's own [digest](hedgerow_machine::StateMachine::digest). A table that is empty then
    /// counts as missing.
    Digest(Vec<u8>),
    /// The checkpoint's metadata, byte for byte, and its list of tables.
    WholeMetadata,
}

/// A digest under way.
pub(crate) struct Digester {
    checkpoint: Checkpoint,
    epoch: EpochNumber,
    position: LogPosition,
    /// `None` once it has gone into the hash.
    non_table_state: Option<NonTableState>,
    /// About how much one run reads.
    slice_bytes: usize,
    hasher: blake3::Hasher,
    table: usize,
    next_hash: u64,
}

/// What one run of a [`Digester`] has come to.
pub(crate) enum DigestProgress {
    Unfinished(Box<Digester>),
    Finished(Checkpoint, StateDigest),
}

impl Digester {
    pub(crate) fn new(
        checkpoint: Checkpoint,
        epoch: EpochNumber,
        position: LogPosition,
        non_table_state: NonTableState,
        slice_bytes: usize,
    ) -> Box<Self> {
        Box::new(Self {
            checkpoint,
            epoch,
            position,
            non_table_state: Some(non_table_state),
            slice_bytes,
            hasher: blake3::Hasher::new(),
            table: 0,
            next_hash: 0,
        })
    }

    /// Whether `snapshot` is the checkpoint that members have `signed`. It reads all of it.
    pub(super) fn confirms(snapshot: Checkpoint, signed: StateDigest) -> Result<bool, Error> {
        let StateDigest { epoch, position, .. } = signed;
        let digester =
            Self::new(snapshot, epoch, position, NonTableState::WholeMetadata, usize::MAX);
        Ok(matches!(digester.run()?, DigestProgress::Finished(_, found) if found == signed))
    }

    fn add(&mut self, parts: [&[u8]; 3]) {
        for part in parts {
            self.hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
    }

    /// Reads one more slice.
    pub(super) fn run(mut self: Box<Self>) -> Result<DigestProgress, Error> {
        let checkpoint = self.checkpoint.clone();
        match self.non_table_state.take() {
            Some(NonTableState::Digest(digest)) => self.add([b"", b"", &digest]),
            Some(NonTableState::WholeMetadata) => {
                let unreadable =
                    |cause| DiskError::io("read the metadata of", checkpoint.path(), cause);
                self.hasher.update(&digest_of(&Vec::from_iter(checkpoint.tables())));
                self.hasher.update(&checkpoint.note_bytes().to_le_bytes());
                io::copy(&mut checkpoint.note(), &mut self.hasher)
                    .map_err(|cause| checkpoint.damage().unwrap_or_else(|| unreadable(cause)))?;
            }
            None => {}
        }
        let mut bytes_left = self.slice_bytes;
        while let Some((name, _)) = checkpoint.tables().nth(self.table) {
            let table = checkpoint.table(name);
            for pair in table.scan(self.next_hash..=u64::MAX) {
                let (key, value) = pair?;
                let last_hash = std::mem::replace(&mut self.next_hash, table.hash(key));
                if bytes_left == 0 && self.next_hash != last_hash {
                    return Ok(DigestProgress::Unfinished(self));
                }
                self.add([name.as_bytes(), key, value]);
                bytes_left = bytes_left.saturating_sub(key.len() + value.len() + 1);
            }
            self.table += 1;
            self.next_hash = 0;
        }
        let digest = StateDigest {
            epoch: self.epoch,
            position: self.position,
            bytes: self.hasher.count(),
            digest: self.hasher.finalize().into(),
        };
        Ok(DigestProgress::Finished(checkpoint, digest))
    }
}
