//! One file of the log: a header block, then frames that each start on a block.
//!
//! ```text
//! header block:  format stamp (16) | capacity u64 | salt u32 | checksum u32
//! frame:         sequence u64 | length u32 | payload checksum u32 | header checksum u32 | payload
//! ```
//!
//! A frame's header checksum also covers the salt, the segment's index and the frame's offset.
//! So neither a frame left from the file's earlier use nor one forged inside a payload is valid.

use super::LogOptions;
use crate::{BLOCK_BYTES, Caching, Checksum, Directory, DiskError, File, Format};

const FORMAT: Format = Format { magic: *b"HEDGELOG", version: 1 };
const SUFFIX: &str = ".log";
const DRAFT_NAME: &str = "segment.tmp";
const CAPACITY_AT: usize = Format::BYTES;
const SALT_AT: usize = CAPACITY_AT + 8;
const CHECKSUM_AT: usize = SALT_AT + 4;
const FRAME_HEADER_BYTES: usize = 20;

pub(super) const FIRST_FRAME_OFFSET: usize = BLOCK_BYTES;

pub(super) fn name(index: u64) -> String {
    format!("{index:012}{SUFFIX}")
}

pub(super) fn index_of(name: &str) -> Option<u64> {
    name.strip_suffix(SUFFIX)?.parse().ok()
}

/// The space that a frame takes with `payload_len` bytes in it.
pub(super) fn frame_span(payload_len: usize) -> usize {
    (FRAME_HEADER_BYTES + payload_len).next_multiple_of(BLOCK_BYTES)
}

/// A frame whose header is whole.
pub(super) struct Frame<'a> {
    pub(super) sequence: u64,
    /// `None` when it fails its checksum.
    pub(super) payload: Option<&'a [u8]>,
}

/// A segment that is being filled with zeros, so that appending to it will change no metadata.
pub(super) struct Draft {
    file: Box<dyn File>,
    options: LogOptions,
    filled: usize,
}

impl Draft {
    pub(super) fn begin(directory: &dyn Directory, options: LogOptions) -> Result<Self, DiskError> {
        let mut header = [0; BLOCK_BYTES];
        header[..CAPACITY_AT].copy_from_slice(&FORMAT.stamp());
        header[CAPACITY_AT..SALT_AT].copy_from_slice(&(options.segment_bytes as u64).to_le_bytes());
        header[SALT_AT..CHECKSUM_AT].copy_from_slice(&options.salt.to_le_bytes());
        let checksum = Checksum::of(&header[..CHECKSUM_AT]);
        header[CHECKSUM_AT..][..4].copy_from_slice(&checksum.to_le_bytes());
        let mut file = directory.create(DRAFT_NAME, Caching::Direct)?;
        file.write_at(0, &header)?;
        Ok(Self { file, options, filled: BLOCK_BYTES })
    }

    pub(super) fn fill_to(&mut self, offset: usize) -> Result<(), DiskError> {
        let missing = offset.min(self.options.segment_bytes).saturating_sub(self.filled);
        if missing > 0 {
            self.file.write_at(self.filled as u64, &vec![0; missing])?;
            self.filled += missing;
        }
        Ok(())
    }

    pub(super) fn finish(mut self, directory: &dyn Directory, index: u64) -> Result<(), DiskError> {
        self.fill_to(usize::MAX)?;
        self.file.sync()?;
        directory.rename(DRAFT_NAME, &name(index))?;
        directory.sync()
    }
}

/// One open file of the log.
pub(super) struct Segment {
    pub(super) index: u64,
    pub(super) capacity: usize,
    salt: u32,
    file: Box<dyn File>,
}

impl Segment {
    pub(super) fn open(directory: &dyn Directory, index: u64) -> Result<Self, DiskError> {
        let path = directory.path(&name(index));
        let cut_short = || DiskError::damaged(&path, "the file was cut short");
        let mut file = directory.open(&name(index), Caching::Direct)?;
        let size = file.size()?;
        if size < BLOCK_BYTES as u64 {
            return Err(cut_short());
        }
        let mut header = [0; BLOCK_BYTES];
        file.read_at(0, &mut header)?;
        FORMAT.check(&header, &path)?;
        if u32_at(&header, CHECKSUM_AT) != Checksum::of(&header[..CHECKSUM_AT]) {
            return Err(DiskError::damaged(path, "its header fails its checksum"));
        }
        let capacity = u64_at(&header, CAPACITY_AT);
        if size < capacity {
            return Err(cut_short());
        }
        Ok(Self { index, capacity: capacity as usize, salt: u32_at(&header, SALT_AT), file })
    }

    /// Reads the whole blocks of the file, after syncing it: a process that died may have left
    /// a frame that is readable but not yet durable.
    pub(super) fn sync_and_read(&mut self, bytes: &mut Vec<u8>) -> Result<(), DiskError> {
        self.file.sync()?;
        bytes.resize(self.file.size()? as usize / BLOCK_BYTES * BLOCK_BYTES, 0);
        self.file.read_at(0, bytes)
    }

    pub(super) fn first_sequence(&mut self) -> Result<Option<u64>, DiskError> {
        let mut block = [0; BLOCK_BYTES];
        self.file.read_at(FIRST_FRAME_OFFSET as u64, &mut block)?;
        Ok(self.parse_frame(FIRST_FRAME_OFFSET, &block).map(|frame| frame.sequence))
    }

    /// Parses `bytes`, which are the file from `offset` on and at least a block long.
    pub(super) fn parse_frame<'a>(&self, offset: usize, bytes: &'a [u8]) -> Option<Frame<'a>> {
        if u32_at(bytes, 16) != self.header_checksum(offset, &bytes[..16]) {
            return None;
        }
        let payload = bytes[FRAME_HEADER_BYTES..].get(..u32_at(bytes, 8) as usize);
        let payload = payload.filter(|payload| Checksum::of(payload) == u32_at(bytes, 12));
        Some(Frame { sequence: u64_at(bytes, 0), payload })
    }

    pub(super) fn write_frame(
        &mut self,
        offset: usize,
        sequence: u64,
        payload: &[u8],
    ) -> Result<(), DiskError> {
        let length = u32::try_from(payload.len()).expect("a frame is smaller than 4 GiB");
        let span = frame_span(payload.len());
        let mut frame = Vec::with_capacity(span);
        frame.extend(sequence.to_le_bytes());
        frame.extend(length.to_le_bytes());
        frame.extend(Checksum::of(payload).to_le_bytes());
        frame.extend(self.header_checksum(offset, &frame).to_le_bytes());
        frame.extend_from_slice(payload);
        frame.resize(span, 0);
        self.file.write_at(offset as u64, &frame)?;
        self.file.sync()
    }

    pub(super) fn erase_frame(&mut self, offset: usize) -> Result<(), DiskError> {
        self.file.write_at(offset as u64, &[0; BLOCK_BYTES])?;
        self.file.sync()
    }

    fn header_checksum(&self, offset: usize, header: &[u8]) -> u32 {
        let mut covered = [0; 36];
        covered[..4].copy_from_slice(&self.salt.to_le_bytes());
        covered[4..12].copy_from_slice(&self.index.to_le_bytes());
        covered[12..20].copy_from_slice(&(offset as u64).to_le_bytes());
        covered[20..].copy_from_slice(header);
        Checksum::of(&covered)
    }
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("the field lies within a block"))
}

fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().expect("the field lies within a block"))
}
