use std::sync::Arc;

use hedgerow_disk::Checksum;

use super::{Bytes, FORMAT, Item};
use crate::{Checkpoint, Error};

/// Comparing a bucket counts as this many bytes of a chunk, so that a chunk's work is bounded too.
const BYTES_PER_BUCKET: usize = 32;

/// A metadata that is not the checkpoint's own is sent in blocks of this size.
const METADATA_BLOCK_BYTES: usize = 64 << 10;

/// Turns items into chunks, and keeps their checksum.
#[derive(Default)]
struct Encoder {
    unsent: Vec<u8>,
    sent: usize,
    checksum: Checksum,
}

impl Encoder {
    fn push(&mut self, item: &Item<'_>) {
        let start = self.unsent.len();
        self.unsent.extend([0; 4]);
        postcard::to_io(item, &mut self.unsent).expect("an item can be encoded into memory");
        let (length, body) = self.unsent[start..].split_at_mut(4);
        length.copy_from_slice(&(body.len() as u32).to_le_bytes());
        self.checksum.update(body);
    }

    fn len(&self) -> usize {
        self.unsent.len() - self.sent
    }

    fn take(&mut self, bytes_max: usize) -> Vec<u8> {
        let chunk = self.unsent[self.sent..][..self.len().min(bytes_max)].to_vec();
        self.sent += chunk.len();
        if self.len() < self.sent {
            self.unsent.drain(..std::mem::take(&mut self.sent));
        }
        chunk
    }
}

/// What an export sends next.
#[derive(Clone, Copy)]
enum Stage {
    /// At the start of the table with this index, or at a hash within it.
    Table(usize, Option<u64>),
    Metadata(usize),
    Done,
}

/// The sending end. It holds a chunk and a bucket's records in memory, and keeps the space of up
/// to two checkpoints from being reused.
pub struct Export {
    /// What the receiver had after the round before.
    base: Option<Checkpoint>,
    target: Checkpoint,
    stage: Stage,
    encoder: Encoder,
    has_table: fn(&str) -> bool,
    /// If it is set, it takes the place of the checkpoint's.
    metadata: Option<Vec<u8>>,
}

impl Export {
    /// Starts with all of `checkpoint`.
    pub fn new(checkpoint: Checkpoint) -> Self {
        let encoder = Encoder { unsent: FORMAT.stamp().into(), ..Encoder::default() };
        let stage = Stage::Table(0, None);
        Self { base: None, target: checkpoint, stage, encoder, has_table: |_| true, metadata: None }
    }

    /// Copies only the tables whose names `has_table` accepts, and gives the copy another `metadata`.
    pub fn of_part(checkpoint: Checkpoint, has_table: fn(&str) -> bool, metadata: Vec<u8>) -> Self {
        Self { has_table, metadata: Some(metadata), ..Self::new(checkpoint) }
    }

    /// The checkpoint that the present round leads to.
    pub fn target(&self) -> &Checkpoint {
        &self.target
    }

    /// Whether every chunk has been taken.
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done) && self.encoder.len() == 0
    }

    /// The next chunk, which may be short or empty. The copy ends up as the checkpoint that is
    /// `latest` when a round ends with nothing left to do.
    pub fn next_chunk(&mut self, latest: &Checkpoint, bytes_max: usize) -> Result<Vec<u8>, Error> {
        for _ in 0..bytes_max.div_ceil(BYTES_PER_BUCKET) {
            if self.encoder.len() >= bytes_max || matches!(self.stage, Stage::Done) {
                break;
            }
            self.stage = self.step(latest)?;
        }
        Ok(self.encoder.take(bytes_max))
    }

    fn step(&mut self, latest: &Checkpoint) -> Result<Stage, Error> {
        while let Stage::Table(index, None) = self.stage
            && (self.is_left_out(index) || self.stays_empty(index))
        {
            self.stage = Stage::Table(index + 1, None);
        }
        match self.stage {
            Stage::Table(index, at) if index < self.target.tables().count() => {
                self.step_in_table(index, at)
            }
            Stage::Table(..) if Arc::ptr_eq(&latest.image, &self.target.image) => {
                Ok(Stage::Metadata(0))
            }
            Stage::Table(..) => {
                let sent = std::mem::replace(&mut self.target, latest.clone());
                self.base = None;
                if sent.image.shares_file_with(&latest.image) {
                    self.base = Some(sent);
                } else {
                    let clear = |(name, _)| self.encoder.push(&Item::Table { name, clears: true });
                    sent.tables().for_each(clear);
                }
                Ok(Stage::Table(0, None))
            }
            Stage::Metadata(index) => {
                let block = match &self.metadata {
                    Some(metadata) => metadata.chunks(METADATA_BLOCK_BYTES).nth(index),
                    None => self.target.image.metadata_block(index)?,
                };
                let end = Item::End(self.encoder.checksum.value());
                self.encoder.push(&block.map_or(end, |block| Item::Metadata(Bytes(block))));
                Ok(if block.is_some() { Stage::Metadata(index + 1) } else { Stage::Done })
            }
            Stage::Done => Ok(Stage::Done),
        }
    }

    fn is_left_out(&self, index: usize) -> bool {
        self.target.tables().nth(index).is_some_and(|(name, _)| !(self.has_table)(name))
    }

    /// Only a round that is quicker than the next checkpoint can be the last.
    fn stays_empty(&self, index: usize) -> bool {
        let table = self.target.tables().nth(index).filter(|&(_, keys)| keys == 0);
        table.zip(self.base.as_ref()).is_some_and(|(it, base)| base.tables().any(|old| old == it))
    }

    fn step_in_table(&mut self, index: usize, at: Option<u64>) -> Result<Stage, Error> {
        let (name, _) = self.target.tables().nth(index).expect("the table was counted");
        let (trie, base) = (self.target.trie(name), self.base.as_ref().map(|it| it.trie(name)));
        let next = match at {
            Some(first) => {
                let push = |key: &[u8], value: Option<&[u8]>| {
                    self.encoder.push(&Item::Change(Bytes(key), value.map(Bytes)));
                };
                trie.compare(base.as_deref(), first, push)?.checked_add(1)
            }
            None => {
                self.encoder.push(&Item::Table { name, clears: false });
                Some(0)
            }
        };
        Ok(Stage::Table(index + usize::from(next.is_none()), next))
    }
}
