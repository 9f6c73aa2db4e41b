//! An append-only log of numbered frames, each synced before the next is written.
//!
//! Two invariants let recovery tell a torn write from damage:
//!
//! 1. Only the newest frame is ever unsynced. A bad frame with any later frame behind it had been
//!    synced, and is damage; a bad frame with none is a torn tail, and is overwritten.
//! 2. The segment being written always has a successor, written ahead or recycled. A log whose
//!    last file holds frames has lost files.

mod segment;

use std::collections::VecDeque;
use std::sync::Arc;

use self::segment::{Draft, FIRST_FRAME_OFFSET, Segment, frame_span};
use crate::{BLOCK_BYTES, Caching, Directory, DiskError, DiskSpace, DryRun};

/// Trimmed segments beyond this many are deleted instead of being kept for reuse.
const SPARE_SEGMENTS_MAX: usize = 32;

/// This many are kept even on a full disk, where another program could take their space.
const SPARE_SEGMENTS_MIN: usize = 2;

/// A new segment is written in steps of this size as the active one fills, so that no append
/// waits for the whole of it.
const WRITE_AHEAD_STEP_BYTES: usize = 128 << 10;

/// How new segments are made.
#[derive(Clone, Copy, Debug)]
pub struct LogOptions {
    /// The size of a segment: a multiple of [`BLOCK_BYTES`], and at least two blocks.
    pub segment_bytes: usize,
    /// A random number that whoever chooses payloads cannot guess.
    pub salt: u32,
}

/// The log in one directory. Frames are numbered from 1. After a write that found the disk full
/// it may be used again; after any other error it must be dropped.
pub struct Log {
    directory: Arc<dyn Directory>,
    options: LogOptions,
    active: Segment,
    offset: usize,
    next_sequence: u64,
    /// The segments before the active one, oldest first, each with the first sequence after it.
    full: VecDeque<(u64, u64)>,
    last_index: u64,
    draft: Option<Draft>,
    keep_from: u64,
}

impl Log {
    /// Opens the log, or creates it, and hands `replay` each frame numbered `from` or higher.
    ///
    /// Fails if any of those frames is damaged or missing.
    pub fn open(
        directory: Arc<dyn Directory>,
        options: LogOptions,
        from: u64,
        mut replay: impl FnMut(u64, &[u8]) -> Result<(), DiskError>,
    ) -> Result<Self, DiskError> {
        let size = options.segment_bytes;
        assert!(size.is_multiple_of(BLOCK_BYTES) && size > FIRST_FRAME_OFFSET);
        // A process that died may have left renames that are visible but not durable.
        directory.sync()?;
        let mut indexes: Vec<u64> =
            directory.list()?.iter().filter_map(|name| segment::index_of(name)).collect();
        if indexes.is_empty() {
            Draft::begin(&*directory, options)?.finish(&*directory, 1)?;
            indexes.push(1);
        }

        let (mut start, mut next_sequence) = (0, 1);
        for (position, &index) in indexes.iter().enumerate() {
            // If a damaged segment is needed, it fails the scan below.
            let first =
                match Segment::open(&*directory, index).and_then(|mut it| it.first_sequence()) {
                    Err(error) if error.is_damage() => None,
                    first => first?,
                };
            if let Some(first) = first.filter(|&first| first <= from) {
                (start, next_sequence) = (position, first);
            }
        }
        let mut log = Self {
            active: Segment::open(&*directory, indexes[start])?,
            offset: FIRST_FRAME_OFFSET,
            full: indexes[..start].iter().map(|&index| (index, next_sequence)).collect(),
            last_index: indexes[indexes.len() - 1],
            draft: None,
            keep_from: 1,
            next_sequence,
            directory,
            options,
        };
        let mut accept = |sequence, payload: &[u8]| match sequence >= from {
            true => replay(sequence, payload),
            false => Ok(()),
        };
        let (mut bytes, mut torn) = (Vec::new(), None);
        for &index in &indexes[start..] {
            let offset = log.scan(index, from, &mut bytes, &mut accept)?;
            torn = offset.map(|offset| (index, offset)).or(torn);
        }

        let written = log.next_sequence > 1;
        if !written && indexes[0] != 1 {
            return Err(log.damage(indexes[0].saturating_sub(1), "the file is missing".into()));
        }
        if written && !indexes.contains(&(log.active.index + 1)) {
            return Err(log.damage(log.active.index + 1, "the file is missing".into()));
        }
        // Whoever asks for a frame has seen it synced.
        if from > 1 && log.next_sequence <= from {
            return Err(log.damage(log.active.index, format!("frame {from} is missing")));
        }
        // Left in place, a torn frame could later pass for the start of its segment.
        if let Some((index, offset)) = torn {
            Segment::open(&*log.directory, index)?.erase_frame(offset)?;
        }
        log.ensure_segment(log.active.index + 1)?;
        Ok(log)
    }

    /// Accepts the frames of one segment, and returns the offset of a torn one. Looks at every
    /// block, since a frame that follows a bad one is the proof of damage.
    fn scan(
        &mut self,
        index: u64,
        from: u64,
        bytes: &mut Vec<u8>,
        mut accept: impl FnMut(u64, &[u8]) -> Result<(), DiskError>,
    ) -> Result<Option<usize>, DiskError> {
        let mut segment = Segment::open(&*self.directory, index)?;
        segment.sync_and_read(bytes)?;
        let first_sequence = self.next_sequence;
        let (mut offset, mut end, mut torn) = (FIRST_FRAME_OFFSET, None, None);
        while offset < bytes.len() {
            let frame = segment.parse_frame(offset, &bytes[offset..]);
            // Frames that nobody asks for may be damaged.
            if let Some(frame) = frame.as_ref().filter(|frame| frame.sequence <= from) {
                self.next_sequence = self.next_sequence.max(frame.sequence);
            }
            let expected = self.next_sequence;
            match frame.map(|frame| (frame.sequence, frame.payload)) {
                Some((sequence, _)) if sequence > expected => {
                    let reason = format!(
                        "frame {expected} had been synced but is unreadable \
                         (frame {sequence} follows it at byte {offset})"
                    );
                    return Err(self.damage(index, reason));
                }
                Some((sequence, Some(payload))) if sequence == expected => {
                    accept(sequence, payload)?;
                    self.next_sequence += 1;
                    offset += frame_span(payload.len());
                    end = Some(offset);
                }
                other => {
                    torn = other.map(|_| offset).or(torn);
                    offset += BLOCK_BYTES;
                }
            }
        }
        if let Some(end) = end {
            if index != self.active.index {
                self.full.push_back((self.active.index, first_sequence));
            }
            (self.active, self.offset) = (segment, end);
        }
        Ok(torn)
    }

    /// Whether `directory` holds any part of a log.
    pub fn exists(directory: &dyn Directory) -> Result<bool, DiskError> {
        Ok(directory.list()?.iter().any(|name| segment::index_of(name).is_some()))
    }

    /// Whether an opening would find all frames from `from` on. It changes nothing.
    pub fn is_whole(&self, from: u64) -> Result<bool, DiskError> {
        let directory = Arc::new(DryRun::new(self.directory.clone()));
        match Self::open(directory, self.options, from, |_, _| Ok(())) {
            Err(error) if error.is_damage() => Ok(false),
            reopened => Ok(reopened?.next_sequence == self.next_sequence),
        }
    }

    /// Deletes the log in `directory`, which must not be open.
    pub fn remove(directory: &dyn Directory) -> Result<(), DiskError> {
        let names = directory.list()?;
        let mut segments = names.iter().filter(|name| segment::index_of(name).is_some());
        segments.try_for_each(|name| directory.remove(name))?;
        directory.sync()
    }

    /// The number that the next frame gets.
    pub fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    /// The disk space that a frame takes with `payload_len` bytes in it.
    pub fn frame_bytes(payload_len: usize) -> u64 {
        frame_span(payload_len) as u64
    }

    /// Writes one frame and syncs it. Returns its number.
    pub fn append(&mut self, payload: &[u8]) -> Result<u64, DiskError> {
        let span = frame_span(payload.len());
        // A frame larger than a segment gets one to itself, and the file grows.
        if self.offset + span > self.active.capacity && self.offset > FIRST_FRAME_OFFSET {
            let index = self.active.index;
            self.ensure_segment(index + 2)?;
            self.active = Segment::open(&*self.directory, index + 1)?;
            self.offset = FIRST_FRAME_OFFSET;
            self.full.push_back((index, self.next_sequence));
        }
        self.write_ahead(self.offset + span)?;
        let sequence = self.next_sequence;
        self.active.write_frame(self.offset, sequence, payload)?;
        self.offset += span;
        self.next_sequence += 1;
        Ok(sequence)
    }

    fn write_ahead(&mut self, filled: usize) -> Result<(), DiskError> {
        let target = filled / WRITE_AHEAD_STEP_BYTES * WRITE_AHEAD_STEP_BYTES;
        if target > 0 && self.last_index == self.active.index + 1 && self.spare().is_none() {
            let draft = self.take_draft()?;
            self.draft.insert(draft).fill_to(target)?;
        }
        Ok(())
    }

    fn take_draft(&mut self) -> Result<Draft, DiskError> {
        self.draft.take().map_or_else(|| Draft::begin(&*self.directory, self.options), Ok)
    }

    /// The oldest segment, if it has been trimmed.
    fn spare(&self) -> Option<u64> {
        self.full.front().filter(|&&(_, end)| end <= self.keep_from).map(|&(index, _)| index)
    }

    /// Gives up the frames numbered below `sequence`. Their segments will be reused, unless the disk is nearly full.
    pub fn trim(&mut self, sequence: u64) -> Result<(), DiskError> {
        self.keep_from = self.keep_from.max(sequence);
        let spare = self.full.partition_point(|&(_, end)| end <= self.keep_from);
        let segment_bytes = self.options.segment_bytes as u64;
        let affordable = |space: DiskSpace| (space.available_bytes / segment_bytes) as usize;
        let kept = self
            .directory
            .space()
            .map_or(usize::MAX, affordable)
            .clamp(SPARE_SEGMENTS_MIN, SPARE_SEGMENTS_MAX);
        for (index, _) in self.full.drain(..spare.saturating_sub(kept)) {
            self.directory.remove(&segment::name(index))?;
        }
        Ok(())
    }

    fn ensure_segment(&mut self, index: u64) -> Result<(), DiskError> {
        if index <= self.last_index {
            return Ok(());
        }
        while let Some(spare) = self.spare()
            && !self.is_reusable(spare)?
        {
            self.directory.remove(&segment::name(spare))?;
            self.full.pop_front();
        }
        if let Some(spare) = self.spare() {
            self.directory.rename(&segment::name(spare), &segment::name(index))?;
            self.directory.sync()?;
            self.full.pop_front();
        } else {
            self.take_draft()?.finish(&*self.directory, index)?;
        }
        self.last_index = index;
        Ok(())
    }

    /// A segment that a large frame has stretched would keep its size for good, and a damaged one its header.
    fn is_reusable(&self, index: u64) -> Result<bool, DiskError> {
        let size = self.directory.open(&segment::name(index), Caching::Cached)?.size()?;
        match Segment::open(&*self.directory, index) {
            Err(error) if error.is_damage() => Ok(false),
            opened => opened.map(|_| size <= self.options.segment_bytes as u64),
        }
    }

    fn damage(&self, index: u64, reason: String) -> DiskError {
        DiskError::damaged(self.directory.path(&segment::name(index)), reason)
    }
}
