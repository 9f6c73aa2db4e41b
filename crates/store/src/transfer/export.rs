use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;

use hedgerow_disk::{Checksum, DiskError};

use super::comparison::{Comparison, NO_MORE_KEYS};
use super::{Bytes, FORMAT, Item};
use crate::{Checkpoint, DamageWatch, Error, Span};

/// Comparing a bucket counts as this many bytes of a chunk, so that a chunk's work is bounded too.
const BYTES_PER_BUCKET: usize = 32;

/// The window of a comparison is sized to hold about this many keys or bytes for each byte of a chunk. That bounds
/// a chunk's work, and the comparison's memory.
const CHUNK_BYTES_PER_WINDOW_KEY: u64 = 16;
const WINDOW_BYTES_PER_CHUNK_BYTE: u64 = 16;

const SMALL_TABLES_PER_CHUNK: u64 = 16;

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
enum Stage {
    /// At the start of the table with this index, or at a hash within it.
    Table(usize, Option<u64>),
    /// It needs the receiver's answer on this window of that table.
    Comparing(usize, Span, Box<Comparison>),
    /// It sends the ranges that differ, which are last first, and has then come as far as that hash.
    Replacing(usize, u64, Vec<RangeInclusive<u64>>),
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
    /// What the fingerprints are salted with, if the receiver answers.
    salt: Option<u64>,
}

impl Export {
    /// Starts with all of `checkpoint`.
    pub fn new(checkpoint: Checkpoint) -> Self {
        let encoder = Encoder { unsent: FORMAT.stamp().into(), ..Encoder::default() };
        let stage = Stage::Table(0, None);
        Self { base: None, target: checkpoint, stage, encoder, salt: None }
    }

    /// Starts with what `checkpoint` has and the receiver lacks. Each try should have another `salt`.
    pub fn of_difference(checkpoint: Checkpoint, salt: u64) -> Self {
        Self { salt: Some(salt), ..Self::new(checkpoint) }
    }

    /// The checkpoint that the present round leads to.
    pub fn target(&self) -> &Checkpoint {
        &self.target
    }

    /// Whether every chunk has been taken.
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done) && self.encoder.len() == 0
    }

    /// The next chunk, which may be short or empty, given the receiver's `answer` to the last. The copy ends up as the
    /// checkpoint that is `latest` when a round ends with nothing left to do. An error ends the export.
    pub fn next_chunk(
        &mut self,
        latest: &Checkpoint,
        answer: &[u8],
        bytes_max: usize,
    ) -> Result<Vec<u8>, Error> {
        let (watch, mut is_answered) = (DamageWatch::begin(), self.encoder.len() == 0);
        for _ in 0..bytes_max.div_ceil(BYTES_PER_BUCKET) {
            let awaits_answer = matches!(self.stage, Stage::Comparing(..)) && !is_answered;
            if self.encoder.len() >= bytes_max || awaits_answer || matches!(self.stage, Stage::Done)
            {
                break;
            }
            let stage = std::mem::replace(&mut self.stage, Stage::Done);
            self.stage = self.step(stage, latest, answer, bytes_max)?;
            is_answered = false;
        }
        if watch.has_met_damage() {
            return Err(DiskError::damaged(
                self.target.path(),
                "a block that was to be copied cannot be read",
            )
            .into());
        }
        Ok(self.encoder.take(bytes_max))
    }

    fn step(
        &mut self,
        mut stage: Stage,
        latest: &Checkpoint,
        answer: &[u8],
        bytes_max: usize,
    ) -> Result<Stage, Error> {
        while let Stage::Table(index, None) = stage
            && self.stays_empty(index)
        {
            stage = Stage::Table(index + 1, None);
        }
        Ok(match stage {
            Stage::Table(index, at) if index < self.target.tables().count() => match self.salt {
                Some(salt) if self.base.is_none() && self.is_worth_comparing(index, bytes_max) => {
                    self.compare(index, at.unwrap_or(0), salt, bytes_max)
                }
                _ => self.step_in_table(index, at)?,
            },
            Stage::Table(..) => self.end_round(latest),
            Stage::Comparing(index, window, _) if answer == NO_MORE_KEYS => {
                Stage::Replacing(index, u64::MAX, vec![window.first..=u64::MAX])
            }
            Stage::Comparing(index, window, mut comparison) => {
                let fingerprints = comparison.on_answer(answer)?;
                if !comparison.is_settled() {
                    self.encoder.push(&Item::Refine(Bytes(&fingerprints)));
                    return Ok(Stage::Comparing(index, window, comparison));
                }
                self.encoder.push(&Item::Replace { equal_sum: comparison.equal_sum });
                comparison.differing.sort_unstable();
                Stage::Replacing(
                    index,
                    window.last(),
                    comparison.differing.iter().rev().map(|it| it.hashes()).collect(),
                )
            }
            Stage::Replacing(index, last, mut differing) => {
                self.send_some(index, &mut differing, bytes_max);
                let next = last.checked_add(1);
                match differing.is_empty() {
                    true => Stage::Table(index + usize::from(next.is_none()), next),
                    false => Stage::Replacing(index, last, differing),
                }
            }
            Stage::Metadata(index) => {
                let block = self.target.image.metadata_block(index)?;
                let end = Item::End(self.encoder.checksum.value());
                self.encoder.push(&block.map_or(end, |block| Item::Metadata(Bytes(block))));
                if block.is_some() { Stage::Metadata(index + 1) } else { Stage::Done }
            }
            Stage::Done => Stage::Done,
        })
    }

    /// Goes on to the `latest` checkpoint, or to the metadata if it has reached that.
    fn end_round(&mut self, latest: &Checkpoint) -> Stage {
        if Arc::ptr_eq(&latest.image, &self.target.image) {
            if self.salt.is_some() {
                self.encoder
                    .push(&Item::Counts(self.target.tables().map(|(_, keys)| keys).collect()));
            }
            return Stage::Metadata(0);
        }
        let sent = std::mem::replace(&mut self.target, latest.clone());
        let is_gone = |&(name, _): &(&str, u64)| latest.tables().all(|(kept, _)| kept != name);
        for (name, _) in sent.tables().filter(is_gone) {
            self.encoder.push(&Item::Table { name, clears: true });
        }
        self.base = Some(sent);
        Stage::Table(0, None)
    }

    /// A comparison takes several round trips, so a small table is simply sent.
    fn is_worth_comparing(&self, index: usize, chunk_bytes: usize) -> bool {
        self.target.trie(name_of(&self.target, index)).bytes()
            > chunk_bytes as u64 / SMALL_TABLES_PER_CHUNK
    }

    /// Begins to compare the window that starts at hash `first`.
    fn compare(&mut self, index: usize, first: u64, salt: u64, chunk_bytes: usize) -> Stage {
        let name = name_of(&self.target, index);
        let (trie, chunk_bytes) = (self.target.trie(name), chunk_bytes as u64);
        let windows = (trie.keys() * CHUNK_BYTES_PER_WINDOW_KEY)
            .max(trie.bytes() / WINDOW_BYTES_PER_CHUNK_BYTE)
            / chunk_bytes;
        let bits = windows.next_power_of_two().ilog2().max(u64::BITS - first.trailing_zeros());
        let window = Span::around(first, bits);
        let comparison = Comparison::of_sender(&trie, window, salt);
        self.encoder.push(&Item::Compare {
            name,
            window,
            salt,
            fingerprint: comparison.fingerprint(window),
        });
        Stage::Comparing(index, window, comparison.into())
    }

    /// Sends the records of the last range in `differing`, or as many as fill the chunk.
    fn send_some(
        &mut self,
        index: usize,
        differing: &mut Vec<RangeInclusive<u64>>,
        bytes_max: usize,
    ) {
        let Some(hashes) = differing.pop() else { return };
        let (end, mut last_hash) = (*hashes.end(), None);
        let _ = self.target.inspect(name_of(&self.target, index), hashes, |found| {
            let Ok(record) = found else { return ControlFlow::Break(()) };
            if self.encoder.len() >= bytes_max && last_hash.is_some_and(|last| last != record.hash)
            {
                differing.push(record.hash..=end);
                return ControlFlow::Break(());
            }
            last_hash = Some(record.hash);
            self.encoder.push(&Item::Change(Bytes(record.key), Some(Bytes(record.value))));
            ControlFlow::Continue(())
        });
    }

    /// Only a round that is quicker than the next checkpoint can be the last.
    fn stays_empty(&self, index: usize) -> bool {
        let table = self.target.tables().nth(index).filter(|&(_, keys)| keys == 0);
        table.zip(self.base.as_ref()).is_some_and(|(it, base)| base.tables().any(|old| old == it))
    }

    fn step_in_table(&mut self, index: usize, at: Option<u64>) -> Result<Stage, Error> {
        let name = name_of(&self.target, index);
        let (trie, base) = (self.target.trie(name), self.base.as_ref().map(|it| it.trie(name)));
        let next = match at {
            Some(first) => {
                let push = |key: &[u8], value: Option<&[u8]>| {
                    self.encoder.push(&Item::Change(Bytes(key), value.map(Bytes)));
                };
                let last = trie.compare(base.as_deref(), first, push);
                last.inspect_err(|_| trie.locate_damage(first..=u64::MAX))?.checked_add(1)
            }
            None => {
                self.encoder.push(&Item::Table { name, clears: false });
                Some(0)
            }
        };
        Ok(Stage::Table(index + usize::from(next.is_none()), next))
    }
}

fn name_of(checkpoint: &Checkpoint, index: usize) -> &str {
    checkpoint.tables().nth(index).expect("the table was counted").0
}
