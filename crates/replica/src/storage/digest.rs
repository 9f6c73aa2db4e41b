//! Digesting a whole checkpoint, a slice at a time. Reading all of it also finds rot.

use std::io;
use std::ops::ControlFlow;

use hedgerow_consensus::{LogPosition, digest_of};
use hedgerow_store::{Checkpoint, DamageWatch};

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
    /// It reads on after damage, so that the store learns of all of it.
    has_met_damage: bool,
}

/// What one run of a [`Digester`] has come to.
pub(crate) enum DigestProgress {
    Unfinished(Box<Digester>),
    Finished(Checkpoint, StateDigest),
    Damaged,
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
            has_met_damage: false,
        })
    }

    /// Whether `snapshot` is the checkpoint that members have `signed`. It reads all of it.
    pub(super) fn confirms(snapshot: Checkpoint, signed: StateDigest) -> bool {
        let StateDigest { epoch, position, .. } = signed;
        let digester =
            Self::new(snapshot, epoch, position, NonTableState::WholeMetadata, usize::MAX);
        matches!(digester.run(), DigestProgress::Finished(_, found) if found == signed)
    }

    fn add(&mut self, parts: [&[u8]; 3]) {
        for part in parts {
            self.hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
    }

    /// Reads one more slice.
    pub(super) fn run(mut self: Box<Self>) -> DigestProgress {
        let (checkpoint, watch) = (self.checkpoint.clone(), DamageWatch::begin());
        match self.non_table_state.take() {
            Some(NonTableState::Digest(digest)) => self.add([b"", b"", &digest]),
            Some(NonTableState::WholeMetadata) => {
                self.hasher.update(&digest_of(&Vec::from_iter(checkpoint.tables())));
                self.hasher.update(&checkpoint.note_bytes().to_le_bytes());
                self.has_met_damage |= io::copy(&mut checkpoint.note(), &mut self.hasher).is_err();
            }
            None => {}
        }
        let is_finished = self.add_records(&checkpoint).is_continue();
        self.has_met_damage |= watch.has_met_damage();
        if !is_finished {
            return DigestProgress::Unfinished(self);
        } else if self.has_met_damage {
            return DigestProgress::Damaged;
        }
        let digest = StateDigest {
            epoch: self.epoch,
            position: self.position,
            bytes: self.hasher.count(),
            digest: self.hasher.finalize().into(),
        };
        DigestProgress::Finished(checkpoint, digest)
    }

    /// Breaks once it has read a slice.
    fn add_records(&mut self, checkpoint: &Checkpoint) -> ControlFlow<()> {
        let mut bytes_left = self.slice_bytes;
        while let Some((name, _)) = checkpoint.tables().nth(self.table) {
            checkpoint.inspect(name, self.next_hash..=u64::MAX, |found| {
                let Ok(record) = found else { return ControlFlow::Continue(()) };
                let last_hash = std::mem::replace(&mut self.next_hash, record.hash);
                if bytes_left == 0 && record.hash != last_hash {
                    return ControlFlow::Break(());
                }
                self.add([name.as_bytes(), record.key, record.value]);
                bytes_left = bytes_left.saturating_sub(record.key.len() + record.value.len() + 1);
                ControlFlow::Continue(())
            })?;
            self.table += 1;
            self.next_hash = 0;
        }
        ControlFlow::Continue(())
    }
}
