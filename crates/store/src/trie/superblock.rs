//! The root of everything, kept twice: in the file's first block and in its second.
//!
//! ```text
//! format stamp (16) | CRC-32C of the rest of the block u32 | the fields, encoded with postcard
//! ```
//!
//! A checkpoint writes and syncs one copy and then the other. A crash can tear only one, and
//! afterwards rot in either loses nothing.

use hedgerow_disk::{BLOCK_BYTES, Checksum, DiskError, File, Format};
use serde::{Deserialize, Serialize};

use super::format::{Pointer, Shape};

const FORMAT: Format = Format { magic: *b"HEDGETRI", version: 1 };
const BODY_AT: usize = Format::BYTES + 4;
const COPIES: [u64; 2] = [0, BLOCK_BYTES as u64];

/// Where the trie's blocks start.
pub(super) const DATA_START: u64 = 2 * BLOCK_BYTES as u64;

/// What one checkpoint consists of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Superblock {
    pub(super) generation: u64,
    pub(super) shape: Shape,
    pub(super) catalogue: Option<Pointer>,
    /// The file is at least this long.
    pub(super) file_bytes: u64,
    /// Whether the log is a [`Store`](crate::Store)'s own.
    pub(super) owns_log: bool,
    /// The frame of the log from which to go on.
    pub(super) replay_from: u64,
    /// The catalogue of an unfinished import. Where the field was never written, the block's zeros read as `None`.
    pub(super) draft: Option<Pointer>,
}

impl Superblock {
    fn encode(&self) -> [u8; BLOCK_BYTES] {
        let mut block = [0; BLOCK_BYTES];
        block[..Format::BYTES].copy_from_slice(&FORMAT.stamp());
        postcard::to_slice(self, &mut block[BODY_AT..]).expect("the fields fit a block");
        let checksum = Checksum::of(&block[BODY_AT..]);
        block[Format::BYTES..BODY_AT].copy_from_slice(&checksum.to_le_bytes());
        block
    }

    fn read_copy(file: &mut dyn File, offset: u64, path: &str) -> Result<Self, DiskError> {
        let mut block = [0; BLOCK_BYTES];
        // The other copy may be readable, and writing this one anew has the disk replace its sector.
        file.read_at(offset, &mut block)
            .map_err(|error| DiskError::damaged(path, error.to_string()))?;
        FORMAT.check(&block, path)?;
        let is_whole =
            block[Format::BYTES..BODY_AT] == Checksum::of(&block[BODY_AT..]).to_le_bytes();
        let fields = postcard::from_bytes(&block[BODY_AT..]).ok().filter(|_| is_whole);
        fields.ok_or_else(|| DiskError::damaged(path, "its superblocks fail their checksums"))
    }

    /// Reads the newer copy, and writes it to both places.
    pub(super) fn recover(file: &mut dyn File, path: &str) -> Result<Self, DiskError> {
        let (size, cut_short) =
            (file.size()?, || DiskError::damaged(path, "the file was cut short"));
        if size < DATA_START {
            return Err(cut_short());
        }
        // A process that died may have left a copy that is readable but not yet durable.
        file.sync()?;
        let (newest, stale) = match COPIES.map(|offset| Self::read_copy(file, offset, path)) {
            [Ok(first), Ok(second)] if first.generation < second.generation => (second, 0),
            [Ok(first), Ok(_) | Err(DiskError::Damaged { .. })] => (first, 1),
            [Err(DiskError::Damaged { .. }), Ok(second)] => (second, 0),
            [Err(DiskError::Damaged { .. }) | Ok(_), Err(error)] | [Err(error), _] => {
                return Err(error);
            }
        };
        if size < newest.file_bytes {
            return Err(cut_short());
        }
        // Even copies that read alike may differ on disk, if a sync has failed.
        [stale, 1 - stale]
            .into_iter()
            .try_for_each(|copy| newest.write_copy(file, COPIES[copy]))?;
        Ok(newest)
    }

    fn write_copy(&self, file: &mut dyn File, offset: u64) -> Result<(), DiskError> {
        file.write_at(offset, &self.encode())?;
        file.sync()
    }

    pub(super) fn write(&self, file: &mut dyn File) -> Result<(), DiskError> {
        COPIES.into_iter().try_for_each(|offset| self.write_copy(file, offset))
    }
}
